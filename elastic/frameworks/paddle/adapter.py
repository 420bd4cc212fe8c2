"""Paddle, as the core sees it."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from elastic.framework import Adapter
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed import gloo_groups

# After that, Paddle's own slow retries take over.
_STORE_PATIENCE = 60.0


def _reseed() -> None:
    seed = int.from_bytes(os.urandom(7))
    if _compat.has(_compat.CPU_GENERATOR):
        _compat.cpu_generator().manual_seed(seed)
    else:
        # Only as a last resort, since it also wakes every device.
        paddle.seed(seed)


def _generator_state() -> bytes:
    return pickle.dumps(paddle.get_rng_state("cpu"))


def _prepare_worker() -> None:
    # Its import gave this logger a handler, which only rank 0 is to have.
    if os.environ.get("PADDLE_TRAINER_ID", "0") != "0":
        del logging.getLogger("hapi").handlers[:1]
    # A script runs without these too, as it does under Paddle's own launcher.
    if _compat.has(_compat.STORES):
        _compat.around_opening_global_store(_hasten_store)
        if _compat.has(_compat.NEW_GROUPS):
            _compat.choose_stores_of_new_groups(_keep_gloo_groups_apart)
    # Python does not know of Paddle's handler, which prints a C++ trace and can hang doing so.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _keep_gloo_groups_apart(backend: str, group_id: int | None, store: Any) -> Any:
    if backend == "gloo" and group_id and "PADDLE_MASTER" in os.environ:
        return gloo_groups.store_for_group(group_id)
    return store


def _hasten_store(connect: Callable[[], Any]) -> Any:
    """Paddle sleeps for 3 s if rank 0 is not listening yet, which would be most of a restart."""
    host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
    if not port.isdecimal():
        return connect()
    if os.environ.get("PADDLE_TRAINER_ID", "0") != "0":
        _wait_for_listener(host, int(port))
    store = connect()
    _send_at_once(int(port))
    return store


def _wait_for_listener(host: str, port: int) -> None:
    began = time.monotonic()
    with contextlib.suppress(OSError, OverflowError):
        while (waited := time.monotonic() - began) < _STORE_PATIENCE:
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection((host, port), _STORE_PATIENCE).close()
                return
            time.sleep(min(max(waited / 10, 0.002), 0.25))


def _send_at_once(port: int) -> None:
    """Paddle writes a request in parts, and TCP would hold the later ones back for 40 ms."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), _borrowed(fd) as it:
            is_tcp = it.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and (it.getsockname()[1] == port or it.getpeername()[1] == port):
                it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    # The flag only keeps Python from applying the script's default timeout to the socket.
    wrapped = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
    try:
        yield wrapped
    finally:
        wrapped.detach()


# Paddle's rank 0 always serves the store itself.
ADAPTER = Adapter(_reseed, _generator_state, serve_store=None, prepare_worker=_prepare_worker)
