"""One stage's objective, optimiser and averages, and the update that moves them.

The update is a function of tensors: all that changes between two steps arrives through the batch
and the feed. Nothing here reads a value from the device, so the host runs ahead of a GPU.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cm import dist_util, rng
from cm.data.dataset import Batch
from cm.data.loader import share
from cm.diffusion.model import NetworkFactory
from cm.errors import UserError
from cm.methods.base import Numbers, Objective, Scheduled, Stage
from cm.planning.options import Optimization
from cm.planning.train_plan import TrainPlan
from cm.training import equipment, replay
from cm.training.ema import Averages
from cm.training.feed import Feed
from cm.training.held import HeldState
from cm.training.meter import GRAD_NORM, Meter, Terms, packed
from cm.training.replay import Part


def learning_rate(options: Optimization, stage: Stage, step: int) -> float:
    """For the update after `step` others in this stage."""
    factor = min(1, (step + 1) / max(options.lr_warmup_steps, 1))
    if options.lr_decay:
        factor *= min(1, (stage.steps - step) / (options.lr_decay * stage.steps))
    if options.lr_anneal_steps:
        factor *= max(0, 1 - step / (options.lr_anneal_steps * stage.anneal_scale))
    return options.lr * stage.lr_scale * factor


class Learner:
    """`skipped` (non-finite updates in a row) and fp16's `log_scale` stay on the device."""

    def __init__(
        self,
        plan: TrainPlan,
        stage: Stage,
        objective: Objective,
        microbatch: int,
        network: NetworkFactory | None = None,
    ) -> None:
        self.plan, self.stage, self.objective, self.microbatch = plan, stage, objective, microbatch
        self.device, self._size = dist_util.dev(), plan.batch(stage)
        self._mine = share(self._size, dist_util.rank(), dist_util.world_size())
        self._to_record = equipment.records(plan, objective)
        self._half, self.placement = equipment.placed(plan, objective, network)
        self.optimizer = equipment.optimizer(plan, self.placement, self._to_record)
        self.averages = Averages(
            self.placement, plan.optimization.ema_rate, plan.optimization.low_memory
        )
        # cm's own objectives keep all their state in parameters and buffers.
        self.held = HeldState(objective if plan.own_objective else torch.nn.Module())
        self.skipped = torch.zeros((), device=self.device)
        # A mean over n values gives each a gradient of about 1/n, which fp16 must not flush to 0.
        values = self._size * math.prod(plan.spec.shape)
        self.scaled = objective.model.compute_type == torch.float16
        self.log_scale = torch.full((), min(16.0, math.log2(values) - 3), device=self.device)
        self._observed = {
            n: torch.zeros(self._size, device=self.device) for n in objective.observes
        }
        self._step = self._first = self._updates = 0
        self._feed = Feed(self._numbers(0), self.device)
        if isinstance(objective, Scheduled):
            objective.fed = self._feed.single
        self.last_batch: Batch | None = None
        self._has_graphs = False
        self._logged: dict[object, Terms] = {}
        self._parts = self._eager_parts()

    def update(self, batch: Batch, first: int, step: int, meter: Meter) -> None:
        """One update from this rank's share of the global batch that starts at position `first`."""
        self._step, self._first = step, first
        self._take(batch)
        self._feed.send(self._numbers(step))
        # The first update is eager, because libraries choose their kernels in it.
        if self._to_record and self._updates and self.optimizer.is_settled:
            self._record()
        else:
            replay.run(self._parts)
        for terms in self._logged.values():  # a graph writes to the same place each time
            meter.add(terms._replace(values=terms.values.clone()) if self._has_graphs else terms)
        self.averages.after_update(step + 1)
        self._updates += 1

    def close(self) -> None:
        """The parts refer back to the learner, which would keep its memory until a collection."""
        self._parts = []

    def gauges(self) -> dict[str, Tensor]:
        """All ranks must call."""
        found = {"skipped": self.skipped, "param_norm": self.placement.norm(of_gradients=False)}
        return found | {"lg_loss_scale": self.log_scale} if self.scaled else found

    def _numbers(self, step: int, shift: int = 0) -> Numbers:
        lr = learning_rate(self.plan.optimization, self.stage, step)
        first = self._first + self._mine.start + shift
        own = self.objective.schedule(step) if isinstance(self.objective, Scheduled) else {}
        return {
            "positions": first + np.arange(max(1, len(self._mine))),
            "rate": self.optimizer.rate(lr, step + 1),
            **self.averages.shares(step + 1),
            **own,
        }

    def _take(self, batch: Batch) -> None:
        if self._has_graphs and self.last_batch is not None:
            torch._foreach_copy_(self.last_batch.tensors(), batch.tensors())
        else:
            self.last_batch = batch

    def _record(self) -> None:
        def feed(of_this_step: bool) -> None:
            other = min(self._step + 1, self.stage.steps - 1)
            self._feed.send(self._numbers(self._step) if of_this_step else self._numbers(other, 1))

        assert self.last_batch is not None
        self.last_batch, eager = self.last_batch.map(torch.clone), self._parts
        self._parts = replay.recorded(eager, self._state(), feed, self.plan.runtime.deterministic)
        self._to_record, self._has_graphs = False, list(self._parts) != list(eager)

    def _state(self) -> list[list[Tensor]]:
        """All that an update changes, by kind."""
        frozen = {t for model in self.objective.frozen_for_good() for t in model.parameters()}
        return [
            [param for param in self.objective.parameters() if param not in frozen],
            *([buffer] for buffer in self.objective.buffers()),
            *self.optimizer.state_by_kind(),
            *self.averages.copies.values(),
            [self.skipped, self.log_scale],
        ]

    def _eager_parts(self) -> Sequence[Part]:
        """What the host or the ranks must do stands between the parts that a graph can hold."""
        ranks, parts = dist_util.world_size(), [Part(self._half.refresh)]
        own, most = (
            math.ceil(n / self.microbatch) for n in (len(self._mine), math.ceil(self._size / ranks))
        )
        draws_masks = self.plan.spec.dropout or equipment.has_own_code(self.plan, self.objective)
        for index in range(self.placement.passes(max(1, own), most)):
            if draws_masks:
                parts.append(Part(partial(self._seed_dropout, index), on_host=True))
            parts.append(Part(partial(self._pass, index)))
        return [
            *parts,
            Part(self._sum, on_host=ranks > 1),
            Part(self._move),
            Part(self.placement.exchange, on_host=ranks > 1),
            Part(self._finish),
        ]

    def _seed_dropout(self, index: int) -> None:
        on_gpu = self.device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )
        position = self._first + self._mine.start + index * self.microbatch
        generator.manual_seed(rng.derive(self.plan.run.seed, f"dropout {position}"))

    def _pass(self, index: int) -> None:
        """Add a microbatch's gradients of the global mean loss. A spare pass adds zeros."""
        assert self.last_batch is not None
        rows = self._mine[index * self.microbatch :][: self.microbatch]
        start, stop = (
            (rows.start - self._mine.start, rows.stop - self._mine.start) if rows else (0, 1)
        )
        batch, positions = (
            self.last_batch.rows(start, stop),
            self._feed.exact["positions"][start:stop],
        )
        scale: Any = 1 / self._size if rows else 0.0
        with self._half.in_use():
            terms = self.objective(
                batch, rng.Rng(self.plan.run.seed, positions, self.device), self._step
            )
            loss = terms.get("loss") if isinstance(terms, dict) else None
            if loss is None or loss.shape != (stop - start,):
                raise UserError(
                    'An objective must return {"loss": a tensor with one value a sample}.'
                )
            total = (loss if batch.weight is None else loss * batch.weight).sum()
            scale = scale * 2**self.log_scale if self.scaled else scale
            self.placement.backward(total * scale, first=index == 0)
        for name, values in self._observed.items():
            if index == 0:
                values.zero_()
            values[rows.start : rows.stop] = terms[name].detach()[: len(rows)]
        if rows:
            self._logged[index] = packed(terms)

    def _sum(self) -> None:
        self.placement.sum_gradients()
        for values in self._observed.values():
            dist_util.total(values)

    @torch.no_grad()
    def _move(self) -> None:
        options, gradients = self.plan.optimization, self.placement.gradients()
        if self.scaled:
            torch._foreach_mul_(gradients, 2**-self.log_scale)
        norm = self.placement.norm(of_gradients=True)
        bad = (~norm.isfinite()).float()
        if options.max_grad_norm:
            holders = [t for t in self.placement.updated.values() if t.grad is not None]
            torch.nn.utils.clip_grads_with_norm_(holders, options.max_grad_norm, norm)
        self.optimizer.step(self._feed.exact["rate"], bad)
        self.skipped.add_(1).mul_(bad)
        if self.scaled:
            self.log_scale += (1 - bad) * options.fp16_scale_growth - bad
        self._logged[GRAD_NORM] = Terms({GRAD_NORM: 1}, norm.float().view(1))

    def _finish(self) -> None:
        self.averages.blend(self._feed.single)
        self.objective.after_step(self._step, {n: v.clone() for n, v in self._observed.items()})
