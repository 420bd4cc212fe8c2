"""Measures what bounds a collective on this machine: a memory copy, and a TCP stream."""

import os
import socket
import time
from collections.abc import Callable
from statistics import median

import numpy as np


def memory_copy(size: int) -> float:
    """Returns the seconds that a copy of this many bytes takes."""
    source = np.ones(size, np.uint8)
    target = np.ones(size, np.uint8)
    return _median_seconds(lambda: np.copyto(target, source), size)


def tcp_stream(size: int) -> float:
    """Returns the seconds to send this many bytes to another process, and get one in answer."""
    buffer = bytearray(size)
    with socket.create_server(("127.0.0.1", 0)) as server:
        child = os.fork()
        if child == 0:
            with (
                socket.create_connection(server.getsockname()) as peer,
                peer.makefile("rb") as file,
            ):
                while file.readinto(buffer):
                    peer.send(b"x")
            os._exit(0)
        with server.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def round_trip() -> None:
                peer.sendall(buffer)
                peer.recv(1)

            seconds = _median_seconds(round_trip, size)
        os.waitpid(child, 0)
    return seconds


def _median_seconds(work: Callable[[], None], size: int) -> float:
    # About 64 MiB in all, in 5 to about 1,000 repeats.
    repeats = 5 + (1 << 26) // max(size, 1 << 16)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times)
