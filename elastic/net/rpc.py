"""Connections to an agent: frames, each of which raw bytes or a file descriptor may follow.

Not gRPC, which would copy every byte of a snapshot through Python objects in the agent.
`rpc_server.py` is the other end.
"""

import json
import os
import socket
import ssl
import struct
import threading
from typing import Any

from elastic.net.address import AgentAddress
from elastic.net.handshake import ClientHandshake, OpenServerError, WrongTokenError
from elastic.net.security import Security

# Names the abstract socket on which a node's agent serves its workers.
AGENT_VARIABLE = "ELASTIC_AGENT"
# In seconds. For an agent that may have gone: where giving up on it costs little, and where that
# loses steps.
SHORT_CONNECT_TIMEOUT = 3.0
LONG_CONNECT_TIMEOUT = 10.0
SILENCE_TIMEOUT = 20.0
SIGN_OF_LIFE_INTERVAL = 1.0
_LOCAL_TIMEOUT = 600.0
LONGEST_HANDSHAKE = 16 << 10

Message = dict[str, Any]
_LENGTH = struct.Struct("!I")
_LONGEST_FRAME = 64 << 20
_CHUNK_BYTES = 4 << 20
_CREDENTIALS = struct.Struct("iII")
# A peer that has vanished must not hold a thread and a buffer for ever: about a minute.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 3}


class RpcRefusedError(ConnectionError):
    """The other end has refused a request, and said why."""


class ProtocolError(ConnectionError):
    """The other end has broken the protocol."""

    def __init__(self, reason: str = "it sent what is no message of ours") -> None:
        super().__init__(reason)


class RpcConnection:
    """Either end of a connection. Methods raise `OSError`.

    One thread may receive at a time, and any may send a frame.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_local = connection.family == socket.AF_UNIX
        self._send_lock = threading.Lock()
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send_frame(self, data: bytes) -> None:
        with self._send_lock:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive_frame(self, longest: int = _LONGEST_FRAME) -> bytes:
        """Returns the next frame. Raises `ProtocolError` for one of more than `longest` bytes."""
        header = bytearray(_LENGTH.size)
        self.read_into(memoryview(header))
        (length,) = _LENGTH.unpack(header)
        if length > longest:
            raise ProtocolError
        data = bytearray(length)
        self.read_into(memoryview(data))
        return bytes(data)

    def write(self, data: memoryview) -> None:
        """Sends raw bytes."""
        # In chunks, since the timeout is for a whole call.
        for start in range(0, len(data), _CHUNK_BYTES):
            self.socket.sendall(data[start : start + _CHUNK_BYTES])

    def read_into(self, out: memoryview) -> None:
        """Fills `out` with raw bytes."""
        while out:
            received = self.socket.recv_into(out[:_CHUNK_BYTES])
            if not received:
                raise ConnectionResetError("connection closed by peer")
            out = out[received:]

    def send_file(self, fd: int) -> None:
        """Passes a file descriptor, on a local connection."""
        socket.send_fds(self.socket, [b"f"], [fd])

    def receive_file(self) -> int:
        """Returns the file descriptor that the other end passes. The caller closes it."""
        _, fds, _, _ = socket.recv_fds(self.socket, bufsize=1, maxfds=1)
        if not fds:
            raise ConnectionResetError("connection closed by peer")
        os.set_inheritable(fds[0], False)
        return fds[0]

    def close(self) -> None:
        self.socket.close()

    # Frames of JSON, for `--check`

    def send(self, message: Message) -> None:
        self.send_frame(json.dumps(message, separators=(",", ":")).encode())

    def receive(self, longest: int = _LONGEST_FRAME) -> Message:
        try:
            message = json.loads(self.receive_frame(longest))
        except (ValueError, RecursionError):
            raise ProtocolError from None
        if not isinstance(message, dict):
            raise ProtocolError
        return message

    def ask(self, request: str, **fields: object) -> Message:
        self.tell(request, **fields)
        return self.answer()

    def tell(self, request: str, **fields: object) -> None:
        self.send({"request": request, **fields})

    def answer(self) -> Message:
        message = self.receive()
        if "error" in message:
            raise RpcRefusedError(message["error"])
        return message

    def outlast(self) -> Message:
        """Returns the answer to a request that takes long."""
        while "is_working" in (message := self.answer()):
            pass
        return message


def dial_agent(name: str) -> RpcConnection:
    """Connects to this node's agent, by the name of its abstract socket."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{name}")
        # Anyone may take the name of an agent that has died.
        _, uid = peer_pid_and_uid(connection)
        if uid != os.geteuid():
            raise ConnectionRefusedError("another user's process has its socket")
    except OSError:
        connection.close()
        raise
    connection.settimeout(_LOCAL_TIMEOUT)
    return RpcConnection(connection)


def dial_peer(
    agent: AgentAddress, security: Security, timeout: float = SILENCE_TIMEOUT
) -> RpcConnection:
    """Connects to an agent over TCP, where both prove that they have its id and the job's token."""
    security = security.among_nodes()
    tcp = socket.create_connection((agent.address, agent.port), timeout)
    try:
        tls = security.tls
        if tls:
            context = ssl.create_default_context(cafile=tls.ca)
            if tls.cert:
                context.load_cert_chain(tls.cert, tls.key, password="")
            tcp = context.wrap_socket(tcp, server_hostname=tls.server_name or agent.address)
        connection = RpcConnection(tcp)
        _shake_hands(connection, agent, security)
    except OSError:
        tcp.close()
        raise
    tcp.settimeout(SILENCE_TIMEOUT)
    return connection


def _shake_hands(connection: RpcConnection, agent: AgentAddress, security: Security) -> None:
    handshake = ClientHandshake(security.token, agent_purpose(agent.id))
    connection.send_frame(handshake.greeting)
    try:
        signer = handshake.finish(connection.receive_frame(LONGEST_HANDSHAKE))
    except (OpenServerError, WrongTokenError):
        raise RpcRefusedError("it has another token, or is another agent") from None
    connection.send_frame(signer.sign(b""))


def agent_purpose(agent_id: str) -> str:
    """Ties a handshake to one agent, so that a relay to any other fails."""
    return f"agent {agent_id}"


def keep_alive(tcp: socket.socket) -> None:
    """Has the kernel end an idle connection whose other end has vanished."""
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        tcp.setsockopt(socket.IPPROTO_TCP, option, value)


def peer_pid_and_uid(local: socket.socket) -> tuple[int, int]:
    """Asks the kernel which process and user are at the other end of a Unix socket."""
    credentials = local.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(credentials)
    return pid, uid


def describe_failure(agent: AgentAddress, error: OSError) -> str:
    """Words a failed connection for the user."""
    return f"the agent at {agent.address} port {agent.port}: {error.strerror or error}"
