"""NCCL, as a gloo group of its own in which the ranks first compare their calls.

A host tensor on one rank and a GPU's on another therefore never meet, as they would not in NCCL.
"""

import functools
import inspect
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulated_gpu import Fault, callers, counters, device, kernels

_KINDS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "all_gather": "all_gather",
    "all_gather_into_tensor": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "reduce_scatter_tensor": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "all_to_all_single": "all_to_all_single",
}
_state = SimpleNamespace(backend="", group=None)


def install():
    start, config, destroy = (
        dist.init_process_group, dist.get_backend_config, dist.destroy_process_group,
    )  # fmt: skip

    def init_process_group(backend=None, *arguments, device_id=None, **options):
        backend = backend or "nccl"
        if "nccl" not in backend:
            return start(backend, *arguments, **options)
        start("gloo", *arguments, **options)
        _state.backend = backend if ":" in backend else "cuda:nccl"
        _state.group = dist.new_group(backend="gloo", timeout=options.get("timeout"))

    def destroy_process_group(group=None):
        if _is_nccl(group):
            _state.backend, _state.group = "", None
        destroy(group)

    dist.init_process_group, dist.destroy_process_group = init_process_group, destroy_process_group
    dist.get_backend_config = lambda group=None: (
        _state.backend if _is_nccl(group) else config(group)
    )
    dist.is_nccl_available = lambda: True
    for name, kind in _KINDS.items():
        if hasattr(dist, name):
            setattr(dist, name, _simulated(kind, getattr(dist, name)))


def _is_nccl(group):
    return _state.group is not None and group in (None, dist.group.WORLD)


def _simulated(kind, collective):
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def simulated(*arguments, **options):
        call = signature.bind(*arguments, **options).arguments
        is_nccl, tensors = _is_nccl(call.get("group")), _tensors(call.values())
        if not any(tensor.is_cuda for tensor in tensors):
            if is_nccl and "cpu" not in _state.backend:
                raise RuntimeError("No backend type associated with device type cpu")
            return collective(**call)
        if device.is_capturing():
            raise Fault(f"The simulator cannot capture the {kind} at {callers.caller()}")
        if is_nccl:
            _check_buffers(kind, tensors)
            _compare_ranks(kind, call, tensors)
            call["group"] = _state.group
        _count(kind, call, tensors)
        is_async = call.pop("async_op", False)
        _run_on_host(kind, collective, call)
        return SimpleNamespace(wait=lambda: True, is_completed=lambda: True) if is_async else None

    return simulated


def _tensors(values):
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [tensor for tensors in lists for tensor in tensors if isinstance(tensor, torch.Tensor)]


def _check_buffers(kind, tensors):
    where = f"{kind} at {callers.caller()}"
    if any(tensor.device != torch.device("cuda", device.current_card()) for tensor in tensors):
        raise Fault(f"A tensor is not on this rank's GPU in the {where}")
    if not all(map(kernels.is_dense if len(tensors) == 1 else torch.Tensor.is_contiguous, tensors)):
        raise ValueError(f"Tensors must be contiguous, in the {where}")
    if kind in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"):
        part, whole = sorted(tensors, key=torch.numel)
        offset = part.data_ptr() - whole.data_ptr()
        in_place = kind != "all_to_all_single" and offset == dist.get_rank() * part.nbytes
        if part.numel() and -part.nbytes < offset < whole.nbytes and not in_place:
            raise Fault(f"The buffers overlap in a way that NCCL leaves undefined in the {where}")


def _compare_ranks(kind, call, tensors):
    ranks, uneven = dist.get_world_size(), kind == "all_to_all_single"
    mine = {
        "call": (
            kind,
            [(str(t.dtype), None if uneven else t.numel()) for t in tensors],
            [str(call.get(name)) for name in ("src", "dst", "group_src", "group_dst")],
            str(getattr(op := call.get("op", dist.ReduceOp.SUM), "op", op)),
        ),
        "card": (os.environ.get("NCCL_HOSTID"), torch.cuda.get_device_properties().uuid),
        "splits": [_splits(call, side) for side in ("input", "output")] if uneven else None,
    }
    everyone = [None] * ranks
    dist.all_gather_object(everyone, mine, _state.group)
    calls, cards, splits = ([each[key] for each in everyone] for key in mine)
    if len(set(cards)) < ranks:
        raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
    if calls != [mine["call"]] * ranks:
        raise Fault(f"The ranks' collectives differ at {callers.caller()}: {calls}")
    pairs = [(a, b) for a in range(ranks) for b in range(ranks) if uneven]
    if any(splits[a][0][b] != splits[b][1][a] for a, b in pairs):
        raise Fault(f"The ranks' collectives differ at {callers.caller()}: splits {splits}")


def _splits(call, side):
    """The number of elements for each rank in an all-to-all's input or output."""
    tensor, ranks = call[side], dist.get_world_size(call.get("group"))
    rows = call.get(f"{side}_split_sizes") or [len(tensor) // ranks] * ranks
    return [count * tensor.shape[1:].numel() for count in rows]


def _count(kind, call, tensors):
    ranks = dist.get_world_size(call.get("group"))
    whole = tensors[0].nbytes * ranks if kind == "all_gather" else max(t.nbytes for t in tensors)
    sent = whole * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
    if kind == "all_to_all_single":
        kept = _splits(call, "input")[dist.get_rank(call.get("group"))]
        sent = call["input"].nbytes - kept * call["input"].element_size()
    counters.note("collectives", counters.Collective(kind, whole, sent))
    device.count(kind, 1)


def _run_on_host(kind, collective, call):
    """gloo works on copies, since it cannot work in place and uses its inputs as scratch."""
    result, *_ = names = [name for name, value in call.items() if _tensors([value])]
    targets, copies = _tensors([call[result]]), {}
    for name in names:
        tensors = [device.on_host(tensor).detach().clone() for tensor in _tensors([call[name]])]
        if kind in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            tensors = [tensor.view(-1) for tensor in tensors]
        copies[name] = tensors if isinstance(call[name], list) else tensors[0]
    collective(**call | copies)
    if kind != "reduce" or dist.get_rank() == call.get("dst", call.get("group_dst")):
        for target, values in zip(targets, _tensors([copies[result]]), strict=True):
            device.move(target, values.view(target.shape))
