"""What the trainer knows of data: examples by position in an endless, seeded stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cm import rng

T = TypeVar("T")
Draws = NDArray[np.float64]
DRAWS = 4
_CACHE_BYTES = 2**30


class Batch(NamedTuple):
    """x: [B, C, H, W] in [-1, 1]; y: [B] labels, -1 for none; image: a condition; weight: [B]."""

    x: Tensor
    y: Tensor | None = None
    image: Tensor | None = None
    weight: Tensor | None = None

    def rows(self, start: int, stop: int) -> Self:
        return type(self)(*(part if part is None else part[start:stop] for part in self))  # type: ignore[arg-type]


class Example(NamedTuple):
    """One row of a batch, on the host."""

    x: NDArray[np.float32]
    y: int = -1
    image: NDArray[np.float32] | None = None
    weight: float = 1.0


class Dataset(ABC):
    """`traits` are the fields of a model's spec that the data decides."""

    traits: dict[str, Any]
    fingerprint: str
    summary: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, draws: Draws) -> Example:
        """`draws` are DRAWS numbers in (0, 1), for augmentation. Threads call this at once."""

    def indices(self, seed: int, positions: range) -> list[int]:
        return shuffled(seed, len(self), positions)

    def keep_in(self, folder: str) -> None:  # noqa: B027
        """Store in the run's folder whatever a resume could not make again."""


def shuffled(seed: int, count: int, positions: Iterable[int]) -> list[int]:
    """Each epoch is a permutation keyed by the seed and the epoch."""
    return [int(_order(seed, count, p // count)[p % count]) for p in positions]


@lru_cache(maxsize=4)
def _order(seed: int, count: int, epoch: int) -> NDArray[np.int64]:
    return np.argsort(rng.keys(seed, f"epoch {epoch}", np.arange(count)))


def mirrored(array: NDArray[np.float32], draws: Draws) -> NDArray[np.float32]:
    return array[..., ::-1] if draws[3] < 0.5 else array


class Cache:
    """The first gigabyte of decoded pictures. With shuffled epochs, evicting gains nothing."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}
        self._room = _CACHE_BYTES

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key in self._items:
            return self._items[key]
        item = make()
        if self._room > 0:
            parts: Any = item if isinstance(item, tuple) else (item,)
            self._room -= sum(part.nbytes + 200 for part in parts)
            self._items[key] = item
        return item
