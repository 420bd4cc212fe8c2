"""What a worker knows of its job, from its launcher's variables."""

import contextlib
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic.collectives.errors import CollectiveError
from elastic.membership import Membership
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


def read_settings(environ: Mapping[str, str], member: Membership) -> Settings:
    transport = environ.get(TRANSPORT_VARIABLE) or "auto"
    if transport not in ("auto", "grpc"):
        raise ValueError(f"{TRANSPORT_VARIABLE} must be auto or grpc, not {transport!r}.")
    one_node = transport == "auto" and member.nodes == 1
    security = _read_security(environ)
    if security.tls and not security.tls.cert and not one_node:
        raise CollectiveError(
            "workers serve each other, so TLS needs --tls-cert and --tls-key too."
        )
    return Settings(
        job=member.job_name,
        generation=str(member.generation),
        node=f"{this_machine()}/{member.node_rank}" if transport == "auto" else "",
        address=member.node_address or _address_toward(member.store_host),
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
