"""Polling and retrying, at intervals that grow."""

import random
import time
from collections.abc import Callable

# By all who wait for one thing, so that the store has time for the ranks that they wait for.
_POLLS_A_SECOND = 20_000
# No seed of the script's decides a delay, and no delay moves the script's generator on.
_jitter_source = random.SystemRandom()


class Backoff:
    """The delays between the attempts of one wait, in seconds.

    With the default `growth`, a wait ends at most a tenth later than it could have. `pollers` is
    how many ranks may be polling the job's store at once: the delay is then long enough not to
    flood it. `jitter` takes up to half off each delay, so that clients do not retry in step.
    """

    def __init__(
        self,
        first: float = 0.001,
        longest: float = 0.05,
        *,
        growth: float = 1.1,
        pollers: int = 1,
        jitter: bool = False,
    ) -> None:
        self._first = first
        self._longest = longest
        self._growth = growth
        self._shortest = pollers / _POLLS_A_SECOND
        self._jitter = jitter
        self._delay = first

    def next_delay(self) -> float:
        """Returns the delay before the next attempt, and lengthens the one after it."""
        delay = min(self._delay, self._longest)
        self._delay = delay * self._growth
        if self._jitter:
            delay = _jitter_source.uniform(delay / 2, delay)
        return max(delay, self._shortest)

    def sleep(self) -> None:
        time.sleep(self.next_delay())

    def reset(self) -> None:
        self._delay = self._first


def wait_until(
    condition: Callable[[], object], timeout: float, backoff: Backoff | None = None
) -> bool:
    """Polls until `condition()` is true. Returns False if `timeout` seconds pass first."""
    backoff = backoff or Backoff()
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        backoff.sleep()
    return True
