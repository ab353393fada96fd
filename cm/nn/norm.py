"""Group norm, scale-shift and SiLU as one operation on channels-last activations.

Together the three are `silu(x * a + b)` with one `a` and `b` for each sample and channel. Written
that way they pass over the activations a few times instead of a dozen, and save only `x`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from cm.nn import gpu_kernels

EPS = 1e-5
_plain = False


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Use only stock operations inside, as forward-mode and second derivatives need."""
    global _plain
    before, _plain = _plain, True
    try:
        with sdpa_kernel(SDPBackend.MATH):  # for networks that are not ours
            yield
    finally:
        _plain = before


def wants_plain() -> bool:
    return _plain


def allow_forward_mode(net: nn.Module) -> nn.Module:
    """For networks that are not ours: torch's group norm has that derivative in one layout only."""
    for layer in net.modules():
        if isinstance(layer, nn.GroupNorm):
            layer.register_forward_pre_hook(lambda _, x: x[0].contiguous() if _plain else None)
    return net


class GroupNorm(nn.Module):
    """Sums are accumulated in float32 whatever the activations' type."""

    def __init__(self, channels: int, most_groups: int) -> None:
        super().__init__()
        self.groups = max(g for g in range(1, most_groups + 1) if channels % g == 0)
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, scale_shift: Tensor | None = None, silu: bool = True) -> Tensor:
        """x: [B, C, H, W]; scale_shift: [B, 2C], applied as `norm * (1 + scale) + shift`."""
        arguments = (self.weight, self.bias, scale_shift, self.groups, silu)
        compiling = torch.compiler.is_compiling()
        if _plain or (compiling and not x.is_cpu):
            return plain_norm(x, *arguments)
        if compiling:
            gain, shift = _affine(self.weight, self.bias, scale_shift)
            y = _TracedNorm.apply(x.permute(0, 2, 3, 1), gain, shift, self.groups, silu)
            return y.permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last)
        fused = gpu_kernels.norm_for(x, self.groups) or _FoldedNorm
        return fused.apply(x, *arguments)


def plain_norm(
    x: Tensor, weight: Tensor, bias: Tensor, scale_shift: Tensor | None, groups: int, silu: bool
) -> Tensor:
    """The definition, left to autograd or the compiler."""
    batch, channels, height, width = x.shape
    grouped = x.permute(0, 2, 3, 1).reshape(batch, height * width, groups, -1).to(weight.dtype)
    centred = grouped - grouped.mean((1, 3), keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean((1, 3), keepdim=True) + EPS)
    gain, shift = _affine(weight, bias, scale_shift)
    y = unit.reshape(batch, height, width, channels) * gain[:, None, None] + shift[:, None, None]
    return (F.silu(y) if silu else y).to(x.dtype).permute(0, 3, 1, 2)


def _affine(weight: Tensor, bias: Tensor, scale_shift: Tensor | None) -> tuple[Tensor, Tensor]:
    if scale_shift is None:
        return weight[None], bias[None]
    scale, shift = scale_shift.chunk(2, dim=1)
    return torch.addcmul(weight, weight, scale), torch.addcmul(shift + bias, bias, scale)


def _rows(x: Tensor) -> Tensor:
    """[B, C, H, W] as [B, H·W, C]: a view, if x is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _group_mean(values: Tensor, groups: int) -> Tensor:
    """[B, C] with each entry replaced by the mean of its group."""
    grouped = values.unflatten(1, (groups, -1))
    return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)


def _multiply_add(rows: Tensor, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(b.to(rows.dtype)[:, None], rows, a.to(rows.dtype)[:, None], out=out)


class _FoldedNorm(torch.autograd.Function):
    """Works about a pivot near each group's mean, in the activations' own type.

    E[x²] - E[x]² would lose the variance under a large mean. `drift` is what the pivot misses.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        scale_shift: Tensor | None,
        groups: int,
        silu: bool,
    ) -> Tensor:
        rows = _rows(x.float() if x.dtype == torch.float16 else x)  # fp16's sums would overflow
        count = rows.shape[1]

        def mean(values: Tensor) -> Tensor:
            return _group_mean(values.sum(1).to(weight.dtype), groups) / count

        pivot = mean(rows).to(x.dtype)[:, None]
        centred = rows - pivot
        drift = mean(centred)
        rstd = (
            mean(centred * centred)
            .addcmul_(drift, drift, value=-1)
            .clamp_(min=0)
            .add_(EPS)
            .rsqrt_()
        )
        gain, shift = _affine(weight, bias, scale_shift)
        a = gain * rstd
        y = _multiply_add(centred, a, torch.addcmul(shift, a, drift, value=-1), centred).to(x.dtype)
        ctx.save_for_backward(x, weight, bias, scale_shift, pivot, drift, rstd)
        ctx.groups, ctx.silu = groups, silu
        y = F.silu(y, inplace=True) if silu else y
        return y.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, scale_shift, pivot, drift, rstd = ctx.saved_tensors
        gain, shift = _affine(weight, bias, scale_shift)
        a, dz = gain * rstd, _rows(grad)
        centred = _rows(x) - pivot
        if ctx.silu:
            z = _multiply_add(centred, a, torch.addcmul(shift, a, drift, value=-1))
            dz = torch.ops.aten.silu_backward.grad_input(dz, z, grad_input=z)
        dshift = dz.sum(1).to(weight.dtype)
        dgain = ((dz * centred).sum(1) - drift * dshift) * rstd
        factor = rstd / -dz.shape[1]
        slope = _group_mean(dgain * gain, ctx.groups) * factor * rstd
        offset = _group_mean(dshift * gain, ctx.groups) * factor - slope * drift
        dx = _multiply_add(centred, slope, offset, centred).addcmul_(dz, a.to(x.dtype)[:, None])
        dscale_shift = None
        if scale_shift is not None:
            dscale_shift = torch.cat([dgain * weight + dshift * bias, dshift], dim=1)
            scale = 1 + scale_shift[:, : len(weight)]
            dgain, dshift = dgain * scale, dshift * scale
        dx = dx.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)
        return dx, dgain.sum(0), dshift.sum(0), dscale_shift, None, None


class _TracedNorm(torch.autograd.Function):
    """The same folding for torch.compile on a CPU, where every pass becomes one vectorised loop.

    Sums run over each channel first: a group is too narrow to fill a vector. `x` is [B, H, W, C],
    so that the buffers which the compiler lays out for itself are channels-last too.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, groups: int, silu: bool
    ) -> Tensor:
        wide = x.to(gain.dtype)
        means = wide.mean((1, 2))
        variances = (wide - means[:, None, None]).square().mean((1, 2))
        mean = _group_mean(means, groups)
        rstd = (_group_mean(variances + (means - mean).square(), groups) + EPS).rsqrt()
        terms = _stored(mean, gain * rstd, shift.expand_as(mean), rstd)
        ctx.save_for_backward(x, gain, terms)
        ctx.groups, ctx.silu = groups, silu
        y = (wide - terms[0]) * terms[1] + terms[2]
        return (F.silu(y) if silu else y).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, terms = ctx.saved_tensors
        mean, a, shift, rstd = terms.unbind()
        centred, dz, rstd = x.to(gain.dtype) - mean, grad.to(gain.dtype), rstd.flatten(1)
        if ctx.silu:
            dz = torch.ops.aten.silu_backward(dz, centred * a + shift)
        dshift, dgain = dz.sum((1, 2)), (dz * centred).sum((1, 2)) * rstd
        factor = rstd / -(x.shape[1] * x.shape[2])
        slope, offset = _stored(
            _group_mean(dgain * gain, ctx.groups) * factor * rstd,
            _group_mean(dshift * gain, ctx.groups) * factor,
        ).unbind()
        dx = (dz * a + centred * slope + offset).to(x.dtype)
        return dx, dgain.sum_to_size(gain.shape), dshift.sum_to_size(gain.shape), None, None


def _stored(*terms: Tensor) -> Tensor:
    """[B, C] each to [n, B, 1, 1, C]. Stacked, the compiler works them out once, not each pixel."""
    return torch.stack(terms)[:, :, None, None]
