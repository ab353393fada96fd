"""Named sets of flags, and the defaults of the programs whose command lines cm takes."""

from typing import Any

from cm.checkpoints.formats.published import IMPROVED, PUBLISHED
from cm.methods.table import METHODS

Values = dict[str, Any]

_OPENAI: Values = {
    "image_size": 64, "num_channels": 128, "channel_mult": "", "num_res_blocks": 2, "num_heads": 4,
    "num_head_channels": -1, "use_scale_shift_norm": True, "resblock_updown": False,
    "patch_size": 1, "norm_groups": 32, "dropout": 0.0,
    "class_cond": False, "channels": 3, "num_classes": 1000, "random_flip": True,
    "lr": 1e-4, "adam_beta2": 0.999, "lr_warmup_steps": 0, "lr_decay": 0.0, "ema_rate": "0.9999",
    "microbatch": -1, "log_interval": 10, "save_interval": 10000, "preview_interval": 10000,
}  # fmt: skip
_CM = _OPENAI | {
    "attention_resolutions": "32,16,8",
    "time_scale": 250,
    "optimizer": "radam",
    "global_batch_size": 2048,
}
_GD = _OPENAI | {
    "training_mode": "ddpm",
    "attention_resolutions": "16,8",
    "optimizer": "adamw",
    "batch_size": 1,
    "total_training_steps": 0,
}
_READ_FROM_SCANS = ("channels", "num_classes", "class_cond")
FAMILIES: dict[str, Values] = {
    "edm_train": _CM | {"training_mode": "edm", "total_training_steps": 0},
    "cm_train": _CM
    | {
        "training_mode": "consistency_distillation",
        "total_training_steps": 600000,
        "distill_steps_per_iter": 50000,
        "loss_norm": "lpips",
        "pretrain_steps": 0,
    },
    "guided-diffusion": _GD,
    "super_res_train": _GD | {"image_size": 256},
    "classifier_train": _GD
    | {
        "attention_resolutions": "32,16,8", "resblock_updown": True, "num_head_channels": 64,
        "class_cond": True, "random_crop": True, "total_training_steps": 150000, "lr": 3e-4,
        "batch_size": 4, "ema_rate": "", "eval_interval": 5, "preview_interval": -1,
    },
    "MedSegDiff": {n: v for n, v in _GD.items() if n not in _READ_FROM_SCANS}
    | {"random_flip": False, "log_interval": 100, "save_interval": 5000},
}  # fmt: skip

GD_SIGNS = (
    "diffusion_steps", "noise_schedule", "learn_sigma", "timestep_respacing", "use_kl",
    "prediction", "rescale_timesteps", "rescale_learned_sigmas", "use_new_attention_order",
    "sigma_small", "schedule_sampler",
)  # fmt: skip
"""Flags that mark a line as guided-diffusion's."""


def _improved_recipe(name: str, values: Values) -> tuple[str, Values]:
    lr, batch = {
        "imagenet64_cond_270M_250K": (3e-4, 2048),
        "upsample_cond_500K": (3e-4, 256),
        "lsun_uncond_100M_2400K_bs64": (2e-5, 128),
    }.get(name, (1e-4, 128))
    values |= {"lr": lr, "global_batch_size": batch}
    if "vlb" in name:
        values |= {"use_kl": True, "schedule_sampler": "loss-second-moment"}
    return "super_res_train" if "small_size" in values else "guided-diffusion", values


def _recipe(name: str) -> tuple[str, Values]:
    """How a published checkpoint was trained, as far as its authors say."""
    values = {key: value for key, value in PUBLISHED[name].items() if key != "sigma_mid"}
    if name in IMPROVED:
        return _improved_recipe(name, values)
    values["use_fp16"] = name != "512x512_diffusion" and "classifier" not in name
    if name == "128x128_classifier":
        values |= {"total_training_steps": 300000, "anneal_lr": True, "weight_decay": 0.05}
        values |= {"global_batch_size": 256}
    if "classifier" in name or "upsampler" in name:
        return "classifier_train" if "classifier" in name else "super_res_train", values
    if METHODS[values["training_mode"]].form == "discrete":
        return "guided-diffusion", values
    imagenet, rates = "imagenet" in name, "0.999,0.9999,0.9999432189950708"
    if name.startswith("edm"):
        values |= {"schedule_sampler": "lognormal", "dropout": 0.1, "ema_rate": rates}
        return "edm_train", values | {"global_batch_size": 4096 if imagenet else 256}
    values |= {
        "global_batch_size": 2048 if imagenet else 256,
        "ema_rate": rates if imagenet else "0.9999,0.99994,0.9999432189950708",
        "weight_schedule": "uniform",
        "start_ema": 0.95,
        "loss_norm": "l2" if name.endswith("l2") else "lpips",
        "lr": 8e-6 if imagenet else 1e-5,
    }
    if name.startswith("ct"):
        values |= {
            "target_ema_mode": "adaptive",
            "scale_mode": "progressive",
            "start_scales": 2,
            "end_scales": 200 if imagenet else 150,
            "total_training_steps": 800000 if imagenet else 1000000,
            "lr": 1e-4 if imagenet else 5e-5,
        }
    return "cm_train", values


_FASHION: Values = {
    "image_size": 28, "channels": 1, "class_cond": True, "global_batch_size": 64,
    "training_mode": "dmd", "total_training_steps": 3125,
    "num_channels": 40, "channel_mult": "1,2", "num_res_blocks": 1,
    "attention_resolutions": "7", "patch_size": 2, "sigma_mid": 2.5,
    "ema_rate": "",  # in so short a run, the weights that the falling rate ends on are better
}  # fmt: skip
PRESETS: dict[str, tuple[str, Values]] = {
    "demo": ("", {"global_batch_size": 32, "total_training_steps": 700}),
    "fashion-mnist": ("", _FASHION),
    **{name: _recipe(name) for name in PUBLISHED},
}
"""By name: the family whose defaults lie beneath, and the flags."""
