"""Finds the images and masks of a segmentation folder, in MedSegDiff's three layouts."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cm import limits, log, storage, text
from cm.data import decode, lists, released
from cm.data.sources import listing
from cm.errors import UserError

MODALITIES = ("t1", "t1ce", "t2", "flair")
_VOLUMES = (".nii.gz", ".nii")
_MASK_SUFFIX = re.compile(r"[_-](mask|seg|segmentation|gt|label)$", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # a spreadsheet's #REF! is a cell, not a comment


@dataclass(frozen=True)
class Case:
    """`images` hold the channels, in order. Paths are relative to the data's folder."""

    name: str
    images: tuple[str, ...]
    mask: str | None

    @property
    def is_volume(self) -> bool:
        return self.images[0].lower().endswith(_VOLUMES)


def find(folder: str, data_name: str, training: bool, as_released: bool = False) -> list[Case]:
    """Sorted by name. For training every case has a mask."""
    files = listing(folder, "--data_dir")
    if files is None:
        raise UserError(f"--data_dir {folder} is a file. Give the folder that holds the images.")
    scans = [name for name in files if _is_scan(name, as_released)]
    tables = [name for name in files if name.lower().endswith(".csv") and "/" not in name]
    paired = any(name.startswith("images/") for name in files)
    layout = data_name.upper()
    if layout == "ISIC" or (not layout and not paired and tables):
        cases = _listed(folder, _choose_list(folder, tables, training), files, as_released)
    elif layout == "BRATS" or (not layout and not paired and any(map(_modality, files))):
        cases = _brats(files)
    else:
        cases = _paired(scans, loose=not paired and not training)
    if not cases:
        raise UserError(
            f"{folder} holds no {data_name or 'segmentation'} data. Give a folder with images/ and "
            "masks/, an ISIC list, or BraTS cases; docs/segmentation.md shows each."
        )
    names: dict[str, Case] = {}
    for case in cases:
        if names.setdefault(case.name, case) is not case:
            other = names[case.name].images[0]
            raise UserError(f"{other} and {case.images[0]} share the name {case.name}. Rename one.")
        if training and case.mask is None:
            raise UserError(
                f"{storage.join(folder, case.images[0])} has no mask. Add or remove it."
            )
    return sorted(cases, key=lambda case: case.name)


def _stem(path: str) -> str:
    return posixpath.splitext(path[:-3] if path.lower().endswith(".gz") else path)[0]


def _is_scan(name: str, as_released: bool) -> bool:
    is_image = released.is_image if as_released else decode.is_image
    return is_image(name) or name.lower().endswith(_VOLUMES)


def _paired(scans: Sequence[str], loose: bool) -> list[Case]:
    """By name; a mask's may end in _mask, _seg and the like. `loose` takes a bare folder."""
    prefix = "" if loose else "images/"
    images = [(_stem(name.removeprefix(prefix)), name) for name in scans if name.startswith(prefix)]
    known = {stem for stem, _ in images}
    masks: dict[str, str] = {}
    for name in scans if not loose else ():
        if name.startswith("masks/"):
            stem = _stem(name.removeprefix("masks/"))
            stem = stem if stem in known else _MASK_SUFFIX.sub("", stem)
            if masks.setdefault(stem, name) != name:
                raise UserError(f"{masks[stem]} and {name} are masks of one image. Remove one.")
    cases = [Case(stem, (name,), masks.get(stem)) for stem, name in images]
    if (spare := sorted(set(masks) - known)) and all(case.mask for case in cases):
        raise UserError(f"The mask {masks[spare[0]]} has no image. Add one, or remove the mask.")
    return cases


def _modality(path: str) -> str | None:
    if not path.lower().endswith(_VOLUMES):
        return None
    fields = _stem(posixpath.basename(path)).lower().split("_")
    return next((f for f in [*fields[3:4], *fields[::-1]] if f in (*MODALITIES, "seg")), None)


def _brats(files: Sequence[str]) -> list[Case]:
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for name in files:
        kind = _modality(name)
        if kind and folders[posixpath.dirname(name)].setdefault(kind, name) != name:
            raise UserError(
                f"{name} is a second {kind} volume in its folder. Keep one case in each."
            )
    for folder, found in folders.items():
        if missing := [kind for kind in MODALITIES if kind not in found]:
            raise UserError(
                f"The case {folder or '.'} has no {missing[0]} volume. Add or remove it."
            )
    return [
        Case(folder or "case", tuple(found[kind] for kind in MODALITIES), found.get("seg"))
        for folder, found in folders.items()
    ]


def _choose_list(folder: str, tables: Sequence[str], training: bool) -> str:
    part = "Training" if training else "Test"
    fitting = [name for name in tables if f"_{part}_".lower() in name.lower()] or tables
    if len(fitting) != 1:
        raise UserError(
            f"{folder} has {len(fitting)} lists that could be meant. "
            f"Keep one, named like ISBI2016_ISIC_Part1_{part}_GroundTruth.csv."
        )
    return fitting[0]


def _listed(folder: str, name: str, files: Sequence[str], as_released: bool) -> list[Case]:
    where, finder = storage.join(folder, name), lists.Finder(files)
    contents = text.decoded(storage.read(where, limits.LIST_BYTES), where)
    if not lists.has_header(contents, ["img"]):
        raise UserError(f"{where} lacks the header ,img,seg. Put it above the rows.")

    def file_of(row: lists.Row, title: str) -> str | None:
        written = row.cells.get(title, "")
        if written and finder.get(written) is None:
            raise UserError(
                f"Line {row.line} of {where} names {written[:200]!r}, which is not below that "
                "folder. Paths are relative to --data_dir."
            )
        return finder.get(written)

    cases = []
    for row in lists.rows(contents, where, ["img"], also=["seg"]):
        if _COMMENT.match(row.first):
            if (
                as_released
                or row.first.startswith("# ")
                or not finder.get(row.cells.get("img", ""))
            ):
                continue
            log.notice(f"rows of {where} that begin with # are used; '# ' begins a comment.")
        if (image := file_of(row, "img")) is None:
            raise UserError(f"Line {row.line} of {where} has nothing under img. Fill it in.")
        cases.append(Case(_stem(posixpath.basename(image)), (image,), file_of(row, "seg")))
    return cases
