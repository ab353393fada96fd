"""Reads a diffusers UNet2DModel and its scheduler."""

import importlib
import json
import os
import warnings
from typing import Any

from cm import limits, log, records, scratch, storage
from cm.checkpoints import stored
from cm.checkpoints.formats.openai import TIME_SCALE
from cm.checkpoints.weights import Weights, on_host
from cm.diffusion.options import Spec
from cm.errors import UserError, first_line, parsing, require
from cm.flags import Size
from cm.networks.diffusers import check_config

TEXT_TO_IMAGE = (
    "is a Stable Diffusion or other latent model, and text-to-image models are not supported. "
    "Give a pixel-space model, such as one trained with cm."
)
_PREDICTIONS = {"epsilon": "noise", "sample": "x0", "v_prediction": "v"}


def is_model(folder: str) -> bool:
    names = storage.listdir(folder)
    return "model_index.json" in names or any(
        n.startswith("diffusion_pytorch_model") for n in names
    )


def download(name: str) -> str:
    """The local folder of a Hub model. The configs come first, so that refusing one is cheap."""
    hub = require("huggingface_hub", "diffusers", f"{name} does not exist here, and a Hub model")
    importlib.import_module("huggingface_hub.utils").disable_progress_bars()
    try:
        folder = hub.snapshot_download(name, allow_patterns=["*.json"])
        unet = _configs(folder, name)[0]
        for suffix in ("safetensors", "bin"):
            wanted = f"{unet}/diffusion_pytorch_model.{suffix}".lstrip("/")
            folder = hub.snapshot_download(name, allow_patterns=["*.json", wanted])
            if os.path.exists(os.path.join(folder, wanted)):
                break
    except UserError:
        raise
    except Exception as error:  # the HTTP library's own types come through
        raise UserError(
            f"{name} does not exist here and could not be fetched from the Hugging Face Hub "
            f"({first_line(error)}). Check the path or name."
        ) from error
    return str(folder)


def read(folder: str) -> Weights:
    diffusers = require("diffusers", "diffusers", "A diffusers model")
    diffusers.logging.set_verbosity_error()
    with scratch.temporary() as copy:
        local = folder
        if storage.is_remote(folder):
            local = copy
            for name in storage.walk(folder):
                storage.copy(storage.join(folder, name), os.path.join(copy, name))
        subfolder, scheduler = _configs(local, folder)
        try:
            with warnings.catch_warnings(action="ignore"):
                unet, report = diffusers.UNet2DModel.from_pretrained(
                    os.path.join(local, subfolder),
                    output_loading_info=True,
                    low_cpu_mem_usage=False,
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"{folder} cannot be loaded ({first_line(error)}). Fetch it again."
            ) from error
        tensors = {f"unet.{key}": value for key, value in on_host(unet.state_dict()).items()}
    for fault, keys in (("lacks", "missing_keys"), ("has unused", "unexpected_keys")):
        if report[keys]:
            raise UserError(
                f"{folder} {fault} tensors, such as {report[keys][0]}. Check its config."
            )
    config = {key: value for key, value in unet.config.items() if not key.startswith("_")}
    with parsing(f"The scheduler of {folder}", "Fetch it again."):
        fields = _scheduler_fields(diffusers, scheduler, folder)
    channels, size = config["in_channels"], config["sample_size"]
    odd = config["class_embed_type"] or config["time_embedding_type"] != "positional" or not size
    if odd or config["out_channels"] != channels * (1 + fields.get("learn_sigma", 0)):
        raise UserError(
            f"{folder} has embeddings, a size or outputs that cm cannot drive. Give a UNet2DModel "
            "with a sample_size, positional time embeddings and at most a table of classes."
        )
    spec = Spec(
        image_size=Size(size, size) if isinstance(size, int) else size,
        channels=channels,
        num_classes=config["num_class_embeds"] or 0,
        dropout=config["dropout"],
        network="diffusers",
        network_config=json.dumps(config),
        **fields,
    )
    return Weights(stored.spec(spec.to_json(), folder), tensors, folder)


def _json(folder: str, *names: str) -> tuple[str, dict[str, Any]]:
    for name in names:
        if os.path.exists(path := os.path.join(folder, name)):
            text = storage.read(path, 10 * limits.CONFIG_BYTES)  # it may list every beta
            kinds = {"_class_name": str, "num_train_timesteps": int | None}
            return os.path.dirname(name), records.read(text, path, {}, kinds, "Fetch it again.")
    return "", {}


def _configs(folder: str, shown: str) -> tuple[str, dict[str, Any]]:
    """The U-Net's subfolder, and the scheduler's config."""
    subfolder, unet = _json(folder, "unet/config.json", "config.json")
    parts = _json(folder, "model_index.json")[1]
    if "Condition" in unet.get("_class_name", "") or {"vae", "vqvae", "text_encoder"} & set(parts):
        raise UserError(f"{shown} {TEXT_TO_IMAGE}")
    scheduler = _json(folder, "scheduler/scheduler_config.json", "scheduler_config.json")[1]
    if unet.get("_class_name") != "UNet2DModel" or not scheduler:
        raise UserError(f"{shown} needs a UNet2DModel and its scheduler. Give a pipeline's folder.")
    if (scheduler.get("num_train_timesteps") or 0) > limits.NOISE_LEVELS:
        raise UserError(f"{shown} has over {limits.NOISE_LEVELS:,} timesteps. Fetch it again.")
    check_config(json.dumps(unet), shown)
    return subfolder, scheduler


def _scheduler_fields(diffusers: Any, config: dict[str, Any], folder: str) -> dict[str, Any]:
    name = config.get("_class_name", "")
    if name == "CMStochasticIterativeScheduler":
        levels: dict[str, Any] = {
            key: config[key] for key in ("sigma_min", "sigma_max", "sigma_data") if key in config
        }
        return {"kind": "consistency", "boundary": True, "time_scale": TIME_SCALE, **levels}
    variance = config.get("variance_type") or "fixed_small"
    supported = config.get("prediction_type", "epsilon") in _PREDICTIONS and variance != "learned"
    if "beta_schedule" not in config or not supported or config.get("rescale_betas_zero_snr"):
        raise UserError(
            f"{folder} has a {name} with settings that cm cannot follow. Give a model with a DDPM "
            "scheduler (fixed or learned_range variance, a finite last sigma) or a consistency one."
        )
    if config.get("thresholding"):
        log.notice(f"{folder} asks for dynamic thresholding; cm clips to [-1, 1] instead.")
    betas = diffusers.DDPMScheduler.from_config(config).betas.tolist()
    return {
        "discrete": True,
        "betas": tuple(betas),
        "diffusion_steps": len(betas),
        "prediction": _PREDICTIONS[config.get("prediction_type", "epsilon")],
        "learn_sigma": variance == "learned_range",
        "sigma_small": variance.startswith("fixed_small"),
    }
