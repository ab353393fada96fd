"""The segmentation benchmark's data, written as folders of images and masks.

clean: grey and white matter in the ICBM152 2009 T1 template (Fonov et al. 2011), which nilearn
ships. Axial slices are split in blocks, with a gap on each side of a test block.
hard: the same, with Rician noise and a smooth bias field.
nuclei: a fluorescence micrograph of the 2018 Data Science Bowl (Caicedo et al. 2019), which
stardist ships with its labels. The left half trains, and the right half is held out.
"""

from pathlib import Path

import common
import nibabel
import numpy as np
from PIL import Image

ROWS = ("clean", "hard", "nuclei")
_TEST_BLOCKS, _GAP, _FIRST, _LAST = ((50, 60), (85, 95), (120, 130)), 3, 20, 146
Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""Images and their labels, by name."""


def write(row: str, folder: Path) -> None:
    """As train/ and test/ in `folder`."""
    parts = _nuclei() if row == "nuclei" else _template(degraded=row == "hard")
    for part, pairs in zip(("train", "test"), parts, strict=True):
        for name, pair in pairs.items():
            for kind, pixels in zip(("images", "masks"), pair, strict=True):
                (folder / part / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(folder / part / kind / f"{name}.png")


def _template(degraded: bool) -> tuple[Pairs, Pairs]:
    name = "datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
    t1, grey, white = (
        nibabel.load(common.shipped("nilearn", name.format(kind))).get_fdata()
        for kind in ("t1", "gm", "wm")
    )
    grey, white = grey / grey.max(), white / white.max()
    labels = np.stack([1 - grey - white, grey, white]).argmax(0).astype(np.uint8)
    image, labels = (v[2:194, 20:212].transpose(2, 1, 0)[:, ::-1] for v in (t1 / t1.max(), labels))
    image = (255 * (_degraded(image) / 1.25 if degraded else image)).clip(0, 255).astype(np.uint8)
    test = [z for start, stop in _TEST_BLOCKS for z in range(start, stop)]
    train = [z for z in range(_FIRST, _LAST) if min(abs(z - held) for held in test) > _GAP]
    return tuple({f"{z:03d}": (image[z], labels[z]) for z in part} for part in (train, test))


def _degraded(image: np.ndarray) -> np.ndarray:
    generator, axis = np.random.default_rng(0), np.linspace(-1, 1, image.shape[1])
    a, b, c = generator.uniform(-0.15, 0.15, (3, len(image), 1, 1))
    biased = image * np.exp(a * axis + b * axis[:, None] + c * (axis**2 + axis[:, None] ** 2))
    return np.hypot(
        biased + generator.normal(0, 0.08, image.shape), generator.normal(0, 0.08, image.shape)
    )


def _nuclei() -> tuple[Pairs, Pairs]:
    image, numbered = (
        np.asarray(Image.open(common.shipped("stardist", f"data/images/{kind}2d.tif")))
        for kind in ("img", "mask")
    )
    assert image.max() < 256  # though the file has 16 bits
    halves = (np.hsplit(one.astype(np.uint8), 2) for one in (image, numbered > 0))
    left, right = zip(*halves, strict=True)
    return {"left": left}, {"right": right}
