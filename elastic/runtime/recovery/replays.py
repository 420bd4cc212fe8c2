"""How far any rank of a job has ever got, so that a step can say that it is done again."""

from elastic.runtime.monitor import progress_page
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.snapshot.persist.run_files import CheckpointDirWatcher, Mark


class HighWaterMark:
    """Of one loop. The agent reads the mark from the page, and so has it when the worker dies."""

    def __init__(self, loop: int, reached: Mark, porter: CheckpointDirWatcher | None) -> None:
        self._loop = loop
        self._reached = reached
        self._porter = porter
        self._is_of_interest = False
        self.note(0)

    def is_replay(self, index: int) -> bool:
        self._is_of_interest = True
        return (self._loop, index) < self._reached

    def note(self, steps_done: int) -> None:
        mark = max((self._loop, steps_done), self._reached)
        progress_reporter().note_reached(mark[0] * progress_page.STEPS_IN_A_LOOP + mark[1])
        if self._porter and self._is_of_interest:
            self._porter.mark = mark
