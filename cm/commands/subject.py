"""The subject_train command. On a model without text, it is DreamBooth with a label for a token."""

from dataclasses import replace

import numpy as np

from cm import log, storage
from cm.checkpoints import loading
from cm.checkpoints.weights import Weights
from cm.commands import dreambooth, own_samples
from cm.data.containers.base import Source
from cm.data.images import Images, survey
from cm.data.mirror import Mirror
from cm.data.options import Data
from cm.data.sources import open_source
from cm.data.subject import PRIOR, Subject
from cm.diffusion.options import Solver, Spec
from cm.errors import UserError
from cm.generation.draw import label_index, labels_for
from cm.networks.options import Runtime
from cm.planning import diffusers_flags, dreambooth_flags
from cm.planning.facts import TrainCommand
from cm.planning.foreign_options import DreamboothScript
from cm.planning.options import SubjectTuning
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.purposes import Purpose
from cm.training.materials import DataRequest, TrainingData
from cm.training.run import train

_DEFAULTS = {"total_training_steps": 400, "global_batch_size": 16, "pretrain_steps": 0}
_OF_TEXT = ("token_only", "class_prompt", "with_prior_preservation", "sample_batch_size")


def run(settings: Settings) -> None:
    settings = diffusers_flags.restated(dreambooth_flags.restated(settings))
    command = TrainCommand("subject_train", new_folder=dreambooth_flags.new_folder(settings))
    train(settings, command, _subject_and_prior)


def _subject_and_prior(request: DataRequest) -> TrainingData:
    settings, base = request.settings, request.base
    options = settings.build(SubjectTuning)
    if base is not None and base.spec.text_encoder:
        return dreambooth.subject_and_prior(request, _DEFAULTS)
    if options.instance_prompt:
        raise UserError(
            "--instance_prompt needs a model that reads text. Give one as "
            "--pretrained_model_name_or_path, or give --token and --class_word."
        )
    if base is None or not (settings["data_dir"] and options.token and options.class_word):
        raise UserError(
            "Give --actual_resume MODEL, --data_root PICTURES, --token NAME and --class_word CLASS."
        )
    if base.spec.cond_channels or base.spec.pool:
        raise UserError(f"{base.path} is not an image generator. Give another --actual_resume.")
    names = base.spec.labels if request.resumed else _with_token(base.spec, options)
    named = replace(base.spec, class_names=names, num_classes=len(names))
    word = label_index(named, options.class_word)
    channels = settings["channels"] or base.spec.channels
    data = replace(settings.build(Data), channels=channels, num_classes=None)

    def opened(path: str, flag: str) -> Source:
        return open_source(path, flag, split=data.split, trained_on=request.fingerprint)

    def pictures(source: Source, labels: np.ndarray | int) -> Images:
        classes = names, np.full(len(source), labels)
        return Images(source, data, settings["image_size"], survey(source), classes)

    subject = pictures(opened(settings["data_dir"], "--data_root"), len(names) - 1)
    usage = Usage((Data, SubjectTuning, DreamboothScript)) | diffusers_flags.without_text()
    usage = usage.without(_OF_TEXT, "on a model without text")
    usage = usage.without(["split"], "on data without splits", when=not subject.source.has_splits)
    usage = usage.without(["class_cond", "labels", "num_classes"], "on a subject")
    prior, drawn = None, ""
    if not options.prior_loss_weight:
        usage = usage.without(["reg_data_root", "num_class_images"], "with --prior_loss_weight 0")
    elif options.reg_data_root:
        usage = usage.without(["num_class_images"], "beside --reg_data_root")
        prior = pictures(opened(options.reg_data_root, "--reg_data_root"), word)
    else:
        mirror = Mirror()
        if request.resumed:
            drawn = storage.join(storage.split(base.path)[0], PRIOR)
        else:
            drawn = _draw_prior(settings, base, word, mirror)
        stack = open_source(drawn, "The run's prior,", mirror, trained_on=request.fingerprint)
        labels = stack.stated.values
        prior = pictures(stack, word if labels is None else labels)
    return TrainingData(
        Subject(subject, prior, (1, options.prior_loss_weight), drawn),
        usage,
        _DEFAULTS,
        reference=settings["data_dir"],
        relatives={options.token: names[word]},
    )


def _with_token(spec: Spec, options: SubjectTuning) -> tuple[str, ...]:
    """An unconditional model gains the class as well, as a label that changes nothing at first."""
    names = spec.labels or (options.class_word,)
    if options.token in names or "," in options.token:
        raise UserError(
            f"--token {options.token} is a class already, or has a comma. Choose another name."
        )
    return (*names, options.token)


def _draw_prior(settings: Settings, base: Weights, word: int, mirror: Mirror) -> str:
    """Half of the pictures show the subject's class; the rest keep the other classes in place."""
    spec, count, seed = base.spec, settings["num_class_images"], settings["seed"]
    own_samples.check_room(spec, count, "Lower --num_class_images.")
    model = loading.for_inference(base, replace(settings.build(Runtime), compile=False))
    labels = labels_for(spec, (), seed, range(count))
    if labels is not None:
        labels[::2] = word
    solver = Solver(steps=2 if spec.kind == "consistency" else None)
    log.say(f"drawing {count} pictures for prior preservation")
    return own_samples.draw_npz(model, solver, seed, count, labels, mirror, PRIOR, Purpose.PRIOR)
