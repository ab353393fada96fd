"""The training scripts: each is a data set, and perhaps some defaults, on the one trainer."""

from dataclasses import replace
from typing import Any

from cm import log
from cm.commands import captions, own_samples
from cm.data import hub_items
from cm.data.adapter import Adapter, unread
from cm.data.containers import edm2
from cm.data.containers.stacks import Stack
from cm.data.images import Images, Labelled, find_classes, find_vectors, survey
from cm.data.options import Data
from cm.data.sources import DEMO, open_source
from cm.data.stored_latents import StoredLatents
from cm.errors import UserError
from cm.flags import Size
from cm.methods.classifier import ClassifierTraining
from cm.methods.options import Noising, Timing
from cm.planning.facts import TrainCommand
from cm.planning.options import Classifying, Upscaling
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.training.materials import DataRequest, TrainingData
from cm.training.run import train

_WITHOUT_TEXT = ("super_res_train", "classifier_train")


def image_train(settings: Settings) -> None:
    train(settings, TrainCommand("image_train", has_demo=True), pictures)


def edm_train(settings: Settings) -> None:
    train(settings, TrainCommand("edm_train", family="edm_train"), pictures)


def cm_train(settings: Settings) -> None:
    train(settings, TrainCommand("cm_train", family="cm_train"), pictures)


def super_res_train(settings: Settings) -> None:
    train(settings, TrainCommand("super_res_train", family="super_res_train"), pictures)


def classifier_train(settings: Settings) -> None:
    command = TrainCommand(
        "classifier_train",
        family="classifier_train",
        recipe=ClassifierTraining,
        recipe_groups=(Timing, Noising),
    )
    train(settings, command, _labelled_pictures)


def pictures(request: DataRequest) -> TrainingData:
    """Those of --data_dir, or else a teacher's samples, or else the demo's."""
    path = request.settings["data_dir"]
    if not path and own_samples.are_wanted(request):
        return own_samples.of_teacher(request)
    if request.settings["text_encoder"] and request.family not in _WITHOUT_TEXT:
        return captions.captioned(request)
    if not path and request.family and not request.settings["dry_run"]:
        raise UserError("Give the images to train on as --data_dir.")
    images = _images(request, path or DEMO, "--data_dir", request.settings["split"])
    usage = Usage((Data, Upscaling))
    usage = (
        usage.without(
            ["labels", "num_classes"], "without classes", when=not images.traits["num_classes"]
        )
        .without(
            ["skip_unreadable"], "on an array of pictures", when=isinstance(images.source, Stack)
        )
        .without(["split"], "on data without splits", when=not images.source.has_splits)
        .without(["random_flip", "channels"], "on stored latents", when=images.is_latent)
    )
    defaults: dict[str, Any] = {"label_dropout": 0.1} if images.traits["vector_size"] else {}
    if images.is_latent:
        return TrainingData(images, usage, defaults | {"vae": images.traits["vae"]})
    return TrainingData(images, usage, defaults, reference=path or DEMO)


def own_items(items: Any, has_own_code: bool, request: DataRequest) -> TrainingData:
    """A data set that the user passes from Python, perhaps with a network or an objective."""
    settings = request.settings
    items = hub_items.adapted(items, has_own_code, _wants_labels(request))
    dataset = Adapter(items, settings.build(Data), request.image_size)
    _check_own_size(settings, dataset.traits["image_size"])
    if dataset.probe.extra and not has_own_code:
        raise unread(next(iter(dataset.probe.extra)))
    if dataset.far_outside:
        fault = "The data's values lie far outside [-1, 1], to which samples are clamped."
        if not request.resumed:
            raise UserError(f"{fault} Scale it to that range; for latents, give pictures and vae=.")
        log.warn(fault)
    usage = Usage((Data,))
    usage = usage.without(
        ["labels", "channels", "random_crop", "skip_unreadable", "split"], "on your own data set"
    ).without(["cache_encodings"], "on your own pixels", when=not settings["vae"])
    usage = usage.without(
        ["num_classes"],
        "on this data set",
        when=settings["num_classes"] != dataset.traits["num_classes"],
    )
    return TrainingData(
        dataset, usage, {"label_dropout": 0.1} if dataset.traits["vector_size"] else {}
    )


def _check_own_size(settings: Settings, size: Size) -> None:
    if settings.given.get("image_size", size) != size:
        raise UserError(
            f"image_size is {settings['image_size']}, but the data's is {size}. Drop it."
        )


def _wants_labels(request: DataRequest) -> bool:
    """A run that goes on from a model of vectors inherits `class_cond` False, but needs them."""
    inherits = request.resumed or not request.settings["init_from"]
    if request.base is not None and request.base.spec.vector_size and inherits:
        return True
    return request.settings["class_cond"] is not False


def _images(request: DataRequest, path: str, flag: str, split: str) -> Labelled:
    settings, data = request.settings, request.settings.build(Data)
    source = open_source(path, flag, split=split, trained_on=request.fingerprint)
    classes = find_classes(source, data, prefix_first=bool(request.family))
    vectors = find_vectors(source, replace(data, class_cond=_wants_labels(request)))
    if isinstance(source, edm2.Posteriors):
        if "small_size" in settings.known:
            raise UserError(f"{path} holds latents, and super-resolution needs pictures.")
        base = request.base.spec if request.base else None
        latents = StoredLatents(source, data, settings["vae"] or edm2.VAE, classes, vectors, base)
        _check_own_size(settings, latents.traits["image_size"])
        return latents
    seen = survey(source)
    size = request.image_size(seen.size, seen.uniform)
    low_res = settings["small_size"] if "small_size" in settings.known else 0
    if low_res >= size.height:
        raise UserError(f"--small_size {low_res} must be below --large_size {size}.")
    return Images(source, data, size, seen, classes, low_res, vectors)


def _labelled_pictures(request: DataRequest) -> TrainingData:
    settings, options = request.settings, request.settings.build(Classifying)
    if not settings["class_cond"]:
        raise UserError("A classifier needs classes. Drop --class_cond False.")
    data, validation = pictures(request), None
    if not data.dataset.traits["num_classes"]:
        raise UserError("A classifier needs classes, and the data's labels are vectors.")
    data.dataset.traits |= {"kind": "classifier", "pool": options.classifier_pool}
    if options.val_data_dir:
        validation = _images(request, options.val_data_dir, "--val_data_dir", "val")
        validation.data = replace(validation.data, random_crop=False)
        if validation.traits["class_names"] != data.dataset.traits["class_names"]:
            raise UserError(
                "--val_data_dir has other classes than --data_dir. Give it the same ones."
            )
    usage = data.usage | Usage((Classifying,))
    usage = usage.without(["eval_interval"], "without --val_data_dir", when=validation is None)
    annealing = (lambda steps: {"lr_anneal_steps": steps}) if options.anneal_lr else None
    return TrainingData(data.dataset, usage, data.defaults, validation, by_length=annealing)
