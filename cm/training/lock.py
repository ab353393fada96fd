"""Keeps a second live job out of a run's folder."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from cm import log, storage
from cm.errors import UserError

_NAME = ".lock"
_GRACE_SECONDS = 2
BEAT_SECONDS = 5.0


@contextmanager
def holding(folder: str) -> Iterator[None]:
    """For rank 0. A killed job leaves nothing that needs clearing by hand."""
    busy = UserError(
        f"Another live job is training in {folder}. Stop it, or use another --out_dir."
    )
    path = storage.join(storage.writable_folder(folder), _NAME)
    if storage.is_remote(folder):
        with _leased(path, busy):
            yield
        return
    lock = FileLock(path)
    try:
        lock.acquire(timeout=_GRACE_SECONDS)  # the ranks of a killed job may still be dying
    except Timeout:
        raise busy from None
    except (NotImplementedError, OSError):
        log.warn(f"{folder} is on a file system without locks; do not start a second job in it.")
    try:
        storage.remove_partial_files(folder)
        yield
    finally:
        lock.release()


@contextmanager
def _leased(path: str, busy: UserError) -> Iterator[None]:
    """Object stores have no locks, so a live job keeps rewriting a file that others watch."""
    if storage.exists(path):
        before = storage.read(path)
        for _ in range(6):
            time.sleep(BEAT_SECONDS / 2)
            if storage.exists(path) and storage.read(path) != before:
                raise busy
    done = threading.Event()

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(UserError):
                storage.write(path, str(time.time_ns()).encode())

    storage.write(path, str(time.time_ns()).encode())
    thread = threading.Thread(target=beat, daemon=True, name="cm-lease")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(UserError):
            storage.remove(path)
