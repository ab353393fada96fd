"""What a model is, and how to sample from it."""

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Self

from cm import limits
from cm.flags import Size, added, flag
from cm.networks import table as networks
from cm.networks.options import Architecture

SAMPLERS = (
    "heun", "euler", "dpm", "ancestral", "dpmpp", "onestep", "multistep", "progdist", "ddpm",
    "ddim", "lcm",
)  # fmt: skip
_CHURNING = ("heun", "dpm")
_EDM, _DISCRETE = ("continuous",), ("discrete",)


@dataclass(frozen=True)
class Spec(Architecture):
    """Model"""

    sigma_min: float = flag(0.002, "lowest noise level", positive=True)
    sigma_max: float = flag(80.0, "highest noise level", positive=True)
    sigma_mid: float = flag(1.5, "noise level of a consistency model's second call", positive=True)
    sigma_data: float = flag(0.5, "the data's standard deviation", positive=True, only=_EDM)
    time_scale: float = flag(
        0.25, "the network's time input is this times ln(sigma)", positive=True, only=_EDM
    )
    diffusion_steps: int = flag(
        1000, "timesteps of a discrete-time model", low=2, only=_DISCRETE, high=limits.NOISE_LEVELS
    )
    noise_schedule: str = flag(
        "linear", "betas of a discrete-time model", choices=("linear", "cosine"), only=_DISCRETE
    )
    prediction: str = flag(
        "noise",
        "what a discrete-time network outputs; a flow's gives v, its velocity, or x0",
        choices=("noise", "x0", "v"),
        only=("discrete", "flow"),
    )
    rescale_timesteps: bool = flag(False, "stretch the timesteps to 0..1000", only=_DISCRETE)
    sigma_small: bool = flag(False, "a fixed variance is the posterior's, not beta", only=_DISCRETE)
    label_dropout: float = flag(
        0.0,
        "share of labels, vectors and captions that training hides; guidance needs it",
        low=0,
        high=1,
    )
    kind: str = "diffusion"  # or consistency, progdist, classifier
    discrete: bool = False
    boundary: bool = False  # whether f(x, sigma_min) = x by construction
    scales: int = 0  # the steps that a progressively distilled model was trained for
    betas: tuple[float, ...] = ()  # a foreign schedule, in place of noise_schedule
    network: str = flag(  # it is diffusers or custom where the network came from outside
        networks.DEFAULT,
        "the architecture, or a named size of one",
        choices=networks.CHOICES,
        since=2,
        kw_only=False,
    )
    network_config: str = ""  # diffusers' own JSON
    class_names: tuple[str, ...] = ()
    low_res: int = 0  # height of a super-resolution model's input
    mask_values: tuple[int, ...] = ()  # a segmentation model's labels
    mask_mode: str = ""  # L, P, RGB or binary
    mask_palette: tuple[int, ...] = ()
    flow: bool = added(False)
    vae: str = flag(
        "", "work on the latents of this diffusers AutoencoderKL: a folder or Hub name", since=2
    )
    vae_digest: str = added("")  # of its encoder, which decides what the latents mean
    latent_shift: tuple[float, ...] = added(())  # for each channel, in place of the VAE's own
    latent_scale: tuple[float, ...] = added(())
    vae_black: float = added(-1.0)  # the value that the VAE is given for black; white is 1
    unclipped: bool = added(False)  # its own program samples it without clipping
    text_encoder: str = flag(
        "", "learn from captions, read by this transformers model: a folder or Hub name", since=2
    )
    text_length: int = flag(77, "the most tokens in a caption", low=2, high=limits.TOKENS, since=2)
    text_digest: str = added("")  # of the frozen text encoder
    holds_text: bool = added(False)  # whether the network has tuned text encoders of its own
    trains_text: bool = added(False)
    lora_rank: int = added(0)
    lora_alpha: float = added(0.0)
    lora_targets: str = added("attention")
    base_model: str = flag(
        "", "where the model that a run of Stable Diffusion began with is now", since=2
    )
    base_digest: str = added("")
    usual_guidance: float = added(1.0)  # the default of --guidance_scale in sampling
    takes_guidance: bool = added(False)  # as an input, with no second call
    timestep_scaling: float = added(0.0)  # above 0 in a latent consistency model
    spacing: str = added("")  # how its own DDIM picks timesteps: leading, trailing or linspace
    steps_offset: int = added(0)
    ends_clean: bool = added(True)  # whether that DDIM ends at no noise, or at timestep 0
    mask_background: str = added("")  # as --background takes it; empty: the lowest of mask_values
    mask_patches: bool = added(False)  # it sees patches of a slice, and not the slice shrunk
    mask_odds: bool = added(False)  # in continuous time, its network gives the labels' log odds
    scan_windows: tuple[float, ...] = added(())  # low and high for each channel; 0, 0: stretched
    raw_volumes: bool = added(False)  # it takes a scanner's own values
    loss_encoders: tuple[str, ...] = added(())  # feature networks that its training loss has used

    @property
    def picture_shape(self) -> tuple[int, int, int]:
        return (self.channels, *self.image_size)

    @property
    def space(self) -> str:
        """What its tensors are, in words. Models can work together only if this is the same."""
        if not self.vae:
            return f"{self.shape} images"
        return f"{self.shape} latents (encoder {self.encoding})"

    @property
    def encoding(self) -> str:
        """All that decides which latents a picture has."""
        if not self.latent_scale:
            return self.vae_digest
        scaling = f"shift {self.latent_shift}, scale {self.latent_scale}, black {self.vae_black}"
        return f"{self.vae_digest} with {scaling}"

    @property
    def can_be_guided(self) -> bool:
        """Whether it has also learnt to denoise without its conditions."""
        conditioned = self.num_classes or self.vector_size or self.text_size
        return bool(conditioned and self.label_dropout) or self.usual_guidance != 1

    @property
    def form(self) -> str:
        """The name of its preconditioner."""
        return "discrete" if self.discrete else "flow" if self.flow else "continuous"

    def in_form(self, form: str) -> Self:
        return dataclasses.replace(self, discrete=form == "discrete", flow=form == "flow")

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes' names. The label table may have spare rows beyond them."""
        return self.class_names or tuple(map(str, range(self.num_classes)))

    @property
    def format_version(self) -> int:
        """The oldest that can describe it, so that older releases open all that they can."""
        newer = [field.metadata["since"] for field in self._stored() if field.kw_only]
        return max([networks.NETWORKS[self.network].since, *newer])

    def _stored(self) -> list[dataclasses.Field[Any]]:
        """Fields that were added after the first release are left out at their defaults."""
        return [
            field
            for field in dataclasses.fields(self)
            if not field.kw_only or getattr(self, field.name) != field.default
        ]

    def to_json(self) -> str:
        return json.dumps({field.name: getattr(self, field.name) for field in self._stored()})

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields: dict[str, Any] = json.loads(text)
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        fields["image_size"] = Size(*fields["image_size"])
        return cls(**fields)


@dataclass(frozen=True)
class Guidance:
    """Guidance (when training: of the teacher)"""

    guidance_scale: float = flag(
        1.0, "classifier-free guidance, or autoguidance with --guide_model_path; 1 is off", low=0
    )
    guide_model_path: str = flag("", "a weaker model of the same data, for autoguidance")
    guidance_interval: tuple[float, ...] = flag(
        (), "low,high: guide only on steps that start at a sigma in (low, high]", low=0
    )


@dataclass(frozen=True)
class Solver:
    """Sampler"""

    sampler: str = flag(
        "auto",
        "auto suits the checkpoint; dpmpp is DPM-Solver++(2M), ddpm the discrete ancestral one",
        choices=("auto", *SAMPLERS),
    )
    steps: int | None = flag(
        None,
        "solver steps; for a consistency model without --ts, network calls",
        low=1,
        high=limits.NOISE_LEVELS,
    )
    ts: tuple[int, ...] = flag(
        (), "rising indices into the grid of --steps levels, as 0,22,39", low=0, only=("multistep",)
    )
    timestep_respacing: str = flag(
        "", "discrete-time models: keep 250, ddim25 or 10,15,20 of the timesteps"
    )
    use_ddim: bool = flag(False, "the same as --sampler ddim")
    clip_denoised: bool = flag(
        True, "clip each estimate of the image to [-1, 1]; latents never are"
    )
    s_churn: float = flag(0.0, "noise added back over the whole run", low=0, only=_CHURNING)
    s_tmin: float = flag(0.0, "lowest sigma with churn", low=0, only=_CHURNING)
    s_tmax: float = flag(math.inf, "highest sigma with churn", low=0, only=_CHURNING)
    s_noise: float = flag(1.0, "scale of the churn's noise", low=0, only=_CHURNING)


TASKS = ("inpaint", "colorize", "superres", "stroke", "denoise", "interpolate", "invert")


@dataclass(frozen=True)
class Edit:
    """Edit"""

    task: str = flag("", "what to do with the pictures", choices=TASKS)
    steps: int | None = flag(
        None, "noise levels to pass; default: by model and task", low=1, high=limits.NOISE_LEVELS
    )
    factor: int = flag(
        4, "superres: how many times smaller the input is", low=2, only=("superres",)
    )
    strength: float | None = flag(
        None,
        "the sigma to start from; default: 1 for stroke, 1.5 for interpolate, measured for denoise",
        positive=True,
        only=("stroke", "denoise", "interpolate"),
    )
    frames: int = flag(
        8, "interpolate: pictures for each pair", low=2, only=("interpolate",), high=limits.REPEATS
    )
    seed: int = flag(42, "seed of the noise")


def is_of_transport(spec: Spec) -> bool:
    return spec.kind == "consistency" and bool(spec.loss_encoders)
