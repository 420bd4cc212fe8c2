"""Stand-ins for the store, the links and the other ranks, which count what is asked of them."""

import contextlib
import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from elastic.collectives.grpc import group
from elastic.collectives.grpc.peers import Peer
from elastic.collectives.grpc.settings import Settings
from elastic.collectives.grpc.transport.base import PeerAddress
from elastic.dtypes import Array

# Of the step that is being measured.
counts: Counter[str] = Counter()
_counting = threading.Lock()
_MICROSECONDS = "stand-ins' microseconds"

# What each rank has as its result in one round, or None if all have ours.
Round = Callable[[int], object] | None


def count(what: str, amount: int = 1) -> None:
    with _counting:
        counts[what] += amount


@contextlib.contextmanager
def measured(results: dict[str, dict[str, float]], step: str) -> Iterator[None]:
    counts.clear()
    began = time.process_time()
    yield
    seconds = time.process_time() - began - counts[_MICROSECONDS] / 1e6
    results[step] = {**counts, "seconds": seconds}


class Store:
    """Every rank has been there."""

    def set(self, key: str, value: str | bytes) -> None:
        count("store requests")

    def add(self, key: str, amount: int) -> int:
        raise NotImplementedError

    def delete_key(self, key: str) -> bool:
        raise NotImplementedError

    def check(self, keys: list[str]) -> bool:
        count("store requests")
        return True

    def get(self, key: str) -> bytes:
        count("store requests")
        rank = key.rpartition("/")[2]
        return json.dumps(PeerAddress(rank, "one", rank, "127.0.0.1", 1)).encode()


class _Echo:
    """A link on which the last frame that was sent comes back, as if every rank were like ours."""

    header = b""
    frame = np.empty(0, np.uint8)

    def send(self, header: bytes, data: Array, check: object) -> None:
        self.header = header
        self.frame = data.copy()

    def receive(self, check: object) -> tuple[bytes, Array]:
        count("messages")
        return self.header, self.frame


def echoing_links() -> contextlib.AbstractContextManager[object]:
    echo = _Echo()
    peers = SimpleNamespace(
        address=PeerAddress("own", "one", "own", "127.0.0.1", 1),
        known_addresses={},
        join=lambda *_: None,
        peer=lambda _: Peer(),
        connect=lambda *_: None,
        open_send_channel=lambda *_, **__: echo,
        accept_recv_channel=lambda *_, **__: echo,
    )
    with mock.patch.object(group, "PeerManager", lambda _: peers):
        return mock.patch.object(group, "_process", group.Process(Settings()))


class Others:
    """The other ranks of an `Agreement`, which play their rounds in order."""

    def __init__(self, rank: int, size: int, rounds: Iterable[Round]) -> None:
        self.rank = rank
        self.size = size
        self.rounds = list(rounds)

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        began = time.process_time()
        gathered = [data] * self.size
        if result_of := self.rounds.pop(0):
            own = json.loads(data)
            replies = (own | {"result": result_of(rank)} for rank in range(self.size))
            gathered = [json.dumps(it, separators=(",", ":")).encode() for it in replies]
            gathered[self.rank] = data
            count("agreed bytes", sum(map(len, gathered)))
        count("rounds")
        count(_MICROSECONDS, round((time.process_time() - began) * 1e6))
        return gathered


def only_from(rank: int, result: Any) -> Round:
    return lambda asked: result if asked == rank else None
