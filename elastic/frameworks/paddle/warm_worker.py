"""Makes a forked Paddle worker start like a new process, and reach its store without delay.

It serves unchanged scripts too, so it reads Paddle's variables at the moment when Paddle does.
"""

import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from elastic.concurrency.backoff import Backoff, wait_until
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed import store_relay, store_server

log = logging.getLogger(__name__)

# After that, Paddle's own slow retries take over.
_STORE_WAIT_SECONDS = 60.0
# As long as Paddle waits.
_RANKS_WAIT_SECONDS = 900.0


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
    size = int(os.environ.get("PADDLE_TRAINERS_NUM", "0"))
    if not _is_rank_0():
        _wait_for_listener(host, int(port))
        store = connect()
    elif size == 0:
        # The caller is `store_server`, for `elastic.init`.
        store = connect()
    else:
        store = store_server.serve(host, int(port), connect)
        _wait_for_ranks(store, size)
    _set_no_delay(int(port))
    return store


def _wait_for_ranks(store: Any, size: int) -> None:
    """Counts those who have come, as Paddle's own rank 0 does."""
    store.add("init/", 1)
    if not wait_until(
        lambda: store.add("init/", 0) >= size, _RANKS_WAIT_SECONDS, Backoff(0.001, 0.01)
    ):
        raise TimeoutError(
            f"only {store.add('init/', 0)} of {size} ranks have reached Paddle's store. "
            "Every rank must call init_parallel_env()."
        )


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
    for _, connection in store_server.sockets_on(port):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
