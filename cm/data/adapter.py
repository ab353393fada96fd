"""A researcher's own data set: anything with a length whose items are x, or (x, label)."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cm.data.dataset import Dataset, Draws, Example, mirrored
from cm.data.options import Data
from cm.errors import UserError
from cm.flags import Size


class Adapter(Dataset):
    """x is a float [C, H, W] in [-1, 1]. Labels need a `classes` attribute that names them."""

    def __init__(self, items: Sequence[Any], data: Data) -> None:
        if not len(items):
            raise UserError("The data set is empty.")
        self._items, self._flip = items, data.random_flip
        self._names = (
            () if data.class_cond is False else tuple(map(str, getattr(items, "classes", ())))
        )
        labelled = isinstance(items[0], tuple | list)
        if (labelled or data.class_cond) and not self._names and data.class_cond is not False:
            raise UserError(
                "Give the data set a `classes` attribute that names its labels, "
                "or pass class_cond=False."
            )
        self._shape: tuple[int, ...] = ()
        first = self.example(0, np.ones(4)).x
        self._shape = first.shape
        self.traits = {
            "image_size": Size(*first.shape[1:]),
            "channels": len(first),
            "class_names": self._names,
            "num_classes": len(self._names),
        }
        # The pictures themselves may be augmented at random, so they stay out of it.
        self.fingerprint = f"{zlib.crc32(repr((len(items), self.traits)).encode()):08x}"
        self.summary = f"{len(items)} images of shape {first.shape}; {len(self._names)} classes"

    def __len__(self) -> int:
        return len(self._items)

    def example(self, index: int, draws: Draws) -> Example:
        item = self._items[index]
        image, label = item[:2] if isinstance(item, tuple | list) else (item, -1)
        x = torch.as_tensor(image)
        if not x.is_floating_point() or x.ndim != 3 or x.shape != (self._shape or x.shape):
            raise UserError(
                f"Item {index} of the data set is {x.dtype} {tuple(x.shape)}. "
                "Return floats in [-1, 1], all of one shape [C, H, W]."
            )
        if self._names and not 0 <= label < len(self._names):
            raise UserError(f"Item {index} has label {label}, outside the data set's `classes`.")
        array = x.detach().float().cpu().numpy()
        if np.abs(array).max() > 16:
            raise UserError(f"Item {index} reaches {np.abs(array).max():g}. Scale it to [-1, 1].")
        return Example(
            mirrored(array, draws) if self._flip else array, int(label) if self._names else -1
        )
