"""What each phase has to itself: an optimiser, a count of skipped updates and a loss scale."""

import math

import torch
from torch import Tensor

from cm import dist_util
from cm.methods.base import Phase, Stage
from cm.networks.table import driver_of
from cm.planning.train_plan import TrainPlan
from cm.training import equipment, phases, rates
from cm.training.placement import Placement


class Updater:
    """`skipped` (non-finite updates in a row) and fp16's `log_scale` stay on the device."""

    def __init__(
        self, plan: TrainPlan, stage: Stage, phase: Phase, placement: Placement, steady: bool
    ) -> None:
        self.phase, self.placement = phase, placement
        self._options, self._stage = plan.optimization, stage
        self.optimizer = equipment.optimizer(plan, phase, placement, steady)
        objective, device = placement.objective, dist_util.dev()
        self._models = [m for name, m in phases.models(objective).items() if name in phase.modules]
        self.skipped = torch.zeros((), device=device)
        # A mean over n values gives each a gradient of about 1/n, which fp16 must not flush to 0.
        values = plan.batch(stage) * math.prod(plan.spec.shape)
        self.scaled = objective.model.compute_type == torch.float16
        self.log_scale = torch.full((), min(16.0, math.log2(values) - 3), device=device)

    def learning_rate(self, step: int) -> float:
        """After `step` other steps in this stage."""
        factor = rates.share(self._options, self._stage, step)
        return self._options.lr * self._stage.lr_scale * self.phase.lr_scale * factor

    def rate(self, step: int) -> float:
        """What `move` must be given in that step."""
        count = max(1, self.phase.updates_through(step))
        return self.optimizer.rate(self.learning_rate(step), count)

    def backward(self, total: Tensor, share: float, first: bool) -> None:
        """Add the gradients of `share` times `total`. The `first` pass of a step starts afresh."""
        scale = share * 2**self.log_scale if self.scaled else share
        self.placement.backward(total * scale, first)

    @torch.no_grad()
    def move(self, rate: Tensor) -> Tensor:
        """Update from the summed gradients, unless their norm, which it returns, is not finite."""
        options, gradients = self._options, self.placement.gradients()
        if self.scaled:
            torch._foreach_mul_(gradients, 2**-self.log_scale)
        norm = self.placement.norm(of_gradients=True)
        bad = (~norm.isfinite()).float()
        if options.max_grad_norm:
            holders = [t for t in self.placement.updated.values() if t.grad is not None]
            torch.nn.utils.clip_grads_with_norm_(holders, options.max_grad_norm, norm)
        self.optimizer.step(rate, bad)
        self.skipped.add_(1).mul_(bad)
        if self.scaled:
            self.log_scale += (1 - bad) * options.fp16_scale_growth - bad
        return norm

    def after_update(self) -> None:
        """Once every rank has the new weights."""
        for model in self._models:
            driver_of(model.spec.network).after_update(model.net)

    def state_by_kind(self) -> list[list[Tensor]]:
        return [*self.optimizer.state_by_kind(), [self.skipped, self.log_scale]]
