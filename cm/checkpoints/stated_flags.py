"""Flags as statements about a checkpoint: they complete a bare one, and must agree with any."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cm.checkpoints.options import ClassifierSource, Source
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.flags import flags_of, spell

Stated = Mapping[str, Any]
FREE = ("dropout", "label_dropout", "sigma_min", "sigma_max", "sigma_mid")
"""Fields that the weights do not fix."""

_HEADS = ("num_heads", "num_heads_upsample", "num_head_channels")
_DERIVED = ("training_mode", "class_cond", "small_size", "classifier_pool")
_KINDS = {"edm": "diffusion", "ddpm": "diffusion", "progdist": "progdist"}


def parsed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that say something about a checkpoint."""
    known = flags_of(Spec, Source, ClassifierSource)
    names = [*flags_of(Spec), *_DERIVED]
    hints = {name: known[name].parse(value) for name, value in values.items() if name in names}
    if (x0 := values.get("predict_xstart")) is not None:
        hints.setdefault("prediction", "x0" if x0 else "noise")
        if (hints["prediction"] == "x0") != x0:
            raise UserError("--predict_xstart contradicts --prediction. Drop one.")
    return hints


def kind_of(mode: str) -> str:
    return _KINDS.get(mode, "consistency")


def applied(spec: Spec, hints: Stated, path: str) -> Spec:
    """The spec with the free fields changed; an error if another hint is untrue of it."""
    for name, value in hints.items():
        if (actual := _contradiction(spec, name, value, hints)) is not None:
            raise UserError(
                f"--{name} {spell(value)} contradicts {path}, which has {spell(actual) or 'none'}. "
                "Leave the flag out, or use another checkpoint or --out_dir."
            )
    return replace(spec, **{name: hints[name] for name in FREE if name in hints})


def _contradiction(spec: Spec, name: str, value: Any, hints: Stated) -> Any:
    """What the spec has, if that is not `value`."""
    if name == "training_mode":
        fits = kind_of(value) == spec.kind and (value != "ddpm" or spec.discrete)
        return (
            None if fits else f"a {'discrete' if spec.discrete else 'continuous'} {spec.kind} model"
        )
    derived = {"class_cond": spec.num_classes > 0, "small_size": spec.low_res}
    actual = (derived | {"classifier_pool": spec.pool}).get(name, getattr(spec, name, None))
    if name in FREE and not (name == "sigma_min" and spec.boundary):
        return None
    if name == "noise_schedule" and spec.betas:
        return "a table of betas"
    if spec.network != "adm":
        return None if actual == value else actual
    if name == "use_new_attention_order" and spec.qkv_rank == 4:
        return None  # consistency_models ignores it
    if name in _HEADS:
        stated: dict[str, Any] = {"num_head_channels": -1} if "num_heads" in hints else {}
        stated |= {key: hints[key] for key in _HEADS if key in hints}
        other = replace(spec, **stated)
        if spec.heads_by_block() == other.heads_by_block():
            return None
        return ", ".join(f"{key} {getattr(spec, key)}" for key in _HEADS)
    if name in ("channel_mult", "attention_resolutions"):
        other, mine = replace(spec, **{name: value}).explicit(), spec.explicit()
        same = (
            other.widths == mine.widths
            and other.attention_resolutions == mine.attention_resolutions
        )
        return None if same else getattr(mine, name)
    return None if actual == value else actual
