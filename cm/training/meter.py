"""Sums the logged terms on the device, and reads them back once for each row of the log."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from cm import dist_util


class Meter:
    def __init__(self) -> None:
        self._terms: dict[str, list[Tensor]] = {}
        self._norms: list[Tensor] = []

    def add(self, terms: Mapping[str, Tensor]) -> None:
        for name, values in terms.items():
            if name == "_quantile" or not name.startswith("_"):
                self._terms.setdefault(name, []).append(values.detach())

    def add_norm(self, norm: Tensor) -> None:
        self._norms.append(norm)

    def means(self, prefix: str = "") -> dict[str, float]:
        """Since the last call, over all ranks, on rank 0; by quartile of the noise level too."""
        terms = {name: torch.cat(parts).float().cpu() for name, parts in self._terms.items()}
        quantile = terms.pop("_quantile", None)
        sums = {prefix + name: (float(values.sum()), len(values)) for name, values in terms.items()}
        for quartile in range(4 if quantile is not None else 0):
            assert quantile is not None
            inside = (4 * quantile).floor().clamp(max=3) == quartile
            for name, values in terms.items():
                sums[f"{prefix}{name}_q{quartile}"] = float(values[inside].sum()), int(inside.sum())
        if self._norms:
            norms = [norm for norm in torch.stack(self._norms).tolist() if math.isfinite(norm)]
            sums["grad_norm"] = sum(norms), len(norms)
        self._terms, self._norms = {}, []
        totals: dict[str, tuple[float, int]] = {}
        for part in dist_util.gather(sums):
            for name, (total, count) in part.items():
                before = totals.get(name, (0.0, 0))
                totals[name] = before[0] + total, before[1] + count
        return {name: total / count for name, (total, count) in totals.items() if count}
