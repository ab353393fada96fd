"""Dice and IoU of label maps."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def counts(
    predicted: NDArray[np.integer], true: NDArray[np.integer], values: Sequence[int]
) -> NDArray[np.int64]:
    """For each value: the pixels in both maps, and the sum of the two areas. Counts add up."""
    pairs = ((predicted == value, true == value) for value in values)
    return np.array([[(a & b).sum(), a.sum() + b.sum()] for a, b in pairs], np.int64)


def scores(shared: int, areas: int) -> dict[str, float]:
    """A label that neither map has counts as a perfect match."""
    if not areas:
        return {"dice": 1.0, "iou": 1.0}
    return {"dice": 2 * shared / areas, "iou": shared / (areas - shared)}
