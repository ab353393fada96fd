"""AdamW, RAdam and Muon as one fused optimiser that skips a non-finite step on the device."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_BETA1, _EPS, _MOMENTUM = 0.9, 1e-8, 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STACKED = 2**24


def inner_matrices(net: nn.Module) -> list[Tensor]:
    """The weights for Muon: not tables, and not the thin layers that touch the image."""
    tables = {id(layer.weight) for layer in net.modules() if isinstance(layer, nn.Embedding)}
    wide = (p for p in net.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16)
    return [p for p in wide if id(p) not in tables]


class Optimizer(torch.optim.Optimizer):
    """Before each step, set `found_inf` (0 or 1, on the device) and `count` (the step, from 1)."""

    found_inf: Tensor

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float, beta2: float, kind: str
    ) -> None:
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, "beta2": beta2, "kind": kind}
        )
        self.count = 1
        self.matrices: set[Tensor] = set()
        self.matrix_dtype = torch.float32

    def state_for(self, param: Tensor) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        if not state:
            state["exp_avg"] = torch.zeros_like(param)
            if param not in self.matrices:
                state |= {"exp_avg_sq": torch.zeros_like(param), "step": param.new_zeros(())}
        return state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        params = [p for p in group["params"] if p.grad is not None]
        self._adam([p for p in params if p not in self.matrices], group)
        alike = defaultdict(list)
        for param in params:
            if param in self.matrices:
                alike[_as_matrix(param).shape].append(param)
        for shape, same in alike.items():
            each = max(1, _STACKED // math.prod(shape))
            for start in range(0, len(same), each):
                self._muon(same[start : start + each], group)

    def _adam(self, params: Sequence[Any], group: dict[str, Any]) -> None:
        if not params:
            return
        lr, eps, beta2 = group["lr"], _EPS, group["beta2"]
        if group["kind"] == "radam":
            lr, eps = _rectified(lr, beta2, self.count)
        states = [self.state_for(p) for p in params]
        means, squares, steps = (
            [s[key] for s in states] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            list(params), [p.grad for p in params], means, squares, [], steps,
            fused=True, found_inf=self.found_inf, decoupled_weight_decay=group["kind"] != "radam",
            amsgrad=False, beta1=_BETA1, beta2=beta2, lr=lr, weight_decay=group["weight_decay"],
            eps=eps, maximize=False,
        )  # fmt: skip

    def _muon(self, params: Sequence[Any], group: dict[str, Any]) -> None:
        """Jordan et al. 2024, scaled to Adam's update size (Liu et al. 2025)."""
        finite = 1 - self.found_inf
        means = [_as_matrix(self.state_for(p)["exp_avg"]) for p in params]
        grads = torch.stack([_as_matrix(p.grad) for p in params]).nan_to_num_(0, 0, 0).mul_(finite)
        mean = torch.stack(means).lerp_(grads, (1 - _MOMENTUM) * finite)
        torch._foreach_copy_(means, list(mean))
        update = _orthogonalised(grads.lerp_(mean, _MOMENTUM), self.matrix_dtype)
        update = torch.mul(
            update, finite * (-0.2 * group["lr"] * max(update.shape[1:]) ** 0.5), out=grads
        )
        if group["weight_decay"]:
            torch._foreach_mul_(list(params), 1 - finite * (group["lr"] * group["weight_decay"]))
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
