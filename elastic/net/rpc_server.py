"""Accepts connections from this node's workers and from other agents, and checks who they are."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import ssl
import threading
from collections.abc import Callable

from elastic.concurrency.threads import in_thread
from elastic.net.address import AgentAddress, is_loopback
from elastic.net.handshake import answer_greeting
from elastic.net.rpc import (
    LONG_CONNECT_TIMEOUT,
    LONGEST_HANDSHAKE,
    RpcConnection,
    agent_purpose,
    keep_alive,
    peer_pid_and_uid,
)
from elastic.net.security import Security

log = logging.getLogger(__name__)

_MOST_UNAUTHENTICATED = 512
_LOCAL_BACKLOG = 1024


class RpcServer:
    """Accepts on the running event loop, and calls `serve` on a thread for each connection.

    Threads, since a connection may move gigabytes. A local client must be our own user or root.
    One from the network must prove that it has the server's id and the job's token.
    """

    def __init__(
        self, security: Security, serve: Callable[[RpcConnection], None], known_id: str = ""
    ) -> None:
        # Of the abstract socket.
        self.name = f"elastic-agent/{secrets.token_hex(8)}"
        self._id = known_id or secrets.token_hex(16)
        self._security = security.among_nodes()
        self._serve = serve
        self._loop = asyncio.get_running_loop()
        self._handshake_slots = threading.Semaphore(_MOST_UNAUTHENTICATED)
        self._tls: ssl.SSLContext | None = None
        # By the address that they are bound to, or "" for all.
        self._listeners: dict[str, socket.socket] = {}
        self._listeners_lock = threading.Lock()
        self._local = socket.create_server(
            f"\0{self.name}", family=socket.AF_UNIX, backlog=_LOCAL_BACKLOG
        )
        self._watch(self._local)

    def open_port(self, address: str, port: int = 0) -> AgentAddress:
        """Opens a TCP port, once, and returns how to reach it. Any thread may call it.

        It opens only now, so that a script with no `job.steps` has none.
        """
        tls = self._security.tls
        if tls and not tls.cert:
            # Its workers cannot serve either, so the job has only this node.
            return AgentAddress(self._id, address, 0)
        bound = address if is_loopback(address) else ""
        with self._listeners_lock:
            if bound not in self._listeners:
                self._tls = tls.server_context() if tls else None
                self._listeners[bound] = _tcp_listener(bound, port)
                self._loop.call_soon_threadsafe(self._watch, self._listeners[bound])
            return AgentAddress(self._id, address, self._listeners[bound].getsockname()[1])

    def close(self) -> None:
        """Stops accepting. The connections that are open go on."""
        with self._listeners_lock:
            for listener in (self._local, *self._listeners.values()):
                self._loop.remove_reader(listener)
                listener.close()

    def _watch(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except OSError as error:
            log.debug("cannot accept a connection: %s", error)
            return
        if self._handshake_slots.acquire(blocking=False):
            in_thread(self._run, client, name="rpc connection")
        else:
            log.debug("turning a connection away, since too many have yet to authenticate")
            client.close()

    def _run(self, client: socket.socket) -> None:
        # Whatever goes wrong ends its own connection, and no more.
        try:
            with client, contextlib.closing(self._authenticate(client)) as connection:
                self._serve(connection)
        except OSError as error:
            log.debug("a connection has ended: %s", error)
        except Exception:
            log.exception("a connection has ended on an unexpected error")

    def _authenticate(self, client: socket.socket) -> RpcConnection:
        try:
            if client.family != socket.AF_UNIX:
                return self._handshake(client)
            _, uid = peer_pid_and_uid(client)
            if uid not in (os.geteuid(), 0):
                raise PermissionError("it is another user's")
            return RpcConnection(client)
        finally:
            self._handshake_slots.release()

    def _handshake(self, client: socket.socket) -> RpcConnection:
        keep_alive(client)
        client.settimeout(LONG_CONNECT_TIMEOUT)
        if self._tls:
            client = self._tls.wrap_socket(client, server_side=True)
        try:
            connection = RpcConnection(client)
            greeting = connection.receive_frame(LONGEST_HANDSHAKE)
            purpose = agent_purpose(self._id)
            answer, signer = answer_greeting(self._security.token, purpose, greeting)
            connection.send_frame(answer)
            signer.verify(connection.receive_frame(LONGEST_HANDSHAKE))
        except OSError:
            client.close()
            raise
        client.settimeout(None)
        return connection


def _tcp_listener(address: str, port: int) -> socket.socket:
    """Listens on that address, or if it is empty on all of both families."""
    is_dual_stack = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in address else socket.AF_INET
    return socket.create_server(
        (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack
    )
