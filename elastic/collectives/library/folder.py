"""The keys of a store that share a prefix."""

import time
from typing import Any

# For the first to claim a key to set it. It may have died in between.
_CLAIM_TIMEOUT = 1.0


class Folder:
    def __init__(self, store: Any, name: str) -> None:
        self._store, self._prefix = store, f"{name}/"

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._store.get(self._prefix + key))

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount))

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check([self._prefix + key for key in keys]))

    def settle(self, key: str, value: str) -> str:
        """The value of the first to call this. Not every store can compare and set."""
        if self.add(f"{key}/claims", 1) > 1:
            deadline = time.monotonic() + _CLAIM_TIMEOUT
            while time.monotonic() < deadline:
                if self.check([key]):
                    return self.get(key).decode()
                time.sleep(0.001)
        self.set(key, value)
        return value

    def delete_key(self, key: str) -> bool:
        return bool(self._store.delete_key(self._prefix + key))
