"""Which GPU, or how many cores, a rank gets."""

import os
from collections.abc import Sequence

import torch

from cm import log
from cm.errors import UserError

_FEWER = "Start fewer ranks, make more GPUs visible, or set CUDA_VISIBLE_DEVICES= for the CPU."


def choose(gpus: Sequence[int], local_rank: int, local_size: int) -> torch.device:
    """Map the node-local rank onto the visible GPUs, or onto those of them in `gpus`.

    torch numbers the visible GPUs from 0 in the order of CUDA_VISIBLE_DEVICES, so the variable is
    neither parsed nor changed: UUIDs work, and NCCL still sees the links between the cards.
    """
    check_visible(gpus)
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not count or not torch.cuda.is_available():
        if gpus:
            raise UserError("--gpus was given, but CUDA is not usable. Check the NVIDIA driver.")
        if visible.strip() not in ("", "-1"):
            log.warn(f"CUDA_VISIBLE_DEVICES={visible} names no usable GPU, so the CPU is used.")
        return torch.device("cpu")
    if count == 1:  # perhaps one for each task; check_distinct finds out
        return torch.device("cuda", 0)
    usable = list(gpus or range(count))
    if local_size > len(usable):
        raise UserError(f"{local_size} ranks on this host have only {len(usable)} GPUs. {_FEWER}")
    if local_size < len(usable):
        log.notice(
            f"{len(usable) - local_size} of {len(usable)} GPUs stay idle. To use them all, "
            f"start {len(usable)} ranks on this host, as with mpiexec -n {len(usable)}."
        )
    return torch.device("cuda", usable[local_rank])


def check_visible(gpus: Sequence[int]) -> None:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if len(set(gpus)) < len(gpus):
        raise UserError("--gpus names a GPU twice. Each rank needs a GPU of its own.")
    if missing := [index for index in gpus if index >= count]:
        raise UserError(
            f"--gpus asks for GPU {missing[0]}, but {count} GPU(s) are visible"
            + (f" under CUDA_VISIBLE_DEVICES={visible}" if visible else "")
            + ". Indices count the visible GPUs from 0; leave the flag out to use what there is."
        )


def identity(device: torch.device) -> str:
    """What tells one card from another, whatever each process calls it."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def check_distinct(identities: Sequence[str]) -> None:
    """Refuse what NCCL would crash or hang on."""
    cards = [name for name in identities if name != "cpu"]
    if cards and len(cards) < len(identities):
        raise UserError(
            f"Rank {identities.index('cpu')} has no usable GPU, while others have one. "
            "Check the driver and CUDA_VISIBLE_DEVICES on its host."
        )
    if len(set(cards)) < len(cards):
        raise UserError(f"{len(cards)} ranks have only {len(set(cards))} GPU(s). {_FEWER}")


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"cpu ({torch.get_num_threads()} threads)"
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    card = entries[device.index].strip() if entries != [""] else device.index
    return f"{device} (GPU {card}, {torch.cuda.get_device_name(device)})"


def cores() -> set[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_cores(sharers: int) -> None:
    """Split our cores among the ranks that may use them; under a launcher torch would take one."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(cores()) // sharers))
