"""A data set's pictures as latents. They are encoded once, by all the ranks, and kept on disk."""

import hashlib
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cm import dist_util, log, storage
from cm.data import caches
from cm.data.dataset import DRAWS, Dataset, Draws, Example, is_mirrored
from cm.data.decode import Unreadable
from cm.data.options import Data
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.rng import Rng

FORMAT_VERSION = 1
_UPRIGHT = np.ones(DRAWS)
_REPORT_SECONDS = 10
Posterior = Callable[[Tensor], Tensor]
"""From pictures to [B, 2, C, H, W]: the means and standard deviations of their latents."""


def drawn(mean: NDArray[np.float32], std: NDArray[np.float32], draws: Draws) -> NDArray[np.float32]:
    """From a posterior. The first of the draws is free, because latents are never cropped."""
    return mean + std * Rng(int(draws[0] * 2**52), [0]).normal("posterior", mean.shape)[0].numpy()


class Latents(Dataset):
    """The cache holds each picture's posterior, and each example is a fresh draw from it.

    It comes in parts of [pictures, sides, 2, C, H, W], whose bounds don't depend on the ranks.
    An unreadable picture's rows are NaN. All ranks must construct it.
    """

    def __init__(self, pictures: Dataset, data: Data, spec: Spec, posterior: Posterior) -> None:
        self._pictures, self._data, self._spec, self._posterior = pictures, data, spec, posterior
        self.traits, self.probe = pictures.traits, pictures.probe
        self.fingerprint, self.summary = pictures.fingerprint, pictures.summary
        size = min(128, max(2, len(pictures) // 64))
        self._parts = [range(len(self))[at : at + size] for at in range(0, len(self), size)]
        known = dist_util.from_rank0(pictures.cache_key) or self._read_all()
        setting = (known, spec.vae_digest, spec.picture_shape, data.random_flip, size)
        name = hashlib.sha256(repr(setting).encode()).hexdigest()[:32]
        self._folder = os.path.join(caches.folder("latents"), f"v{FORMAT_VERSION}-{name}")
        self._fill()

    def __len__(self) -> int:
        return len(self._pictures)

    def indices(self, seed: int, positions: range) -> list[int]:
        return self._pictures.indices(seed, positions)

    def keep_in(self, folder: str) -> None:
        self._pictures.keep_in(folder)

    def example(self, index: int, draws: Draws) -> Example:
        part, row = divmod(index, len(self._parts[0]))
        side = 1 if self._data.random_flip and is_mirrored(draws) else 0
        mean, std = np.load(self._path(part), mmap_mode="r")[row, side]
        if np.isnan(mean).any():
            self._pictures.example(index, draws)  # which names the file
            raise Unreadable(f"Picture {index} could not be encoded. Remove {self._folder}.")
        return self._pictures.conditions(index, draws)._replace(x=drawn(mean, std, draws))

    def _path(self, part: int) -> str:
        return os.path.join(self._folder, f"{part:06d}.npy")

    def _read_all(self) -> str:
        """A digest of the pictures themselves."""
        mine = {}
        for index in range(dist_util.rank(), len(self), dist_util.world_size()):
            with suppress(Unreadable):
                x = self._pictures.example(index, _UPRIGHT).x
                mine[index] = hashlib.sha256(x.tobytes()).digest()[:8]
        marks = sorted(item for some in dist_util.all_gather(mine) for item in some.items())
        return hashlib.sha256(repr(marks).encode()).hexdigest()

    def _fill(self) -> None:
        """Hosts need not share a disk: the first rank on each writes all that its host lacks."""
        place = (socket.gethostname(), self._folder)
        writes = dist_util.all_gather(place).index(place) == dist_util.rank()
        lacking = {p for p in range(len(self._parts)) if writes and not self._is_whole(p)}
        missing = sorted(set().union(*dist_util.all_gather(lacking)))
        if not missing:
            log.say(f"latents: using those cached in {self._folder}")
            return
        count, done = sum(len(self._parts[part]) for part in missing), 0
        log.say(f"latents: encoding {count} pictures with {self._spec.vae}, into {self._folder}")
        ranks, began = dist_util.world_size(), time.monotonic()
        reported = began
        for turn in (missing[at : at + ranks] for at in range(0, len(missing), ranks)):
            mine = self._encoded(turn[dist_util.rank()]) if dist_util.rank() < len(turn) else None
            for part, result in zip(turn, dist_util.all_gather(mine), strict=False):
                if isinstance(result, UserError):
                    raise result
                if part in lacking and result is not None:
                    self._write(part, result)
                done += len(self._parts[part])
            if (now := time.monotonic()) - reported > _REPORT_SECONDS:
                reported, left = now, log.duration((count - done) * (now - began) / done)
                log.say(f"latents: {done}/{count} pictures, {left} left")
        dist_util.all_gather(None)  # nobody reads before all is written

    def _shape(self, part: int) -> tuple[int, ...]:
        return (len(self._parts[part]), 2 if self._data.random_flip else 1, 2, *self._spec.shape)

    def _is_whole(self, part: int) -> bool:
        with suppress(OSError, ValueError, EOFError):
            return bool(np.load(self._path(part), mmap_mode="r").shape == self._shape(part))
        return False

    def _encoded(self, part: int) -> NDArray[np.float32] | UserError:
        """A fault is returned, so that all ranks can raise it."""
        rows, readable, pictures = np.full(self._shape(part), np.nan, np.float32), [], []
        for row, index in enumerate(self._parts[part]):
            try:
                pictures.append(self._pictures.example(index, _UPRIGHT).x)
                readable.append(row)
            except Unreadable as error:
                if not self._data.skip_unreadable:
                    return UserError(f"{error} --skip_unreadable True skips such files.")
        if pictures:
            x = torch.from_numpy(np.stack(pictures)).to(dist_util.dev())
            # A mirrored picture's latents are not the mirrored latents.
            sides = [x, x.flip(3)] if self._data.random_flip else [x]
            rows[readable] = torch.stack([self._posterior(side) for side in sides], 1).cpu().numpy()
        if not np.isfinite(rows[readable]).all():
            return UserError(f"{self._spec.vae} gives latents that are not finite. Use another.")
        return rows

    def _write(self, part: int, rows: NDArray[np.float32]) -> None:
        try:
            with storage.writing(self._path(part)) as file:
                np.save(file, rows)
        except (OSError, UserError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            raise UserError(
                f"Cannot keep the latents in {self._folder} ({cause}). Set XDG_CACHE_HOME to a "
                "folder with room for them."
            ) from error
