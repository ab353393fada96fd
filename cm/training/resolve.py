"""From flags to a job.

Each flag takes the first value that it gets from: the command line, --config, the resumed run,
the model that the run starts from, the preset, the script's family, and what suits the data.
"""

import math
from dataclasses import replace
from typing import Any

from cm import config, dist_util, log, storage
from cm.checkpoints import finetune, loading, stated_flags
from cm.checkpoints.weights import Weights
from cm.data.dataset import Dataset
from cm.data.images import statistics
from cm.data.sources import same_data
from cm.diffusion import schedules
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.flags import Flags, as_line, flags_of, spell, values_of
from cm.networks.options import Runtime
from cm.networks.runtime import precision
from cm.planning import presets, sizing
from cm.planning.options import Optimization, Reporting, Run
from cm.training import ema, staging
from cm.training.job import Context, Job, TrainCommand
from cm.training.resume import Saved

_OF_THE_LAUNCH = (
    "out_dir", "resume_checkpoint", "gpus", "dry_run", "dry_run_ranks", "batch_size",
    "predict_xstart",
)  # fmt: skip
_PATHS = (
    "data_dir",
    "teacher_model_path",
    "guide_model_path",
    "init_from",
    "val_data_dir",
    "reg_data_root",
)
_FROM_THE_DATA = ("image_size", "class_cond", "small_size", "training_mode")


def resolve(flags: Flags, task: TrainCommand, out_dir: str, saved: Saved | None) -> Job:
    if (prediction := stated_flags.parsed(flags.given).get("prediction")) is not None:
        flags.given["prediction"] = prediction
    ranks = flags["dry_run_ranks"] or dist_util.world_size()
    _whole_batch(flags, ranks)
    if saved and saved.record:
        _resume_flags(flags, task, saved)
    family, preset = lineage(flags, task, saved)
    beneath = {**presets.FAMILIES.get(family, {}), **preset}
    base, helpers = _models(flags, saved, beneath)
    if base is not None:
        _inherit(
            flags,
            base,
            fine_tuning=not saved and bool(flags["init_from"]),
            keeps_dropout=not family,
        )
    staging.choose_mode(flags, task, beneath, base)
    if flags["lr_anneal_steps"] and flags["training_mode"] != "progdist":
        flags.suggest({"total_training_steps": flags["lr_anneal_steps"]})
    flags.suggest(beneath)
    if flags["batch_size"] > 0:
        flags.suggest({"global_batch_size": flags["batch_size"] * ranks})
    flags.suggest(task.defaults)

    context = Context(flags, family, base, saved is not None)
    dataset = task.dataset(context)
    log.say(f"data: {dataset.summary}")
    on_gpu, size = dist_util.dev().type == "cuda", dataset.traits["image_size"]
    chosen = flags.suggest({"image_size": size})
    if base is None and not family and task.network is None:
        chosen |= flags.suggest(sizing.network(flags, size, on_gpu))
    chosen |= flags.suggest(sizing.run_length(flags, len(dataset), on_gpu))
    chosen |= flags.suggest(sizing.optimization(flags, pretrained=base is not None))
    chosen |= flags.suggest({"microbatch": "auto"} if math.prod(size) > 32 * 32 else {})
    chosen |= staging.complete(context, task, helpers, bool(dataset.traits["num_classes"]))
    if chosen:
        log.say(f"chosen for this data and device: {as_line(chosen)}")

    spec = _spec(flags, task, dataset, base, saved)
    stages = staging.stages(flags, task, spec, helpers, saved)
    flags.notice_unread(Spec, ["discrete" if spec.discrete else "continuous"], "on this model")
    run, optimization, reporting, runtime = _options(flags)
    settings = _settings(flags)
    validation = task.validation(context, dataset) if task.validation else None
    return Job(
        task, flags, settings, family, out_dir, run, optimization, reporting, runtime,
        dataset, validation, _check_data(dataset, spec), spec, stages, base, helpers, saved,
    )  # fmt: skip


def lineage(flags: Flags, task: TrainCommand, saved: Saved | None) -> tuple[str, dict[str, Any]]:
    """The family whose defaults apply, and the preset's flags."""
    if saved and saved.record:
        return saved.record["family"], {}
    demo = task.has_demo and not flags["data_dir"]
    name = flags["preset"] or ("demo" if demo else "")
    family, preset = presets.PRESETS[name] if name else ("", {})
    if demo and name != "demo" and not flags["dry_run"]:
        raise UserError(f"--preset {name} needs its images. Give them as --data_dir.")
    special = ("classifier_train", "super_res_train")
    if family != task.family and family and (family in special or task.family in special):
        script = family if family in special else "image_train"
        raise UserError(f"--preset {name} is not for {task.command}. Run it with {script}.")
    if family or task.family:
        return family or task.family, preset
    signs = [n for n in presets.GD_SIGNS if n in flags.given and flags[n] != "lognormal"]
    if signs and not (
        "training_mode" in flags or flags["teacher_model_path"] or flags["init_from"]
    ):
        log.say(
            f"--{signs[0]} is one of guided-diffusion's flags, so this run uses "
            "--training_mode ddpm"
        )
        return ("" if name else task.family_on_signs), {**preset, "training_mode": "ddpm"}
    return "", preset


def _settings(flags: Flags) -> dict[str, Any]:
    """The flags that make up the run, as config.json keeps them."""
    found = {n: flags[n] for n, f in flags.known.items() if not f.inert and flags[n] is not None}
    found |= {n: storage.absolute(flags[n]) for n in _PATHS if _is_path(flags, n)}
    dropped = (*flags.idle, *_OF_THE_LAUNCH)
    return config.plain({n: v for n, v in found.items() if n not in dropped})


def _is_path(flags: Flags, name: str) -> bool:
    """Not so a Hub name."""
    return (
        name in flags
        and bool(flags[name])
        and not storage.is_remote(flags[name])
        and storage.exists(flags[name])
    )


def _whole_batch(flags: Flags, ranks: int) -> None:
    each = flags.given.get("batch_size", -1)
    if each == 0:
        raise UserError("--batch_size takes a number above 0, or -1.")
    if each > 0:
        if flags.given.get("global_batch_size", each * ranks) != each * ranks:
            log.notice("--global_batch_size has no effect beside --batch_size.")
        flags.given["global_batch_size"] = each * ranks


def _resume_flags(flags: Flags, task: TrainCommand, saved: Saved) -> None:
    before = dict(saved.record["flags"])
    if foreign := [name for name in before if name not in flags.known]:
        raise UserError(
            f"{saved.folder} is a run of {saved.record['command']}, with --{foreign[0]}. "
            f"Continue it with that script, or give {task.command} another --out_dir."
        )
    if ("training_mode" in before) != (task.objective is None):
        raise UserError(
            f"{saved.folder} was trained with another objective. Continue it as it was started, "
            "or use another --out_dir."
        )
    if {"precision", "use_fp16"} & flags.given.keys():
        before = {n: v for n, v in before.items() if n not in ("precision", "use_fp16")}
    stated_flags.applied(saved.model.spec, _about_weights(flags, ("training_mode",)), saved.folder)
    for name, value in config.plain(flags.given).items():
        if (
            name not in before
            or name in (*_PATHS, "microbatch")
            or flags.known[name].parse(before[name]) == flags[name]
        ):
            continue
        if name in ("training_mode", "optimizer"):
            raise UserError(
                f"{saved.folder} holds a run with --{name} {before[name]}, not {value}. Use "
                "another --out_dir; --init_from starts a new run from its weights."
            )
        log.notice(
            f"--{name} changes from {spell(before[name])} to {value} for the rest of the run."
        )
    flags.suggest(before)


def _about_weights(flags: Flags, without: tuple[str, ...]) -> dict[str, Any]:
    return stated_flags.parsed(
        {name: value for name, value in flags.given.items() if name not in without}
    )


def _models(
    flags: Flags, saved: Saved | None, beneath: dict[str, Any]
) -> tuple[Weights | None, dict[str, Weights]]:
    """The model to start from, and the frozen ones that the flags name."""
    fallback = stated_flags.parsed(
        {n: v for n, v in (beneath | flags.given).items() if n != "training_mode"}
    )
    helpers = {}
    resumed = bool(saved and saved.record)
    start = flags["init_from"] if not saved else ""
    if flags["teacher_model_path"] and not resumed and not (saved and "teacher" in saved.helpers):
        stated = {} if start else _about_weights(flags, ("training_mode", *stated_flags.FREE))
        helpers["teacher"] = loading.load(flags["teacher_model_path"], stated, fallback=fallback)
    if flags["guide_model_path"]:
        helpers["guide"] = loading.load(flags["guide_model_path"], {}, fallback=fallback)
    if start:
        return loading.load(
            start, _about_weights(flags, _FROM_THE_DATA), fallback=fallback
        ), helpers
    return saved.model if saved else helpers.get("teacher"), helpers


def _inherit(flags: Flags, base: Weights, fine_tuning: bool, keeps_dropout: bool) -> None:
    spec = base.spec
    flags.suggest({n: v for n, v in values_of(spec).items() if n != "dropout" or keeps_dropout})
    flags.suggest({"small_size": spec.low_res} if spec.low_res else {})
    if not fine_tuning:
        flags.suggest({"class_cond": spec.num_classes > 0})
        flags.suggest({"channels": spec.cond_channels if spec.mask_values else spec.channels})
        flags.suggest({"num_classes": spec.num_classes} if spec.num_classes else {})


def _spec(
    flags: Flags, task: TrainCommand, dataset: Dataset, base: Weights | None, saved: Saved | None
) -> Spec:
    traits = {**dataset.traits, **task.spec}
    if base is None:
        discrete = flags["training_mode"] == "ddpm"
        fixed = {"discrete": discrete, "qkv_rank": 3 if discrete else 4}
        spec = Spec(**flags.of(Spec) | fixed | traits, network="custom" if task.network else "adm")
        if not discrete:
            flags.without_effect(["use_new_attention_order"], "on this model")
        if spec.learn_sigma and not discrete:
            raise UserError("--learn_sigma True needs --training_mode ddpm. Drop one.")
        spec = spec if task.network else spec.explicit()
    else:
        if bool(base.spec.pool) != bool(traits.get("pool")):
            raise UserError(
                f"{base.path} is another kind of network than {task.command} trains. Give another."
            )
        spec = replace(base.spec, **{name: flags[name] for name in stated_flags.FREE} | traits)
        if saved or not flags["init_from"]:
            _same_data(base, spec, dataset, saved)
        spec = finetune.refitted(base.spec, spec)
    if spec.network == "adm":
        spec.check()
        spec.heads_by_block()
    schedules.sigma_range(spec)
    if not spec.num_classes:
        flags.without_effect(["label_dropout"], "without classes")
    return spec


def _same_data(base: Weights, spec: Spec, dataset: Dataset, saved: Saved | None) -> None:
    mend = "Use another --out_dir; --init_from starts a new run from its weights."
    if saved and saved.record and not same_data(saved.record["data"], dataset.fingerprint):
        raise UserError(f"{saved.folder} was trained on another data set than this one. {mend}")
    for name in dataset.traits:
        before, now = getattr(base.spec, name), getattr(spec, name)
        if before != now and (before or name != "class_names"):
            raise UserError(
                f"The data gives {name} {spell(now)[:200] or 'none'}, but {base.path} has "
                f"{spell(before)[:200] or 'none'}. "
                f"{mend if saved else 'Fine-tune it on this data first, with --init_from.'}"
            )


def _options(flags: Flags) -> tuple[Run, Optimization, Reporting, Runtime]:
    run, optimization = flags.build(Run), flags.build(Optimization)
    reporting, runtime = flags.build(Reporting), flags.build(Runtime)
    if run.microbatch not in ("auto", "-1") and not (
        run.microbatch.isdecimal() and int(run.microbatch)
    ):
        raise UserError(f"--microbatch takes a number above 0, -1 or auto, not {run.microbatch!r}.")
    for name in (n for n in flags_of(Reporting) if n.endswith("_interval") and flags[n] == 0):
        raise UserError(f"--{name} takes a number above 0, or -1 for never.")
    if (
        0 < optimization.lr_anneal_steps < run.total_training_steps
        and flags["training_mode"] != "progdist"
    ):
        log.warn(
            f"the learning rate is 0 from step {optimization.lr_anneal_steps} on, by "
            "--lr_anneal_steps."
        )
    if run.dry_run_ranks and not run.dry_run:
        raise UserError(
            "--dry_run_ranks goes with --dry_run. Add that, or start the ranks with mpiexec."
        )
    if reporting.eval_interval < 0:
        unused = ("eval_samples", "eval_reference", "features", "inception_weights")
        flags.without_effect(unused, "without --eval_interval")
    if (run.dry_run_ranks or dist_util.world_size()) == 1 and optimization.shard_state:
        flags.without_effect(["shard_state"], "on one rank")
    if (compute := precision(runtime, dist_util.dev())) != "fp16":
        flags.without_effect(["fp16_scale_growth"], f"in {compute}")
    rates = tuple(dict.fromkeys(map(ema.canonical, optimization.ema_rate)))
    recompute = runtime.use_checkpoint or optimization.low_memory
    return (
        run,
        replace(optimization, ema_rate=rates),
        reporting,
        replace(runtime, use_checkpoint=recompute),
    )


def _check_data(dataset: Dataset, spec: Spec) -> list[float]:
    """Say how the data compares with what the noise levels assume; return its channel means."""
    means, std = statistics(dataset)
    if not spec.discrete and not spec.mask_values:
        std = max(std, 1e-3)
        ratio = std / spec.sigma_data
        suited = f"--sigma_data {std:.2g} --sigma_log_mean {math.log(std) - 0.5:.2g}"
        log.say(
            f"data: standard deviation {std:.2g} against --sigma_data {spec.sigma_data:g}; its "
            f"own would be {suited}"
        )
        if not 1 / 2.5 < ratio < 2.5:
            log.warn(
                f"the noise levels are far from the data's contrast. Start again with {suited}."
            )
    return means
