"""Every method on Fashion-MNIST at the compute of the fashion-mnist preset, teacher included.

The default command gives two rows, its teacher and its end, and so does the run of ect. The FLOPs
of that run are the budget of every other row. Methods that start from a diffusion model take its
teacher, and get what is left. Finished runs are not repeated.
"""

import argparse
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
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

WHOLE_RUNS: dict[str, dict[str, Any]] = {"default": {}, "ect": {"training_mode": "ect"}}
TEACHERS = {"teacher": "default", "ect-teacher": "ect"}
_DIT = {"network": "dit", "depth": 4, "width": 128, "num_heads": 4, "patch_size": 4}
OTHERS: dict[str, dict[str, Any]] = {
    **{
        mode: {"training_mode": mode}
        for mode in (
            "cmt", "scm", "consistency_distillation", "progdist", "ict", "consistency_training",
            "meanflow", "edm", "flow",
        )
    },
    "ddpm": {"training_mode": "ddpm", "noise_schedule": "cosine", "prediction": "v"},
    "ect-unguided": {"training_mode": "ect", "guidance_scale": 1},
    "ect-from-data": {"training_mode": "ect", "guidance_scale": 1, "distill": False},
    "dit": {"training_mode": "flow", **_DIT},
    "edm2": {"training_mode": "edm", "network": "edm2"},
}  # fmt: skip
ROWS = (*TEACHERS, *WHOLE_RUNS, *OTHERS)
_PICTURED = ("teacher", "default", "ect")
_MANY_STEPS = 18


def flops(flags: dict[str, Any]) -> list[float]:
    """Of each stage."""
    plan = common.run("image_train", dry_run=True, **flags)
    found = re.findall(r"stage \S+ of (\d+) steps.*?FLOPs a step: (\S+)", plan, re.S)
    return [int(steps) * float(each) for steps, each in found]


def whole_run_for(name: str) -> str | None:
    """The run that a row needs, if any."""
    if name not in OTHERS:
        return TEACHERS.get(name, name)
    return "ect" if Pretraining in table.METHODS[OTHERS[name]["training_mode"]].groups else None


class Board:
    """The rows of one seed."""

    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        self.args, self.folder = args, args.out / f"seed{seed}"
        self.base = {"preset": "fashion-mnist", "data_dir": args.out / "train.npz", "seed": seed}
        self.base |= {"preview_interval": -1} | ({"class_cond": False} if args.no_classes else {})
        self.base |= {"total_training_steps": args.steps} if args.steps else {}
        self.flops = {name: flops(self.base | flags) for name, flags in WHOLE_RUNS.items()}

    def train_whole(self, name: str) -> None:
        common.run("image_train", out_dir=self.folder / name, **self.base | WHOLE_RUNS[name])

    def _teacher(self, run: str) -> tuple[Path, dict[str, Any]]:
        """Its weights at the end of pre-training, and the run's flags."""
        stored = dict(config.read(str(self.folder / run / "config.json")))
        return self.folder / run / run_folder.file_name("model", stored["pretrain_steps"]), stored

    def _train(self, name: str) -> Path:
        flags, allowed = self.base | OTHERS[name], sum(self.flops["ect"])
        if whole_run_for(name):
            flags, allowed = self._taught(flags["training_mode"]) | flags, self.flops["ect"][1]
        trial = sum(flops(flags | {"total_training_steps": 1000}))
        flags["total_training_steps"] = int(1000 * allowed / trial)
        common.run("image_train", out_dir=self.folder / name, **flags)
        return self.folder / name

    def _taught(self, mode: str) -> dict[str, Any]:
        """What a run of this method would have after training the teacher for itself."""
        teacher, stored = self._teacher("ect")
        return {
            "teacher_model_path": teacher,
            "lr": stored["lr"] * stored["tune_lr_scale"] * table.METHODS[mode].rate,
            "guidance_scale": stored["guidance_scale"],
        }

    def _samplers(self, name: str) -> dict[int, dict[str, Any]]:
        """The flags of sampling, by the number of steps."""
        if name in TEACHERS:
            path, stored = self._teacher(TEACHERS[name])
            return {_MANY_STEPS: {"model_path": path, "guidance_scale": stored["guidance_scale"]}}
        if name in WHOLE_RUNS:
            return {steps: {"model_path": self.folder / name} for steps in (1, 2)}
        run = self._train(name)
        if table.METHODS[OTHERS[name]["training_mode"]].kind == "diffusion":
            return {_MANY_STEPS: {"model_path": run}}
        second = run
        if name == "progdist":  # each stage ends in a model for its own number of steps
            saved = (run_folder.read(str(run), step) for step in run_folder.steps(str(run)))
            two = max(found.step for found in saved if found.record["stage"] == "progdist-2")
            second = run / run_folder.file_name("model", two)
        return {1: {"model_path": run}, 2: {"model_path": second}}

    def samples(self, name: str) -> dict[int, Path]:
        return {
            steps: fashion.sample(
                self.folder / f"samples/{name}-{steps}",
                count=self.args.samples,
                steps=steps,
                **flags,
            )
            for steps, flags in self._samplers(name).items()
        }


def row(name: str, boards: list[Board], args: argparse.Namespace) -> None:
    by_seed = [board.samples(name) for board in boards]
    for steps in by_seed[0]:
        results = [fashion.evaluated(args.out, files[steps], args.features) for files in by_seed]
        distances = [result["fd"] for result in results]
        common.report(
            method=name,
            steps=steps,
            fd=statistics.mean(distances),
            spread=statistics.stdev(distances) if len(distances) > 1 else None,
            recall=statistics.mean(result["recall"] for result in results),
            precision=statistics.mean(result["precision"] for result in results),
        )


def picture(board: Board, path: Path) -> None:
    """The default's teacher, the default and ect, from the same noise."""
    files = (next(iter(board.samples(name).values())) for name in _PICTURED)
    write_grid(
        str(path), np.concatenate([np.load(file)["arr_0"][:20] for file in files]), "grid", 20
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", help=", ".join(ROWS))
    parser.add_argument("--out", type=Path, default=Path("results/fashion"))
    parser.add_argument("--jobs", type=int, default=1, help="runs to train at once")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, help="of both whole runs, for a rehearsal")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--features", help="as in evaluate.py; default: a small classifier")
    parser.add_argument("--no_classes", action="store_true", help="give this its own --out")
    args = parser.parse_args()
    names = args.methods or ROWS
    if unknown := set(names) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    fashion.prepare(args.out)
    boards = [Board(args, seed) for seed in args.seeds]
    spent = {name: sum(stages) for name, stages in boards[0].flops.items()}
    common.report(hardware=common.hardware(), default_over_ect=spent["default"] / spent["ect"])
    needed = [run for run in WHOLE_RUNS if run in map(whole_run_for, names)]
    with ThreadPoolExecutor(args.jobs) as pool:
        for training in [pool.submit(b.train_whole, run) for b in boards for run in needed]:
            training.result()
        list(pool.map(lambda name: row(name, boards, args), names))
    if set(_PICTURED) <= set(names):
        picture(boards[0], args.out / "leaderboard.png")


if __name__ == "__main__":
    main()
