"""The default's three stages on colour pictures: crops of four photographs.

    pip install --no-deps scikit-image

The photographs are by NASA and SpaceX (public domain), and by Rachel Michetti and Stefan van der
Walt (CC0), as scikit-image ships them. The run is the fashion-mnist preset at half its length.
"""

import argparse
from pathlib import Path

import common
import fashion
import leaderboard
import numpy as np
from PIL import Image

from cm.checkpoints import run_folder

PHOTOGRAPHS = ("astronaut.png", "rocket.jpg", "coffee.png", "chelsea.png")
SIZE = 28


def crops(count: int, seed: int) -> np.ndarray:
    """Squares of 56 to 168 pixels from random places, scaled down."""
    photographs = [Image.open(common.shipped("skimage", f"data/{name}")) for name in PHOTOGRAPHS]
    generator, found = np.random.default_rng(seed), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = generator.integers(2 * SIZE, 6 * SIZE, endpoint=True)
        left, top = (generator.integers(length - side) for length in photograph.size)
        box = (left, top, left + side, top + side)
        found.append(np.asarray(photograph.resize((SIZE, SIZE), box=box)))
    return np.stack(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/colour"))
    parser.add_argument("--steps", type=int, default=1812)
    parser.add_argument("--samples", type=int, default=800)
    parser.add_argument("--features", default="facebook/dinov2-small", help="as in evaluate.py")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    train, test, run = (args.out / name for name in ("train.npz", "test.npz", "run"))
    np.savez(train, crops(20_000, seed=0))
    np.savez(test, crops(args.samples, seed=1))

    flags = {"preset": "fashion-mnist", "data_dir": train, "channels": 3, "class_cond": False}
    flags |= {"total_training_steps": args.steps, "preview_interval": -1}
    ends = np.cumsum([steps for steps, _ in leaderboard.stages(flags)])
    common.run("image_train", out_dir=run, **flags)

    for name, end, steps in zip(leaderboard.STAGES_OF_DMD, ends, (18, 1, 1), strict=True):
        sampler = {"model_path": run / run_folder.file_name("model", int(end)), "steps": steps}
        samples = fashion.sample(args.out / name, count=args.samples, channels=3, **sampler)
        result = fashion.evaluated(args.out, samples, args.features)
        figures = {key: result[key] for key in ("fd", "recall", "precision")}
        common.report(method=name, steps=steps, **figures)


if __name__ == "__main__":
    main()
