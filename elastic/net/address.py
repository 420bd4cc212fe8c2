"""Where a job's nodes meet."""

import ipaddress
import re
from dataclasses import dataclass

# torchrun's, so that firewall rules carry over.
DEFAULT_PORT = 29400


@dataclass(frozen=True)
class NetworkEndpoint:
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
    addresses: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return ",".join(host_and_port(*address) for address in self.addresses)


def machine_socket_prefix(uid: int) -> str:
    return f"elastic/{uid}/"


def split_host_and_port(text: str, default_port: int) -> tuple[str, int]:
    """Reads `host`, `host:port`, `[v6]`, `[v6]:port` and a bare IPv6 address."""
    text = text.strip()
    if text.count(":") > 1 and not text.startswith("["):
        try:
            return str(ipaddress.IPv6Address(text)), default_port
        except ValueError:
            raise ValueError("write it as HOST:PORT, or [ADDRESS]:PORT for IPv6") from None
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+))(?::([0-9]+))?", text)
    if match is None:
        raise ValueError("write it as HOST:PORT, or [ADDRESS]:PORT for IPv6")
    port = int(match[3]) if match[3] else default_port
    if port > 65535:
        raise ValueError("a port is at most 65535")
    host = match[1] or match[2]
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name") from None
    return host, port


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """By its spelling alone: a machine's own name often resolves to loopback, and is not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
