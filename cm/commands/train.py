"""The training scripts: each is a data set, and perhaps some defaults, on the one trainer."""

from dataclasses import replace

from cm import dist_util
from cm.data.dataset import Dataset
from cm.data.images import Images, find_classes, survey
from cm.data.options import Data, Scans
from cm.data.segmentation import Masks
from cm.data.sources import DEMO, open_source
from cm.diffusion.model import Model
from cm.errors import UserError
from cm.flags import Flags, Size
from cm.methods.base import Objective
from cm.methods.diffusion import NoisyClassifier
from cm.methods.options import Method
from cm.planning import sizing
from cm.training.job import Context, TrainCommand
from cm.training.run import train


def _size(flags: Flags, seen: Size, uniform: bool) -> Size:
    if "image_size" in flags:
        return Size(*flags["image_size"])
    return sizing.image_size(flags, seen, uniform, dist_util.dev().type == "cuda")


def images(context: Context, path: str = "", flag: str = "--data_dir") -> Images:
    flags = context.flags
    data = flags.build(Data)
    if not (path := path or data.data_dir) and context.family and not flags["dry_run"]:
        raise UserError("Give the images to train on as --data_dir.")
    source = open_source(path or DEMO, flag)
    seen = survey(source)
    size = _size(flags, seen.size, seen.uniform)
    low_res = flags["small_size"] if "small_size" in flags.known else 0
    if low_res >= size.height:
        raise UserError(f"--small_size {low_res} must be below --large_size {size}.")
    found = find_classes(source, data, prefix_first=bool(context.family))
    if found is None:
        flags.without_effect(["labels", "num_classes"], "without classes")
    return Images(source, data, size, seen, found, low_res)


def image_train(flags: Flags) -> None:
    train(flags, TrainCommand("image_train", images, has_demo=True))


def edm_train(flags: Flags) -> None:
    train(flags, TrainCommand("edm_train", images, family="edm_train"))


def cm_train(flags: Flags) -> None:
    train(flags, TrainCommand("cm_train", images, family="cm_train"))


def super_res_train(flags: Flags) -> None:
    train(flags, TrainCommand("super_res_train", images, family="super_res_train"))


def classifier_train(flags: Flags) -> None:
    def labelled(context: Context) -> Dataset:
        if not flags["class_cond"]:
            raise UserError("A classifier needs classes. Drop --class_cond False.")
        flags.suggest(
            {"lr_anneal_steps": flags["total_training_steps"]} if flags["anneal_lr"] else {}
        )
        dataset = images(context)
        dataset.traits |= {"pool": flags["classifier_pool"]}
        return dataset

    def validation(context: Context, training: Dataset) -> Dataset | None:
        if not flags["val_data_dir"]:
            flags.without_effect(["eval_interval"], "without --val_data_dir")
            return None
        found = images(context, flags["val_data_dir"], "--val_data_dir")
        found.data = replace(found.data, random_crop=False)
        if found.traits["class_names"] != training.traits["class_names"]:
            raise UserError(
                "--val_data_dir has other classes than --data_dir. Give it the same ones."
            )
        return found

    def objective(model: Model) -> Objective:
        return NoisyClassifier(model, flags.build(Method), flags["noised"])

    task = TrainCommand(
        "classifier_train", labelled, family="classifier_train", spec={"kind": "classifier"}
    )
    train(flags, replace(task, objective=objective, reads=("classifier",), validation=validation))


def segmentation_train(flags: Flags) -> None:
    def masks(context: Context) -> Dataset:
        data = flags.build(Data)
        if not data.data_dir:
            raise UserError("Give the folder of images and masks as --data_dir.")
        if data.class_cond or data.random_crop or data.skip_unreadable:
            raise UserError(
                "Segmentation takes no --class_cond, --random_crop or --skip_unreadable. Drop it."
            )
        flags.without_effect(["labels", "num_classes"], "on segmentation")
        dataset = Masks(data, flags.build(Scans))
        side = min(
            max(dataset.native_size) + 7 & ~7, 256 if dist_util.dev().type == "cuda" else 128
        )
        dataset.resize(flags["image_size"] if "image_size" in flags else Size(side, side))
        # A mask is nearly decided by its image, so it needs far less training than a picture does.
        flags.suggest(
            {
                "global_batch_size": 8,
                "total_training_steps": min(20000, max(1500, 5 * len(dataset))),
            }
        )
        return dataset

    # At low noise a mask can be read off its noisy self, and the image would be ignored.
    defaults = {
        "training_mode": "edm",
        "distill": False,
        "sigma_data": 1.0,
        "sigma_log_mean": 1.5,
        "sigma_log_std": 1.5,
    }
    # Tuning needs the low levels as an anchor, and has little to change: at the usual rate and
    # without them, it forgets the task.
    defaults |= {"tune_log_mean": 0.5, "tune_log_std": 2.5, "tune_lr_scale": 0.1, "sigma_mid": 10}
    train(
        flags,
        TrainCommand("segmentation_train", masks, family_on_signs="MedSegDiff", defaults=defaults),
    )
