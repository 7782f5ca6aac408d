"""The address on which the first process of a multi-host sweep listens."""

import ipaddress
import os
import socket

from pcmeta.errors import PcmetaError


def select_bind_address(coordinator: str) -> str:
    """Return ADDRESS:PORT to listen on, restricted to the interface of the coordinator's host.

    Args:
        coordinator: HOST:PORT. It is ignored if JAX_COORDINATOR_BIND_ADDRESS is set.

    Raises:
        PcmetaError: If HOST is not an address of this machine, or PORT is in use.
    """
    if override := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return override
    host, _, port = coordinator.rpartition(":")
    try:
        family, address = _resolve_host(host.strip("[]"))
        socket.create_server((address, int(port)), family=family).close()  # JAX would abort
    except (OSError, OverflowError) as error:
        raise PcmetaError(
            f"cannot listen on coordinator={coordinator}: {error}. Expected an address of the "
            "first process's host and a free port; behind NAT, set JAX_COORDINATOR_BIND_ADDRESS"
        ) from error
    return f"[{address}]:{port}" if family == socket.AF_INET6 else f"{address}:{port}"


def _resolve_host(host: str) -> tuple[socket.AddressFamily, str]:
    """Return the address family and the local address at which other processes reach `host`."""
    records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family, *_, (address, *_) = min(records, key=lambda record: record[0] != socket.AF_INET)
    is_host_name = host not in ("localhost", address)
    if is_host_name and family == socket.AF_INET and ipaddress.ip_address(address).is_loopback:
        # Debian maps a machine's own name to 127.0.1.1. Other hosts resolve it to another address.
        return family, "0.0.0.0"
    return family, str(address)
