"""Questions about addresses and ports."""

import ipaddress
import resource
import socket
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"
OPEN_FILES = 65536


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def free_port(host: str = LOOPBACK) -> int:
    with socket.create_server((host, 0), family=_family(host)) as probe:
        return int(probe.getsockname()[1])


def can_bind(host: str, port: int = 0) -> bool:
    """With no port, this says whether the host is this machine."""
    with suppress(OSError, TypeError), socket.create_server((host, port), family=_family(host)):
        return True
    return False


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def reachable(host: str) -> str:
    """The address at which to reach a server that is bound to `host`."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def address_seen_by(host: str, port: int) -> str:
    """This machine's address on the route to a server."""
    with socket.create_connection((host, port), timeout=10) as connection:
        return str(connection.getsockname()[0])


def interface_of(address: str) -> str | None:
    """The network interface of one of this machine's addresses."""
    wanted = LOOPBACK if is_loopback(address) else address
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == wanted for entry in entries):
            return name
    return None


def allow_many_open_files() -> int:
    """Each connection is an open file, and the usual limit is 1,024. Returns the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(OPEN_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed
