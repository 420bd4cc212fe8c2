"""Opens a generation's store on the node of rank 0, and reserves ports for Paddle's workers."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections import deque

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError, UsageError
from elastic.launcher.process.spawner import ProcessSpawner, StoreServer
from elastic.net.listening import address_to_bind, bound_socket
from elastic.rendezvous.protocol.messages import StoreAddress

_log = logging.getLogger(__name__)

_REMEMBERED_PORTS = 256
_RESERVE_ATTEMPTS = 200


class StoreHost:
    """Serves the store if torch is warm, and otherwise holds a port on which rank 0 serves it."""

    def __init__(self, config: LaunchConfig, spawner: ProcessSpawner) -> None:
        self.server: StoreServer | None = None
        # 0 for any.
        self._port = config.rendezvous.store_port
        self._spawner = spawner
        self._reservation: socket.socket | None = None
        # A straggler from an old generation must find nobody at its port.
        self._recent_ports: deque[int] = deque(maxlen=_REMEMBERED_PORTS)

    async def open(self, address: str) -> StoreAddress:
        """Replaces the last store with a new one, which other nodes reach at `address`."""
        self.close()
        own_address = await asyncio.to_thread(address_to_bind, address)
        listener = self._bind(own_address)
        port = listener.getsockname()[1]
        self._recent_ports.append(port)
        if not self._spawner.can_serve_store:
            _log.debug("rank 0 is to serve the store, on port %d", port)
            # Bound but not listening, which keeps the port from everyone but rank 0.
            self._reservation = listener
            return StoreAddress(address, port, served=False)
        _log.debug("serving the store on port %d", port)
        with listener:
            # Already listening, since a client that is refused once backs off for a second.
            listener.listen(socket.SOMAXCONN)
            self.server = await self._spawner.start_store(listener, own_address or "127.0.0.1")
        return StoreAddress(address, port, served=True)

    def close(self) -> None:
        """Kills the store, or releases its port."""
        if self._reservation is not None:
            self._reservation.close()
        if self.server is not None and not self.server.child.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.server.child.pid, signal.SIGKILL)
        self._reservation = None
        self.server = None

    def _bind(self, address: str | None) -> socket.socket:
        # A recent port is held until another is found, so that the kernel cannot offer it again.
        with contextlib.ExitStack() as rejected:
            while True:
                try:
                    listener = bound_socket(address, self._port)
                except OSError as error:
                    raise self._cannot_bind(error) from None
                if self._port or listener.getsockname()[1] not in self._recent_ports:
                    return listener
                rejected.enter_context(listener)

    def _cannot_bind(self, error: OSError) -> UsageError:
        advice = "Give another --master-port, or none." if self._port else "Check --local-addr."
        return UsageError(
            f"cannot open the workers' store on port {self._port}: {error.strerror}. {advice}"
        )


class WorkerPorts:
    """A range of consecutive ports that this node holds for one generation."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._held = contextlib.ExitStack()

    def renew(self) -> int:
        """Reserves a new range, and returns its first port."""
        last_error = ""
        for _ in range(_RESERVE_ATTEMPTS):
            with contextlib.ExitStack() as held:
                try:
                    first = _reserve(0, held)
                    for port in range(first + 1, first + self._count):
                        _reserve(port, held)
                except (OSError, OverflowError) as error:
                    last_error = str(error)
                    continue
                # The old range was held until now, so that this is another.
                self.close()
                self._held = held.pop_all()
                return first
        raise BrokenNodeError(
            f"found no {self._count} free ports in a row for Paddle's workers ({last_error}). "
            "Check the limit on open files, and net.ipv4.ip_local_port_range."
        )

    def close(self) -> None:
        self._held.close()


def _reserve(port: int, held: contextlib.ExitStack) -> int:
    """Holds a port without listening. Only a server that shares it, as Paddle's do, can have it."""
    reservation = held.enter_context(socket.socket())
    reservation.bind(("", port))
    # After the bind, or another node of this machine could reserve it too.
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    return int(reservation.getsockname()[1])
