"""What a script asks of the trainer, and what that resolves to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cm.checkpoints.weights import Weights
from cm.data.dataset import Dataset
from cm.diffusion.model import Model, NetworkFactory
from cm.diffusion.options import Spec
from cm.flags import Flags
from cm.methods.base import Objective, Stage
from cm.networks.options import Runtime
from cm.planning.options import Optimization, Reporting, Run
from cm.training.resume import Saved

FOREVER = 10**12


@dataclass(frozen=True)
class Context:
    """What a task's data may depend on. `base` is the model that the run starts or resumes from."""

    flags: Flags
    family: str
    base: Weights | None
    resumed: bool


@dataclass(frozen=True)
class TrainCommand:
    """`family` and `family_on_signs` name defaults; the second applies to guided-diffusion's flags.

    `objective` replaces the methods; `spec` holds fields that the task fixes.
    """

    command: str
    dataset: Callable[[Context], Dataset]
    family: str = ""
    family_on_signs: str = "guided-diffusion"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spec: Mapping[str, Any] = field(default_factory=dict)
    objective: Callable[[Model], Objective] | None = None
    reads: tuple[str, ...] = ()
    network: NetworkFactory | None = None
    validation: Callable[[Context, Dataset], Dataset | None] | None = None
    relatives: Mapping[str, str] = field(default_factory=dict)
    has_demo: bool = False


@dataclass(frozen=True)
class Job:
    """`settings` are the flags that rebuild it; `helpers` the frozen models that the user named."""

    task: TrainCommand
    flags: Flags
    settings: Mapping[str, Any]
    family: str
    out_dir: str
    run: Run
    optimization: Optimization
    reporting: Reporting
    runtime: Runtime
    dataset: Dataset
    validation: Dataset | None
    data_means: list[float]
    spec: Spec
    stages: list[Stage]
    base: Weights | None
    helpers: Mapping[str, Weights]
    saved: Saved | None

    @property
    def total(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def batch(self, stage: Stage) -> int:
        return max(1, self.run.global_batch_size // stage.passes)
