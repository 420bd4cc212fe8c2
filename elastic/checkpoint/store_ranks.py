"""An all-gather through the job's store.

A collective could not say who is missing, nor run on a thread beside the training's own.
"""

import struct
import time
import zlib
from collections.abc import Callable
from typing import Any

from elastic import polling
from elastic.checkpoint.ranks import AbsentError

_LONGEST_PAUSE = 0.05
# Every rank fetches all the parts, and those of many ranks are mostly the same.
_MOST_UNCOMPRESSED = 16
# TCPStore refuses a value over 8 MiB.
_LARGEST_VALUE = 4 << 20


class StoreRanks:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        *,
        name: str = "elastic-checkpoint",
        gives_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Calls under one `name` pair up in order. `gives_up` may end a wait before its time."""
        self.rank, self.size = rank, size
        self._name = name
        self._gives_up = gives_up
        self._store, self._call, self._round = store, "", 0

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        try:
            self._call = self._call or self._next_call()
            self._round += 1
            return self._gather(f"{self._call}/{self._round}", data, time.monotonic() + timeout)
        except RuntimeError as error:
            why = str(error).partition("\n")[0]
            raise ConnectionError(f"the store on rank 0's node has gone ({why}).") from None

    def _next_call(self) -> str:
        """A rank that missed a call which the others gave up on falls back into step here."""
        while True:
            number = self._store.add(f"{self._name}/of/{self.rank}", 1)
            call = f"{self._name}/{number}"
            if not self._store.check([f"{call}/abandoned"]):
                return call

    def _gather(self, folder: str, data: bytes, deadline: float) -> list[bytes]:
        """The last to come joins the parts, so the store sees a few messages for each rank."""
        store, parts = self._store, [f"{folder}/{rank}" for rank in range(self.size)]
        self._put(parts[self.rank], data)
        if store.add(f"{folder}/came", 1) == self.size:
            gathered = [self._get(part) for part in parts]
            self._put(f"{folder}/all", _join(gathered))
        elif self._await(f"{folder}/all", deadline):
            gathered = _split(self._get(f"{folder}/all"), self.size)
        else:
            store.set(f"{self._call}/abandoned", b"")
            absent = polling.missing(store.check, parts)
            # If all came, the last has died before joining the parts.
            raise AbsentError(absent or [rank for rank in range(self.size) if rank != self.rank])

        self._delete(parts[self.rank])
        store.add(f"{folder}/left", 1)
        # Rank 0's process may serve the store, so it must not exit while others still read.
        if self.rank == 0 and _poll(lambda: store.add(f"{folder}/left", 0) == self.size, deadline):
            self._delete(f"{folder}/all")
            store.delete_key(f"{folder}/came")
            store.delete_key(f"{folder}/left")
        return gathered

    def _await(self, key: str, deadline: float) -> bool:
        """Returns whether the key has come."""
        has_come = False

        def is_over() -> bool:
            nonlocal has_come
            # In this order, since a rank may leave right after it has set the key.
            is_hopeless = self._gives_up()
            has_come = self._store.check([key])
            return has_come or is_hopeless

        _poll(is_over, deadline, self.size)
        return has_come

    def _put(self, key: str, data: bytes) -> None:
        first, *rest = (
            data[at : at + _LARGEST_VALUE] for at in range(0, len(data), _LARGEST_VALUE)
        )
        for number, chunk in enumerate(rest):
            self._store.set(f"{key}+{number}", chunk)
        self._store.set(key, struct.pack("<I", len(rest)) + first)

    def _get(self, key: str) -> bytes:
        head = self._store.get(key)
        rest = (self._store.get(f"{key}+{n}") for n in range(struct.unpack_from("<I", head)[0]))
        return b"".join([head[4:], *rest])

    def _delete(self, key: str) -> None:
        self._store.delete_key(key)
        number = 0
        while self._store.check([f"{key}+{number}"]) and self._store.delete_key(f"{key}+{number}"):
            number += 1


def _join(parts: list[bytes]) -> bytes:
    joined = b"".join([struct.pack(f"<{len(parts)}Q", *map(len, parts)), *parts])
    return zlib.compress(joined, 1) if len(parts) > _MOST_UNCOMPRESSED else joined


def _split(joined: bytes, count: int) -> list[bytes]:
    joined = zlib.decompress(joined) if count > _MOST_UNCOMPRESSED else joined
    parts, at = [], 8 * count
    for length in struct.unpack_from(f"<{count}Q", joined):
        parts.append(joined[at : (at := at + length)])
    return parts


def _poll(ready: Callable[[], bool], deadline: float, pollers: int = 1) -> bool:
    """The store's own wait would hold its connection against other threads, and ignore Ctrl-C."""
    began = time.monotonic()
    while not ready():
        if (now := time.monotonic()) > deadline:
            return False
        polling.pause(min(max((now - began) / 20, 0.0002), _LONGEST_PAUSE), pollers)
    return True
