"""One half-precision copy of the weights for a whole step, in place of a cast at each use."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cm.diffusion.model import Model
from cm.methods.base import Objective
from cm.networks.layers import Casting


class HalfWeights:
    """`copies` maps a parameter to its copy, which also takes its gradient."""

    def __init__(self, objective: Objective, enabled: bool) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        self._layers: list[Casting] = []
        self._changing: list[Tensor] = []
        models = [child for child in objective.children() if isinstance(child, Model)]
        for model in models if enabled else ():
            for layer in model.half_layers():
                self._layers.append(layer)
                for param in (layer.weight, layer.bias):
                    copy = param.detach().to(model.compute_type, copy=True)
                    self.copies[param] = copy.requires_grad_(param.requires_grad)
                    if model not in objective.frozen_for_good():
                        self._changing.append(param)

    @torch.no_grad()
    def refresh(self) -> None:
        if self._changing:
            torch._foreach_copy_([self.copies[p] for p in self._changing], self._changing)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Outside, the layers cast for themselves, so nothing can see a stale copy."""
        for layer in self._layers:
            layer.half_weights = self.copies[layer.weight], self.copies[layer.bias]
        try:
            yield
        finally:
            for layer in self._layers:
                layer.half_weights = None
