"""Finds the embedded coordinator, or starts it if the endpoint is on this machine."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from elastic.formatting import describe_exit_code
from elastic.net import probe
from elastic.net.address import MachineEndpoint, NetworkEndpoint, host_and_port
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.resolver import (
    UNPROTECTED_WARNING,
    EndpointTakenError,
    HostingError,
    Resolver,
)

_log = logging.getLogger(__name__)

HOST_START_TIMEOUT = 60.0
HOST_STOP_TIMEOUT = 4.0
# From the closing of its port until its exit code is known.
_EXIT_TIMEOUT = 1.0
# -P, or a file in the user's folder could stand in for a module of ours.
_HOST_ARGUMENTS = ("-P", "-X", "faulthandler", "-m", "elastic.rendezvous.embedded.host")
# Unlike a signal from outside, these would come again.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)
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
        self._node_id = node_id
        self._security = security
        self._warn = warn
        self._owes_warning = not (security.authenticates or endpoint.private)
        # With TLS and no certificate of its own, a launcher can only be a client.
        self._may_host = security.tls is None or security.tls.cert is not None
        # None if this launcher cannot be the host.
        self._listen_address: str | None = None
        self._lock: socket.socket | None = None
        self._host: subprocess.Popen[bytes] | None = None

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
        if self._host is not None and self._host.stdin is not None:
            # It may be dead already, and is killed if it is slow.
            with contextlib.suppress(OSError, TimeoutError):
                self._host.stdin.write(b"q")
                await self._read_host(HOST_STOP_TIMEOUT)
        self._kill_host()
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
        await self._report_death()
        self._kill_host()
        _log.debug("hosting the coordinator on %s", address)
        # It shares our stderr, so that an error which it survives is seen too.
        self._host = subprocess.Popen(  # noqa: ASYNC220
            [sys.executable, *_HOST_ARGUMENTS, address, self._node_id],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._host.stdin is not None
        # If it dies, its exit code says why.
        with contextlib.suppress(OSError, TimeoutError):
            self._host.stdin.write(self._security.dump() + b"\n")
            if await self._read_host(HOST_START_TIMEOUT):
                if self._owes_warning:
                    self._warn(UNPROTECTED_WARNING.format(self._endpoint))
                self._owes_warning = False
                return True
        code = await self._report_death()
        self._kill_host()
        self._release_lock()
        if code > 0 or -code in _CRASHES:
            raise HostingError(
                "this node cannot start the job's coordinator, whose error is above. "
                "Correct that, or host it on another node."
            )
        if code < 0:
            raise UnreachableError(f"the coordinator {describe_exit_code(code)} as it started")
        return False

    async def _report_death(self) -> int:
        """Warns if the coordinator's process has failed. Returns its exit code, or else 0."""
        host = self._host
        if host is None:
            return 0
        try:
            code = await asyncio.to_thread(host.wait, _EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            return 0
        if code != 0:
            name = f"the coordinator that this node hosts (pid {host.pid})"
            self._warn(f"{name} {describe_exit_code(code)}")
        return code

    async def _read_host(self, timeout: float) -> bytes:
        """Waits for the process to write or to exit. Returns b"" for an exit."""
        assert self._host is not None and self._host.stdout is not None
        loop = asyncio.get_running_loop()
        output = self._host.stdout.fileno()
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
