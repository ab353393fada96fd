"""Numbered pictures, whatever holds them: a folder, a zip, arrays or one file."""

import copy
import hashlib
import io
import json
import os
import posixpath
import threading
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from importlib import resources
from typing import IO, Self

import numpy as np

from cm import dist_util, limits, log, storage
from cm.data import classes, decode
from cm.data.arrays import Arrays
from cm.data.classes import Classes
from cm.data.decode import Pixels
from cm.data.mirror import Mirror
from cm.errors import Unreadable, UserError, parsing
from cm.flags import Size

DEMO = str(resources.files("cm.data") / "digits.npz")
_LABELS = "dataset.json"


class Source(ABC):
    """`names` are relative paths, or numbers for arrays."""

    path: str
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)

    def where(self, index: int) -> str:
        return storage.join(self.path, self.names[index])

    def files(self) -> list[str]:
        """The paths that it reads."""
        return [self.path]

    @abstractmethod
    def read(self, index: int, at_least: Size | None = None) -> Pixels:
        """With `at_least`, the picture may come back reduced, though not below that."""

    def classes(self, how: str = "auto", prefix_first: bool = False) -> Classes | None:
        return classes.from_paths(self.names, how, prefix_first)

    def spread(self, count: int) -> list[int]:
        """At most `count` indices, evenly spaced."""
        return sorted(set(np.linspace(0, len(self) - 1, count).astype(int).tolist()))

    def fingerprint(self) -> str:
        """Of all names and a few pictures: enough to notice another data set, wherever it lies."""
        return _digest(self.names) + "".join(f"-{self._mark(i)}" for i in self.spread(8))

    def as_trained_on(self, fingerprint: str) -> Self:
        """A run of the first release, which read fewer formats, goes on with the files it had."""
        if not fingerprint:
            return self
        fewer = [name for name in self.names if name.lower().endswith(decode.FIRST_EXTENSIONS)]
        if len(fewer) == len(self) or _digest(fewer) not in fingerprint.split("-"):
            return self
        log.notice(f"this run began without {len(self) - len(fewer)} pictures, and goes on so.")
        older = copy.copy(self)
        older.names = fewer
        return older

    def _mark(self, index: int) -> str:
        with suppress(Unreadable):
            return f"{zlib.crc32(self.read(index).tobytes()):08x}"
        return "?"


def _digest(names: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(names).encode(errors="replace")).hexdigest()[:16]


def same_data(before: str, now: str) -> bool:
    """Compare fingerprints. A file that was unreadable may have been mended."""
    old, new = before.split("-"), now.split("-")
    return len(old) == len(new) and all(
        a == b or "?" in (a, b) for a, b in zip(old, new, strict=True)
    )


class Files(Source):
    def __init__(self, folder: str, names: Sequence[str], mirror: Mirror) -> None:
        self.path, self.names, self._mirror = folder, names, mirror

    def files(self) -> list[str]:
        return [self.where(index) for index in range(len(self))]

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        return storage.reading(self._mirror.local(storage.join(self.path, name)))

    def read(self, index: int, at_least: Size | None = None) -> Pixels:
        where = self.where(index)
        with parsing(where, "Replace it."), self.open(self.names[index]) as file:
            return decode.clean(decode.opened(file, where, at_least), where)


class Zip(Files):
    def __init__(self, path: str, mirror: Mirror) -> None:
        with parsing(path, "Pack it again."):
            self._archive = zipfile.ZipFile(mirror.local(path))
        # In early releases of Python 3.12 and 3.13, threads move each other's place in the file.
        self._turn = threading.Lock()
        listed = self._archive.namelist()
        names = _pictures(
            path, [name for name in listed if not any(map(storage.is_litter, name.split("/")))]
        )
        for name in names:
            storage.check_depth(path, name)
        super().__init__(path, sorted(names, key=lambda name: name.split("/")), mirror)

    def files(self) -> list[str]:
        return [self.path]

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        info = self._archive.getinfo(name)
        limits.check_member(f"{name} in {self.path}", info.compress_size, info.file_size)
        with self._turn, self._archive.open(info) as member:
            # Without a size, zipfile inflates a gigabyte before it notices a false header.
            return io.BytesIO(member.read(info.file_size))

    def classes(self, how: str = "auto", prefix_first: bool = False) -> Classes | None:
        """NVIDIA's EDM archives number their folders, and keep labels in dataset.json."""
        if how != "auto" or _LABELS not in self._archive.namelist():
            return super().classes(how, prefix_first)
        where = storage.join(self.path, _LABELS)
        with parsing(where, "Pack it again."), self.open(_LABELS) as file:
            try:
                listed = dict(json.load(file)["labels"] or ())
                labels = np.array([listed[name] for name in self.names]) if listed else None
            except (ValueError, KeyError, TypeError):  # it may be another program's file
                log.warn(f"{where} is passed over: it does not give every picture a label.")
                return super().classes(how, prefix_first)
        return None if labels is None else classes.from_numbers(labels, where)


class Stack(Source):
    def __init__(self, path: str, mirror: Mirror) -> None:
        self.path, self.arrays = path, Arrays(path, mirror)
        self.images = self.arrays.images()
        self.names = [f"{index:06d}" for index in range(len(self.images))]

    def read(self, index: int, at_least: Size | None = None) -> Pixels:
        pixels = np.array(self.images[index])
        return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32) / np.float32(257)

    def classes(self, how: str = "auto", prefix_first: bool = False) -> Classes | None:
        if how != "auto":
            raise UserError(f"--labels {how} needs files; {self.path} keeps its labels in arr_1.")
        labels = self.arrays.labels(len(self))
        return None if labels is None else classes.from_numbers(labels, self.path)


def open_source(path: str, flag: str, mirror: Mirror | None = None) -> Source:
    """All ranks must call; only rank 0 lists a folder. `flag` is how the user gave the path."""
    path, mirror = storage.absolute(path), mirror or Mirror()
    names = dist_util.from_rank0(lambda: listing(path, flag))
    source: Source
    if names is not None:
        source = Files(path, _pictures(path, names), mirror)
    elif decode.is_image(path):
        source = Files(posixpath.dirname(path), [os.path.basename(path)], mirror)
    elif path.lower().endswith(".zip"):
        source = Zip(path, mirror)
    elif path.lower().endswith((".npz", ".npy")):
        source = Stack(path, mirror)
    else:
        raise UserError(
            f"{flag} {path} is no folder, picture, .zip, .npz or .npy. Give one of those."
        )
    if not len(source):
        kinds = ", ".join(extension[1:] for extension in decode.EXTENSIONS)
        packed = [name for name in names or () if name.lower().endswith((".zip", ".npz", ".npy"))]
        mend = f"To use {packed[0]}, name that file itself." if packed else "Check the path."
        raise UserError(f"{flag} {path} holds no pictures ({kinds}). {mend}")
    return source


def _pictures(container: str, names: Sequence[str]) -> list[str]:
    if others := [name for name in names if name.lower().endswith(decode.UNSUPPORTED)]:
        log.warn(
            f"{len(others)} picture(s) in {container}, such as {others[0]}, are left out, because "
            "cm does not read their format. Convert them to PNG or JPEG."
        )
    return [name for name in names if decode.is_image(name)]


def listing(path: str, flag: str) -> list[str] | None:
    """The files below a folder; None for a file."""
    if storage.isdir(path):
        return storage.walk(path)
    if not storage.exists(path):
        raise UserError(f"{flag} {path} does not exist. Check the path.")
    return None
