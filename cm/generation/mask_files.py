"""Writes one segmented case: its mask, its uncertainty and an overlay."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cm import guard, purposes, storage
from cm.data.cases import Case
from cm.data.scans import Reader
from cm.diffusion.options import Spec
from cm.generation.outputs import write_png
from cm.purposes import Purpose

_PURPOSE = Purpose.SEGMENTATION
_PROBED = 16
# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = np.array(
    [(230, 159, 0), (86, 180, 233), (0, 158, 115), (240, 228, 66), (213, 94, 0), (204, 121, 167)]
)


def check(folder: str, cases: Sequence[Case], reader: Reader) -> None:
    """Call on one rank, before the work. The results of other cases may stay."""
    paths = [path for case in cases for path in _paths(folder, case)]
    if any(case.mask for case in cases):
        paths += [storage.join(folder, name) for name in ("scores.csv", "scores.json")]
    inputs = (reader.where(name) for case in cases for name in (*case.images, case.mask) if name)
    guard.check(((path, _PURPOSE) for path in paths), inputs)
    others = sorted(set(guard.files_in(storage.join(folder, "masks"))) - set(paths))
    # A prediction among true masks would be trained on as one.
    guard.check_unmixed([path for path in others[:_PROBED] if not purposes.serves(path, _PURPOSE)])
    guard.note_others(others)


def _paths(folder: str, case: Case) -> list[str]:
    """Of the mask, the uncertainty and the overlay."""
    extension = "nii.gz" if case.is_volume else "png"
    kinds = (("masks", extension), ("uncertainty", extension), ("overlays", "png"))
    return [storage.join(folder, kind, f"{case.name}.{end}") for kind, end in kinds]


def write(
    folder: str,
    case: Case,
    reader: Reader,
    spec: Spec,
    image: NDArray[Any],
    labels: NDArray[np.int32],
    uncertainty: NDArray[np.uint8],
) -> None:
    """All arrays are [S, H, W, ...]. A volume's overlay shows its slice with the most labels."""
    mask_path, uncertainty_path, overlay_path = _paths(folder, case)
    if case.is_volume:
        source = reader.nifti(case.images[0])
        small = np.result_type(*map(np.min_scalar_type, spec.mask_values))
        _write_nifti(mask_path, labels.astype(small), source)
        _write_nifti(uncertainty_path, uncertainty, source)
    else:
        write_png(mask_path, _picture(labels[0], spec), _PURPOSE)
        write_png(uncertainty_path, Image.fromarray(uncertainty[0]), _PURPOSE)
    fullest = int((labels != spec.mask_values[0]).sum((1, 2)).argmax())
    write_png(overlay_path, overlay(image[fullest], labels[fullest], spec), _PURPOSE)


def overlay(image: NDArray[Any], labels: NDArray[np.int32], spec: Spec) -> NDArray[np.uint8]:
    base = image if image.shape[2] == 3 else image[:, :, :1]
    index = np.searchsorted(spec.mask_values, labels)
    tinted = 0.55 * base + 0.45 * _COLOURS[(index - 1) % len(_COLOURS)]
    return np.where(index[:, :, None] > 0, tinted, base).astype(np.uint8)


def _picture(labels: NDArray[np.int32], spec: Spec) -> Image.Image:
    """In the form that the training masks had."""
    if spec.mask_mode == "RGB":
        return Image.fromarray((labels[:, :, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8))
    labels = labels * 255 if spec.mask_mode == "binary" else labels
    picture = Image.fromarray(labels.astype(np.uint8 if max(spec.mask_values) < 256 else np.uint16))
    if spec.mask_mode == "P":
        picture.putpalette(spec.mask_palette)
    return picture


def _write_nifti(path: str, slices: NDArray[Any], source: Any) -> None:
    """With the scan's header, so that every viewer puts the two in one place."""
    values = slices.transpose(1, 2, 0).reshape(source.shape[:3])
    volume = type(source)(values, source.affine, source.header, dtype=values.dtype)
    volume.header.set_intent("none")
    volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's display range
    volume.header.extensions.clear()
    storage.write(path, purposes.gzipped(volume.to_bytes(), _PURPOSE))
