"""Files, local or at any address that blobfile takes. Every write is all or nothing."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

from cm.errors import Unreachable, UserError, first_line, require

_PARTIAL = ".partial-"


def is_remote(path: str) -> bool:
    return "://" in path


@cache
def _blobs() -> Any:
    blobfile = require("blobfile", "s3", "A remote path")
    # By default blobfile retries for ever, which would hang the job, and leaves tokens on disk.
    return blobfile.create_context(retry_limit=5, save_access_token_to_disk=False)


@contextmanager
def _remote(path: str) -> Iterator[Any]:
    if not path.startswith(("s3://", "gs://", "az://", "https://")):
        raise UserError(f"{path} is no address that cm can use. Give an s3://, gs:// or az:// one.")
    if path.startswith("s3://"):
        require("boto3", "s3", "An s3:// path")
    try:
        yield _blobs()
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        translated = isinstance(error, OSError) and error.errno is None  # no system call failed
        if (
            library not in ("blobfile", "botocore", "boto3", "s3transfer", "urllib3")
            and not translated
        ):
            raise
        raise Unreachable(
            f"Cannot reach {path}: {first_line(error)}. Check the address and your credentials."
        ) from error


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    if is_remote(folder):
        return "/".join([folder.rstrip("/"), *names])
    return os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    """The folder and the file name."""
    return os.path.split(absolute(path))


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    with _remote(path) as blobs:
        return bool(blobs.exists(path))


def isdir(path: str) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    with _remote(path) as blobs:
        return bool(blobs.isdir(path))


def listdir(folder: str) -> list[str]:
    """The sorted names in a folder; none if it doesn't exist."""
    if not isdir(folder):
        return []
    if not is_remote(folder):
        return sorted(os.listdir(folder))
    with _remote(folder) as blobs:
        return sorted(blobs.listdir(folder))


def writable_folder(path: str) -> str:
    """The absolute path of a folder, made if need be, so that a bad one fails before any work."""
    path = absolute(path)
    if not is_remote(path):
        try:
            os.makedirs(path, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot make the folder {path}: {error.strerror}. Choose another."
            ) from error
        if not os.access(path, os.W_OK):
            raise UserError(f"The folder {path} is not writable. Choose another --out_dir.")
    return path


def claim_folder(path: str) -> bool:
    """Make a folder, unless it is there already."""
    if is_remote(path):
        return not isdir(path)
    with suppress(FileExistsError):
        os.mkdir(path)
        return True
    return False


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or left by an operating system or a NAS."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__")


def walk(folder: str) -> list[str]:
    """Relative paths of the files below a folder, depth first and sorted, without litter."""
    found: list[str] = []

    def visit(path: str, prefix: str, above: tuple[str, ...]) -> None:
        if is_remote(path):
            with _remote(path) as blobs:
                entries = [(entry.name, entry.is_dir) for entry in blobs.scandir(path)]
        else:
            path = os.path.realpath(path)
            if path in above:  # a link back up
                return
            with os.scandir(path) as scan:
                entries = [(entry.name, entry.is_dir()) for entry in scan]
        for name, is_folder in sorted(entries):
            if is_litter(name):
                continue
            if is_folder:
                visit(join(path, name), f"{prefix}{name}/", (*above, path))
            else:
                found.append(prefix + name)

    visit(folder, "", ())
    return found


@contextmanager
def reading(path: str) -> Iterator[IO[bytes]]:
    """Open a file for reading; a remote one is fetched in one request."""
    if is_remote(path):
        with _remote(path) as blobs, blobs.BlobFile(path, "rb", streaming=False) as file:
            yield file
    else:
        with open(path, "rb") as file:
            yield file


def read(path: str) -> bytes:
    with reading(path) as file:
        return file.read()


@contextmanager
def writing(path: str, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that appears under its name only once it is whole; `durable`, on the disk too."""
    if is_remote(path):
        with (
            _remote(path) as blobs,
            blobs.BlobFile(path, "wb", streaming=False, partial_writes_on_exc=False) as file,
        ):
            yield file
        return
    folder, name = split(path)
    partial = os.path.join(folder, f"{_PARTIAL}{uuid.uuid4().hex}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, os.path.join(folder, name))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Free some space (--keep_checkpoints prunes "
            "a run), then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            os.remove(partial)


def write(path: str, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


def copy(source: str, target: str, durable: bool = True) -> None:
    with reading(source) as old, writing(target, durable) as new:
        shutil.copyfileobj(old, new)


def remove(path: str) -> None:
    """Remove a file if it is there."""
    if is_remote(path):
        with _remote(path) as blobs, suppress(FileNotFoundError):
            blobs.remove(path)
    else:
        with suppress(FileNotFoundError):
            os.remove(path)


def remove_partial_files(folder: str) -> None:
    """Remove what killed writers left. The caller must be the folder's only writer."""
    for name in listdir(folder):
        if name.startswith(_PARTIAL):
            remove(join(folder, name))
