"""Every method on Fashion-MNIST at the compute of the fashion-mnist preset, teacher included.

The preset runs first. Methods that start from a diffusion model take its teacher, and get the
FLOPs that it had left; the others get all of them. Finished runs are not repeated.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import fashion
import numpy as np

from cm import config
from cm.checkpoints import store
from cm.generation.outputs import write_grid

_UNGUIDED = {"guidance_scale": 1}
METHODS: dict[str, dict[str, Any]] = {
    "ect": {"training_mode": "ect"},
    "ect-unguided": {"training_mode": "ect"} | _UNGUIDED,
    "cmt": {"training_mode": "cmt"},
    "scm": {"training_mode": "scm"},
    "scm-unguided": {"training_mode": "scm", "distill": False} | _UNGUIDED,
    "consistency_distillation": {"training_mode": "consistency_distillation"},
    "progdist": {"training_mode": "progdist"},
    "ict": {"training_mode": "ict"},
    "consistency_training": {"training_mode": "consistency_training"},
}
_FROM_SCRATCH = ("ict", "consistency_training")


def flops(flags: dict[str, Any]) -> list[float]:
    """Of each stage."""
    found = re.findall(
        r"stage \S+ of (\d+) steps.*?FLOPs a step: (\S+)",
        common.run("image_train", dry_run=True, **flags),
        re.S,
    )
    return [int(steps) * float(each) for steps, each in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help=", ".join(METHODS))
    parser.add_argument("--out", type=Path, default=Path("results/fashion"))
    parser.add_argument("--jobs", type=int, default=1, help="methods to train at once")
    args = parser.parse_args()
    fashion.prepare(args.out)
    base = {"preset": "fashion-mnist", "data_dir": args.out / "train.npz", "preview_interval": -1}
    if not (args.out / "preset").exists():
        common.run("image_train", out_dir=args.out / "preset", **base)
    preset, budget = config.read(str(args.out / "preset/config.json")), flops(base)
    teacher = args.out / "preset" / store.file_name("model", preset["pretrain_steps"])

    def row(name: str) -> None:
        run, flags = args.out / name, base | METHODS[name]
        if flags["training_mode"] == preset["training_mode"] and len(METHODS[name]) == 1:
            run = args.out / "preset"
        elif not (run / "step1").exists():
            allowed = sum(budget)
            if name not in _FROM_SCRATCH:
                flags |= {
                    "teacher_model_path": teacher,
                    "lr": preset["lr"] * preset["tune_lr_scale"],
                }
                allowed -= budget[0]
            steps = int(1000 * allowed / sum(flops(flags | {"total_training_steps": 1000})))
            common.run("image_train", out_dir=run, total_training_steps=steps, **flags)
        last = store.steps(str(run))[-1]
        models = {1: run, 2: run}
        if name == "progdist":  # each stage ends in a model for its own number of steps
            two = max(
                s
                for s in store.steps(str(run))
                if store.read(str(run), s).record["stage"] == "progdist-2"
            )
            models[2] = run / store.file_name("ema_power0.05_", two)
        files = [
            fashion.sample(run / f"step{k}", model_path=model, steps=k)
            for k, model in models.items()
        ]
        one, two_steps = (fashion.distance(args.out, file) for file in files)
        common.report(method=name, updates=last, fd_one_step=one, fd_two_steps=two_steps)
        write_grid(
            str(args.out / f"{name}.png"),
            np.concatenate([np.load(f)["arr_0"][:10] for f in files]),
            20,
        )

    common.report(hardware=common.hardware(), flops=sum(budget), of_which_teacher=budget[0])
    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(row, args.methods or METHODS))


if __name__ == "__main__":
    main()
