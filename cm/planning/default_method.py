"""The method of a run that names none. It never depends on free memory or on the ranks."""

from collections.abc import Mapping
from typing import Any

from cm.flags import flags_of
from cm.methods import table as methods
from cm.methods.table import METHODS
from cm.planning.facts import DataFacts, Facts, TrainCommand
from cm.planning.settings import Settings

_FEWEST_STEPS = 100  # for more than two stages, or for a download
_SMALLEST_SIDE = 16  # that leaves an encoder something to see


def choose(settings: Settings, facts: Facts, data: DataFacts) -> str:
    has_start = settings["teacher_model_path"] or settings["init_from"]
    reasons_for_plain = (
        settings["pretrain_steps"] == 0 and not has_start,
        "distill" in settings,  # which is a flag of the plain method
        settings["total_training_steps"] < _FEWEST_STEPS and not facts.flops,
        data.traits.get("cond_channels"),  # matching does not hold a sample to its condition image
    )
    is_tuned = facts.base is not None and not settings["teacher_model_path"]
    if not any(reasons_for_plain):
        suits = data.has_real_groups and _suits_encoders(data.traits) and not facts.lacks_encoders
        has_two_models = settings["teacher_model_path"] and settings["init_from"]
        if suits and not (has_two_models or _names_another(settings)):
            return methods.DEFAULT
        if not (is_tuned and facts.base and facts.base.kind != "diffusion"):
            return methods.DISTILLING
    return methods.continuing(facts.base) if is_tuned and facts.base else methods.PLAIN


def keeps_kind(settings: Settings, command: TrainCommand, facts: Facts) -> bool:
    """Whether a starting model is trained on as what it is, rather than made a one-step model."""
    if facts.base is None or settings["teacher_model_path"]:
        return False
    is_plain_start = command.name == "image_train" and command.recipe is None and not facts.resumed
    return not is_plain_start or bool(facts.base.base_model) or _names_another(settings)


def teacher_as_start(settings: Settings, command: TrainCommand, facts: Facts) -> dict[str, Any]:
    """Transport learns from the data alone, so its teacher is only where it starts.

    The folder's classes and channels may then differ from the teacher's, as with --init_from.
    """
    path, before = settings.given.get("teacher_model_path"), facts.record.get("flags", {})
    if not path or "init_from" in settings.given or command.recipe:
        return {}
    if facts.resumed:
        is_start = before.get("init_from") and not before.get("teacher_model_path")
    elif "training_mode" in settings:
        is_start = settings["data_dir"] and settings["training_mode"] == methods.DEFAULT
    else:
        is_long = settings.values().get("total_training_steps", _FEWEST_STEPS) >= _FEWEST_STEPS
        suits = facts.base and _suits_encoders(vars(facts.base)) and not _names_another(settings)
        is_start = settings["data_dir"] and is_long and suits
    return {"init_from": path, "teacher_model_path": ""} if is_start else {}


def _suits_encoders(traits: Mapping[str, Any]) -> bool:
    """Latents would need a gradient through the VAE, and captions leave one picture to a group."""
    others = ("vae", "text_size", "vector_size", "cond_channels")
    is_picture = traits.get("channels") in (1, 3) and min(traits["image_size"]) >= _SMALLEST_SIDE
    return is_picture and not any(map(traits.get, others))


def _names_another(settings: Settings) -> bool:
    """Whether the user has given a flag that only other methods read."""
    others = flags_of(*methods.GROUPS).keys() - flags_of(*METHODS[methods.DEFAULT].groups).keys()
    return not (others - {"training_mode"}).isdisjoint(settings.given)
