"""CUDA graphs. A replay launches all of a recorded function's kernels at once, without Python."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cm import log
from cm.errors import first_line
from cm.networks.options import Runtime

Work = Callable[[], None]
_EAGER_CALLS = 2  # a recording costs about three calls, which a short job would not win back


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def wanted(runtime: Runtime, device: torch.device) -> bool:
    return runtime.graphs == "True" and can_record(device)


class Recorder:
    """Its graphs share their memory, so they must be replayed in the order of their recording."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Work) -> Work:
        """Returns the replay. `work` is also run, so the caller must undo what it changes."""
        side = torch.cuda.Stream()  # libraries set themselves up anew for each stream
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile, which must not spoil the recording.
        with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
            work()
        return graph.replay


def fall_back(reason: str) -> None:
    log.notice(f"running without CUDA graphs, because {reason}.")


class ReplayedCall:
    """A function of named tensors, without gradients, that is replayed from its third call on.

    The first call sets the shapes. One with fewer rows is padded, and any other runs eagerly.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._calls, self._failed = function, 0, False
        self._inputs: dict[str, Tensor] = {}
        self._outputs: list[Tensor] = []
        self._replay: Work | None = None

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        rows = len(next(iter(inputs.values())))
        self._inputs = self._inputs or {name: tensor.clone() for name, tensor in inputs.items()}
        if self._failed or not self._fits(inputs):
            return self._function(**inputs)
        self._calls += 1
        if self._calls <= _EAGER_CALLS:
            return self._function(**inputs)
        if self._replay is None:
            return self._recorded_and_checked(inputs, rows)
        return self._replayed(inputs, rows)

    def _fits(self, inputs: Mapping[str, Tensor]) -> bool:
        return inputs.keys() == self._inputs.keys() and all(
            (new.shape[1:], new.dtype) == (old.shape[1:], old.dtype) and len(new) <= len(old)
            for new, old in ((inputs[name], old) for name, old in self._inputs.items())
        )

    def _replayed(self, inputs: Mapping[str, Tensor], rows: int) -> Tensor:
        assert self._replay is not None
        for name, tensor in inputs.items():
            self._inputs[name][:rows].copy_(tensor)
        self._replay()
        return self._outputs[0][:rows].clone()

    def _recorded_and_checked(self, inputs: Mapping[str, Tensor], rows: int) -> Tensor:
        """It is recorded on the first call's inputs, so the check sees any that got baked in."""

        def work() -> None:
            self._outputs[:] = [self._function(**self._inputs)]

        eager, fault = self._function(**inputs), ""
        try:
            self._replay = Recorder().record(work)
            if (self._replayed(inputs, rows) - eager).norm() > 0.02 * eager.norm():
                fault = "a replayed call differs from an eager one"
        except RuntimeError as error:
            fault = f"recording failed ({first_line(error)})"
        if fault:
            self._failed, self._replay, self._outputs = True, None, []
            fall_back(fault)
        return eager
