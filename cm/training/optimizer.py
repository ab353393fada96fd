"""AdamW, RAdam and Muon as one fused optimiser that skips a non-finite step on the device."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from cm.planning.options import Optimization

_BETA1, _EPS, _MOMENTUM = 0.9, 1e-8, 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STACKED = 2**24


def inner_matrices(net: nn.Module) -> list[Tensor]:
    """The weights for Muon: not tables, and not the thin layers that touch the image."""
    tables = {id(layer.weight) for layer in net.modules() if isinstance(layer, nn.Embedding)}
    wide = (p for p in net.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16)
    return [p for p in wide if id(p) not in tables]


class Optimizer:
    """Muon moves the `matrices`, and Adam the rest."""

    def __init__(
        self,
        params: Sequence[Tensor],
        options: Optimization,
        matrices: Container[Tensor] = frozenset(),
        matrix_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.params, self._options = params, options
        self._matrices, self._matrix_dtype = matrices, matrix_dtype
        self.state: dict[Tensor, dict[str, Tensor]] = {}

    def keys_for(self, param: Tensor) -> tuple[str, ...]:
        """Of its state. "step" is a scalar, and the others have its shape."""
        return ("exp_avg",) if param in self._matrices else ("exp_avg", "exp_avg_sq", "step")

    def state_for(self, param: Tensor) -> dict[str, Tensor]:
        if param not in self.state:
            self.state[param] = {
                key: param.new_zeros(()) if key == "step" else torch.zeros_like(param)
                for key in self.keys_for(param)
            }
        return self.state[param]

    @torch.no_grad()
    def step(self, lr: float, count: int, found_inf: Tensor) -> None:
        """Update number `count`, from 1. It is skipped if `found_inf`, on the device, is 1."""
        params = [p for p in self.params if p.grad is not None]
        self._adam([p for p in params if p not in self._matrices], lr, count, found_inf)
        alike = defaultdict(list)
        for param in params:
            if param in self._matrices:
                alike[_as_matrix(param).shape].append(param)
        for shape, same in alike.items():
            each = max(1, _STACKED // math.prod(shape))
            for start in range(0, len(same), each):
                self._muon(same[start : start + each], lr, found_inf)

    def _adam(self, params: Sequence[Any], lr: float, count: int, found_inf: Tensor) -> None:
        if not params:
            return
        eps, beta2, is_radam = _EPS, self._options.adam_beta2, self._options.optimizer == "radam"
        if is_radam:
            lr, eps = _rectified(lr, beta2, count)
        states = [self.state_for(p) for p in params]
        means, squares, steps = (
            [s[key] for s in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            list(params), [p.grad for p in params], means, squares, [], steps,
            fused=True, found_inf=found_inf, decoupled_weight_decay=not is_radam,
            amsgrad=False, beta1=_BETA1, beta2=beta2, lr=lr, eps=eps, maximize=False,
            weight_decay=self._options.weight_decay,
        )  # fmt: skip

    def _muon(self, params: Sequence[Any], lr: float, found_inf: Tensor) -> None:
        """Jordan et al. 2024, scaled to Adam's update size (Liu et al. 2025)."""
        finite = 1 - found_inf
        means = [_as_matrix(self.state_for(p)["exp_avg"]) for p in params]
        grads = torch.stack([_as_matrix(p.grad) for p in params]).nan_to_num_(0, 0, 0).mul_(finite)
        mean = torch.stack(means).lerp_(grads, (1 - _MOMENTUM) * finite)
        torch._foreach_copy_(means, list(mean))
        update = _orthogonalised(grads.lerp_(mean, _MOMENTUM), self._matrix_dtype)
        update = torch.mul(update, finite * (-0.2 * lr * max(update.shape[1:]) ** 0.5), out=grads)
        if self._options.weight_decay:
            torch._foreach_mul_(list(params), 1 - finite * (lr * self._options.weight_decay))
        torch._foreach_add_([_as_matrix(p) for p in params], list(update))


def _rectified(lr: float, beta2: float, count: int) -> tuple[float, float]:
    """The lr and eps that make fused Adam take RAdam's step (Liu et al. 2020)."""
    longest, correction = 2 / (1 - beta2) - 1, 1 - beta2**count
    length = longest - 2 * count * beta2**count / correction
    if length <= 5:  # plain momentum: a huge eps drowns the second moment
        return lr * 1e12, 1e12
    ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    return lr * math.sqrt(ratio), _EPS / math.sqrt(correction)


def _as_matrix(tensor: Tensor) -> Tensor:
    """A view with a row for each output, in memory order."""
    return (tensor if tensor.is_contiguous() else tensor.movedim(1, -1)).view(len(tensor), -1)


def _orthogonalised(stack: Tensor, dtype: torch.dtype) -> Tensor:
    tall = stack.shape[1] > stack.shape[2]
    x = (stack / (torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    x = x.mT if tall else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
