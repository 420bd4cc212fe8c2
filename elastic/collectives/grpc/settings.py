"""What a worker knows of its job, from its launcher's variables."""

import contextlib
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic.collectives.errors import CollectiveError
from elastic.net.machine import this_machine
from elastic.net.security import (
    SECURITY_VARIABLE,
    TOKEN_VARIABLE,
    Security,
    read_secret,
)

TRANSPORT_VARIABLE = "ELASTIC_TRANSPORT"


@dataclass(frozen=True)
class Settings:
    job: str = ""
    generation: str = ""
    # Processes with the same one share memory. With none, a process shares with nobody.
    node: str = ""
    address: str = "127.0.0.1"
    spans_nodes: bool = True
    security: Security = field(default_factory=Security)


def read_settings(environ: Mapping[str, str]) -> Settings:
    transport = environ.get(TRANSPORT_VARIABLE) or "auto"
    if transport not in ("auto", "grpc"):
        raise ValueError(f"{TRANSPORT_VARIABLE} must be auto or grpc, not {transport!r}.")
    one_node = transport == "auto" and environ.get("GROUP_WORLD_SIZE") == "1"
    security = _read_security(environ)
    if security.tls and not security.tls.cert and not one_node:
        raise CollectiveError(
            "workers serve each other, so TLS needs --tls-cert and --tls-key too."
        )
    return Settings(
        job=environ.get("TORCHELASTIC_RUN_ID", ""),
        generation=environ.get("ELASTIC_GENERATION", ""),
        node=f"{this_machine()}/{environ.get('GROUP_RANK', '')}" if transport == "auto" else "",
        address=environ.get("ELASTIC_NODE_ADDRESS") or _address_toward(environ.get("MASTER_ADDR")),
        spans_nodes=not one_node,
        security=security,
    )


def _read_security(environ: Mapping[str, str]) -> Security:
    if not (path := environ.get(SECURITY_VARIABLE)):
        return Security(read_secret(None, environ.get(TOKEN_VARIABLE), TOKEN_VARIABLE))
    try:
        return Security.load(Path(path).read_bytes())
    except OSError as error:
        raise CollectiveError(
            f"cannot read the job's token from its launcher, at {path}: {error.strerror}. Workers "
            "must run as the launcher's user, and see its /proc."
        ) from None


def _address_toward(master: str | None) -> str:
    """Connecting a datagram socket picks a route, and sends nothing."""
    for host in filter(None, [master, socket.gethostname()]):
        with contextlib.suppress(OSError):
            found = sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM), key=lambda f: f[0])
            with socket.socket(found[0][0], socket.SOCK_DGRAM) as probe:
                probe.connect(found[0][4])
                return str(probe.getsockname()[0])
    return "127.0.0.1"
