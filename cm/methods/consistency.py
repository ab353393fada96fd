"""The consistency loss of CD and CT (Song et al. 2023), iCT and ECT."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from cm.data.dataset import Batch
from cm.diffusion.model import Model, per_image
from cm.diffusion.options import Guidance
from cm.methods.base import level_weight, same_dropout
from cm.methods.curricula import Pairs
from cm.methods.distances import Distance
from cm.methods.options import Method
from cm.methods.teacher import Taught
from cm.rng import Rng


class Consistency(Taught):
    """w·d(f(x, sigma), f_target(x', sigma')), with x' one step down the same trajectory.

    The step follows the teacher (by Heun's rule if `second_order`), or without one the data.
    Without a target, f is its own.
    """

    def __init__(
        self,
        model: Model,
        method: Method,
        pairs: Pairs,
        teacher: Model | None,
        guidance: Guidance,
        guide: Model | None,
        target: Model | None = None,
        target_rate: Callable[[int], float] = lambda step: 0.0,
        second_order: bool = False,
    ) -> None:
        super().__init__(model, teacher, guidance, guide)
        self.weight_schedule, self.distance = method.weight_schedule, Distance(method)
        self.pairs, self.target, self.target_rate = pairs, target, target_rate
        self.second_order = second_order

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        sigma, lower = self.pairs(rng, step)
        noise = rng.normal("noise", batch.x.shape[1:])
        x = batch.x + per_image(sigma) * noise
        with torch.no_grad(), same_dropout(x.device):
            if self.teacher is None:
                neighbour = batch.x + per_image(lower) * noise
            else:
                neighbour = (self.heun if self.second_order else self.euler)(x, sigma, lower, batch)
            # f(x, 0) = x, but ln 0 would poison the pass, so those rows get a dummy level.
            target = self.model if self.target is None else self.target
            aim = target(neighbour, torch.where(lower > 0, lower, sigma), batch.y, batch.image).x0
            aim = torch.where(per_image(lower > 0), aim, neighbour)
        distance = self.distance(self.model(x, sigma, batch.y, batch.image).x0, aim)
        weight = level_weight(
            self.weight_schedule, sigma, sigma - lower, self.model.spec.sigma_data
        )
        return {"loss": weight * distance, "_quantile": quantile(sigma)}

    @torch.no_grad()
    def after_step(self, step: int, observed: Mapping[str, Tensor]) -> None:
        if self.target is not None:
            mine, live = list(self.target.parameters()), list(self.model.parameters())
            torch._foreach_lerp_(list[Tensor](mine), list[Tensor](live), 1 - self.target_rate(step))


def quantile(sigma: Tensor) -> Tensor:
    """For the log: the quartiles end at sigma = 1/6, 1/2 and 3/2."""
    return sigma / (sigma + 0.5)
