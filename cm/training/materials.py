"""What a run works on. Unlike its plan, these hold files, tensors and the user's code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cm import dist_util
from cm.checkpoints.weights import Weights
from cm.data.dataset import Dataset
from cm.diffusion.model import NetworkFactory
from cm.flags import Size
from cm.generation.validation import HeldOut
from cm.networks.driver import Driver
from cm.networks.options import Runtime
from cm.networks.runtime import planned_device
from cm.planning import sizing
from cm.planning.settings import Settings
from cm.planning.usage import Usage
from cm.training.resume import Saved


@dataclass(frozen=True)
class DataRequest:
    """What opening a command's data may depend on. `base` is the model that the run starts from."""

    settings: Settings
    family: str
    network: Driver
    latent_factor: int
    base: Weights | None
    resumed: bool
    fingerprint: str = ""  # of the data that a resumed run had
    flops: float = 0  # that a budget's sizes are for
    teacher: Weights | None = None

    @property
    def on_gpu(self) -> bool:
        return planned_device(dist_util.dev()).type == "cuda"

    def image_size(self, seen: Size, uniform: bool) -> Size:
        """The size to train at, for pictures that are of this one, or about it."""
        return sizing.image_size(
            self.settings, self.network, self.latent_factor, seen, uniform, self.on_gpu, self.flops
        )


@dataclass(frozen=True)
class TrainingData:
    """A command's data. `usage` says which flags opened it, and `defaults` which flags suit it.

    `reference` is the path of real pictures to evaluate against. `relatives` gives new classes the
    known ones that they start from. `restated` are flags that the user gave in terms of the data.
    `held_out` are cases on which to score a segmentation model. `by_length` gives the defaults
    that follow from the run's steps. With `draw`, the data set only stands in for a teacher's
    samples, and `draw` gives the data that has them.
    """

    dataset: Dataset
    usage: Usage
    defaults: Mapping[str, Any] = field(default_factory=dict)
    validation: Dataset | None = None
    reference: str = ""
    relatives: Mapping[str, str] = field(default_factory=dict)
    restated: Mapping[str, Any] = field(default_factory=dict)
    held_out: HeldOut | None = None
    by_length: Callable[[int], Mapping[str, Any]] | None = None
    draw: "Callable[[Runtime, NetworkFactory | None], TrainingData] | None" = None

    def rest_encoders(self) -> None:
        for dataset in filter(None, (self.dataset, self.validation)):
            dataset.rest_encoders()


OpenData = Callable[[DataRequest], TrainingData]


@dataclass(frozen=True)
class Materials:
    """What a run needs until its end.

    `data` is as the model sees it, which may be latents. `pictures` are its data set as people see
    it, and `means` those of their channels.
    """

    data: TrainingData
    pictures: Dataset
    means: list[float]
    network: NetworkFactory | None
    resident: int = 0  # bytes on the device that are not the trained models'


@dataclass
class Start:
    """The weights that a run begins with. They are several times the model's size."""

    base: Weights | None
    helpers: dict[str, Weights]
    saved: Saved | None

    def release(self) -> None:
        self.base, self.helpers, self.saved = None, {}, None
