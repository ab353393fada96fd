"""Reads a segmentation case as a stack of slices, and turns masks into images and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cm import storage
from cm.data import decode, volumes
from cm.data.cases import Case
from cm.data.mirror import Mirror
from cm.errors import Unreadable, parsing
from cm.flags import Size

Labels = NDArray[np.int32]


@dataclass(frozen=True)
class Mask:
    """`labels`: [S, H, W]. `mode` is L, P or RGB; a colour's label is its 24 bits."""

    labels: Labels
    mode: str = "L"
    palette: tuple[int, ...] = ()


class Reader:
    def __init__(self, folder: str, mirror: Mirror, as_released: bool = False) -> None:
        self.folder, self._mirror, self._as_released = folder, mirror, as_released

    def where(self, name: str) -> str:
        return storage.join(self.folder, name)

    def image(self, case: Case) -> NDArray[Any]:
        """[S, H, W, C] on the scale 0..255. All but 8-bit pictures are stretched by percentiles."""
        if not case.is_volume:
            picture = self._picture(case.images[0])
            if picture.mode.startswith("I") or picture.mode == "F":
                return stretch(np.asarray(picture, np.float32))[None, :, :, None]
            return decode.clean(picture, self.where(case.images[0]), self._as_released)[None]
        stacks = [self._volume(name, case) for name in case.images]
        for name, stack in zip(case.images, stacks, strict=True):
            if stack.shape != stacks[0].shape:
                raise Unreadable(f"{self.where(name)} differs in size from {case.images[0]}.")
        channels = [channel for stack in stacks for channel in np.moveaxis(stack, 3, 0)]
        return np.stack([stretch(channel) for channel in channels], axis=3)

    def mask(self, case: Case, shape: Sequence[int] | None, binary: bool) -> Mask:
        """`shape` is the image's, which the mask must match."""
        assert case.mask is not None
        where, mode, palette = self.where(case.mask), "L", ()
        values: NDArray[Any]
        if case.mask.lower().endswith((".nii", ".gz")):
            values = self._volume(case.mask, case)[..., 0]
        else:
            picture = self._picture(case.mask)
            if picture.mode == "P":
                mode, palette = "P", tuple(picture.getpalette() or ())  # type: ignore[assignment]
            plain = picture.mode in ("P", "L", "F") or picture.mode.startswith("I")
            values = np.asarray(picture if plain else picture.convert("RGB"))[None]
            if values.ndim == 4 and decode.is_grey(values[0]):
                values = values[..., 0]
            elif values.ndim == 4:
                mode, values = "RGB", values @ np.array([65536, 256, 1])
            if binary and case.mask.lower().endswith((".jpg", ".jpeg")):
                values = np.asarray(picture.convert("L"))[None] > 127  # ringing is not a label
        if shape is not None and values.shape != tuple(shape[:3]):
            raise Unreadable(
                f"The mask {where} is {_spelt(values.shape)}, but its image is "
                f"{_spelt(shape[:3])}. Make them the same size."
            )
        if binary:
            return Mask((values > 0).astype(np.int32))
        if values.dtype.kind == "f" and (values != values.round()).any():
            raise Unreadable(
                f"The mask {where} has fractions. Round it, or give --binary_masks True."
            )
        return Mask(values.astype(np.int32), mode, palette)

    def nifti(self, name: str) -> Any:
        return volumes.opened(self._mirror.local(self.where(name)), self.where(name))

    def _picture(self, name: str) -> Image.Image:
        where = self.where(name)
        with parsing(where, "Replace it."), storage.reading(self._mirror.local(where)) as file:
            return decode.opened(file, where, decode.WHOLE)

    def _volume(self, name: str, case: Case) -> NDArray[np.float32]:
        """[S, H, W, C], laid out as the case's first volume, and sliced on its third axis."""
        first = self.nifti(case.images[0]) if case.is_volume else None
        return volumes.voxels(self.nifti(name), self.where(name), first).transpose(2, 0, 1, 3)


def _spelt(shape: Sequence[int]) -> str:
    return "x".join(map(str, (*shape[1:], shape[0]) if shape[0] > 1 else shape[1:]))


def stretch(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """The 0.5th to 99.5th percentile of one channel of a whole picture or volume, as 0..255."""
    low = np.percentile(values, 0.5)
    # A scan is mostly background, which must not pull the top down.
    above = values[values > low]
    high = np.percentile(above, 99.5) if above.size else low + 1
    return ((values - low) * (255 / (high - low))).clip(0, 255).astype(np.float32)


def fit_image(pixels: NDArray[Any], size: Size) -> NDArray[np.float32]:
    """One slice as [C, H, W] in [-1, 1]. The aspect ratio is not kept, so nothing is cropped."""
    return decode.signed(
        decode.resize(np.ascontiguousarray(pixels), size, Image.Resampling.BILINEAR)
    )


def fit_labels(labels: Labels, size: Size) -> Labels:
    """By nearest neighbour, so that no new label appears."""
    rows, columns = (
        ((np.arange(n) + 0.5) * old / n).astype(int)
        for n, old in zip(size, labels.shape, strict=True)
    )
    return labels[np.ix_(rows, columns)]


def mask_channels(values: Sequence[int]) -> int:
    return 1 if len(values) == 2 else len(values)


def as_image(labels: Labels, values: Sequence[int]) -> NDArray[np.float32]:
    """One channel of ±1 for each label; two labels need only the second's."""
    wanted = np.array(values[-mask_channels(values) :])[:, None, None]
    return np.where(labels == wanted, np.float32(1), np.float32(-1))
