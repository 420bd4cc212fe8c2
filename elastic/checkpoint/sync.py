"""How the ranks of one save or load agree, and learn of each other's failures."""

import json
import struct
import time
import zlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.collectives.group import Group
from elastic.collectives.store import missing_keys
from elastic.concurrency import backoff
from elastic.formatting import name_ranks, seconds

DEFAULT_TIMEOUT = 600.0


class AbsentError(Exception):
    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class ByteGather(Protocol):
    """Made for one call. It must not disturb the training's collectives, on any thread."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """Raises `AbsentError`, or `ConnectionError`."""


class SingleRank:
    rank = 0
    size = 1

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        return [data]


class RankSync:
    def __init__(self, ranks: ByteGather, action: str, timeout: float) -> None:
        """`action` reads like "save /checkpoints/step-10"."""
        self.rank = ranks.rank
        self.size = ranks.size
        self._ranks = ranks
        self._action = action
        self._timeout = timeout
        self._rounds = 0

    def gather(self, work: Callable[[], object]) -> list[Any]:
        """Each rank's result, through JSON. If `work` raises on any, this does on all.

        Equal results may be one object.
        """
        failure = None
        try:
            reply: dict[str, object] = {"result": work()}
        except Exception as error:
            failure = error if isinstance(error, CheckpointError) else self._wrap(error)
            reply = {"error": str(failure), "damaged": isinstance(error, DamagedError)}
        try:
            replies = self._exchange(reply)
        except CheckpointError:
            if failure is None:
                raise
        if failure is not None:
            raise failure
        if failed := [rank for rank, reply in enumerate(replies) if "error" in reply]:
            first = replies[failed[0]]
            kind = DamagedError if first["damaged"] else CheckpointError
            raise kind(f"{name_ranks(failed)} failed to {self._action}: {first['error']}")
        return [reply["result"] for reply in replies]

    def gather_distinct(self, work: Callable[[], object]) -> list[tuple[list[int], Any]]:
        """Each distinct result with its ranks, or None for ours. Only one of them sends it."""
        mine = ""

        def digest() -> str:
            nonlocal mine
            mine = json.dumps(work(), separators=(",", ":"))
            return xxh3_128_hexdigest(mine.encode())

        groups: dict[str, list[int]] = {}
        for rank, found in enumerate(self.gather(digest)):
            groups.setdefault(found, []).append(rank)
        teams = list(groups.values())
        texts = []
        if len(teams) > 1:
            texts = self.gather(lambda: mine * any(team[0] == self.rank for team in teams))
        return [(t, None if self.rank in t else json.loads(texts[t[0]])) for t in teams]

    def _exchange(self, reply: dict[str, object]) -> list[Any]:
        self._rounds += 1
        if self._rounds == 1:
            reply["action"] = self._action
        text = json.dumps(reply, separators=(",", ":"))
        try:
            gathered = self._ranks.all_gather(text.encode(), self._timeout)
        except AbsentError as absent:
            who = name_ranks(absent.ranks)
            waited = seconds(self._timeout)
            if self._rounds == 1:
                raise CheckpointError(
                    f"{who} did not come to {self._action} within {waited}. Every rank must make "
                    "the call, even with an empty state; or pass alone=True."
                ) from None
            raise CheckpointError(
                f"{who} began to {self._action}, and then said nothing for {waited}. If storage "
                "is that slow, pass a longer timeout."
            ) from None
        except ConnectionError as error:
            raise CheckpointError(f"cannot {self._action}: {error}") from None
        distinct = {data: json.loads(data) for data in set(gathered)}
        replies = [distinct[data] for data in gathered]
        for rank, other in enumerate(replies):
            if other.get("action", self._action) != self._action:
                raise CheckpointError(
                    f"rank {self.rank} came to {self._action}, and rank {rank} to "
                    f"{other['action']}. Every rank must make the same call, with the same path."
                )
        return replies

    def _wrap(self, error: Exception) -> CheckpointError:
        wrapped = CheckpointError(f"cannot {self._action}: {type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return wrapped


# MERGED
# An all-gather through the job's store.
#
# A collective could not say who is missing, nor run on a thread beside the training's own.


_LONGEST_PAUSE = 0.05
# Every rank fetches all the parts, and those of many ranks are mostly the same.
_MOST_UNCOMPRESSED = 16
# TCPStore refuses a value over 8 MiB.
_LARGEST_VALUE = 4 << 20


class StoreByteGather:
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
        self.rank = rank
        self.size = size
        self._name = name
        self._gives_up = gives_up
        self._store = store
        self._call = ""
        self._round = 0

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
        store = self._store
        parts = [f"{folder}/{rank}" for rank in range(self.size)]
        self._put(parts[self.rank], data)
        if store.add(f"{folder}/came", 1) == self.size:
            gathered = [self._get(part) for part in parts]
            self._put(f"{folder}/all", _join(gathered))
        elif self._await(f"{folder}/all", deadline):
            gathered = _split(self._get(f"{folder}/all"), self.size)
        else:
            store.set(f"{self._call}/abandoned", b"")
            absent = missing_keys(store.check, parts)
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
    parts = []
    at = 8 * count
    for length in struct.unpack_from(f"<{count}Q", joined):
        parts.append(joined[at : (at := at + length)])
    return parts


def _poll(ready: Callable[[], bool], deadline: float, pollers: int = 1) -> bool:
    """The store's own wait would hold its connection against other threads, and ignore Ctrl-C."""
    began = time.monotonic()
    while not ready():
        if (now := time.monotonic()) > deadline:
            return False
        backoff.pause(min(max((now - began) / 20, 0.0002), _LONGEST_PAUSE), pollers)
    return True


# MERGED
# An all-gather of bytes on a group, which unlike a store sees a rank's death at once.


# Most messages fit, with their length, and so need one call.
_HEAD = 256
# Among more ranks it pays to ask first whether all say the same, as they mostly do.
_FEW_RANKS = 16


class GroupByteGather:
    def __init__(self, group: Group) -> None:
        self.rank = group.rank
        self.size = group.size
        self._group = group

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """The group's own timeout holds."""
        if self.size > _FEW_RANKS and self._is_everywhere(data):
            return [data] * self.size
        data = len(data).to_bytes(8) + data
        heads = self._gather(data[:_HEAD].ljust(_HEAD), [_HEAD] * self.size)
        ends = [8 + int.from_bytes(head[:8]) for head in heads]
        rests = self._gather(data[_HEAD:], [max(end - _HEAD, 0) for end in ends])
        return [(head + rest)[8:end] for head, rest, end in zip(heads, rests, ends, strict=True)]

    def _is_everywhere(self, data: bytes) -> bool:
        digest = np.frombuffer(xxh3_128_digest(data), np.int64)
        self._group.all_reduce(bits := np.stack([digest, ~digest]), "or")
        return not (bits[0] & bits[1]).any()

    def _gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        parts = [np.empty(size, np.uint8) for size in sizes]
        if any(sizes):
            self._group.all_gather(parts, np.frombuffer(data, np.uint8))
        return [part.tobytes() for part in parts]
