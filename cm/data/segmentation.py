"""Segmentation as a data set: the mask is the image to generate, and the scan its condition."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cm import dist_util, limits, storage
from cm.data import cases as layouts
from cm.data import decode, released, scans
from cm.data.cases import Case
from cm.data.dataset import Cache, Dataset, Draws, Example, mirrored
from cm.data.mirror import Mirror
from cm.data.options import Data, Scans
from cm.errors import UserError
from cm.flags import Size


@dataclass(frozen=True)
class _Seen:
    """One case, as the look before training finds it."""

    shape: tuple[int, ...]
    values: tuple[int, ...]
    mode: str
    palette: tuple[int, ...]


class Masks(Dataset):
    """Call `resize` before use. All ranks must construct it, and share the first look."""

    def __init__(self, data: Data, options: Scans, trained_on: str = "") -> None:
        """`trained_on` is the fingerprint of the data that a resumed run had."""
        is_old = released.is_its(trained_on)
        folder = storage.absolute(data.data_dir)
        self._mirror, self._cache = Mirror(), Cache()
        self._reader = scans.Reader(folder, self._mirror, is_old)
        self._flip, self._binary = data.random_flip, options.binary_masks
        self._cases = dist_util.from_rank0(
            lambda: layouts.find(folder, options.data_name, True, is_old)
        )
        seen = self._look()
        self._starts = np.cumsum([0] + [case.shape[0] for case in seen])
        self._values = _labels(self._cases, seen)
        self._channels = data.channels or max(case.shape[3] for case in seen)
        for case, found in zip(self._cases, seen, strict=True):
            decode.with_channels(np.zeros((1, 1, found.shape[3])), self._channels, case.images[0])
        self.native_size = Size(
            *np.median([case.shape[1:3] for case in seen], axis=0).astype(int).tolist()
        )
        styled = max(seen, key=lambda case: case.mode != "L")
        self.traits = {
            "channels": scans.mask_channels(self._values),
            "cond_channels": self._channels,
            "num_classes": 0,
            "class_names": (),
            "mask_values": self._values,
            "mask_mode": "binary" if self._binary else styled.mode,
            "mask_palette": styled.palette,
        }
        digest = hashlib.sha256(repr((self._cases, seen)).encode()).hexdigest()[:16]
        self.fingerprint = released.versioned(digest, is_old)
        self.summary = (
            f"{len(self)} images in {len(seen)} cases from {folder}, with {self._channels} "
            f"channel(s); mask values {', '.join(map(str, self._values))}"
        )

    def resize(self, size: Size) -> None:
        self._size = self.traits["image_size"] = size

    def __len__(self) -> int:
        return int(self._starts[-1])

    def example(self, index: int, draws: Draws) -> Example:
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        case = self._cases[number]
        if case.is_volume:  # unpacked once for the host; a slice of a .gz costs the whole volume
            key = f"{self._reader.where(case.images[0])}.npy"
            path = self._mirror.made(key, lambda target: self._unpack(case, target))
            both = np.load(path, mmap_mode="r")[index - self._starts[number]]
        else:
            both = self._cache.get(number, lambda: self._fitted(case)[0])
        both = mirrored(both, draws) if self._flip else both
        return Example(scans.as_image(both[-1], self._values), -1, np.array(both[:-1]))

    def _unpack(self, case: Case, target: str) -> None:
        with storage.writing(target) as file:
            np.save(file, self._fitted(case))

    def _fitted(self, case: Case) -> NDArray[np.float32]:
        """[S, C + 1, H, W]: the image, then the labels, which float32 holds exactly."""
        image = self._reader.image(case)
        labels = self._reader.mask(case, image.shape, self._binary).labels
        slices = []
        for pixels, mask in zip(image, labels, strict=True):
            x = scans.fit_image(decode.with_channels(pixels, self._channels, case.name), self._size)
            slices.append(
                np.concatenate([x, scans.fit_labels(mask, self._size)[None]], dtype=np.float32)
            )
        return np.stack(slices)

    def _look(self) -> list[_Seen]:
        """Read every case once, so that a bad pair is named before training, not during it."""

        def look(case: Case) -> _Seen | UserError:
            try:
                shape = self._reader.image(case).shape
                mask = self._reader.mask(case, shape, self._binary)
            except UserError as error:
                return error
            return _Seen(shape, tuple(np.unique(mask.labels).tolist()), mask.mode, mask.palette)

        ranks = dist_util.world_size()
        with ThreadPoolExecutor(4) as pool:
            parts = dist_util.all_gather(
                list(pool.map(look, self._cases[dist_util.rank() :: ranks]))
            )
        seen = []
        for index in range(len(self._cases)):
            if isinstance(found := parts[index % ranks][index // ranks], UserError):
                raise found
            seen.append(found)
        return seen


def _labels(cases: Sequence[Case], seen: Sequence[_Seen]) -> tuple[int, ...]:
    values = sorted({value for case in seen for value in case.values})
    if len(values) > limits.MASK_VALUES:
        worst = max(zip(seen, cases, strict=True), key=lambda pair: len(pair[0].values))[1]
        raise UserError(
            f"The masks have {len(values)} distinct values, as {worst.mask} shows: they were "
            "probably smoothed or saved as JPEG. Save them as PNG, or give --binary_masks True."
        )
    if len(values) < 2:
        raise UserError(
            f"Every mask pixel is {values[0]}, so there is nothing to learn. Check them."
        )
    return tuple(values)
