"""Which hosts are this machine, and which of its addresses reaches the others."""

from __future__ import annotations

import contextlib
import resource
import socket
from collections.abc import Iterable

import psutil

from hvdclip.errors import UserError, unknown_name


def _own_addresses() -> dict[str, list[str]]:
    found = {
        name: [x.address for x in addresses if x.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _resolve(host: str) -> str | None:
    try:
        return socket.gethostbyname(host.rpartition("@")[2])
    except (OSError, UnicodeError):
        return None


def is_local(host: str) -> bool:
    if host in ("localhost", socket.gethostname()):
        return True
    address = _resolve(host) or ""
    return address.startswith("127.") or any(address in x for x in _own_addresses().values())


def listening_address(hosts: Iterable[str], interface: str | None) -> str:
    """Loopback, unless the job spans hosts or was given an interface so that it can."""
    if interface is not None:
        if interface not in (addresses := _own_addresses()):
            raise unknown_name("--network-interface", interface, addresses)
        return addresses[interface][0]
    remote = [host for host in hosts if not is_local(host)]
    for address in filter(None, map(_resolve, remote)):
        with contextlib.suppress(OSError):
            return _address_towards(address)
    if remote:
        raise UserError(
            f"no route leads to the host {remote[0]}. Check its name, or pass --network-interface."
        )
    return "127.0.0.1"


def interface_towards(address: str) -> str:
    own = _address_towards(address)
    return next(name for name, addresses in _own_addresses().items() if own in addresses)


def _address_towards(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 22))  # It only asks for the route.
        return probe.getsockname()[0]


def raise_open_file_limit() -> None:
    """Gloo takes a socket for each peer, and a store several for each worker."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
