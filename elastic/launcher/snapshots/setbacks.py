"""How often this node has lately seen training lost, which sets the pace of snapshots."""

from collections import deque

_REMEMBERED = 8


class Setbacks:
    def __init__(self) -> None:
        # When it began to watch, and then each failure.
        self._times: deque[float] = deque(maxlen=_REMEMBERED + 1)
        self._generation = 0

    def watch(self, now: float) -> None:
        if not self._times:
            self._times.append(now)

    def note(self, generation: int, now: float) -> None:
        if generation > self._generation:
            self._generation = generation
            self._times.append(now)

    def rate(self, now: float) -> float:
        """In a second. It sinks for as long as nothing fails."""
        times = self._times
        return (len(times) - 1) / max(now - times[0], 1) if times else 0.0
