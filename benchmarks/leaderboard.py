"""Every method on Fashion-MNIST at the compute of the fashion-mnist preset, teacher included.

The preset runs first. Methods that start from a diffusion model take its teacher, and get the
FLOPs that it had left; the others get all of them. Finished runs are not repeated.
"""

import argparse
import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import fashion
import numpy as np

from cm import config
from cm.checkpoints import run_folder
from cm.generation.outputs import write_grid
from cm.methods import table
from cm.methods.options import Pretraining

METHODS: dict[str, dict[str, Any]] = {
    "ect": {"training_mode": "ect"},
    "ict": {"training_mode": "ict"},
    "consistency_training": {"training_mode": "consistency_training"},
    "consistency_training-no-lag": {"training_mode": "consistency_training", "start_ema": 0},
    "edm": {"training_mode": "edm"},
    "ddpm": {"training_mode": "ddpm", "noise_schedule": "cosine", "prediction": "v"},
    "ect-unguided": {"training_mode": "ect", "guidance_scale": 1},
    "ect-from-data": {"training_mode": "ect", "guidance_scale": 1, "distill": False},
    "cmt": {"training_mode": "cmt"},
    "scm": {"training_mode": "scm"},
    "consistency_distillation": {"training_mode": "consistency_distillation"},
    "progdist": {"training_mode": "progdist"},
}


def stages(flags: dict[str, Any]) -> list[tuple[int, float]]:
    """The steps and FLOPs of each."""
    plan = common.run("image_train", dry_run=True, **flags)
    found = re.findall(r"stage \S+ of (\d+) steps.*?FLOPs a step: (\S+)", plan, re.S)
    return [(int(steps), int(steps) * float(each)) for steps, each in found]


class Board:
    def __init__(self, out: Path, steps: int | None, samples: int) -> None:
        self.out, self.samples = out, samples
        self.base = {"preset": "fashion-mnist", "data_dir": out / "train.npz"}
        self.base |= {"preview_interval": -1} | ({"total_training_steps": steps} if steps else {})
        (switch, self.teaching), (_, self.tuning) = stages(self.base)
        self.teacher = out / "ect" / run_folder.file_name("model", switch)
        self.preset: Future[None] | None = None

    def train(self, name: str) -> None:
        flags, allowed = self.base | METHODS[name], self.teaching + self.tuning
        if name != "ect":
            if Pretraining in table.METHODS[flags["training_mode"]].groups:
                flags, allowed = self._taught() | flags, self.tuning
            trial = sum(flops for _, flops in stages(flags | {"total_training_steps": 1000}))
            flags["total_training_steps"] = int(1000 * allowed / trial)
        common.run("image_train", out_dir=self.out / name, **flags)

    def _taught(self) -> dict[str, Any]:
        """What a run would have after training the preset's teacher for itself."""
        while not self.teacher.exists():
            if self.preset is not None and self.preset.done():
                self.preset.result()
            time.sleep(1)
        preset = config.read(str(self.out / "ect/config.json"))
        return {
            "teacher_model_path": self.teacher,
            "lr": preset["lr"] * preset["tune_lr_scale"],
            "guidance_scale": preset["guidance_scale"],
        }

    def row(self, name: str) -> None:
        run = self.out / name
        if not (run / "calls1").exists():
            self.train(name)
        saved = run_folder.steps(str(run))
        models = dict.fromkeys((1, 2, 18) if name in ("edm", "ddpm") else (1, 2), run)
        if name == "progdist":  # each stage ends in a model for its own number of steps
            two = max(
                s for s in saved if run_folder.read(str(run), s).record["stage"] == "progdist-2"
            )
            models[2] = run / run_folder.file_name("model", two)
        files = {
            k: fashion.sample(run / f"calls{k}", count=self.samples, model_path=model, steps=k)
            for k, model in models.items()
        }
        scores = {f"fd_{k}": fashion.distance(self.out, file) for k, file in files.items()}
        common.report(method=name, updates=saved[-1], **scores)
        shown = [np.load(files[k])["arr_0"][:10] for k in (1, max(files))]
        write_grid(str(self.out / f"{name}.png"), np.concatenate(shown), "grid", 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help=", ".join(METHODS))
    parser.add_argument("--out", type=Path, default=Path("results/fashion"))
    parser.add_argument("--jobs", type=int, default=1, help="methods to train at once")
    parser.add_argument("--steps", type=int, help="of the preset, for another budget")
    parser.add_argument("--samples", type=int, default=2000)
    args = parser.parse_args()
    fashion.prepare(args.out)
    board, names = Board(args.out, args.steps, args.samples), args.methods or METHODS
    common.report(hardware=common.hardware(), teaching=board.teaching, tuning=board.tuning)
    with ThreadPoolExecutor(args.jobs) as pool:
        if "ect" in names or not (args.out / "ect").exists():
            board.preset = pool.submit(board.row, "ect")
        rows = [pool.submit(board.row, name) for name in names if name != "ect"]
    for row in filter(None, (board.preset, *rows)):
        row.result()


if __name__ == "__main__":
    main()
