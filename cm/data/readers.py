"""Shares out reading and decoding among a rank's threads."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from cm import dist_util, log
from cm.ranks import devices, launchers

T = TypeVar("T")
R = TypeVar("R")
_PATIENCE_SECONDS = 10.0
_UNBINDING = {
    "Open MPI": "Give mpiexec --bind-to none",
    "MPICH": "Give mpiexec -bind-to none",
    "Slurm": "Ask for more with --cpus-per-task",
}
_seconds_alone = 0.0


def in_threads(read: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Threads, not processes: Pillow releases the GIL, and there is no fork to spoil or signal."""
    global _seconds_alone
    if (threads := min(len(items), dist_util.reader_threads())) > 1:
        with ThreadPoolExecutor(threads, "cm-read") as pool:
            return list(pool.map(read, items))
    began = time.thread_time()
    results = [read(item) for item in items]
    _seconds_alone += time.thread_time() - began
    if _seconds_alone > _PATIENCE_SECONDS:
        _warn_if_bound()
    return results


def _warn_if_bound() -> None:
    is_bound = dist_util.dev().type == "cuda" and len(devices.cores()) == 1 < (os.cpu_count() or 1)
    if is_bound and (mend := _UNBINDING.get(launchers.detect().launcher)):
        log.warn(f"each rank is pinned to one core, which slows its decoding. {mend}.")
