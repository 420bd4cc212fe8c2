"""The address at which one generation's workers meet, on the node of rank 0."""

import contextlib
import os
import signal
import socket
from collections import deque

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import BrokenNodeError, UsageError
from elastic.launcher.process.spawner import ProcessSpawner, StoreServer
from elastic.net.address import is_loopback
from elastic.rendezvous.protocol.messages import StoreAddress

# MERGED
# The ports that this node sets aside for one generation's workers.


_ATTEMPTS = 200


class WorkerPorts:
    def __init__(self, count: int) -> None:
        self._count = count
        self._held = contextlib.ExitStack()

    def renew(self) -> int:
        """The first of a run of ports. The last run is held until then, so that this is another."""
        why = ""
        for _ in range(_ATTEMPTS):
            with contextlib.ExitStack() as held:
                try:
                    first = _reserve(0, held)
                    for port in range(first + 1, first + self._count):
                        _reserve(port, held)
                except (OSError, OverflowError) as error:
                    why = str(error)
                    continue
                self.close()
                self._held = held.pop_all()
                return first
        raise BrokenNodeError(
            f"found no {self._count} free ports in a row for Paddle's workers ({why}). "
            "Check the limit on open files, and net.ipv4.ip_local_port_range."
        )

    def close(self) -> None:
        self._held.close()


def _reserve(port: int, held: contextlib.ExitStack) -> int:
    """It never listens. Only a server that asks to share the port, as Paddle's do, can have it."""
    reservation = held.enter_context(socket.socket())
    reservation.bind(("", port))
    # After the bind, or another node of this machine could reserve it too.
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    return int(reservation.getsockname()[1])


class StoreHost:
    def __init__(self, config: LaunchConfig, processes: ProcessSpawner) -> None:
        self.server: StoreServer | None = None
        self._port = config.rendezvous.store_port
        self._processes = processes
        self._reservation: socket.socket | None = None
        # A straggler from an old generation must find nobody at its port.
        self._recent_ports: deque[int] = deque(maxlen=256)

    async def open(self, address: str) -> StoreAddress:
        self.close()
        # The coordinator gives a loopback address only if every member is on this machine.
        private = is_loopback(address)
        listener = self._bind(address if private else None)
        port = listener.getsockname()[1]
        self._recent_ports.append(port)
        if not (self._processes.warm and self._processes.serves_store):
            # Bound but not listening, which keeps the port from everyone but rank 0.
            self._reservation = listener
            return StoreAddress(address, port, served=False)
        with listener:
            # Already listening, since a client that is refused once backs off for a second.
            listener.listen(socket.SOMAXCONN)
            own = address if private else "127.0.0.1"
            self.server = await self._processes.start_store(listener, own)
        return StoreAddress(address, port, served=True)

    def close(self) -> None:
        if self._reservation is not None:
            self._reservation.close()
        if self.server is not None and not self.server.child.exit_code.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.server.child.pid, signal.SIGKILL)
        self._reservation = self.server = None

    def _bind(self, address: str | None) -> socket.socket:
        port = self._port
        with contextlib.ExitStack() as rejected:
            while True:
                try:
                    listener = _bound_socket(address, port)
                except OSError as error:
                    raise UsageError(
                        f"cannot open the workers' store on port {port}: {error.strerror}. "
                        + (
                            "Give another --master-port, or none."
                            if port
                            else "Check --local-addr."
                        )
                    ) from None
                if port or listener.getsockname()[1] not in self._recent_ports:
                    return listener
                rejected.enter_context(listener)


def _bound_socket(address: str | None, port: int) -> socket.socket:
    """With no address, on all of them."""
    six = socket.has_dualstack_ipv6() if address is None else ":" in address
    listener = socket.socket(socket.AF_INET6 if six else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if six:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((address or "", port))
    except OSError:
        listener.close()
        raise
    return listener
