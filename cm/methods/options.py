"""The flags of the training methods. `only` names the objectives that read each."""

from dataclasses import dataclass

from cm.flags import flag

MODES = (
    "ect", "cmt", "scm", "ict", "consistency_distillation", "consistency_training", "progdist",
    "edm", "ddpm",
)  # fmt: skip
_OPENAI = ("consistency_distillation", "consistency_training")
_PAIRED = (*_OPENAI, "ect", "ict", "progdist")
_TUNED = ("ect", "ict", "scm")


@dataclass(frozen=True)
class Method:
    """Method"""

    training_mode: str = flag("ect", "docs/methods.md compares them", choices=MODES)
    teacher_model_path: str = flag(
        "",
        "a diffusion model to start from and learn from; without one, the run trains its own first",
        only=(*_PAIRED, "scm"),
    )
    pretrain_steps: int | None = flag(
        None,
        "how many of the steps train the diffusion teacher",
        low=0,
        only=("ect", "scm", "consistency_distillation", "progdist"),
    )
    tune_lr_scale: float = flag(
        0.6, "--lr is multiplied by this after pre-training", positive=True, only=("pretrain",)
    )
    distill: bool | None = flag(
        None,
        "follow the teacher's ODE, not the data; default: if there is a teacher",
        only=("ect", "scm"),
    )
    loss_norm: str = flag(
        "l2",
        "distance between the student's and the target's images",
        choices=("l2", "l1", "pseudo-huber", "l2-32", "lpips"),
        only=_PAIRED,
    )
    huber_c: float | None = flag(
        None, "pseudo-huber's constant; default: 0.00054·sqrt(values)", positive=True, only=_PAIRED
    )
    lpips_weights: tuple[str, ...] = flag(
        (), "local VGG-16 and LPIPS weight files, in place of a download", only=_PAIRED
    )
    weight_schedule: str = flag(
        "karras",
        "weight of each noise level; gap is 1/(sigma - its neighbour)",
        choices=("karras", "snr", "snr+1", "truncated-snr", "uniform", "gap"),
        only=(*_PAIRED, "edm"),
    )
    schedule_sampler: str = flag(
        "uniform",
        "how timesteps are drawn; edm always draws lognormal",
        choices=("uniform", "loss-second-moment", "lognormal"),
        only=("ddpm", "edm", "classifier"),
    )
    sigma_log_mean: float = flag(-1.2, "diffusion: mean of ln sigma", only=("edm", "pretrain"))
    sigma_log_std: float = flag(
        1.2, "diffusion: deviation of ln sigma", positive=True, only=("edm", "pretrain")
    )
    tune_log_mean: float = flag(-1.1, "consistency: mean of ln sigma", only=_TUNED)
    tune_log_std: float = flag(
        2.0, "consistency: deviation of ln sigma", positive=True, only=_TUNED
    )
    ect_start_ratio: float = flag(2.0, "sigma over the gap, at first", low=1, only=("ect",))
    ect_end_ratio: float = flag(256.0, "sigma over the gap, at last", low=1, only=("ect",))
    midtrain_steps: int | None = flag(
        None, "how many of the steps regress on the teacher's trajectories", low=1, only=("cmt",)
    )
    trajectory_steps: int = flag(16, "teacher calls in one trajectory", low=2, only=("cmt",))
    tangent_warmup_steps: int | None = flag(
        None, "steps until the tangent has its full weight", low=0, only=("scm",)
    )
    target_ema_mode: str = flag(
        "fixed", "how the target's EMA rate moves", choices=("fixed", "adaptive"), only=_OPENAI
    )
    scale_mode: str = flag(
        "fixed",
        "how the number of noise levels moves",
        choices=("fixed", "progressive", "progdist"),
        only=(*_OPENAI, "progdist"),
    )
    start_ema: float = flag(0.0, "the target's EMA rate at first", low=0, high=1, only=_OPENAI)
    start_scales: int = flag(40, "noise levels at first", low=1, only=(*_OPENAI, "ict", "progdist"))
    end_scales: int = flag(40, "noise levels at last", low=1, only=(*_OPENAI, "ict"))
    distill_steps_per_iter: int | None = flag(
        None, "steps for each halving; default: an even share", low=1, only=("progdist",)
    )
    timestep_respacing: str = flag("", "train on these timesteps only", only=("ddpm", "classifier"))
    use_kl: bool = flag(False, "train on the variational bound alone", only=("ddpm",))
    rescale_learned_sigmas: bool = flag(
        False, "weigh the bound by timesteps/1000 in the hybrid loss", only=("ddpm",)
    )
    teacher_dropout: float = flag(0.1, "the teacher never uses dropout", inert=True)
