"""Runs a step's parts: eagerly, or as CUDA graphs once a replay has been seen to match."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cm import dist_util, log
from cm.errors import first_line
from cm.networks import graphs
from cm.networks.graphs import Work

_TOLERANCE = 0.1  # of the step's own size; Adam magnifies the rounding of gradients near zero
State = Sequence[Sequence[Tensor]]


class Part(NamedTuple):
    """One that is not `on_host` depends on tensors alone, and leaves its results in tensors."""

    run: Work
    on_host: bool = False


def run(parts: Sequence[Part]) -> None:
    for part in parts:
        part.run()


def recorded(
    parts: Sequence[Part], state: State, feed: Callable[[bool], None], exact: bool
) -> Sequence[Part]:
    """Make one step, and return the parts that are to make the later ones. All ranks must call.

    `state` is all that a step changes, by kind, and it ends as an eager step leaves it.
    `feed(True)` sends this step's numbers. The recording sees another step's, so that the check
    finds any that got baked in.
    """
    before = _copied(state)
    run(parts)
    after = _copied(state)
    fault, replays = "", list(parts)
    try:
        feed(False)
        replays = _as_graphs(parts)
    except RuntimeError as error:
        fault = f"recording failed ({first_line(error)})"
    feed(True)
    if not any(dist_util.all_gather(fault)):
        _restore(state, before)
        run(replays)
        if not _agree(_copied(state), after, before, exact):
            fault = "a replayed step differs from an eager one"
    if fault := next(filter(None, dist_util.all_gather(fault)), ""):
        graphs.fall_back(fault)
        _restore(state, before)
        run(replays := list(parts))  # once more, for its results
    else:
        log.say("the step is replayed as a CUDA graph")
    _restore(state, after)
    return replays


def _as_graphs(parts: Sequence[Part]) -> list[Part]:
    """Neighbours on the device become one graph."""
    recorder, found = graphs.Recorder(), []
    for on_host, neighbours in itertools.groupby(parts, key=lambda part: part.on_host):
        group = list(neighbours)
        found += group if on_host else [Part(recorder.record(partial(run, group)))]
    return found


def _copied(state: State) -> State:
    return [[tensor.detach().to("cpu", copy=True) for tensor in kind] for kind in state]


def _restore(state: State, copies: State) -> None:
    for tensor, copy in zip(itertools.chain(*state), itertools.chain(*copies), strict=True):
        tensor.detach().copy_(copy)


def _agree(replayed: State, eager: State, before: State, exact: bool) -> bool:
    def distance(some: Sequence[Tensor], others: Sequence[Tensor]) -> float:
        pairs = zip(some, others, strict=True)
        return math.hypot(*(float(torch.dist(a.float(), b.float())) for a, b in pairs))

    tolerance = 0 if exact else _TOLERANCE
    return all(
        distance(got, wanted) <= tolerance * distance(wanted, start)
        for got, wanted, start in zip(replayed, eager, before, strict=True)
    )
