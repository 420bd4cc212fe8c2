"""Where workers and other agents reach this one. Each connection gets a thread, as bytes move."""

import asyncio
import contextlib
import hmac
import os
import secrets
import socket
import ssl
import struct
import threading
from collections.abc import Callable

from elastic.net.address import is_loopback
from elastic.net.rpc import LONG_CONNECT_TIMEOUT, AgentAddress, RpcConnection
from elastic.net.security import Security

_LONGEST_GREETING = 16 << 10
_MOST_STRANGERS = 512
# A peer that has vanished must not hold a thread and a buffer for ever: about a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class RpcServer:
    def __init__(
        self, security: Security, serve: Callable[[RpcConnection], None], known_id: str = ""
    ) -> None:
        self.name = f"elastic-agent/{secrets.token_hex(8)}"
        self._id = known_id or secrets.token_hex(16)
        self._security = security
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self._tls: ssl.SSLContext | None = None
        # By the address that they are bound to, or "" for all.
        self._ports: dict[str, socket.socket] = {}
        self._opening = threading.Lock()
        self._local = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX, backlog=1024)
        self._watch(self._local)

    def contact_at(self, address: str, port: int = 0) -> AgentAddress:
        """The port opens only now, so a script with no `job.steps` has none."""
        tls = self._security.tls
        bound = address if is_loopback(address) else ""
        if tls and not tls.cert:
            # Its workers cannot serve either, so the job has only this node.
            return AgentAddress(self._id, address, 0)
        with self._opening:
            if bound not in self._ports:
                self._tls = tls.server_context() if tls else None
                both = not bound and socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both or ":" in bound else socket.AF_INET
                self._ports[bound] = listener = socket.create_server(
                    (bound, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
                )
                self._loop.call_soon_threadsafe(self._watch, listener)
            return AgentAddress(self._id, address, self._ports[bound].getsockname()[1])

    def close(self) -> None:
        for listener in (self._local, *self._ports.values()):
            self._loop.remove_reader(listener)
            listener.close()

    def _watch(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection = listener.accept()[0]
            if self._strangers.acquire(blocking=False):
                threading.Thread(target=self._attend, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _attend(self, connection: socket.socket) -> None:
        # What is not our protocol ends its own connection, and no more.
        malformed = (OSError, ValueError, TypeError, LookupError, AttributeError, OverflowError)
        with connection, contextlib.suppress(*malformed):
            try:
                line = self._admit(connection)
            finally:
                self._strangers.release()
            with contextlib.closing(line):
                self._serve(line)

    def _admit(self, connection: socket.socket) -> RpcConnection:
        if connection.family == socket.AF_UNIX:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] not in (os.geteuid(), 0):
                raise PermissionError
            return RpcConnection(connection)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        connection.settimeout(LONG_CONNECT_TIMEOUT)
        line = RpcConnection(
            self._tls.wrap_socket(connection, server_side=True) if self._tls else connection
        )
        with contextlib.ExitStack() as refused:
            refused.callback(line.close)
            greeting = line.receive(_LONGEST_GREETING)
            is_for_us = hmac.compare_digest(greeting["id"].encode(), self._id.encode())
            if not (self._security.accepts(greeting["token"].encode()) and is_for_us):
                line.send({"error": "it has another token, or is another agent"})
                raise PermissionError
            line.send({})
            refused.pop_all()
        line.socket.settimeout(None)
        return line
