"""A data set of your own: discs and rings, drawn when they are asked for.

mpiexec -n 2 python examples/own_data.py
"""

import sys

import torch
from torch import Tensor

import cm


class Shapes:
    classes = ("disc", "ring")

    def __len__(self) -> int:
        return 10_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        """An item that depends on its index alone keeps runs repeatable."""
        row, column = 5 + 6 * torch.rand(2, generator=torch.Generator().manual_seed(index))
        distance = torch.hypot(torch.arange(16.0)[:, None] - row, torch.arange(16.0) - column)
        inside = 1 - (distance - 3.5).abs() if index % 2 else 4 - distance
        return (2 * inside).clamp(-1, 1)[None], index % 2


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else 1000
    run = cm.train(data=Shapes(), total_training_steps=steps, global_batch_size=32)
    cm.save_grid(cm.sample(cm.load(run), 16, label="ring"), f"{run}/samples.png")
