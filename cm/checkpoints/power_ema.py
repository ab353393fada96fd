"""Power-function averages of any width, made after training (Karras et al. 2024, appendix C)."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from cm.errors import UserError

PREFIX = "power"
WIDEST = 0.288
Floats = NDArray[np.float64]


@cache
def exponent(sigma_rel: float) -> float:
    """The gamma whose profile has this relative width."""
    t = sigma_rel**-2
    return float(np.roots([1, 7, 16 - t, 12 - t]).real.max())


def _overlap(n_a: Floats, gamma_a: Floats, n_b: Floats, gamma_b: Floats) -> Floats:
    ratio = (n_a / n_b) ** np.where(n_a < n_b, gamma_b, -gamma_a)
    return (gamma_a + 1) * (gamma_b + 1) * ratio / ((gamma_a + gamma_b + 1) * np.maximum(n_a, n_b))


def coefficients(steps: Floats, gammas: Floats, step: float, gamma: float) -> Floats:
    """The mix of saved profiles that is nearest to the wanted one."""
    gram = _overlap(steps[:, None], gammas[:, None], steps, gammas)
    wanted = _overlap(steps, gammas, np.array(step), np.array(gamma))
    mix = np.linalg.lstsq(gram, wanted, rcond=1e-12)[0]
    return mix / mix.sum()


def width(rate: str) -> float:
    """Of a power average, from its name."""
    return float(rate.removeprefix(PREFIX))


def canonical(rate: str) -> str:
    """An item of --ema_rate, as it appears in file names."""
    power = rate.startswith(PREFIX)
    try:
        value = width(rate)
    except ValueError:
        value = math.nan
    if not (0.001 <= value <= WIDEST if power else 0 <= value < 1):
        raise UserError(
            f"--ema_rate takes rates from 0 to below 1, or power0.001 to power{WIDEST}, "
            f"not {rate!r}."
        )
    return f"{PREFIX}{value}" if power else str(value)
