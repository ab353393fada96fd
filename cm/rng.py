"""Every random draw is a function of (seed, sample position, purpose).

Results therefore don't depend on the ranks or the microbatch, and resuming needs no generator
state. The streams are SplitMix64 (Steele et al. 2014), which needs only integer arithmetic, so
noise is made on the device that uses it and is the same on every device up to rounding.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def derive(seed: int, purpose: str) -> int:
    """A 63-bit seed for one purpose."""
    key = f"{seed}/{purpose}".encode(errors="surrogateescape")  # a file's name may be any bytes
    digest = hashlib.blake2b(key, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def keys(seed: int, purpose: str, ids: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each id."""
    bits = np.array(ids, np.uint64, ndmin=1) * np.uint64(_GOLDEN) + np.uint64(derive(seed, purpose))
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def host_uniform(seed: int, purpose: str, ids: ArrayLike) -> NDArray[np.float64]:
    """A number in (0, 1) for each id."""
    return ((keys(seed, purpose, ids) >> np.uint64(12)) + 0.5) / 2.0**52


def upload(array: NDArray[np.generic] | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Rng:
    """One random stream for each sample of a batch. The same purpose gives the same draw."""

    def __init__(self, seed: int, ids: Sequence[int], device: torch.device | str = "cpu") -> None:
        self._seed = seed
        self._ids = np.asarray(ids, np.uint64)
        self._device = torch.device(device)

    def uniform(self, purpose: str) -> Tensor:
        """[B], in [0, 1)."""
        top = keys(self._seed, purpose, self._ids) >> np.uint64(40)
        return upload((top / 2.0**24).astype(np.float32), self._device)

    def integers(self, purpose: str, count: int) -> Tensor:
        """[B], uniform on 0..count-1."""
        drawn = keys(self._seed, purpose, self._ids) % np.uint64(count)
        return upload(drawn.astype(np.int64), self._device)

    def normal(self, purpose: str, shape: Sequence[int] = ()) -> Tensor:
        """[B, *shape], standard normal."""
        start = upload(keys(self._seed, purpose, self._ids).view(np.int64), self._device)
        counter = torch.arange(1, math.prod(shape) + 1, device=self._device)
        bits = start[:, None] + counter * _signed(_GOLDEN)
        for shift, factor in _ROUNDS:
            # torch has no unsigned shift, so the sign's copies are masked off.
            bits ^= (bits >> shift) & ((1 << 64 - shift) - 1)
            bits *= _signed(factor)
        # The top 24 bits, centred, fill (-1, 1) exactly in float32.
        spread = (bits >> 40).float().add_(0.5).mul_(2.0**-23)
        return spread.erfinv_().mul_(math.sqrt(2)).view(-1, *shape)


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value
