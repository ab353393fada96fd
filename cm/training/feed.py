"""The numbers that change from step to step. They reach the device together, in one copy."""

import numpy as np
import torch

from cm.methods.base import Numbers


class Feed:
    """`exact` and `single` hold each number in float64 and float32. They never move in memory."""

    def __init__(self, first: Numbers, device: torch.device) -> None:
        sizes = [np.size(value) for value in first.values()]
        self._exact = torch.zeros(sum(sizes), dtype=torch.float64, device=device)
        self._single = self._exact.float()
        self.exact, self.single = (
            {
                name: part.view(np.shape(value))
                for (name, value), part in zip(first.items(), whole.split(sizes), strict=True)
            }
            for whole in (self._exact, self._single)
        )

    def send(self, numbers: Numbers) -> None:
        host = torch.from_numpy(
            np.concatenate([np.ravel(numbers[n]) for n in self.exact], dtype=float)
        )
        self._exact.copy_(host.pin_memory() if self._exact.is_cuda else host, non_blocking=True)
        self._single.copy_(self._exact)
