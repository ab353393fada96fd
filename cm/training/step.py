"""The training step. It never waits for the device, so the host runs ahead of a GPU."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cm.data.dataset import Batch
from cm.methods.phases import compute_terms, without_gradients
from cm.rng import Rng
from cm.training.state import PhaseState, Terms, TrainState

Call = Callable[..., Any]
"""It calls `forward_backward` and `apply_update`. One from `graphs.py` replays them instead."""


def train_step(
    state: TrainState, batch: Batch, phase: PhaseState, call: Call = operator.call
) -> list[Terms]:
    """One update from this rank's share of the global batch. Returns the terms for the log."""
    terms = accumulate_gradients(state, batch, phase, call)
    grad_norm = phase.parallel.reduce_gradients()  # a collective
    report = call(apply_update, state, phase, grad_norm)
    phase.parallel.gather_weights()  # a collective
    if phase.trains_model:
        state.after_step(terms)
    return [*terms, report]


def accumulate_gradients(
    state: TrainState, batch: Batch, phase: PhaseState, call: Call
) -> list[Terms]:
    """This rank's part of the gradient of the global batch's mean loss."""
    terms: list[Terms] = []
    try:
        for index, (rows, weight) in enumerate(state.microbatches()):
            positions = state.begin_microbatch(phase, rows)
            part = batch.rows(rows.start, rows.stop)
            terms.append(call(forward_backward, state, phase, part, positions, weight, index == 0))
        return terms
    except RuntimeError as error:
        if not state.shrink_microbatch(error):  # only --microbatch auto does, if memory ran out
            raise
    return accumulate_gradients(state, batch, phase, call)


def forward_backward(
    state: TrainState,
    phase: PhaseState,
    batch: Batch,
    positions: Tensor,
    weight: float,
    first: bool,
) -> Terms:
    """Add the gradient of `weight` times a microbatch's summed loss. The `first` starts afresh."""
    rng = Rng(state.plan.run.seed, positions, state.device)
    with state.half_weights.in_use(refresh=first), without_gradients(phase.other_params):
        terms = compute_terms(state.objective, phase.config, batch, rng, state.step)
        loss = (terms["loss"] if batch.weight is None else terms["loss"] * batch.weight).sum()
        loss_scale = 2**phase.log_scale if state.scales_loss else 1
        phase.parallel.backward(loss * (weight * loss_scale), first)
    return state.detach_terms(terms) if weight else {}


@torch.no_grad()
def apply_update(state: TrainState, phase: PhaseState, grad_norm: Tensor) -> Terms:
    """Move this rank's share of the weights, unless the gradient is not finite."""
    options, factor = state.plan.optimization, None
    if state.scales_loss:
        factor = 2**-phase.log_scale
        grad_norm = grad_norm * factor
    if options.max_grad_norm:
        # A NaN would stay for good in the gradients' padding, which no pass overwrites.
        clip = (options.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1).nan_to_num(0)
        factor = clip if factor is None else factor * clip
    if factor is not None:
        torch._foreach_mul_(phase.parallel.gradients(), factor)

    found_inf = (~grad_norm.isfinite()).float()
    state.ema.wait_for_offload()
    for optimizer in phase.optimizers:
        optimizer.step(found_inf)
    for model in phase.models:
        model.after_update()
    if phase.trains_model:
        state.ema.update()

    phase.skipped.add_(1).mul_(found_inf)
    if state.scales_loss:
        phase.log_scale += (1 - found_inf) * options.fp16_scale_growth - found_inf
    return {"grad_norm": grad_norm.float()}
