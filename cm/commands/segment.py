"""The segmentation_sample command."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from cm import dist_util, log, rng, storage, tables
from cm.checkpoints import loading
from cm.commands import models
from cm.data import cases as layouts
from cm.data import decode, scans
from cm.data.cases import Case
from cm.data.mirror import Mirror
from cm.data.options import Scans
from cm.diffusion.condition import Condition
from cm.diffusion.guidance import Guided
from cm.diffusion.options import Spec
from cm.diffusion.samplers import Plan
from cm.errors import UserError
from cm.generation import mask_files, outputs
from cm.generation.draw import draw
from cm.generation.options import Output, Segmenting
from cm.generation.over_ranks import batch_for
from cm.metrics import overlap
from cm.networks.options import Runtime
from cm.planning import sample_plan
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.purposes import SCORE_COLUMNS

FORMAT_VERSION = 1
_STEPS = 10
_REPORT_SECONDS = 10
Scores = dict[int, dict[str, float]]


@dataclass(frozen=True)
class Segmenter:
    guided: Guided
    plan: Plan
    options: Segmenting
    batch_size: int

    def members(self, images: Sequence[NDArray[Any]], names: Sequence[str]) -> Iterator[Tensor]:
        """For each [H, W, C] image, its [ensemble, channels, h, w] samples at the model's size.

        Noise is keyed by the name, so a result does not depend on what else is in the folder.
        """
        spec, members = self.guided.model.spec, self.options.num_ensemble
        each = max(1, self.batch_size // members)
        for start in range(0, len(images), each):
            fitted = [
                scans.fit_image(
                    decode.with_channels(image, spec.cond_channels, name), spec.image_size
                )
                for image, name in zip(images[start : start + each], names[start:], strict=False)
            ]
            x = torch.from_numpy(np.stack(fitted)).repeat_interleave(members, 0)
            ids = [
                rng.derive(m, name) for name in names[start : start + each] for m in range(members)
            ]
            parts = [
                draw(
                    self.guided,
                    self.plan,
                    self.options.seed,
                    ids[i : i + self.batch_size],
                    Condition(image=part),
                )
                for i, part in zip(
                    range(0, len(x), self.batch_size), x.split(self.batch_size), strict=True
                )
            ]
            yield from torch.cat(parts).cpu().split(members)


def vote(
    members: Tensor, spec: Spec, size: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Labels and uncertainty at `size`. Scores are resized, never labels."""
    if not bool(members.isfinite().all()):
        raise UserError("The model's output is not finite. Try --precision fp32.")
    scores = torch.cat([-members, members], 1) if spec.channels == 1 else members
    votes = F.one_hot(scores.argmax(1), scores.shape[1]).float().mean(0).permute(2, 0, 1)
    mean, votes = F.interpolate(torch.stack([scores.mean(0), votes]), tuple(size), mode="bilinear")
    entropy = -torch.xlogy(votes, votes).sum(0) / np.log(len(votes))
    labels = np.array(spec.mask_values, np.int32)[mean.argmax(0).numpy()]
    return labels, (255 * entropy).round().clamp(0, 255).to(torch.uint8).numpy()


def run(settings: Settings) -> None:
    options, output = settings.build(Segmenting), settings.build(Output)
    if not options.data_dir:
        raise UserError("Give the images to segment as --data_dir.")
    found = models.named(settings, ("segmentation_train",))
    spec = found.spec
    if not spec.mask_values:
        raise UserError(
            f"{found.path} is not a segmentation model. Train one with segmentation_train."
        )
    own_steps = settings["timestep_respacing"] or settings["sampler"] == "ddpm"
    if spec.kind == "diffusion" and not own_steps:
        settings = settings.then("command", {"steps": _STEPS})
    plan, usage = sample_plan.solver(settings, spec)
    usage |= Usage((Segmenting, Scans, Output))
    usage = usage.without(["binary_masks"], "here: the model's training decides it")
    models.report(settings, spec, usage)
    reader = scans.Reader(storage.absolute(options.data_dir), Mirror())
    cases = dist_util.from_rank0(lambda: layouts.find(reader.folder, settings["data_name"], False))
    guided = Guided(loading.for_inference(found, settings.build(Runtime)))
    batch_size = batch_for(
        spec, dist_util.dev(), output.batch_size, len(cases) * options.num_ensemble
    )
    segmenter = Segmenter(guided, plan, options, batch_size)
    folder = outputs.choose_folder(output.out_dir, found.path, "segmentation")
    if folder == reader.folder:
        raise UserError(
            "--out_dir is the data's folder, whose masks would be overwritten. Choose another."
        )
    dist_util.from_rank0(lambda: mask_files.check(folder, cases, reader))
    log.say(
        f"segmenting {len(cases)} cases: {options.num_ensemble} samples of {plan.calls} network "
        "call(s) each"
    )

    mine = cases[dist_util.rank() :: dist_util.world_size()]
    group = (
        1
        if any(case.is_volume for case in cases)
        else max(1, segmenter.batch_size // options.num_ensemble)
    )
    scores: dict[str, Scores] = {}
    began = reported = time.monotonic()
    for start in range(0, len(mine), group):
        scores |= _segment(mine[start : start + group], segmenter, reader, folder)
        done = min(len(cases), (start + group) * dist_util.world_size())
        if (now := time.monotonic()) - reported > _REPORT_SECONDS or start + group >= len(mine):
            reported, rate = now, done / (now - began)
            left = log.duration((len(cases) - done) / rate)
            log.say(f"{done}/{len(cases)} cases, {rate:.3g} cases/s, {left} left")
    scores = dict(sorted(item for part in dist_util.gather(scores) for item in part.items()))
    if scores:
        _report(scores, len(cases), folder)
    log.say(f"wrote masks, uncertainty maps and overlays to {folder}")


def _segment(
    cases: Sequence[Case], segmenter: Segmenter, reader: scans.Reader, folder: str
) -> dict[str, Scores]:
    spec = segmenter.guided.model.spec
    stacks = [reader.image(case) for case in cases]
    names = [
        f"{case.name}/{i}"
        for case, stack in zip(cases, stacks, strict=True)
        for i in range(len(stack))
    ]
    members = segmenter.members([image for stack in stacks for image in stack], names)
    scores = {}
    for case, stack in zip(cases, stacks, strict=True):
        votes = [vote(next(members), spec, stack.shape[1:3]) for _ in stack]
        labels, uncertainty = (np.stack(part) for part in zip(*votes, strict=True))
        mask_files.write(folder, case, reader, spec, stack, labels, uncertainty)
        if case.mask is not None:
            true = reader.mask(case, stack.shape, spec.mask_mode == "binary").labels
            if foreign := sorted(set(np.unique(true).tolist()) - set(spec.mask_values)):
                raise UserError(
                    f"{reader.where(case.mask)} has the value {foreign[0]}, but the model "
                    f"knows only {', '.join(map(str, spec.mask_values))}. Save the masks so."
                )
            values = spec.mask_values[1:]  # the lowest is the background
            counts = overlap.counts(labels, true, values).tolist()
            scores[case.name] = {v: overlap.scores(*c) for v, c in zip(values, counts, strict=True)}
    return scores


def _report(scores: dict[str, Scores], count: int, folder: str) -> None:
    rows = [
        (name, label, one["dice"], one["iou"])
        for name, case in scores.items()
        for label, one in case.items()
    ]
    storage.write(
        storage.join(folder, "scores.csv"), tables.text_of([SCORE_COLUMNS, *rows]).encode()
    )
    labels = {
        label: {key: float(np.mean([case[label][key] for case in scores.values()])) for key in one}
        for label, one in next(iter(scores.values())).items()
    }
    means = {key: float(np.mean([one[key] for one in labels.values()])) for key in ("dice", "iou")}
    record = {"format_version": FORMAT_VERSION, **means, "labels": labels, "cases": scores}
    storage.write(storage.join(folder, "scores.json"), json.dumps(record, indent=2).encode())
    for label, one in labels.items():
        log.say(f"label {label}: Dice {one['dice']:.4f}, IoU {one['iou']:.4f}")
    log.say(
        f"mean Dice {means['dice']:.4f}, mean IoU {means['iou']:.4f}, "
        f"over the {len(scores)} of {count} cases that have a mask"
    )
