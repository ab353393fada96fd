"""Starts one process for each GPU when the user named several and used no launcher."""

import os
import signal
import socket
import subprocess
import sys
import time

from cm.ranks.network import LOOPBACK

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
)
_GRACE_SECONDS = 15


def spawn(count: int) -> int:
    """Run this command line on `count` ranks and return the job's exit status."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    ranks = [
        subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(count)
    ]

    def forward(number: int, _: object) -> None:
        for process in ranks:
            process.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    deadline = float("inf")
    while None in (codes := [process.poll() for process in ranks]):
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if time.monotonic() > deadline:  # a rank failed before the others had met it
            for process in ranks:
                process.kill()
        time.sleep(0.1)
    return int(any(codes))
