"""Denoising losses, in continuous and in discrete time, and the noisy classifier's."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from cm.data.dataset import Batch
from cm.diffusion.likelihood import Chain
from cm.diffusion.model import Model, per_image
from cm.methods.base import Objective, level_weight, log_normal
from cm.methods.distances import squared_error
from cm.methods.options import Method
from cm.methods.timesteps import Timesteps
from cm.rng import Rng


def noised(x0: Tensor, sigma: Tensor, rng: Rng) -> Tensor:
    return x0 + per_image(sigma) * rng.normal("noise", x0.shape[1:])


class Edm(Objective):
    """Karras et al. 2022, eq. 8."""

    def __init__(self, model: Model, method: Method) -> None:
        super().__init__(model)
        self.method = method

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        method = self.method
        sigma = log_normal(rng, method.sigma_log_mean, method.sigma_log_std)
        x0 = self.model(noised(batch.x, sigma, rng), sigma, batch.y, batch.image).x0
        error = squared_error(x0, batch.x)
        loss = error * level_weight(
            method.weight_schedule, sigma, sigma, self.model.spec.sigma_data
        )
        quantile = torch.special.ndtr((sigma.log() - method.sigma_log_mean) / method.sigma_log_std)
        return {"loss": loss, "mse": loss, "xs_mse": error, "_quantile": quantile}


class _Discrete(Objective):
    def __init__(self, model: Model, method: Method) -> None:
        super().__init__(model)
        self.method = method
        self.chain = Chain(model.spec, method.timestep_respacing)
        aware = method.schedule_sampler == "loss-second-moment"
        self.timesteps = Timesteps(len(self.chain), aware)
        self.observes = ("_t", "_unweighted") if aware else ()

    def after_step(self, step: int, observed: Mapping[str, Tensor]) -> None:
        if self.observes:
            self.timesteps.record(observed["_t"].long(), observed["_unweighted"])


class Ddpm(_Discrete):
    """Ho et al. 2020; the hybrid and KL losses of Nichol and Dhariwal 2021."""

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        t, weight = self.timesteps.draw(rng)
        sigma, count = self.chain.sigma[t], len(self.chain)
        predicted = self.model(noised(batch.x, sigma, rng), sigma, batch.y, batch.image)
        if self.method.use_kl:
            terms = {"loss": count * self.chain.bits(batch.x, t, predicted)}
        else:
            # The error in the network's own output is a multiple of the error in x0.
            scales = {"noise": sigma**-2, "v": 1 + sigma**-2, "x0": torch.ones_like(sigma)}
            mse = scales[self.model.spec.prediction] * squared_error(predicted.x0, batch.x)
            terms = {"loss": mse, "mse": mse}
            if predicted.var_mix is not None:
                vb = self.chain.bits(batch.x, t, predicted._replace(x0=predicted.x0.detach()))
                vb = vb * (count / 1000 if self.method.rescale_learned_sigmas else 1)
                terms |= {"loss": mse + vb, "vb": vb}
        hidden = {"_t": t, "_unweighted": terms["loss"], "_quantile": t / count}
        return {name: weight * value for name, value in terms.items()} | hidden


class NoisyClassifier(_Discrete):
    """Cross-entropy on noised images (Dhariwal and Nichol 2021, section 4.3)."""

    def __init__(self, model: Model, method: Method, add_noise: bool) -> None:
        super().__init__(model, method)
        self.add_noise = add_noise

    def forward(self, batch: Batch, rng: Rng, step: int) -> dict[str, Tensor]:
        assert batch.y is not None
        t = self.timesteps.draw(rng)[0] * self.add_noise
        sigma = self.chain.sigma[t]
        x = (
            noised(batch.x, sigma, rng)
            if self.add_noise
            else batch.x * per_image(1 + sigma**2).sqrt()
        )
        logits = self.model.raw(x, sigma)
        loss = F.cross_entropy(logits, batch.y, reduction="none")
        better = (logits >= logits.gather(1, batch.y[:, None])).sum(1) - 1
        scores = {f"train_acc@{k}": (better < k).float() for k in (1, 5)}
        hidden = {"_t": t, "_unweighted": loss, "_quantile": t / len(self.chain)}
        return {"loss": loss, "train_loss": loss} | scores | hidden
