"""Defaults that suit the data and the device. None depends on the number of ranks."""

import math
from typing import Any, NamedTuple

from cm.diffusion.options import Spec
from cm.flags import Size
from cm.networks.driver import Driver, Scale
from cm.planning.settings import Settings


class Rung(NamedTuple):
    """From `flops` on, a budget gets this `side` and, with so many `pictures`, this `scale`."""

    flops: float
    side: int
    pictures: int
    scale: Scale


LADDER = (
    Rung(0, 16, 0, Scale(channels=32, blocks=1, grid=8, depth=2, width=96)),
    Rung(2e13, 32, 0, Scale(channels=32, blocks=1, grid=16, depth=4, width=96)),
    Rung(8e13, 32, 0, Scale(channels=48, blocks=1, grid=16, depth=4, width=128)),  # CPU hours
    Rung(3e15, 32, 0, Scale(channels=64, blocks=2, grid=32, depth=8, width=256)),
    Rung(3e16, 48, 300, Scale(channels=96, blocks=2, grid=48, depth=8, width=384)),
    Rung(6e17, 64, 1000, Scale(channels=128, blocks=2, grid=64, depth=12, width=384)),
    Rung(1.5e18, 128, 2000, Scale(channels=160, blocks=2, grid=64, depth=12, width=768)),
    Rung(5e19, 256, 30_000, Scale(channels=192, blocks=2, grid=128, depth=24, width=1024)),
)  # fmt: skip
MOST_PASSES = 2000
"""Over the data, in a run with a budget. With more, a model learns its pictures by heart."""


def most_images(count: int) -> int:
    """How many a budget may spend on a data set of `count` pictures."""
    return MOST_PASSES * count


def scale_for(flops: float, count: int) -> Scale:
    return [rung for rung in LADDER if rung.flops <= flops and rung.pictures <= count][-1].scale


def batch_for(images: float) -> int:
    """For a run over so many images. It grows as their cube root, so the steps grow faster."""
    return 2 ** min(max(int(math.log2(max(images, 1)) / 3), 4), 10)


def image_size(
    settings: Settings,
    network: Driver,
    latent_factor: int,
    seen: Size,
    uniform: bool,
    on_gpu: bool,
    flops: float = 0,
) -> Size:
    """The pictures' own size if they share a modest one that the network divides; else a square.

    `flops` are the budget's, if there is one.
    """
    if "image_size" in settings:
        return Size(*settings["image_size"])
    unit = network.size_unit(settings.values()) or (4 if min(seen) >= 8 * latent_factor else 1)
    unit *= latent_factor
    limit = (32 if on_gpu else 16) * max(2, latent_factor)
    if flops:
        side = [rung.side for rung in LADDER if rung.flops <= flops][-1]
        limit = min(side // 2 * max(2, latent_factor), LADDER[-1].side)
    if uniform and seen.height * seen.width <= limit**2 and not any(side % unit for side in seen):
        return seen
    side = max(unit, min(*seen, limit) // unit * unit)
    return Size(side, side)


def teacher_samples(spec: Spec, parameters: int, on_gpu: bool) -> int:
    """How many a teacher draws for a run without data: minutes' worth, and as many of each class.

    A network of 36M parameters at 32x32 draws about 500 on a CPU, and 50,000 on a GPU.
    """
    work, fewest, most = (2**53, 5000, 50_000) if on_gpu else (2**44, 100, 2000)
    count = min(max(work // max(parameters * math.prod(spec.grid), 1), fewest), most)
    count = min(count, 2**31 // math.prod(spec.picture_shape))  # each rank holds all their bytes
    classes = len(spec.labels) or 1
    return max(count // classes, 1) * classes


def run_length(settings: Settings, count: int, on_gpu: bool) -> dict[str, Any]:
    """Minutes on a small set, and up to a few hours on a large one."""
    batch = 128 if on_gpu and count >= 5000 else 64 if count >= 1000 else 32
    images = min(max(200 * count, 64_000), 5_120_000 if on_gpu else 200_000)
    batch = settings.values().get("global_batch_size", batch)
    return {"global_batch_size": batch, "total_training_steps": max(100, images // batch)}


def optimization(settings: Settings, network: Driver, pretrained: bool) -> dict[str, Any]:
    """Rates tuned on short runs, lowered for wider networks and longer runs."""
    total = settings["total_training_steps"] or 100_000
    own = network.optimization(settings.values(), total)
    name = settings.values().get("optimizer", own.get("optimizer", "muon"))
    lr = (4e-3 if name == "muon" else 2e-3) * min(2, 64 / network.width(settings.values())) ** 0.5
    lr = own.get("lr", lr * min(1, 3000 / total) ** 0.5)
    if pretrained:
        lr *= 0.1 if settings["init_from"] else 0.3
    decays = settings["total_training_steps"] and not (
        settings["lr_anneal_steps"] or settings["lr_scheduler"]
    )
    return {
        **own,
        "optimizer": name,
        "lr": float(f"{lr:.2g}"),
        "adam_beta2": 0.99,
        "lr_warmup_steps": min(total // 60, 1000),
        "lr_decay": 0.5 if decays else 0,
        "save_interval": min(max(total // 10, 100), 10_000),
        "preview_interval": min(max(total // 10, 100), 10_000),
        "val_interval": min(max(total // 20, 50), 5000),
    }
