"""Links inside a node: data in anonymous shared memory, announced over a Unix socket.

The socket wakes the reader without spinning, orders the memory accesses, and closes when its
process dies. Neither has a name in any filesystem, so SIGKILL leaves nothing behind.
"""

import contextlib
import errno
import json
import mmap
import os
import socket
import struct
import threading
import time
import weakref

import numpy as np

from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    HEADER_BYTES,
    TICK,
    WINDOW,
    Acceptor,
    Check,
    ClosedError,
    Hello,
    RefusedError,
)
from elastic.descriptors import memfd_create
from elastic.dtypes import Array

# Up to this size, data goes through the socket itself.
_INLINE = 8 << 10
_PLACE = struct.Struct("<ii")
_PREFIX = HEADER_BYTES + _PLACE.size
_NO_SLOT = -1
_LONGEST_MESSAGE = 64 << 10
_HELLO_TIMEOUT = 10.0
_WELCOME = b"\0"

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A data loader that held them open would hide its parent's death."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class Listener:
    def __init__(self, name: str, door: Acceptor) -> None:
        self._door = door
        self._socket = _new_socket()
        self._socket.bind(f"\0{name}")
        self._socket.listen(4096)
        threading.Thread(target=self._accept, name="elastic-accept", daemon=True).start()

    def close(self) -> None:
        _hang_up(self._socket)

    def _accept(self) -> None:
        with self._socket:
            while True:
                try:
                    _sockets.add(sock := self._socket.accept()[0])
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    # Out of descriptors, perhaps. Hanging up would pass for our death.
                    time.sleep(TICK)
                else:
                    threading.Thread(target=self._greet, args=[sock], daemon=True).start()

    def _greet(self, sock: socket.socket) -> None:
        fds: list[int] = []
        try:
            sock.settimeout(_HELLO_TIMEOUT)
            data, fds, _, _ = socket.recv_fds(sock, _LONGEST_MESSAGE, 1)
            sock.settimeout(None)
            hello = dict(json.loads(data))
            _, user, _ = struct.unpack(
                "3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            refusal = self._door.refusal(hello) if user == os.getuid() else "it is another user's"
            if refusal:
                sock.send(refusal.encode())
                sock.close()
            elif fds:
                self._door.take_inlet(hello, _RecvChannel(sock, fds[0]))
                sock.send(_WELCOME)
            else:
                # First, since taking it may send news at once.
                sock.send(_WELCOME)
                self._door.take_line(hello, _ControlChannel(sock))
        except (OSError, ValueError, TypeError):
            sock.close()
        finally:
            for fd in fds:
                os.close(fd)


def dial_line(name: str, hello: Hello, check: Check) -> "_ControlChannel":
    sock = _dial(name, hello, [], check)
    _tick_every(sock, 0)
    return _ControlChannel(sock)


def dial_outlet(name: str, hello: Hello, check: Check) -> "_SendChannel":
    fd = memfd_create("elastic-collectives")
    try:
        os.ftruncate(fd, WINDOW * FRAME_BYTES)
        return _SendChannel(_dial(name, hello, [fd], check), fd)
    finally:
        os.close(fd)


class _SendChannel:
    def __init__(self, sock: socket.socket, fd: int) -> None:
        self._socket = sock
        self._slots = _map(fd, mmap.PROT_READ | mmap.PROT_WRITE)
        self._inline = np.empty(_INLINE, np.uint8)
        self._free = WINDOW
        self._next = 0

    def send(self, header: bytes, data: Array, check: Check) -> None:
        if len(data) > _INLINE:
            self.reserve(len(data), check)[:] = data
        self.commit(header, data, check)

    def reserve(self, size: int, check: Check) -> Array:
        if size <= _INLINE:
            return self._inline[:size]
        while not self._free:
            _receive_into(self._socket, bytearray(1), check)
            self._free += 1
        return self._slots[self._next][:size]

    def commit(self, header: bytes, data: Array, check: Check) -> None:
        if len(data) <= _INLINE:
            frame = b"".join((header, _PLACE.pack(_NO_SLOT, len(data)), data.data))
        else:
            frame = header + _PLACE.pack(self._next, len(data))
            self._free = self._free - 1
            self._next = (self._next + 1) % WINDOW
        while True:
            try:
                self._socket.send(frame, socket.MSG_NOSIGNAL)
                return
            except BlockingIOError:
                check()
            except OSError:
                raise ClosedError from None

    def close(self, patience: float = 0) -> None:
        _hang_up(self._socket)

    def __del__(self) -> None:
        self._socket.close()


class _RecvChannel:
    def __init__(self, sock: socket.socket, fd: int) -> None:
        self._socket = sock
        self._slots = _map(fd, mmap.PROT_READ)
        self._frame = bytearray(_PREFIX + _INLINE)
        self._inline = np.frombuffer(self._frame, np.uint8)[_PREFIX:]
        self._holds_slot = False
        _tick_every(sock, TICK)

    def receive(self, check: Check) -> tuple[bytes, Array]:
        if self._holds_slot:
            self._holds_slot = False
            try:  # noqa: SIM105
                self._socket.send(b"\0", socket.MSG_NOSIGNAL)
            except OSError:
                pass  # It has gone, and what it sent is still to be read.
        _receive_into(self._socket, self._frame, check)
        slot, size = _PLACE.unpack_from(self._frame, HEADER_BYTES)
        self._holds_slot = slot != _NO_SLOT
        data = self._slots[slot] if self._holds_slot else self._inline
        return bytes(self._frame[:HEADER_BYTES]), data[:size]

    def close(self) -> None:
        _hang_up(self._socket)

    def __del__(self) -> None:
        self._socket.close()


class _ControlChannel:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def send(self, message: bytes) -> None:
        # It is full only if its reader has long been frozen.
        with contextlib.suppress(OSError):
            self._socket.send(message, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def receive(self) -> bytes:
        buffer = bytearray(_LONGEST_MESSAGE)
        return bytes(buffer[: _receive_into(self._socket, buffer, lambda: None)])

    def close(self) -> None:
        _hang_up(self._socket)

    def __del__(self) -> None:
        self._socket.close()


def _dial(name: str, hello: Hello, fds: list[int], check: Check) -> socket.socket:
    sock = _new_socket()
    reply = bytearray(_LONGEST_MESSAGE)
    try:
        _tick_every(sock, TICK)
        try:
            sock.connect(f"\0{name}")
            socket.send_fds(sock, [json.dumps(hello).encode()], fds)
        except (ConnectionError, FileNotFoundError):
            raise ClosedError from None
        if (answer := reply[: _receive_into(sock, reply, check)]) != _WELCOME:
            raise RefusedError(answer.decode(errors="replace"))
    except BaseException:
        sock.close()
        raise
    return sock


def _receive_into(sock: socket.socket, buffer: bytearray, check: Check) -> int:
    while True:
        try:
            if size := sock.recv_into(buffer):
                return size
        except BlockingIOError:
            check()
            continue
        except ConnectionResetError:
            # Reported once, ahead of what is queued, if it left something of ours unread.
            continue
        except OSError:
            pass
        raise ClosedError


def _new_socket() -> socket.socket:
    _sockets.add(sock := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    sock.settimeout(None)
    return sock


def _tick_every(sock: socket.socket, interval: float) -> None:
    """In the kernel, since Python's own timeout costs a second system call each time."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(interval * 1e6)))


def _map(fd: int, protection: int) -> list[Array]:
    memory = mmap.mmap(fd, WINDOW * FRAME_BYTES, prot=protection)
    return list(np.frombuffer(memory, np.uint8).reshape(WINDOW, FRAME_BYTES))


def _hang_up(sock: socket.socket) -> None:
    """Wakes whoever waits on it. Closing is left to the last user, lest its number be reused."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
