"""Small parts that several networks use."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def time_features(t: Tensor, size: int) -> Tensor:
    """[B] to [B, size]: cosines, then sines, of geometrically falling frequencies."""
    half = size // 2
    frequencies = torch.exp(torch.arange(half, device=t.device) * (-math.log(10000) / half))
    angles = t[:, None] * frequencies
    features = torch.cat([angles.cos(), angles.sin()], dim=1)
    return F.pad(features, (0, 1)) if size % 2 else features


def zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def dropout(x: Tensor, probability: float) -> Tensor:
    """Unlike F.dropout's on a GPU, this mask is the same for every type of x."""
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - probability)
    return (x * keep).mul_(1 / (1 - probability))
