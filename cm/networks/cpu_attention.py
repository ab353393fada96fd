"""Attention by matrix products on a CPU, a few samples at a time so that the weights stay in cache.

Like the flash kernel it keeps no weights for the backward pass, and at these lengths it is faster.
"""

from typing import Any

import torch
from torch import Tensor

_CACHED_WEIGHTS = 2**19


def _pieces(*tensors: Tensor) -> Any:
    """[B, heads, P, d] tensors as slices of [n, P, d]."""
    flat = [tensor.flatten(0, 1) for tensor in tensors]
    return zip(*(t.split(max(1, _CACHED_WEIGHTS // t.shape[1] ** 2)) for t in flat), strict=True)


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = torch.mul(q, q.shape[3] ** -0.5, out=q.new_empty(q.shape))
        k, v, out = k.contiguous(), v.contiguous(), torch.empty_like(q)
        for q_part, k_part, v_part, out_part in _pieces(q, k, v, out):
            torch.bmm(torch.bmm(q_part, k_part.mT).softmax(2), v_part, out=out_part)
        ctx.save_for_backward(q, k, v)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in saved]
        for q, k, v, dout, dq, dk, dv in _pieces(*saved, grad.contiguous(), *grads):
            weights = torch.bmm(q, k.mT).softmax(2)
            dscores = torch._softmax_backward_data(torch.bmm(dout, v.mT), weights, 2, q.dtype)
            torch.bmm(weights.mT, dout, out=dv)
            torch.bmm(dscores, k, out=dq)
            torch.bmm(dscores.mT, q, out=dk)
        grads[0].mul_(grad.shape[3] ** -0.5)
        return tuple(grads)
