"""The address at which one generation's workers meet, on the node of rank 0."""

import contextlib
import os
import signal
import socket
from collections import deque

from elastic.launcher.config import Config
from elastic.launcher.errors import UsageError
from elastic.launcher.processes import Processes, StoreServer
from elastic.rendezvous.endpoint import is_loopback
from elastic.rendezvous.messages import Store


class StoreHost:
    def __init__(self, config: Config, processes: Processes) -> None:
        self.server: StoreServer | None = None
        self._port = config.meeting.store_port
        self._processes = processes
        self._reservation: socket.socket | None = None
        # A straggler from an old generation must find nobody at its port.
        self._recent_ports: deque[int] = deque(maxlen=256)

    async def open(self, address: str) -> Store:
        self.close()
        # The coordinator gives a loopback address only if every member is on this machine.
        private = is_loopback(address)
        listener = self._bind(address if private else None)
        port = listener.getsockname()[1]
        self._recent_ports.append(port)
        if not (self._processes.warm and self._processes.serves_store):
            # Bound but not listening, which keeps the port from everyone but rank 0.
            self._reservation = listener
            return Store(address, port, served=False)
        with listener:
            # Already listening, since a client that is refused once backs off for a second.
            listener.listen(socket.SOMAXCONN)
            own = address if private else "127.0.0.1"
            self.server = await self._processes.start_store(listener, own)
        return Store(address, port, served=True)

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
