"""A worker's side of finding hangs: it keeps its page up to date, and decides nothing."""

import contextlib
import faulthandler
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Protocol, TypeVar

from elastic.collectives.group import Group
from elastic.errors import TrainingError
from elastic.runtime.loop.iterator import LoopIterator
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.flight_recorder import FlightRecorder, Recorder, RecorderPoller
from elastic.runtime.monitor.progress_page import ProgressPage, WorkerPhase


class _Indexed(Protocol):
    global_index: int


_Step = TypeVar("_Step", bound=_Indexed)


class ProgressReporter:
    def __init__(self) -> None:
        """With no agent, it writes to a page that nobody reads."""
        shared = _attach()
        self._page = page = shared or ProgressPage()
        self._cells = page.cells
        self._trail = FlightRecorder(page)
        self._lookout: RecorderPoller | None = None
        self._phases: list[tuple[str, float]] = []
        self._loaded_in = self._sampled = 0.0
        self._left_at = math.inf
        self._follow_this_thread()
        if shared:
            Group.observer = self._trail
            self._lookout = RecorderPoller(page)
            self._cells[at.PID] = os.getpid()

    def watch_framework(self, get_recorder: Callable[[], Recorder | None]) -> None:
        """For the collectives that it makes without us."""
        if self._lookout:
            self._lookout.recorder = get_recorder()

    def loop(
        self,
        steps: Generator[_Step | None, None, None],
        on_leave: Callable[[bool], None] = lambda is_break: None,
    ) -> LoopIterator[_Step]:
        """The steps as the script gets them. What `steps` does between them is no part of them."""

        def leave(is_break: bool) -> None:
            self._left_at = min(self._left_at, time.monotonic())
            self._move(WorkerPhase.OUTSIDE)
            on_leave(is_break)

        return LoopIterator(self._watch(steps), leave)

    def _watch(
        self, steps: Generator[_Step | None, None, None]
    ) -> Generator[_Step | None, None, None]:
        cells = self._cells
        self._follow_this_thread()
        cells[at.IS_FIRST] = 1
        cells[at.ENTERED_AT] = cells[at.ENTERED_AT] or time.monotonic()
        self._move(WorkerPhase.BETWEEN_STEPS)
        place = cells[at.PLACE] = cells[at.PLACE] + 1
        try:
            with contextlib.closing(steps):
                for step in steps:
                    if step is None:
                        self._move(WorkerPhase.OUTSIDE)
                        yield None
                        continue
                    began = self._begin(step.global_index)
                    place = cells[at.PLACE]
                    yield step
                    self._move(WorkerPhase.BETWEEN_STEPS)
                    self._finish(step.global_index, began)
        finally:
            # A loop that was left long ago may be collected in the middle of another.
            if cells[at.PLACE] == place:
                self._move(WorkerPhase.OUTSIDE)

    def loading(self, steps: Generator[_Step, None, None]) -> Generator[_Step, None, None]:
        """Inside `loop`: the wait for a step's data, which does count as part of it."""
        with contextlib.closing(steps):
            while True:
                began = time.monotonic()
                self._move(WorkerPhase.LOADING)
                step = next(steps, None)
                self._move(WorkerPhase.BETWEEN_STEPS)
                if step is None:
                    return
                self._loaded_in = time.monotonic() - began
                yield step

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Callable[[], None]]:
        """Its limit starts afresh with each call of what this gives. A phase keeps its own."""
        if self._phases:
            yield lambda: None
            return
        before = WorkerPhase(int(self._cells[at.STAGE]))
        self._move(WorkerPhase.EVALUATING)
        try:
            yield functools.partial(self._move, WorkerPhase.EVALUATING)
        finally:
            self._move(before)

    def note_compiling(self) -> None:
        """The step that is under way gets a first step's room."""
        if self._cells[at.STAGE] == WorkerPhase.STEPPING:
            self._cells[at.IS_FIRST] = 1

    def note_reached(self, mark: int) -> None:
        self._cells[at.REACHED] = mark

    def phase(self, name: str, timeout: float | None) -> contextlib.AbstractContextManager[None]:
        if not isinstance(name, str) or not name:
            raise TrainingError(f'a phase needs a name, such as "evaluation", not {name!r}.')
        is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
        if timeout is not None and not (is_number and timeout > 0):
            raise TrainingError(
                f"the timeout of phase {name!r} cannot be {timeout!r}. Give seconds above 0, or "
                "None for no limit."
            )
        return self._phase(name, timeout or math.inf)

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
        self._cells[at.MOVES] += 1
        self._page.write_line(at.PHASE_NAME, name.encode(errors="replace"))
        self._cells[at.PHASE_TIMEOUT] = timeout

    def _begin(self, index: int) -> float:
        cells = self._cells
        if not cells[at.HAS_STEPPED]:
            cells[at.FIRST_INDEX] = cells[at.NEXT_INDEX] = index
            cells[at.HAS_STEPPED] = 1
        self._move(WorkerPhase.STEPPING)
        cells[at.INDEX] = index
        cells[at.PLACE] += 1
        self._take_waited()
        self._left_at = math.inf
        began = time.monotonic() - self._loaded_in
        self._loaded_in = 0.0
        cells[at.FIRST_BEGAN_AT] = cells[at.FIRST_BEGAN_AT] or began
        return began

    def _finish(self, index: int, began: float) -> None:
        cells = self._cells
        seconds = min(time.monotonic(), self._left_at) - began
        cells[at.FINISHED_AT] = began + seconds
        cells[at.FIRST_FINISHED_AT] = cells[at.FIRST_FINISHED_AT] or began + seconds
        cells[at.SECONDS] += seconds
        cells[at.WAITED] += min(self._take_waited(), seconds)
        cells[at.NEXT_INDEX], cells[at.IS_FIRST] = index + 1, 0
        cells[at.FINISHED] += 1

    def _take_waited(self) -> float:
        before = self._sampled
        self._sampled = self._lookout.waited if self._lookout else 0.0
        return self._trail.take_waited() + self._sampled - before

    def _move(self, stage: WorkerPhase) -> None:
        self._cells[at.MOVES] += 1
        self._cells[at.STAGE] = stage

    def _follow_this_thread(self) -> None:
        self._cells[at.THREAD] = self._trail.thread = threading.get_ident()
        self._cells[at.TASK] = threading.get_native_id()


@functools.cache
def progress_reporter() -> ProgressReporter:
    return ProgressReporter()


def _attach() -> ProgressPage | None:
    try:
        page_path, stack_path = os.environ[at.VARIABLE].split()
        with open(page_path, "r+b", buffering=0) as file:
            page = ProgressPage(file.fileno())
        # A program that the worker has started inherits the variable.
        if page.cells[at.PID]:
            return None
        stacks = os.open(stack_path, os.O_WRONLY | os.O_APPEND)
    except (KeyError, ValueError, OSError):
        return None
    # Its handler needs no GIL.
    faulthandler.register(at.STACK_SIGNAL, stacks, all_threads=True, chain=True)
    return page
