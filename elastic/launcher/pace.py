"""How fast a node's ranks go, from readings of their pages."""

from collections import deque
from collections.abc import Sequence

from elastic.runtime import page as at

# The step time is the mean of this many seconds of steps.
_RECENT = 5.0


class Pace:
    def __init__(self, ranks: int) -> None:
        # The node's finished steps, their seconds, and of those what its busiest rank worked.
        self.steps, self.seconds, self.worked = 0, 0.0, 0.0
        self._marks: deque[tuple[int, float]] = deque()
        self._read = [(0.0, 0.0)] * ranks
        self._work_per_step = [0.0] * ranks

    @property
    def step_time(self) -> float:
        """Without the first step, once there are others."""
        steps, seconds = self._marks[0] if len(self._marks) > 1 else (0, 0.0)
        return (self.seconds - seconds) / max(self.steps - steps, 1)

    def take(self, pages: Sequence[list[float]]) -> None:
        steps = int(pages[0][at.FINISHED])
        if steps <= self.steps:
            return
        # Each by its own count, since they are read at different points of a step.
        for rank, cells in enumerate(pages):
            finished, worked = cells[at.FINISHED], cells[at.SECONDS] - cells[at.WAITED]
            if (new := finished - self._read[rank][0]) > 0:
                self._work_per_step[rank] = (worked - self._read[rank][1]) / new
                self._read[rank] = finished, worked
        self.worked += max(self._work_per_step) * (steps - self.steps)
        self.steps, self.seconds = steps, pages[0][at.SECONDS]
        self._marks.append((steps, self.seconds))
        while len(self._marks) > 2 and self.seconds - self._marks[1][1] >= _RECENT:
            self._marks.popleft()
