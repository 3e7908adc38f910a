"""Helps the ranks reach each other on a host whose own name resolves to loopback, or not at all.

Gloo listens on the address of the host's name, and on loopback if there is none. Debian gives that name 127.0.1.1, so
the ranks of other nodes are told an address at which they find only themselves. NCCL does not go by the name.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from .errors import Failure

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915
_ESTABLISHED = "01"
_TABLES = Path("/proc/self/net")


def reachable_master(values: Mapping[str, str]) -> str:
    """The master's address. A master that is known by a name which it cannot resolve itself uses loopback."""
    master, own = values["master_addr"], socket.gethostname()
    is_own_name = values["node_rank"] == "0" and master.partition(".")[0] == own.partition(".")[0]
    # A pod knows its host name, and its name in the cluster only a little later. That is waited for.
    return "127.0.0.1" if is_own_name and not (_resolve(own) or _resolve(master)) else master


def listen(master: str, port: int) -> socket.socket:
    """Listen on the master's port: on loopback if that is its address, and otherwise on every address, as PyTorch does.

    The socket allows the port to be used again at once, by rank 0 and by the next try.
    """
    host = master if _is_loopback(master) else ""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else _family(host)
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    except OSError as error:
        raise Failure(f"cannot listen on the master's port {port}: {error.strerror}; check what else uses it") from None


def gloo_interface(values: Mapping[str, str]) -> str | None:
    """The interface that Gloo should use, or None if its own choice is right or we know of no better one."""
    if sys.platform != "linux":
        return None
    own = next(filter(_can_bind, _resolve(socket.gethostname())), None)
    if own and not _is_loopback(own):
        return None
    master = values["master_addr"].strip("[]")
    if values["num_nodes"] == "1" or master == "localhost" or _is_loopback(master):
        return None if own else "lo"
    interfaces = {address: name for address, name in _addresses() if not _is_loopback(address)}
    port = int(values["master_port"])
    # On the master's own host the route to it is loopback, so there we go by where the other nodes have connected.
    for address in (*_sources_towards(master, port), *_reached_at(port)):
        if address in interfaces:
            return interfaces[address]
    names = list(interfaces.values())
    return next((name for name in (*_default_routes(), *names) if name in names), None)


def _resolve(name: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _can_bind(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False


def _sources_towards(host: str, port: int) -> Iterator[str]:
    """This machine's addresses on its routes to a host. Connecting a datagram socket sends nothing."""
    for address in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.connect((address, port))
            yield probe.getsockname()[0]


def _reached_at(port: int) -> Iterator[str]:
    """This machine's addresses at which others are connected to a port."""
    for row in (*_table("tcp")[1:], *_table("tcp6")[1:]):
        digits, _, local_port = row[1].partition(":")
        if row[3] == _ESTABLISHED and int(local_port, 16) == port:
            # The kernel prints an address as 32-bit words in the machine's byte order.
            words = (int(digits[start : start + 8], 16) for start in range(0, len(digits), 8))
            address = ipaddress.ip_address(b"".join(struct.pack("=I", word) for word in words))
            yield str(getattr(address, "ipv4_mapped", None) or address)


def _default_routes() -> list[str]:
    """The interfaces that have a default route for IPv4, the preferred one first."""
    rows = [row for row in _table("route")[1:] if row[1] == row[7] == "00000000"]
    return [row[0] for row in sorted(rows, key=lambda row: int(row[6]))]


def _addresses() -> Iterator[tuple[str, str]]:
    """Addresses with the names of their interfaces: the first IPv4 address of each, and then the global IPv6 ones."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                yield socket.inet_ntoa(reply[20:24]), name
    for digits, _, _, scope, _, name in _table("if_inet6"):
        if scope == "00":
            yield str(ipaddress.IPv6Address(int(digits, 16))), name


def _table(name: str) -> list[list[str]]:
    try:
        return [line.split() for line in (_TABLES / name).read_text().splitlines()]
    except OSError:
        return []
