"""The operation of `cm.networks.adm.norm` as one GPU kernel each way.

A program owns a few whole groups of one sample and walks their pixels twice: once for the sums,
once to write. It needs no atomics, so results repeat bit for bit.
"""

# Triton reads annotations as types of kernel arguments, so the kernels have only constexpr ones.
# mypy: disable-error-code="no-untyped-def"

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _group_mean(values, lane, GROUP: tl.constexpr):
    same = (lane[:, None] // GROUP) == (lane[None, :] // GROUP)
    return tl.sum(tl.where(same, values[None, :], 0.0), axis=1) / GROUP


@triton.jit
def _forward(
    X, Y, Weight, Bias, Mod, Stats, pixels, mod_stride,
    C: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, MOD: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, LANES)
    live, channel = lane < SPAN, tl.program_id(0) * SPAN + lane
    start, row = sample * pixels * C, tl.arange(0, ROWS)

    # Sums about each channel's first value lose nothing to a large mean.
    pivot = tl.load(X + start + channel, mask=live, other=0.0).to(tl.float32)
    first = tl.zeros([ROWS, LANES], tl.float32)
    second = tl.zeros([ROWS, LANES], tl.float32)
    for top in range(0, pixels, ROWS):
        mask = (top + row < pixels)[:, None] & live[None, :]
        at = start + (top + row)[:, None] * C + channel[None, :]
        x = tl.load(X + at, mask=mask, other=0.0).to(tl.float32)
        d = tl.where(mask, x - pivot[None, :], 0.0)
        first += d
        second += d * d
    drift = tl.sum(first, axis=0) / pixels
    spread = tl.maximum(tl.sum(second, axis=0) / pixels - drift * drift, 0.0)
    mean = _group_mean(pivot + drift, lane, GROUP)
    apart = pivot + drift - mean
    rstd = 1.0 / tl.sqrt(_group_mean(spread + apart * apart, lane, GROUP) + 1e-5)
    tl.store(Stats + sample * 2 * C + channel, mean, mask=live)
    tl.store(Stats + sample * 2 * C + C + channel, rstd, mask=live)

    gain = tl.load(Weight + channel, mask=live, other=0.0)
    shift = tl.load(Bias + channel, mask=live, other=0.0)
    if MOD:
        scale = 1.0 + tl.load(Mod + sample * mod_stride + channel, mask=live, other=0.0)
        gain = gain * scale
        shift = shift * scale + tl.load(Mod + sample * mod_stride + C + channel, mask=live)
    gain = gain * rstd
    for top in range(0, pixels, ROWS):
        mask = (top + row < pixels)[:, None] & live[None, :]
        at = start + (top + row)[:, None] * C + channel[None, :]
        x = tl.load(X + at, mask=mask, other=0.0).to(tl.float32)
        z = (x - mean[None, :]) * gain[None, :] + shift[None, :]
        if SILU:
            z = z * tl.sigmoid(z)
        tl.store(Y + at, z.to(Y.dtype.element_ty), mask=mask)


@triton.jit
def _unit_and_dz(X, Grad, at, mask, mean, rstd, gain, shift, SILU: tl.constexpr):
    x = tl.load(X + at, mask=mask, other=0.0).to(tl.float32)
    dz = tl.load(Grad + at, mask=mask, other=0.0).to(tl.float32)
    unit = (x - mean[None, :]) * rstd[None, :]
    if SILU:
        z = unit * gain[None, :] + shift[None, :]
        s = tl.sigmoid(z)
        dz = dz * s * (1.0 + z * (1.0 - s))
    return unit, dz


@triton.jit
def _backward(
    X, Grad, DX, Weight, Bias, Mod, Stats, DAffine, DMod, pixels, mod_stride,
    C: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, MOD: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    lane = tl.arange(0, LANES)
    live, channel = lane < SPAN, tl.program_id(0) * SPAN + lane
    start, row, pair = sample * pixels * C, tl.arange(0, ROWS), sample * 2 * C + channel

    mean = tl.load(Stats + pair, mask=live, other=0.0)
    rstd = tl.load(Stats + pair + C, mask=live, other=0.0)
    weight = tl.load(Weight + channel, mask=live, other=0.0)
    bias = tl.load(Bias + channel, mask=live, other=0.0)
    scale = tl.full([LANES], 1.0, tl.float32)
    shift = bias
    if MOD:
        scale += tl.load(Mod + sample * mod_stride + channel, mask=live, other=0.0)
        shift = bias * scale + tl.load(
            Mod + sample * mod_stride + C + channel, mask=live, other=0.0
        )
    gain = weight * scale

    first = tl.zeros([ROWS, LANES], tl.float32)
    second = tl.zeros([ROWS, LANES], tl.float32)
    for top in range(0, pixels, ROWS):
        mask = (top + row < pixels)[:, None] & live[None, :]
        at = start + (top + row)[:, None] * C + channel[None, :]
        unit, dz = _unit_and_dz(X, Grad, at, mask, mean, rstd, gain, shift, SILU)
        first += dz
        second += dz * unit
    dshift, dgain = tl.sum(first, axis=0), tl.sum(second, axis=0)
    tl.store(DAffine + pair, dgain * scale, mask=live)
    tl.store(DAffine + pair + C, dshift * scale, mask=live)
    if MOD:
        tl.store(DMod + pair, dgain * weight + dshift * bias, mask=live)
        tl.store(DMod + pair + C, dshift, mask=live)

    offset = _group_mean(dshift * gain, lane, GROUP) / pixels
    slope = _group_mean(dgain * gain, lane, GROUP) / pixels
    for top in range(0, pixels, ROWS):
        mask = (top + row < pixels)[:, None] & live[None, :]
        at = start + (top + row)[:, None] * C + channel[None, :]
        unit, dz = _unit_and_dz(X, Grad, at, mask, mean, rstd, gain, shift, SILU)
        dx = (dz * gain[None, :] - offset[None, :] - unit * slope[None, :]) * rstd[None, :]
        tl.store(DX + at, dx.to(DX.dtype.element_ty), mask=mask)


@cache
def _tiling(channels: int, groups: int) -> tuple[int, tuple[int, ...]]:
    """The programs for each sample, and the kernels' C, GROUP, SPAN, LANES and ROWS."""
    group = channels // groups
    spans = [group * count for count in range(1, groups + 1) if groups % count == 0]
    # Multiples of 8 channels allow 16-byte loads, and 16 fill a 32-byte memory sector.
    span = next((s for s in spans if 16 <= s <= 128 and s % 8 == 0), None)
    span = span or next((s for s in spans if s >= 16), channels)
    lanes = triton.next_power_of_2(span)
    return channels // span, (channels, group, span, lanes, 4096 // lanes)


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mod: Tensor | None,
        groups: int,
        silu: bool,
    ) -> Tensor:
        batch, channels, height, width = x.shape
        programs, tiling = _tiling(channels, groups)
        y, stats = torch.empty_like(x), weight.new_empty(batch, 2, channels)
        stride = 0 if mod is None else mod.stride(0)
        ctx.grid = (programs, batch)
        ctx.scalars = (height * width, stride, *tiling, mod is not None, silu)
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device
            _forward[ctx.grid](x, y, weight, bias, mod, stats, *ctx.scalars, num_warps=8)
        ctx.save_for_backward(x, weight, bias, mod, stats)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mod, stats = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        dx, daffine = torch.empty_like(x), torch.empty_like(stats)
        dmod = None if mod is None else mod.new_empty(mod.shape)
        _backward[ctx.grid](
            x, grad, dx, weight, bias, mod, stats, daffine, dmod, *ctx.scalars, num_warps=8
        )
        dweight, dbias = daffine.sum(0).unbind()
        return dx, dweight, dbias, dmod, None, None
