"""What a transport provides: one-way links for data, and two-way lines for news."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from elastic.dtypes import Array

# The most that a frame carries, and how many frames a link takes before its sender must wait.
FRAME_BYTES = 1 << 20
WINDOW = 4
HEADER_BYTES = 24
# How often a blocked call looks at its deadline. A failure does not wait for that.
TICK = 0.1

# Called while waiting. It raises to end the wait.
Check = Callable[[], None]
Hello = dict[str, Any]


class ClosedError(Exception):
    """The other end has gone, or this end was closed."""


class RefusedError(Exception):
    """The other end is there, and will not have us. The message says why."""


class PeerAddress(NamedTuple):
    """How to reach one process."""

    # Random, so that a later process on the same port is not taken for it.
    id: str
    node: str
    socket: str
    address: str
    # 0 if it has no gRPC server, because its job has one node.
    port: int


class SendChannel(Protocol):
    def send(self, header: bytes, data: Array, check: Check) -> None:
        """`data` is flat bytes, and free again on return."""

    def reserve(self, size: int, check: Check) -> Array:
        """Bytes to fill and then `commit`, which can spare a copy."""

    def commit(self, header: bytes, data: Array, check: Check) -> None: ...

    def close(self, patience: float = 0) -> None:
        """What has been sent still arrives, if it can in that time."""


class RecvChannel(Protocol):
    def receive(self, check: Check) -> tuple[bytes, Array]:
        """A header and flat bytes, which are valid until the next call."""

    def close(self) -> None: ...


class ControlChannel(Protocol):
    def send(self, message: bytes) -> None:
        """Never waits for the other end."""

    def receive(self) -> bytes:
        """Raises `ClosedError`."""

    def close(self) -> None: ...


class Acceptor(Protocol):
    """Whom a transport tells of callers."""

    def refusal(self, hello: Hello) -> str | None: ...

    def take_inlet(self, hello: Hello, inlet: RecvChannel) -> None: ...

    def take_line(self, hello: Hello, line: ControlChannel) -> None: ...
