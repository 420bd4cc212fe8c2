"""Channels inside a node: data in anonymous shared memory, announced over a Unix socket.

The socket wakes the reader without spinning, orders the memory accesses, and closes when its
process dies. Neither has a name in any filesystem, so SIGKILL leaves nothing behind.
"""

import contextlib
import errno
import json
import logging
import mmap
import os
import socket
import struct
import time
import weakref
from collections.abc import Sequence

import numpy as np

from elastic.collectives.group import Check
from elastic.collectives.grpc.transport.base import (
    FRAME_BYTES,
    HEADER_BYTES,
    TICK,
    WINDOW,
    Acceptor,
    ClosedError,
    Hello,
    PeerAddress,
    PeerAuthenticator,
    RefusedError,
)
from elastic.concurrency.threads import start_thread
from elastic.descriptors import memfd_create
from elastic.dtypes import Array

logger = logging.getLogger(__name__)

# Up to this size, data goes through the socket itself.
_INLINE_BYTES = 8 << 10
# Follows the header: the slot of shared memory that holds the data, and the size of the data.
_LOCATION = struct.Struct("<ii")
_PREFIX_BYTES = HEADER_BYTES + _LOCATION.size
_NO_SLOT = -1
_LONGEST_MESSAGE = 64 << 10
_HELLO_TIMEOUT = 10.0
_ACCEPTED = b"\0"
_ANOTHER_USER = "it is another user's"
_SLOT_IS_FREE = b"\0"
_BACKLOG = 4096
# Process, user and group.
_CREDENTIALS = struct.Struct("3i")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """Closes our sockets in a forked child. A data loader's would hide its parent's death."""
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class ShmTransport:
    """Listens on an abstract Unix socket, and connects to those of the node's other processes."""

    def __init__(self, name: str, authenticator: PeerAuthenticator, acceptor: Acceptor) -> None:
        self._authenticator = authenticator
        self._acceptor = acceptor
        self._socket = _new_socket()
        self._socket.bind(f"\0{name}")
        self._socket.listen(_BACKLOG)
        start_thread(self._accept, name="elastic-accept")

    def open_control_channel(
        self, peer: PeerAddress, hello: Hello, check: Check
    ) -> "_ControlChannel":
        sock = self._connect(peer, hello, fds=[], check=check)
        _set_timeout(sock, 0)
        return _ControlChannel(sock)

    def open_send_channel(self, peer: PeerAddress, hello: Hello, check: Check) -> "_SendChannel":
        fd = memfd_create("elastic-collectives")
        try:
            os.ftruncate(fd, WINDOW * FRAME_BYTES)
            return _SendChannel(self._connect(peer, hello, fds=[fd], check=check), fd)
        finally:
            os.close(fd)

    def close(self) -> None:
        _shut_down(self._socket)

    def _connect(
        self, peer: PeerAddress, hello: Hello, *, fds: list[int], check: Check
    ) -> socket.socket:
        sock = _new_socket()
        reply = bytearray(_LONGEST_MESSAGE)

        def ask(message: bytes, attached: Sequence[int] = ()) -> bytes:
            socket.send_fds(sock, [message], attached)
            return bytes(reply[: _receive_into(sock, reply, check)])

        try:
            _set_timeout(sock, TICK)
            try:
                sock.connect(f"\0{peer.socket}")
                # Anyone may take the name of a process that has died.
                if not _is_our_user(sock):
                    raise RefusedError(_ANOTHER_USER)
                answer = ask(self._authenticator.sign_hello(peer, hello, ask), fds)
            except (ConnectionError, FileNotFoundError):
                raise ClosedError from None
            if answer != _ACCEPTED:
                raise RefusedError(answer.decode(errors="replace"))
        except BaseException:
            sock.close()
            raise
        return sock

    def _accept(self) -> None:
        with self._socket:
            while True:
                try:
                    sock, _ = self._socket.accept()
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    # Out of descriptors, perhaps. Closing the socket would look like our death.
                    logger.debug("cannot accept a connection for now: %s", error)
                    time.sleep(TICK)
                else:
                    _sockets.add(sock)
                    start_thread(self._handshake, sock)

    def _handshake(self, sock: socket.socket) -> None:
        """Reads a caller's hello. With shared memory attached, it opens a data channel."""
        fds: list[int] = []
        try:
            sock.settimeout(_HELLO_TIMEOUT)
            answer, signer = self._authenticator.answer(sock.recv(_LONGEST_MESSAGE))
            sock.send(answer)
            data, fds, _, _ = socket.recv_fds(sock, _LONGEST_MESSAGE, 1)
            sock.settimeout(None)
            hello = dict(json.loads(signer.verify(data)))
            refusal = self._reason_to_refuse(sock, hello)
            if refusal:
                sock.send(refusal.encode())
                sock.close()
            elif fds:
                self._acceptor.add_recv_channel(hello, _RecvChannel(sock, fds[0]))
                sock.send(_ACCEPTED)
            else:
                # First, since the acceptor may send control messages at once.
                sock.send(_ACCEPTED)
                self._acceptor.add_control_channel(hello, _ControlChannel(sock))
        except (OSError, ValueError, TypeError) as error:
            logger.debug("dropping a connection whose handshake has failed: %r", error)
            sock.close()
        finally:
            for fd in fds:
                os.close(fd)

    def _reason_to_refuse(self, sock: socket.socket, hello: Hello) -> str | None:
        if not _is_our_user(sock):
            return _ANOTHER_USER
        return self._acceptor.reason_to_refuse(hello)


class _Channel:
    """One end of a connection. What it has sent stays queued, so closing never waits."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    def close(self, timeout: float = 0) -> None:
        _shut_down(self._socket)

    def __del__(self) -> None:
        self._socket.close()


class _SendChannel(_Channel):
    """Writes frames to a ring of `WINDOW` slots, which the receiver frees one by one."""

    def __init__(self, sock: socket.socket, fd: int) -> None:
        super().__init__(sock)
        self._slots = _map_slots(fd, mmap.PROT_READ | mmap.PROT_WRITE)
        self._inline = np.empty(_INLINE_BYTES, np.uint8)
        self._free_slots = WINDOW
        self._next_slot = 0

    def send(self, header: bytes, data: Array, check: Check) -> None:
        if len(data) > _INLINE_BYTES:
            self.reserve(len(data), check)[:] = data
        self.commit(header, data, check)

    def reserve(self, size: int, check: Check) -> Array:
        if size <= _INLINE_BYTES:
            return self._inline[:size]
        while not self._free_slots:
            _receive_into(self._socket, bytearray(1), check)
            self._free_slots += 1
        return self._slots[self._next_slot][:size]

    def commit(self, header: bytes, data: Array, check: Check) -> None:
        if len(data) <= _INLINE_BYTES:
            frame = b"".join((header, _LOCATION.pack(_NO_SLOT, len(data)), data.data))
        else:
            frame = header + _LOCATION.pack(self._next_slot, len(data))
            self._free_slots -= 1
            self._next_slot = (self._next_slot + 1) % WINDOW
        while True:
            try:
                self._socket.send(frame, socket.MSG_NOSIGNAL)
                return
            except BlockingIOError:
                check()
            except OSError:
                raise ClosedError from None


class _RecvChannel(_Channel):
    """Reads frames in place, and frees each one's slot when it is asked for the next."""

    def __init__(self, sock: socket.socket, fd: int) -> None:
        super().__init__(sock)
        self._slots = _map_slots(fd, mmap.PROT_READ)
        self._frame = bytearray(_PREFIX_BYTES + _INLINE_BYTES)
        self._inline = np.frombuffer(self._frame, np.uint8)[_PREFIX_BYTES:]
        self._holds_slot = False
        _set_timeout(sock, TICK)

    def receive(self, check: Check) -> tuple[bytes, Array]:
        if self._holds_slot:
            self._holds_slot = False
            # Not `contextlib.suppress`, which would cost time for each frame.
            try:  # noqa: SIM105
                self._socket.send(_SLOT_IS_FREE, socket.MSG_NOSIGNAL)
            except OSError:
                pass  # It has gone, and what it sent is still to be read.
        _receive_into(self._socket, self._frame, check)
        slot, size = _LOCATION.unpack_from(self._frame, HEADER_BYTES)
        self._holds_slot = slot != _NO_SLOT
        data = self._slots[slot] if self._holds_slot else self._inline
        return bytes(self._frame[:HEADER_BYTES]), data[:size]


class _ControlChannel(_Channel):
    def send(self, message: bytes) -> None:
        # It is full only if its reader has long been frozen.
        with contextlib.suppress(OSError):
            self._socket.send(message, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def receive(self) -> bytes:
        buffer = bytearray(_LONGEST_MESSAGE)
        return bytes(buffer[: _receive_into(self._socket, buffer, lambda: None)])


def _is_our_user(sock: socket.socket) -> bool:
    credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return bool(user == os.geteuid())


def _receive_into(sock: socket.socket, buffer: bytearray, check: Check) -> int:
    """Waits for one message, and returns its size. Calls `check` at each timeout."""
    while True:
        try:
            size = sock.recv_into(buffer)
            if size:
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
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _sockets.add(sock)
    sock.settimeout(None)
    return sock


def _set_timeout(sock: socket.socket, interval: float) -> None:
    """Sets the kernel's timeout, since Python's costs a second system call. 0 is none."""
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(interval * 1e6)))


def _map_slots(fd: int, protection: int) -> list[Array]:
    memory = mmap.mmap(fd, WINDOW * FRAME_BYTES, prot=protection)
    return list(np.frombuffer(memory, np.uint8).reshape(WINDOW, FRAME_BYTES))


def _shut_down(sock: socket.socket) -> None:
    """Wakes whoever waits on a socket. Its last user closes it, so its number is not reused."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
