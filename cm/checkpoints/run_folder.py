"""A run folder. A checkpoint is a set of files, and exists once its state file, the last, does."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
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
_SAVING = ".saving"  # it holds the step, while that checkpoint is being written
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
    """`files` are by role. The caller must be the folder's only writer."""
    folder, step = checkpoint.folder, checkpoint.step
    drop_unfinished_save(folder)
    if there := roles_by_step(folder).get(step):
        set_aside(
            folder,
            [file_name(role, step) for role in there],
            f"would be overwritten at step {step}",
        )
    storage.write(storage.join(folder, _SAVING), str(step).encode())
    for role, contents in files.items():
        weights.save(contents, checkpoint.path(role))
    record = json.dumps({**checkpoint.record, "roles": list(files)})
    state = weights.described(checkpoint.tensors, version, record=record)
    weights.save(state, checkpoint.path("state"))
    storage.remove(storage.join(folder, _SAVING))


def drop_unfinished_save(folder: str) -> None:
    """Remove the files of a save that a kill cut short. No other files are known to be useless."""
    if storage.exists(mark := storage.join(folder, _SAVING)):
        for step, roles in roles_by_step(folder).items():
            if str(step).encode() == storage.read(mark) and "state" not in roles:
                for role in roles:
                    storage.remove(storage.join(folder, file_name(role, step)))
        storage.remove(mark)


def set_aside(folder: str, names: Sequence[str], why: str) -> None:
    place = _spare_folder(folder, names)
    for name in names:
        storage.move(storage.join(folder, name), storage.join(place, name))
    log.warn(f"{', '.join(names)} {why}; moved to {place}.")


def copy_aside(folder: str, names: Sequence[str]) -> str:
    """Returns the folder of the copies."""
    place = _spare_folder(folder, names)
    for name in names:
        storage.copy(storage.join(folder, name), storage.join(place, name))
    return place


def _spare_folder(folder: str, names: Sequence[str]) -> str:
    """The first of earlier/, earlier-2/ and so on that has none of these names."""
    for number in itertools.count(1):
        place = storage.join(folder, "earlier" if number == 1 else f"earlier-{number}")
        is_folder = storage.isdir(place) or not storage.exists(place)
        if is_folder and not set(names) & set(storage.listdir(place)):
            break
    return place


def prune(folder: str, keep: int, current: int) -> None:
    """Keep `keep` checkpoints up to `current`. Files that no checkpoint lists stay."""
    for step in [step for step in steps(folder) if step <= current][:-keep]:
        with suppress(UserError):  # a damaged one cannot say which files are its own
            for role in ("state", *read(folder, step).record["roles"]):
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
