"""Distances between two sets of feature vectors, [N, F] each."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2048
_NEIGHBOUR = 3


def frechet(mean_a: Tensor, cov_a: Tensor, mean_b: Tensor, cov_b: Tensor) -> float:
    """Heusel et al. 2017. The nuclear norm of the roots' product is exact for singular matrices."""
    cross = torch.linalg.svdvals(_root(cov_a) @ _root(cov_b)).sum()
    value = (mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * cross
    return max(0.0, round(float(value), 8))


def _root(cov: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(cov)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def kernel_distance(a: Tensor, b: Tensor, subsets: int = 100, size: int = 1000) -> float:
    """KID (Bińkowski et al. 2018): the unbiased MMD² under a cubic kernel, over random subsets."""
    size = min(size, len(a), len(b))
    generator, values = np.random.default_rng(0), []

    def kernel(u: Tensor, v: Tensor) -> Tensor:
        return ((u @ v.T).double() / u.shape[1] + 1) ** 3

    for _ in range(1 if len(a) == len(b) == size else subsets):
        x, y = (s[torch.from_numpy(generator.choice(len(s), size, replace=False))] for s in (a, b))
        within = kernel(x, x) + kernel(y, y)
        apart = (within.sum() - within.trace()) / (size * (size - 1))
        values.append(float(apart - 2 * kernel(x, y).mean()))
    return float(np.mean(values))


def precision_recall(real: Tensor, fake: Tensor) -> tuple[float, float]:
    """Kynkäänniemi et al. 2019, in blocks, so that no full distance matrix exists."""
    return _covered(fake, real), _covered(real, fake)


def _rows(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Squared distances from a few of `a` at a time to all of `b`."""
    norms = b.square().sum(1)
    for block in a.split(max(1, _BLOCK**2 * 4 // len(b))):
        yield torch.addmm(norms, block, b.T, alpha=-2).add_(block.square().sum(1, keepdim=True))


def _covered(points: Tensor, centres: Tensor) -> float:
    shift = centres.mean(0)  # a large common offset would cost the distances their digits
    points, centres = points - shift, centres - shift
    nearest = (d.topk(_NEIGHBOUR + 1, largest=False).values[:, -1] for d in _rows(centres, centres))
    radii = torch.cat(list(nearest))
    return sum(int((d <= radii).any(1).sum()) for d in _rows(points, centres)) / len(points)


def inception_score(probabilities: Tensor, split: int = 5000) -> float:
    """Salimans et al. 2016, averaged over splits."""
    scores = []
    for part in probabilities.tensor_split(max(1, len(probabilities) // split)):
        p = part.double()
        scores.append(float((torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp()))
    return float(np.mean(scores))
