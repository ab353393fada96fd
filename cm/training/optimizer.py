"""AdamW, RAdam and Muon as one fused optimiser that skips a non-finite step on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from cm.planning.options import Optimization
from cm.training.muon import Stack

_BETA1, _EPS = 0.9, 1e-8
_DROWNING = 1e12  # an eps that leaves nothing of the second moment
_FAR = 1e9  # a step count at which Adam corrects no bias


class Optimizer:
    """Muon moves the parameters in `stacks`, and Adam the rest. Call `rate` before each `step`.

    RAdam's eps changes with the step. If `steady`, its rate takes that change up instead, which
    rounds differently and lets the step be replayed.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        options: Optimization,
        stacks: Sequence[Stack] = (),
        matrix_dtype: torch.dtype = torch.float32,
        steady: bool = False,
    ) -> None:
        self._options, self._stacks, self._matrix_dtype = options, stacks, matrix_dtype
        self._is_radam, self._steady, self._eps = options.optimizer == "radam", steady, _EPS
        self.state = {
            param: {"exp_avg": momentum}
            for stack in stacks
            for param, momentum in zip(stack.params, stack.views(stack.momentum), strict=True)
        }
        self._of_adam = [param for param in params if param not in self.state]
        for param in self._of_adam:
            moments = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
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
            self._eps = _EPS
            return lr * math.sqrt(ratio * correction) / (1 - _BETA1**count)
        self._eps = _EPS / math.sqrt(correction)
        return lr * math.sqrt(ratio)

    @torch.no_grad()
    def step(self, rate: Tensor, found_inf: Tensor) -> None:
        """`rate` is in float64. Nothing changes if `found_inf` is 1."""
        finite = 1 - found_inf
        self._adam([p for p in self._of_adam if p.grad is not None], rate, found_inf, finite)
        if not self._stacks:
            return
        if decay := self._options.weight_decay:
            moved = [p for stack in self._stacks for p in stack.params if p.grad is not None]
            torch._foreach_mul_(moved, 1 - finite * (rate * decay).float())
        falling = -0.2 * rate * finite
        for stack in self._stacks:
            stack.step(falling, finite, self._matrix_dtype)

    def _adam(self, params: list[Any], rate: Tensor, found_inf: Tensor, finite: Tensor) -> None:
        if not params:
            return
        means, squares, steps = (
            [self.state[p][key] for p in params] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        if self._far and self.is_settled:  # the rate has the corrections in it
            torch._foreach_add_(steps, [finite] * len(steps))
            steps = [self._far[param] for param in params]
        # Only the CPU's kernel takes float64, and the stand-in for planning takes no tensor at all.
        lr = rate if rate.is_cpu else 0.0 if rate.is_meta else rate.float()
        adam(
            params, [p.grad for p in params], means, squares, [], steps,
            fused=True, capturable=rate.is_cuda, found_inf=found_inf,
            decoupled_weight_decay=not self._is_radam, amsgrad=False, beta1=_BETA1,
            beta2=self._options.adam_beta2, lr=lr,
            weight_decay=self._options.weight_decay, eps=self._eps, maximize=False,
        )  # fmt: skip
