"""A launcher's port for its peers, who ask it for the coordinator or watch for its exit."""

import contextlib
import logging
import select
import socket
import struct
import threading
from collections.abc import Callable

from elastic.net.rpc import LONG_CONNECT_TIMEOUT, RpcConnection
from elastic.net.rpc_server import RpcServer
from elastic.net.security import Security
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import JobState, PeerReport

_log = logging.getLogger(__name__)

# The requests. The answer is one `PeerReport`, or a `JobState` whenever the launcher has a new one.
REPORT = b"report"
WATCH = b"watch"
_ANY_ADDRESS = "::"
# With this as SO_LINGER, closing a connection resets it.
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class PeerServer:
    """Must be made and called on the event loop. `report` is called on other threads.

    A watcher takes the orderly end of its connection for our exit, and the last record before it
    for all that we have voted for. So a connection that ends for any other reason is reset.
    """

    def __init__(self, node_id: str, security: Security, report: Callable[[], PeerReport]) -> None:
        self._report = report
        # Guards the fields below.
        self._lock = threading.Lock()
        self._record = b""
        self._watchers: set[RpcConnection] = set()
        self._server = RpcServer(security, self._serve, known_id=node_id)
        # 0 with TLS and no certificate.
        self.port = self._server.open_port(_ANY_ADDRESS).port

    def publish(self, record: JobState) -> None:
        """Hands the record to the kernel for each watcher. Call it before acting on the record."""
        data = codec.encode(record)
        with self._lock:
            self._record = data
            for watcher in list(self._watchers):
                self._send_record(watcher)

    def close(self) -> None:
        """Tells the watchers that this node has left. Its workers must have stopped."""
        self._server.close()
        with self._lock:
            for watcher in self._watchers:
                with contextlib.suppress(OSError):
                    watcher.socket.shutdown(socket.SHUT_WR)
            self._watchers.clear()

    def _serve(self, connection: RpcConnection) -> None:
        connection.socket.settimeout(LONG_CONNECT_TIMEOUT)
        request = connection.receive_frame(longest=len(REPORT + WATCH))
        if request == REPORT:
            connection.send_frame(codec.encode(self._report()))
        elif request == WATCH:
            self._serve_watcher(connection)

    def _serve_watcher(self, watcher: RpcConnection) -> None:
        # The event loop writes to it.
        watcher.socket.setblocking(False)
        hung_up = select.poll()
        hung_up.register(watcher.socket, select.POLLIN)
        try:
            with self._lock:
                self._watchers.add(watcher)
                if self._record:
                    self._send_record(watcher)
            # A watcher sends nothing more, and keepalive ends the wait for one that has vanished.
            hung_up.poll()
        finally:
            with self._lock:
                self._drop(watcher)

    def _send_record(self, watcher: RpcConnection) -> None:
        try:
            watcher.send_frame(self._record)
        except OSError as error:
            _log.debug("dropping a watcher: %s", error)
            self._drop(watcher)

    def _drop(self, watcher: RpcConnection) -> None:
        """Has the watcher's thread reset its connection."""
        self._watchers.discard(watcher)
        watcher.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        with contextlib.suppress(OSError):
            watcher.socket.shutdown(socket.SHUT_RD)
