"""The segmentation_train command: which patches, windows and defaults suit the scans."""

import itertools
import math
from typing import Any

from cm import log
from cm.data.options import Data, MaskTraining, Scans
from cm.data.segmentation import intensities
from cm.data.segmentation.dataset import Masks
from cm.data.segmentation.intensities import STRETCHED
from cm.data.segmentation.layouts import isic
from cm.data.segmentation.legends import BINARY
from cm.data.segmentation.survey import Survey
from cm.diffusion.options import Spec
from cm.errors import UserError
from cm.flags import Size, flags_of
from cm.generation.validation import HeldOut
from cm.metrics.options import Features
from cm.networks.medsegdiff import VERSION_1
from cm.planning import precedence
from cm.planning.facts import TrainCommand
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.training.materials import DataRequest, TrainingData
from cm.training.run import train

_DEFAULTS = {
    "global_batch_size": 8,
    # At low noise a mask can be read off its noisy self, and the image would be ignored.
    "sigma_data": 1.0, "sigma_log_mean": 1.5, "sigma_log_std": 1.5,
    # Tuning needs the low levels as an anchor, and has little to change: at the usual rate and
    # without them, it forgets the task.
    "tune_log_mean": 0.5, "tune_log_std": 2.5, "tune_lr_scale": 0.1, "sigma_mid": 10,
}  # fmt: skip
_ON_PATCHES = {"patches": True, "augment": True}
_SMALL = 64  # slices of this side go whole, and on a CPU so large is a patch
_LARGEST_ON_CPU, _LARGEST_ON_GPU = 128, 256
_VALIDATIONS = 10


def run(settings: Settings) -> None:
    command = TrainCommand(
        "segmentation_train",
        family_on_signs="MedSegDiff",
        defaults={"training_mode": "edm", "distill": False},
    )
    train(settings, command, _masks)


def _masks(request: DataRequest) -> TrainingData:
    settings = request.settings
    data, options = settings.build(Data), settings.build(MaskTraining)
    _check(request, data, options)
    base = request.base.spec if request.base else None
    merges = base is not None and base.mask_mode == BINARY and _is_same_task(request)
    scans = settings.then(precedence.BASE, {"binary_masks": merges}).build(Scans)
    survey = Survey(data.data_dir, scans, data.channels, request.fingerprint)
    spec = _spec(request, survey, options)
    augments = spec.mask_patches if options.augment is None else options.augment
    masks = Masks(survey, spec, data.random_flip, augments)
    if not settings["dry_run"]:
        masks.check_room()

    # A mask is nearly decided by its image, so it needs far less training than a picture does.
    defaults = _DEFAULTS | {"total_training_steps": min(20000, max(1500, 5 * len(masks)))}
    defaults |= {"binary_masks": merges, **(_ON_PATCHES if spec.mask_patches else {})}
    held_out = None
    if options.val_data_dir:
        held_out = HeldOut(options.val_data_dir, settings["data_name"], survey, spec)

    def by_length(steps: int) -> dict[str, int]:
        interval = math.ceil(steps / _VALIDATIONS) or settings["save_interval"]
        return {"eval_interval": interval} if options.val_data_dir else {}

    usage = (
        Usage((Data, Scans, MaskTraining))
        .without(["labels", "num_classes", "split", "cache_encodings"], "on segmentation")
        .without(["eval_samples", "eval_reference", *flags_of(Features)], "on segmentation")
        .without(["dpm_solver"], "in training")
        .without(["val_data_dir"], "with --eval_interval -1", when=_never_validates(settings))
    )
    return TrainingData(masks, usage, defaults, held_out=held_out, by_length=by_length)


def _never_validates(settings: Settings) -> bool:
    return settings.given.get("eval_interval", 1) < 0


def _check(request: DataRequest, data: Data, options: MaskTraining) -> None:
    if not data.data_dir:
        raise UserError("Give the folder of images and masks as --data_dir.")
    if data.class_cond or data.random_crop or data.skip_unreadable:
        raise UserError(
            "Segmentation takes no --class_cond, --random_crop or --skip_unreadable. Drop it."
        )
    if request.settings["eval_interval"] > 0 and not options.val_data_dir:
        raise UserError("--eval_interval needs held-out images and masks. Give --val_data_dir.")
    if request.network.unit_range and request.settings["version"] != "new":
        raise UserError(f"--version {request.settings['version']} {VERSION_1}")
    intensities.parsed(options.ct_window)


def _spec(request: DataRequest, survey: Survey, options: MaskTraining) -> Spec:
    """Enough of the model's to make its examples."""
    settings, base = request.settings, request.base.spec if request.base else None
    is_cut = _is_cut(settings, survey, options, base)
    size, usual = _size(request, survey, is_cut), survey.usual_size
    if is_cut:
        log.say(f"training on patches of {size}, at the data's own resolution")
    elif options.patches is None and math.prod(usual) > math.prod(size):
        log.notice(f"slices of {usual} are shrunk to {size}; --patches True keeps their detail.")
    traits = survey.traits | _inherited(request, survey)
    if "scan_windows" not in traits:
        traits["scan_windows"] = _windows(survey, options)
    traits["mask_odds"] = base.mask_odds if base else is_cut and not request.network.unit_range
    network = base.network if base else settings["network"]
    return Spec(**traits, image_size=size, mask_patches=is_cut, network=network)


def _inherited(request: DataRequest, survey: Survey) -> dict[str, Any]:
    """A run that goes on from a model feeds it as it was fed, unless a flag says otherwise."""
    if request.base is None:
        return {}
    base, given, traits = request.base.spec, request.settings.given, {}
    is_same_task = _is_same_task(request)
    has_scale = base.cond_channels == survey.channels and (base.scan_windows or base.raw_volumes)
    if (is_same_task or has_scale) and given.get("ct_window", "auto") == "auto":
        traits = {name: getattr(base, name) for name in ("scan_windows", "raw_volumes")}
    if is_same_task and not given.get("background") and base.mask_mode != BINARY:
        traits["mask_background"] = base.mask_background
    return traits


def _is_same_task(request: DataRequest) -> bool:
    """As the model that it starts from: a run resumes or distils that, unless it fine-tunes it."""
    return request.resumed or not request.settings["init_from"]


def _is_cut(settings: Settings, survey: Survey, options: MaskTraining, base: Spec | None) -> bool:
    """By itself, --image_size is the size to shrink to, as in MedSegDiff."""
    if options.patches is not None:
        return options.patches
    if base is not None and base.mask_values:
        return base.mask_patches
    # A dermoscope's photograph shows one lesion, which is far larger than any patch.
    if "image_size" in settings or all(isic.is_photograph(case.name) for case in survey.cases):
        return False
    return any(max(shape[1:3]) > _SMALL for shape in survey.shapes)


def _size(request: DataRequest, survey: Survey, is_cut: bool) -> Size:
    if "image_size" in request.settings:
        return Size(*request.settings["image_size"])
    unit = math.lcm(8, request.network.size_unit(request.settings.values()) or 1)
    on_cpu = _SMALL if is_cut else _LARGEST_ON_CPU
    largest = _LARGEST_ON_GPU if request.on_gpu else on_cpu
    side = unit * math.ceil(min(max(survey.usual_size), largest) / unit)
    return Size(side, side)


def _windows(survey: Survey, options: MaskTraining) -> tuple[float, ...]:
    stated = intensities.parsed(options.ct_window)
    windows = [STRETCHED] if stated == STRETCHED else survey.ct_windows(stated)
    if set(windows) == {STRETCHED}:
        return ()
    for channel, (low, high) in enumerate(windows):
        if low < high and stated is None:
            log.say(
                f"channel {channel} is CT, and every scan gets the window {low:g} to {high:g}; "
                "--ct_window sets another"
            )
    return tuple(itertools.chain(*windows))
