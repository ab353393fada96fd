"""Finds the images and masks of a segmentation folder, in MedSegDiff's three layouts."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cm import limits, storage
from cm.data import decode
from cm.data.sources import listing
from cm.errors import UserError

MODALITIES = ("t1", "t1ce", "t2", "flair")
_VOLUMES = (".nii.gz", ".nii")
_MASK_SUFFIX = re.compile(r"[_-](mask|seg|segmentation|gt|label)$", re.IGNORECASE)
_DELIMITERS = ",;\t|"
_HEADER = re.compile(rf'^(.*[{_DELIMITERS}])?[" ]*+img[" ]*+([{_DELIMITERS}].*)?$', re.I | re.M)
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


def find(folder: str, data_name: str, training: bool) -> list[Case]:
    """Sorted by name. For training every case has a mask."""
    files = listing(folder, "--data_dir")
    if files is None:
        raise UserError(f"--data_dir {folder} is a file. Give the folder that holds the images.")
    lists = [name for name in files if name.lower().endswith(".csv") and "/" not in name]
    paired = any(name.startswith("images/") for name in files)
    layout = data_name.upper()
    if layout == "ISIC" or (not layout and not paired and lists):
        cases = _listed(folder, _choose_list(folder, lists, training), set(files))
    elif layout == "BRATS" or (not layout and not paired and any(map(_modality, files))):
        cases = _brats(files)
    else:
        cases = _paired(files, loose=not paired and not training)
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


def _is_scan(name: str) -> bool:
    return decode.is_image(name) or name.lower().endswith(_VOLUMES)


def _paired(files: Sequence[str], loose: bool) -> list[Case]:
    """By name; a mask's may end in _mask, _seg and the like. `loose` takes a bare folder."""
    scans = list(filter(_is_scan, files))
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


def _choose_list(folder: str, lists: Sequence[str], training: bool) -> str:
    part = "Training" if training else "Test"
    fitting = [name for name in lists if f"_{part}_".lower() in name.lower()] or lists
    if len(fitting) != 1:
        raise UserError(
            f"{folder} has {len(fitting)} lists that could be meant. "
            f"Keep one, named like ISBI2016_ISIC_Part1_{part}_GroundTruth.csv."
        )
    return fitting[0]


def _text(data: bytes, where: str) -> str:
    wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "gbk", "cp1252"):
        with suppress(UnicodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text
    raise UserError(f"{where} is not text in a known encoding. Save it as CSV in UTF-8.")


def _rows(where: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and cells."""
    text = re.sub(r"\Asep=.\s*", "", _text(storage.read(where, limits.LIST_BYTES), where))
    header = _HEADER.search(text.replace("\r", "\n"))
    if header is None:
        raise UserError(f"{where} lacks the header ,img,seg. Put it above the rows.")
    delimiter = max(_DELIMITERS, key=header[0].count)
    # Strict, or an unclosed quote would swallow the rows below; but spaces may follow a quote.
    text = re.sub(rf'" +(?=[{delimiter}\r\n]|\Z)', '"', text)
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"Line {line} of {where} is not valid CSV ({error}). Look for an unclosed quote."
        ) from error


def _composed(name: str) -> str:
    """macOS keeps a letter and its accent apart, and most other systems join them."""
    return unicodedata.normalize("NFC", name)


def _listed(folder: str, name: str, files: set[str]) -> list[Case]:
    where = storage.join(folder, name)
    columns: list[int | None] = []
    composed = {_composed(file): file for file in files}
    cases = []
    for line, cells in _rows(where):
        if not any(cells) or _COMMENT.match(cells[0]):
            continue
        if not columns:
            titles = [cell.lower() for cell in cells]
            if max(titles.count("img"), titles.count("seg")) > 1:
                raise UserError(f"Line {line} of {where} has a column's title twice. Remove one.")
            if "img" in titles:  # what stands above the header is a title
                columns = [titles.index("img"), titles.index("seg") if "seg" in titles else None]
            continue
        image, mask = (cells[c] if c is not None and c < len(cells) else "" for c in columns)
        image, mask = (p and posixpath.normpath(p.replace("\\", "/")) for p in (image, mask))
        if not image:
            raise UserError(f"Line {line} of {where} has nothing under img. Fill it in.")
        image, mask = (p if p in files else composed.get(_composed(p), p) for p in (image, mask))
        for path in (image, mask) if mask else (image,):
            if path not in files:
                raise UserError(
                    f"Line {line} of {where} names {path[:200]!r}, which is not below that "
                    "folder. Paths are relative to --data_dir."
                )
        cases.append(Case(_stem(posixpath.basename(image)), (image,), mask or None))
    return cases
