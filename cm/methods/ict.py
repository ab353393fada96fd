"""Improved consistency training (Song and Dhariwal 2024)."""

import math
from functools import partial

import torch
from torch import Tensor

from cm.diffusion.model import Model
from cm.diffusion.options import Spec
from cm.diffusion.schedules import karras, sigma_range
from cm.errors import UserError
from cm.methods.base import Helpers, Objective, Recipe, Stage, becomes
from cm.methods.consistency import Consistency, Pairs
from cm.methods.options import Grid, TuningLevels
from cm.rng import Rng


def scales(grid: Grid, step: int, total: int) -> int:
    """Equation 11."""
    first, last = grid.start_scales, grid.end_scales
    span = max(1, int(total / (math.log2(last // first) + 1)))
    return min(first * 2 ** min(step // span, 32), last) + 1


def pairs(grid: Grid, levels: TuningLevels, total: int, low: float, high: float) -> Pairs:
    """Neighbours on the Karras grid, as likely as a lognormal is to fall between them."""

    def draw(rng: Rng, step: int) -> tuple[Tensor, Tensor]:
        u = rng.uniform("index")
        count = scales(grid, step, total)
        rising = karras(torch.linspace(1, 0, count, device=u.device), low, high)
        cdf = torch.special.ndtr((rising.log() - levels.tune_log_mean) / levels.tune_log_std)
        index = torch.searchsorted(cdf, cdf[0] + u * (cdf[-1] - cdf[0])).clamp(1, count - 1)
        return rising[index], rising[index - 1]

    return draw


class ImprovedTraining(Recipe):
    def stages(self, steps: int) -> list[Stage]:
        if self.options[Grid].end_scales < self.options[Grid].start_scales:
            raise UserError("--end_scales is below --start_scales. Raise it.")
        return [Stage("ict", steps, partial(self._objective, steps))]

    def _objective(self, steps: int, model: Model, helpers: Helpers) -> Objective:
        drawn = pairs(
            self.options[Grid], self.options[TuningLevels], steps, *sigma_range(model.spec)
        )
        return Consistency(becomes(model, "consistency", boundary=True), self.options, drawn)

    def idle(self, spec: Spec) -> dict[str, str]:
        return {"scale_mode": "in ict, whose grid always doubles"}
