"""Resolves the method's flags, and checks them against the models at hand."""

from collections.abc import Mapping
from typing import Any

from cm.checkpoints.weights import Weights
from cm.diffusion import guidance as guiding
from cm.diffusion.options import Guidance, Spec
from cm.errors import UserError
from cm.flags import Flags, flags_of
from cm.methods import methods
from cm.methods.base import Stage
from cm.methods.options import Method
from cm.training.job import FOREVER, Context, TrainCommand
from cm.training.resume import Saved


def choose_mode(
    flags: Flags, task: TrainCommand, beneath: Mapping[str, Any], base: Weights | None
) -> None:
    """Fine-tuning keeps a model what it is, unless the script or a flag says otherwise."""
    flags.suggest({"training_mode": beneath["training_mode"]} if "training_mode" in beneath else {})
    if base is not None and not flags["teacher_model_path"]:
        flags.suggest({"training_mode": methods.continuing(base.spec)})


def complete(
    context: Context, task: TrainCommand, helpers: Mapping[str, Weights], has_classes: bool
) -> dict[str, Any]:
    """Fill in the method's defaults, and return those that depend on the run."""
    flags, family, base = context.flags, context.family, context.base
    if task.objective is not None:
        return {}
    mode, total = flags["training_mode"], flags["total_training_steps"]
    if not total and mode not in methods.ENDLESS:
        raise UserError(f"{mode} has a curriculum, so it needs --total_training_steps above 0.")
    if flags["teacher_model_path"] and flags["pretrain_steps"]:
        raise UserError(
            "--pretrain_steps trains a teacher, and --teacher_model_path gives one. Drop one."
        )
    few_step = base is not None and base.spec.kind != "diffusion"
    if few_step and mode == "ect":
        last = flags.given.get("ect_end_ratio", methods.DEFAULTS[mode]["ect_end_ratio"])
        flags.suggest({"ect_start_ratio": last})
    flags.suggest({} if family else methods.DEFAULTS[mode])
    chosen = flags.suggest({"training_mode": mode})
    if mode in methods.STARTS_FROM_DIFFUSION:
        teaches_itself = not flags["teacher_model_path"] and not few_step
        chosen |= flags.suggest(
            {"pretrain_steps": int(methods.PRETRAIN_SHARE * total) * teaches_itself}
        )
    chosen |= flags.suggest(methods.lengths(flags.build(Method), total))
    if mode in methods.STARTS_FROM_DIFFUSION and flags["pretrain_steps"] and "guide" not in helpers:
        declined = flags["distill"] is False or flags.given.get("label_dropout") == 0
        if has_classes and not (family or declined):
            chosen |= flags.suggest({"guidance_scale": methods.TEACHER_GUIDANCE})
        if flags["guidance_scale"] != 1:
            chosen |= flags.suggest({"label_dropout": 0.1})
    return chosen


def stages(
    flags: Flags,
    task: TrainCommand,
    spec: Spec,
    helpers: Mapping[str, Weights],
    saved: Saved | None,
) -> list[Stage]:
    """The run's stages. Flags that none of them reads draw a notice."""
    total = flags["total_training_steps"] or FOREVER
    method, guidance = flags.build(Method), flags.build(Guidance)
    if (make := task.objective) is not None:
        flags.notice_unread(Method, task.reads, "on this objective")
        flags.without_effect(["training_mode", *flags_of(Guidance)], "on this objective")
        return [Stage("train", total, lambda model, _: make(model))]
    mode = method.training_mode
    flags.notice_unread(Method, methods.readers(method), f"in this {mode} run")
    if "teacher_model_path" in flags.idle and flags["teacher_model_path"]:
        raise UserError(f"{mode} has no teacher. To start from that model, give it as --init_from.")
    if guidance.guidance_scale == 1:
        flags.without_effect(["guidance_interval"], "without guidance")
    if mode == "ddpm" and not spec.discrete:
        raise UserError(
            "ddpm needs a discrete-time model, and this one is not. Use --training_mode edm."
        )
    if not (saved and saved.record):
        teacher = helpers.get("teacher") or (saved.helpers.get("teacher") if saved else None)
        _check_teacher(flags, method, spec, teacher, helpers.get("guide"))
    found = methods.stages(method, guidance, total)
    if saved and saved.record and saved.step < total:
        _check_place(found, saved)
    return found


def _check_teacher(
    flags: Flags, method: Method, spec: Spec, teacher: Weights | None, guide: Weights | None
) -> None:
    guidance, mode = flags.build(Guidance), method.training_mode
    taught = methods.distils(method, guidance) or mode == "cmt"
    if not taught and (guidance.guidance_scale != 1 or guide):
        raise UserError(
            f"Guidance applies to a teacher, and this {mode} run follows none. Drop it."
        )
    if not taught:
        return
    if not (teacher or method.pretrain_steps or flags["init_from"] or flags["dry_run"]):
        raise UserError(
            f"{mode} needs a teacher. Give --teacher_model_path, or --pretrain_steps to train one."
        )
    its = teacher.spec if teacher else spec
    if its.kind not in ("diffusion", mode) and not method.pretrain_steps:
        raise UserError(
            f"The teacher is a {its.kind} model. Give a diffusion model as --teacher_model_path."
        )
    if (its.shape, its.num_classes, its.cond_channels) != (
        spec.shape,
        spec.num_classes,
        spec.cond_channels,
    ):
        raise UserError(
            f"The teacher makes {its.shape} images of {its.num_classes} classes, the student "
            f"{spec.shape} of {spec.num_classes}. Give a teacher trained on the same data."
        )
    guiding.check(its, guidance, guide.spec if guide else None)


def _check_place(found: list[Stage], saved: Saved) -> None:
    start = 0
    for stage in found:
        same = (stage.name, start) == (saved.record["stage"], saved.record["stage_start"])
        if same and saved.step <= start + stage.steps:
            return
        start += stage.steps
    raise UserError(
        f"{saved.folder} is at step {saved.step}, in a stage ({saved.record['stage']}) that these "
        "flags would move. Keep the stage lengths as in its config.json, or use another --out_dir."
    )
