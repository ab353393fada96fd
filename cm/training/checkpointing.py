"""A learner's whole state, to and from a checkpoint. Writing overlaps with training."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from cm import dist_util, log, storage
from cm.checkpoints import run_folder, weights
from cm.checkpoints.weights import Weights, on_host
from cm.diffusion.model import Model
from cm.errors import UserError
from cm.planning.train_plan import TrainPlan
from cm.training.learner import Learner
from cm.training.resume import Saved

_HELPERS = ("teacher", "target", "guide")


def models_of(learner: Learner) -> dict[str, Model]:
    """The models that have files of their own, by attribute name."""
    children = learner.objective.named_children()
    return {
        name: child
        for name, child in children
        if name in ("model", *_HELPERS) and isinstance(child, Model)
    }


def _own_state(learner: Learner) -> dict[str, Tensor]:
    prefixes = tuple(f"{name}." for name in models_of(learner))
    tensors = {
        n: t for n, t in learner.objective.state_dict().items() if not n.startswith(prefixes)
    }
    return tensors | {"_skipped": learner.skipped, "_log_scale": learner.log_scale}


def restore(learner: Learner, saved: Saved) -> None:
    """The models have their weights already."""
    if saved.record:
        state = _own_state(learner)
        weights.check_fit(state, saved.state, saved.folder)
        for name, tensor in state.items():
            tensor.copy_(saved.state[name])
        learner.skipped.zero_()
    owned = set(learner.optimizer.param_groups[0]["params"])
    for name, param in learner.params.items():
        if param in owned and saved.optimizer.get(name):
            for key, tensor in learner.optimizer.state_for(param).items():
                tensor.copy_(torch.as_tensor(saved.optimizer[name][key]))  # once, step was an int
    for rate in learner.averages.start_shares:
        if rate in saved.averages:
            shares = saved.record.get("start_shares", {})
            learner.averages.load(rate, saved.averages[rate], shares.get(rate, 0.0))
        else:
            log.notice(f"the checkpoint has no average {rate}, so it starts from the model.")


def _optimizer_file(learner: Learner) -> Mapping[str, Any]:
    """A torch optimiser's state dict, whole on rank 0."""
    state = learner.optimizer.state
    holds = learner.sharded or dist_util.rank() == 0
    mine = {
        i: on_host(state[p])
        for i, p in enumerate(learner.params.values())
        if holds and state.get(p)
    }
    parts = dist_util.gather(mine) if learner.sharded else [mine]
    group = {
        key: value for key, value in learner.optimizer.param_groups[0].items() if key != "params"
    }
    group |= {"params": list(range(len(learner.params))), "param_names": list(learner.params)}
    merged = dict(sorted(item for part in parts for item in part.items()))
    return weights.described({"state": merged, "param_groups": [group]})


class Saver:
    """`last` is the step of the newest whole checkpoint in the folder."""

    def __init__(self, plan: TrainPlan, folder: str, last: int | None) -> None:
        self._folder, self.last = folder, last
        self._keep, self._version = plan.reporting.keep_checkpoints, plan.format_version
        self._thread = ThreadPoolExecutor(1, "cm-save")
        self._pending: Future[None] | None = None

    def save(self, learner: Learner, step: int, record: Mapping[str, Any]) -> None:
        """Copy the state and return; rank 0 writes it in the background. All ranks must call."""
        self.wait()
        averages, optimizer = learner.averages.gathered(), _optimizer_file(learner)
        if dist_util.rank():
            return
        notes, shares = {"step": step, "stage": record["stage"]}, learner.averages.start_shares
        models = {
            name if name == "model" else f"{name}_model": Weights(
                m.spec, on_host(m.net.state_dict()), notes=notes
            )
            for name, m in models_of(learner).items()
        }
        model = models["model"]
        for rate, tensors in averages.items():
            its_notes = {**notes, "average": rate, "start_share": shares[rate]}
            models[run_folder.average_role(rate)] = Weights(
                model.spec, {**model.tensors, **tensors}, notes=its_notes
            )
        checkpoint = run_folder.Checkpoint(
            self._folder, step, {**record, "start_shares": shares}, on_host(_own_state(learner))
        )
        self._pending = self._thread.submit(self._write, checkpoint, models, optimizer)

    def _write(
        self,
        checkpoint: run_folder.Checkpoint,
        models: Mapping[str, Weights],
        optimizer: Mapping[str, Any],
    ) -> None:
        if not all(bool(tensor.isfinite().all()) for tensor in models["model"].tensors.values()):
            raise self.diverged(f"The weights are not finite at step {checkpoint.step}")
        run_folder.write(
            checkpoint,
            {role: found.packed() for role, found in models.items()} | {"opt": optimizer},
            self._version,
        )
        self.last = checkpoint.step
        log.say(f"saved {checkpoint.path('model')}")
        if self._keep:
            run_folder.prune(self._folder, self._keep, checkpoint.step)

    def diverged(self, what: str) -> UserError:
        kept = "There is no checkpoint yet."
        if self.last is not None:
            path = storage.join(self._folder, run_folder.file_name("model", self.last))
            kept = f"The last good checkpoint is {path}."
        return UserError(
            f"{what}, so the run stops unsaved. {kept} Lower --lr, or use --precision bf16 or fp32."
        )

    def check(self) -> None:
        """Raise what a finished write raised."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def finish(self) -> None:
        """Wait without raising, so that a failed write cannot mask the error at hand."""
        self._thread.shutdown()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()
