"""How the ranks share an update: all have the weights, and a tensor's state has one owner."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cm import dist_util

_ALIGNMENT = 64  # elements; kernels are faster on aligned memory
Owners = Mapping[str, int]


def owners_of(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The largest first, each to the rank that holds least."""
    loads, owners = [0] * dist_util.world_size(), {}
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += tensors[name].numel()
    return owners


def on_rank0(held: Tensor | None, like: Tensor, owner: int) -> Tensor | None:
    """A host copy of the tensor that `owner` holds, for rank 0. All ranks must call."""
    if owner != 0:
        held = torch.empty_like(like) if held is None else held.to(like.device)
        dist_util.sync_params([held], owner)
    if dist_util.rank() or held is None:
        return None
    return held.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def with_gradient_sync(objective: nn.Module, may_skip_parameters: bool) -> DistributedDataParallel:
    # broadcast_buffers' successor is missing from the older torches that cm runs on.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return DistributedDataParallel(
            objective,
            broadcast_buffers=False,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=may_skip_parameters,
        )


class SharedWeights:
    """Parameters that their owners alone update, and then send to the other ranks.

    They are moved into one buffer with a row for each rank, so that one collective sends them all.
    """

    def __init__(self, params: Mapping[str, nn.Parameter], owners: Owners) -> None:
        by_type: dict[torch.dtype, list[str]] = defaultdict(list)
        for name in owners if dist_util.world_size() > 1 else ():
            by_type[params[name].dtype].append(name)
        self._buffers = [
            _in_rows([(params[name], owners[name]) for name in names]) for names in by_type.values()
        ]

    def exchange(self) -> None:
        for rows in self._buffers:
            dist_util.share_rows(rows)


def _in_rows(owned: list[tuple[nn.Parameter, int]]) -> Tensor:
    ends, starts = [0] * dist_util.world_size(), []
    for param, owner in owned:
        starts.append(ends[owner])
        ends[owner] += _ALIGNMENT * math.ceil(param.numel() / _ALIGNMENT)
    rows = owned[0][0].detach().new_zeros(len(ends), max(ends))
    for (param, owner), start in zip(owned, starts, strict=True):
        strides = torch.empty_like(param, device="meta").stride()  # its own, if it is dense
        place = rows.as_strided(param.shape, strides, owner * rows.shape[1] + start)
        param.data = place.copy_(param.detach())
    return rows
