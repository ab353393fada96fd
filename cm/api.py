"""cm from Python. Keyword `flags` are the scripts'; under a launcher, all ranks must call."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cm import dist_util, storage
from cm.checkpoints import loading
from cm.checkpoints.options import ClassifierSource, Source
from cm.commands import train as training
from cm.data.adapter import Adapter
from cm.data.options import Data
from cm.diffusion import editing
from cm.diffusion.model import Model, NetworkFactory
from cm.diffusion.options import Edit, Guidance, Solver, Spec
from cm.errors import UserError
from cm.flags import Flags, spell
from cm.generation import outputs, setup
from cm.generation.draw import draw, labels_for
from cm.generation.over_ranks import default_batch, map_over_ranks
from cm.methods.base import Objective
from cm.networks.options import Runtime
from cm.planning.options import GROUPS
from cm.rng import upload
from cm.training import run
from cm.training.job import Context, TrainCommand

Label = str | int | Sequence[str | int] | None


def load(
    path: str | os.PathLike[str] = "", *, network: NetworkFactory | None = None, **flags: Any
) -> Model:
    """A frozen model on this rank's device, from a file, run folder, diffusers folder or Hub name.

    Without a path, the newest run in ./runs. `network` is the class that `train` was given.
    """
    parsed = _flags((Source, Spec, Runtime), {"model_path": path, **flags})
    return loading.for_inference(loading.load_named(parsed), parsed.build(Runtime), network)


@dist_util.noting_failure()
def sample(
    model: Model,
    count: int = 16,
    *,
    label: Label = None,
    seed: int = 42,
    batch_size: int | None = None,
    **flags: Any,
) -> Tensor:
    """[count, C, H, W] in [-1, 1], on the CPU. `label`: class names or indices, used in turn."""
    parsed, spec = _flags((Solver, Guidance, ClassifierSource), flags), model.spec
    setup.check_generator(spec, "This")
    if count < 1 or (batch_size or 1) < 1:
        raise UserError("count and batch_size must be at least 1.")
    plan, guided = setup.plan_for(parsed, spec), setup.guided(parsed, model, Runtime())
    labels = labels_for((guided.classifier or model).spec, _names(label), seed, range(count))

    def work(ids: range) -> Tensor:
        return draw(
            guided, plan, seed, ids, None if labels is None else labels[ids.start : ids.stop]
        ).cpu()

    parts = list(map_over_ranks(count, batch_size or default_batch(spec, model.device), work))
    return dist_util.from_rank0(lambda: torch.cat(parts))


def edit(
    model: Model,
    images: Tensor,
    task: str,
    *,
    mask: Tensor | None = None,
    label: Label = None,
    **flags: Any,
) -> Tensor:
    """Edit [B, C, H, W] images in [-1, 1], at the model's size; the result is on the CPU.

    `mask` is true where inpainting repaints. Interpolation runs between consecutive images.
    """
    options, spec = Flags((Edit,), {"task": task, **flags}).build(Edit), model.spec
    if images.shape[1:] != spec.shape or not images.is_floating_point() or images.abs().max() > 8:
        raise UserError(
            f"Give float images in [-1, 1] of shape [B, {spell(spec.shape)}], not "
            f"{list(images.shape)}."
        )
    if spec.num_classes and label is None and not spec.label_dropout:
        raise UserError(
            f"This model needs the pictures' class. Give label={spec.labels[0]!r} or another."
        )
    x = images.float().to(model.device)
    x = torch.stack([x[:-1], x[1:]], 1) if task == "interpolate" else x
    labels = None if label is None else labels_for(spec, _names(label), 0, range(len(x)))
    y = None if labels is None else upload(labels, model.device)
    repaint = None if mask is None else mask.bool().to(model.device)
    return editing.edit(model, x, options, range(len(x)), y, repaint).cpu()


@dist_util.noting_failure()
def train(
    *,
    data: Any = None,
    network: NetworkFactory | None = None,
    objective: Callable[[Model], Objective] | None = None,
    **flags: Any,
) -> str:
    """Train as image_train does, and return the run's folder.

    `data` has a length, and items that are [C, H, W] floats in [-1, 1] or (image, label).
    `network` maps a Spec to a module with `forward(x, t, y)`; `objective` a Model to an Objective.
    """
    parsed = _flags(GROUPS, flags)
    if data is not None and parsed["data_dir"]:
        raise UserError("Give data or data_dir, not both.")

    def own(context: Context) -> Adapter:
        dataset = Adapter(data, parsed.build(Data))
        if parsed.given.get("image_size", size := dataset.traits["image_size"]) != size:
            raise UserError(
                f"image_size is {parsed['image_size']}, but the data's is {size}. Drop it."
            )
        unused = ["labels", "channels", "num_classes", "random_crop", "skip_unreadable"]
        parsed.without_effect(unused, "on your own data set")
        return dataset

    dataset = training.images if data is None else own
    return run.train(
        parsed,
        TrainCommand(
            "image_train", dataset, objective=objective, network=network, has_demo=data is None
        ),
    )


def save_grid(images: Tensor, path: str | os.PathLike[str]) -> None:
    """Write [B, C, H, W] images in [-1, 1] as one PNG."""
    dist_util.from_rank0(
        lambda: outputs.write_grid(storage.absolute(os.fspath(path)), outputs.to_bytes(images))
    )


def _flags(groups: Sequence[type], values: dict[str, Any]) -> Flags:
    flags = Flags(groups, {name: value for name, value in values.items() if value is not None})
    gpus = flags["gpus"] if "gpus" in flags.known else ()
    dist_util.setup_dist(gpus)
    flags.notice_inert()
    return flags


def _names(label: Label) -> list[str]:
    if label is None:
        return []
    return [str(label)] if isinstance(label, str | int) else list(map(str, label))
