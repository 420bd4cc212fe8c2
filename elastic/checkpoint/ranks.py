"""How the ranks of one save or load agree, and learn of each other's failures."""

import json
from collections.abc import Callable
from typing import Any, Protocol

from xxhash import xxh3_128_hexdigest

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.phrases import name_ranks, seconds

DEFAULT_TIMEOUT = 600.0


class AbsentError(Exception):
    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks


class Ranks(Protocol):
    """Made for one call. It must not disturb the training's collectives, on any thread."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        """Raises `AbsentError`, or `ConnectionError`."""


class Alone:
    rank, size = 0, 1

    def all_gather(self, data: bytes, timeout: float) -> list[bytes]:
        return [data]


class Agreement:
    def __init__(self, ranks: Ranks, action: str, timeout: float) -> None:
        """`action` reads like "save /checkpoints/step-10"."""
        self.rank, self.size = ranks.rank, ranks.size
        self._ranks, self._action, self._timeout = ranks, action, timeout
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
        teams, texts = list(groups.values()), []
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
            who, waited = name_ranks(absent.ranks), seconds(self._timeout)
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
