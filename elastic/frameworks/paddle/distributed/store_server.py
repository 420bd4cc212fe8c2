"""Serves Paddle's global store on rank 0, on the node's address.

Paddle listens on every address, and takes no socket. So it starts on a random port, and at once our
socket takes the descriptor of its own. We cannot serve in its place: it waits for its store with
the interpreter's lock held, which would stop a server on a thread of ours.
"""

import contextlib
import os
import select
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elastic.net.listening import bound_socket, listen_as_worker

_EPOLL_LINK = "anon_inode:[eventpoll]"


def serve(host: str, port: int, open_store: Callable[[], Any]) -> Any:
    """Calls Paddle's `open_store`, and returns its store without waiting for the other ranks."""
    # Paddle's store has no IPv6.
    listener = None if ":" in host else listen_as_worker(host, port)
    if listener is None:
        return _open_on(port, open_store)
    with listener, bound_socket("0.0.0.0", 0) as reservation:
        interim_port = reservation.getsockname()[1]
        store = _open_on(interim_port, open_store)
        # Once this is answered, the server has accepted the store's own connection.
        store.add("elastic/ping", 0)
        for fd, found in sockets_on(interim_port):
            if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                _replace_listener(fd, listener)
            else:
                found.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # It wakes a server that has no epoll, and is still polling the old socket.
        store.add("elastic/ping", 0)
    return store


def _replace_listener(fd: int, listener: socket.socket) -> None:
    """Gives `listener` that descriptor, and its place in the server's epoll, which is libuv's.

    libuv knows its socket only by the number, and never changes what it awaits of a listener.
    """
    with contextlib.ExitStack() as stack:
        watchers = []
        for epoll in map(stack.enter_context, _epolls()):
            # Any other epoll does not have it.
            with contextlib.suppress(FileNotFoundError):
                epoll.unregister(fd)
                watchers.append(epoll)
        listener.setblocking(os.get_blocking(fd))
        os.dup2(listener.fileno(), fd, inheritable=False)
        for epoll in watchers:
            epoll.register(fd, select.EPOLLIN)


def _epolls() -> Iterator[select.epoll]:
    """Yields a duplicate of each epoll of this process."""
    for link in Path("/proc/self/fd").iterdir():
        try:
            if os.readlink(link) != _EPOLL_LINK:
                continue
            duplicate = os.dup(int(link.name))
        except OSError:
            continue  # It has been closed since it was listed.
        yield select.epoll.fromfd(duplicate)


def _open_on(port: int, open_store: Callable[[], Any]) -> Any:
    # Told of the other ranks, Paddle would wait for them, holding the interpreter's lock.
    endpoint = f"127.0.0.1:{port}"
    with _environment(PADDLE_MASTER=endpoint, PADDLE_TRAINER_ID="0", PADDLE_TRAINERS_NUM="0"):
        return open_store()


def sockets_on(port: int) -> Iterator[tuple[int, socket.socket]]:
    """Lends each TCP socket of this process that has the port at either end, with its number."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            # The flag only keeps Python from applying the script's default timeout to the socket.
            found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
        except OSError:
            continue  # Most descriptors are not sockets.
        try:
            if _has_port(found, port):
                yield fd, found
        finally:
            found.detach()


def _has_port(found: socket.socket, port: int) -> bool:
    try:
        if found.family not in (socket.AF_INET, socket.AF_INET6):
            return False
        is_tcp = found.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
        return is_tcp and (found.getsockname()[1] == port or found.getpeername()[1] == port)
    except OSError:
        return False  # It is not connected.


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Sets environment variables for the length of a block."""
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)
