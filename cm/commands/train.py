"""The training scripts: each is a data set, and perhaps some defaults, on the one trainer."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from cm import dist_util, log
from cm.data.adapter import Adapter, unread
from cm.data.images import Images, find_classes, survey
from cm.data.options import Data, Scans
from cm.data.segmentation import Masks
from cm.data.sources import DEMO, Stack, open_source
from cm.errors import UserError
from cm.flags import Size
from cm.methods.classifier import ClassifierTraining
from cm.methods.options import Noising, Timing
from cm.planning import sizing
from cm.planning.facts import TrainCommand
from cm.planning.options import Classifying, Upscaling
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.training.materials import DataRequest, TrainingData
from cm.training.run import train

_SEGMENTATION = {
    "training_mode": "edm", "distill": False,
    # At low noise a mask can be read off its noisy self, and the image would be ignored.
    "sigma_data": 1.0, "sigma_log_mean": 1.5, "sigma_log_std": 1.5,
    # Tuning needs the low levels as an anchor, and has little to change: at the usual rate and
    # without them, it forgets the task.
    "tune_log_mean": 0.5, "tune_log_std": 2.5, "tune_lr_scale": 0.1, "sigma_mid": 10,
}  # fmt: skip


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


def segmentation_train(settings: Settings) -> None:
    command = TrainCommand(
        "segmentation_train", family_on_signs="MedSegDiff", defaults=_SEGMENTATION
    )
    train(settings, command, _masks)


def pictures(request: DataRequest) -> TrainingData:
    """Those of --data_dir, or else the demo's."""
    path = request.settings["data_dir"]
    if not path and request.family and not request.settings["dry_run"]:
        raise UserError("Give the images to train on as --data_dir.")
    images = _images(request, path or DEMO, "--data_dir")
    usage = Usage((Data, Upscaling))
    usage = usage.without(
        ["labels", "num_classes"], "without classes", when=not images.traits["num_classes"]
    )
    usage = usage.without(
        ["skip_unreadable"], "on an array of pictures", when=isinstance(images.source, Stack)
    )
    return TrainingData(images, usage, reference=path or DEMO)


def own_items(items: Any, has_own_code: bool, request: DataRequest) -> TrainingData:
    """A data set that the user passes from Python, perhaps with a network or an objective."""
    settings = request.settings
    dataset = Adapter(items, settings.build(Data), partial(_size, request))
    if settings.given.get("image_size", size := dataset.traits["image_size"]) != size:
        raise UserError(
            f"image_size is {settings['image_size']}, but the data's is {size}. Drop it."
        )
    if dataset.probe.extra and not has_own_code:
        raise unread(next(iter(dataset.probe.extra)))
    if dataset.far_outside:
        fault = "The data's values lie far outside [-1, 1], to which samples are clamped."
        if not request.resumed:
            raise UserError(f"{fault} Scale it to that range; for latents, give pictures and vae=.")
        log.warn(fault)
    usage = Usage((Data,))
    usage = usage.without(
        ["labels", "channels", "random_crop", "skip_unreadable"], "on your own data set"
    )
    usage = usage.without(
        ["num_classes"],
        "on this data set",
        when=settings["num_classes"] != dataset.traits["num_classes"],
    )
    return TrainingData(
        dataset, usage, {"label_dropout": 0.1} if dataset.traits["vector_size"] else {}
    )


def _size(request: DataRequest, seen: Size, uniform: bool) -> Size:
    on_gpu = dist_util.dev().type == "cuda"
    return sizing.image_size(
        request.settings, request.network, request.latent_factor, seen, uniform, on_gpu
    )


def _images(request: DataRequest, path: str, flag: str) -> Images:
    settings = request.settings
    data, source = settings.build(Data), open_source(path, flag).as_trained_on(request.fingerprint)
    seen = survey(source)
    size = _size(request, seen.size, seen.uniform)
    low_res = settings["small_size"] if "small_size" in settings.known else 0
    if low_res >= size.height:
        raise UserError(f"--small_size {low_res} must be below --large_size {size}.")
    classes = find_classes(source, data, prefix_first=bool(request.family))
    return Images(source, data, size, seen, classes, low_res)


def _labelled_pictures(request: DataRequest) -> TrainingData:
    settings, options = request.settings, request.settings.build(Classifying)
    if not settings["class_cond"]:
        raise UserError("A classifier needs classes. Drop --class_cond False.")
    data, validation = pictures(request), None
    data.dataset.traits |= {"kind": "classifier", "pool": options.classifier_pool}
    if options.val_data_dir:
        validation = _images(request, options.val_data_dir, "--val_data_dir")
        validation.data = replace(validation.data, random_crop=False)
        if validation.traits["class_names"] != data.dataset.traits["class_names"]:
            raise UserError(
                "--val_data_dir has other classes than --data_dir. Give it the same ones."
            )
    usage = data.usage | Usage((Classifying,))
    usage = usage.without(["eval_interval"], "without --val_data_dir", when=validation is None)
    annealing = {"lr_anneal_steps": settings["total_training_steps"]} if options.anneal_lr else {}
    return TrainingData(data.dataset, usage, annealing, validation)


def _masks(request: DataRequest) -> TrainingData:
    settings, data = request.settings, request.settings.build(Data)
    if not data.data_dir:
        raise UserError("Give the folder of images and masks as --data_dir.")
    if data.class_cond or data.random_crop or data.skip_unreadable:
        raise UserError(
            "Segmentation takes no --class_cond, --random_crop or --skip_unreadable. Drop it."
        )
    masks = Masks(data, settings.build(Scans))
    largest = 256 if dist_util.dev().type == "cuda" else 128
    side = min(8 * math.ceil(max(masks.native_size) / 8), largest)
    masks.resize(settings["image_size"] if "image_size" in settings else Size(side, side))
    # A mask is nearly decided by its image, so it needs far less training than a picture does.
    steps = min(20000, max(1500, 5 * len(masks)))
    usage = Usage((Data, Scans)).without(["labels", "num_classes"], "on segmentation")
    return TrainingData(masks, usage, {"global_batch_size": 8, "total_training_steps": steps})
