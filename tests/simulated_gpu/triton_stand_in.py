"""Stands in for the two kernels of cm's fused norm, so that the code around them runs.

Each launch counts once, and reads its tensors as the kernel would: through pointers, whatever their
strides say. The kernels' own arithmetic is checked in Triton's interpreter.
"""

import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch

MODULE = "cm.networks.adm.triton_norm"
_SIZES = "int pixels, int mod_stride, int channels, int group, bool silu"
_library = torch.library.Library("sim_triton", "DEF")


def install():
    _library.define(
        "norm_forward(Tensor x, Tensor(a!) y, Tensor weight, Tensor bias, Tensor? mod, "
        f"Tensor(b!) stats, {_SIZES}) -> ()"
    )
    _library.define(
        "norm_backward(Tensor x, Tensor grad, Tensor(a!) dx, Tensor weight, Tensor bias, "
        f"Tensor? mod, Tensor stats, Tensor(b!) daffine, Tensor(c!)? dmod, {_SIZES}) -> ()"
    )
    _library.impl("norm_forward", _forward, "CPU")
    _library.impl("norm_backward", _backward, "CPU")


@contextmanager
def standing_in(module):
    """Imports the module without Triton, whether or not that is installed."""
    triton = ModuleType("triton")
    triton.language, triton.jit = SimpleNamespace(constexpr=None), lambda kernel: kernel
    triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    fakes = {"triton": triton, "triton.language": triton.language}
    real = {name: sys.modules[name] for name in fakes if name in sys.modules}
    sys.modules.update(fakes)
    try:
        yield
    finally:
        for name in fakes:
            del sys.modules[name]
        sys.modules.update(real)
    module._forward = _Kernel(torch.ops.sim_triton.norm_forward.default)
    module._backward = _Kernel(torch.ops.sim_triton.norm_backward.default)


class _Kernel:
    def __init__(self, op):
        self._op = op

    def __getitem__(self, grid):
        def launch(*arguments, num_warps):
            *tensors, pixels, mod_stride, channels, group, span, _, _, modulated, silu = arguments
            x = tensors[0]
            if x.device != torch.device("cuda", torch.cuda.current_device()):
                raise ValueError("Pointer argument (at 0) cannot be accessed from Triton")
            assert (grid[0] * span, grid[1]) == (channels, len(x)), "the grid must cover x"
            assert modulated == all(tensor is not None for tensor in tensors)
            with torch._C._AutoDispatchBelowADInplaceOrView():
                self._op(*tensors, pixels, mod_stride, channels, group, silu)

        return launch


def _at(pointer, *shape):
    return pointer.as_strided((torch.Size(shape).numel(),), (1,)).view(shape)


def _affine(weight, bias, mod, batch, mod_stride, channels):
    """The weight, the bias, and the modulation's scale and shift."""
    weight, bias = _at(weight, channels), _at(bias, channels)
    if mod is None:
        return weight, bias, 1.0, 0.0
    scale, shift = mod.as_strided((2, batch, 1, channels), (channels, mod_stride, 0, 1)).float()
    return weight, bias, 1 + scale, shift


def _group_mean(values, group):
    """[B, P, C] to [B, 1, C]."""
    means = values.mean(1).unflatten(1, (-1, group)).mean(2)
    return means.repeat_interleave(group, 1)[:, None]


def _forward(x, y, weight, bias, mod, stats, pixels, mod_stride, channels, group, silu):
    shape = (len(x), pixels, channels)
    weight, bias, scale, shift = _affine(weight, bias, mod, len(x), mod_stride, channels)
    x = _at(x, *shape).float()
    mean = _group_mean(x, group)
    rstd = (_group_mean((x - mean).square(), group) + 1e-5).rsqrt()
    _at(stats, len(x), 2, channels).copy_(torch.cat([mean, rstd], 1))
    z = ((x - mean) * rstd * weight + bias) * scale + shift
    _at(y, *shape).copy_(torch.nn.functional.silu(z) if silu else z)


def _backward(
    x, grad, dx, weight, bias, mod, stats, daffine, dmod, pixels, mod_stride, channels, group, silu
):
    shape, pairs = (len(x), pixels, channels), (len(x), 2, channels)
    weight, bias, scale, shift = _affine(weight, bias, mod, len(x), mod_stride, channels)
    mean, rstd = _at(stats, *pairs).split(1, 1)
    unit, dz = (_at(x, *shape).float() - mean) * rstd, _at(grad, *shape).float()
    if silu:
        dz = torch.ops.aten.silu_backward(dz, (unit * weight + bias) * scale + shift)
    dgain, dshift = (dz * unit).sum(1, keepdim=True), dz.sum(1, keepdim=True)
    _at(daffine, *pairs).copy_(torch.cat([dgain, dshift], 1) * scale)
    if mod is not None:
        _at(dmod, *pairs).copy_(torch.cat([dgain * weight + dshift * bias, dshift], 1))
    dunit = dz * weight * scale
    centred = dunit - _group_mean(dunit, group) - unit * _group_mean(dunit * unit, group)
    _at(dx, *shape).copy_(centred * rstd)
