"""The store as one of Paddle's groups gets it: Paddle's client, served by a thread of ours.

Paddle's gloo groups all use the same keys. With over two ranks, one then often finds the address
that its peer had in an earlier group, and fails or hangs. The relay gives each group keys of its
own, and lets a wait end when the group does.
"""

import functools
import logging
import os
import socket
from collections.abc import Callable

from elastic.collectives.store import PrefixStore, Store
from elastic.concurrency.backoff import wait_until
from elastic.concurrency.threads import start_thread
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed.store_client import (
    CODE,
    COUNTER,
    Command,
    Reply,
    StoreClient,
    read,
    read_with_length,
    with_length,
)

logger = logging.getLogger(__name__)

# Waits until a condition holds, or raises.
Poll = Callable[[Callable[[], bool]], None]

# As long as Paddle's store waits for the ranks of a job.
_SCRIPT_GROUP_TIMEOUT = 900.0


def relay_to(store: Store, poll: Poll) -> object:
    """Returns one of Paddle's `TCPStore` clients, whose requests go to `store`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = _compat.store_client(*listener.getsockname())
        connection, _ = listener.accept()
    start_thread(_serve, connection, store, poll, name="elastic-store")
    return client


def store_for_group(number: int) -> object:
    """Returns the store for a gloo group that the script makes, as `fleet.init` does."""
    job_store = _job_store(os.environ["PADDLE_MASTER"], os.getpid())
    return relay_to(PrefixStore(job_store, f"gloo/{number}"), _wait_for_members)


@functools.cache
def _job_store(endpoint: str, _pid: int) -> StoreClient:
    """Connects once in each process, since a forked child cannot share a connection."""
    host, _, port = endpoint.rpartition(":")
    return StoreClient((host, int(port)), _SCRIPT_GROUP_TIMEOUT)


def _wait_for_members(condition: Callable[[], bool]) -> None:
    if not wait_until(condition, _SCRIPT_GROUP_TIMEOUT):
        raise TimeoutError("a member of the group has not come")


def _serve(connection: socket.socket, store: Store, poll: Poll) -> None:
    # Closing the connection makes Paddle's call raise.
    with connection:
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                connection.sendall(_handle_request(connection, store, poll))
        except (OSError, RuntimeError) as error:
            logger.debug("no longer relaying a group's store: %s", error)


def _handle_request(connection: socket.socket, store: Store, poll: Poll) -> bytes:
    (code,) = CODE.unpack(read(connection, CODE.size))
    # Or Paddle's client would hold back the rest of its request for 40 ms.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    key = f"theirs{read_with_length(connection).decode()}"
    match Command(code):
        case Command.SET:
            store.set(key, read_with_length(connection))
            return b""
        case Command.GET:
            return with_length(store.get(key))
        case Command.ADD:
            (amount,) = COUNTER.unpack(read(connection, COUNTER.size))
            return COUNTER.pack(store.add(key, amount))
        case Command.CHECK:
            return CODE.pack(Reply.READY if store.check([key]) else Reply.NOT_READY)
        case Command.WAIT:
            poll(lambda: store.check([key]))
            return CODE.pack(Reply.STOP_WAIT)
