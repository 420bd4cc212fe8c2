"""The time that a host gives its coordinators."""

import time


class AwakeClock:
    """Time that stands still while this process is frozen, starved or behind with its reading.

    A coordinator in that state has heard no heartbeats, which says nothing about the nodes that
    sent them. The event loop proves that it keeps up by calling `tick`.
    """

    def __init__(self, longest_step: float) -> None:
        self._longest_step = longest_step
        self._at_tick = 0.0
        self._ticked = time.monotonic()

    def now(self) -> float:
        return self._at_tick + min(time.monotonic() - self._ticked, self._longest_step)

    def tick(self) -> float:
        self._at_tick, self._ticked = self.now(), time.monotonic()
        return self._at_tick
