"""A stand-in for CUDA graphs on a CPU: operators are recorded, and run again as they were."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cm.networks import graphs, runtime
from cm.networks.adm import folded_norm

READS_BACK = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)


class Tape(TorchDispatchMode):
    """It keeps every tensor, as a graph keeps its memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in READS_BACK, "a graph cannot read a value back"
        assert func is not torch.ops.aten.lift_fresh.default, "nor take one from the host"
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, kept in self.calls:
            if not func.is_view and "empty" not in func.__name__:
                new = func(*args, **kwargs)
                for old, fresh in zip(tree_leaves(kept), tree_leaves(new), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != fresh.data_ptr():
                        old.data.copy_(fresh)

    def outline(self):
        """The operators and their arguments, with shapes in place of tensors."""

        def shape(value):
            return (value.shape, value.dtype) if torch.is_tensor(value) else value

        return [(func, tree_map(shape, (args, kwargs))) for func, args, kwargs, _ in self.calls]


class TapeRecorder:
    def record(self, work):
        with Tape() as tape:
            work()
        return tape.replay


def as_on_a_gpu(monkeypatch):
    """Take the branches that save launches, and let --graphs True record to tape."""
    monkeypatch.setattr(runtime, "is_launch_bound", lambda device: True)
    monkeypatch.setattr(folded_norm, "_by_torch", lambda *_: None)  # a CPU's, which reads a value
    monkeypatch.setattr(graphs, "can_record", lambda device: True)
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
