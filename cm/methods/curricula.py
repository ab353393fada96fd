"""How the pair of noise levels is drawn as training goes on: pure functions of the step."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cm.diffusion.schedules import karras
from cm.methods.base import log_normal
from cm.methods.options import Method
from cm.rng import Rng

Pairs = Callable[[Rng, int], tuple[Tensor, Tensor]]
"""From the step to [B] levels and their lower neighbours."""


def target_rate_and_scales(method: Method, step: int, total: int) -> tuple[float, int]:
    """Song et al. 2023, appendix C: the target's EMA rate and the number of levels."""
    first, last = method.start_scales, method.end_scales
    if method.scale_mode == "fixed":
        return method.start_ema, first
    n = max(1, math.ceil(math.sqrt(step / total * ((last + 1) ** 2 - first**2) + first**2) - 1))
    adaptive = method.target_ema_mode == "adaptive"
    return method.start_ema ** (first / n) if adaptive else method.start_ema, n + 1


def grid_pairs(method: Method, total: int, low: float, high: float) -> Pairs:
    """Neighbours on the Karras grid, all equally likely."""

    def pairs(rng: Rng, step: int) -> tuple[Tensor, Tensor]:
        gaps = target_rate_and_scales(method, step, total)[1] - 1
        index = rng.integers("index", gaps)
        return karras(index / gaps, low, high), karras((index + 1) / gaps, low, high)

    return pairs


def ict_scales(method: Method, step: int, total: int) -> int:
    """Song and Dhariwal 2024, eq. 11."""
    first, last = method.start_scales, method.end_scales
    span = max(1, int(total / (math.log2(last // first) + 1)))
    return min(first * 2 ** min(step // span, 32), last) + 1


def ict_pairs(method: Method, total: int, low: float, high: float) -> Pairs:
    """Neighbours on the Karras grid, as likely as a lognormal is to fall between them."""

    def pairs(rng: Rng, step: int) -> tuple[Tensor, Tensor]:
        u = rng.uniform("index")
        count = ict_scales(method, step, total)
        rising = karras(torch.linspace(1, 0, count, device=u.device), low, high)
        cdf = torch.special.ndtr((rising.log() - method.tune_log_mean) / method.tune_log_std)
        index = torch.searchsorted(cdf, cdf[0] + u * (cdf[-1] - cdf[0])).clamp(1, count - 1)
        return rising[index], rising[index - 1]

    return pairs


def ect_ratio(method: Method, step: int, total: int) -> float:
    """q^(a+1) of Geng et al. 2024: it doubles in stages of equal length."""
    first, last = method.ect_start_ratio, method.ect_end_ratio
    stages = math.ceil(math.log2(last / first)) + 1
    return min(first * 2 ** (step * stages // total), last)


def ect_pairs(method: Method, total: int) -> Pairs:
    """Geng et al. 2024, eq. 15."""

    def pairs(rng: Rng, step: int) -> tuple[Tensor, Tensor]:
        t = log_normal(rng, method.tune_log_mean, method.tune_log_std)
        gap = (1 + 8 * torch.sigmoid(-t)) / ect_ratio(method, step, total)
        return t, t * (1 - gap).clamp(min=0)

    return pairs


def halvings(first: int, span: int) -> list[tuple[int, int]]:
    """Progressive distillation's (levels, steps) until one level is left, which gets two spans."""
    plan = [(first >> i, span) for i in range(first.bit_length()) if first >> i > 2]
    if first > 1:
        plan.append((2, math.ceil(span * (math.log2(first) + 1)) - span * len(plan)))
    return [*plan, (1, 2 * span)]
