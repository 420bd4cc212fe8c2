"""Shares one etcd token among a client's calls, and paces the logins that get it.

Each login costs etcd a bcrypt hash, which it finishes even if the caller has given up. A whole
job logs in at once, so callers that timed out and tried again would keep it busy for ever.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from elastic.concurrency.backoff import Backoff

_log = logging.getLogger(__name__)

# gRPC's metadata for a call, with the token if etcd wants one.
Metadata = tuple[tuple[str, str], ...]

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 16.0
# A wrong password, and a server that sheds load.
_COSTLY_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


@dataclass
class _Attempt:
    task: asyncio.Task[Metadata]
    # Until then, its failure is the answer to every caller.
    retry_at: float = -math.inf

    @property
    def may_retry(self) -> bool:
        return self.task.done() and time.monotonic() >= self.retry_at


class Login:
    """A client's token. It outlives connections, since every member of etcd takes the same."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._metadata: Metadata | None = None
        # By member, so that one that hangs holds up no other.
        self._attempts: dict[str, _Attempt] = {}
        self._backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE, growth=2, jitter=True)

    async def metadata(self, member: str, log_in: Callable[[], Awaitable[Metadata]]) -> Metadata:
        """Returns the metadata for a call, and logs in if there is none.

        Raises `TimeoutError` after the timeout, and the login goes on for the next caller.
        """
        if self._metadata is not None:
            return self._metadata
        attempt = self._attempts.get(member)
        if attempt is None or attempt.may_retry:
            attempt = _Attempt(asyncio.create_task(self._attempt(member, log_in)))
            # Or asyncio would log a failure that no caller has waited for.
            attempt.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._attempts[member] = attempt
        await asyncio.wait([attempt.task], timeout=self._timeout)
        if not attempt.task.done() or attempt.task.cancelled():
            raise TimeoutError
        return attempt.task.result()

    def expired(self, metadata: Metadata) -> None:
        """Forgets a token that etcd has refused, unless another call has renewed it already."""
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
            metadata = await log_in()
        except grpc.aio.AioRpcError as failure:
            _log.debug("the login at %s has failed: %s", member, failure.details())
            now = time.monotonic()
            # A member that is simply down may be tried again at once.
            if now > began + self._timeout or failure.code() in _COSTLY_CODES:
                self._attempts[member].retry_at = now + self._backoff.next_delay()
            raise
        self._metadata = metadata
        self._backoff.reset()
        return metadata
