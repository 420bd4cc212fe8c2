"""Keeps a worker's progress page up to date, as it goes through its loops, steps and phases."""

import contextlib
import faulthandler
import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Protocol, TypeVar

from elastic.collectives.group import Group
from elastic.errors import TrainingError
from elastic.runtime.loop.iterator import LoopIterator
from elastic.runtime.monitor import progress_page as cell
from elastic.runtime.monitor.flight_recorder import FlightRecorder, Recorder, RecorderPoller
from elastic.runtime.monitor.progress_page import ProgressPage, WorkerPhase

log = logging.getLogger(__name__)


class _Indexed(Protocol):
    global_index: int


_Step = TypeVar("_Step", bound=_Indexed)


@functools.cache
def progress_reporter() -> "ProgressReporter":
    """Returns this process's reporter."""
    return ProgressReporter()


class ProgressReporter:
    """Writes what the worker is doing to its page. With no agent, nobody reads that page."""

    def __init__(self) -> None:
        agents_page = _open_agents_page()
        self._page = agents_page or ProgressPage()
        self._cells = self._page.cells
        self._recorder = FlightRecorder(self._page)
        self._poller: RecorderPoller | None = None
        # The name and the timeout of each `job.phase` that the script is in.
        self._phases: list[tuple[str, float]] = []
        # How long the next step's data took to load.
        self._loading_seconds = 0.0
        # The poller's count of waiting, as far as it has been added to steps.
        self._polled_seconds = 0.0
        # When the script left the loop, if that was in this step.
        self._left_at = math.inf
        self._follow_this_thread()
        if agents_page:
            Group.observer = self._recorder
            self._poller = RecorderPoller(agents_page)
            self._cells[cell.PID] = os.getpid()

    def watch_framework(self, get_recorder: Callable[[], Recorder | None]) -> None:
        """Also reports the collectives that the framework makes without us."""
        if self._poller:
            self._poller.recorder = get_recorder()

    def loop(
        self,
        steps: Generator[_Step | None, None, None],
        on_leave: Callable[[bool], None] = lambda is_break: None,
    ) -> LoopIterator[_Step]:
        """Returns the steps for the script. What `steps` does between them is no part of them."""

        def leave(is_break: bool) -> None:
            self._left_at = min(self._left_at, time.monotonic())
            self._enter(WorkerPhase.OUTSIDE)
            on_leave(is_break)

        return LoopIterator(self._timed(steps), leave)

    def loading(self, steps: Generator[_Step, None, None]) -> Generator[_Step, None, None]:
        """Inside `loop`, times the wait for each step's data, which does count as part of it."""
        with contextlib.closing(steps):
            while True:
                began = time.monotonic()
                self._enter(WorkerPhase.LOADING)
                step = next(steps, None)
                self._enter(WorkerPhase.BETWEEN_STEPS)
                if step is None:
                    return
                self._loading_seconds = time.monotonic() - began
                yield step

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Callable[[], None]]:
        """Gives a function that restarts the time limit. Inside a `phase`, that one's holds."""
        if self._phases:
            yield lambda: None
            return
        before = WorkerPhase(int(self._cells[cell.STAGE]))
        self._enter(WorkerPhase.EVALUATING)
        try:
            yield functools.partial(self._enter, WorkerPhase.EVALUATING)
        finally:
            self._enter(before)

    def phase(self, name: str, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        """Implements `job.phase`."""
        if not isinstance(name, str) or not name:
            raise TrainingError(f'a phase needs a name, such as "evaluation", not {name!r}.')
        is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and timeout > 0):
            raise TrainingError(
                f"the timeout of phase {name!r} cannot be {timeout!r}. Give seconds above 0, or "
                "None for no limit."
            )
        return self._phase(name, timeout or math.inf)

    def note_compiling(self) -> None:
        """Gives the step that is under way the longer limit of a first step."""
        if self._cells[cell.STAGE] == WorkerPhase.STEPPING:
            self._cells[cell.IS_FIRST] = 1

    def note_reached(self, mark: int) -> None:
        """Reports the furthest that the job is known to have got."""
        self._cells[cell.REACHED] = mark

    def _timed(
        self, steps: Generator[_Step | None, None, None]
    ) -> Generator[_Step | None, None, None]:
        cells = self._cells
        self._follow_this_thread()
        cells[cell.IS_FIRST] = 1
        if not cells[cell.ENTERED_AT]:
            cells[cell.ENTERED_AT] = time.monotonic()
        self._enter(WorkerPhase.BETWEEN_STEPS)
        cells[cell.PLACE] += 1
        place = cells[cell.PLACE]
        try:
            with contextlib.closing(steps):
                for step in steps:
                    if step is None:
                        self._enter(WorkerPhase.OUTSIDE)
                        yield None
                        continue
                    began = self._begin_step(step.global_index)
                    place = cells[cell.PLACE]
                    yield step
                    self._enter(WorkerPhase.BETWEEN_STEPS)
                    self._finish_step(step.global_index, began)
        finally:
            # A loop that was left long ago may be collected in the middle of another.
            if cells[cell.PLACE] == place:
                self._enter(WorkerPhase.OUTSIDE)

    def _begin_step(self, index: int) -> float:
        """Returns when the step began, which is when its data began to load."""
        cells = self._cells
        if not cells[cell.HAS_STEPPED]:
            cells[cell.FIRST_INDEX] = index
            cells[cell.NEXT_INDEX] = index
            cells[cell.HAS_STEPPED] = 1
        self._enter(WorkerPhase.STEPPING)
        cells[cell.INDEX] = index
        cells[cell.PLACE] += 1
        # Waits between steps are no part of this one.
        self._take_waited()
        self._left_at = math.inf
        began = time.monotonic() - self._loading_seconds
        self._loading_seconds = 0.0
        if not cells[cell.FIRST_BEGAN_AT]:
            cells[cell.FIRST_BEGAN_AT] = began
        return began

    def _finish_step(self, index: int, began: float) -> None:
        cells = self._cells
        finished = min(time.monotonic(), self._left_at)
        seconds = finished - began
        cells[cell.FINISHED_AT] = finished
        if not cells[cell.FIRST_FINISHED_AT]:
            cells[cell.FIRST_FINISHED_AT] = finished
        cells[cell.SECONDS] += seconds
        cells[cell.WAITED] += min(self._take_waited(), seconds)
        cells[cell.NEXT_INDEX] = index + 1
        cells[cell.IS_FIRST] = 0
        cells[cell.FINISHED] += 1

    def _take_waited(self) -> float:
        before = self._polled_seconds
        self._polled_seconds = self._poller.waited if self._poller else 0.0
        return self._recorder.take_waited() + self._polled_seconds - before

    @contextlib.contextmanager
    def _phase(self, name: str, timeout: float) -> Iterator[None]:
        self._phases.append((name, timeout))
        self._show_phase()
        try:
            yield
        finally:
            self._phases.pop()
            self._show_phase()

    def _show_phase(self) -> None:
        name, timeout = self._phases[-1] if self._phases else ("", 0.0)
        # First, or the agent could hold the time spent so far against the new limit.
        self._cells[cell.MOVES] += 1
        self._page.write_line(cell.PHASE_NAME, name.encode(errors="replace"))
        self._cells[cell.PHASE_TIMEOUT] = timeout

    def _enter(self, phase: WorkerPhase) -> None:
        self._cells[cell.MOVES] += 1
        self._cells[cell.STAGE] = phase

    def _follow_this_thread(self) -> None:
        self._recorder.loop_thread = threading.get_ident()
        self._cells[cell.THREAD] = threading.get_ident()
        self._cells[cell.TASK] = threading.get_native_id()


def _open_agents_page() -> ProgressPage | None:
    """Returns the page that the agent has made for this worker, and lets it ask for stacks."""
    paths = os.environ.get(cell.VARIABLE)
    if not paths:
        return None
    try:
        page_path, stack_path = paths.split()
        with open(page_path, "r+b", buffering=0) as file:
            page = ProgressPage(file.fileno())
        # A program that the worker has started inherits the variable.
        if page.cells[cell.PID]:
            return None
        stacks = os.open(stack_path, os.O_WRONLY | os.O_APPEND)
    except (ValueError, OSError) as error:
        log.debug("the agent cannot watch this worker for hangs: %s", error)
        return None
    # Its handler needs no GIL.
    faulthandler.register(cell.STACK_SIGNAL, stacks, all_threads=True, chain=True)
    return page
