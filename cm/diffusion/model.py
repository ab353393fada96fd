"""A network and its preconditioner: a denoiser of x = x0 + sigma·noise."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm.diffusion import schedules
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.networks import runtime as network_runtime
from cm.networks.adm.classifier import Classifier
from cm.networks.adm.norm import allow_forward_mode, wants_plain
from cm.networks.adm.unet import UNet
from cm.networks.diffusers import DiffusersUNet
from cm.networks.options import Runtime
from cm.rng import upload

NetworkFactory = Callable[[Spec], nn.Module]


class Prediction(NamedTuple):
    """`var_mix` blends the two log variances; `grad` is a classifier's gradient in x."""

    x0: Tensor
    var_mix: Tensor | None = None
    grad: Tensor | None = None


def per_image(values: Tensor) -> Tensor:
    """[B] as [B, 1, 1, 1]."""
    return values[:, None, None, None]


class Model(nn.Module):
    """`net` is the bare network; its state dict is what weights files hold."""

    def __init__(self, spec: Spec, network: NetworkFactory | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.net = _build(spec, network)
        self._autocast: torch.dtype | None = None
        self._tables: dict[torch.device, Tensor] = {}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def configure(self, runtime: Runtime, device: torch.device) -> None:
        """Apply the speed flags for running on `device`."""
        dtype = network_runtime.DTYPES[network_runtime.precision(runtime, device)]
        network_runtime.configure(self.net, runtime, dtype, device)
        own_casts = self.spec.network == "adm" or dtype == torch.float32
        self._autocast = None if own_casts else dtype

    def forward(
        self, x: Tensor, sigma: Tensor, y: Tensor | None = None, image: Tensor | None = None
    ) -> Prediction:
        """x: [B, C, H, W]; sigma: [B]; y: [B] labels, -1 for none; image: a condition to join."""
        spec, level = self.spec, per_image(sigma)
        out, var_mix = self.raw(x, sigma, y, image), None
        if spec.learn_sigma:
            out, v = out.chunk(2, dim=1)
            var_mix = (v + 1) / 2
        pin = schedules.sigma_range(spec)[0] if spec.boundary else 0.0
        if not spec.discrete:  # Karras et al. 2022, table 1; Song et al. 2023, appendix C
            s, above = spec.sigma_data, level - pin
            c_skip, c_out = s**2 / (above**2 + s**2), above * s * (level**2 + s**2).rsqrt()
            return Prediction(torch.addcmul(c_skip * x, c_out, out))
        if spec.prediction == "noise":
            x0 = x - level * out
        elif spec.prediction == "v":
            x0 = x / (1 + level**2) - level * (1 + level**2).rsqrt() * out
        else:
            x0 = out.clone()  # a CUDA graph reuses its output's memory
        return Prediction(torch.lerp(x0, x, pin / level) if pin else x0, var_mix)

    def raw(
        self, x: Tensor, sigma: Tensor, y: Tensor | None = None, image: Tensor | None = None
    ) -> Tensor:
        """The network's own output, such as a classifier's logits."""
        spec = self.spec
        data_variance = 1.0 if spec.discrete else spec.sigma_data**2
        scaled = x * per_image((sigma**2 + data_variance).rsqrt())
        if spec.cond_channels:
            if image is None:
                raise UserError("This model needs a condition image, and was given none.")
            if image.shape[2:] != x.shape[2:]:
                image = F.interpolate(image, x.shape[2:], mode="bilinear")
            scaled = torch.cat([scaled, image], dim=1)
        t = self._timestep(sigma) if spec.discrete else spec.time_scale * sigma.log()
        y = y if spec.num_classes and not spec.pool else None
        if wants_plain():  # `forward` bypasses a compiled call
            return self.net.forward(scaled, t, y)
        cast = self._autocast is not None and not x.is_meta
        with torch.autocast(x.device.type, self._autocast) if cast else nullcontext():
            return self.net(scaled, t, y).to(x.dtype)

    def _timestep(self, sigma: Tensor) -> Tensor:
        """Exact at the table's levels, and linear in ln sigma between them."""
        if sigma.device not in self._tables:
            levels = torch.from_numpy(schedules.discrete_sigmas(self.spec)).float()
            self._tables[sigma.device] = upload(levels, sigma.device)
        table = self._tables[sigma.device]
        index = torch.searchsorted(table, sigma.detach().contiguous(), right=True)
        index = (index - 1).clamp(0, len(table) - 2)
        below, above = table[index], table[index + 1]
        t = index + ((sigma / below).log() / (above / below).log()).clamp(0, 1)
        return t * (1000 / len(table)) if self.spec.rescale_timesteps else t


def _build(spec: Spec, network: NetworkFactory | None) -> nn.Module:
    if spec.network == "custom":
        if network is None:
            raise UserError(
                "This model has a network of its author's own. Load it from Python, "
                "with cm.load(path, network=TheSameClass)."
            )
        return allow_forward_mode(network(spec))
    if spec.network == "diffusers":
        return allow_forward_mode(DiffusersUNet(spec.network_config))
    return Classifier(spec) if spec.pool else UNet(spec)
