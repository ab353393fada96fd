"""From flags and facts to the plan of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from cm import config
from cm.checkpoints import power_ema, stated_flags
from cm.checkpoints.formats import diffusers_layout, openai
from cm.data.options import Captioning, Data
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.flags import as_line, flags_of
from cm.methods.base import Recipe, Stage
from cm.methods.options import Loss, Teacher
from cm.methods.own import OwnObjective
from cm.methods.table import DEFAULT, DISTILLING, METHODS, Mode
from cm.metrics.options import Features
from cm.networks.options import Runtime
from cm.networks.table import CUSTOM, NETWORKS, SHAPE_FLAGS, driver_of
from cm.planning import following, model_plan, precedence, resuming, usage
from cm.planning.facts import Facts, TrainCommand
from cm.planning.foreign_options import DiffusersScript, DreamboothScript
from cm.planning.options import FALLING, Optimization, Reporting, Run, Tuning, Validating
from cm.planning.settings import DERIVED, Settings
from cm.planning.usage import Usage

FOREVER = 10**12
_OF_THE_LAUNCH = (
    "out_dir", "resume_checkpoint", "gpus", "dry_run", "dry_run_ranks", "batch_size",
    "dry_run_gpu", "budget", "predict_xstart", "base_model",
    *flags_of(DiffusersScript, DreamboothScript),
)  # fmt: skip
_RESCALING = ("rescale_timesteps", "rescale_learned_sigmas")
# Idle now, these may take effect when the run goes on elsewhere or gets an end.
_ALWAYS_KEPT = ("deterministic", "use_fp16", "low_memory", "lr_decay", "graphs")


@dataclass(frozen=True)
class TrainPlan:
    """All that a run will do. `config` holds the flags that repeat it, as config.json has them.

    `derived` names those of them that follow the run's length.
    `helpers` are the frozen models that the user named, by role.
    `remarks`, `notices` and `warnings` are for the user.
    """

    command: str
    family: str
    format_version: int
    own_objective: bool
    config: Mapping[str, Any]
    derived: tuple[str, ...]
    run: Run
    data: Data
    captioning: Captioning
    tuning: Tuning
    optimization: Optimization
    reporting: Reporting
    validating: Validating
    features: Features
    runtime: Runtime
    spec: Spec
    helpers: Mapping[str, Spec]
    stages: tuple[Stage, ...]
    remarks: tuple[str, ...]
    notices: tuple[str, ...]
    warnings: tuple[str, ...]
    has_default_mode: bool = False

    @property
    def total(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def is_sharded(self, ranks: int) -> bool:
        return self.optimization.shard_model and ranks > 1

    def batch(self, stage: Stage) -> int:
        """Whole groups, where the stage has them."""
        size = self.group_size(stage)
        return max(1, self.run.global_batch_size // stage.passes) // size * size

    def group_size(self, stage: Stage) -> int:
        """Larger groups give a truer loss, but eight of them can occupy eight ranks."""
        rows = max(1, self.run.global_batch_size // stage.passes)
        groups = max(1, rows // min(max(8, rows // 8), 64))
        return rows // groups if stage.is_grouped else 1

    def rank_batch(self, stage: Stage, ranks: int) -> int:
        """The most rows that a rank gets."""
        size = self.group_size(stage)
        return -(-self.batch(stage) // (size * ranks)) * size


def plan(typed: Settings, command: TrainCommand, facts: Facts) -> TrainPlan:
    """A pure function: it reads no file and no device, and prints nothing."""
    assert facts.data is not None
    settings = precedence.settle(typed, command, facts)
    lineage = precedence.lineage_of(typed, command, facts.record)
    spec = model_plan.spec_of(settings, command, facts, facts.data)
    if command.recipe is None:
        method = METHODS[settings["training_mode"]]
        recipe = method.load()(settings.options(method.groups))
        model_plan.check_method(settings, recipe, spec, facts)
        spec = recipe.student(spec)
    else:
        recipe = command.recipe(settings.options(command.recipe_groups))
        model_plan.check_own_teacher(recipe, spec, facts)
    total = settings["total_training_steps"] or FOREVER
    stages = recipe.stages(total)
    if facts.resumed and facts.record and facts.resumed.step < total:
        resuming.check_place(stages, facts.resumed)
    run, optimization, reporting, runtime = _options(settings)

    used = facts.data.usage | _usage(settings, command, recipe, spec, facts)
    where = "on this objective" if command.recipe else f"in this {settings['training_mode']} run"
    notices = [*used.notices(settings, where), *resuming.notices(settings, facts, used)]
    if typed.given.get("global_batch_size", run.global_batch_size) != run.global_batch_size:
        notices.append("--global_batch_size has no effect beside --batch_size.")
    if not facts.record and (lineage.family or lineage.sign):
        unstated = [name for name in _RESCALING if name in used and name not in settings]
        notices += openai.rescaling_notices(spec.diffusion_steps, unstated)
    if isinstance(recipe, OwnObjective) and recipe.has_optional_teacher and facts.teacher:
        notices.append("the objective gets the teacher only if that argument has no default.")
    notices += _export_notices(spec) if not facts.resumed else []
    helpers = {"teacher": facts.teacher, "guide": facts.guide}
    version = _format_version(settings, used, spec)
    flags = _config(settings, command, used, facts, version)
    chosen = settings.values(precedence.SIZING, precedence.METHOD, DERIVED)
    return TrainPlan(
        command=command.name,
        family=lineage.family,
        format_version=version,
        own_objective=isinstance(recipe, OwnObjective),
        config=MappingProxyType(flags),
        derived=tuple(name for name in following.names(settings, chosen, facts) if name in flags),
        run=run,
        data=settings.build(Data),
        captioning=settings.build(Captioning),
        tuning=settings.build(Tuning),
        optimization=optimization,
        reporting=reporting,
        validating=settings.build(Validating),
        features=settings.build(Features),
        runtime=runtime,
        spec=spec,
        helpers=MappingProxyType({role: its for role, its in helpers.items() if its}),
        stages=tuple(stages),
        remarks=_remarks(settings, lineage, used),
        notices=tuple(notices),
        warnings=used.warnings + _warnings(settings),
        has_default_mode=settings.values(precedence.SIZING).get("training_mode")
        in (DEFAULT, DISTILLING),
    )


def _options(settings: Settings) -> tuple[Run, Optimization, Reporting, Runtime]:
    run, optimization = settings.build(Run), settings.build(Optimization)
    runtime, microbatch = settings.build(Runtime), run.microbatch
    if microbatch not in ("auto", "-1") and not (microbatch.isdecimal() and int(microbatch)):
        raise UserError(f"--microbatch takes a number above 0, -1 or auto, not {microbatch!r}.")
    for name in flags_of(Reporting):
        if name.endswith("_interval") and settings[name] == 0:
            raise UserError(f"--{name} takes a number above 0, or -1 for never.")
    if settings["vae"] and settings["random_crop"]:
        raise UserError("Latents are encoded once, so --vae needs --random_crop False.")
    if optimization.lr_scheduler in FALLING and not run.total_training_steps:
        raise UserError(
            f"--lr_scheduler {optimization.lr_scheduler} needs an end. Give --total_training_steps."
        )
    if settings["text_encoder_lr"] and optimization.optimizer == "muon":
        raise UserError("Muon has one rate. Drop --text_encoder_lr, or give --optimizer adamw.")
    if run.dry_run_ranks and not run.dry_run:
        raise UserError(
            "--dry_run_ranks goes with --dry_run. Add that, or start the ranks with mpiexec."
        )
    if run.dry_run_gpu and not run.dry_run:
        raise UserError("--dry_run_gpu goes with --dry_run. Add that, or drop it to train here.")
    rates = tuple(dict.fromkeys(map(power_ema.canonical, optimization.ema_rate)))
    runtime = replace(runtime, use_checkpoint=runtime.use_checkpoint or optimization.low_memory)
    return run, replace(optimization, ema_rate=rates), settings.build(Reporting), runtime


def _usage(
    settings: Settings, command: TrainCommand, recipe: Recipe, spec: Spec, facts: Facts
) -> Usage:
    runtime = settings.build(Runtime)
    used = Usage((Run, Optimization, Reporting, *map(type, recipe.options.groups)))
    used |= usage.of_features(settings.build(Features))
    used |= usage.of_model(spec) | usage.of_runtime(runtime, facts.on_gpu)
    used |= _of_text(settings, spec, facts)
    if "val_interval" in settings.known:
        unread = () if settings["val_data_dir"] else flags_of(Validating)
        used |= Usage((Validating,)).without(unread, "without --val_data_dir")
    schedule = settings["lr_scheduler"]
    used = used.only_for(Optimization, schedule, f"with --lr_scheduler {schedule or 'unset'}")
    if command.recipe is None or (facts.base is None and METHODS[settings["training_mode"]].form):
        used |= Usage((Mode,))  # under another objective, it still gives a new model its form
    if command.recipe is not None and settings["teacher_model_path"]:
        used |= Usage((Teacher,))  # the run starts from it
    if Loss in recipe.options:
        used = used.only_for(
            Loss, settings["loss_norm"], f"with --loss_norm {settings['loss_norm']}"
        )
    evaluation = ("eval_samples", "eval_reference", *flags_of(Features))
    precision = runtime.wanted_precision(facts.on_gpu)
    # auto is fp16 on some GPUs, so there a stated growth is kept.
    may_be_fp16 = precision == "fp16" or (
        precision == "auto" and facts.on_gpu and "fp16_scale_growth" in settings
    )
    saves_nothing = "use_checkpoint" not in used and not facts.on_gpu
    used = (
        used.without(
            ["guidance_interval"], "without guidance", when=settings["guidance_scale"] == 1
        )
        .without(
            ["label_dropout"],
            "without classes or vectors",
            when=not (spec.num_classes or spec.vector_size or spec.text_size),
        )
        .without(["lr_warmup_steps"], "with --lr_scheduler constant", when=schedule == "constant")
        .without(evaluation, "without --eval_interval", when=settings["eval_interval"] < 0)
        .without(
            ["network"], "with a network from outside cm", when=not NETWORKS[spec.network].offered
        )
        .without(["shard_state"], "since the optimiser's state is always split over the ranks")
        .without(["shard_model"], "on one rank", when=facts.ranks == 1)
        .without(["fp16_scale_growth"], "outside fp16", when=not may_be_fp16)
        .without(["lr_decay"], "on a run without an end", when=not settings["total_training_steps"])
        .without(["use_checkpoint"], "beside --low_memory True", when=settings["low_memory"])
        .without(["low_memory"], "on a CPU, with your own network", when=saves_nothing)
        .without(resuming.too_late(settings, facts), "once a run has begun")
    )
    return used | Usage(idle=recipe.idle(spec))


def _of_text(settings: Settings, spec: Spec, facts: Facts) -> Usage:
    of_lora, previews = ("lora_alpha", "lora_targets", "export_kohya"), "num_validation_images"
    return (
        Usage((Tuning,))
        .without(of_lora, "without a LoRA", when=not spec.lora_rank)
        .without(["export_kohya"], "with --export False", when=not settings["export"])
        .without(["text_encoder_lr"], "without --train_text_encoder", when=not spec.trains_text)
        .without(flags_of(Tuning), "on this model", when=not driver_of(spec.network).pretrained)
        .without(["base_model"], "on a new run", when=not (facts.resumed and spec.base_model))
        .without([previews], "without --validation_prompt", when=not settings["validation_prompt"])
        .without(["validation_prompt", previews], "without captions", when=not spec.text_size)
        .without(
            ["validation_prompt", previews],
            "without --preview_interval",
            when=settings["preview_interval"] < 0,
        )
    )


def _format_version(settings: Settings, used: Usage, spec: Spec) -> int:
    """The oldest that can describe the run."""
    changed = (item for name, item in settings.known.items() if settings[name] != item.default)
    return max([spec.format_version, *(item.since for item in changed if item.name in used)])


def _config(
    settings: Settings, command: TrainCommand, used: Usage, facts: Facts, version: int
) -> dict[str, Any]:
    kept = [name for name in settings.known if name in used or name in _ALWAYS_KEPT]
    kept = [name for name in kept if settings.known[name].since <= version]
    if command.own_network:  # which may read them
        kept += [name for name in settings.given if name in SHAPE_FLAGS]
    values = {name: facts.paths.get(name, settings[name]) for name in kept}
    before = facts.record.get("flags", {})
    values |= {name: before[name] for name in resuming.too_late(settings, facts) if name in before}
    # A pipeline's own parts follow it if it moves.
    in_pipeline = [n for n in stated_flags.PLACES if values.get(n) == settings["base_model"] != ""]
    values = {name: value for name, value in values.items() if name not in in_pipeline}
    if command.recipe is not None:  # a resume knows such a run by the lack of it
        values.pop("training_mode", None)
    return config.plain(
        {name: v for name, v in values.items() if v is not None and name not in _OF_THE_LAUNCH}
    )


def _remarks(settings: Settings, lineage: precedence.Lineage, used: Usage) -> tuple[str, ...]:
    remarks = []
    if lineage.sign:
        remarks.append(
            f"--{lineage.sign} is one of guided-diffusion's flags, so this run uses "
            f"--training_mode {settings['training_mode']}"
        )
    sized = settings.values(precedence.BUDGET, precedence.SIZING)
    if chosen := {n: v for n, v in sized.items() if n in used}:
        remarks.append(f"chosen for this data and device: {as_line(chosen)}")
    return tuple(remarks)


def _export_notices(spec: Spec) -> list[str]:
    """Said before the hours of training, of the models that people expect to share."""
    if (
        spec.pool
        or spec.mask_values
        or spec.network == CUSTOM
        or driver_of(spec.network).pretrained
    ):
        return []
    obstacle = diffusers_layout.obstacle(spec)
    return [f"convert --to diffusers will not take this model: {obstacle}."] if obstacle else []


def _warnings(settings: Settings) -> tuple[str, ...]:
    last = precedence.annealed_steps(settings)
    if 0 < last < settings["total_training_steps"]:
        return (f"the learning rate is 0 from step {last} on, by --lr_anneal_steps.",)
    return ()
