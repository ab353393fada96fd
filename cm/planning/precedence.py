"""Where each flag of a training run gets its value. `settle` lists the layers, strongest first."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cm.checkpoints import stated_flags
from cm.diffusion.options import Guidance
from cm.errors import UserError
from cm.flags import values_of
from cm.methods import table as methods
from cm.methods.options import Pretraining
from cm.methods.table import METHODS
from cm.networks import table as networks
from cm.networks.driver import Workload
from cm.planning import default_method, following, presets, resuming, sizing
from cm.planning.facts import DataFacts, Facts, TrainCommand
from cm.planning.settings import Settings

RESUMED, BASE, PRESET, FAMILY = "resumed run", "base model", "preset", "family"
COMMAND, DATA, SIZING, METHOD = "command", "data", "sizing", "method"
BUDGET = "budget"
# A record that lacks these had them off.
_FOR_NEW_RUNS = ("tune_teacher", "matching_momentum", "critic_coupling")
_TEACHER_GUIDANCE = 1.4  # where a run trains its own teacher on labels
_MATCHING_GUIDANCE = 1.1  # matching narrows the samples by itself, so it needs less


@dataclass(frozen=True)
class Lineage:
    """The program whose defaults a line takes, and its preset's flags. `sign` gave it away."""

    family: str = ""
    preset: Mapping[str, Any] = field(default_factory=dict)
    sign: str = ""

    @property
    def values(self) -> dict[str, Any]:
        return {**presets.FAMILIES.get(self.family, {}), **self.preset}


def settle(typed: Settings, command: TrainCommand, facts: Facts) -> Settings:
    """All of a run's flags. Without `facts.data` it stops early, at those that open the data."""
    settings = _restated(typed, facts.ranks).restated(facts.data.restated if facts.data else {})
    settings = following.from_config(settings, facts)
    lineage = lineage_of(settings, command, facts.record)
    settings = settings.then(RESUMED, resuming.flags(settings, command, facts))
    settings = settings.then(BUDGET, facts.budgeted)
    settings = settings.then(BASE, _inherited(settings, facts, lineage))
    # The mode of a preset or family beats the base model's.
    if "training_mode" in lineage.values:
        origin = PRESET if "training_mode" in lineage.preset else FAMILY
        settings = settings.then(origin, {"training_mode": lineage.values["training_mode"]})
    if facts.base is not None and default_method.keeps_kind(settings, command, facts):
        settings = settings.then(BASE, {"training_mode": methods.continuing(facts.base)})
    # --lr_anneal_steps sets the length above a preset.
    if annealed_steps(settings):
        settings = settings.then(COMMAND, {"total_training_steps": annealed_steps(settings)})
    if settings["vae"]:  # latents are encoded once, so a family's cropping cannot apply
        settings = settings.then(DATA, {"random_crop": False})
    # The sizes in presets and families are those of the default network.
    other = networks.SHAPE_FLAGS if settings["network"] != networks.DEFAULT else frozenset()
    for origin, values in (
        (PRESET, lineage.preset),
        (FAMILY, presets.FAMILIES.get(lineage.family)),
    ):
        settings = settings.then(
            origin, {n: v for n, v in (values or {}).items() if n not in other}
        )
    # A family may count its batch for each rank.
    if settings["batch_size"] > 0:
        settings = settings.then(
            FAMILY, {"global_batch_size": settings["batch_size"] * facts.ranks}
        )
    settings = settings.then(COMMAND, command.defaults)
    if facts.data is None:
        return settings
    settings = settings.then(DATA, facts.data.defaults)
    if facts.data.by_length:
        settings = settings.then(DATA, facts.data.by_length(settings["total_training_steps"]))
    if settings["vae"]:
        settings = settings.then(DATA, _for_latents(settings))
    settings = _sized(settings, command, facts, facts.data)
    if command.recipe:
        return _of_form(settings)
    return _of_method(settings, facts, facts.data, lineage)


def lineage_of(settings: Settings, command: TrainCommand, record: Mapping[str, Any]) -> Lineage:
    if record:
        return Lineage(record["family"])
    demo = command.has_demo and not settings["data_dir"]
    name = settings["preset"] or ("demo" if demo and not settings["teacher_model_path"] else "")
    family, preset = presets.PRESETS[name] if name else ("", {})
    if demo and name not in ("", "demo") and not settings["dry_run"]:
        raise UserError(f"--preset {name} needs its images. Give them as --data_dir.")
    special = ("classifier_train", "super_res_train")
    if family != command.family and family and (family in special or command.family in special):
        script = family if family in special else "image_train"
        raise UserError(f"--preset {name} is not for {command.name}. Run it with {script}.")
    if family or command.family:
        return Lineage(family or command.family, preset)
    given = {**settings.given, **stated_flags.parsed(settings.given)}
    signs = [n for n in presets.GD_SIGNS if n in given and given[n] != "lognormal"]
    starts_from_model = settings["teacher_model_path"] or settings["init_from"]
    if signs and "training_mode" not in given and not starts_from_model:
        mode = {"training_mode": presets.FAMILIES[command.family_on_signs]["training_mode"]}
        return Lineage("" if name else command.family_on_signs, preset | mode, signs[0])
    return Lineage("", preset)


def network_of(settings: Settings, command: TrainCommand, facts: Facts) -> str:
    if facts.base is not None:
        return facts.base.network
    if command.own_network:
        return networks.CUSTOM
    unheard = networks.foreign_flags(networks.FOR_LATENTS)
    is_open = "network" not in settings and not any(name in settings for name in unheard)
    suits = settings["text_encoder"] or (settings["vae"] and facts.on_gpu)
    return networks.FOR_LATENTS if is_open and suits else settings["network"]


def annealed_steps(settings: Settings) -> int:
    """The step of the run from which --lr_anneal_steps leaves no learning rate; else 0."""
    by_stage = METHODS[settings["training_mode"]].load().anneals_each_stage
    return 0 if by_stage else settings["lr_anneal_steps"]


def _restated(typed: Settings, ranks: int) -> Settings:
    """--predict_xstart, --batch_size and a network's named size are other ways to give flags."""
    same = {n: v for n, v in networks.spelt_out(typed.given).items() if typed.given.get(n) != v}
    if "predict_xstart" in typed:
        same["prediction"] = stated_flags.parsed(typed.given)["prediction"]
    if typed["batch_size"] == 0:
        raise UserError("--batch_size takes a number above 0, or -1.")
    if typed["batch_size"] > 0:
        same["global_batch_size"] = typed["batch_size"] * ranks
    return typed.restated(same)


def _inherited(settings: Settings, facts: Facts, lineage: Lineage) -> dict[str, Any]:
    if (spec := facts.base) is None:
        return {}
    values = values_of(spec)
    if not networks.NETWORKS[spec.network].offered:
        del values["network"]
    if lineage.family:  # OpenAI's programs take dropout from the line, not from the teacher
        del values["dropout"]
    gains_vectors = facts.data and facts.data.traits.get("vector_size") and not spec.vector_size
    if gains_vectors and not spec.label_dropout:  # the data's default then allows guidance
        del values["label_dropout"]
    of_matching = METHODS[methods.DISTILLING].second_level * spec.sigma_data
    if spec.kind == "diffusion" and not facts.resumed and spec.sigma_mid == of_matching:
        del values["sigma_mid"]  # a dmd run's teacher stores it, but it suits no other method
    if spec.low_res:
        values["small_size"] = spec.low_res
    if facts.resumed or not settings["init_from"]:  # else the new data decides these
        values["class_cond"] = spec.num_classes > 0
        values["channels"] = spec.cond_channels if spec.mask_values else spec.channels
        values |= {"num_classes": spec.num_classes} if spec.num_classes else {}
    return values


def _for_latents(settings: Settings) -> dict[str, Any]:
    """The default noise levels suit pictures. A VAE scales its latents to twice their deviation."""
    method = METHODS[settings.values().get("training_mode", methods.DISTILLING)]

    def usual(name: str) -> Any:
        return method.defaults.get(name, settings.known[name].default)

    doubled = {name: 2 * usual(name) for name in ("sigma_data", "sigma_mid")}
    means = ("sigma_log_mean", "tune_log_mean", "match_log_mean")
    shifted = {name: usual(name) + math.log(2) for name in means}
    return doubled | {name: round(value, 1) for name, value in shifted.items()}


def _sized(settings: Settings, command: TrainCommand, facts: Facts, data: DataFacts) -> Settings:
    """Each guess may depend on those before it."""
    name = network_of(settings, command, facts)
    network = networks.driver_of(name)
    settings = settings.then(SIZING, {"network": name} if name == networks.FOR_LATENTS else {})
    size, pretrained = data.traits["image_size"], facts.base is not None
    settings = settings.then(SIZING, {"image_size": size})
    if not pretrained:
        scale = sizing.scale_for(facts.flops, data.count) if facts.flops else None
        workload = Workload(data.shape, data.count, facts.on_gpu, scale)
        settings = settings.then(SIZING, network.sized(settings.values(), workload))
    settings = settings.then(SIZING, sizing.run_length(settings, data.count, facts.on_gpu))
    settings = settings.then(SIZING, sizing.optimization(settings, network, pretrained))
    return settings.then(SIZING, {"microbatch": "auto"} if math.prod(size) > 32 * 32 else {})


def _of_form(settings: Settings) -> Settings:
    """Under another objective, --training_mode still says what the network predicts."""
    method = METHODS[settings["training_mode"]]
    if not method.form:
        return settings
    recipe = method.load()(settings.options(method.groups))
    steps = settings["total_training_steps"]
    return settings.then(SIZING, recipe.derived(steps, False, settings.given))


def _resized(settings: Settings, method: methods.Method) -> Settings:
    """The method's own length and rate of tuning, where the user has given none."""
    if settings.origin("total_training_steps") in (PRESET, SIZING):
        longer = round(method.length * settings["total_training_steps"])
        settings = settings.revised({"total_training_steps": longer})
    if method.rate == 1:
        return settings
    if settings["teacher_model_path"] and settings.origin("lr") == SIZING:
        settings = settings.revised({"lr": method.rate * settings["lr"]})
    return settings.then(SIZING, {"tune_lr_scale": method.rate * settings["tune_lr_scale"]})


def _with_levels(
    settings: Settings, method: methods.Method, facts: Facts, data: DataFacts
) -> Settings:
    """A pipeline, a few-step model and a run that is under way keep the levels that they have."""
    base = facts.base
    is_pipeline = base and base.base_model and not method.first_level
    if base and base.loss_encoders and not method.first_level and not facts.resumed:
        for name in {"sigma_max", "sigma_mid"} - settings.given.keys():  # they suit transport only
            settings = settings.without(name)
    if facts.resumed or is_pipeline or (base and base.kind != "diffusion"):
        return settings
    # A larger picture keeps its layout under more noise, and latents have twice the deviation.
    first = method.first_level * math.sqrt(min(data.shape[1:]) / 32) * (2 if settings["vae"] else 1)
    second = method.second_level * settings["sigma_data"]
    for name, level in (("sigma_max", round(first, 1)), ("sigma_mid", second)):
        if level and name not in settings.given:
            settings = settings.without(name).then(SIZING, {name: level})
    return settings


def _of_method(settings: Settings, facts: Facts, data: DataFacts, lineage: Lineage) -> Settings:
    """The method's own defaults, then those that follow from the run's length."""
    settings = settings.then(
        SIZING, {"training_mode": default_method.choose(settings, facts, data)}
    )
    method = METHODS[settings["training_mode"]]
    settings = settings if lineage.family else _resized(settings, method)
    steps = settings["total_training_steps"]
    few_step = facts.base is not None and facts.base.kind != "diffusion"
    if not lineage.family:
        usual = method.load()(settings.then(METHOD, method.defaults).options(method.groups))
        settings = settings.then(SIZING, usual.shortened(steps, settings.values()))
        settings = _with_levels(settings.then(METHOD, method.defaults), method, facts, data)
    if Pretraining in method.groups:
        has_teacher = settings["teacher_model_path"] or few_step
        first = 0 if has_teacher else int(method.pretraining / method.length * steps + 1e-6)
        first = max(first, following.pretrained_steps(facts))  # a wrap-up cannot undo steps
        settings = settings.then(SIZING, {"pretrain_steps": first})
        steps -= settings["pretrain_steps"]
    recipe = method.load()(settings.options(method.groups))
    derived = recipe.derived(steps, few_step, settings.given)
    if facts.record:
        derived = {name: value for name, value in derived.items() if name not in _FOR_NEW_RUNS}
    settings = settings.then(SIZING, derived)
    if Guidance in method.groups and settings["pretrain_steps"] and facts.guide is None:
        hides_none = "label_dropout" in settings and not settings["label_dropout"]
        declined = settings["distill"] is False or hides_none
        if data.can_be_guided and not (lineage.family or declined):
            if "guidance_scale" not in settings and methods.Dmd in method.groups:
                settings = settings.then(SIZING, {"matching_guidance": _MATCHING_GUIDANCE})
            settings = settings.then(SIZING, {"guidance_scale": _TEACHER_GUIDANCE})
        if settings["guidance_scale"] != 1:
            settings = settings.then(SIZING, {"label_dropout": 0.1})
    return settings
