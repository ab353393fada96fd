"""Values that cm derives from a run's length, and derives again when that length changes.

A run records which of its values those are, in its checkpoints and in its config.json.
"""

from collections.abc import Mapping
from typing import Any

from cm.planning.facts import Facts
from cm.planning.settings import DERIVED, Settings

LENGTH = "total_training_steps"
_AT_ANY_TIME = ("lr_warmup_steps", "save_interval", "preview_interval", "val_interval")
# These lay out the stages after pre-training, so they are fixed once one of those has begun.
_OF_THE_STAGES = (
    "pretrain_steps", "midtrain_steps", "tangent_warmup_steps", "distill_steps_per_iter",
    "consistency_steps", "critic_warmup_steps", "alpha_steps",
)  # fmt: skip
# A run that is under way keeps its rates and its curriculum.
_AT_THE_START = (
    "lr", "critic_coupling", "end_scales", "start_ema", "tune_log_mean", "tune_log_std",
)  # fmt: skip
NAMES = (*_AT_ANY_TIME, *_OF_THE_STAGES, *_AT_THE_START)


def from_config(settings: Settings, facts: Facts) -> Settings:
    """A config's derived values hold for a new run of the same length, and for no other."""
    layers = [layer for layer in settings.layers if layer.origin == DERIVED]
    same_length = all(layer.values.get(LENGTH) == settings.given.get(LENGTH) for layer in layers)
    return settings if same_length and not facts.record else settings.without_layer(DERIVED)


def reopened(settings: Settings, facts: Facts) -> set[str]:
    """The values of a resumed run that must follow its new length."""
    before = facts.record.get("flags", {}).get(LENGTH)
    if settings.given.get(LENGTH, before) == before:
        return set()
    can_move = (*_AT_ANY_TIME, *(_OF_THE_STAGES if pretrained_steps(facts) else ()))
    return {name for name in facts.record.get("derived", ()) if name in can_move}


def pretrained_steps(facts: Facts) -> int:
    """How far a resumed run has come, if it is still pre-training; else 0."""
    return facts.resumed.step if facts.resumed and facts.record.get("stage") == "pretrain" else 0


def names(settings: Settings, chosen: Mapping[str, Any], facts: Facts) -> tuple[str, ...]:
    """Those of this run's values that follow its length. `chosen` are all that cm chose for it."""
    inherited = (name for name in facts.record.get("derived", ()) if name not in settings.given)
    found = {*chosen, *inherited}
    return tuple(name for name in NAMES if name in found)
