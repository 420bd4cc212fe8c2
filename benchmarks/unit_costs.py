"""Measures two unit costs that the estimate in docs/scale.md multiplies.

Both are the CPU time of both ends together, on loopback and without TLS.
"""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from benchmarks.support import cli, markdown

_REQUESTS = 10_000
_BUFFERS = 16
_BUFFER_BYTES = 64 << 20
_TIMEOUT = 60


def store_request() -> float:
    """Returns the CPU seconds of one request to torch's store."""
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    start = time.process_time()
    for _ in range(_REQUESTS):
        store.check(["key"])
    return (time.process_time() - start) / _REQUESTS


def gigabyte_over_tcp() -> float:
    """Returns the CPU seconds of sending 1 GB from buffer to buffer, as agents send snapshots."""
    source = bytearray(b"x") * _BUFFER_BYTES
    target = bytearray(source)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), _TIMEOUT) as sender,
        listener.accept()[0] as receiver,
        receiver.makefile("rb") as received,
        ThreadPoolExecutor(1) as pool,
    ):
        receiver.settimeout(_TIMEOUT)
        start = time.process_time()
        for _ in range(_BUFFERS):
            sent = pool.submit(sender.sendall, source)
            received.readinto(target)
            sent.result()
        return (time.process_time() - start) / (_BUFFERS * _BUFFER_BYTES / 1e9)


def main() -> None:
    cli.parser(__doc__).parse_args()
    markdown.print_machine("torch")
    rows = [
        ("A request to torch's store", f"{store_request() * 1e6:.0f} µs"),
        ("1 GB over TCP", f"{gigabyte_over_tcp():.2f} s"),
    ]
    markdown.print_table("On real sockets", ("", "CPU time of both ends"), rows)


if __name__ == "__main__":
    main()
