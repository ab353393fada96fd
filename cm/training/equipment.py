"""Chooses, from a plan, how an objective's tensors are placed, cast and updated."""

import math
from functools import partial

import torch
from torch import Tensor

from cm import dist_util
from cm.diffusion.model import Model, NetworkFactory
from cm.methods.base import Objective, Phase
from cm.networks import graphs
from cm.planning.train_plan import TrainPlan
from cm.training import muon, phases
from cm.training.half_weights import HalfWeights
from cm.training.optimizer import Optimizer
from cm.training.placement import NET, Placement
from cm.training.replicas import Replicas


def is_sharded(plan: TrainPlan, ranks: int) -> bool:
    return plan.optimization.shard_model and ranks > 1


def has_own_code(plan: TrainPlan, objective: Objective) -> bool:
    """Whether a step runs a user's or a library's code, about which little can be assumed."""
    models = (child for child in objective.children() if isinstance(child, Model))
    return plan.own_objective or not all(model.built_in for model in models)


def saves_launches(plan: TrainPlan, objective: Objective, ranks: int) -> bool:
    """Whether a step keeps half-precision weights and collects its gradients in one go.

    That takes about as much memory again as the weights do.
    """
    frugal = plan.optimization.low_memory or is_sharded(plan, ranks)
    return not (frugal or has_own_code(plan, objective))


def records(plan: TrainPlan, objective: Objective) -> bool:
    """Whether to try CUDA graphs."""
    if not graphs.wanted(plan.runtime, dist_util.dev()):
        return False
    if has_own_code(plan, objective):
        graphs.fall_back("the network or the objective is not one of cm's own")
    elif not saves_launches(plan, objective, dist_util.world_size()):
        graphs.fall_back("--low_memory and --shard_model work on the host during a step")
    return saves_launches(plan, objective, dist_util.world_size())


def placed(
    plan: TrainPlan, objective: Objective, network: NetworkFactory | None
) -> tuple[HalfWeights, dict[Phase, Placement]]:
    quick = saves_launches(plan, objective, dist_util.world_size())
    half = HalfWeights(objective, enabled=quick)
    if is_sharded(plan, dist_util.world_size()):
        from cm.training import shards  # importing FSDP takes a second

        shards.split(objective)
        trained = phases.parameters(objective).items()
        return half, {phase: shards.Shards(objective, its, network) for phase, its in trained}
    # Muon's products round differently on unequal devices, so one rank makes each for all.
    shared_out = plan.optimization.shard_state
    owned = set(objective.parameters() if shared_out else matrices(plan, objective))
    return half, {
        phase: Replicas(objective, its, owned, half.copies, in_place=not quick)
        for phase, its in phases.parameters(objective).items()
    }


def matrices(plan: TrainPlan, objective: Objective) -> list[Tensor]:
    """The parameters that Muon moves."""
    if plan.optimization.optimizer != "muon":
        return []
    models = phases.models(objective).values() if objective.phases else [objective.model]
    found = (matrix for model in models for matrix in muon.inner_matrices(model.net))
    return [matrix for matrix in found if matrix.requires_grad]


def optimizer(plan: TrainPlan, phase: Phase, placement: Placement, steady: bool) -> Optimizer:
    model, of_muon = placement.objective.model, set(matrices(plan, placement.objective))
    shapes = {
        placement.updated[name]: (len(param), math.prod(param.shape[1:]))
        for name, param in placement.params.items()
        if param in of_muon and name in placement.updated
    }
    if is_sharded(plan, dist_util.world_size()):
        from cm.training import shards

        stacks = muon.stacks(
            shapes, False, muon.Sharding(partial(shards.joined, dim=1), shards.own_rows)
        )
    else:
        stacks = muon.stacks(shapes, padded=model.few_launches)
    dtype = torch.bfloat16 if model.compute_type == torch.bfloat16 else torch.float32
    params, options = list(placement.updated.values()), plan.optimization
    of_text = (plan.tuning.text_encoder_lr or options.lr) / options.lr
    scales = {
        p: of_text for n, p in placement.updated.items() if n.startswith(f"{NET}text_encoder")
    }
    return Optimizer(params, options, stacks, dtype, steady, scales, phase.momentum)
