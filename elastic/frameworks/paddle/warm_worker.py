"""Makes a forked Paddle worker start like a new process, and reach its store without delay.

It serves unchanged scripts too, so it reads Paddle's variables at the moment when Paddle does.
"""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

from elastic.concurrency.backoff import Backoff, wait_until
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed import store_relay

log = logging.getLogger(__name__)

# After that, Paddle's own slow retries take over.
_STORE_WAIT_SECONDS = 60.0


def prepare() -> None:
    """Undoes what importing Paddle before the fork has done, and patches its store."""
    # Its import gave this logger a handler, which only rank 0 is to have.
    if not _is_rank_0():
        del logging.getLogger("hapi").handlers[:1]
    # A script runs without these too, as it does under Paddle's own launcher.
    if _compat.has(_compat.STORES):
        _compat.around_opening_global_store(_connect_promptly)
        if _compat.has(_compat.NEW_GROUPS):
            _compat.choose_stores_of_new_groups(_keep_store_relay_apart)
    # Python does not know of Paddle's handler, which prints a C++ trace and can hang doing so.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_rank_0() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def _keep_store_relay_apart(backend: str, group_id: int | None, store: Any) -> Any:
    if backend == "gloo" and group_id and "PADDLE_MASTER" in os.environ:
        return store_relay.store_for_group(group_id)
    return store


def _connect_promptly(connect: Callable[[], Any]) -> Any:
    """Paddle sleeps for 3 s if rank 0 is not listening yet, which would be most of a restart."""
    host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
    if not port.isdecimal():
        return connect()
    if not _is_rank_0():
        _wait_for_listener(host, int(port))
    store = connect()
    _set_no_delay(int(port))
    return store


def _wait_for_listener(host: str, port: int) -> None:
    def is_listening() -> bool:
        try:
            socket.create_connection((host, port), _STORE_WAIT_SECONDS).close()
        except ConnectionRefusedError:
            return False
        return True

    try:
        wait_until(is_listening, _STORE_WAIT_SECONDS, Backoff(0.002, 0.25))
    except (OSError, OverflowError) as error:
        log.debug("leaving it to Paddle to reach %s:%d: %s", host, port, error)


def _set_no_delay(port: int) -> None:
    """Paddle writes a request in parts, and TCP would hold the later ones back for 40 ms."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        # Most descriptors are not connected sockets.
        with contextlib.suppress(OSError), _borrowed_socket(fd) as connection:
            if connection.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            if connection.getsockname()[1] == port or connection.getpeername()[1] == port:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@contextlib.contextmanager
def _borrowed_socket(fd: int) -> Iterator[socket.socket]:
    # The flag only keeps Python from applying the script's default timeout to the socket.
    wrapped = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    try:
        yield wrapped
    finally:
        wrapped.detach()
