"""Each --training_mode as a list of stages, with the defaults that suit it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cm.diffusion.model import Model
from cm.diffusion.options import Guidance, Spec
from cm.diffusion.schedules import sigma_range
from cm.errors import UserError
from cm.methods import curricula
from cm.methods.base import Helpers, Objective, Stage, frozen
from cm.methods.consistency import Consistency
from cm.methods.continuous import Continuous
from cm.methods.diffusion import Ddpm, Edm
from cm.methods.options import Method
from cm.methods.trajectories import MidTraining, Progressive

_ROBUST = {"loss_norm": "pseudo-huber", "weight_schedule": "gap"}
# Higher than EDM's levels, because a short run must also learn the coarse shapes.
_TEACH = {"sigma_log_mean": -0.5, "sigma_log_std": 1.4}
_ECT = _TEACH | _ROBUST | {"tune_log_mean": -0.4, "tune_log_std": 1.8, "ect_end_ratio": 32}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ect": _ECT,
    "cmt": _ECT | {"ect_start_ratio": 16, "trajectory_steps": 8},
    "scm": _TEACH | {"tune_log_mean": -1.0, "tune_log_std": 1.6},
    "ict": _ROBUST | {"start_scales": 10, "end_scales": 1280},
    "consistency_distillation": _TEACH | _ROBUST | {"start_scales": 18},
    "consistency_training": {
        "weight_schedule": "uniform",
        "target_ema_mode": "adaptive",
        "scale_mode": "progressive",
        "start_ema": 0.9,
        "start_scales": 2,
        "end_scales": 150,
    },
    "progdist": _TEACH
    | {"scale_mode": "progdist", "start_scales": 8, "weight_schedule": "truncated-snr"},
    "edm": _TEACH | {"schedule_sampler": "lognormal"},
    "ddpm": {},
}
"""For lines that take no defaults from one of OpenAI's programs."""

STARTS_FROM_DIFFUSION = ("ect", "cmt", "scm", "consistency_distillation", "progdist")
ENDLESS = ("edm", "ddpm")
PRETRAIN_SHARE = 0.6
TEACHER_GUIDANCE = 1.4  # where a run trains its own teacher on classes
_MIDTRAIN_SHARE = 0.4


def continuing(spec: Spec) -> str:
    """The method that trains a model further without changing what it is."""
    if spec.kind in ("diffusion", "classifier"):
        return "ddpm" if spec.discrete else "edm"
    return "ect"


def lengths(method: Method, total: int) -> dict[str, int]:
    """The spans that follow from the run's length. Once fixed, they hold if the run is extended."""
    rest = total - (method.pretrain_steps or 0)
    if method.training_mode == "cmt":
        return {"midtrain_steps": max(1, int(_MIDTRAIN_SHARE * rest))}
    if method.training_mode == "progdist":  # so that the last halving ends with the run
        return {"distill_steps_per_iter": max(1, int(rest / (math.log2(method.start_scales) + 3)))}
    if method.training_mode == "scm":
        return {"tangent_warmup_steps": min(10000, max(rest, 0) // 10)}
    return {}


def readers(method: Method) -> set[str]:
    """The names under which `Method`'s flags list the objectives of this run."""
    mode = method.training_mode
    names = {mode, "ect"} if mode == "cmt" else {mode}
    return (
        names | {"pretrain"} if method.pretrain_steps and mode in STARTS_FROM_DIFFUSION else names
    )


def distils(method: Method, guidance: Guidance) -> bool:
    """Whether the last objective follows a teacher."""
    if method.training_mode not in ("ect", "cmt", "scm"):
        return method.training_mode in STARTS_FROM_DIFFUSION
    if method.distill is not None:
        return method.distill
    return bool(method.teacher_model_path or method.pretrain_steps) or guidance.guidance_scale != 1


def stages(method: Method, guidance: Guidance, total: int) -> list[Stage]:
    """The whole run, `total` steps long."""
    _check(method)
    first = (method.pretrain_steps or 0) * (method.training_mode in STARTS_FROM_DIFFUSION)
    if first + (method.midtrain_steps or 0) * (method.training_mode == "cmt") >= total:
        raise UserError(
            f"--total_training_steps {total} leaves nothing for the last stage. "
            "Raise it, or lower --pretrain_steps or --midtrain_steps."
        )
    rest = _STAGES[method.training_mode](method, guidance, total - first)
    if first:
        teach = replace(method, weight_schedule="karras")
        rest = [replace(stage, lr_scale=method.tune_lr_scale) for stage in rest]
        rest.insert(0, Stage("pretrain", first, lambda model, _: Edm(model, teach)))
    return [stage for stage in rest if stage.steps]


def _check(method: Method) -> None:
    mode, pair = method.training_mode, (method.target_ema_mode, method.scale_mode)
    if mode.startswith("consistency"):
        if pair == ("adaptive", "fixed") or method.scale_mode == "progdist":
            raise UserError(
                f"--target_ema_mode {pair[0]} with --scale_mode {pair[1]} does not suit {mode}. "
                "Use fixed and fixed, fixed and progressive, or adaptive and progressive."
            )
        if method.scale_mode == "fixed" and method.start_scales < 2:
            raise UserError("--start_scales must be at least 2, to give a pair of noise levels.")
    grows = mode == "ict" or (mode.startswith("consistency") and pair[1] == "progressive")
    if grows and method.end_scales < method.start_scales:
        raise UserError("--end_scales is below --start_scales. Raise it.")
    if mode == "progdist" and method.scale_mode == "progressive":
        raise UserError("progdist takes --scale_mode progdist or fixed, not progressive.")
    if mode in ("ect", "cmt") and method.ect_end_ratio < method.ect_start_ratio:
        raise UserError("--ect_end_ratio is below --ect_start_ratio. Raise it.")
    wanted = {"edm": "lognormal", "ddpm": "uniform or loss-second-moment"}.get(mode)
    # uniform is OpenAI's default for edm too, where it never worked.
    if wanted and method.schedule_sampler not in wanted and method.schedule_sampler != "uniform":
        raise UserError(f"{mode} takes --schedule_sampler {wanted}, not {method.schedule_sampler}.")


def _teacher(model: Model, helpers: Helpers) -> Model:
    return helpers["teacher"] if "teacher" in helpers else frozen(model)


def _becomes(model: Model, kind: str, boundary: bool = False, scales: int = 0) -> Model:
    model.spec = replace(model.spec, kind=kind, boundary=boundary, scales=scales)
    return model


def _diffusion(
    loss: Callable[..., Objective], method: Method, _: Guidance, steps: int
) -> list[Stage]:
    def make(model: Model, helpers: Helpers) -> Objective:
        return loss(_becomes(model, "diffusion"), method)

    return [Stage(method.training_mode, steps, make)]


def _openai(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    def make(model: Model, helpers: Helpers) -> Objective:
        teacher = _teacher(model, helpers) if distils(method, guidance) else None
        _becomes(model, "consistency", boundary=True)
        return Consistency(
            model,
            method,
            curricula.grid_pairs(method, steps, *sigma_range(model.spec)),
            teacher,
            guidance,
            helpers.get("guide"),
            target=helpers["target"] if "target" in helpers else frozen(model),
            target_rate=lambda step: curricula.target_rate_and_scales(method, step, steps)[0],
            second_order=True,
        )

    return [Stage(method.training_mode, steps, make)]


def _ict(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    def make(model: Model, helpers: Helpers) -> Objective:
        pairs = curricula.ict_pairs(method, steps, *sigma_range(model.spec))
        _becomes(model, "consistency", boundary=True)
        return Consistency(model, method, pairs, None, guidance, None)

    return [Stage("ict", steps, make)]


def _ect(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    def make(model: Model, helpers: Helpers) -> Objective:
        teacher = _teacher(model, helpers) if distils(method, guidance) else None
        _becomes(model, "consistency", model.spec.boundary)
        pairs = curricula.ect_pairs(method, steps)
        return Consistency(model, method, pairs, teacher, guidance, helpers.get("guide"))

    return [Stage("ect", steps, make, inherits=("teacher",))]


def _cmt(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    def make(model: Model, helpers: Helpers) -> Objective:
        teacher = _teacher(model, helpers)
        _becomes(model, "consistency")
        return MidTraining(model, method, teacher, guidance, helpers.get("guide"))

    middle = method.midtrain_steps or 0
    first = Stage("midtrain", middle, make, passes=method.trajectory_steps)
    return [first, *_ect(method, guidance, steps - middle)]


def _scm(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    warmup = method.tangent_warmup_steps or 0

    def make(model: Model, helpers: Helpers) -> Objective:
        teacher = _teacher(model, helpers) if distils(method, guidance) else None
        _becomes(model, "consistency")
        return Continuous(model, method, warmup, teacher, guidance, helpers.get("guide"))

    return [Stage("scm", steps, make)]


def _progdist(method: Method, guidance: Guidance, steps: int) -> list[Stage]:
    def make(scales: int, model: Model, helpers: Helpers) -> Objective:
        teacher = _teacher(model, helpers)
        # Later teachers are students, which have the guidance in them already.
        guided = guidance if teacher.spec.kind == "diffusion" else Guidance()
        _becomes(model, "progdist", scales=scales)
        return Progressive(model, method, teacher, guided, helpers.get("guide"))

    span = method.distill_steps_per_iter or steps
    plan = [(method.start_scales, steps)]
    if method.scale_mode == "progdist":
        plan = curricula.halvings(method.start_scales, span)
    found = []
    for index, (scales, length) in enumerate(plan):
        length = steps if index == len(plan) - 1 else min(length, steps)
        slow = 2 if scales <= 2 and len(plan) > 1 else 1
        found.append(Stage(f"progdist-{scales}", length, partial(make, scales), anneal_scale=slow))
        steps -= length
    return found


_STAGES: dict[str, Callable[[Method, Guidance, int], list[Stage]]] = {
    "ect": _ect,
    "cmt": _cmt,
    "scm": _scm,
    "ict": _ict,
    "consistency_distillation": _openai,
    "consistency_training": _openai,
    "progdist": _progdist,
    "edm": partial(_diffusion, Edm),
    "ddpm": partial(_diffusion, Ddpm),
}
