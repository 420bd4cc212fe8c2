"""A client of Paddle's TCP store, with the methods of torch's stores.

Paddle's own has no deadline, cannot ask from Python whether a key is there, and is not safe for
threads. The protocol is in the header `tcp_store.h`, which its wheel ships.
"""

import socket
import struct
import threading
import time

_ADD, _GET, _CHECK, _SET = range(4)
_READY = 2


class StoreError(RuntimeError):
    pass


class StoreClient:
    def __init__(self, address: tuple[str, int], timeout: float) -> None:
        """It waits that long for the store to listen, and for each answer."""
        self.address, self._lock = address, threading.Lock()
        self._socket = _dial(address, timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set(self, key: str, value: str | bytes) -> None:
        data = value.encode() if isinstance(value, str) else value
        self._ask(_SET, key, struct.pack("=Q", len(data)) + data, "")

    def get(self, key: str) -> bytes:
        """Of a key that is there."""
        return self._ask(_GET, key, b"", None)

    def add(self, key: str, amount: int) -> int:
        return int(struct.unpack("=q", self._ask(_ADD, key, struct.pack("=q", amount), "=q"))[0])

    def check(self, keys: list[str]) -> bool:
        return all(self._ask(_CHECK, key, b"", "=i") == struct.pack("=i", _READY) for key in keys)

    def delete_key(self, key: str) -> bool:
        """The store cannot forget a key, so this only frees its value."""
        self.set(key, "0")
        return True

    def _ask(self, command: int, key: str, argument: bytes, answer: str | None) -> bytes:
        """`answer` is its format, or None if it starts with its length."""
        name = f"/{key}".encode()
        with self._lock:
            try:
                self._socket.sendall(struct.pack("=iQ", command, len(name)) + name + argument)
                if answer is None:
                    return self._read(struct.unpack("=Q", self._read(8))[0])
                return self._read(struct.calcsize(answer))
            except BaseException as error:
                # The rest of this answer would be taken for the next.
                self._socket.close()
                if isinstance(error, OSError):
                    raise StoreError(f"Paddle's store: {error.strerror or error}") from None
                raise

    def _read(self, count: int) -> bytes:
        data = memoryview(bytearray(count))
        rest = data
        while rest:
            if not (taken := self._socket.recv_into(rest)):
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
