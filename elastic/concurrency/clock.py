"""A clock for timeouts that must not count the time in which this process could not listen."""

import time


class PauseAwareClock:
    """Time that stands still while this process is frozen, starved or behind with its reading.

    A process in that state has heard no heartbeats, which says nothing about those who sent them.
    Its event loop proves that it keeps up by calling `tick`. Between two ticks the clock advances
    by at most `longest_step` seconds.
    """

    def __init__(self, longest_step: float) -> None:
        self._longest_step = longest_step
        self._time_at_tick = 0.0
        self._monotonic_at_tick = time.monotonic()

    def now(self) -> float:
        elapsed = time.monotonic() - self._monotonic_at_tick
        return self._time_at_tick + min(elapsed, self._longest_step)

    def tick(self) -> float:
        """Lets the clock run on, and returns the time."""
        self._time_at_tick = self.now()
        self._monotonic_at_tick = time.monotonic()
        return self._time_at_tick
