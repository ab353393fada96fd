"""Applies the speed flags to torch and to a network."""

import ctypes
import os
import platform
import shutil
from functools import cache

import torch
from torch import nn

from cm import log
from cm.errors import UserError
from cm.networks.adm.blocks import AttentionBlock, Conv, Pointwise
from cm.networks.adm.unet import Encoder
from cm.networks.attention import choose_kernel
from cm.networks.diffusers import DiffusersUNet
from cm.networks.options import Runtime

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPP_COMPILERS = {"Darwin": "clang++", "Windows": "cl"}  # torch looks for these, or else g++


def has_bf16(device: torch.device) -> bool:
    """Whether bf16 runs in hardware; emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def precision(runtime: Runtime, device: torch.device) -> str:
    """Resolve --precision and --use_fp16 to a key of DTYPES."""
    name = runtime.precision
    if runtime.use_fp16 is not None:
        if name != "auto" and runtime.use_fp16 != (name == "fp16"):
            raise UserError(
                f"--use_fp16 {runtime.use_fp16} contradicts --precision {name}. Drop one."
            )
        if runtime.use_fp16 and device.type == "cpu" and name == "auto":
            log.notice("--use_fp16 True has no effect on a CPU; --precision fp16 forces it.")
        elif name == "auto":
            name = "fp16" if runtime.use_fp16 else "fp32"
    if name == "auto":
        name = "bf16" if has_bf16(device) else "fp32"
    return name


def tune_process(runtime: Runtime, device: torch.device) -> None:
    """Set torch's process-wide switches."""
    if device.type == "cuda":
        # Those who ask for fp32 get all of it.
        exact = runtime.precision == "fp32" or runtime.use_fp16 is False
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = not exact
        if runtime.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    else:
        _keep_freed_memory()


@cache
def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(top_pad, 2**24)
        mallopt(mmap_threshold, 2**25)  # the largest that glibc takes


def configure(net: nn.Module, runtime: Runtime, dtype: torch.dtype, device: torch.device) -> None:
    """Set a network's precision, attention kernel and recomputation."""
    if isinstance(net, Encoder):
        net.dtype, net.recompute = dtype, runtime.use_checkpoint
        for block in net.modules():
            if isinstance(block, AttentionBlock):
                block.kernel = choose_kernel(runtime.attention, device, dtype, block.head_size)
        return
    if runtime.attention != "auto":
        log.notice("--attention has no effect on a network that is not cm's own.")
    if runtime.use_checkpoint and isinstance(net, DiffusersUNet):
        net.unet.enable_gradient_checkpointing()
    elif runtime.use_checkpoint:
        log.notice("--use_checkpoint has no effect on your own network.")


def compile_network(net: nn.Module, device: torch.device, cuda_graphs: bool = False) -> None:
    """Apply --compile. The work is done at the first call."""
    compiler = os.environ.get("CXX", _CPP_COMPILERS.get(platform.system(), "g++"))
    if device.type == "cpu" and not shutil.which(compiler):
        raise UserError(
            f"--compile True needs a C++ compiler on a CPU, and {compiler} was not found. "
            "Install it, set CXX to another, or drop --compile."
        )
    if device.type == "cpu" and isinstance(net, Encoder):
        # It is channels-last already, and the layout pass would transpose its [B, H, W, C] views.
        # Each batch size gets its own code: torch fails to build the norm's for a variable one.
        net.compile(dynamic=False, options={"layout_optimization": False})
    else:
        net.compile(mode="reduce-overhead" if cuda_graphs and device.type == "cuda" else None)


def store_in_compute_type(net: nn.Module) -> None:
    """Keep a frozen network's weights in the type they are used in: same results, less memory."""
    if isinstance(net, Encoder):
        trunk = [*net.input_blocks[1:], net.middle_block, *getattr(net, "output_blocks", [])]
        for block in trunk:
            for layer in block.modules():
                if isinstance(layer, Conv | Pointwise):
                    layer.to(net.dtype)
