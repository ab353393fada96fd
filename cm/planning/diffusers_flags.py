"""Says the flags of diffusers' training scripts in cm's own."""

import math
import os
import re
from dataclasses import dataclass
from typing import Any

from cm import storage
from cm.checkpoints import run_folder
from cm.errors import UserError
from cm.flags import flags_of, spell
from cm.planning import budget
from cm.planning.foreign_options import DiffusersScript
from cm.planning.precedence import RESUMED
from cm.planning.settings import Settings
from cm.planning.usage import Usage

_SAME: dict[str, tuple[str, dict[Any, Any]]] = {
    "mixed_precision": ("precision", {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}),
    "prediction_type": ("prediction", {"epsilon": "noise", "v_prediction": "v"}),
    "use_ema": ("ema_rate", {True: "power0.1", False: ""}),  # as wide as their warmed-up average
    "offset_noise": ("noise_offset", {True: 0.1, False: 0}),
    "center_crop": ("framing", {True: "centre", False: "random"}),
}
_OF_THE_BATCH = ("train_batch_size", "gradient_accumulation_steps")


def restated(typed: Settings) -> Settings:
    """With all that can be said before the data is known."""
    same: dict[str, Any] = {}
    for theirs, (ours, values) in _SAME.items():
        if theirs in typed:
            same[ours] = values[typed[theirs]]
            if ours in typed and typed[ours] != typed.known[ours].parse(same[ours]):
                raise UserError(f"--{theirs} contradicts --{ours} {spell(typed[ours])}. Drop one.")
    # accelerate launch sets it to "no" unless it is told otherwise.
    launchers = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launchers in ("fp16", "bf16") and not ("precision" in typed or "use_fp16" in typed):
        same.setdefault("precision", launchers)
    if typed["resume_from_checkpoint"]:
        same |= _resumed_from(typed["resume_from_checkpoint"], typed["out_dir"])
    return typed.restated(same)


def _resumed_from(name: str, out_dir: str) -> dict[str, str]:
    """A run's own folder resumes without being asked to."""
    if not out_dir:
        raise UserError("--resume_from_checkpoint needs the run's folder. Give --output_dir.")
    folder = storage.absolute(out_dir)
    steps, there = run_folder.steps(folder), storage.listdir(folder)
    if not steps and any(re.fullmatch(r"checkpoint-\d+", entry) for entry in there):
        raise UserError(
            f"{folder} holds another trainer's checkpoints, which cm cannot continue. Start from "
            "its finished model, with --pretrained_model_name_or_path and a new --output_dir."
        )
    if name == "latest":
        return {}
    match = re.fullmatch(r"checkpoint-(\d+)", os.path.basename(name.rstrip("/")))
    if not match or int(match[1]) not in steps:
        have = ", ".join(f"checkpoint-{step}" for step in steps[-5:])
        raise UserError(
            f"{folder} has no {name}. Give latest{' or one of ' if have else ''}{have}."
        )
    return {"resume_checkpoint": storage.join(folder, run_folder.file_name("state", int(match[1])))}


@dataclass(frozen=True)
class Epoch:
    """It has `items`, each of `pictures` pictures: with a prior, one of the subject and one of it.

    `usual_batch` counts the items on each rank, and `usual_count` the epochs of a run.
    """

    items: int
    pictures: int
    usual_batch: int
    usual_count: int


@dataclass(frozen=True)
class Length:
    """A run's batch, steps and rate: those that the user has implied, and the rest's defaults."""

    restated: dict[str, Any]
    defaults: dict[str, Any]
    usage: Usage


def length(settings: Settings, epoch: Epoch, ranks: int) -> Length:
    """`settings` has the default rate already, since --scale_lr multiplies it."""
    given = settings.given
    own: dict[str, Any] = {}
    if "train_batch_size" not in settings.known:  # cm's own scripts count no batch by the rank
        ranks = 1
    in_flops = settings["budget"] and not budget.parse(settings["budget"]).is_time
    if in_flops and not given.keys() & set(_OF_THE_BATCH):  # it trains the same on any ranks
        ranks = 1
    per_rank = given.get(_OF_THE_BATCH[0], epoch.usual_batch) * given.get(_OF_THE_BATCH[1], 1)
    usual = {"global_batch_size": per_rank * ranks * epoch.pictures}
    if given.keys() & set(_OF_THE_BATCH) and "global_batch_size" not in given:
        own |= usual
    batch = (usual | settings.values() | own)["global_batch_size"]
    items = math.ceil(batch / epoch.pictures)
    steps = math.ceil(epoch.items / items)
    usual["total_training_steps"] = steps * epoch.usual_count
    if "num_train_epochs" in given and "total_training_steps" not in given:
        own["total_training_steps"] = steps * given["num_train_epochs"]
    if "validation_epochs" in given and "preview_interval" not in given:
        own["preview_interval"] = steps * given["validation_epochs"]
    if given.get("scale_lr"):
        own |= _scaled_rates(settings, items)
    usage = (
        Usage((DiffusersScript,))
        .without(_OF_THE_BATCH, "beside --global_batch_size", when="global_batch_size" in given)
        .without(
            ["num_train_epochs"], "beside --max_train_steps", when="total_training_steps" in given
        )
        .without(
            ["validation_epochs"], "beside --validation_steps", when="preview_interval" in given
        )
        .without(
            ["dataset_config_name"], "without --dataset_name", when="dataset_name" not in given
        )
    )
    return Length(own, usual, usage)


def _scaled_rates(settings: Settings, items: int) -> dict[str, float]:
    if "lr" not in settings:
        raise UserError("--scale_lr needs a rate to scale. Give --learning_rate.")
    # Those of a resumed run are scaled already.
    return {"lr": items * settings["lr"]} if settings.origin("lr") != RESUMED else {}


def without_text() -> Usage:
    """For a model of labels, on which only those have an effect that `restated` translates."""
    late = flags_of(DiffusersScript).keys() - {*_SAME, "resume_from_checkpoint"}
    return Usage((DiffusersScript,)).without(late, "on a model without text")
