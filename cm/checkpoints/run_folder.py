"""A run folder. A checkpoint is a set of files, and exists once its state file, the last, does."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from cm import limits, log, records, storage, torch_files
from cm.checkpoints import stored, weights
from cm.checkpoints.weights import Weights
from cm.errors import NewerFormat, Unreachable, UserError

T = TypeVar("T")
RUNS = "runs"
_FILE = re.compile(r"(model|opt|state|\w+_model|ema_.+_)(\d{6,})\.pt")


def file_name(role: str, step: int) -> str:
    return f"{role}{step:06d}.pt"


def average_role(rate: str) -> str:
    return f"ema_{rate}_"


def parse(name: str) -> tuple[str, int] | None:
    """The role and step of a checkpoint's file."""
    match = _FILE.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def roles_by_step(folder: str) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for role, step in filter(None, map(parse, storage.listdir(folder))):
        found.setdefault(step, []).append(role)
    return dict(sorted(found.items()))


def steps(folder: str) -> list[int]:
    """Of the checkpoints that were completed, rising."""
    return [step for step, roles in roles_by_step(folder).items() if "state" in roles]


@dataclass(frozen=True)
class Checkpoint:
    """`record` is the trainer's JSON; `tensors` are the state that belongs to no model."""

    folder: str
    step: int
    record: Mapping[str, Any]
    tensors: Mapping[str, Tensor]

    def path(self, role: str) -> str:
        return storage.join(self.folder, file_name(role, self.step))

    def weights(self, role: str) -> Weights:
        found = weights.unpacked(torch_files.read(self.path(role)), self.path(role))
        if found is None:
            raise UserError(f"{self.path(role)} was not written by this run.")
        return found


def read(folder: str, step: int) -> Checkpoint:
    path = storage.join(folder, file_name("state", step))
    state = torch_files.read(path)
    found = weights.description(state, path)
    if found is None or "record" not in found:
        raise UserError(f"{path} was not written by cm.")
    return Checkpoint(folder, step, stored.run_record(found["record"], path), dict(state))


def newest(folder: str, load: Callable[[Checkpoint], T]) -> T | None:
    """`load` of the newest checkpoint that it can read; None if there are none at all."""
    faults = []
    for step in reversed(steps(folder)):
        try:
            found = load(read(folder, step))
        except (NewerFormat, Unreachable):
            raise
        except UserError as error:
            faults.append(f"step {step} is damaged: {str(error).split('. ')[0]}")
            continue
        for fault in faults:
            log.warn(f"the checkpoint of {fault}. Falling back to step {step}.")
        return found
    if faults:
        raise UserError(
            f"{folder} has no whole checkpoint; that of {faults[0]}. "
            "Restore it from a copy, or use another folder."
        )
    return None


def write(checkpoint: Checkpoint, files: Mapping[str, Mapping[str, Any]], version: int) -> None:
    """`files` are by role."""
    storage.remove(checkpoint.path("state"))  # a damaged checkpoint of this step, if there was one
    for role, contents in files.items():
        weights.save(contents, checkpoint.path(role))
    record = json.dumps({**checkpoint.record, "roles": list(files)})
    state = weights.described(checkpoint.tensors, version, record=record)
    weights.save(state, checkpoint.path("state"))


def prune(folder: str, keep: int, current: int) -> None:
    """Keep `keep` checkpoints up to `current`. Files outside any checkpoint stay."""
    found = roles_by_step(folder)
    for step in [s for s, roles in found.items() if "state" in roles and s <= current][:-keep]:
        for role in sorted(found[step], key=lambda role: role != "state"):
            storage.remove(storage.join(folder, file_name(role, step)))


def _command_of(run: Path) -> str:
    """The run's config has another name if config.json is the user's."""
    for path in map(str, [run / "config.json", *sorted(run.glob("config-*.json"))]):
        with suppress(OSError, UserError):
            text = storage.read(path, limits.CONFIG_BYTES)
            return records.read(text, path, {"command": str})["command"]
    return ""


def newest_run(commands: tuple[str, ...]) -> str:
    """The folder under ./runs in which one of `commands` saved last."""
    states = filter(os.path.isfile, Path(RUNS).glob("*/state*.pt"))
    for state in sorted(states, key=os.path.getmtime, reverse=True):
        if _command_of(state.parent) in commands:
            log.say(f"no --model_path given; using the newest run, {state.parent.absolute()}")
            return str(state.parent.absolute())
    raise UserError(
        f"No --model_path was given, and {os.path.abspath(RUNS)} holds no run of {commands[0]}. "
        "Train one first, or give --model_path."
    )
