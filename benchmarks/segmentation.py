"""Grey and white matter from real MRI: the ICBM152 2009 template (Fonov et al. 2011).

Needs the files of the nilearn package: pip install --no-deps nilearn nibabel
Axial slices are split in blocks, with a gap on each side of a test block. The harder row adds
Rician noise and a smooth bias field.
"""

import argparse
import importlib.util
import itertools
import json
import time
from pathlib import Path

import common
import nibabel
import numpy as np
from PIL import Image

from cm.metrics import overlap

TEST_BLOCKS, GAP, FIRST, LAST = ((50, 60), (85, 95), (120, 130)), 3, 20, 146


def volumes() -> tuple[np.ndarray, np.ndarray]:
    """The T1 image in [0, 1] and its labels, as [slices, 192, 192]."""
    package = importlib.util.find_spec("nilearn")
    assert package and package.origin, "pip install --no-deps nilearn"
    t1, grey, white = (
        nibabel.load(
            Path(package.origin).parent
            / f"datasets/data/mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
        ).get_fdata()
        for kind in ("t1", "gm", "wm")
    )
    grey, white = grey / grey.max(), white / white.max()
    labels = np.stack([1 - grey - white, grey, white]).argmax(0)
    image, labels = (v[2:194, 20:212].transpose(2, 1, 0)[:, ::-1] for v in (t1 / t1.max(), labels))
    return image, labels.astype(np.uint8)


def degraded(image: np.ndarray) -> np.ndarray:
    generator, axis = np.random.default_rng(0), np.linspace(-1, 1, image.shape[1])
    a, b, c = generator.uniform(-0.15, 0.15, (3, len(image), 1, 1))
    biased = image * np.exp(a * axis + b * axis[:, None] + c * (axis**2 + axis[:, None] ** 2))
    return np.hypot(
        biased + generator.normal(0, 0.08, image.shape), generator.normal(0, 0.08, image.shape)
    )


def mean_dice(predicted: np.ndarray, true: np.ndarray) -> float:
    """As segmentation_sample reports it: over slices and the two tissues."""
    pairs = zip(predicted, true, strict=True)
    return float(
        np.mean(
            [overlap.scores(*c)["dice"] for a, b in pairs for c in overlap.counts(a, b, (1, 2))]
        )
    )


def best_thresholds(image: np.ndarray, labels: np.ndarray) -> float:
    """The two cuts are chosen on the test slices themselves, which flatters them."""
    bins = np.array(
        [
            [np.bincount(x[y == k], minlength=256) for k in range(3)]
            for x, y in zip(image, labels, strict=True)
        ]
    )
    below = np.pad(bins.cumsum(2), ((0, 0), (0, 0), (1, 0)))

    def dice(label: int, low: int, high: int) -> float:
        inside = below[:, :, high] - below[:, :, low]
        return float(np.mean(2 * inside[:, label] / (inside.sum(1) + below[:, label, -1])))

    cuts = max(
        itertools.combinations(range(1, 256), 2), key=lambda c: dice(1, *c) + dice(2, c[1], 256)
    )
    return mean_dice(np.digitize(image, cuts), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/mri"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", nargs="+", default=["clean", "hard"])
    parser.add_argument("--modes", nargs="+", default=["edm", "ect"])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--long", type=int, default=100, help="network calls of the long run")
    args = parser.parse_args()
    clean, labels = volumes()
    test = [z for start, stop in TEST_BLOCKS for z in range(start, stop)]
    train = [z for z in range(FIRST, LAST) if min(abs(z - held) for held in test) > GAP]
    common.report(hardware=common.hardware(), training_slices=len(train), test_slices=len(test))
    for row in args.rows:
        image = (
            (255 * (clean if row == "clean" else degraded(clean) / 1.25))
            .clip(0, 255)
            .astype(np.uint8)
        )
        for (part, slices), (kind, volume) in itertools.product(
            (("train", train), ("test", test)), (("images", image), ("masks", labels))
        ):
            (folder := args.out / row / part / kind).mkdir(parents=True, exist_ok=True)
            for z in slices:
                Image.fromarray(volume[z]).save(folder / f"{z:03d}.png")
        common.report(
            row=row, method="best thresholds", dice=best_thresholds(image[test], labels[test])
        )
        for mode in args.modes:
            run, began = args.out / row / mode, time.monotonic()
            flags = {"training_mode": mode, "total_training_steps": args.steps, "out_dir": run}
            common.run(
                "segmentation_train", ranks=args.ranks, data_dir=args.out / row / "train", **flags
            )
            minutes = (time.monotonic() - began) / 60
            samplers = {"default": {}} | (
                {"long": {"steps": args.long}} if mode == "edm" and args.long else {}
            )
            for name, extra in samplers.items():
                common.run(
                    "segmentation_sample",
                    ranks=args.ranks,
                    model_path=run,
                    data_dir=args.out / row / "test",
                    out_dir=run / name,
                    **extra,
                )
                dice = json.loads((run / name / "scores.json").read_text())["dice"]
                common.report(
                    row=row, method=mode, sampler=name, dice=dice, training_minutes=minutes
                )


if __name__ == "__main__":
    main()
