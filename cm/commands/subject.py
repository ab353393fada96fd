"""The subject_train command: DreamBooth (Ruiz et al. 2023) with a label for a token."""

from dataclasses import replace

import numpy as np

from cm import dist_util, log, storage
from cm.checkpoints import loading
from cm.checkpoints.weights import Weights
from cm.data.dataset import Dataset
from cm.data.images import Images, survey
from cm.data.mirror import Mirror
from cm.data.options import Data
from cm.data.sources import Source, Stack, open_source
from cm.data.subject import PRIOR, Subject
from cm.diffusion import plans
from cm.diffusion.guidance import Guided
from cm.diffusion.options import Solver, Spec
from cm.errors import UserError
from cm.flags import Flags
from cm.generation import outputs
from cm.generation.draw import draw, label_index, labels_for
from cm.generation.over_ranks import default_batch, map_over_ranks
from cm.networks.options import Runtime
from cm.planning.options import SubjectTuning
from cm.training.job import Context, TrainCommand
from cm.training.run import train

_DEFAULTS = {"total_training_steps": 400, "global_batch_size": 16, "pretrain_steps": 0}


def run(flags: Flags) -> None:
    relatives: dict[str, str] = {}

    def dataset(context: Context) -> Dataset:
        options, base = flags.build(SubjectTuning), context.base
        if base is None or not (flags["data_dir"] and options.token and options.class_word):
            raise UserError(
                "Give --actual_resume MODEL, --data_root PICTURES, --token NAME and "
                "--class_word CLASS."
            )
        if base.spec.cond_channels or base.spec.pool:
            raise UserError(f"{base.path} is not an image generator. Give another --actual_resume.")
        flags.without_effect(["class_cond", "labels", "num_classes"], "on a subject")
        names = base.spec.labels if context.resumed else _with_token(base.spec, options)
        named = replace(base.spec, class_names=names, num_classes=len(names))
        word = label_index(named, options.class_word)
        relatives[options.token] = names[word]
        data = replace(
            flags.build(Data), channels=flags["channels"] or base.spec.channels, num_classes=None
        )

        def pictures(source: Source, labels: np.ndarray) -> Images:
            return Images(source, data, flags["image_size"], survey(source), (names, labels))

        source = open_source(flags["data_dir"], "--data_root")
        subject = pictures(source, np.full(len(source), len(names) - 1))
        if not options.prior_loss_weight:
            flags.without_effect(
                ["reg_data_root", "num_class_images"], "with --prior_loss_weight 0"
            )
            return Subject(subject, None, 0.0)
        if options.reg_data_root:
            flags.without_effect(["num_class_images"], "beside --reg_data_root")
            source = open_source(options.reg_data_root, "--reg_data_root")
            return Subject(
                subject, pictures(source, np.full(len(source), word)), options.prior_loss_weight
            )
        mirror = Mirror()
        if context.resumed:
            path = storage.join(storage.split(base.path)[0], PRIOR)
        else:
            path = _draw_prior(flags, base, word, mirror)
        stack = open_source(path, "The run's prior,", mirror)
        assert isinstance(stack, Stack)
        labels = stack.arrays.labels(len(stack))
        prior = pictures(stack, np.full(len(stack), word) if labels is None else labels)
        return Subject(subject, prior, options.prior_loss_weight, drawn=path)

    train(flags, TrainCommand("subject_train", dataset, defaults=_DEFAULTS, relatives=relatives))


def _with_token(spec: Spec, options: SubjectTuning) -> tuple[str, ...]:
    """An unconditional model gains the class as well, as a label that changes nothing at first."""
    names = spec.labels or (options.class_word,)
    if options.token in names or "," in options.token:
        raise UserError(
            f"--token {options.token} is a class already, or has a comma. Choose another name."
        )
    return (*names, options.token)


def _draw_prior(flags: Flags, base: Weights, word: int, mirror: Mirror) -> str:
    """Half of the pictures show the subject's class; the rest keep the other classes in place."""
    spec, count, seed = base.spec, flags["num_class_images"], flags["seed"]
    guided = Guided(loading.for_inference(base, replace(flags.build(Runtime), compile=False)))
    labels = labels_for(spec, (), seed, range(count))
    if labels is not None:
        labels[::2] = word
    plan = plans.plan(spec, Solver(steps=2 if spec.kind == "consistency" else None))
    log.say(f"drawing {count} pictures for prior preservation")

    def work(ids: range) -> outputs.Bytes:
        y = None if labels is None else labels[ids.start : ids.stop]
        return outputs.to_bytes(draw(guided, plan, seed, ids, y), rounded=True)

    chunks = list(map_over_ranks(count, default_batch(spec, dist_util.dev()), work, "images"))
    images = dist_util.from_rank0(lambda: np.concatenate(chunks))

    def write(path: str) -> None:
        with storage.writing(path) as file:
            outputs.write_npz(file, images.shape, [images], labels)

    return mirror.made(PRIOR, write)
