"""A worker's collectives as its page shows them: the last few, and the time spent waiting."""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from threading import get_ident
from typing import Any, Protocol

from elastic.collectives.group import Signature, Work
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.progress_page import ProgressPage

# MERGED
# A worker's thread that answers its agent, and watches the collectives that are not ours.


_INTERVAL = 0.2
# A library does not say how long it kept its caller waiting, so that is sampled.
_SAMPLE_INTERVAL = 0.05


class Recorder(Protocol):
    """What a framework remembers of the collectives that it makes without us."""

    def counts(self) -> tuple[int, int]:
        """How many calls have been made, and about how many have ended. Cheap."""

    def last_calls(self, most: int) -> tuple[list[str], bool]:
        """Oldest first, and whether any call is under way. Costly."""


class RecorderPoller:
    def __init__(self, page: ProgressPage) -> None:
        self._page = page
        self._cells = page.cells
        self.recorder: Recorder | None = None
        # Seconds for which the loop's thread has waited for the library.
        self.waited = 0.0
        self._shown = (0, 0)
        threading.Thread(target=self._run, name="elastic-lookout", daemon=True).start()

    def _run(self) -> None:
        cells = self._cells
        counts = (0, 0)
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


class FlightRecorder:
    def __init__(self, page: ProgressPage) -> None:
        self._page = page
        self._cells = page.cells
        # The loop's. What other threads wait for holds up no step.
        self.thread = get_ident()
        self._waited = self._last_awaited = 0.0
        self._awaited: set[object] = set()

    def note(self, group: str, number: int, signature: Signature, peer: str = "") -> None:
        calls = int(self._cells[at.CALLS])
        text = _describe(group, signature, peer)
        line = at.OWN_LINES[calls % at.REMEMBERED_CALLS]
        self._page.write_line(line, b"%b, call %d" % (text, number) if number else text)
        self._cells[at.CALLS] = calls + 1

    def wait(self, function: Callable[..., Any], *arguments: object) -> Any:
        if get_ident() != self.thread:
            return function(*arguments)
        began = time.monotonic()
        self._cells[at.BLOCKED] = 1
        try:
            return function(*arguments)
        finally:
            self._cells[at.BLOCKED] = 0
            self._waited += time.monotonic() - began

    def follow(self, work: Work) -> Work:
        return _Followed(work, self)

    def awaited_elsewhere(self, work: Any) -> None:
        """DDP waits in C++. All that we see is that it wants to hear of each bucket's end."""
        began = time.monotonic()
        token = object()

        def end(_: object) -> None:
            self._awaited.discard(token)
            self._cells[at.AWAITED] = len(self._awaited)
            # Only the last bucket counts, since backward runs on beside the others.
            self._last_awaited = time.monotonic() - began

        self._awaited.add(token)
        self._cells[at.AWAITED] = len(self._awaited)
        work.add_done_callback(end)

    def take_waited(self) -> float:
        """The seconds since this was last called."""
        waited = self._waited + self._last_awaited
        self._waited = 0.0
        self._last_awaited = 0.0
        return waited


class _Followed:
    def __init__(self, work: Any, trail: FlightRecorder) -> None:
        self._work = work
        self._trail = trail

    def result(self, *timeout: float | None) -> Any:
        return self._trail.wait(self._work.result, *timeout)

    def done(self) -> bool:
        return bool(self._work.done())

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._trail.awaited_elsewhere(self._work)
        self._work.add_done_callback(callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


@lru_cache(maxsize=4096)
def _describe(group: str, signature: Signature, peer: str) -> bytes:
    return f"{signature}{f' {peer}' * bool(peer)} in group {group}".encode(errors="replace")
