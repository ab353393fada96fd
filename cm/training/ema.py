"""Moving averages of the weights: on the device or the host, and split over the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from cm import dist_util
from cm.checkpoints import power_ema
from cm.checkpoints.weights import IMMATURE, on_host
from cm.training import parallel


def decay(rate: str, count: int) -> float:
    """The old average's share in update number `count`."""
    if not rate.startswith(power_ema.PREFIX):
        return float(rate)
    return float((1 - 1 / count) ** (power_ema.exponent(power_ema.width(rate)) + 1))


class Averages:
    """`start_shares` say how much of each average is still its stage's first weights."""

    def __init__(self, net: nn.Module, rates: Sequence[str], host: bool) -> None:
        self._all = dict(net.named_parameters())
        self._owners = parallel.owners_of(self._all)
        me = dist_util.rank()
        self._params: dict[str, Tensor] = {
            n: p for n, p in self._all.items() if self._owners[n] == me
        }
        self._host = host and next(net.parameters()).is_cuda
        self._copies = {
            rate: [
                p.detach().to("cpu" if self._host else p.device, copy=True)
                for p in self._params.values()
            ]
            for rate in rates
        }
        self.start_shares = dict.fromkeys(rates, 1.0)
        self._pending: Future[None] | None = None
        if self._host:
            self._inbox = [
                torch.empty_like(p, device="cpu", pin_memory=True) for p in self._params.values()
            ]
            self._thread = ThreadPoolExecutor(
                1,
                "cm-average",
                torch.cuda.set_device,
                (dist_util.dev(),),  # not GPU 0
            )

    @torch.no_grad()
    def update(self, count: int) -> None:
        decays = {rate: decay(rate, count) for rate in self._copies}
        self.start_shares = {
            rate: share * decays[rate] for rate, share in self.start_shares.items()
        }
        params = list(self._params.values())
        if not params or not decays:
            return
        if not self._host:
            self._blend(params, decays)
            return
        self._wait()  # the host blends one step's weights while the GPU computes the next
        for staged, param in zip(self._inbox, params, strict=True):
            staged.copy_(param, non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()

        def blend() -> None:
            arrived.synchronize()
            self._blend(self._inbox, decays)

        self._pending = self._thread.submit(blend)

    def _blend(self, params: list[Tensor], decays: Mapping[str, float]) -> None:
        for rate, copies in self._copies.items():
            torch._foreach_lerp_(copies, params, 1 - decays[rate])

    def _wait(self) -> None:
        if self._pending is not None:
            self._pending.result()

    def load(self, rate: str, tensors: Mapping[str, Tensor], start_share: float) -> None:
        """Only rank 0 needs to have the `tensors`. All ranks must call."""
        self.start_shares[rate] = start_share
        mine = dict(zip(self._params, self._copies[rate], strict=True))
        for name in self._all:
            tensor = dist_util.from_rank0(partial(tensors.__getitem__, name))
            if name in mine:
                mine[name].copy_(tensor)

    def gathered(self) -> dict[str, dict[str, Tensor]]:
        """Host copies by rate, on rank 0. All ranks must call."""
        self._wait()
        found: dict[str, dict[str, Tensor]] = {rate: {} for rate in self._copies}
        for rate, copies in self._copies.items():
            mine = dict(zip(self._params, copies, strict=True))
            for name, param in self._all.items():
                if (
                    copy := parallel.on_rank0(mine.get(name), param, self._owners[name])
                ) is not None:
                    found[rate][name] = copy
        return found

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network holds its first mature average, if any. All ranks must enter."""
        mature = [rate for rate, share in self.start_shares.items() if share <= IMMATURE]
        if not mature:
            yield
            return
        self._wait()
        backup = on_host(self._all)
        try:
            for param, copy in zip(self._params.values(), self._copies[mature[0]], strict=True):
                param.detach().copy_(copy)
            for name, owner in self._owners.items():
                dist_util.sync_params([self._all[name]], owner)
            yield
        finally:
            for name, param in self._all.items():
                param.detach().copy_(backup[name])
