"""Autocast where torch has none: on the meta device, and upwards to float32."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_IN_HALF = (F.linear, F.conv2d, F.scaled_dot_product_attention)
_IN_FULL = (F.group_norm, F.layer_norm)


class ManualAutocast(TorchFunctionMode):
    """Runs products in `dtype`. On the meta device, attention keeps no matrix, as on a GPU."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_HALF or func in _IN_FULL:
            dtype = self._dtype if func in _IN_HALF else torch.float32
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), (args, kwargs))
        if func is F.scaled_dot_product_attention:
            qkv = args[:3] or [kwargs[name] for name in ("query", "key", "value")]
            if qkv[0].is_meta:
                return torch.ops.aten._scaled_dot_product_flash_attention(*qkv)[0]
        return func(*args, **kwargs or {})
