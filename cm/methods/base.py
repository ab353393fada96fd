"""What the trainer knows of a method."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cm.data.dataset import Batch
from cm.diffusion.model import Model
from cm.rng import Rng


class Objective(nn.Module):
    """Turns a batch into per-sample losses. Subclass it and write `forward`.

    Whatever it holds as modules, parameters or buffers is trained (if it requires a gradient),
    saved and resumed. Draw randomness from `rng` only, so that ranks and resumes change nothing.
    """

    observes: tuple[str, ...] = ()
    """Terms that `after_step` receives for the whole global batch."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        """Terms of shape [B]. "loss" is minimised, and all are logged unless they start with "_".

        `step` counts the updates made in this stage.
        """
        raise NotImplementedError

    def after_step(self, step: int, observed: Mapping[str, Tensor]) -> None:
        """Called on every rank after each update."""


Helpers = Mapping[str, Model]
"""Frozen models by role (teacher, target, guide), from the user or from a checkpoint."""


@dataclass(frozen=True)
class Stage:
    """A span of a run with one objective, and an optimiser and averages of its own.

    `passes` is how many network inputs one image becomes; the batch shrinks to match.
    `inherits` names the helpers that it takes over from the stage before.
    """

    name: str
    steps: int
    make: Callable[[Model, Helpers], Objective]
    lr_scale: float = 1.0
    anneal_scale: int = 1
    passes: int = 1
    inherits: tuple[str, ...] = ()


def frozen(model: Model) -> Model:
    """A copy that takes no gradient."""
    return copy.deepcopy(model).requires_grad_(False)


def same_dropout(device: torch.device) -> AbstractContextManager[None]:
    """Rewind the device's generator afterwards, so that the next pass drops the same units."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def log_normal(rng: Rng, mean: float, std: float) -> Tensor:
    return (mean + std * rng.normal("sigma")).exp()


def level_weight(schedule: str, sigma: Tensor, gap: Tensor, sigma_data: float) -> Tensor:
    """--weight_schedule."""
    snr = sigma**-2
    match schedule:
        case "snr":
            return snr
        case "snr+1":
            return snr + 1
        case "karras":
            return snr + sigma_data**-2
        case "truncated-snr":
            return snr.clamp(min=1)
        case "gap":
            return 1 / gap
    return torch.ones_like(sigma)
