"""The store as a library gets it."""

from collections.abc import Callable
from typing import Any

import torch.distributed

_Base: Any = torch.distributed.Store  # type: ignore[attr-defined]


class PollingStore(_Base):  # type: ignore[misc]
    """A wait in a `TCPStore` holds its one connection, so groups made together would deadlock."""

    def __init__(self, store: Any, poll: Callable[[Callable[[], bool]], None]) -> None:
        super().__init__()
        self._store = store
        self._poll = poll

    def wait(self, keys: list[str], timeout: object = None) -> None:
        self._poll(lambda: self.check(keys))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check(keys))

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(key, amount))

    def delete_key(self, key: str) -> bool:
        return bool(self._store.delete_key(key))
