"""The CPU time of both ends, on real sockets, of what the stand-ins only count."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from elastic.net.rpc import RpcConnection

_REQUESTS = 10_000
_BUFFERS = 16
_BUFFER_BYTES = 64 << 20


def store_request() -> float:
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    began = time.process_time()
    for _ in range(_REQUESTS):
        store.check(["key"])
    return (time.process_time() - began) / _REQUESTS


def gigabyte_between_agents() -> float:
    """Without TLS."""
    sent, taken = (memoryview(bytearray(b"x") * _BUFFER_BYTES) for _ in range(2))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.closing(
            RpcConnection(socket.create_connection(listener.getsockname(), 60))
        ) as sender,
        contextlib.closing(RpcConnection(listener.accept()[0])) as taker,
        ThreadPoolExecutor(1) as pool,
    ):
        taker.socket.settimeout(60)
        began = time.process_time()
        for _ in range(_BUFFERS):
            sending = pool.submit(sender.write, sent)
            taker.read_into(taken)
            sending.result()
        return (time.process_time() - began) / (_BUFFERS * _BUFFER_BYTES / 1e9)
