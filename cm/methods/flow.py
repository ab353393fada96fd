"""Flow matching (Lipman et al. 2023; Liu et al. 2023)."""

from collections.abc import Mapping
from typing import Any

from cm.diffusion.model import Model
from cm.methods.base import Helpers, Objective, Recipe, Stage, becomes
from cm.methods.edm import Denoising
from cm.methods.options import DiffusionLevels


class FlowMatching(Recipe):
    """Under the `Flow` preconditioner, the weighted error of x0 is the error of the velocity.

    A lognormal sigma is a logit-normal t with the same mean and deviation (Esser et al. 2024).
    """

    def stages(self, steps: int) -> list[Stage]:
        return [Stage("flow", steps, self._objective)]

    def _objective(self, model: Model, helpers: Helpers) -> Objective:
        return Denoising(becomes(model, "diffusion"), self.options[DiffusionLevels])

    def derived(self, steps: int, few_step: bool, stated: Mapping[str, Any]) -> dict[str, Any]:
        return {"prediction": "v"}
