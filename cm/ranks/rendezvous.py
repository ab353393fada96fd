"""From one known address to a store, a lifeline and a picture of who runs where."""

import os
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from cm.ranks import network
from cm.ranks.launchers import Launch
from cm.ranks.lifeline import Hub, Spoke


@dataclass(frozen=True)
class Meeting:
    """`interface` is the one on which this rank reaches the others."""

    store: dist.Store
    lifeline: Hub | Spoke
    hosts: list[str]
    interface: str | None


def listen(host: str, port: int = 0) -> socket.socket:
    """A socket for ranks that will call `host`: on loopback only, if that is all they need."""
    address = network.LOOPBACK if network.is_loopback(host) else ""
    return socket.create_server((address, port), backlog=4096)


def meet(
    launch: Launch, host: str, port: int, listener: socket.socket | None, timeout: float
) -> Meeting:
    """Join the store at `host`. The rank that is given the `listener` serves it."""
    if listener is None:
        _wait_for(host, port, timeout)
    # TCPStore would listen on all interfaces; a socket of our own confines it.
    tcp = dist.TCPStore(
        host,
        port,
        is_master=listener is not None,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    # torchrun's store outlives restarted workers.
    store = dist.PrefixStore("cm" + os.environ.get("TORCHELASTIC_RESTART_COUNT", ""), tcp)
    hosts = exchange(store, launch, "host", socket.gethostname(), timeout)
    if alone := len(set(hosts)) == 1:
        host = network.LOOPBACK
    lifeline: Hub | Spoke
    if launch.rank == 0:
        door, token = listen(host if alone else ""), uuid.uuid4().hex
        store.set("lifeline", f"{door.getsockname()[1]} {token}")
        lifeline = Hub(door, launch.size, token, timeout)
        # A host's name often maps to loopback on the host itself; use what the others dialled.
        dialled = [link.getsockname()[0] for rank, link in lifeline.links.items() if rank]
        store.set("address", min(dialled, key=network.is_loopback))
    else:
        door_port, token = store.get("lifeline").decode().split()
        lifeline = Spoke((host, int(door_port)), launch.rank, token, timeout)
    return Meeting(store, lifeline, hosts, network.interface_towards(store.get("address").decode()))


def exchange(store: dist.Store, launch: Launch, name: str, value: str, timeout: float) -> list[str]:
    """Every rank's `value`, before there is a process group."""
    store.set(f"{name}/{launch.rank}", value)
    keys = [f"{name}/{rank}" for rank in range(launch.size)]
    deadline = time.monotonic() + timeout
    while not store.check(keys):  # store.wait would log pages of C++ on a timeout
        if time.monotonic() > deadline:
            late = [rank for rank, key in enumerate(keys) if not store.check([key])]
            raise TimeoutError(f"ranks {late[:8]} did not arrive")
        time.sleep(0.01)
    return [item.decode() for item in store.multi_get(keys)]


def _wait_for(host: str, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), min(timeout, 5)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank 0 did not answer at {host}:{port}: {error}") from error
            time.sleep(0.1)
