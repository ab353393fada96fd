"""Checks what a weights or state file says of itself, before anything is built from it."""

import typing
from typing import Any

from cm import limits, records
from cm.diffusion.options import Spec
from cm.errors import Unreadable, UserError, parsing
from cm.flags import flags_of
from cm.networks.table import NETWORKS, driver_of

_RANGES = {
    "channels": (1, limits.CHANNELS),
    "cond_channels": (0, limits.CHANNELS),
    "num_classes": (0, limits.CLASSES),
    "low_res": (0, limits.IMAGE_SIDE),
    "scales": (0, limits.NOISE_LEVELS),
    "vector_size": (0, limits.CLASSES),
    "latent_channels": (0, limits.CHANNELS),
    "latent_factor": (1, limits.PATCH),
    "text_size": (0, limits.WIDTH),
    "lora_rank": (0, limits.WIDTH),
    "steps_offset": (0, limits.NOISE_LEVELS),
    "named_height": (0, limits.IMAGE_SIDE),
    "qkv_rank": (3, 4),
}
_KINDS = ("diffusion", "consistency", "progdist", "meanflow", "classifier")
_RECORD = {
    "command": str, "family": str, "flags": dict[str, Any], "data": str, "seen": int, "stage": str,
    "stage_start": int, "start_shares": dict[str, float], "roles": list[str],
}  # fmt: skip


def spec(text: Any, path: str) -> Spec:
    """It must pass every check that flags do."""
    where, kinds = f"The model's description in {path}", typing.get_type_hints(Spec)
    fields = records.read(text, where, {"image_size": kinds["image_size"]}, kinds)
    with parsing(where, records.RESTORE):
        if unknown := fields.keys() - kinds.keys():
            raise ValueError(f"it has the unknown field {min(unknown)!r:.60}")
        found = Spec.from_json(text)
        try:
            check(found)
        except UserError as error:
            raise Unreadable(f"{path} describes a model that cm cannot build: {error}") from error
        return found


def check(found: Spec) -> None:
    for name, item in flags_of(Spec).items():
        if name != "network":  # a file may have one that the flag does not offer
            item.parse(getattr(found, name))
    for name, (low, high) in _RANGES.items():
        if not low <= getattr(found, name) <= high:
            raise UserError(f"{name} must lie between {low} and {high:,}.")
    masks, windows = found.mask_values, found.scan_windows
    sound = {
        "kind": found.kind in _KINDS and (found.kind == "classifier") == bool(found.pool),
        "network": found.network in NETWORKS,
        "class_names": len(found.class_names) <= found.num_classes,
        "betas": len(found.betas) in (0, found.diffusion_steps)
        and all(0 < beta <= 1 for beta in found.betas),
        "scales": found.kind != "progdist" or found.scales > 0,
        "takes_gap": found.kind != "meanflow" or found.takes_gap,
        "latent_scale": len(found.latent_shift) == len(found.latent_scale)
        and len(found.latent_scale) in (0, found.latent_channels)
        and all(found.latent_scale),
        "vae_black": found.vae_black in (-1, 0 if found.latent_scale else -1),
        "low_res": not found.low_res or found.cond_channels > 0,
        "mask_values": not masks
        or (
            found.channels == (1 if len(masks) == 2 else len(masks))
            and all(abs(value) < 2**31 for value in masks)
        ),
        "scan_windows": len(windows) in (0, 2 * found.cond_channels)
        and all(a < b or a == b == 0 for a, b in zip(windows[::2], windows[1::2], strict=True)),
        "mask_palette": len(found.mask_palette) <= 3 * 256
        and all(0 <= value <= 255 for value in found.mask_palette),
    }
    for name, holds in sound.items():
        if not holds:
            raise UserError(f"its {name} cannot be {getattr(found, name)!r:.60}.")
    driver_of(found.network).check(found)


def notes(text: Any, path: str) -> dict[str, Any]:
    return records.read(text, path, optional={"start_share": float})


def run_record(text: Any, path: str) -> dict[str, Any]:
    record = records.read(text, path, _RECORD, {"derived": list[str], "budget": str})
    if not 0 <= record["seen"] <= limits.STEPS * limits.BATCH or record["stage_start"] < 0:
        raise Unreadable(f"{path} has an impossible place in its run. {records.RESTORE}")
    return record
