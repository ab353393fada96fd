"""Runs a command, and turns whatever goes wrong into one message and a non-zero exit."""

import importlib
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from cm import __version__, log
from cm.cli.commands import COMMANDS, SHORT_NAMES
from cm.cli.parser import parse
from cm.errors import UserError, explain
from cm.flags import did_you_mean
from cm.ranks import launchers, spawn

_DEFERENCE_SECONDS = 2.0


def main() -> None:
    """The `cm` command."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(f"cm {__version__}")
    elif name in ("-h", "--help"):
        short = {full: alias for alias, full in SHORT_NAMES.items()}
        print("usage: cm COMMAND [--flag value ...]; cm COMMAND --help lists the flags\n")
        for full, command in COMMANDS.items():
            print(f"  {f'{short[full]}, {full}' if full in short else full:22}{command.summary}")
    else:
        run(SHORT_NAMES.get(name, name.replace("-", "_")), arguments)


def run(name: str, arguments: Sequence[str] | None = None) -> None:
    """Run one command with `arguments`, or with this process's."""
    try:
        launch = launchers.detect()
        log.state.rank = launch.rank
        if name not in COMMANDS:
            raise UserError(
                f"There is no command {name}.{did_you_mean(name, [*COMMANDS, *SHORT_NAMES])} "
                "See cm --help."
            )
        command = COMMANDS[name]
        settings = parse(name, command, sys.argv[1:] if arguments is None else arguments)
        gpus = settings["gpus"] if "gpus" in settings.known else ()
        from cm import dist_util
        from cm.ranks import devices

        if len(gpus) > 1 and launch.launcher == "none":
            devices.check_visible(gpus)
            sys.exit(spawn.spawn(len(gpus)))
        dist_util.setup_dist(gpus)
        module, _, function = command.entry.partition(":")
        getattr(importlib.import_module(module), function)(settings)
    except KeyboardInterrupt:
        _fail("interrupted")
    except Exception as error:
        _fail(explain(error))


def _fail(text: str) -> NoReturn:
    dist_util = sys.modules.get("cm.dist_util")
    if dist_util is not None and dist_util.job.lifeline is not None:
        dist_util.abort(text)
    # Before the ranks have met, each finds the same fault. Rank 0 tells it, and the others
    # linger, because some launchers kill every rank as soon as one exits.
    if log.state.rank == 0 or "could not meet" in text:
        print(text.rstrip("\n"), file=sys.stderr, flush=True)
    elif "PMI_RANK" not in os.environ:
        time.sleep(_DEFERENCE_SECONDS)
    sys.exit(1)
