"""Muon (Jordan et al. 2024), scaled to Adam's update size (Liu et al. 2025)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STACKED = 2**24
_MOST_PADDING = 3


class Sharding(NamedTuple):
    """For matrices of which a rank has only some rows. Both take the whole matrix's row count."""

    joined: Callable[[Tensor, int], Tensor]
    own_rows: Callable[[int], slice]


def inner_matrices(net: nn.Module) -> list[Tensor]:
    """The weights for Muon: not tables, and not the thin layers that touch the image."""
    tables = {id(layer.weight) for layer in net.modules() if isinstance(layer, nn.Embedding)}
    wide = (p for p in net.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16)
    return [p for p in wide if id(p) not in tables]


def stacks(
    shapes: Mapping[Tensor, tuple[int, int]], padded: bool, sharding: Sharding | None = None
) -> list["Stack"]:
    """`shapes` are of whole matrices. If `padded`, a stack need only share their short side."""
    groups: list[list[Tensor]] = []

    def suits(group: list[Tensor], shape: tuple[int, int]) -> bool:
        first = shapes[group[0]]
        near = padded and min(shape) == min(first) and _MOST_PADDING * max(shape) >= max(first)
        return (near or shape == first) and (len(group) + 1) * math.prod(first) <= _STACKED

    for param in sorted(shapes, key=lambda param: -max(shapes[param])):
        if group := next((group for group in groups if suits(group, shapes[param])), None):
            group.append(param)
        else:
            groups.append([param])
    return [Stack(group, [shapes[param] for param in group], sharding) for group in groups]


class Stack:
    """Matrices that are updated together. Padding with zeros changes no matrix's update."""

    def __init__(
        self, params: Sequence[Tensor], shapes: Sequence[tuple[int, int]], sharding: Sharding | None
    ) -> None:
        self.params, self._shapes, self._sharding = params, shapes, sharding
        self._mixed = len(set(shapes)) > 1
        size = sorted(shapes[0]) if self._mixed else (len(params[0]), shapes[0][1])
        self.momentum = params[0].new_zeros(len(params), *size)
        scales = [max(shape) ** 0.5 for shape in shapes]
        self._scale = self.momentum.new_tensor(scales)[:, None, None] if self._mixed else scales[0]

    def views(self, stack: Tensor) -> list[Tensor]:
        """Each parameter's place in a stack, in the parameter's shape."""
        views = []
        for param, (rows, columns), matrix in zip(self.params, self._shapes, stack, strict=True):
            matrix = matrix.mT if self._mixed and rows > columns else matrix
            matrix = matrix[: len(param), :columns]
            if param.is_contiguous():
                views.append(matrix.unflatten(1, param.shape[1:]))
            else:  # channels last: the columns follow the memory
                views.append(matrix.unflatten(1, param.movedim(1, -1).shape[1:]).movedim(-1, 1))
        return views

    def step(self, rate: Tensor, finite: Tensor, dtype: torch.dtype, momentum: float) -> None:
        """`rate` is -0.2 times the learning rate. It and `finite` are 0 in a skipped step."""
        work = torch.zeros_like(self.momentum)
        places = self.views(work)
        used = [index for index, param in enumerate(self.params) if param.grad is not None]
        if not used:
            return
        grads: list[Any] = [self.params[index].grad for index in used]
        torch._foreach_copy_([places[index] for index in used], grads)
        if len(used) < len(places):  # a matrix without a gradient keeps its momentum
            finite = (
                finite * work.new_tensor([p.grad is not None for p in self.params])[:, None, None]
            )
        self.momentum.lerp_(work.nan_to_num_(0, 0, 0), (1 - momentum) * finite)
        direction, rows = work.lerp_(self.momentum, momentum), self._shapes[0][0]
        if self._sharding:
            whole = _orthogonalised(self._sharding.joined(direction, rows), dtype)
            update = whole[:, self._sharding.own_rows(rows)]
        else:
            update = _orthogonalised(direction, dtype)
        torch.mul(update, rate * self._scale, out=work)
        torch._foreach_add_([self.params[i] for i in used], [places[i] for i in used])


def _orthogonalised(stack: Tensor, dtype: torch.dtype) -> Tensor:
    tall = stack.shape[1] > stack.shape[2]
    norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-12
    x = torch.div(stack, norms, out=torch.empty_like(stack, dtype=dtype))
    x = x.mT if tall else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x
