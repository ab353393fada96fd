"""Class names from the paths of files."""

import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cm import limits
from cm.errors import UserError

Classes = tuple[tuple[str, ...], NDArray[np.int64]]
"""The names, and each file's index among them."""


def from_paths(paths: Sequence[str], how: str, prefix_first: bool = False) -> Classes | None:
    """By --labels; None where `auto` finds no classes."""
    if how == "prefix":
        return _numbered(_prefixes(paths))
    folders = _folders(paths)
    if how == "folders":
        if not all(folders):
            raise UserError(
                f"--labels folders needs every image in a class folder, but "
                f"{paths[folders.index('')]} is in none. Move it."
            )
        return _numbered(folders, by_value=True)
    by_folder = _numbered(folders, by_value=True) if all(folders) else None
    if by_folder and not prefix_first:
        return by_folder
    prefixes = _prefixes(paths)
    # One picture to a prefix is a serial number, and a long number is a date.
    distinct = set(prefixes)
    plausible = 2 <= len(distinct) <= len(paths) / 2 and not any(
        "." in prefix or (prefix.isdigit() and len(prefix) > 5) for prefix in distinct
    )
    return _numbered(prefixes) if plausible else by_folder


def from_numbers(labels: NDArray[Any], where: str) -> Classes:
    """A class for every number from 0 to the highest."""
    numeric = labels.dtype.kind in "biuf" and labels.ndim == 1
    if not numeric or not ((labels >= 0) & (labels == np.floor(labels))).all():
        raise UserError(f"The labels in {where} must be whole numbers from 0 up, one to an image.")
    if labels.max() >= limits.CLASSES:
        raise UserError(
            f"{where} has the label {labels.max()}, which makes over {limits.CLASSES:,} classes. "
            "Number the classes 0, 1, 2 and so on, or train with --class_cond False."
        )
    return tuple(map(str, range(int(labels.max()) + 1))), labels.astype(np.int64)


def loose_file(paths: Sequence[str]) -> str | None:
    """An image that lies beside what would otherwise be class folders."""
    folders = _folders(paths)
    return paths[folders.index("")] if "" in folders and len(set(folders)) > 2 else None


def _folders(paths: Sequence[str]) -> list[str]:
    """The first folder in which the paths differ."""
    shared = posixpath.commonprefix([min(paths), max(paths)]).rfind("/") + 1
    return [path[shared : max(path.find("/", shared), shared)] for path in paths]


def _prefixes(paths: Sequence[str]) -> list[str]:
    return [path.rpartition("/")[2].partition("_")[0] for path in paths]


def _numbered(labels: Sequence[str], by_value: bool = False) -> Classes:
    names = sorted(set(labels))
    if len(names) > limits.CLASSES:
        raise UserError(
            f"The files' names make {len(names):,} classes, and the limit is {limits.CLASSES:,}. "
            "Group the files, or train with --class_cond False."
        )
    if by_value and all(name.isdecimal() for name in names):
        names.sort(key=int)
    index = {name: number for number, name in enumerate(names)}
    return tuple(names), np.array([index[label] for label in labels], np.int64)
