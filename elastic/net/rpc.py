"""A connection to an agent's snapshots: JSON messages, each of which raw bytes may follow.

Not gRPC, which would copy every byte through Python objects in the agent.
"""

import json
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from elastic.net.security import Security

# Names the abstract socket on which a node's agent serves its workers.
AGENT_VARIABLE = "ELASTIC_AGENT"
# For an agent that may have gone, where giving up on it costs little; and where that loses steps.
SHORT_CONNECT_TIMEOUT = 3.0
LONG_CONNECT_TIMEOUT = 10.0
SILENCE_TIMEOUT = 20.0
SIGN_OF_LIFE_INTERVAL = 1.0
LOCAL_TIMEOUT = 600.0

Message = dict[str, Any]
_LENGTH = struct.Struct("!I")
_CHUNK = 4 << 20


class AgentAddress(NamedTuple):
    """Where an agent keeps snapshots. Only who knows the id is let in."""

    id: str
    address: str
    port: int


class RpcRefusedError(ConnectionError):
    """The other end has said why."""


class RpcConnection:
    """Methods raise `OSError`. One thread may use it at a time, and a second may `tell`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_local = connection.family == socket.AF_UNIX
        self._sending = threading.Lock()
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def ask(self, request: str, **fields: object) -> Message:
        self.tell(request, **fields)
        return self.answer()

    def tell(self, request: str, **fields: object) -> None:
        self.send({"request": request, **fields})

    def answer(self) -> Message:
        if "error" in (message := self.receive()):
            raise RpcRefusedError(message["error"])
        return message

    def outlast(self, on_sign_of_life: Callable[[], None] = lambda: None) -> Message:
        """The answer to a request that takes long."""
        while "is_working" in (message := self.answer()):
            on_sign_of_life()
        return message

    def send(self, message: Message) -> None:
        text = json.dumps(message, separators=(",", ":")).encode()
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(text)) + text)

    def receive(self, longest: int = 64 << 20) -> Message:
        self.read_into(memoryview(head := bytearray(_LENGTH.size)))
        if (length := _LENGTH.unpack(head)[0]) <= longest:
            self.read_into(memoryview(text := bytearray(length)))
            try:
                if isinstance(message := json.loads(text), dict):
                    return message
            except (ValueError, RecursionError):
                pass
        raise ConnectionError("it sent what is no message of ours")

    def write(self, data: memoryview) -> None:
        # In chunks, since the timeout is for a whole call.
        for start in range(0, len(data), _CHUNK):
            self.socket.sendall(data[start : start + _CHUNK])

    def read_into(self, out: memoryview) -> None:
        while out:
            if not (got := self.socket.recv_into(out[:_CHUNK])):
                raise ConnectionResetError("connection closed by peer")
            out = out[got:]

    def send_file(self, fd: int) -> None:
        socket.send_fds(self.socket, [b"f"], [fd])

    def receive_file(self) -> int:
        if not (fds := socket.recv_fds(self.socket, 1, 1)[1]):
            raise ConnectionResetError("connection closed by peer")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def close(self) -> None:
        self.socket.close()


def dial_agent(name: str) -> RpcConnection:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
    except OSError:
        connection.close()
        raise
    connection.settimeout(LOCAL_TIMEOUT)
    return RpcConnection(connection)


def dial_peer(
    contact: AgentAddress, security: Security, patience: float = SILENCE_TIMEOUT
) -> RpcConnection:
    connection = socket.create_connection((contact.address, contact.port), patience)
    try:
        if tls := security.tls:
            context = ssl.create_default_context(cafile=tls.ca)
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key, password="")
            name = tls.server_name or contact.address
            connection = context.wrap_socket(connection, server_hostname=name)
        line = RpcConnection(connection)
        line.ask("greet", id=contact.id, token=security.token or "")
    except OSError:
        connection.close()
        raise
    connection.settimeout(SILENCE_TIMEOUT)
    return line


def trouble_with(contact: AgentAddress, error: OSError) -> str:
    return f"the agent at {contact.address} port {contact.port}: {error.strerror or error}"
