"""What the simulated GPU was asked to do, for tests to read.

with counting() as counts:
    ...
assert counts.launches < 500 and not counts.host_waits
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulated_gpu import device


class Collective(NamedTuple):
    """`nbytes` is the size of the whole buffer, and `sent` this rank's traffic in a ring."""

    name: str
    nbytes: int
    sent: float


class Capture(NamedTuple):
    pool: tuple[int, int]
    stream: int


@dataclass
class Counts:
    """`kernels` has the launches by operator, once the block has ended.

    A replay counts once, as "graph", and a capture launches nothing. Waits and slow calls are
    listed as "what at module:function:line".
    """

    kernels: Counter = field(default_factory=Counter)
    slow_foreach: list[str] = field(default_factory=list)
    host_waits: list[str] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)

    @property
    def launches(self):
        return self.kernels.total()


_open = {}


@contextmanager
def counting():
    """Counts the work of all threads."""
    counts, before = Counts(), Counter(device.launches())
    _open[id(counts)] = counts
    try:
        yield counts
    finally:
        del _open[id(counts)]
        counts.kernels = Counter(device.launches()) - before


def note(kind, event):
    for counts in list(_open.values()):
        getattr(counts, kind).append(event)


@contextmanager
def counted_as(name, launches=1):
    """For work that takes another number of kernels on a GPU than here."""
    if not device.is_capturing():
        device.count(name, launches)
    was_counted = device.set_counted(False)
    try:
        yield
    finally:
        device.set_counted(was_counted)
