"""The settings of the `grpc` back end, which come from the worker's launcher."""

import logging
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from elastic.collectives.errors import CollectiveError
from elastic.membership import Membership
from elastic.net.default_token import choose_security
from elastic.net.machine import this_machine
from elastic.net.security import SECURITY_VARIABLE, TOKEN_PATH_VARIABLE, Security, SettingsError

logger = logging.getLogger(__name__)

TRANSPORT_VARIABLE = "ELASTIC_TRANSPORT"
_ANY_PORT = 9


@dataclass(frozen=True)
class Settings:
    """Who a process is, and how its peers reach it. They must have its job and generation."""

    job: str = ""
    generation: str = ""
    # Processes with the same one share memory. With none, a process shares with nobody.
    node: str = ""
    # Where other nodes reach this process.
    address: str = "127.0.0.1"
    # If not, it starts no gRPC server.
    spans_nodes: bool = True
    security: Security = field(default_factory=Security)


def read_settings(environ: Mapping[str, str], member: Membership) -> Settings:
    """Derives the settings from a worker's membership and its variables."""
    transport = environ.get(TRANSPORT_VARIABLE) or "auto"
    if transport not in ("auto", "grpc"):
        raise ValueError(f"{TRANSPORT_VARIABLE} must be auto or grpc, not {transport!r}.")
    one_node = transport == "auto" and member.nodes == 1
    security = read_security(environ, opens_ports=not one_node)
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


def read_security(environ: Mapping[str, str], opens_ports: bool = True) -> Security:
    """Returns the job's token and TLS files, as the worker's launcher has passed them on.

    Under another launcher it chooses them as ours would. Without ports, the user's id is enough.
    """
    path = environ.get(SECURITY_VARIABLE)
    if not path:
        try:
            return choose_security(environ, insecure=not opens_ports)
        except SettingsError as error:
            raise CollectiveError(str(error)) from None
    try:
        return Security.load(Path(path).read_bytes())
    except OSError as error:
        token_path = environ.get(TOKEN_PATH_VARIABLE)
        if token_path and os.access(token_path, os.R_OK):
            return choose_security(environ, token_file=token_path)
        raise CollectiveError(
            f"cannot read the job's token from its launcher, at {path}: {error.strerror}. Workers "
            "must run as the launcher's user, and see its /proc, unless the job has --insecure."
        ) from None


def _address_toward(store_host: str | None) -> str:
    """Returns this machine's address on its route to the store, or else to its own name."""
    for host in filter(None, [store_host, socket.gethostname()]):
        try:
            candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
            # IPv4 first.
            family, *_, address = min(candidates, key=lambda candidate: candidate[0])
            # Connecting a datagram socket picks a route, and sends nothing.
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            logger.debug("no route to %s: %s", host, error)
    return "127.0.0.1"
