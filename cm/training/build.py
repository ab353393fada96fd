"""Builds a job's model, and each stage's objective around it."""

from dataclasses import replace

import torch

from cm import rng
from cm.checkpoints.finetune import transplant
from cm.checkpoints.weights import Weights
from cm.diffusion.model import Model
from cm.methods.base import Helpers, Objective, Stage
from cm.networks.runtime import compile_network, store_in_compute_type
from cm.training.job import Job


def first_model(job: Job, device: torch.device) -> Model:
    if job.base is not None and (job.saved or not job.run.init_from):
        return replace(job.base, spec=job.spec).model(device, job.task.network)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(rng.derive(job.run.seed, "weights"))
        model = Model(job.spec, job.task.network)
    if job.base is not None:
        transplant(job.base, model, job.task.relatives)
    return model.to(device)


def helper(job: Job, found: Weights, device: torch.device) -> Model:
    return found.model(device, job.task.network).requires_grad_(False)


def objective(
    job: Job, stage: Stage, model: Model, helpers: Helpers, device: torch.device
) -> Objective:
    """Set up for `device`, though a model without data stays where it is."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(rng.derive(job.run.seed, f"stage {stage.name}"))
        made = stage.make(model, helpers).to(model.device)
    for name, child in made.named_children():
        if isinstance(child, Model):
            child.configure(job.runtime, device)
            # The target is a moving average, whose small steps half precision would round away.
            if job.optimization.low_memory and name in ("teacher", "guide"):
                store_in_compute_type(child.net)
            if job.runtime.compile and child.device == device:
                compile_network(child.net, device)
    return made.train()


def batch_line(batch: int, ranks: int, microbatch: int) -> str:
    passes = -(-batch // (ranks * microbatch))
    sign = "=" if batch == ranks * microbatch * passes else "within"
    parts = f"{ranks} ranks x microbatch {microbatch} x accumulation {passes}"
    return f"global batch {batch} {sign} {parts}"
