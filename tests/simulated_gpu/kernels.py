"""The operators in which CUDA differs from the CPU. All others go straight to native/launch.h.

A rule is called as `rule(name, launch, *arguments, **options)`.
"""

from functools import partial

import torch
from torch import Tensor

from tests.simulated_gpu import Fault, callers, counters, device, waits

_SPARE_KEY = torch.DispatchKey.PrivateUse3
_library = torch.library.Library("aten", "IMPL")
aten = torch.ops.aten


def install():
    _library.impl("record_stream", lambda tensor, stream: None, "CUDA")
    _library.impl("_efficientzerotensor", torch.zeros, "CUDA")
    for key in ("CUDA", "AutogradCUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    names = [n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    rules = _RULES | {n.partition(".")[0]: _foreach for n in names if n.startswith("_foreach")}
    device.register_kernels(list(rules))
    for name in names:
        rule = rules.get(name.partition(".")[0])
        if rule and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", _SPARE_KEY):
            _library.impl(name, partial(_apply, rule, *name.partition(".")[::2]), "CUDA")


def _apply(rule, name, overload, /, *arguments, **options):
    op = getattr(getattr(aten, name), overload or "default")
    return rule(name, partial(op._op_dk, _SPARE_KEY), *arguments, **options)


def _waiting(name, launch, *arguments, **options):
    """Its result, or that result's shape, is needed on the host."""
    waits.wait(name)
    with counters.counted_as(name):
        return launch(*arguments, **options)


def _repeat_interleave(name, launch, repeats, **options):
    if options.get("output_size") is None:
        waits.wait(name)
    return launch(repeats, **options)


def _indexing(name, launch, tensor, indices, *arguments, **options):
    """Indices on the host are copied over, and a mask is counted."""
    given = [index for index in indices if index is not None]
    if any(index.dtype == torch.bool for index in given):
        fills = len(given) == 1 and arguments and arguments[0].is_cpu  # CUDA uses masked_fill_
        if not fills:
            waits.wait("indexing by a mask")
    if tensor.is_cuda:
        indices = [index if index is None else index.to(tensor.device) for index in indices]
    return launch(tensor, indices, *arguments, **options)


def _dropout(name, launch, x, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return launch(x, p, train)
    with counters.counted_as(name):
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        return x * mask * (1 / (1 - p) if p < 1 else 0), mask


def _norm(name, launch, *arguments):
    """CUDA's norms take one type and give contiguous results."""
    if not name.endswith("backward"):
        types = {t.dtype for t in arguments if isinstance(t, Tensor)}
        if len(types) > 1:
            raise RuntimeError(f"{name} expected one scalar type, but found {types}")
    return launch(*(t.contiguous() if isinstance(t, Tensor) else t for t in arguments))


def _foreach(name, launch, *arguments, **options):
    lists = [a for a in arguments if isinstance(a, list) and a and isinstance(a[0], Tensor)]
    if not lists or _takes_fast_path(name, lists, arguments):
        return launch(*arguments, **options)
    call = f"{name} of {len(lists[0])} tensors at {callers.caller()}"
    counters.note("slow_foreach", call)
    if callers.is_cms(callers.caller()):
        raise Fault(f"CUDA would launch a kernel for each tensor in {call}")
    with counters.counted_as(name, len(lists[0])):
        return launch(*arguments, **options)


def _takes_fast_path(name, lists, arguments):
    """The conditions of ATen/native/ForeachUtils.h."""
    first = lists[0][0]
    factors = [a for a in arguments if isinstance(a, Tensor) and a.is_cuda]
    promotes = any(isinstance(a, float) for a in arguments) and not first.is_floating_point()
    return (
        _are_alike(lists, across_lists=name != "_foreach_copy_")
        and all(factor.dtype == first.dtype for factor in factors)
        and not promotes
    )


def _are_alike(lists, across_lists=True):
    types = [{t.dtype for t in tensors} for tensors in lists]
    return (
        all(len(kinds) == 1 for kinds in ([set().union(*types)] if across_lists else types))
        and all(t.is_cuda for tensors in lists for t in tensors)
        and all(len({_layout(t) for t in row}) == 1 for row in zip(*lists, strict=True))
        and all(map(is_dense, lists[0]))
    )


def _layout(tensor):
    shape = tensor.shape
    return shape, *(stride for stride, size in zip(tensor.stride(), shape, strict=True) if size > 1)


def is_dense(tensor):
    """Whether its elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def _fused_adam(name, launch, *lists, lr, **options):
    if not _are_alike(lists[:4]):
        raise RuntimeError(
            "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout"
        )
    if isinstance(lr, Tensor) and lr.is_cuda and lr.dtype != torch.float32:
        raise RuntimeError(f"expected scalar type Float but found {lr.dtype} for the rate")
    with counters.counted_as(name):  # the CPU's kernel reads the rate as a double
        return launch(*lists, lr=lr.double() if isinstance(lr, Tensor) else lr, **options)


def flash_can_run(query, mask=None):
    """The main conditions of CUDA's sdp_utils.cpp."""
    return (
        torch.cuda.get_device_capability() >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.ndim == 4
        and query.shape[-1] <= 256
        and query.stride(-1) == 1
        and mask is None
    )


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """The CPU's flash kernel stands for the fused ones. Like them, it has no forward mode."""
    backends = torch.backends.cuda
    is_flash = backends.flash_sdp_enabled() and flash_can_run(query, attn_mask)
    is_efficient = backends.mem_efficient_sdp_enabled() and query.ndim == 4
    if not (is_flash or is_efficient or backends.math_sdp_enabled()):
        raise RuntimeError("No available kernel. Aborting execution.")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    fits = not dropout_p and all(t.stride(-1) == 1 for t in (query, key, value))
    if (is_flash or is_efficient) and fits and query.shape[-1] == value.shape[-1]:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )[0]


_WAITING = (
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd", "linalg_eig",
)  # fmt: skip
_NORMS = ("native_group_norm", "native_group_norm_backward", "native_layer_norm")
_RULES = {
    **dict.fromkeys(_WAITING, _waiting),
    **dict.fromkeys(_NORMS, _norm),
    **dict.fromkeys(("index", "_index_put_impl_"), _indexing),
    **dict.fromkeys(("_fused_adam_", "_fused_adamw_"), _fused_adam),
    "repeat_interleave": _repeat_interleave,
    "native_dropout": _dropout,
}
