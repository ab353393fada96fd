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
    if not x.is_cuda or x.dtype == torch.float64 or x.shape[1] > groups * _WIDEST_GROUP:
        return None
    return _working_norm(x.device)


@cache
def _working_norm(device: torch.device) -> Any:
    try:
        from cm.nn.triton_norm import FusedNorm

        ones = torch.ones(16, device=device)
        FusedNorm.apply(ones.view(1, 16, 1, 1), ones, ones, None, 2, True)
    except Exception as error:  # no Triton, no C compiler for its launcher, or too old a GPU
        log.notice(f"group norm runs without its fused GPU kernel: {first_line(error)}")
        return None
    return FusedNorm
