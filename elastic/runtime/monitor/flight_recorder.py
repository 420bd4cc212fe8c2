"""Records a worker's last few collectives on its progress page, and the time spent in them.

`FlightRecorder` is told of the calls that go through our groups. `RecorderPoller` asks the
framework about the calls that it makes without us.
"""

import threading
import time
from collections.abc import Callable
from functools import lru_cache
from threading import get_ident
from typing import Any, Protocol

from elastic.collectives.group import Signature, Work
from elastic.runtime.monitor import progress_page as cell
from elastic.runtime.monitor.progress_page import ProgressPage

_IDLE_INTERVAL = 0.2
# A library does not say how long it kept its caller waiting, so that is sampled.
_SAMPLE_INTERVAL = 0.05


class FlightRecorder:
    """Implements `CallObserver`. It is on the path of every collective, so it must be cheap."""

    def __init__(self, page: ProgressPage) -> None:
        self._page = page
        self._cells = page.cells
        # What other threads than the loop's wait for holds up no step.
        self.loop_thread = get_ident()
        self._blocked_seconds = 0.0
        self._callback_seconds = 0.0
        self._pending_callbacks: set[object] = set()

    def note(self, group: str, number: int, signature: Signature, peer: str = "") -> None:
        """Writes a call over the oldest one on the page."""
        calls = int(self._cells[cell.CALLS])
        text = _describe(group, signature, peer)
        line = cell.OWN_LINES[calls % cell.REMEMBERED_CALLS]
        self._page.write_line(line, b"%b, call %d" % (text, number) if number else text)
        self._cells[cell.CALLS] = calls + 1

    def wait(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a function that may wait for other ranks, and counts the time."""
        if get_ident() != self.loop_thread:
            return function(*arguments)
        began = time.monotonic()
        self._cells[cell.BLOCKED] = 1
        try:
            return function(*arguments)
        finally:
            self._cells[cell.BLOCKED] = 0
            self._blocked_seconds += time.monotonic() - began

    def follow(self, work: Work) -> Work:
        """Wraps an asynchronous call, so that waits for it are counted too."""
        return _RecordedWork(work, self)

    def note_callback(self, work: Any) -> None:
        """Counts the time until a call ends, since someone has asked to hear of that.

        DDP waits in C++. All that we see is that it wants to hear of each bucket's end.
        """
        began = time.monotonic()
        token = object()

        def end(_: object) -> None:
            self._pending_callbacks.discard(token)
            self._cells[cell.AWAITED] = len(self._pending_callbacks)
            # Only the last bucket counts, since backward runs on beside the others.
            self._callback_seconds = time.monotonic() - began

        self._pending_callbacks.add(token)
        self._cells[cell.AWAITED] = len(self._pending_callbacks)
        work.add_done_callback(end)

    def take_waited(self) -> float:
        """Returns the seconds that have been spent waiting since this was last called."""
        waited = self._blocked_seconds + self._callback_seconds
        self._blocked_seconds = 0.0
        self._callback_seconds = 0.0
        return waited


class _RecordedWork:
    def __init__(self, work: Any, recorder: FlightRecorder) -> None:
        self._work = work
        self._recorder = recorder

    def result(self, *timeout: float | None) -> Any:
        return self._recorder.wait(self._work.result, *timeout)

    def done(self) -> bool:
        return bool(self._work.done())

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._recorder.note_callback(self._work)
        self._work.add_done_callback(callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


@lru_cache(maxsize=4096)
def _describe(group: str, signature: Signature, peer: str) -> bytes:
    call = f"{signature} {peer}" if peer else str(signature)
    return f"{call} in group {group}".encode(errors="replace")


class Recorder(Protocol):
    """What a framework remembers of the collectives that it makes without us."""

    def counts(self) -> tuple[int, int]:
        """Returns how many calls have been made, and about how many have ended. Cheap."""

    def last_calls(self, most: int) -> tuple[list[str], bool]:
        """Returns the last calls, oldest first, and whether any is under way. Costly."""


class RecorderPoller:
    """A thread that polls the framework's recorder, and shows the agent that the GIL can be had."""

    def __init__(self, page: ProgressPage) -> None:
        self._page = page
        self._cells = page.cells
        self.recorder: Recorder | None = None
        # Seconds for which the loop's thread has waited for the framework's library.
        self.waited = 0.0
        self._counts = (0, 0)
        self._shown_counts = (0, 0)
        # Not `in_thread`, whose future nobody would read: an error here should be printed.
        threading.Thread(target=self._run, name="elastic-monitor", daemon=True).start()

    def _run(self) -> None:
        while True:
            made, _ = self._counts
            interval = _SAMPLE_INTERVAL if made else _IDLE_INTERVAL
            time.sleep(interval)
            asked = self._cells[cell.ASKED]
            if self.recorder:
                self._sample(self.recorder, interval)
                if asked != self._cells[cell.ANSWERED]:
                    self._show_calls(self.recorder)
            self._cells[cell.ANSWERED] = asked

    def _sample(self, recorder: Recorder, interval: float) -> None:
        self._counts = recorder.counts()
        made, ended = self._counts
        self._cells[cell.LIBRARY_CALLS] = made
        if ended < made and not self._cells[cell.BLOCKED] and self._is_loop_asleep():
            self.waited += interval

    def _show_calls(self, recorder: Recorder) -> None:
        if self._counts == self._shown_counts:
            return
        self._shown_counts = self._counts
        calls, is_under_way = recorder.last_calls(cell.REMEMBERED_CALLS)
        padded = calls + [""] * cell.REMEMBERED_CALLS
        for line, text in zip(cell.LIBRARY_LINES, padded, strict=False):
            self._page.write_line(line, text.encode(errors="replace"))
        self._cells[cell.LIBRARY_WAITS] = is_under_way

    def _is_loop_asleep(self) -> bool:
        task = int(self._cells[cell.TASK])
        try:
            with open(f"/proc/self/task/{task}/stat", "rb", buffering=0) as file:
                state = file.read(256).rpartition(b") ")[2]
        except OSError:
            # The loop's thread has ended.
            return False
        return state.startswith(b"S")
