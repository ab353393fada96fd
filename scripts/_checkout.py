"""Lets the scripts run from a checkout that is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from cm.cli.main import run

__all__ = ["run"]
