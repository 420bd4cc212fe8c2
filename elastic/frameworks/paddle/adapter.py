"""Paddle, as the core sees it."""

import contextlib
import functools
import logging
import os
import pickle
import signal
import socket
import time
from collections.abc import Iterator
from typing import Any

from paddle.base import core
from paddle.distributed import collective

from elastic.framework import Adapter
from elastic.frameworks.paddle import gloo_groups

_core: Any = core
# After that, Paddle's own slow retries take over.
_STORE_PATIENCE = 60.0


def _reseed() -> None:
    # Not paddle.seed(), which would also wake every device.
    _core.default_cpu_generator().manual_seed(int.from_bytes(os.urandom(7)))


def _generator_state() -> bytes:
    return pickle.dumps(_core.default_cpu_generator().get_state())


def _prepare_worker() -> None:
    # Its import gave this logger a handler, which only rank 0 is to have.
    if os.environ.get("PADDLE_TRAINER_ID", "0") != "0":
        del logging.getLogger("hapi").handlers[:1]
    _hasten_store()
    _keep_gloo_groups_apart()
    # Python does not know of Paddle's handler, which prints a C++ trace and can hang doing so.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _keep_gloo_groups_apart() -> None:
    module: Any = collective
    make = module._new_process_group_impl

    @functools.wraps(make)
    def make_apart(backend: str, store: Any, *arguments: Any, **options: Any) -> Any:
        if backend == "gloo" and options.get("group_id") and "PADDLE_MASTER" in os.environ:
            store = gloo_groups.store_for_group(options["group_id"])
        return make(backend, store, *arguments, **options)

    module._new_process_group_impl = make_apart


def _hasten_store() -> None:
    """Paddle sleeps for 3 s if rank 0 is not listening yet, which would be most of a restart."""
    connect = _core.create_or_get_global_tcp_store

    @functools.wraps(connect)
    def wait_and_connect() -> Any:
        _core.create_or_get_global_tcp_store = connect
        host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
        if not port.isdecimal():
            return connect()
        if os.environ.get("PADDLE_TRAINER_ID", "0") != "0":
            _wait_for_listener(host, int(port))
        store = connect()
        _send_at_once(int(port))
        return store

    _core.create_or_get_global_tcp_store = wait_and_connect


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
