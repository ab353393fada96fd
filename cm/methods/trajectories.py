"""Regression on where the teacher goes: progressive distillation and consistency mid-training."""

from itertools import pairwise

import torch
from torch import Tensor

from cm.data.dataset import Batch
from cm.diffusion import samplers
from cm.diffusion.model import Model, per_image
from cm.diffusion.options import Guidance
from cm.diffusion.schedules import karras, karras_grid, sigma_range
from cm.methods.base import level_weight
from cm.methods.consistency import quantile
from cm.methods.diffusion import noised
from cm.methods.distances import Distance
from cm.methods.options import Method
from cm.methods.teacher import Taught
from cm.rng import Rng


class _Regression(Taught):
    def __init__(
        self, model: Model, method: Method, teacher: Model, guidance: Guidance, guide: Model | None
    ) -> None:
        super().__init__(model, teacher, guidance, guide)
        self.method, self.distance = method, Distance(method)


class Progressive(_Regression):
    """One Euler step of the student matches two of the teacher (Salimans and Ho 2022)."""

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        spec = self.model.spec
        index = rng.integers("index", spec.scales)
        sigma, middle, lower = (
            karras((index + offset) / spec.scales, *sigma_range(spec)) for offset in (0, 0.5, 1)
        )
        x = noised(batch.x, sigma, rng)
        with torch.no_grad():
            end = self.euler(self.euler(x, sigma, middle, batch), middle, lower, batch)
            aim = x - per_image(sigma / (lower - sigma)) * (end - x)
        distance = self.distance(self.model(x, sigma, batch.y, batch.image).x0, aim)
        weight = level_weight(self.method.weight_schedule, sigma, sigma - lower, spec.sigma_data)
        return {"loss": weight * distance, "_quantile": quantile(sigma)}


class MidTraining(_Regression):
    """Every state of a DPM-Solver++ trajectory is mapped to its end (Hu et al. 2025)."""

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        count = self.method.trajectory_steps
        low, high = sigma_range(self.model.spec)
        levels = [*karras_grid(count + 1, low, high)[:-1].tolist(), 0.0]
        denoiser, solver = self.guided.bind(batch.y, batch.image, clip=True), samplers.dpmpp()
        noise = rng.normal("noise", batch.x.shape[1:])
        states = [batch.x + high * noise]
        with torch.no_grad():
            for sigma, lower in pairwise(levels):
                states.append(
                    solver(lambda x, s: denoiser(x, s, s), states[-1], sigma, lower, lambda: noise)
                )
        end = states.pop()
        sigmas = torch.cat([noise.new_full((len(noise),), level) for level in levels[:-1]])
        y, image = (None if c is None else torch.cat([c] * count) for c in (batch.y, batch.image))
        x0 = self.model(torch.cat(states), sigmas, y, image).x0
        return {"loss": self.distance(x0, torch.cat([end] * count)).view(count, -1).mean(0)}
