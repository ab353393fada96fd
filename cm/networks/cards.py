"""The speed and memory of devices, for plans that are made before anything is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_KERNEL_SECONDS = 3e-6  # a GPU takes this long over the smallest kernel
_REACHED_FLOPS, _REACHED_BANDWIDTH = 0.5, 0.8  # shares of the peak rates


@dataclass(frozen=True)
class Card:
    """A device, in bytes and seconds. `flops` is the peak of dense products in half precision.

    `link` is the bandwidth between ranks, and `launch` the host's time to start one kernel.
    """

    name: str
    capability: tuple[int, int]
    processors: int
    memory: float
    flops: float
    bandwidth: float
    link: float
    launch: float = 40e-6

    @property
    def sustained_flops(self) -> float:
        """About what a whole step reaches, if its batch keeps the device busy."""
        return self.flops / 3

    def step_seconds(self, flops: float, moved: float, launches: float, sent: float) -> float:
        """The host or the device, whichever is slower. `moved` and `sent` are in bytes."""
        busy = flops / (_REACHED_FLOPS * self.flops) + moved / (_REACHED_BANDWIDTH * self.bandwidth)
        return max(launches * self.launch, busy + launches * _KERNEL_SECONDS + sent / self.link)


CARDS = {
    "h100": Card("H100", (9, 0), 132, 85e9, 989e12, 3.35e12, 300e9),
    "a100": Card("A100 (40 GB)", (8, 0), 108, 42e9, 312e12, 1.55e12, 200e9),
    "4090": Card("RTX 4090", (8, 9), 128, 25e9, 165e12, 1.0e12, 8e9),
    "t4": Card("T4", (7, 5), 40, 15.6e9, 65e12, 0.32e12, 5e9),
}

assumed: Card | None = None
"""The card of --dry_run_gpu. While it is set, questions about "cuda" get its answers."""


@contextmanager
def assuming(name: str) -> Iterator[None]:
    """An empty name assumes nothing."""
    global assumed
    assumed = CARDS[name] if name else None
    try:
        yield
    finally:
        assumed = None
