"""Decides whether the Triton kernels can run here. Nothing depends on them but speed."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from cm import log
from cm.errors import first_line

_WIDEST_GROUP = 128


def norm_for(x: Tensor, groups: int) -> Any:
    """The fused norm's autograd function, or None if `x` must take the portable one."""
    if x.is_meta and torch.cuda.is_initialized() and _working_norm(_current()):
        return _Footprint
    if not x.is_cuda or x.dtype == torch.float64 or x.shape[1] > groups * _WIDEST_GROUP:
        return None
    return _working_norm(x.device)


def _current() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


class _Footprint(torch.autograd.Function):
    """For memory forecasts: it keeps and allocates what the fused kernel does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mod: Any, *_: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias, mod)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(t if t is None else torch.empty_like(t) for t in ctx.saved_tensors), None, None


@cache
def _working_norm(device: torch.device) -> Any:
    try:
        from cm.networks.adm.triton_norm import FusedNorm

        ones = torch.ones(16, device=device)
        FusedNorm.apply(ones.view(1, 16, 1, 1), ones, ones, None, 2, True)
    except Exception as error:  # no Triton, no C compiler for its launcher, or too old a GPU
        log.notice(f"group norm runs without its fused GPU kernel: {first_line(error)}")
        return None
    return FusedNorm
