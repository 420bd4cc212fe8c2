"""A worker's thread that answers its agent, and watches the collectives that are not ours."""

import threading
import time
from typing import Protocol

from elastic.runtime import page as at
from elastic.runtime.page import Page

_INTERVAL = 0.2
# A library does not say how long it kept its caller waiting, so that is sampled.
_SAMPLE_INTERVAL = 0.05


class Recorder(Protocol):
    """What a framework remembers of the collectives that it makes without us."""

    def counts(self) -> tuple[int, int]:
        """How many calls have been made, and about how many have ended. Cheap."""

    def last_calls(self, most: int) -> tuple[list[str], bool]:
        """Oldest first, and whether any call is under way. Costly."""


class Lookout:
    def __init__(self, page: Page) -> None:
        self._page, self._cells = page, page.cells
        self.recorder: Recorder | None = None
        # Seconds for which the loop's thread has waited for the library.
        self.waited = 0.0
        self._shown = (0, 0)
        threading.Thread(target=self._run, name="elastic-lookout", daemon=True).start()

    def _run(self) -> None:
        cells, counts = self._cells, (0, 0)
        while True:
            interval = _SAMPLE_INTERVAL if counts[0] else _INTERVAL
            time.sleep(interval)
            asked = cells[at.ASKED]
            if self.recorder:
                cells[at.LIBRARY_CALLS], ended = counts = self.recorder.counts()
                if ended < counts[0] and not cells[at.BLOCKED] and self._loop_sleeps():
                    self.waited += interval
                if asked != cells[at.ANSWERED] and counts != self._shown:
                    self._shown = counts
                    self._show(*self.recorder.last_calls(at.REMEMBERED_CALLS))
            cells[at.ANSWERED] = asked

    def _show(self, calls: list[str], under_way: bool) -> None:
        for line, text in zip(at.LIBRARY_LINES, calls + [""] * at.REMEMBERED_CALLS, strict=False):
            self._page.write_line(line, text.encode(errors="replace"))
        self._cells[at.LIBRARY_WAITS] = under_way

    def _loop_sleeps(self) -> bool:
        try:
            with open(
                f"/proc/self/task/{int(self._cells[at.TASK])}/stat", "rb", buffering=0
            ) as file:
                return file.read(256).rpartition(b") ")[2].startswith(b"S")
        except OSError:
            return False
