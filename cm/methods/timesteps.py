"""Draws timesteps evenly, or by the loss's second moment (Nichol and Dhariwal 2021, eq. 18)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cm.diffusion.likelihood import Chain
from cm.diffusion.model import Model
from cm.methods.base import Objective
from cm.methods.options import Timing
from cm.rng import Rng

_KEPT, _FLOOR = 10, 0.001


class Timesteps(nn.Module):
    """The history lives on the device and is updated without reading a value back."""

    history: Tensor
    counts: Tensor

    def __init__(self, count: int, loss_aware: bool) -> None:
        super().__init__()
        self.count, self.loss_aware = count, loss_aware
        if loss_aware:  # the last row takes the writes that must not count
            self.register_buffer("history", torch.zeros(count + 1, _KEPT))
            self.register_buffer("counts", torch.zeros(count + 1, dtype=torch.long))

    def probabilities(self) -> Tensor:
        rms = self.history[:-1].square().mean(1).sqrt()
        weighted = (1 - _FLOOR) * rms / rms.sum() + _FLOOR / self.count
        return torch.where((self.counts[:-1] >= _KEPT).all(), weighted, 1 / self.count)

    def draw(self, rng: Rng) -> tuple[Tensor, Tensor | float]:
        """Timesteps, and the weights that keep the loss unbiased."""
        if not self.loss_aware:
            return rng.integers("index", self.count), 1.0
        p = self.probabilities()
        t = torch.searchsorted(p.cumsum(0), rng.uniform("index")).clamp(max=self.count - 1)
        return t, 1 / (self.count * p[t])

    def record(self, t: Tensor, losses: Tensor) -> None:
        """Add one global batch, in order, to each timestep's ring of recent losses."""
        t, order = torch.where(losses.isfinite(), t, self.count).sort(stable=True)
        place = torch.arange(len(t), device=t.device)
        first, end = torch.searchsorted(t, t), torch.searchsorted(t, t, right=True)
        slot = (self.counts[t] + place - first) % _KEPT
        self.history[torch.where(end - place <= _KEPT, t, self.count), slot] = losses[order]
        self.history[-1].zero_()
        self.counts.index_add_(0, t, torch.ones_like(t))


class OnTimesteps(Objective):
    """An objective that draws its noise levels from a discrete-time model's table."""

    def __init__(self, model: Model, timing: Timing) -> None:
        super().__init__(model)
        self.chain = Chain(model.spec, timing.timestep_respacing)
        aware = timing.schedule_sampler == "loss-second-moment"
        self.timesteps = Timesteps(len(self.chain), aware)
        self.observes = ("_t", "_unweighted") if aware else ()

    def after_step(self, step: int, observed: Mapping[str, Tensor]) -> None:
        if self.observes:
            self.timesteps.record(observed["_t"].long(), observed["_unweighted"])
