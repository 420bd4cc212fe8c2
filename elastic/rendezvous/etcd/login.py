"""A client's token, and the logins that get it one.

Each login costs etcd a bcrypt hash, which it finishes even if the caller has given up. A whole
job logs in at once, so callers that timed out and tried again would keep it busy for ever.
"""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

Metadata = tuple[tuple[str, str], ...]

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 16.0
# A wrong password, and a server that sheds load.
_COSTLY = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


@dataclass
class _Attempt:
    task: asyncio.Task[Metadata]
    # Until then, its failure is the answer to every caller.
    stands_until: float = -math.inf


class Login:
    """It outlives connections, since every member of etcd takes the same token."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._metadata: Metadata | None = None
        # By member, so that one that hangs holds up no other.
        self._attempts: dict[str, _Attempt] = {}
        self._pause = _FIRST_PAUSE

    async def metadata(self, member: str, log_in: Callable[[], Awaitable[Metadata]]) -> Metadata:
        """Raises `TimeoutError` after `patience`, and the login goes on for the next caller."""
        if self._metadata is not None:
            return self._metadata
        attempt = self._attempts.get(member)
        if attempt is None or (attempt.task.done() and time.monotonic() >= attempt.stands_until):
            task = asyncio.create_task(self._attempt(member, log_in))
            # Or asyncio would log a failure that no caller has waited for.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            attempt = self._attempts[member] = _Attempt(task)
        await asyncio.wait([attempt.task], timeout=self._patience)
        if not attempt.task.done() or attempt.task.cancelled():
            raise TimeoutError
        return attempt.task.result()

    def expired(self, metadata: Metadata) -> None:
        # Another call may have renewed it already.
        if self._metadata is metadata:
            self._metadata = None

    async def close(self) -> None:
        tasks = [attempt.task for attempt in self._attempts.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _attempt(self, member: str, log_in: Callable[[], Awaitable[Metadata]]) -> Metadata:
        began = time.monotonic()
        try:
            self._metadata = metadata = await log_in()
        except grpc.aio.AioRpcError as failure:
            # A member that is simply down may be tried again at once.
            if (now := time.monotonic()) > began + self._patience or failure.code() in _COSTLY:
                self._attempts[member].stands_until = now + self._pause * random.uniform(0.5, 1)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            raise
        self._pause = _FIRST_PAUSE
        return metadata
