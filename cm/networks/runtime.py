"""Applies the speed flags to torch itself."""

import ctypes
import os
import platform
import shutil
from functools import cache

import torch

from cm.errors import UserError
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
    name = runtime.wanted_precision(on_gpu=device.type != "cpu")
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


def check_compiler(device: torch.device) -> None:
    """Refuse --compile now, where the first call would fail."""
    compiler = os.environ.get("CXX", _CPP_COMPILERS.get(platform.system(), "g++"))
    if device.type == "cpu" and not shutil.which(compiler):
        raise UserError(
            f"--compile True needs a C++ compiler on a CPU, and {compiler} was not found. "
            "Install it, set CXX to another, or drop --compile."
        )
