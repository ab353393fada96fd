"""Moving averages of the weights: on the device or the host, and split over the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cm import dist_util
from cm.checkpoints import power_ema
from cm.checkpoints.weights import IMMATURE
from cm.training.placement import Placement


def decay(rate: str, count: int) -> float:
    """The old average's share in update number `count`."""
    if not rate.startswith(power_ema.PREFIX):
        return float(rate)
    return float((1 - 1 / count) ** (power_ema.exponent(power_ema.width(rate)) + 1))


class Averages:
    """`start_shares` say how much of each average is still its stage's first weights."""

    def __init__(self, placement: Placement, rates: Sequence[str], host: bool) -> None:
        self._placement, self._live = placement, placement.averaged
        self._host = host and dist_util.dev().type == "cuda"
        self.copies = {
            rate: [part.to("cpu" if self._host else part.device, copy=True) for part in self._live]
            for rate in rates
        }
        self.start_shares = dict.fromkeys(rates, 1.0)
        self._pending: Future[None] | None = None
        if self._host:
            self._inbox = [torch.empty_like(p, device="cpu", pin_memory=True) for p in self._live]
            # A new thread would otherwise use GPU 0.
            self._thread = ThreadPoolExecutor(
                1, "cm-average", torch.cuda.set_device, (dist_util.dev(),)
            )

    def shares(self, count: int) -> dict[str, float]:
        """By rate, the new weights' share in update number `count`."""
        return {rate: 1 - decay(rate, count) for rate in self.copies}

    def blend(self, shares: Mapping[str, Tensor]) -> None:
        """The part of an update that is made on the device."""
        if not self._host:
            self._blend(self._live, shares)

    def after_update(self, count: int) -> None:
        """The part that is made on the host."""
        self.start_shares = {r: share * decay(r, count) for r, share in self.start_shares.items()}
        if not (self._host and self.copies):
            return
        self._wait()  # the host blends one step's weights while the GPU computes the next
        for staged, part in zip(self._inbox, self._live, strict=True):
            staged.copy_(part, non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()

        def blend() -> None:
            arrived.synchronize()
            self._blend(self._inbox, self.shares(count))

        self._pending = self._thread.submit(blend)

    def _blend(self, live: list[Tensor], shares: Mapping[str, Any]) -> None:
        for rate, copies in self.copies.items():
            for copy, part in zip(copies, live, strict=True):
                copy.lerp_(part, shares[rate])

    def _wait(self) -> None:
        if self._pending is not None:
            self._pending.result()

    def _names(self) -> dict[str, str]:
        """From the keys of the network's state dict to the placement's. Tied weights share one."""
        known = {id(param): name for name, param in self._placement.params.items()}
        params = self._placement.objective.model.net.named_parameters(remove_duplicate=False)
        return {key: known[id(param)] for key, param in params if id(param) in known}

    def load(self, rate: str, tensors: Mapping[str, Tensor], start_share: float) -> None:
        """Only rank 0 needs to have the `tensors`. All ranks must call."""
        self.start_shares[rate] = start_share
        mine = self._placement.by_name(self.copies[rate])
        for key, name in self._names().items():
            whole = dist_util.from_rank0(partial(tensors.__getitem__, key))
            if name in mine:
                mine[name].copy_(self._placement.part(name, whole))

    def gathered(self) -> dict[str, dict[str, Any]]:
        """Host copies by rate, on rank 0. All ranks must call."""
        self._wait()
        names, found = self._names(), {}
        for rate, copies in self.copies.items():
            mine = self._placement.by_name(copies)
            found[rate] = {k: self._placement.whole(n, mine.get(n)) for k, n in names.items()}
        return found

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network holds its first mature average, if any. All ranks must enter."""
        mature = [rate for rate, share in self.start_shares.items() if share <= IMMATURE]
        if not mature:
            yield
            return
        self._wait()
        backup = [part.to("cpu", copy=True) for part in self._live]
        self._show(self.copies[mature[0]])
        yield  # after a fault the run ends, and the other ranks may not be there for a collective
        self._show(backup)

    def _show(self, parts: Sequence[Tensor]) -> None:
        for live, part in zip(self._live, parts, strict=True):
            live.copy_(part)
        self._placement.spread_averaged()
