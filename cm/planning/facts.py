"""What a training plan is made from, besides the flags: plain values, without tensors or files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cm.diffusion.options import Spec
from cm.flags import Options
from cm.methods.base import Recipe
from cm.planning.usage import Usage


@dataclass(frozen=True)
class TrainCommand:
    """What sets one training script apart from the others, besides its data.

    `family` names its defaults, and `family_on_signs` those for a line with guided-diffusion's
    flags. `recipe`, which reads `recipe_groups`, takes the place of --training_mode. A run
    that is given no folder gets a new one named `new_folder`, or else one in ./runs.
    """

    name: str
    family: str = ""
    family_on_signs: str = "guided-diffusion"
    defaults: Mapping[str, Any] = field(default_factory=dict)
    recipe: Callable[[Options], Recipe] | None = None
    recipe_groups: tuple[type, ...] = ()
    own_network: bool = False
    has_demo: bool = False
    new_folder: str = ""
    from_python: bool = False


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run goes on from. OpenAI's files have no `record`."""

    folder: str
    step: int
    record: Mapping[str, Any]


@dataclass(frozen=True)
class DataFacts:
    """`traits` are the fields of the model's spec that the data decides.

    `defaults` are flags that suit this kind of data, and `usage` says which flags opened it.
    `restated` are flags that the user gave in terms of the data, such as a length in epochs.
    `by_length` gives the defaults that follow from the run's steps. `has_real_groups` is false of
    a teacher's samples, and of data whose classes show only when it is read.
    """

    count: int
    traits: Mapping[str, Any]
    fingerprint: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    restated: Mapping[str, Any] = field(default_factory=dict)
    by_length: Callable[[int], Mapping[str, Any]] | None = None
    has_real_groups: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the tensors that the model will denoise."""
        return Spec(**self.traits).shape

    @property
    def can_be_guided(self) -> bool:
        return any(map(self.traits.get, ("num_classes", "vector_size", "text_size")))


@dataclass(frozen=True)
class Facts:
    """What a look at the machine and the files found.

    `base` is the model that the run starts or resumes from. `paths` has the absolute forms of the
    flags that name local files. `data` is None until the data has been opened.
    A new run with a budget is sized for `flops`, and `budgeted` has its length and batch.
    """

    ranks: int = 1
    on_gpu: bool = False
    resumed: Resumed | None = None
    base: Spec | None = None
    base_path: str = ""
    teacher: Spec | None = None
    guide: Spec | None = None
    paths: Mapping[str, str] = field(default_factory=dict)
    data: DataFacts | None = None
    lacks_encoders: bool = False  # those of the default method
    flops: float = 0
    budgeted: Mapping[str, int] = field(default_factory=dict)

    @property
    def record(self) -> Mapping[str, Any]:
        return self.resumed.record if self.resumed else {}
