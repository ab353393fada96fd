"""One stage's objective, optimiser and averages, and the update that moves them.

Nothing here reads a value from the device, so the host runs ahead of a GPU.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cm import dist_util, rng
from cm.data.dataset import Batch
from cm.errors import UserError
from cm.methods.base import Objective, Stage
from cm.networks.runtime import precision
from cm.networks.table import driver_of
from cm.planning.options import Optimization
from cm.planning.train_plan import TrainPlan
from cm.training import parallel
from cm.training.ema import Averages
from cm.training.held import HeldState
from cm.training.meter import Meter
from cm.training.optimizer import Optimizer, inner_matrices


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
        self, plan: TrainPlan, stage: Stage, objective: Objective, microbatch: int
    ) -> None:
        self.plan, self.stage, self.objective, self.microbatch = plan, stage, objective, microbatch
        self.device, options = objective.model.device, plan.optimization
        self.params = {n: p for n, p in objective.named_parameters() if p.requires_grad}
        ranks, compute = dist_util.world_size(), precision(plan.runtime, self.device)
        net = objective.model.net
        matrices = set(inner_matrices(net)) if options.optimizer == "muon" else set()
        # Muon's products round differently on unequal devices, so one rank makes each for all.
        self.owners = parallel.owners_of(
            {n: p for n, p in self.params.items() if options.shard_state or p in matrices}
        )
        dist_util.sync_params(self.params.values())
        self._shared = parallel.SharedWeights(self.params, self.owners)
        self._is_own_code = plan.own_objective or not driver_of(plan.spec.network).built_in
        self._wrapped: nn.Module = objective
        if ranks > 1:
            self._wrapped = parallel.with_gradient_sync(objective, self._is_own_code)
        self._unsettled = ranks > 2
        me = dist_util.rank()
        mine = [param for name, param in self.params.items() if self.owners.get(name, me) == me]
        matrix_dtype = torch.bfloat16 if compute == "bf16" else torch.float32
        self.optimizer = Optimizer(mine, options, matrices, matrix_dtype)
        self.averages = Averages(net, options.ema_rate, options.low_memory)
        self.held = HeldState(objective)
        self.last_batch: Batch | None = None
        self.skipped = torch.zeros((), device=self.device)
        # A mean over n values gives each a gradient of about 1/n, which fp16 must not flush to 0.
        values = plan.batch(stage) * math.prod(plan.spec.shape)
        self.scaled = compute == "fp16"
        self.log_scale = torch.full((), min(16.0, math.log2(values) - 3), device=self.device)

    def update(self, batch: Batch, positions: range, first: int, step: int, meter: Meter) -> None:
        """One update from this rank's `positions` of the global batch that starts at `first`."""
        observed = {
            n: torch.zeros(self.plan.batch(self.stage), device=self.device)
            for n in self.objective.observes
        }
        if self._unsettled:
            # DDP reorders its buckets after one pass, and with three ranks a sum depends on that
            # order. A pass that is thrown away makes a resumed run round like an unbroken one.
            self._unsettled = False
            list(self._backward(batch, positions, step))
        for ids, terms in self._backward(batch, positions, step):
            meter.add(terms)
            for name, values in observed.items():
                values[ids.start - first : ids.stop - first] = terms[name].detach()
        grads = [p.grad for p in self.params.values() if p.grad is not None]
        if self.scaled:
            torch._foreach_mul_(grads, 2**-self.log_scale)
        norm = nn.utils.get_total_norm(grads)
        bad = (~norm.isfinite()).float()
        if most := self.plan.optimization.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.params.values(), most, norm)
        self.optimizer.step(learning_rate(self.plan.optimization, self.stage, step), step + 1, bad)
        self._shared.exchange()
        self.last_batch = batch
        self.skipped = (self.skipped + 1) * bad
        if self.scaled:
            self.log_scale += (1 - bad) * self.plan.optimization.fp16_scale_growth - bad
        meter.add_norm(norm)
        self.averages.update(step + 1)
        self.objective.after_step(
            step, {n: dist_util.total(values) for n, values in observed.items()}
        )

    def _backward(
        self, batch: Batch, positions: range, step: int
    ) -> Iterator[tuple[range, Mapping[str, Tensor]]]:
        """Gradients of the global batch's mean loss. A rank without samples adds zeros."""
        # DDP's gradients are views of its buckets. A parameter that goes unused must have none.
        self.objective.zero_grad(set_to_none=self._wrapped is self.objective or self._is_own_code)
        scale: Any = dist_util.world_size() / self.plan.batch(self.stage) if positions else 0.0
        scale = scale * 2**self.log_scale if self.scaled else scale
        for start in range(0, len(batch.x), self.microbatch):
            part = batch.rows(start, start + self.microbatch)
            ids = range(positions.start + start, positions.start + start + len(part.x))
            self._seed_dropout(ids.start)
            early = start + self.microbatch < len(batch.x)
            wrapped = self._wrapped
            with (
                wrapped.no_sync()
                if early and isinstance(wrapped, DistributedDataParallel)
                else nullcontext()
            ):
                terms = wrapped(part, rng.Rng(self.plan.run.seed, ids, self.device), step)
                loss = terms.get("loss") if isinstance(terms, dict) else None
                if loss is None or loss.shape != (len(ids),):
                    raise UserError(
                        'An objective must return {"loss": a tensor with one value a sample}.'
                    )
                ((loss if part.weight is None else loss * part.weight).sum() * scale).backward()
            if positions:
                yield ids, terms

    def _seed_dropout(self, position: int) -> None:
        on_gpu = self.device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        )
        generator.manual_seed(rng.derive(self.plan.run.seed, f"dropout {position}"))
