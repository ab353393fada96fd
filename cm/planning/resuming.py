"""What a run that goes on takes over from its record, and what it may not change."""

from typing import Any

from cm.checkpoints import stated_flags
from cm.errors import UserError
from cm.flags import spell
from cm.methods.base import Stage
from cm.methods.table import METHODS
from cm.planning import following
from cm.planning.facts import Facts, Resumed, TrainCommand
from cm.planning.settings import Settings
from cm.planning.usage import Usage

PATHS = (
    "data_dir", "teacher_model_path", "guide_model_path", "init_from", "val_data_dir",
    "reg_data_root", "vae", "text_encoder", "base_model",
)  # fmt: skip
"""A run's files may move between resumes."""
ANOTHER_RUN = "Use another --out_dir; --init_from starts a new run from its weights."
_FIXED = (
    "training_mode", "optimizer", "lora_rank", "lora_alpha", "lora_targets", "train_text_encoder",
)  # fmt: skip
_PRECISION = ("precision", "use_fp16")


def flags(settings: Settings, command: TrainCommand, facts: Facts) -> dict[str, Any]:
    """The flags that the run had. A command line that describes another run is refused."""
    if facts.resumed is None or not facts.record:
        return {}
    assert facts.base is not None
    folder, before = facts.resumed.folder, dict(facts.record["flags"])
    before |= {"budget": facts.record["budget"]} if "budget" in facts.record else {}
    if foreign := [name for name in before if name not in settings.known]:
        raise UserError(
            f"{folder} is a run of {facts.record['command']}, with --{foreign[0]}. "
            f"Continue it with that script, or give {command.name} another --out_dir."
        )
    if ("training_mode" in before) != (command.recipe is None):
        raise UserError(
            f"{folder} was trained with another objective. Continue it as it was started, "
            "or use another --out_dir."
        )
    stated = stated_flags.parsed(settings.given, without=("training_mode",))
    stated_flags.applied(facts.base, stated, folder)
    for name, old in changed(settings, facts).items():
        if name in _FIXED:
            raise UserError(
                f"{folder} holds a run with --{name} {old}, not {settings[name]}. {ANOTHER_RUN}"
            )
    if any(name in settings.given for name in _PRECISION):  # the two could contradict each other
        before = {name: value for name, value in before.items() if name not in _PRECISION}
    moving = following.reopened(settings, facts)
    return {n: v for n, v in before.items() if n not in moving} | _new_length(settings, before)


def _new_length(settings: Settings, before: dict[str, Any]) -> dict[str, int]:
    """Where the learning rate falls to 0 at the run's end, moving either one moves the other."""
    end, annealed = before.get("total_training_steps", 0), before.get("lr_anneal_steps", 0)
    if before.get("anneal_lr") and end == annealed and "total_training_steps" in settings.given:
        return {"lr_anneal_steps": settings["total_training_steps"]}
    new = settings.given.get("lr_anneal_steps", annealed)
    by_stage = (
        "training_mode" in before and METHODS[before["training_mode"]].load().anneals_each_stage
    )
    if new not in (0, annealed) and not by_stage and (end in (0, annealed) or new > end):
        return {"total_training_steps": new}
    return {}


def changed(settings: Settings, facts: Facts) -> dict[str, Any]:
    """The earlier values of the flags that the user now gives otherwise."""
    before = facts.record.get("flags", {})
    return {
        name: before[name]
        for name, value in settings.given.items()
        if name in before
        and name not in PATHS
        and settings.known[name].parse(before[name]) != value
    }


def too_late(settings: Settings, facts: Facts) -> list[str]:
    """The given flags that say how a run begins, and are not what this one began with."""
    if not facts.record:
        return ["init_from"] if facts.resumed else []
    before, now = facts.record["flags"], settings.given | dict(facts.paths)
    beginning = ("preset", "init_from", "teacher_model_path", "revision")
    return [name for name in beginning if name in settings.given and now[name] != before.get(name)]


def notices(settings: Settings, facts: Facts, used: Usage) -> list[str]:
    return [
        f"--{name} changes from {spell(old)} to {spell(settings[name])} for the rest of the run."
        for name, old in changed(settings, facts).items()
        if name in used and name not in ("microbatch", "preset")
    ]


def check_place(stages: list[Stage], resumed: Resumed) -> None:
    """Refuse stages among which the checkpoint would lie elsewhere than it did."""
    start = 0
    for stage in stages:
        same = (stage.name, start) == (resumed.record["stage"], resumed.record["stage_start"])
        if same and resumed.step <= start + stage.steps:
            return
        start += stage.steps
    raise UserError(
        f"{resumed.folder} is at step {resumed.step}, in a stage ({resumed.record['stage']}) that "
        "these flags would move. Keep the stage lengths as in its config.json, or use another "
        "--out_dir."
    )
