"""A client of Paddle's TCP store, with the methods of torch's stores.

Paddle's own has no deadline, cannot ask from Python whether a key is there, and is not safe for
threads. The protocol is in the header `tcp_store.h`, which its wheel ships.
"""

import socket
import struct
import threading
import time
from enum import IntEnum


class Command(IntEnum):
    ADD, GET, CHECK, SET, WAIT = range(5)


class Reply(IntEnum):
    WAITING, STOP_WAIT, READY, NOT_READY = range(4)


class StoreError(RuntimeError):
    pass


class StoreClient:
    def __init__(self, address: tuple[str, int], timeout: float) -> None:
        """It waits that long for the store to listen, and for each answer."""
        self._socket = _dial(address, timeout)
        self._lock = threading.Lock()
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._ask(Command.SET, key, sized(data), 0)

    def get(self, key: str) -> bytes:
        """Of a key that is there."""
        return self._ask(Command.GET, key, b"", None)

    def add(self, key: str, amount: int) -> int:
        (total,) = struct.unpack("=q", self._ask(Command.ADD, key, struct.pack("=q", amount), 8))
        return int(total)

    def check(self, keys: list[str]) -> bool:
        ready = struct.pack("=i", Reply.READY)
        return all(self._ask(Command.CHECK, key, b"", 4) == ready for key in keys)

    def delete_key(self, key: str) -> bool:
        """The store cannot forget a key, so this only frees its value."""
        self.set(key, "0")
        return True

    def _ask(self, command: Command, key: str, argument: bytes, length: int | None) -> bytes:
        """`length` is the answer's, or None if the answer says it."""
        request = struct.pack("=i", command) + sized(f"/{key}".encode()) + argument
        with self._lock:
            try:
                self._socket.sendall(request)
                return read_sized(self._socket) if length is None else read(self._socket, length)
            except BaseException as error:
                # The rest of this answer would be taken for the next.
                self._socket.close()
                if isinstance(error, OSError):
                    raise StoreError(f"Paddle's store: {error.strerror or error}") from None
                raise


def sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


def read_sized(connection: socket.socket) -> bytes:
    return read(connection, *struct.unpack("=Q", read(connection, 8)))


def read(connection: socket.socket, length: int) -> bytes:
    rest = data = memoryview(bytearray(length))
    while rest:
        if not (taken := connection.recv_into(rest)):
            raise ConnectionError("connection closed")
        rest = rest[taken:]
    return bytes(data)


def _dial(address: tuple[str, int], timeout: float) -> socket.socket:
    began = time.monotonic()
    while True:
        try:
            connection = socket.create_connection(address, timeout)
            # With nobody listening, a port of this machine can connect to itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
        except OSError as error:
            if time.monotonic() - began > timeout:
                raise StoreError(error.strerror or str(error)) from None
        time.sleep(min(max((time.monotonic() - began) / 20, 0.001), 0.05))
