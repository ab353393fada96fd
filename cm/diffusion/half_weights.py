"""One half-precision copy of the weights for a whole step, in place of a cast at each use."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cm.diffusion.model import Model
from cm.networks.layers import Casting


class HalfWeights:
    """`copies` maps a parameter to its copy, which also takes its gradient."""

    def __init__(self, models: Iterable[Model], frozen: Container[Model]) -> None:
        self.copies: dict[Tensor, Tensor] = {}
        self._layers: dict[Casting, tuple[Tensor, Tensor]] = {}
        self._changing: list[Tensor] = []
        for model in models:
            for layer in model.half_layers():
                for param in (layer.weight, layer.bias):
                    copy = param.detach().to(model.compute_type, copy=True)
                    self.copies[param] = copy.requires_grad_(param.requires_grad)
                    if model not in frozen:
                        self._changing.append(param)
                self._layers[layer] = self.copies[layer.weight], self.copies[layer.bias]

    @contextmanager
    def in_use(self, refresh: bool) -> Iterator[None]:
        """Outside, the layers cast for themselves, so nothing can see a stale copy."""
        if refresh and self._changing:
            with torch.no_grad():
                torch._foreach_copy_([self.copies[p] for p in self._changing], self._changing)
        for layer, copies in self._layers.items():
            layer.half_weights = copies
        try:
            yield
        finally:
            for layer in self._layers:
                layer.half_weights = None
