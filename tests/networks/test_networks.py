import shutil

import pytest
import torch
from torch.nn import functional as F

from cm.checkpoints import loading
from cm.errors import UserError
from cm.networks import attention
from cm.networks.adm import norm
from cm.networks.options import Runtime
from tests.support import random_model

CPU = torch.device("cpu")


@pytest.fixture(params=[False, True], ids=["eager", "as compiled"])
def either_norm(request, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: request.param)


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("mean", [0.5, 50])
@pytest.mark.parametrize("size", [(3, 2), (1, 1)])
def test_norm_gradients_are_exact(either_norm, modulated, silu, mean, size):
    shapes = [(2, 9, *size), (9,), (9,), *[(2, 18)] * modulated]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    inputs[0].data += mean
    layer = norm.GroupNorm(9, 3)

    def ours(x, weight, bias, scale_shift=None):
        parameters = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, (x, scale_shift, silu))

    expected = norm.plain_norm(*inputs, *[None] * (not modulated), 3, silu)
    torch.testing.assert_close(ours(*inputs), expected)
    assert torch.autograd.gradcheck(ours, inputs)


@pytest.mark.parametrize(
    "dtype, mean",
    [(torch.bfloat16, 60), (torch.float16, 300), *((torch.float32, m) for m in (9, 1e3, 1e4, 1e5))],
)
def test_norm_keeps_the_variance_under_a_large_mean(either_norm, dtype, mean):
    x, grad = (
        (torch.randn(2, 32, 16, 16) + mean).to(dtype).requires_grad_(),
        torch.randn(2, 32, 16, 16),
    )
    exact = x.detach().double().requires_grad_()
    ours, theirs = norm.GroupNorm(32, 8)(x), F.silu(F.group_norm(exact, 8))
    (ours * grad).sum().backward()
    (theirs * grad).sum().backward()
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert (x.grad - exact.grad).norm() < 0.02 * exact.grad.norm()


@pytest.mark.parametrize("part_major", [False, True])
def test_attention_kernels_agree_with_gradients(part_major):
    qkv, grad = torch.randn(5, 256, 96, requires_grad=True), torch.randn(5, 256, 32)
    assert all(part.stride(-1) == 1 for part in attention.split_heads(qkv, 4, part_major))
    outputs = [
        attention.attend(qkv, 4, part_major, kernel)
        for kernel in ("standard", "cpu", "flash", "fused")
    ]
    expected, *others = ((out, torch.autograd.grad(out, qkv, grad)) for out in outputs)
    for found in others:
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


def test_float32_on_a_cpu_takes_the_flash_kernel():
    model = random_model()
    model.configure(Runtime(precision="fp32"), CPU)
    with torch.profiler.profile() as profile:
        model(torch.randn(2, 3, 8, 8), torch.ones(2))
    assert any("_flash_attention" in event.key for event in profile.key_averages())


def test_an_old_gpu_falls_back_and_says_why_once(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    kernels = {
        attention.choose_kernel("auto", torch.device("cuda:5"), torch.float16, 64) for _ in range(3)
    }
    assert kernels == {"fused"}
    assert capsys.readouterr().out.count("not a V100") == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_and_returns_float32(precision):
    model, x, sigma = random_model(patch_size=2), torch.randn(2, 3, 8, 8), torch.ones(2)
    exact = model(x, sigma).x0
    model.configure(Runtime(precision=precision), CPU)
    half = model(x, sigma).x0
    assert half.dtype == torch.float32
    assert 0 < (half - exact).abs().max() < 0.03


@pytest.mark.parametrize(
    "fields",
    [
        {"resblock_updown": True, "dropout": 0.1},
        {"pool": "attention"},
    ],
)
@pytest.mark.slow
def test_the_network_compiles_as_one_graph(fields):
    model = random_model(num_classes=3, channel_mult=(1, 1), **fields)
    model.configure(Runtime(precision="bf16", use_checkpoint=True), CPU)
    inputs = (
        torch.randn(2, 3, 8, 8),
        torch.ones(2),
        None if model.spec.pool else torch.tensor([0, -1]),
    )
    compiled = torch.compile(model.net, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), model.net(*inputs), atol=0.05, rtol=0.05)
    compiled.train()(*inputs).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs a C++ compiler")
def test_compiled_code_gives_the_eager_outputs_and_gradients():
    model = random_model(channel_mult=(1,), attention_resolutions=(), norm_groups=2)
    model.configure(Runtime(precision="fp32"), CPU)
    x, sigma = torch.randn(3, 3, 8, 8), torch.tensor([0.5, 2.0, 9.0])

    def results():
        out = model.raw(x, sigma)
        with torch.no_grad():
            last_batch = model.raw(x[:2], sigma[:2])
        return out, last_batch, torch.autograd.grad(out.square().sum(), list(model.parameters()))

    eager = results()
    loading.apply_compile(model, CPU)
    compiled = results()
    with torch.profiler.profile() as profile:
        results()
    assert any("CompiledFxGraph" in event.key for event in profile.key_averages())
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=1e-3)


def test_compiling_without_a_compiler_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"no-such-compiler was not found.*drop --compile"):
        loading.apply_compile(random_model(), CPU)
