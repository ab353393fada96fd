"""The table of methods, and the flags that are one method's own. It imports no torch."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cm import limits
from cm.diffusion.options import Guidance, Spec, is_of_transport
from cm.flags import flag
from cm.methods.options import (
    DiffusionLevels,
    Distilling,
    Grid,
    Loss,
    Pretraining,
    Teacher,
    Timing,
    TuningLevels,
    Weighting,
)

if TYPE_CHECKING:
    from cm.methods.base import Recipe


@dataclass(frozen=True)
class Method:
    """One row of the table.

    `recipe` names the class, as module:class, that turns the flags of `groups` into stages.
    `defaults` apply unless the line takes those of one of OpenAI's programs. The method leaves a
    model of this `kind`, in the boundary form or not. It needs one of this `form`, if that is set.
    One that `jumps` gives the network an input for the jump's length, and can start from any form.
    `length` multiplies the default number of steps, and `rate` the default rate of tuning.
    `pretraining` is the default share of --pretrain_steps, before `length`. If set, `first_level`
    is the default --sigma_max at 32×32, and `second_level` that of --sigma_mid / --sigma_data.
    """

    recipe: str
    groups: tuple[type, ...]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    kind: str = "consistency"
    boundary: bool = False
    form: str = ""
    jumps: bool = False
    length: float = 1.0
    rate: float = 1.0
    pretraining: float = 0.6
    first_level: float = 0.0
    second_level: float = 0.0

    def load(self) -> "type[Recipe]":
        module, _, name = self.recipe.partition(":")
        return getattr(importlib.import_module(module), name)

    def can_train(self, spec: Spec) -> bool:
        return self.jumps or self.form in ("", spec.form)


@dataclass(frozen=True)
class Ect:
    """ect, and the ect stage of cmt and dmd"""

    ect_start_ratio: float = flag(2.0, "sigma over the gap, at first", low=1)
    ect_end_ratio: float = flag(256.0, "sigma over the gap, at last", low=1)


@dataclass(frozen=True)
class Cmt:
    """cmt"""

    midtrain_steps: int | None = flag(
        None,
        "how many of the steps regress on the teacher's trajectories",
        low=1,
        high=limits.STEPS,
    )
    trajectory_steps: int = flag(16, "teacher calls in one trajectory", low=2, high=limits.REPEATS)


@dataclass(frozen=True)
class Scm:
    """scm"""

    tangent_warmup_steps: int | None = flag(
        None, "steps until the tangent has its full weight", low=0, high=limits.STEPS
    )


@dataclass(frozen=True)
class Dmd:
    """dmd"""

    consistency_steps: int | None = flag(
        None, "how many of the steps are ect, before matching", low=0, high=limits.STEPS, since=2
    )
    matching_loss: str = flag(
        "dmd",
        "the generator's loss: DMD2's, SiD's, or rCM's, which adds scm's to DMD2's",
        choices=("dmd", "sid", "rcm"),
        since=2,
    )
    sid_alpha: float = flag(1.2, "SiD's alpha", low=0, only=("sid",), since=2)
    gan_weight: float = flag(
        0.0, "weight of a discriminator in the generator's loss; 0: none", low=0, since=2
    )
    match_log_mean: float = flag(0.0, "mean of ln sigma, where the two are compared", since=2)
    match_log_std: float = flag(1.2, "deviation of that ln sigma", positive=True, since=2)
    second_step_share: float = flag(
        0.0, "share of the generator's inputs that are noised data", low=0, high=1, since=2
    )
    critic_updates: int = flag(
        1, "updates of the critic for each of the generator's", low=1, high=limits.REPEATS, since=2
    )
    critic_warmup_steps: int | None = flag(
        None, "steps in which only the critic learns", low=0, high=limits.STEPS, since=2
    )
    generator_lr_scale: float = flag(
        0.2, "the generator's share of the tuning rate", positive=True, since=2
    )
    matching_momentum: float | None = flag(
        None,
        "Muon's and Adam's momentum in matching; default: 0.5, unless --adam_beta1 is given",
        low=0,
        high=0.99,
        since=2,
    )
    matching_guidance: float | None = flag(
        None,
        "the teacher's scale in matching; default: 1.1 if cm chose to guide, else --guidance_scale",
        low=0,
        since=2,
    )
    tune_teacher: bool | None = flag(
        None,
        "the teacher learns on beside the critic; default: if the run has trained it",
        since=2,
    )
    critic_coupling: float | None = flag(
        None,
        "share of the way that the critic and a learning teacher move towards each other, at each "
        "update of the generator; default: 0.01, and less in long runs",
        low=0,
        high=0.5,
        since=2,
    )


@dataclass(frozen=True)
class Encoders:
    """transport"""

    encoders: tuple[str, ...] = flag(
        ("microsoft/resnet-18",),
        "the frozen image models of the loss, of transformers or timm: Hub names or folders",
        longest=limits.LEVELS,
        since=2,
    )


@dataclass(frozen=True)
class MeanFlow:
    """meanflow"""

    alpha_steps: int | None = flag(
        None, "how many of the steps follow α-Flow's schedule", low=0, high=limits.STEPS, since=2
    )
    instant_share: float = flag(
        0.5, "share of the batch that learns the velocity, with no jump", low=0, high=1, since=2
    )
    flow_guidance: float = flag(
        1.0, "classifier-free guidance that the model learns to include; 1 is off", low=1, since=2
    )


@dataclass(frozen=True)
class Target:
    """consistency_distillation and consistency_training"""

    target_ema_mode: str = flag(
        "fixed", "how the target's EMA rate moves", choices=("fixed", "adaptive")
    )
    start_ema: float = flag(0.0, "the target's EMA rate at first", low=0, high=1)


@dataclass(frozen=True)
class Halving:
    """progdist"""

    distill_steps_per_iter: int | None = flag(
        None, "steps for each halving; default: an even share", low=1, high=limits.STEPS
    )


@dataclass(frozen=True)
class Bound:
    """ddpm"""

    use_kl: bool = flag(False, "train on the variational bound alone")
    rescale_learned_sigmas: bool = flag(
        False, "weigh the bound by timesteps/1000 in the hybrid loss"
    )
    snr_gamma: float | None = flag(
        None, "min-SNR weighting: the largest weight of x0's error", positive=True, since=2
    )
    noise_offset: float = flag(
        0.0, "deviation of a number that is added to all of a channel's noise", low=0, since=2
    )


@dataclass(frozen=True)
class Lcm:
    """lcm"""

    num_ddim_timesteps: int = flag(
        50, "steps of the teacher's solver", low=2, high=limits.NOISE_LEVELS, since=2
    )
    w_min: float | None = flag(
        None, "the teacher's guidance, less one, is drawn from here", low=0, since=2
    )
    w_max: float | None = flag(None, "to here; default: always --guidance_scale", low=0, since=2)
    timestep_scaling_factor: float = flag(
        10.0, "how soon after timestep 0 the model gives a clean picture", positive=True, since=2
    )
    ema_decay: float = flag(
        0.95, "the target's EMA rate; a LoRA has no target", low=0, high=1, since=2
    )


_TAUGHT = (Teacher, Pretraining, DiffusionLevels, Guidance)
_ECT_GROUPS = (*_TAUGHT, Distilling, Loss, Weighting, TuningLevels, Ect)
_ROBUST = {"loss_norm": "pseudo-huber", "weight_schedule": "gap"}
# Higher than EDM's levels, because a short run must also learn the coarse shapes.
_TEACH = {"sigma_log_mean": -0.5, "sigma_log_std": 1.4}
_ECT = _TEACH | _ROBUST | {"tune_log_mean": -0.4, "tune_log_std": 1.8, "ect_end_ratio": 32}

METHODS = {
    "transport": Method(
        "cm.methods.transport:TransportTraining",
        (Teacher, Pretraining, Encoders),
        # A network has to cancel the noise that its skip connection lets through, and what it
        # misses is grain. That connection suits fine detail at this lower --sigma_data.
        {"tune_lr_scale": 0.3, "sigma_data": 0.1},
        pretraining=0.8,
        first_level=2.0,
        second_level=0.6,
    ),
    "dmd": Method(
        "cm.methods.dmd:DistributionMatching",
        (*_TAUGHT, Loss, Weighting, TuningLevels, Ect, Dmd),
        _ECT | {"match_log_mean": 0.8},
        length=1.16,  # ect's steps, and as many more as take a quarter of their FLOPs
        second_level=0.6,  # from higher up, an unmatched step would undo what matching gained
    ),
    "ect": Method("cm.methods.ect:EasyTuning", _ECT_GROUPS, _ECT),
    "cmt": Method(
        "cm.methods.cmt:MidTrainedTuning",
        (*_ECT_GROUPS, Cmt),
        _ECT | {"ect_start_ratio": 16, "trajectory_steps": 8},
    ),
    "scm": Method(
        "cm.methods.scm:ContinuousTuning",
        (*_TAUGHT, Distilling, TuningLevels, Scm),
        _TEACH | {"tune_log_mean": -1.0, "tune_log_std": 1.6},
        rate=0.25,  # the usual one suits ect, whose finite gaps give steadier gradients
    ),
    "ict": Method(
        "cm.methods.ict:ImprovedTraining",
        (Teacher, Loss, Weighting, TuningLevels, Grid),
        _ROBUST
        | {"start_scales": 10, "end_scales": 1280, "tune_log_mean": -1.1, "tune_log_std": 2},
        boundary=True,
    ),
    "consistency_distillation": Method(
        "cm.methods.cd:ConsistencyDistillation",
        (*_TAUGHT, Loss, Weighting, Grid, Target),
        _TEACH | _ROBUST | {"start_scales": 18},
        boundary=True,
    ),
    "consistency_training": Method(
        "cm.methods.cd:ConsistencyTraining",
        (Teacher, Loss, Weighting, Grid, Target),
        _ROBUST
        | {
            "target_ema_mode": "adaptive",
            "scale_mode": "progressive",
            "start_ema": 0.9,
            "start_scales": 2,
            "end_scales": 150,
        },
        boundary=True,
    ),
    "lcm": Method(
        "cm.methods.lcm:LatentConsistencyDistillation",
        (*_TAUGHT, Loss, Weighting, Lcm),
        _TEACH | {"weight_schedule": "uniform"},
    ),
    "progdist": Method(
        "cm.methods.progdist:ProgressiveDistillation",
        (*_TAUGHT, Loss, Weighting, Grid, Halving),
        _TEACH | {"scale_mode": "progdist", "start_scales": 8, "weight_schedule": "truncated-snr"},
        kind="progdist",
    ),
    "edm": Method(
        "cm.methods.edm:EdmTraining", (DiffusionLevels, Weighting, Timing), _TEACH, kind="diffusion"
    ),
    "ddpm": Method(
        "cm.methods.ddpm:DdpmTraining", (Timing, Bound), kind="diffusion", form="discrete"
    ),
    "flow": Method(
        "cm.methods.flow:FlowMatching",
        (DiffusionLevels,),
        _TEACH | {"label_dropout": 0.1},
        kind="diffusion",
        form="flow",
    ),
    "meanflow": Method(
        "cm.methods.meanflow:MeanFlowTraining",
        (TuningLevels, MeanFlow),
        {"tune_log_mean": 0.0, "tune_log_std": 1.5},
        kind="meanflow",
        form="flow",
        jumps=True,
    ),
}
DEFAULT = "transport"
DISTILLING = "dmd"
"""The default where transport does not suit the data, or its encoder cannot be had."""
PLAIN = "ect"
"""The default where there is no teacher, or no time for a critic."""


@dataclass(frozen=True)
class Mode:
    """Method"""

    training_mode: str = flag(DEFAULT, "docs/methods.md compares them", choices=tuple(METHODS))


GROUPS = (Mode, *dict.fromkeys(group for method in METHODS.values() for group in method.groups))


def continuing(spec: Spec) -> str:
    """The method that trains a model further without changing what it is."""
    if is_of_transport(spec):
        return DEFAULT
    if spec.kind not in ("diffusion", "classifier"):
        return spec.kind if spec.kind == "meanflow" else PLAIN
    return next((name for name, method in METHODS.items() if method.form == spec.form), "edm")
