"""Consistency mid-training (Hu et al. 2025), and then easy consistency tuning."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cm.data.dataset import Batch
from cm.diffusion import samplers
from cm.diffusion.guidance import Guided
from cm.diffusion.model import Model
from cm.diffusion.schedules import karras_grid, sigma_range
from cm.methods.base import Helpers, Objective, Stage, becomes
from cm.methods.distances import Distance
from cm.methods.ect import EasyTuning
from cm.methods.options import Loss
from cm.methods.table import Cmt
from cm.methods.teacher import Taught, steps_left
from cm.rng import Rng

_MIDTRAIN_SHARE = 0.4


class MidTraining(Taught):
    """Every state of the teacher's DPM-Solver++ trajectory is mapped to its end."""

    def __init__(self, model: Model, teacher: Guided, loss: Loss, states: int) -> None:
        super().__init__(model, teacher)
        self.distance, self.highest = Distance(loss), sigma_range(model.spec)[1]
        self.levels = [*karras_grid(states + 1, *sigma_range(model.spec))[:-1].tolist(), 0.0]

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        assert self.guided is not None
        levels, count = self.levels, len(self.levels) - 1
        denoiser, solver = self.guided.bind(batch.cond, clip=True), samplers.dpmpp()
        noise = rng.normal("noise", batch.x.shape[1:])
        states = [batch.x + self.highest * noise]
        with torch.no_grad():
            for sigma, lower in pairwise(levels):
                states.append(
                    solver(lambda x, s: denoiser(x, s, s), states[-1], sigma, lower, lambda: noise)
                )
        end = states.pop()
        sigmas = torch.cat([noise.new_full((len(noise),), level) for level in levels[:-1]])
        x0 = self.model.denoise(torch.cat(states), sigmas, batch.cond.repeat(count)).x0
        return {"loss": self.distance(x0, torch.cat([end] * count)).view(count, -1).mean(0)}


class MidTrainedTuning(EasyTuning):
    def tuning(self, steps: int) -> list[Stage]:
        middle, states = self.options[Cmt].midtrain_steps or 0, self.options[Cmt].trajectory_steps
        first = Stage("midtrain", middle, self._mid_training, passes=states)
        return [first, *super().tuning(steps_left(steps, middle))]

    def _mid_training(self, model: Model, helpers: Helpers) -> Objective:
        teacher, states = self.teacher(model, helpers), self.options[Cmt].trajectory_steps
        return MidTraining(becomes(model, "consistency"), teacher, self.options[Loss], states)

    def derived(self, steps: int, few_step: bool, stated: Mapping[str, Any]) -> dict[str, Any]:
        return {"midtrain_steps": max(1, int(_MIDTRAIN_SHARE * steps))}

    @property
    def needs_teacher(self) -> bool:
        return True
