"""The store as one of Paddle's groups gets it: a client, served by a thread of this process.

Its gloo groups all meet at the same keys, so each needs a folder of its own. And a wait that we
serve ends when the group does.
"""

import contextlib
import socket
import struct
import threading
from typing import Any

from elastic.collectives.vendor.backend import CommInitArgs
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed.store_client import (
    Command,
    Reply,
    read,
    read_sized,
    sized,
)


def store_for(meeting: CommInitArgs) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = _compat.store_client(*listener.getsockname())
        connection, _ = listener.accept()
    thread = threading.Thread(target=_serve, args=(connection, meeting), daemon=True)
    thread.name = "elastic-store"
    thread.start()
    return store


def _serve(connection: socket.socket, meeting: CommInitArgs) -> None:
    # Hanging up makes Paddle's call raise.
    with connection, contextlib.suppress(OSError, RuntimeError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            connection.sendall(_answer(connection, meeting))


def _answer(connection: socket.socket, meeting: CommInitArgs) -> bytes:
    command = Command(*struct.unpack("=i", read(connection, 4)))
    # Or Paddle's client would hold back the rest of its request for 40 ms.
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    store = meeting.store
    key = f"theirs{read_sized(connection).decode()}"
    match command:
        case Command.SET:
            store.set(key, read_sized(connection))
            return b""
        case Command.GET:
            return sized(store.get(key))
        case Command.ADD:
            return struct.pack("=q", store.add(key, *struct.unpack("=q", read(connection, 8))))
        case Command.CHECK:
            return struct.pack("=i", Reply.READY if store.check([key]) else Reply.NOT_READY)
        case Command.WAIT:
            meeting.poll(lambda: store.check([key]))
            return struct.pack("=i", Reply.STOP_WAIT)
