"""Where the host waits for the GPU, and where it must not.

Inside the step, a line of cm may wait in one step of a stage, to probe or set up something on its
first use. If it waits in a second step, it would stall every step. A user's own code may wait, and
so may threads other than the step's and autograd's, such as the loader's.
"""

import functools
import sys
import threading
import warnings
import weakref
from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from tests.simulated_gpu import STEP, Fault, callers, counters, device, graphs

_state = SimpleNamespace(step=None, debug_mode=0)
_under_way = deque()
_landing = threading.Lock()
_library = torch.library.Library("sim", "IMPL")


def install():
    _library.impl("wait", wait, "CompositeExplicitAutograd")
    _library.impl("transfer", _transfer, "CompositeImplicitAutograd")


def wait(why):
    graphs.refuse_during_capture(why)
    counters.note("host_waits", f"{why} at {callers.caller()}")
    _refuse_in_step(why)
    if _state.debug_mode in (2, "error"):
        raise RuntimeError("called a synchronizing CUDA operation")
    if _state.debug_mode in (1, "warn"):
        warnings.warn(f"called a synchronizing CUDA operation at {callers.caller()}", stacklevel=2)
    with _landing:
        while _under_way:
            device.move(*_under_way.popleft())


def set_sync_debug_mode(debug_mode):
    _state.debug_mode = debug_mode


def _transfer(target, source, non_blocking):
    """A copy between two devices. One to the host that does not block lands at the next wait."""
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if target.is_meta or not target.numel():
        return
    is_pinned = (source if target.is_cuda else target).is_pinned()
    is_captured = device.is_capturing()
    # The driver stages a copy from pageable memory, but cannot do so in the other direction.
    if not non_blocking or (not is_pinned and (target.is_cpu or is_captured)):
        wait("a copy to the GPU" if target.is_cuda else "a copy to the host")
    elif target.is_cpu and not is_captured:
        with _landing:
            _under_way.append((target, device.on_host(source).clone()))
            device.move(target, torch.tensor(torch.nan if target.is_floating_point() else 1))
        return device.count("copy to the host", 1)
    with counters.counted_as("copy to the GPU" if target.is_cuda else "copy to the host"):
        device.move(target, source)


def _refuse_in_step(why):
    step, thread = _state.step, threading.current_thread()
    is_autograds = isinstance(thread, threading._DummyThread)  # Python did not start it
    if step is None or not (thread is step.thread or is_autograds):
        return
    places = list(callers.call_stack())
    if is_autograds:
        places += callers.call_stack(sys._current_frames()[step.thread.ident])
    if not callers.is_cms(places[0]):
        return
    if step.first_waits.setdefault(places[0], step.mark) is not step.mark:
        raise Fault(f"The host waits for the GPU inside the step: {why} at {places[0]}")


def watched(step):
    """Makes a function count as the step."""
    first_waits = {}  # by the state's id: the step in which each line first waited

    @functools.wraps(step)
    def watched_step(state, *arguments, **options):
        if id(state) not in first_waits:
            first_waits[id(state)] = {}
            weakref.finalize(state, first_waits.pop, id(state))
        outer = _state.step
        _state.step = SimpleNamespace(
            thread=threading.current_thread(), mark=object(), first_waits=first_waits[id(state)]
        )
        try:
            return step(state, *arguments, **options)
        finally:
            _state.step = outer

    return watched_step


@contextmanager
def watching_the_step(module):
    yield
    *owners, name = STEP.partition(":")[2].split(".")
    owner = functools.reduce(getattr, owners, module)
    setattr(owner, name, watched(getattr(owner, name)))
