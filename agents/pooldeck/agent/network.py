"""How the ranks of a gang find each other."""

import contextlib
import ipaddress
import random
import re
import socket
from collections.abc import Iterator

import psutil

from pooldeck.errors import PooldeckError
from pooldeck.protocol import limits

# Below torchrun's defaults, Kubernetes' node ports, and those that the kernel hands to outgoing connections.
MASTER_PORTS = range(20_000, 29_400)

Interface = ipaddress.IPv4Interface | ipaddress.IPv6Interface


def clean_address(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.:_-]{0,253}", text.strip()):
        raise PooldeckError(f"--address {text[:80]!r} is no address. Give a host name or an IP address.")
    return text.strip()


def _interfaces() -> Iterator[tuple[str, Interface]]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for one in addresses:
            if name in up and one.family in (socket.AF_INET, socket.AF_INET6) and one.netmask:
                prefix = int(ipaddress.ip_address(one.netmask)).bit_count()
                yield name, ipaddress.ip_interface(f"{one.address.partition('%')[0]}/{prefix}")


def interfaces(first: str) -> list[str]:
    """Those that another machine could use."""
    usable = [one for _, one in _interfaces() if not (one.is_loopback or one.is_link_local)]
    return [str(one) for one in sorted(usable, key=lambda one: (str(one.ip) != first, one.version))][
        : limits.INTERFACES
    ]


def interface_towards(address: str) -> str:
    """Connecting a UDP socket sends nothing; it only looks up the route."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(address, MASTER_PORTS[0], type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            own = probe.getsockname()[0]
        return next((name for name, one in _interfaces() if str(one.ip) == own), "")
    return ""


def free_port() -> int:
    """At random, since a task that has been given one may not listen on it for minutes."""
    for port in random.sample(MASTER_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise PooldeckError(f"The node has no free port from {MASTER_PORTS[0]} to {MASTER_PORTS[-1]} for MASTER_PORT.")
