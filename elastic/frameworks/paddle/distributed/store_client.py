"""A client of Paddle's TCP store, with the methods of torch's stores.

Paddle's own has no deadline, cannot ask from Python whether a key is there, and is not safe for
threads. The protocol is in the header `tcp_store.h`, which its wheel ships.
"""

import socket
import struct
import threading
import time
from enum import IntEnum

from elastic.concurrency.backoff import Backoff


class Command(IntEnum):
    ADD = 0
    GET = 1
    CHECK = 2
    SET = 3
    WAIT = 4


class Reply(IntEnum):
    WAITING = 0
    STOP_WAIT = 1
    READY = 2
    NOT_READY = 3


# A command or a reply, a counter, and the length that goes ahead of a key or a value.
CODE = struct.Struct("=i")
COUNTER = struct.Struct("=q")
_LENGTH = struct.Struct("=Q")


class StoreError(RuntimeError):
    """The store cannot be reached, or has stopped answering."""


class StoreClient:
    """One connection, which any thread may use. After an error, every request fails."""

    def __init__(self, address: tuple[str, int], timeout: float) -> None:
        """It waits that long for the store to listen, and for each answer."""
        self._socket = _connect(address, timeout)
        self._lock = threading.Lock()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._request(Command.SET, key, with_length(data), reply_size=0)

    def get(self, key: str) -> bytes:
        """Returns the value of a key that exists."""
        return self._request(Command.GET, key, reply_size=None)

    def add(self, key: str, amount: int) -> int:
        reply = self._request(Command.ADD, key, COUNTER.pack(amount), reply_size=COUNTER.size)
        (total,) = COUNTER.unpack(reply)
        return int(total)

    def check(self, keys: list[str]) -> bool:
        ready = CODE.pack(Reply.READY)
        return all(self._request(Command.CHECK, key, reply_size=CODE.size) == ready for key in keys)

    def delete_key(self, key: str) -> bool:
        """Frees a key's value. Paddle's store cannot forget the key itself."""
        self.set(key, "0")
        return True

    def _request(
        self, command: Command, key: str, argument: bytes = b"", *, reply_size: int | None
    ) -> bytes:
        """Sends a request and reads the reply, which gives its own size if `reply_size` is None."""
        request = CODE.pack(command) + with_length(f"/{key}".encode()) + argument
        with self._lock:
            try:
                self._socket.sendall(request)
                if reply_size is None:
                    return read_with_length(self._socket)
                return read(self._socket, reply_size)
            except BaseException as error:
                # The rest of this answer would be taken for the next.
                self._socket.close()
                if isinstance(error, OSError):
                    raise StoreError(f"Paddle's store: {error.strerror or error}") from None
                raise


def with_length(data: bytes) -> bytes:
    """Encodes a key or a value."""
    return _LENGTH.pack(len(data)) + data


def read_with_length(connection: socket.socket) -> bytes:
    """Reads a key or a value."""
    (length,) = _LENGTH.unpack(read(connection, _LENGTH.size))
    return read(connection, length)


def read(connection: socket.socket, length: int) -> bytes:
    """Reads exactly that many bytes."""
    data = memoryview(bytearray(length))
    rest = data
    while rest:
        received = connection.recv_into(rest)
        if not received:
            raise ConnectionError("connection closed")
        rest = rest[received:]
    return bytes(data)


def _connect(address: tuple[str, int], timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    backoff = Backoff(growth=1.05)
    while True:
        try:
            connection = socket.create_connection(address, timeout)
            # With nobody listening, a port of this machine can connect to itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise StoreError(error.strerror or str(error)) from None
        backoff.sleep()
