"""cm from Python. Keyword `flags` are the scripts'; under a launcher, all ranks must call."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cm import dist_util, log, storage
from cm.checkpoints import loading
from cm.checkpoints.options import ClassifierSource, Source
from cm.commands import models
from cm.commands import train as training
from cm.diffusion import editing
from cm.diffusion.model import Model, NetworkFactory
from cm.diffusion.options import Edit, Guidance, Solver, Spec
from cm.errors import UserError
from cm.flags import spell
from cm.generation import outputs
from cm.generation.draw import draw, labelled, labels_for
from cm.generation.over_ranks import default_batch, map_over_ranks
from cm.methods.base import Objective, OwnObjective
from cm.networks.options import Runtime
from cm.planning import sample_plan
from cm.planning.facts import TrainCommand
from cm.planning.options import GROUPS
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.training import run

Label = str | int | Sequence[str | int] | None


def load(
    path: str | os.PathLike[str] = "", *, network: NetworkFactory | None = None, **flags: Any
) -> Model:
    """A frozen model on this rank's device, from a file, run folder, diffusers folder or Hub name.

    Without a path, the newest run in ./runs. `network` is the class that `train` was given.
    """
    settings = _settings((Source, Spec, Runtime), {"model_path": path, **flags})
    found = models.named(settings)
    models.report(settings, found.spec, Usage())
    return loading.for_inference(found, settings.build(Runtime), network)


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
    settings, spec = _settings((Solver, Guidance, ClassifierSource), flags), model.spec
    models.check_generator(spec, "This")
    if count < 1 or (batch_size or 1) < 1:
        raise UserError("count and batch_size must be at least 1.")
    plan = sample_plan.sampling(settings, spec)
    guided = models.guided(settings, plan, model, Runtime())
    plan.usage.report(settings)
    labels = labels_for((guided.classifier or model).spec, _names(label), seed, range(count))

    def work(ids: range) -> Tensor:
        return draw(guided, plan.solver, seed, ids, labelled(labels).in_turn(ids)).cpu()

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
    settings, spec = Settings.typed((Edit,), {"task": task, **flags}), model.spec
    options, usage = sample_plan.edit(settings, spec)
    usage.report(settings)
    if mask is not None and "mask" in usage.idle:
        log.notice(f"mask has no effect {usage.idle['mask']}.")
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
    cond = labelled(labels).to(model.device)
    repaint = None if mask is None else mask.bool().to(model.device)
    return editing.edit(model, x, options, range(len(x)), cond, repaint).cpu()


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
    settings = _settings(GROUPS, flags)
    if data is not None and settings["data_dir"]:
        raise UserError("Give data or data_dir, not both.")
    command = TrainCommand(
        "image_train",
        recipe=None if objective is None else partial(OwnObjective, objective),
        own_network=network is not None,
        has_demo=data is None,
    )
    open_data = training.pictures if data is None else partial(training.own_items, data)
    return run.train(settings, command, open_data, network)


def save_grid(images: Tensor, path: str | os.PathLike[str]) -> None:
    """Write [B, C, H, W] images in [-1, 1] as one PNG."""
    dist_util.from_rank0(
        lambda: outputs.write_grid(storage.absolute(os.fspath(path)), outputs.to_bytes(images))
    )


def _settings(groups: Sequence[type], values: dict[str, Any]) -> Settings:
    settings = Settings.typed(groups, {n: v for n, v in values.items() if v is not None})
    dist_util.setup_dist(settings["gpus"] if "gpus" in settings.known else ())
    return settings


def _names(label: Label) -> list[str]:
    if label is None:
        return []
    return [str(label)] if isinstance(label, str | int) else list(map(str, label))
