"""Finding the embedded coordinator, or becoming its host."""

import asyncio
import contextlib
import errno
import os
import socket
import subprocess
import sys
from dataclasses import dataclass

from elastic.rendezvous.endpoint import Endpoint, MachineEndpoint, NetworkEndpoint, host_and_port

CONNECT_TIMEOUT = 3.0
HOST_START_TIMEOUT = 60.0
HOST_STOP_TIMEOUT = 4.0


class UnreachableError(Exception):
    """The coordinator is not there now. The message says why."""


class EndpointTakenError(UnreachableError):
    """Another program holds the endpoint on this machine."""


@dataclass(frozen=True)
class Route:
    """A way to the endpoint that has just accepted a connection."""

    target: str
    own_address: str
    endpoint_address: str


class EmbeddedRendezvous:
    def __init__(self, endpoint: Endpoint, node_id: str) -> None:
        self.endpoint = endpoint
        self._node_id = node_id
        self._listen_address: str | None = None
        self._lock: socket.socket | None = None
        self._host: subprocess.Popen[bytes] | None = None

    async def find(self) -> Route:
        """Connect with a plain socket first: it gives exact errors, and our own address."""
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
            raise EndpointTakenError("another program holds its port") from None

    def held_by_stranger(self) -> bool:
        """Whether the endpoint is on this machine, and yet no launcher here hosts it."""
        if self._listen_address is None or self._lock is not None or not self._take_lock():
            return False
        self._release_lock()
        return True

    async def close(self) -> None:
        if self._host is not None and self._host.stdin is not None:
            with contextlib.suppress(OSError, TimeoutError):
                self._host.stdin.write(b"q")
                await self._read_host(HOST_STOP_TIMEOUT)
        self._kill_host()
        self._release_lock()

    async def _resolve(self) -> list[str]:
        endpoint = self.endpoint
        if isinstance(endpoint, MachineEndpoint):
            self._listen_address = f"unix-abstract:{endpoint.name}"
            return []
        try:
            async with asyncio.timeout(10 * CONNECT_TIMEOUT):
                found = await asyncio.get_running_loop().getaddrinfo(
                    endpoint.host, None, type=socket.SOCK_STREAM
                )
        except OSError as error:
            if not endpoint.is_host:
                why = error.strerror or "timed out"
                raise UnreachableError(f"its name does not resolve ({why})") from None
            found = []
        # IPv4 first, so that every launcher picks the same address to listen on.
        addresses = [str(info[4][0]) for info in sorted(found, key=lambda info: info[0])]
        local = [address for address in addresses if _is_local(address)]
        self._listen_address = _listen_address(endpoint, local)
        # A host behind a load balancer or NAT may be unable to reach its own public address.
        return addresses if local or not endpoint.is_host else ["127.0.0.1"]

    async def _probe(self, addresses: list[str]) -> Route:
        endpoint = self.endpoint
        if isinstance(endpoint, MachineEndpoint):
            await _connect(socket.AF_UNIX, f"\0{endpoint.name}")
            return Route(f"unix-abstract:{endpoint.name}", "127.0.0.1", "127.0.0.1")
        errors = []
        for address in addresses:
            family, scheme = (
                (socket.AF_INET6, "ipv6") if ":" in address else (socket.AF_INET, "ipv4")
            )
            try:
                own, peer = await _connect(family, (address, endpoint.port))
            except UnreachableError as error:
                errors.append(error)
            else:
                return Route(f"{scheme}:{host_and_port(peer, endpoint.port)}", own, peer)
        raise errors[0]

    def _take_lock(self) -> bool:
        """Held for this launcher's life, so whoever gets it knows that the last host is dead."""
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
        self._kill_host()
        self._host = subprocess.Popen(  # noqa: ASYNC220
            # -P, or a file in the user's folder could stand in for a module of ours.
            [sys.executable, "-P", "-m", "elastic.rendezvous.host", address, self._node_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        with contextlib.suppress(TimeoutError):
            if await self._read_host(HOST_START_TIMEOUT):
                return True
        self._kill_host()
        self._release_lock()
        return False

    async def _read_host(self, timeout: float) -> bytes:
        assert self._host is not None and self._host.stdout is not None
        loop, output = asyncio.get_running_loop(), self._host.stdout.fileno()
        readable = asyncio.Event()
        loop.add_reader(output, readable.set)
        try:
            await asyncio.wait_for(readable.wait(), timeout)
        finally:
            loop.remove_reader(output)
        return os.read(output, 64)

    def _kill_host(self) -> None:
        if self._host is not None:
            with self._host:
                self._host.kill()
            self._host = None


def _listen_address(endpoint: NetworkEndpoint, local: list[str]) -> str | None:
    if endpoint.is_host is False or not (local or endpoint.is_host):
        return None
    return host_and_port(local[0] if endpoint.private and local else "::", endpoint.port)


def _is_local(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


async def _connect(family: int, address: str | tuple[str, int]) -> tuple[str, str]:
    """Our address and the peer's, on a connection that is closed again."""
    try:
        with socket.socket(family) as probe:
            probe.setblocking(False)
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await asyncio.get_running_loop().sock_connect(probe, address)
            if family == socket.AF_UNIX:
                return "", ""
            own, peer = probe.getsockname(), probe.getpeername()
            if own == peer:
                # TCP connects a socket to itself when it happens to be given the very port.
                raise OSError(errno.ECONNREFUSED, "")
            return own[0], peer[0]
    except OSError as error:
        raise UnreachableError(os.strerror(error.errno or errno.ETIMEDOUT).lower()) from None
