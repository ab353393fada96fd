"""Addresses and interfaces. Nothing here sends a packet."""

import ipaddress
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.")


def interfaces() -> dict[str, str]:
    """This host's IPv4 addresses and their interfaces' names. Linux only; else empty."""
    found: dict[str, str] = {}
    if sys.platform == "linux":
        import fcntl

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            for _, name in socket.if_nameindex():
                with suppress(OSError):  # an interface without an address
                    reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                    found[socket.inet_ntoa(reply[20:24])] = name
    return found


def interface_towards(address: str) -> str | None:
    """The interface that the routing table picks for `address`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return interfaces().get(probe.getsockname()[0])


def address_of(host: str, its_addresses: Sequence[str], mine: Sequence[str]) -> str:
    """How to reach another host: by its name, or else by its address nearest to one of ours."""
    with suppress(OSError):
        resolved = socket.gethostbyname(host)
        if not is_loopback(resolved):
            return resolved

    def distance(address: str) -> int:
        bits = int(ipaddress.IPv4Address(address))
        return min((bits ^ int(ipaddress.IPv4Address(own)) for own in mine), default=0)

    # An address that both hosts have, such as a container bridge's, leads nowhere.
    foreign = [a for a in its_addresses if not is_loopback(a) and a not in mine]
    return min(foreign, key=distance, default=host)
