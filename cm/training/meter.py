"""Keeps the logged terms on the device, and reads them back once for each row of the log."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from cm import dist_util

GRAD_NORM = "grad_norm"
Sums = dict[str, tuple[float, int]]
"""By term, the sum of its values and their number."""


class Meter:
    """Add to `terms` a prefix for the log's names, and a pass's terms. They stay on the device."""

    def __init__(self) -> None:
        self.terms: list[tuple[str, Mapping[str, Tensor]]] = []

    def read(self, gauges: Mapping[str, Tensor]) -> tuple[dict[str, float], dict[str, float]]:
        """The means since the last call, and the `gauges`' values, with one wait for the device.

        The means are over all ranks, by quartile of the noise level too, and only rank 0 gets them.
        """
        added = [
            (prefix, name, values.flatten().float())
            for prefix, terms in (*self.terms, ("", gauges))
            for name, values in terms.items()
            if name == "_quantile" or not name.startswith("_")
        ]
        self.terms = []
        tensors = [values for *_, values in added]
        on_host = torch.cat(tensors).cpu().split(list(map(len, tensors))) if added else ()
        parts: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for (prefix, name, _), values in zip(added, on_host, strict=True):
            parts[prefix][name].append(values)
        read = {name: float(parts[""][name].pop()) for name in gauges}
        sums: Sums = {}
        for prefix, by_name in parts.items():
            joined = {name: torch.cat(values) for name, values in by_name.items() if values}
            sums |= {prefix + name: its for name, its in _sums(joined).items()}
        return _means(sums), read


def _sums(terms: dict[str, Tensor]) -> Sums:
    quantile, norms = terms.pop("_quantile", None), terms.pop(GRAD_NORM, None)
    sums = {name: (float(values.sum()), len(values)) for name, values in terms.items()}
    if quantile is not None:
        for quartile in range(4):
            inside = (4 * quantile).floor().clamp(max=3) == quartile
            for name, values in terms.items():
                sums[f"{name}_q{quartile}"] = float(values[inside].sum()), int(inside.sum())
    if norms is not None:
        finite = [norm for norm in norms.tolist() if math.isfinite(norm)]
        sums[GRAD_NORM] = sum(finite), len(finite)
    return sums


def _means(sums: Sums) -> dict[str, float]:
    totals: Sums = {}
    for part in dist_util.gather(sums):
        for name, (total, count) in part.items():
            before = totals.get(name, (0.0, 0))
            totals[name] = before[0] + total, before[1] + count
    return {name: total / count for name, (total, count) in totals.items() if count}
