"""Runs a command on simulated GPUs."""

import os
import sys

from tests.simulated_gpu import CARDS, environment

if len(sys.argv) < 3 or sys.argv[1] not in CARDS:
    sys.exit(f"usage: python -m tests.simulated_gpu {{{','.join(CARDS)}}} COMMAND...")
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | environment(sys.argv[1]))
