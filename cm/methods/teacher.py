"""Objectives that follow a frozen diffusion model, guided or not."""

from typing import Self

import torch
from torch import Tensor

from cm.data.dataset import Batch
from cm.diffusion.guidance import Guided
from cm.diffusion.model import Model, per_image
from cm.diffusion.options import Guidance
from cm.methods.base import Objective


class Taught(Objective):
    def __init__(
        self, model: Model, teacher: Model | None, guidance: Guidance, guide: Model | None
    ) -> None:
        super().__init__(model)
        self.teacher, self.guidance = teacher, guidance
        self.guide = None if teacher is None else guide
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for helper in (self.teacher, self.guide):
            if helper is not None:
                helper.eval()
        return self

    @property
    def guided(self) -> Guided:
        assert self.teacher is not None
        return Guided(self.teacher, self.guidance, self.guide)

    def slope(self, x: Tensor, sigma: Tensor, start: Tensor, batch: Batch) -> Tensor:
        """dx/dsigma on the teacher's ODE."""
        return (x - self.guided.x0(x, sigma, start, batch.y, batch.image)) / per_image(sigma)

    def euler(self, x: Tensor, sigma: Tensor, lower: Tensor, batch: Batch) -> Tensor:
        return x + per_image(lower - sigma) * self.slope(x, sigma, sigma, batch)

    def heun(self, x: Tensor, sigma: Tensor, lower: Tensor, batch: Batch) -> Tensor:
        """An Euler step where `lower` is 0."""
        trial = self.euler(x, sigma, lower, batch)
        slope = self.slope(trial, torch.where(lower > 0, lower, sigma), sigma, batch)
        corrected = (trial + x + per_image(lower - sigma) * slope) / 2
        return torch.where(per_image(lower > 0), corrected, trial)
