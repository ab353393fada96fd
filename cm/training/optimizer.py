"""AdamW, RAdam and Muon as one fused optimiser that skips a non-finite step on the device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from cm.planning.options import Optimization
from cm.training.muon import MOMENTUM, Stack

_DROWNING = 1e12  # an eps that leaves nothing of the second moment
_FAR = 1e9  # a step count at which Adam corrects no bias
_WIDENED_AT_ONCE = 2**24  # values of --half_moments
_GOLDEN_STEP = 40503  # 2**16 over the golden ratio, whose multiples spread most evenly


class Optimizer:
    """Muon moves the parameters in `stacks`, and Adam the rest. Call `rate` before each `step`.

    RAdam's eps changes with the step. If `steady`, its rate takes that change up instead, which
    rounds differently and lets the step be replayed. `scales` multiply some parameters' rates.
    A `momentum` is both Muon's and Adam's.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        options: Optimization,
        stacks: Sequence[Stack] = (),
        matrix_dtype: torch.dtype = torch.float32,
        steady: bool = False,
        scales: Mapping[Tensor, float] | None = None,
        momentum: float | None = None,
    ) -> None:
        options = options if momentum is None else replace(options, adam_beta1=momentum)
        self._momentum = MOMENTUM if momentum is None else momentum
        self._scales = scales or {}
        self._options, self._stacks, self._matrix_dtype = options, stacks, matrix_dtype
        self._is_radam, self._steady, self._eps = (
            options.optimizer == "radam",
            steady,
            options.adam_epsilon,
        )
        self.state = {
            param: {"exp_avg": momentum}
            for stack in stacks
            for param, momentum in zip(stack.params, stack.views(stack.momentum), strict=True)
        }
        self._of_adam = [param for param in params if param not in self.state]
        for param in self._of_adam:
            dtype = torch.bfloat16 if options.half_moments else param.dtype
            moments = {k: torch.zeros_like(param, dtype=dtype) for k in ("exp_avg", "exp_avg_sq")}
            self.state[param] = moments | {"step": param.new_zeros((), dtype=torch.float32)}
        self._far = {
            p: self.state[p]["step"] + _FAR for p in self._of_adam if steady and self._is_radam
        }

    @property
    def is_settled(self) -> bool:
        """Whether the coming steps will all be alike. RAdam's first five are plain momentum."""
        return self._eps != _DROWNING

    def state_by_kind(self) -> list[list[Tensor]]:
        keys = ("exp_avg", "exp_avg_sq", "step")
        return [[state[key] for state in self.state.values() if key in state] for key in keys]

    def rate(self, lr: float, count: int) -> float:
        """What `step` must be given in update number `count`, from 1 (Liu et al. 2020)."""
        if not self._is_radam:
            return lr
        beta2 = self._options.adam_beta2
        longest, correction = 2 / (1 - beta2) - 1, 1 - beta2**count
        length = longest - 2 * count * beta2**count / correction
        if length <= 5:
            self._eps = _DROWNING
            return lr * _DROWNING
        ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
        if self._steady:
            self._eps = self._options.adam_epsilon
            return lr * math.sqrt(ratio * correction) / (1 - self._options.adam_beta1**count)
        self._eps = self._options.adam_epsilon / math.sqrt(correction)
        return lr * math.sqrt(ratio)

    @torch.no_grad()
    def step(self, rate: Tensor, found_inf: Tensor) -> None:
        """`rate` is in float64. Nothing changes if `found_inf` is 1."""
        finite = 1 - found_inf
        for scale, params in self._batches():
            self._adam(params, rate if scale == 1 else scale * rate, found_inf, finite)
        if not self._stacks:
            return
        if decay := self._options.weight_decay:
            moved = [p for stack in self._stacks for p in stack.params if p.grad is not None]
            torch._foreach_mul_(moved, 1 - finite * (rate * decay).float())
        falling = -0.2 * rate * finite
        for stack in self._stacks:
            stack.step(falling, finite, self._matrix_dtype, self._momentum)

    def _batches(self) -> Iterator[tuple[float, list[Tensor]]]:
        """Adam's parameters, in as few lists as their rates and --half_moments allow."""
        most = _WIDENED_AT_ONCE if self._options.half_moments else math.inf
        moved = (param for param in self._of_adam if param.grad is not None)
        for scale, alike in groupby(moved, lambda param: self._scales.get(param, 1.0)):
            batch: list[Tensor] = []
            size = 0
            for param in alike:
                if size > most:
                    yield scale, batch
                    batch, size = [], 0
                batch.append(param)
                size += param.numel()
            yield scale, batch

    def _adam(self, params: list[Any], rate: Tensor, found_inf: Tensor, finite: Tensor) -> None:
        means, squares, steps = (
            [self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        narrow, count = [*means, *squares], steps[0]
        if self._options.half_moments:
            means, squares = [m.float() for m in means], [s.float() for s in squares]
        if self._far and self.is_settled:  # the rate has the corrections in it
            torch._foreach_add_(steps, [finite] * len(steps))
            steps = [self._far[param] for param in params]
        # Only the CPU's kernel takes float64, and the stand-in for planning takes no tensor at all.
        lr = rate if rate.is_cpu else 0.0 if rate.is_meta else rate.float()
        adam(
            params, [p.grad for p in params], means, squares, [], steps,
            fused=True, capturable=rate.is_cuda, found_inf=found_inf,
            decoupled_weight_decay=not self._is_radam, amsgrad=False,
            beta1=self._options.adam_beta1, beta2=self._options.adam_beta2, lr=lr,
            weight_decay=self._options.weight_decay, eps=self._eps, maximize=False,
        )  # fmt: skip
        if self._options.half_moments:
            _narrow([*means, *squares], narrow, count)


def _narrow(wide: list[Tensor], narrow: list[Tensor], count: Tensor) -> None:
    """Round to bfloat16, up or down by the update's number.

    Rounding to the nearest would lose a slow decay, which changes less than the last bit.
    """
    dither = (count.long() * _GOLDEN_STEP % 2**16).int()
    for source, target in zip(wide, narrow, strict=True):
        source.view(torch.int32).add_(dither).bitwise_and_(-(2**16))
        target.copy_(source)
