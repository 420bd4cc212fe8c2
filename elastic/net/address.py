"""Parses and formats addresses, and defines the kinds of rendezvous endpoint."""

import ipaddress
import re
from dataclasses import dataclass
from typing import NamedTuple

# torchrun's, so that firewall rules carry over.
DEFAULT_PORT = 29400
_HIGHEST_PORT = 65535

_HOST_AND_PORT = re.compile(
    r"""
    (?: \[ (?P<ipv6> [0-9A-Fa-f:.]+ (?:%[\w.-]+)? ) \] | (?P<name> [\w.-]+ ) )
    (?: : (?P<port> [0-9]+ ) )?
    """,
    re.VERBOSE,
)
_SYNTAX_ADVICE = "write it as HOST:PORT, or [ADDRESS]:PORT for IPv6"


class AgentAddress(NamedTuple):
    """Where an agent listens. It lets in only those who know its id."""

    id: str
    address: str
    port: int


@dataclass(frozen=True)
class NetworkEndpoint:
    """A host and port at which one of the job's launchers runs the coordinator."""

    host: str
    port: int
    # None: any launcher for which `host` is local may host. Otherwise this one must, or must not.
    is_host: bool | None = None
    # Whether only this machine takes part, so that nothing need listen beyond loopback.
    private: bool = False

    def __str__(self) -> str:
        return host_and_port(self.host, self.port)


@dataclass(frozen=True)
class MachineEndpoint:
    """An abstract Unix socket: it takes no port, and goes away with its process."""

    name: str
    private = True

    def __str__(self) -> str:
        return "this machine"


@dataclass(frozen=True)
class DaemonEndpoint:
    """The hosts and ports of the replicas of `elastic-rendezvous serve`."""

    addresses: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return ",".join(host_and_port(*address) for address in self.addresses)


def machine_socket_prefix(uid: int) -> str:
    """Returns how the names of this user's `MachineEndpoint`s begin."""
    return f"elastic/{uid}/"


def split_host_and_port(text: str, default_port: int) -> tuple[str, int]:
    """Reads `host`, `host:port`, `[v6]`, `[v6]:port` and a bare IPv6 address."""
    text = text.strip()
    if text.count(":") > 1 and not text.startswith("["):
        try:
            return str(ipaddress.IPv6Address(text)), default_port
        except ValueError:
            raise ValueError(_SYNTAX_ADVICE) from None
    match = _HOST_AND_PORT.fullmatch(text)
    if match is None:
        raise ValueError(_SYNTAX_ADVICE)
    port = int(match["port"]) if match["port"] else default_port
    if port > _HIGHEST_PORT:
        raise ValueError(f"a port is at most {_HIGHEST_PORT}")
    host = match["ipv6"] or match["name"]
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name") from None
    return host, port


def host_and_port(host: str, port: int) -> str:
    """Joins the two, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Judges by spelling alone: a machine's own name often resolves to loopback, and is not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
