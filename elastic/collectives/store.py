"""The job's key-value store, through which the members of a group find each other."""

import math
from collections.abc import Callable
from typing import Protocol

from elastic.concurrency.backoff import Backoff, wait_until

# Set once any rank waits for the others in `elastic.init`.
MEETING_KEY = "elastic-meeting/begun"
# How long to wait for the rank that claimed a key to set it. It may have died in between.
_CLAIM_TIMEOUT = 1.0


class Store(Protocol):
    """The part of `torch.distributed.Store` that we use. A lost store raises `RuntimeError`."""

    def set(self, key: str, value: str | bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes:
        """Returns the value of a key that exists."""

    def add(self, key: str, amount: int, /) -> int:
        """Adds to a counter, and returns its new value."""

    def check(self, keys: list[str], /) -> bool:
        """Returns whether all the keys exist, without waiting."""

    def delete_key(self, key: str, /) -> bool: ...


class PrefixStore:
    """A view of the keys of another store that share a prefix."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._prefix = f"{name}/"

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(self._prefix + key))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check([self._prefix + key for key in keys]))

    def delete_key(self, key: str) -> bool:
        return bool(self._store.delete_key(self._prefix + key))


def set_once(store: Store, key: str, value: str) -> str:
    """Sets a key unless another rank was first, and returns the value that counts.

    It uses a counter, because Paddle's store has no compare-and-set.
    """
    is_first = store.add(f"{key}/claims", 1) == 1
    if not is_first:
        is_set = wait_until(lambda: store.check([key]), _CLAIM_TIMEOUT, Backoff(longest=0.005))
        if is_set:
            return store.get(key).decode()
    store.set(key, value)
    return value


def missing_keys(has_all: Callable[[list[str]], bool], keys: list[str]) -> list[int]:
    """Returns the indices of the keys that a store lacks. It asks in runs, since most are there."""
    run = max(math.isqrt(len(keys)), 1)
    missing = []
    for first in range(0, len(keys), run):
        if has_all(keys[first : first + run]):
            continue
        for index in range(first, min(first + run, len(keys))):
            if not has_all([keys[index]]):
                missing.append(index)
    return missing
