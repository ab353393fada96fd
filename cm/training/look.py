"""Reads what a training plan is made from: the machine, the models and the data."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cm import dist_util, log, storage
from cm.checkpoints import loading, stated_flags, tuning
from cm.checkpoints.options import Source
from cm.checkpoints.weights import Weights
from cm.data.dataset import Dataset
from cm.data.held_out import held_out
from cm.data.latents import latents_of
from cm.data.options import Captioning, Data
from cm.data.texts import Texts
from cm.diffusion import vae
from cm.diffusion.options import Spec
from cm.diffusion.text import TextEncoder
from cm.diffusion.text import traits as text_traits
from cm.errors import UserError
from cm.methods import encoders
from cm.methods.table import DEFAULT, METHODS, Encoders
from cm.networks.runtime import planned_device
from cm.networks.table import driver_of
from cm.planning import default_method, precedence, resuming
from cm.planning.facts import DataFacts, Facts, Resumed, TrainCommand
from cm.planning.precedence import Lineage
from cm.planning.settings import Settings
from cm.planning.train_plan import TrainPlan
from cm.training.materials import DataRequest, OpenData, Start, TrainingData
from cm.training.resume import Saved

_FROM_THE_DATA = ("image_size", "class_cond", "small_size", "training_mode")
_FAINT = 0.1
_OF_THE_STUDENT = ("training_mode", *set(stated_flags.FREE) - set(stated_flags.PLACES))


def look(
    typed: Settings, command: TrainCommand, open_data: OpenData, saved: Saved | None, flops: float
) -> tuple[Facts, TrainingData, Start]:
    """Each step settles the flags that the next one needs. All ranks must call."""
    on_gpu = planned_device(dist_util.dev()).type == "cuda"
    facts = Facts(typed["dry_run_ranks"] or dist_util.world_size(), on_gpu, flops=flops)
    if saved:
        saved = _with_its_base(saved, typed)
        resumed = Resumed(saved.folder, saved.step, saved.record)
        facts = replace(facts, resumed=resumed, base=saved.model.spec)
    lineage = precedence.lineage_of(typed, command, facts.record)

    start = _models(precedence.settle(typed, command, facts), lineage, saved)
    specs = {role: found.spec for role, found in start.helpers.items()}
    facts = replace(facts, teacher=specs.get("teacher"), guide=specs.get("guide"))
    if start.base:
        facts = replace(facts, base=start.base.spec, base_path=start.base.path)
    restated = default_method.teacher_as_start(typed, command, facts)
    if restated and not saved and _load_encoders(typed["encoders"]):
        restated = {}  # dmd needs it as a teacher
    if restated:
        typed, facts = typed.restated(restated), replace(facts, teacher=None)
        start.helpers = {
            role: its for role, its in start.helpers.items() if saved or role != "teacher"
        }

    settings = precedence.settle(typed, command, facts)
    network = driver_of(precedence.network_of(settings, command, facts))
    latent = _latent_traits(settings["vae"], facts.base)
    text = _text_traits(settings["text_encoder"], facts.base)
    factor = latent.get("latent_factor", 1)
    request = DataRequest(settings, lineage.family, network, factor, start.base, bool(saved))
    request = replace(request, teacher=start.helpers.get("teacher"))
    data = open_data(replace(request, fingerprint=facts.record.get("data", ""), flops=flops))
    dataset = data.dataset
    log.say(f"data: {dataset.summary}")
    if settings["text_encoder"] and not dataset.captions:
        raise UserError(
            "The model reads text, and this kind of data has no captions. Give text_to_image_train "
            "a folder of pictures with captions, or use a model without a text encoder."
        )
    if "val_interval" in settings.known and (path := settings["val_data_dir"]):
        reading = settings.then(precedence.DATA, data.defaults)
        options = reading.build(Data), reading.build(Captioning)
        found = held_out(path, dataset, *options, by_prefix=bool(lineage.family))
        log.say(f"validation: {found.summary}")
        data = replace(data, validation=found)
    traits = {"vector_size": 0, **dataset.traits, **latent, **text}
    can_group = dataset.labels is not None or not traits.get("num_classes")
    seen = DataFacts(
        len(dataset),
        traits,
        dataset.fingerprint,
        data.defaults,
        data.usage,
        {**data.restated, **restated},
        data.by_length,
        has_real_groups=can_group and data.draw is None,
    )
    facts = replace(facts, data=seen, paths=_absolute_paths(settings))
    return _with_encoders(typed, command, facts), data, start


def _with_encoders(typed: Settings, command: TrainCommand, facts: Facts) -> Facts:
    """Load those of the loss. A new run that names no method and no encoder can do without."""
    settings = precedence.settle(typed, command, facts)
    if command.recipe or Encoders not in METHODS[settings["training_mode"]].groups:
        return facts
    names = tuple(storage.absolute(n) if os.path.isdir(n) else n for n in settings["encoders"])
    if not (fault := _load_encoders(names)):
        assert facts.data is not None
        named = {"encoders": names} if "encoders" in settings.given else {}
        return replace(facts, data=replace(facts.data, restated={**facts.data.restated, **named}))
    is_open = settings.origin("training_mode") == precedence.SIZING and "encoders" not in settings
    if not is_open or (facts.base and facts.base.loss_encoders):
        raise UserError(fault)
    log.notice(f"this run does without {DEFAULT}, whose pictures are better. {fault}")
    return replace(facts, lacks_encoders=True)


def _load_encoders(names: Sequence[str]) -> str:
    """Returns why that failed on some rank, or nothing. All ranks must call."""

    def load() -> str:
        try:
            with dist_util.long_work():
                for name in names:
                    encoders.read(name)
        except UserError as error:
            return str(error)
        return ""

    # Rank 0 goes first, so that a download is made once.
    return dist_util.from_rank0(load) or max(dist_util.all_gather(load()))


def _with_its_base(saved: Saved, typed: Settings) -> Saved:
    """A checkpoint of Stable Diffusion holds only what training has changed."""
    if not saved.model.spec.base_model:
        return saved
    stated = stated_flags.parsed(typed.given)

    def whole(stored: Weights) -> Weights:
        return dist_util.from_rank0(lambda: loading.whole(stored, stated))

    helpers = {role: whole(stored) for role, stored in saved.helpers.items()}
    return replace(saved, model=whole(saved.model), helpers=helpers)


def _text_traits(name: str, base: Spec | None) -> dict[str, Any]:
    if not name:
        return {}
    if base is not None and driver_of(base.network).pretrained:
        return {}  # they came with its pipeline
    found = dist_util.from_rank0(lambda: text_traits(name, in_pipeline=False))
    if base is not None:
        TextEncoder(replace(base, text_encoder=found["text_encoder"])).frozen()
    return found


def _latent_traits(name: str, base: Spec | None) -> dict[str, Any]:
    if not name:
        return {}
    # Rank 0 goes first, so that a download is made once.
    found = dist_util.from_rank0(lambda: vae.traits(name))
    if base is not None:
        vae.Vae(replace(base, vae=found["vae"])).prepare(dist_util.dev())
    return found


def _models(settings: Settings, lineage: Lineage, saved: Saved | None) -> Start:
    """A checkpoint's own teacher and guide come before the files that they were copied from."""
    fallback = stated_flags.parsed(lineage.values | settings.given, without=("training_mode",))
    helpers = dict(saved.helpers) if saved else {}

    def load(path: str, stated: stated_flags.Stated, revision: str = "") -> Weights:
        source = Source(revision=revision)
        return tuning.as_base(loading.load(path, stated, fallback=fallback, source=source))

    init_from = "" if saved else settings["init_from"]
    if settings["teacher_model_path"] and "teacher" not in helpers and not (saved and saved.record):
        stated = stated_flags.parsed(settings.given, without=_OF_THE_STUDENT)
        own = ({}, "") if init_from else (stated, settings["revision"])
        helpers["teacher"] = load(settings["teacher_model_path"], *own)
    if settings["guide_model_path"] and "guide" not in helpers:
        helpers["guide"] = load(settings["guide_model_path"], {})
    if init_from:
        stated = stated_flags.parsed(settings.given, without=_FROM_THE_DATA)
        return Start(load(init_from, stated, settings["revision"]), helpers, saved)
    return Start(saved.model if saved else helpers.get("teacher"), helpers, saved)


def _absolute_paths(settings: Settings) -> dict[str, str]:
    """A Hub name is no path, and stays as it is."""
    named = {name: settings[name] for name in resuming.PATHS if name in settings}
    return {
        name: storage.absolute(path)
        for name, path in named.items()
        if path and not storage.is_remote(path) and storage.exists(path)
    }


def check_texts(dataset: Dataset, plan: TrainPlan) -> None:
    """Refuse prompts and captions that the encoder would cut short, unless that is wanted."""
    encoder, most = TextEncoder(plan.spec), plan.spec.text_length
    encoder.check(plan.reporting.validation_prompts)
    if not (long := dist_util.from_rank0(lambda: encoder.too_long(dataset.captions))):
        return
    caption, length = next(iter(long.items()))
    fault = (
        f"{len(long)} caption(s) have more than the {most} tokens that this model reads, such as "
        f"{caption[:40]!r}... with {length}"
    )
    if not plan.captioning.truncate_captions:
        raise UserError(f"{fault}. Shorten them, or give --truncate_captions True.")
    log.notice(f"{fault}. They are cut short.")


def cache_pictures(data: TrainingData, plan: TrainPlan, reads: int) -> None:
    """Decode them once, if a run over `reads` images would read them again. All ranks must call."""
    reads_only_latents = plan.spec.vae and not (data.dataset.is_latent or plan.spec.low_res)
    if plan.data.cache_encodings and not reads_only_latents:
        for dataset in filter(None, (data.dataset, data.validation)):
            dataset.cache_pictures(reads)


def with_texts(data: TrainingData, plan: TrainPlan) -> TrainingData:
    """The data with its captions encoded. All ranks must call."""
    texts = partial(Texts, spec=plan.spec, may_cache=plan.data.cache_encodings)
    validation = None if data.validation is None else texts(data.validation)
    return replace(data, dataset=texts(data.dataset), validation=validation)


def encoded(data: TrainingData, plan: TrainPlan) -> TrainingData:
    """The data as the latents of the plan's model. All ranks must call."""
    if data.dataset.is_latent:
        return data
    vae.check_channels(plan.spec)
    latents = partial(latents_of, data=plan.data, spec=plan.spec)
    upright = plan.data if plan.spec.pool else replace(plan.data, random_flip=False)
    validation = None if data.validation is None else latents(data.validation, data=upright)
    return replace(data, dataset=latents(data.dataset), validation=validation)


def compare_contrast(std: float, plan: TrainPlan) -> None:
    """Say how the data's standard deviation compares with what the noise levels assume."""
    spec, method = plan.spec, METHODS.get(plan.config.get("training_mode", ""))
    if spec.mask_values:
        return
    if spec.form != "continuous" or (method and Encoders in method.groups):
        if std < _FAINT:
            log.warn(
                f"the data has very little contrast (standard deviation {std:.2g} in -1..1), as "
                "when 12 bits lie in 16-bit files. Scale the pictures to their type's range."
            )
        return
    std = max(std, 1e-3)
    suited = f"--sigma_data {std:.2g} --sigma_log_mean {math.log(std) - 0.5:.2g}"
    log.say(
        f"data: standard deviation {std:.2g} against --sigma_data {spec.sigma_data:g}; its "
        f"own would be {suited}"
    )
    if not 1 / 2.5 < std / spec.sigma_data < 2.5:
        log.warn(f"the noise levels are far from the data's contrast. Start again with {suited}.")
