"""Finds the embedded coordinator at the endpoint, or starts it if that is on this machine."""

import contextlib
import socket
from collections.abc import Callable

from elastic.net import probe
from elastic.net.address import MachineEndpoint, NetworkEndpoint, host_and_port
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import UNPROTECTED_WARNING, EndpointTakenError, Resolver
from elastic.rendezvous.embedded.process import CoordinatorProcess

_TAKEN = "another program holds its port"
# A daemon that hangs up in the handshake looks no different.
_TAKEN_OR_TLS = f"{_TAKEN} (if that is elastic-rendezvous, check the --tls flags)"


class EmbeddedResolver(Resolver):
    """Of the launchers on the endpoint's machine, the one that holds a lock runs `host.py`."""

    def __init__(
        self,
        endpoint: NetworkEndpoint | MachineEndpoint,
        node_id: str,
        security: Security,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(endpoint)
        self._endpoint = endpoint
        self._warn = warn
        self._owes_warning = not (security.authenticates or endpoint.private)
        # With TLS and no certificate of its own, a launcher can only be a client.
        self._may_host = security.tls is None or security.tls.cert is not None
        # None if this launcher cannot be the host.
        self._listen_address: str | None = None
        self._lock: socket.socket | None = None
        self._is_resolved = False
        self._process = CoordinatorProcess(node_id, security, warn)

    @property
    def is_local(self) -> bool:
        """Whether this launcher is known to be one that may host."""
        return self._listen_address is not None

    async def find(self) -> Route:
        addresses = await self._resolve()
        try:
            return await self._probe(addresses)
        except UnreachableError:
            if self._listen_address is None or not self._take_lock():
                raise
        listening = await self._start_host(self._listen_address)
        try:
            return await self._probe(addresses)
        except UnreachableError:
            if listening:
                raise
            raise EndpointTakenError(_TAKEN) from None

    async def host_if_vacant(self) -> None:
        """Sees to it that the endpoint has a coordinator, if it is on this machine."""
        if not self._is_resolved or (self.is_local and not self._process.is_running):
            with contextlib.suppress(UnreachableError):
                await self.find()

    def on_connected(self, by_daemon: bool) -> None:
        if by_daemon:
            # Its port must be free for it when it restarts.
            self._may_host = False

    def on_failure(self, silent: bool) -> None:
        if self._listen_address is None or self._lock is not None:
            return
        if self._take_lock():
            # The endpoint is on this machine, and yet no launcher here hosts it.
            self._release_lock()
            raise EndpointTakenError(_TAKEN_OR_TLS)

    async def close(self) -> None:
        await self._process.stop()
        self._release_lock()

    async def _resolve(self) -> list[str]:
        """Returns the addresses to try, and decides where this launcher would listen."""
        endpoint = self._endpoint
        if isinstance(endpoint, MachineEndpoint):
            self._listen_address = f"unix-abstract:{endpoint.name}"
            return []
        try:
            addresses = await probe.resolve(endpoint.host)
        except UnreachableError:
            if not endpoint.is_host:
                raise
            addresses = []
        self._is_resolved = True
        local = [address for address in addresses if _is_local(address)]
        self._listen_address = _listen_address(endpoint, local) if self._may_host else None
        if endpoint.is_host and not local:
            # A host behind a load balancer or NAT may be unable to reach its own public address.
            return ["127.0.0.1"]
        return addresses

    async def _probe(self, addresses: list[str]) -> Route:
        endpoint = self._endpoint
        if isinstance(endpoint, MachineEndpoint):
            return await probe.reach_socket(endpoint.name)
        return await probe.reach(endpoint.host, endpoint.port, addresses)

    def _take_lock(self) -> bool:
        """Tries to lock. A host holds it for life, so whoever gets it knows the last is dead."""
        if self._lock is None:
            lock = socket.socket(socket.AF_UNIX)
            try:
                lock.bind(f"\0elastic-host/{self._listen_address}")
            except OSError:
                lock.close()
                return False
            self._lock = lock
        return True

    def _release_lock(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    async def _start_host(self, address: str) -> bool:
        """Starts the coordinator's process. Returns False if another program has its port."""
        try:
            port = await self._process.start(address)
        except UnreachableError:
            self._release_lock()
            raise
        if port is None:
            self._release_lock()
            return False
        if self._owes_warning:
            self._warn(UNPROTECTED_WARNING.format(self._endpoint))
        self._owes_warning = False
        return True


def _listen_address(endpoint: NetworkEndpoint, local: list[str]) -> str | None:
    if endpoint.is_host is False or not (local or endpoint.is_host):
        return None
    host = local[0] if endpoint.private and local else "::"
    return host_and_port(host, endpoint.port)


def _is_local(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family) as test_socket:
            test_socket.bind((address, 0))
    except OSError:
        return False
    return True
