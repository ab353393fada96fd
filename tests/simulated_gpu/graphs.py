"""CUDA graphs. `torch.cuda.graph` itself is torch's own, and native/tape.h holds the kernels.

As on a GPU, a capture's results hold nothing until a replay, a graph does not keep its inputs
alive, and a pool keeps the memory of each of its streams for as long as one of its graphs lives.
"""

import itertools
import threading
import weakref
from types import SimpleNamespace

import torch

from tests.simulated_gpu import callers, counters, device

_numbers = itertools.count(1)
_pools = weakref.WeakValueDictionary()
_state = SimpleNamespace(capture=None)


def graph_pool_handle():
    return 0, next(_numbers)


def refuse_during_capture(why):
    capture = _state.capture
    if capture is None:
        return
    is_its_thread = capture.thread is threading.current_thread() and capture.mode != "relaxed"
    if device.is_capturing() or is_its_thread or capture.mode == "global":
        device.spoil_capture()
        raise torch.AcceleratorError(
            "CUDA error: operation not permitted when stream is capturing\n"
            f"It was {why} at {callers.caller()}."
        )


class _Memory:
    """What a pool holds for one stream."""

    def __init__(self):
        self.number = next(_numbers)
        weakref.finalize(self, device.free_pool, self.number)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._number, self._pool, self._memory, self._is_ready = next(_numbers), None, None, False
        weakref.finalize(self, device.free_graph, self._number)

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        stream = torch.cuda.current_stream()
        if self._is_ready:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if not stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _state.capture is not None:
            raise RuntimeError("Only one capture may be under way at a time.")
        self._pool = pool or graph_pool_handle()
        key = counters.Capture(self._pool, stream.stream_id)
        self._memory = _pools.setdefault(key, _Memory())
        counters.note("captures", key)
        _state.capture = SimpleNamespace(
            thread=threading.current_thread(),
            mode=capture_error_mode,
            stream=stream,
            draws=torch.cuda.get_rng_state(),
        )
        device.begin_capture(self._memory.number)

    def capture_end(self):
        if _state.capture is None or _state.capture.stream != torch.cuda.current_stream():
            raise RuntimeError("Capture must end on the same stream it began on.")
        torch.cuda.set_rng_state(_state.capture.draws)
        _state.capture = None
        self._is_ready = device.end_capture(self._number)
        if not self._is_ready:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def replay(self):
        if not self._is_ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if device.is_capturing():
            refuse_during_capture("a replay")
        with counters.counted_as("graph"):
            device.replay(self._number)

    def reset(self):
        device.free_graph(self._number)
        self._memory, self._is_ready = None, False

    def pool(self):
        return self._pool
