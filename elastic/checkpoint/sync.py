"""How the ranks of one save or load exchange results, and learn of each other's failures.

`RankSync` does that on any `ByteGather`, an all-gather of bytes. `StoreByteGather` goes through
the job's store, and `GroupByteGather` through a group of `elastic.collectives`.
"""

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
from elastic.collectives.store import Store, missing_keys
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.formatting import name_ranks, seconds

DEFAULT_TIMEOUT = 600.0

# Up to this many ranks, it does not pay to use the fact that most send the same.
_FEW_RANKS = 16
# TCPStore refuses a value over 8 MiB.
_MAX_VALUE_BYTES = 4 << 20
_CHUNK_COUNT = struct.Struct("<I")
_LENGTH_BYTES = 8
# Most messages fit in this, with their length, and so need one collective.
_HEAD_BYTES = 256


class AbsentError(Exception):
    """Some ranks did not join an all-gather in time."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class ByteGather(Protocol):
    """The ranks of one call. It must not disturb the training's collectives, on any thread."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """Returns each rank's data. Raises `AbsentError`, or `ConnectionError`."""


class SingleRank:
    """The `ByteGather` of a process that acts alone."""

    rank = 0
    size = 1

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        return [data]


class RankSync:
    """Runs the steps of one save or load on all ranks, so that all succeed or all raise."""

    def __init__(self, ranks: ByteGather, action: str, timeout: float) -> None:
        """`action` reads like "save /checkpoints/step-10"."""
        self.rank = ranks.rank
        self.size = ranks.size
        self._ranks = ranks
        self._action = action
        self._timeout = timeout
        self._rounds = 0

    def gather(self, work: Callable[[], object]) -> list[Any]:
        """Runs `work`, and returns each rank's result. If it raises on any, this does on all.

        Results travel as JSON, and equal ones may be one object.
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
            # This rank's own failure says more than that the others have gone.
            if failure is None:
                raise
        if failure is not None:
            raise failure
        failed = [rank for rank, reply in enumerate(replies) if "error" in reply]
        if failed:
            first = replies[failed[0]]
            kind = DamagedError if first["damaged"] else CheckpointError
            raise kind(f"{name_ranks(failed)} failed to {self._action}: {first['error']}")
        return [reply["result"] for reply in replies]

    def gather_distinct(self, work: Callable[[], object]) -> list[tuple[list[int], Any]]:
        """Like `gather`, but a result that several ranks have is sent once.

        Returns each distinct result with its ranks. This rank's own result comes as None.
        """
        mine = ""

        def digest() -> str:
            nonlocal mine
            mine = json.dumps(work(), separators=(",", ":"))
            return xxh3_128_hexdigest(mine.encode())

        by_digest: dict[str, list[int]] = {}
        for rank, its_digest in enumerate(self.gather(digest)):
            by_digest.setdefault(its_digest, []).append(rank)
        groups = list(by_digest.values())
        if len(groups) == 1:
            return [(groups[0], None)]
        is_sender = any(ranks[0] == self.rank for ranks in groups)
        texts = self.gather(lambda: mine if is_sender else "")
        return [
            (ranks, None if self.rank in ranks else json.loads(texts[ranks[0]])) for ranks in groups
        ]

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


class StoreByteGather:
    """An all-gather through the job's store.

    A collective could not say who is missing, nor run on a thread beside the training's own. It
    polls, since the store's own wait would hold its connection against other threads, and ignore
    Ctrl-C.
    """

    def __init__(
        self,
        store: Store,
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
        self.store = store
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
        """Returns the prefix of this call's keys. It skips calls that the others gave up on."""
        while True:
            number = self.store.add(f"{self._name}/of/{self.rank}", 1)
            call = f"{self._name}/{number}"
            if not self.store.check([f"{call}/abandoned"]):
                return call

    def _gather(self, prefix: str, data: bytes, deadline: float) -> list[bytes]:
        # The last to come joins the parts, so the store sees a few messages for each rank.
        store = self.store
        part_keys = [f"{prefix}/{rank}" for rank in range(self.size)]
        self._put(part_keys[self.rank], data)
        is_last = store.add(f"{prefix}/came", 1) == self.size
        if is_last:
            gathered = [self._get(key) for key in part_keys]
            self._put(f"{prefix}/all", _join(gathered))
        else:
            has_come = self._wait_for(f"{prefix}/all", deadline)
            if not has_come:
                store.set(f"{self._call}/abandoned", b"")
                # If all came, the last has died before joining the parts.
                others = [rank for rank in range(self.size) if rank != self.rank]
                raise AbsentError(missing_keys(store.check, part_keys) or others)
            gathered = _split(self._get(f"{prefix}/all"), self.size)

        self._delete(part_keys[self.rank])
        store.add(f"{prefix}/left", 1)
        if self.rank == 0:
            self._clean_up(prefix, deadline)
        return gathered

    def _clean_up(self, prefix: str, deadline: float) -> None:
        # Rank 0's process may serve the store, so it must not exit while others still read.
        store = self.store
        all_have_left = _poll(lambda: store.add(f"{prefix}/left", 0) == self.size, deadline)
        if all_have_left:
            self._delete(f"{prefix}/all")
            store.delete_key(f"{prefix}/came")
            store.delete_key(f"{prefix}/left")

    def _wait_for(self, key: str, deadline: float) -> bool:
        """Waits for a key, and returns whether it has come."""
        has_come = False

        def is_over() -> bool:
            nonlocal has_come
            # In this order, since a rank may leave right after it has set the key.
            is_hopeless = self._gives_up()
            has_come = self.store.check([key])
            return has_come or is_hopeless

        _poll(is_over, deadline, pollers=self.size)
        return has_come

    def _put(self, key: str, data: bytes) -> None:
        """Stores data of any length. The key itself is set last, and counts the further chunks."""
        starts = range(_MAX_VALUE_BYTES, len(data), _MAX_VALUE_BYTES)
        for number, start in enumerate(starts):
            self.store.set(f"{key}+{number}", data[start : start + _MAX_VALUE_BYTES])
        self.store.set(key, _CHUNK_COUNT.pack(len(starts)) + data[:_MAX_VALUE_BYTES])

    def _get(self, key: str) -> bytes:
        head = self.store.get(key)
        (further_chunks,) = _CHUNK_COUNT.unpack_from(head)
        rest = [self.store.get(f"{key}+{number}") for number in range(further_chunks)]
        return b"".join([head[_CHUNK_COUNT.size :], *rest])

    def _delete(self, key: str) -> None:
        self.store.delete_key(key)
        number = 0
        while self.store.check([f"{key}+{number}"]):
            # Some stores cannot delete.
            was_deleted = self.store.delete_key(f"{key}+{number}")
            if not was_deleted:
                return
            number += 1


def _join(parts: list[bytes]) -> bytes:
    lengths = struct.pack(f"<{len(parts)}Q", *map(len, parts))
    joined = b"".join([lengths, *parts])
    # Every rank fetches all the parts, and those of many ranks are mostly the same.
    return zlib.compress(joined, 1) if len(parts) > _FEW_RANKS else joined


def _split(joined: bytes, count: int) -> list[bytes]:
    if count > _FEW_RANKS:
        joined = zlib.decompress(joined)
    parts = []
    start = _LENGTH_BYTES * count
    for length in struct.unpack_from(f"<{count}Q", joined):
        parts.append(joined[start : start + length])
        start += length
    return parts


def _poll(is_ready: Callable[[], bool], deadline: float, pollers: int = 1) -> bool:
    backoff = Backoff(first=0.0002, growth=1.05, pollers=pollers)
    return wait_until(is_ready, deadline - time.monotonic(), backoff)


class GroupByteGather:
    """An all-gather on a group, which unlike a store sees a rank's death at once."""

    def __init__(self, group: Group) -> None:
        self.rank = group.rank
        self.size = group.size
        self._group = group

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """Ignores `timeout`: the group's own holds."""
        if self.size > _FEW_RANKS and self._is_everywhere(data):
            return [data] * self.size
        message = len(data).to_bytes(_LENGTH_BYTES) + data
        own_head = message[:_HEAD_BYTES].ljust(_HEAD_BYTES)
        heads = self._gather(own_head, [_HEAD_BYTES] * self.size)
        ends = [_LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES]) for head in heads]
        rests = self._gather(message[_HEAD_BYTES:], [max(end - _HEAD_BYTES, 0) for end in ends])
        return [
            (head + rest)[_LENGTH_BYTES:end]
            for head, rest, end in zip(heads, rests, ends, strict=True)
        ]

    def _is_everywhere(self, data: bytes) -> bool:
        """Returns whether all ranks have the same data, for the price of one small all-reduce."""
        digest = np.frombuffer(xxh3_128_digest(data), np.int64)
        bits = np.stack([digest, ~digest])
        self._group.all_reduce(bits, "or")
        # The digests differ if some rank has a bit set, and another has it clear.
        return not (bits[0] & bits[1]).any()

    def _gather(self, data: bytes, sizes: list[int]) -> list[bytes]:
        parts = [np.empty(size, np.uint8) for size in sizes]
        if any(sizes):
            self._group.all_gather(parts, np.frombuffer(data, np.uint8))
        return [part.tobytes() for part in parts]
