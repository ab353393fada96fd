"""Ends every rank when one fails, whatever the launcher, and shows the first cause once.

Each rank keeps a TCP connection to rank 0 and a thread that waits on it. That thread is free even
when the main one is stuck in a collective, and a killed process closes its socket at once.
"""

import os
import selectors
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

_FAREWELL, _END = b"\1", b"\0"
# A death makes the survivors' collectives raise; wait this long to tell the cause from its echoes.
_ECHO_SECONDS = 0.5
_PATIENCE_SECONDS = 10


def die(text: str = "") -> NoReturn:
    """Exit at once. Exit handlers could wait for peers that are gone."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    _tell(text)
    os._exit(1)


def _tell(text: str) -> None:
    # Not through sys.stderr, which torch's exception hook swaps for a buffer.
    with suppress(OSError):
        os.write(2, (text and text.rstrip("\n") + "\n").encode(errors="replace"))


def _death(rank: int) -> str:
    return (
        f"error: rank {rank} died without a message: it was killed (often for lack of host memory; "
        "see dmesg), crashed, or lost its network. Run the same command again to resume."
    )


def _keep_alive(link: socket.socket) -> None:
    """Notice within about 20 s a host that vanishes without closing its sockets."""
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 3), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _receive(link: socket.socket) -> bytes | None:
    """One message, or None if the peer went without one."""
    data = b""
    while not data.endswith(_END):
        try:
            part = link.recv(65536)
        except OSError:
            return None
        if not part:
            return None
        data += part
    return data[:-1]


class Hub:
    """Rank 0's side: collects reports, prints the first and tells everyone to exit."""

    def __init__(self, listener: socket.socket, size: int, token: str, timeout: float) -> None:
        self.links: dict[int, socket.socket] = {}
        listener.settimeout(timeout)
        while len(self.links) < size - 1:
            link, _ = listener.accept()
            link.settimeout(timeout)
            greeting, _, rank = (_receive(link) or b"").decode(errors="replace").partition(" ")
            if greeting != token:  # a port scanner, or another job
                link.close()
                continue
            _keep_alive(link)
            link.sendall(_END)
            self.links[int(rank)] = link
        listener.close()
        self._own, self.links[0] = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, daemon=True, name="cm-lifeline")
        self._thread.start()

    def fail(self, text: str) -> NoReturn:
        _report(self._own, text)

    def leave(self, failure: str) -> None:
        """Wait for the others: Open MPI kills stragglers once the first rank has gone."""
        self._own.sendall(_FAREWELL + _END)
        _await_the_others(self._thread, failure)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, link in self.links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        reports: list[str] = []
        deaths: list[str] = []
        while selector.get_map() and not deaths:
            ready = selector.select(_ECHO_SECONDS if reports else None)
            if not ready:
                break
            for key, _ in ready:
                selector.unregister(key.fileobj)
                message = _receive(self.links[key.data])
                if message is None:
                    deaths.append(_death(key.data))
                elif message != _FAREWELL:
                    reports.append(message.decode(errors="replace"))
        causes = deaths + reports
        if causes:
            _tell(causes[0])
        for link in self.links.values():
            with suppress(OSError):
                link.sendall(_END if causes else _FAREWELL + _END)
        if causes:
            die()


class Spoke:
    """The side of every other rank."""

    def __init__(self, address: tuple[str, int], rank: int, token: str, timeout: float) -> None:
        self._rank = rank
        self._link = socket.create_connection(address, timeout)
        self._link.sendall(f"{token} {rank}".encode() + _END)
        if self._link.recv(1) != _END:
            raise ConnectionError("rank 0 closed the connection")
        _keep_alive(self._link)
        self._thread = threading.Thread(target=self._watch, daemon=True, name="cm-lifeline")
        self._thread.start()

    def fail(self, text: str) -> NoReturn:
        _report(self._link, text)

    def leave(self, failure: str) -> None:
        with suppress(OSError):
            self._link.sendall(_FAREWELL + _END)
        _await_the_others(self._thread, failure)

    def _watch(self) -> None:
        message = _receive(self._link)
        if message != _FAREWELL:
            die(_death(0) if message is None and self._rank == 1 else "")


def _await_the_others(watcher: threading.Thread, failure: str) -> None:
    """If they stay on after this rank has failed, they are waiting for it."""
    watcher.join(_PATIENCE_SECONDS if failure else None)
    if watcher.is_alive():
        die(failure)


def _report(link: socket.socket, text: str) -> NoReturn:
    with suppress(OSError):
        link.sendall(text.encode(errors="replace").replace(_END, b"") + _END)
    time.sleep(_PATIENCE_SECONDS)  # the watching thread ends the process first
    die(text)
