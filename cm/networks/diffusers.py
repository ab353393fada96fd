"""diffusers' UNet2DModel behind the call that cm's models make."""

import json

from torch import Tensor, nn

from cm.errors import require


class DiffusersUNet(nn.Module):
    """Holds the model as `.unet` and returns plain tensors."""

    def __init__(self, config: str) -> None:
        super().__init__()
        diffusers = require("diffusers", "diffusers", "A diffusers model")
        self.unet = diffusers.UNet2DModel.from_config(json.loads(config))
        self.labelled = self.unet.class_embedding is not None

    def forward(self, x: Tensor, t: Tensor, y: Tensor | None = None) -> Tensor:
        return self.unet(x, t, class_labels=y if self.labelled else None, return_dict=False)[0]
