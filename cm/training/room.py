"""Refuses a run that cannot fit in memory, before its network or a batch is made."""

import math
from contextlib import suppress

import torch

from cm import dist_util, limits
from cm.checkpoints import stored
from cm.diffusion.model import Model, skeleton
from cm.generation.over_ranks import device_memory, least_bytes
from cm.networks.table import driver_of
from cm.planning.train_plan import TrainPlan
from cm.training import memory
from cm.training.materials import Materials

_SMALLER = "--dry_run shows what a run needs."
_MOST_COPIES = 50  # of the weights; a stage holds about 12, and leaves the rest to activations


def check(plan: TrainPlan, materials: Materials) -> None:
    """By lower bounds, so that no run that could work is refused. All ranks must call."""
    spec, ranks = plan.spec, dist_util.world_size()
    stored.check(spec)  # or its checkpoints could not be loaded
    host = min(dist_util.all_gather(limits.host_memory()))
    room = min(dist_util.all_gather(device_memory(dist_util.dev())))
    batch = max(math.ceil(plan.batch(stage) / ranks) for stage in plan.stages)
    loaded = 3 * 4 * batch * math.prod(spec.shape)  # the loader works two batches ahead
    mend = "Lower --global_batch_size or --image_size."
    limits.check_memory(loaded, host, f"Loading {batch:,} images for each step", mend)
    if not driver_of(spec.network).built_in:
        return
    count = sum(param.numel() for param in skeleton(spec).parameters())
    copies = 3 if ranks == 1 else 2  # weights, gradients, and a moment unless the ranks share it
    shards = ranks if plan.optimization.shard_model else 1
    mend = f"Choose a smaller network; {_SMALLER}"
    limits.check_memory(4 * copies * count // shards, room, f"Training {count:,} parameters", mend)

    # With --microbatch auto, the search will come down to one image if it must.
    stage = plan.stages[0]
    size = 1 if plan.run.microbatch == "auto" else memory.microbatch(plan, materials, stage, ranks)
    needed = size * least_bytes(spec)
    # A full GPU gives a message at once, but a full host kills the job. There, a run that may come
    # near the limit is worth the second or two that an exact count takes.
    if dist_util.dev().type == "cpu" and needed <= room < 200 * needed + 40 * count:
        with suppress(NotImplementedError, RuntimeError):  # a user's objective may need real data
            peak = memory.estimate(plan, materials, stage, size, ranks).peak
            needed = int(0.8 * peak)
    mend = f"Use --microbatch auto, or a smaller --image_size or network; {_SMALLER}"
    limits.check_memory(needed, room, f"A training pass over {size:,} image(s)", mend)


def holds_one_picture(plan: TrainPlan, materials: Materials) -> bool:
    """Whether Stable Diffusion's pass over one picture is forecast to fit. All ranks must call."""
    room = min(dist_util.all_gather(memory.capacity()))
    weights = sum(param.nbytes for param in Model(plan.spec).parameters())
    if _MOST_COPIES * weights < room:  # counting takes seconds, which only a large network is worth
        return True
    ranks = plan.run.dry_run_ranks or dist_util.world_size()
    return memory.estimate(plan, materials, plan.stages[-1], 1, ranks).peak <= room


def holds_last_stage(plan: TrainPlan, materials: Materials) -> bool:
    """Whether its forecast fits the memory, with the networks that it adds. All ranks must call."""
    stage, ranks = plan.stages[-1], plan.run.dry_run_ranks or dist_util.world_size()
    room, fits = min(dist_util.all_gather(memory.capacity())), True
    with suppress(Exception):  # a user's network may need real data, and then raise anything
        # Counting takes seconds, which only a large network is worth.
        if _MOST_COPIES * _weight_bytes(plan, materials) > room:
            auto = plan.run.microbatch == "auto"
            size = 1 if auto else memory.microbatch(plan, materials, stage, ranks)
            fits = memory.estimate(plan, materials, stage, size, ranks).peak <= room
    return all(dist_util.all_gather(fits))


def _weight_bytes(plan: TrainPlan, materials: Materials) -> int:
    if driver_of(plan.spec.network).built_in:
        return sum(param.nbytes for param in skeleton(plan.spec).parameters())
    with torch.device("meta"):
        return sum(param.nbytes for param in Model(plan.spec, materials.network).parameters())
