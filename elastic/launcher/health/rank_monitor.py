"""One rank as its agent sees it: where it is, for how long, and whether it waits or works."""

import contextlib
import ctypes
import math
import os

import psutil

from elastic.descriptors import memfd_create
from elastic.launcher.health.hang_limits import HangLimits
from elastic.rendezvous.protocol.messages import StalledRank
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.progress_page import ProgressPage, WorkerPhase

# With no move and no call for this long, a rank is worth a closer look.
_QUIET = 1.0
_ANSWER_TIMEOUT = 1.5
# A rank that keeps calling collectives is never asked, and is reported that much later.
_WITHOUT_ANSWER = 3.0
_CPU_INTERVAL = 10.0
_BUSY_SHARE_OF_A_CORE = 0.02
_tgkill = getattr(ctypes.CDLL(None), "tgkill", None)


class RankMonitor:
    """Its times are the agent's, which stand still while the agent does."""

    def __init__(self, rank: int, limits: HangLimits, now: float) -> None:
        self.rank = rank
        self._limits = limits
        self._files = memfd_create("elastic-progress"), memfd_create("elastic-stacks")
        os.ftruncate(self._files[0], at.SIZE)
        self.page = ProgressPage(self._files[0])
        self.cells = self.page.read()
        self.process: psutil.Process | None = None
        self.overdue: StalledRank | None = None
        self.still_for = self.stopped_for = 0.0
        self.is_waiting = self.holds_gil = False
        self._restarts = 0
        self._moved = self._changed = self._busy = self._asked = now
        self._stopped_since: float | None = None
        self._waiting_since: float | None = None
        # Answers to earlier questions are about something that is over.
        self._first_question = 1.0
        self._cpu: tuple[float, float] | None = None

    @property
    def paths(self) -> str:
        return " ".join(f"/proc/{os.getpid()}/fd/{fd}" for fd in self._files)

    @property
    def is_outside(self) -> bool:
        return self.cells[at.STAGE] == WorkerPhase.OUTSIDE and not self.cells[at.PHASE_TIMEOUT]

    @property
    def is_stuck(self) -> bool:
        return self.is_waiting or (not self.is_outside and self.still_for >= self._quiet())

    @property
    def has_answered(self) -> bool:
        """So what its page says of its framework's collectives is up to date."""
        return self.cells[at.ANSWERED] >= self._first_question

    @property
    def limit(self) -> float:
        cells = self.cells
        limits = self._limits
        if timeout := cells[at.PHASE_TIMEOUT]:
            return limits.for_phase(timeout)
        if cells[at.STAGE] == WorkerPhase.OUTSIDE:
            return math.inf
        has_room = cells[at.IS_FIRST] or cells[at.STAGE] in (
            WorkerPhase.BETWEEN_STEPS,
            WorkerPhase.EVALUATING,
        )
        return limits.with_room() if has_room else limits.for_step()

    @property
    def holds_from(self) -> int | None:
        """The earliest place at which another rank may be waiting for this one, and in time."""
        if self.overdue:
            return None
        place = int(self.cells[at.PLACE])
        between = self.cells[at.STAGE] in (WorkerPhase.OUTSIDE, WorkerPhase.BETWEEN_STEPS)
        if (
            between
            and not self.cells[at.PHASE_TIMEOUT]
            and self.still_for > self._limits.for_step()
        ):
            return place + 1
        # One that it has just let go may not have moved yet.
        return max(place - 1, 0)

    def kill_for_stacks(self) -> None:
        if (process := self.process) is None or not process.is_running():
            return
        with contextlib.suppress(psutil.Error):
            if process.pid != self.cells[at.PID]:
                process.kill()
            # To the loop's thread, which would otherwise run on while another took the signal.
            elif not _tgkill or _tgkill(process.pid, int(self.cells[at.TASK]), at.STACK_SIGNAL):
                process.send_signal(at.STACK_SIGNAL)
            process.resume()

    def stacks(self) -> str:
        return os.pread(self._files[1], 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        self.page.close()
        for fd in self._files:
            os.close(fd)

    def look(self, now: float, step_time: float, excused: bool = False) -> None:
        before = self.cells
        self.cells = self.page.read()
        moved = self.cells[at.MOVES] != before[at.MOVES]
        if moved and _is_plain_step(before) and not (self.is_waiting or self.stopped_for):
            self._limits.longest_step = max(self._limits.longest_step, now - self._moved)
        if moved or _calls(self.cells) != _calls(before):
            self._changed = self._busy = now
            self._first_question = self.cells[at.ASKED] + 1
            self._waiting_since = None
        was_waiting = self.is_waiting
        self._see_if_stopped(now, moved)
        self._see_if_waiting(now)
        # The time that it has spent waiting for a slow rank is not its own.
        let_go = was_waiting and not (self.is_waiting or self.holds_gil or self.stopped_for)
        if moved or let_go or excused:
            self._moved = self._busy = now
            self._restarts += 1
            self._cpu = None
        self.still_for = now - self._moved
        self._ask(now)
        self._see_if_busy(now)
        self.overdue = self._report() if self._is_overdue(now, step_time) else None

    def _is_overdue(self, now: float, step_time: float) -> bool:
        if self._stopped_since is not None:
            return self.stopped_for >= self._limits.while_stopped(step_time)
        limit = self.limit
        late = self.still_for - limit
        if not self.cells[at.PHASE_TIMEOUT]:
            late = max(now - self._busy - limit, self.still_for - self._limits.while_busy(limit))
        is_known = self.holds_gil or self.has_answered
        return late >= (0 if is_known else _WITHOUT_ANSWER)

    def _report(self) -> StalledRank:
        return StalledRank(
            rank=self.rank,
            moves=self._restarts,
            place=int(self.cells[at.PLACE]),
            calls=int(_calls(self.cells)),
            stopped=self._stopped_since is not None,
            holds_gil=self.holds_gil,
            waiting=self.is_waiting,
            outside=self.is_outside,
        )

    def _quiet(self) -> float:
        return min(_QUIET, self.limit / 4)

    def _ask(self, now: float) -> None:
        """Only in an unusually long step, since an answer can cost the rank 0.1 s."""
        unusual = self.still_for >= min(2 * self._limits.longest_step, self.limit / 4)
        is_due = unusual and not self.is_outside and now - self._changed >= self._quiet()
        if is_due and self.cells[at.ANSWERED] == self.cells[at.ASKED]:
            self.page.cells[at.ASKED] += 1
            self._asked = now

    def _see_if_waiting(self, now: float) -> None:
        cells = self.cells
        is_stopped = self._stopped_since is not None
        if is_stopped:
            self._asked = now
        self.holds_gil = (
            cells[at.ANSWERED] < cells[at.ASKED] and now - self._asked >= _ANSWER_TIMEOUT
        )
        in_library = cells[at.LIBRARY_WAITS] and self.has_answered
        if (
            self.holds_gil
            or is_stopped
            or not (cells[at.BLOCKED] or cells[at.AWAITED] or in_library)
        ):
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        self.is_waiting = self._waiting_since is not None and now - self._changed >= self._quiet()

    def _see_if_stopped(self, now: float, moved: bool) -> None:
        is_stopped = False
        if self.process and not moved:
            # A debugger's stop has another status.
            with contextlib.suppress(psutil.Error):
                is_stopped = self.process.status() == psutil.STATUS_STOPPED
        if not is_stopped and self._stopped_since is not None:
            self._moved += now - self._stopped_since
            self._moved = min(self._moved, now)
            self._busy = now
            self._stopped_since = None
        elif is_stopped and self._stopped_since is None:
            self._stopped_since = now
        self.stopped_for = 0.0 if self._stopped_since is None else now - self._stopped_since

    def _see_if_busy(self, now: float) -> None:
        """A wait may spin, so the time of one does not count."""
        if self._limits.given or self.is_outside or self.still_for < _CPU_INTERVAL:
            return
        if self.process and (self._cpu is None or now - self._cpu[0] >= _CPU_INTERVAL):
            (then, before), used = self._cpu or (now, math.inf), _cpu_seconds(self.process)
            if used - before > _BUSY_SHARE_OF_A_CORE * (now - then) and not self.is_waiting:
                self._busy = now
            self._cpu = now, used


def _calls(cells: list[float]) -> float:
    return cells[at.CALLS] + cells[at.LIBRARY_CALLS]


def _is_plain_step(cells: list[float]) -> bool:
    in_step = cells[at.STAGE] in (WorkerPhase.LOADING, WorkerPhase.STEPPING)
    return in_step and not (cells[at.IS_FIRST] or cells[at.PHASE_TIMEOUT])


def _cpu_seconds(process: psutil.Process) -> float:
    """With its children's, since a script may evaluate in a program of its own."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += sum(each.cpu_times()[:4])
    return total
