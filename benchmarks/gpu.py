"""All that is to be tested and measured on a GPU, in parts of under ten minutes each.

Each result is printed and added to --out as it comes. Without a GPU, this is a small rehearsal.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import common
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cm.networks.adm import gpu_kernels
from cm.networks.attention import Attention

ON_GPU = torch.cuda.is_available()
_SMALL = {"num_channels": 16, "channel_mult": "1,2", "global_batch_size": 4}
SHRUNK: dict[str, Any] = {} if ON_GPU else _SMALL
RELEASE = "5bfa9c5"
Results = Iterator[dict[str, Any]]


def lines_of(*arguments: object) -> Results:
    """What another benchmark reports."""
    line = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(line, cwd=common.ROOT, stdout=subprocess.PIPE, text=True) as process:
        yield from (json.loads(text) for text in process.stdout or () if text.startswith("{"))
    if process.returncode:
        yield {"failed": " ".join(line)}


def tested(*arguments: str) -> Results:
    line = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", *arguments]
    done = subprocess.run(line, cwd=common.ROOT, capture_output=True, text=True)
    print(done.stdout[-8000:] if done.returncode else "", end="")
    yield {"tests": " ".join(arguments), "result": done.stdout.splitlines()[-1]}


def labelled_pictures(folder: Path) -> Path:
    count, rng = 50_000 if ON_GPU else 100, np.random.default_rng(0)
    np.savez(
        folder / "data.npz",
        rng.integers(0, 256, (count, 32, 32, 3), np.uint8),
        np.arange(count) % 10,
    )
    return folder / "data.npz"


def busy_share(step: Callable[[], object]) -> float | None:
    """The kernels' time, as a share of the steps' time without the profiler."""
    if not ON_GPU:
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        common.seconds(step, 20)
    kernels = sum(event.self_device_time_total for event in profile.key_averages()) / 1e6
    return kernels / 20 / common.seconds(step, 20)


def graph_tests(folder: Path) -> Results:
    yield from tested("tests/test_gpu.py", "-k", "replayed")


def other_tests(folder: Path) -> Results:
    yield from tested("--deselect", "tests/test_nccl.py", "-k", "not replayed")


def nccl_tests(folder: Path) -> Results:
    yield from tested("tests/test_nccl.py")


def steps(folder: Path) -> Results:
    """Each stage of the default run, eager and replayed."""
    flags = {"data_dir": labelled_pictures(folder), "training_mode": "dmd"} | SHRUNK
    flags |= {"critic_warmup_steps": 0}
    for stage in range(3):
        for graphs in ("False", "True"):
            with common.live_trainer(stage, graphs=graphs, **flags) as (step, learner, _):
                seconds = common.interleaved({"step": step}, 5)["step"]
                yield {
                    "stage": learner.stage.name,
                    "graphs": graphs,
                    "ms": 1e3 * seconds,
                    "busy": busy_share(step),
                }


def release(folder: Path) -> Results:
    """The rate of an ect run in each stage, beside that of the first release."""
    old = Path(os.environ.get("CM_RELEASE_CHECKOUT", folder / RELEASE))  # where git has no history
    if not old.exists():
        old.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=common.ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
    flags = {"data_dir": labelled_pictures(folder), "total_training_steps": 300 if ON_GPU else 50}
    flags |= {"training_mode": "ect"}
    flags |= {"save_interval": -1, "preview_interval": -1, "log_interval": 10} | SHRUNK
    for name, root, more in (
        ("release", old, {}),
        ("now", common.ROOT, {}),
        ("graphs", common.ROOT, {"graphs": True}),
    ):
        line = common.command("image_train", out_dir=folder / name, **flags | more)
        line[1] = str(root / "scripts/image_train.py")
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
        rows = np.genfromtxt(folder / name / "progress.csv", delimiter=",", names=True, dtype=None)
        rates = {
            stage: float(np.median(rows["images_per_s"][rows["stage"] == stage]))
            for stage in ("pretrain", "ect")
        }
        yield {"code": name, "images_per_s": rates}


def beside_diffusers(case: str, *more: object) -> Callable[[Path], Results]:
    def part(folder: Path) -> Results:
        real = ["--case", case, "--peers", "both", "--graphs", "True", *more]
        yield from lines_of(
            "benchmarks/speed.py", *(real if ON_GPU else ["--batch", 1, "--rounds", 1])
        )

    return part


def compiled(folder: Path) -> Results:
    """How long compiled blocks take to start, with a cold cache and a warm one, and their step."""
    flags = {"data_dir": labelled_pictures(folder), "training_mode": "edm", "graphs": True}
    flags |= {"total_training_steps": 100 if ON_GPU else 2, "preview_interval": -1} | SHRUNK
    for cache in ("cold", "warm"):
        line = common.command("image_train", compile=ON_GPU, out_dir=folder / cache, **flags)
        _, seconds, _ = common.measured(["env", f"XDG_CACHE_HOME={folder}", *line])
        rows = np.genfromtxt(folder / cache / "progress.csv", delimiter=",", names=True, dtype=None)
        yield {
            "cache": cache,
            "seconds": seconds,
            "images_per_s": float(np.ravel(rows["images_per_s"])[-1]),
        }


def kernels(folder: Path) -> Results:
    """Other choices of kernel, each against the default's replayed step."""
    fused = gpu_kernels.norm_for
    for variant in ("default", "cudnn attention", "cudnn.benchmark", "portable norm"):
        torch.backends.cudnn.benchmark = variant == "cudnn.benchmark"
        gpu_kernels.norm_for = (lambda *_: None) if variant == "portable norm" else fused
        by_cudnn = variant == "cudnn attention" and ON_GPU
        flags = common.CASES["default32"] | SHRUNK
        with common.live_trainer(graphs=True, **flags) as (step, learner, _):
            for layer in learner.objective.modules() if by_cudnn else ():
                if isinstance(layer, Attention):
                    layer.kernel = "fused"
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if by_cudnn else nullcontext():
                yield {"variant": variant, "ms": 1e3 * common.interleaved({"": step}, 3)[""]}
    gpu_kernels.norm_for = fused


def sampling(folder: Path) -> Results:
    """The whole command."""
    flags = {"data_dir": labelled_pictures(folder), "total_training_steps": 4} | SHRUNK
    common.run("image_train", out_dir=folder / "run", preview_interval=-1, **flags)
    for count, graphs in (
        (64, "auto"),
        *((50_000 if ON_GPU else 100, on) for on in ("False", "True")),
    ):
        line = common.command(
            "image_sample", model_path=folder / "run", num_samples=count, graphs=graphs
        )
        yield {"samples": count, "graphs": graphs, "seconds": common.measured(line)[1]}


def memory(folder: Path) -> Results:
    counted = [] if ON_GPU else ["--counted"]
    yield from lines_of("benchmarks/memory.py", "imagenet64-low", "lsun256-low", *counted)


def stable_diffusion(folder: Path) -> Results:
    parts = ("memory", "speed") if ON_GPU else ("layouts",)
    yield from lines_of("benchmarks/stable_diffusion.py", *parts, "--model", folder / "model")


PARTS: dict[str, Callable[[Path], Results]] = {
    **{part.__name__: part for part in (graph_tests, steps, release, nccl_tests)},
    "default32": beside_diffusers("default32"),
    "imagenet64": beside_diffusers("imagenet64", "--batch", 32),
    **{part.__name__: part for part in (memory, compiled, kernels, sampling, other_tests)},
    "stable_diffusion": stable_diffusion,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.jsonl"))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for name in args.parts or PARTS:
        began = time.monotonic()
        with TemporaryDirectory() as folder:
            for result in PARTS[name](Path(folder)):
                seconds = round(time.monotonic() - began)
                text = json.dumps(
                    {"part": name, "after_s": seconds, "hardware": common.hardware(), **result}
                )
                print(text, flush=True)
                with args.out.open("a") as file:
                    file.write(text + "\n")
        if ON_GPU:
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
