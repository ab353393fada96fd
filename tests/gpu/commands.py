"""Runs a command on the simulated GPU, and compares it with the same on the CPU."""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

from cm import dist_util
from tests.simulated_gpu.counters import counting
from tests.support import cli


def on_gpu(name, *arguments, **flags):
    with counting() as counts:
        result = cli(name, *arguments, **flags).ok()
    assert counts.launches, f"{name} left the GPU idle"
    return result


def on_cpu(name, *arguments, **flags):
    with mock.patch.object(dist_util.job, "device", torch.device("cpu")):
        return cli(name, *arguments, **flags).ok()


def train_on_gpu(name, **flags):
    """Every weight that it saves last is a number."""
    result = on_gpu(name, **flags)
    last = max(Path(flags.get("out_dir") or flags["output_dir"]).glob("model*.pt"))
    assert all(tensor.isfinite().all() for tensor in torch.load(last).values())
    return result


def draw_on_both(name, **flags):
    """In fp32, the GPU's pictures are the CPU's."""
    drawn = []
    for run in (on_gpu, on_cpu):
        folder = Path(f"drawn{len(list(Path().glob('drawn*')))}")
        run(name, out_dir=folder, precision="fp32", **flags)
        drawn.append([np.array(Image.open(path), int) for path in sorted(folder.rglob("*.png"))])
    assert drawn[0]
    for ours, theirs in zip(*drawn, strict=True):
        assert abs(ours - theirs).mean() < 0.1
