"""Any model that a user can name, read once for the job."""

import os
import re
from dataclasses import replace

import torch
from torch import Tensor

from cm import dist_util, log, storage, torch_files
from cm.checkpoints import run_folder, stated_flags, stored, weights
from cm.checkpoints.formats import diffusers_import, dit, openai
from cm.checkpoints.formats.published import PUBLISHED
from cm.checkpoints.stated_flags import Stated
from cm.checkpoints.weights import Weights
from cm.data import caches
from cm.diffusion.model import Model, NetworkFactory, skeleton
from cm.errors import UserError
from cm.networks import graphs
from cm.networks import runtime as network_runtime
from cm.networks.options import Runtime

GENERATORS = ("image_train", "edm_train", "cm_train", "subject_train")
_SUPPORTED = "cm, consistency_models, guided-diffusion, improved-diffusion, DiT, SiT or diffusers"
_MEDSEGDIFF = (
    "is a MedSegDiff checkpoint, whose network is not the plain U-Net that cm uses. "
    "Train a model with segmentation_train instead."
)
_FOREIGN = {
    b"model.diffusion_model.": diffusers_import.TEXT_TO_IMAGE,
    b"cond_stage_model.": diffusers_import.TEXT_TO_IMAGE,
    b"hwm.conv_blocks": _MEDSEGDIFF,
    b"hwm.seg_outputs": _MEDSEGDIFF,
    b"ffparser.": _MEDSEGDIFF,
}


def load(path: str, stated: Stated, *, fallback: Stated | None = None, preset: str = "") -> Weights:
    """All ranks must call. `stated` must be true; `fallback` only completes a bare state dict."""
    return dist_util.from_rank0(lambda: _read(path, stated, fallback or {}, preset))


def for_inference(found: Weights, runtime: Runtime, network: NetworkFactory | None = None) -> Model:
    """On this rank's device, frozen, and set up for speed."""
    device = dist_util.dev()
    network_runtime.tune_process(runtime, device)
    model = found.model(device, network).eval().requires_grad_(False)
    model.codec.prepare(device)
    model.configure(runtime, device)
    model.store_in_compute_type()
    if runtime.compile:
        apply_compile(model, device)
    if graphs.wanted(runtime, device):
        model.replay_calls()
    return model


def apply_compile(model: Model, device: torch.device) -> None:
    """Apply --compile, with this rank's share of the cores and a cache that lasts."""
    network_runtime.prepare_compiler(device, dist_util.reader_threads(), caches.folder("compiled"))
    model.compile_network()


def _read(typed: str, stated: Stated, fallback: Stated, preset: str) -> Weights:
    path = storage.absolute(typed)
    found: Weights | None
    path = _newest_of_a_trainer(path)
    if storage.isdir(path) and not diffusers_import.is_model(path):
        found = run_folder.newest(path, _best_of) or read_file(
            _openai_file(path), stated, fallback, preset
        )
    elif storage.isdir(path):
        found = diffusers_import.read(path)
    elif not storage.exists(path) and _is_hub_name(typed):
        found = replace(diffusers_import.read(diffusers_import.download(typed)), path=typed)
    else:
        found = read_file(path, stated, fallback, preset)
    if preset and not found.bare:
        stated_flags.applied(found.spec, stated_flags.parsed(PUBLISHED[preset]), found.path)
    if (share := found.notes.get("start_share", 0)) > weights.IMMATURE:
        log.warn(
            f"{found.path} is an immature average: {share:.0%} of it is still the starting "
            "weights. Give the run's folder, or its model file."
        )
    return replace(found, spec=stated_flags.applied(found.spec, stated, found.path))


def _newest_of_a_trainer(path: str) -> str:
    """Until a diffusers trainer has saved its pipeline, its folder holds only checkpoints."""
    names = [] if diffusers_import.is_model(path) else storage.listdir(path)
    steps = [int(match[1]) for name in names if (match := re.fullmatch(r"checkpoint-(\d+)", name))]
    newest = storage.join(path, f"checkpoint-{max(steps, default=0)}")
    return newest if steps and diffusers_import.is_model(newest) else path


def _best_of(checkpoint: run_folder.Checkpoint) -> Weights:
    """The first average that has left its starting weights behind, or else the model itself."""
    shares = checkpoint.record["start_shares"]
    mature = [rate for rate, share in shares.items() if share <= weights.IMMATURE]
    if shares and not mature:
        log.notice(
            "the run's averages are still close to their start, so its raw weights are used."
        )
    return checkpoint.weights(run_folder.average_role(mature[0]) if mature else "model")


def _openai_file(folder: str) -> str:
    for step, roles in reversed(run_folder.roles_by_step(folder).items()):
        for role in [role for role in roles if role.startswith("ema_")] + ["model"]:
            if role in roles:
                return storage.join(folder, run_folder.file_name(role, step))
    raise UserError(f"{folder} holds no checkpoint. Give a run's folder or a weights file.")


def _is_hub_name(text: str) -> bool:
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text) is not None
    file = text.endswith((".pt", ".pth", ".ckpt", ".pkl", ".safetensors", ".bin"))
    return (
        shaped
        and not file
        and text.split("/")[0] != run_folder.RUNS
        and not os.path.isdir(text.split("/")[0])
    )


def read_file(path: str, stated: Stated, fallback: Stated, preset: str = "") -> Weights:
    """On this rank alone."""
    if path.endswith(".pkl"):
        raise UserError(
            f"{path} is a pickle, as NVIDIA's EDM models are, and loading one would run code from "
            f"it; the supported models and teachers are those of {_SUPPORTED}."
        )
    try:
        state = torch_files.read(path)
        if found := weights.unpacked(state, path):
            return found
        if tensors := dit.tensors_of(state):
            return _checked(dit.read(tensors, state.get("args"), stated, path))
        return bare(state, path, stated, fallback, preset)
    except UserError:
        if storage.exists(path):  # key names are plain text near the start of every format
            with storage.reading(path) as file:
                head = file.read(2**22)
            for marker, message in _FOREIGN.items():
                if marker in head:
                    raise UserError(f"{path} {message}") from None
        raise


def bare(state: object, path: str, stated: Stated, fallback: Stated, preset: str = "") -> Weights:
    """OpenAI's state dict, completed by the published file of its name if there is one."""
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise UserError(f"{path} is not a plain state dict. Give a model of {_SUPPORTED}.")
    tensors = {str(key).removeprefix("module."): value for key, value in state.items()}
    name = preset or os.path.basename(path).removesuffix(".pt")
    published = stated_flags.parsed(PUBLISHED.get(name, {}))
    if published:
        log.say(f"{path}: using the flags of the published {name}")
    spec = openai.infer(tensors, {**fallback, **stated, **published}, path)
    if preset:
        stated_flags.applied(spec, published, path)
    return _checked(Weights(spec, tensors, path, bare=True))


def _checked(found: Weights) -> Weights:
    stored.spec(found.spec.to_json(), found.path)
    weights.check_fit(skeleton(found.spec).net.state_dict(), found.tensors, found.path)
    return found
