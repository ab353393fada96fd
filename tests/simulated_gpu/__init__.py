"""Eight simulated NVIDIA GPUs for torch's CPU build.

    python -m tests.simulated_gpu h100 mpiexec -n 4 python scripts/image_train.py

Tensors really are on `cuda:N` and really compute, through the CPU's kernels. Autograd's threads,
autocast and FSDP are torch's own. The simulator raises on:

- a tensor on the wrong device, and memory on a second card (native/)
- a host wait inside the step or inside a capture (waits.py)
- a `_foreach` call of cm's that CUDA would run tensor by tensor (kernels.py)
- collectives that differ between the ranks (nccl.py)

Memory that holds nothing yet reads as NaN. It shows nothing about speed, cuDNN's and NCCL's own
behaviour, fragmentation, rounding or races between streams.

CM_SIMULATED_GPU names the card, and CM_SIMULATED_GB gives it another size, in GiB. This module
imports no torch, so that any process can ask it for `environment`.
"""

import os
from pathlib import Path
from typing import NamedTuple

STEP = "cm.training.step:train_step"
"""The training step. Its first argument is the state of a stage."""


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: float
    processors: int


CARDS = {
    "t4": Card("simulated Tesla T4", (7, 5), 15, 40),
    "a100": Card("simulated NVIDIA A100", (8, 0), 40, 108),
    "h100": Card("simulated NVIDIA H100", (9, 0), 80, 132),
}


class Fault(AssertionError):
    """A GPU would have been slow or wrong, or have hung. cm does not catch it as a CUDA error."""


def environment(card):
    """The variables that turn the simulator on in a Python process and in all its children."""
    if card not in CARDS:
        raise ValueError(f"There is no simulated {card}. Choose from {', '.join(CARDS)}.")
    paths = [str(Path(__file__).resolve().parent / "site"), os.environ.get("PYTHONPATH")]
    return {"CM_SIMULATED_GPU": card, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def visible_cards():
    """The cards' own numbers. As in CUDA, the list ends before the first that names none."""
    cards = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(","):
        number = entry.strip().removeprefix("GPU-")
        if not number.isdecimal() or int(number) > 7:
            break
        cards.append(int(number))
    return cards


def is_on():
    return bool(os.environ.get("CM_SIMULATED_GPU") and visible_cards())
