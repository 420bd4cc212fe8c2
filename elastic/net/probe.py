"""Tries an address with a plain socket, which gives exact errors and our own address."""

import asyncio
import errno
import os
import socket
from dataclasses import dataclass

from elastic.net.address import host_and_port

CONNECT_TIMEOUT = 3.0
RESOLVE_TIMEOUT = 30.0


class UnreachableError(Exception):
    """The coordinator is not there now. The message says why."""


class PortClosedError(UnreachableError):
    """The machine is up, and nothing listens there."""


@dataclass(frozen=True)
class Route:
    """A way to a coordinator that has just accepted a connection."""

    # As gRPC writes it.
    target: str
    # The IP addresses at our end of that connection, and at the other.
    own_address: str
    endpoint_address: str
    # The name or address as it was given.
    dialled: str = ""
    port: int = 0


async def resolve(host: str) -> list[str]:
    """Returns a host's addresses, IPv4 first, so that every launcher picks the same one."""
    try:
        try:
            # An address needs no look-up, and so no thread.
            found = socket.getaddrinfo(
                host, None, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )
        except socket.gaierror:
            async with asyncio.timeout(RESOLVE_TIMEOUT):
                loop = asyncio.get_running_loop()
                found = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        why = error.strerror or "timed out"
        raise UnreachableError(f"its name does not resolve ({why})") from None
    by_family = sorted(found, key=lambda info: info[0])
    return [str(socket_address[0]) for *_, socket_address in by_family]


async def reach(
    host: str, port: int, addresses: list[str] | None = None, timeout: float = CONNECT_TIMEOUT
) -> Route:
    """Returns a route to the first of a host's addresses that accepts a connection."""
    errors = []
    for address in addresses or await resolve(host):
        family, scheme = (socket.AF_INET6, "ipv6") if ":" in address else (socket.AF_INET, "ipv4")
        try:
            own, peer = await _connect(family, (address, port), timeout)
        except UnreachableError as error:
            errors.append(error)
        else:
            target = f"{scheme}:{host_and_port(peer, port)}"
            return Route(target, own_address=own, endpoint_address=peer, dialled=host, port=port)
    raise errors[0]


async def reach_socket(name: str) -> Route:
    """Returns a route to an abstract Unix socket, if it accepts a connection."""
    await _connect(socket.AF_UNIX, f"\0{name}", CONNECT_TIMEOUT)
    return Route(f"unix-abstract:{name}", "127.0.0.1", "127.0.0.1")


async def _connect(family: int, address: str | tuple[str, int], timeout: float) -> tuple[str, str]:
    """Connects and hangs up again. Returns our address and the peer's."""
    try:
        with socket.socket(family) as probe:
            probe.setblocking(False)
            async with asyncio.timeout(timeout):
                await asyncio.get_running_loop().sock_connect(probe, address)
            if family == socket.AF_UNIX:
                return "", ""
            own = probe.getsockname()
            peer = probe.getpeername()
            if own == peer:
                # TCP connects a socket to itself when it happens to be given the very port.
                raise OSError(errno.ECONNREFUSED, "")
            return own[0], peer[0]
    except OSError as error:
        kind = PortClosedError if error.errno == errno.ECONNREFUSED else UnreachableError
        raise kind(os.strerror(error.errno or errno.ETIMEDOUT).lower()) from None
