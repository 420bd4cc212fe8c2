"""What a transport provides: one-way channels for data, and two-way ones for control messages."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from elastic.collectives.group import Check
from elastic.dtypes import Array
from elastic.net.handshake import ClientHandshake, HandshakeError, Signer, answer_greeting

# The most data that a frame carries.
FRAME_BYTES = 1 << 20
# How many frames a channel takes before its sender must wait.
WINDOW = 4
HEADER_BYTES = 24
# How often a blocked call looks at its deadline, in seconds. A failure does not wait for that.
TICK = 0.1

# The JSON object that opens a connection. It says who calls, in which job. For a data channel
# it also has the `group`, and the channel's purpose under the key `lane`.
Hello = dict[str, Any]


class ClosedError(Exception):
    """The other end has gone, or this end was closed."""


class RefusedError(Exception):
    """The other end is there, and rejects the connection. The message says why."""


class PeerAddress(NamedTuple):
    """How to reach one process."""

    # Random, so that a later process on the same port is not taken for it.
    id: str
    node: str
    # The name of its Unix socket.
    socket: str
    host: str
    # 0 if it has no gRPC server, because its job has one node.
    port: int


class PeerAuthenticator:
    """Runs the handshake that comes before a hello. It is tied to the called process's id."""

    def __init__(self, token: str | None, own_id: str) -> None:
        self._token = token
        self._own_id = own_id

    def sign_hello(self, peer: PeerAddress, hello: Hello, ask: Callable[[bytes], bytes]) -> bytes:
        """Has the peer prove itself, and returns the hello to send. Raises `RefusedError`."""
        handshake = ClientHandshake(self._token, f"collectives {peer.id}")
        try:
            signer = handshake.finish(ask(handshake.greeting))
        except HandshakeError:
            raise RefusedError(
                "the token is wrong or missing, or another process has its address now. "
                "Under another launcher than elastic-run, give every node the same ELASTIC_TOKEN"
            ) from None
        return signer.sign(json.dumps(hello).encode())

    def answer(self, greeting: bytes) -> tuple[bytes, Signer]:
        """Returns our proof, and what verifies the caller's hello. Raises `HandshakeError`."""
        return answer_greeting(self._token, f"collectives {self._own_id}", greeting)


class SendChannel(Protocol):
    """The sending end of an ordered stream of frames."""

    def send(self, header: bytes, data: Array, check: Check) -> None:
        """Sends a frame. `data` is flat bytes, and may be reused on return."""

    def reserve(self, size: int, check: Check) -> Array:
        """Returns bytes to fill and then `commit`, which can save a copy."""

    def commit(self, header: bytes, data: Array, check: Check) -> None:
        """Sends what `reserve` has returned."""

    def close(self, timeout: float = 0) -> None:
        """Closes the channel. What has been sent still arrives, if it can in that time."""


class RecvChannel(Protocol):
    """The receiving end of an ordered stream of frames."""

    def receive(self, check: Check) -> tuple[bytes, Array]:
        """Returns the next frame's header and flat bytes, which are valid until the next call."""

    def close(self) -> None: ...


class ControlChannel(Protocol):
    """A two-way stream of short messages. It closes when the other process dies."""

    def send(self, message: bytes) -> None:
        """Sends a message, or drops it rather than wait for the other end."""

    def receive(self) -> bytes:
        """Waits for the next message. Raises `ClosedError` when there will be none."""

    def close(self) -> None: ...


class Acceptor(Protocol):
    """Decides on the connections that other processes open, and takes them over."""

    def reason_to_refuse(self, hello: Hello) -> str | None: ...

    def add_recv_channel(self, hello: Hello, channel: RecvChannel) -> None: ...

    def add_control_channel(self, hello: Hello, channel: ControlChannel) -> None: ...


class Transport(Protocol):
    """Listens for an `Acceptor`, and connects. That raises `ClosedError` or `RefusedError`."""

    def open_control_channel(
        self, peer: PeerAddress, hello: Hello, check: Check
    ) -> ControlChannel: ...

    def open_send_channel(self, peer: PeerAddress, hello: Hello, check: Check) -> SendChannel: ...

    def close(self) -> None: ...
