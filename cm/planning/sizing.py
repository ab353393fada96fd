"""Defaults that suit the data and the device. None depends on the number of ranks."""

from typing import Any

from cm.flags import Flags, Size


def image_size(flags: Flags, seen: Size, uniform: bool, on_gpu: bool) -> Size:
    """The pictures' own size if they share a modest one that the network divides; else a square."""
    levels = len(flags["channel_mult"])
    unit = flags["patch_size"] * 2 ** (levels - 1) if levels else 4 if min(seen) >= 8 else 1
    limit = 64 if on_gpu else 32
    if uniform and seen.height * seen.width <= limit**2 and not any(side % unit for side in seen):
        return seen
    side = max(unit, min(*seen, limit) // unit * unit)
    return Size(side, side)


def network(flags: Flags, size: Size, on_gpu: bool) -> dict[str, Any]:
    """Levels down to about 8 pixels, with attention on the smallest."""
    short = min(size)
    chosen = "channel_mult" in flags or "num_channels" in flags
    # On a CPU, folding patches buys four times the width's worth of training.
    patch = flags.get("patch_size", 2 if short > 16 and not (on_gpu or chosen) else 1)
    levels, (height, width) = 1, (side // patch for side in size)
    while levels < 6 and min(height, width) >= (12 if levels > 1 else 8):
        if height % 2 + width % 2 and patch * 2 ** (levels - 1) >= 4:
            break
        levels, height, width = levels + 1, height // 2, width // 2
    mult = flags["channel_mult"] or (1, 2, 2, 2, 4, 4)[:levels]
    channels = flags.get("num_channels", 32 if short <= 16 else 128 if on_gpu else 48)
    heights = [max(1, size.height // patch >> level) for level in range(len(mult))]
    values = {
        "patch_size": patch,
        "num_channels": channels,
        "channel_mult": mult,
        "num_res_blocks": 2 if on_gpu and short > 16 else 1,
        "attention_resolutions": [h for h in heights[1:] if h <= (16 if on_gpu else 8)],
    }
    if channels < 64:  # a group of one channel would erase that channel's mean
        values["norm_groups"] = 8
    if "num_heads" not in flags:
        sizes = [s for s in (32, 16, 8, 4, 2, 1) if not any(int(m * channels) % s for m in mult)]
        values["num_head_channels"] = sizes[0]
    return values


def run_length(flags: Flags, count: int, on_gpu: bool) -> dict[str, Any]:
    """Minutes on a small set, and up to a few hours on a large one."""
    batch = 128 if on_gpu and count >= 5000 else 64 if count >= 1000 else 32
    images = min(max(200 * count, 64_000), 5_120_000 if on_gpu else 200_000)
    batch = flags.get("global_batch_size", batch)
    return {"global_batch_size": batch, "total_training_steps": max(100, images // batch)}


def optimization(flags: Flags, pretrained: bool) -> dict[str, Any]:
    """Rates tuned on short runs, lowered for wider networks and longer runs."""
    total = flags["total_training_steps"] or 100_000
    name = flags.get("optimizer", "muon")
    lr = (4e-3 if name == "muon" else 2e-3) * min(2, 64 / flags["num_channels"]) ** 0.5
    lr *= min(1, 3000 / total) ** 0.5
    if pretrained:
        lr *= 0.1 if flags["init_from"] else 0.3
    return {
        "optimizer": name,
        "lr": float(f"{lr:.2g}"),
        "adam_beta2": 0.99,
        "lr_warmup_steps": min(total // 60, 1000),
        "lr_decay": 0.5 if flags["total_training_steps"] and not flags["lr_anneal_steps"] else 0,
        "save_interval": min(max(total // 10, 100), 10_000),
        "preview_interval": min(max(total // 10, 100), 10_000),
    }
