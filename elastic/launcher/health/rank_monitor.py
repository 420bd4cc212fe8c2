"""Tracks one rank from its progress page: where it is, for how long, and whether it waits or works.

Only a thread of the worker can tell whether it waits in one of its framework's collectives. The
agent queries that thread by raising a counter in the page. No answer means that the GIL is held.
"""

import contextlib
import ctypes
import math
import os
from typing import NamedTuple

import psutil

from elastic.descriptors import memfd_create
from elastic.launcher.health.hang_limits import HangLimits
from elastic.rendezvous.protocol.messages import StalledRank
from elastic.runtime.monitor import progress_page as layout
from elastic.runtime.monitor.progress_page import ProgressPage, WorkerPhase

# With no move and no call for this long, a rank is worth a query.
_QUIET_SECONDS = 1.0
_ANSWER_TIMEOUT = 1.5
# A rank that keeps calling collectives is never queried, and is reported that much later.
_DELAY_WITHOUT_ANSWER = 3.0
_CPU_INTERVAL = 10.0
_BUSY_SHARE_OF_A_CORE = 0.02
_LONGEST_STACK_DUMP = 1 << 20
_tgkill = getattr(ctypes.CDLL(None), "tgkill", None)


class _CpuSample(NamedTuple):
    taken_at: float
    cpu_seconds: float


class RankMonitor:
    """Owns a rank's page. Its times are the agent's, which stand still while the agent does."""

    def __init__(self, rank: int, limits: HangLimits, now: float) -> None:
        self.rank = rank
        self._limits = limits
        self._page_fd = memfd_create("elastic-progress")
        self._stacks_fd = memfd_create("elastic-stacks")
        os.ftruncate(self._page_fd, layout.SIZE)
        self.page = ProgressPage(self._page_fd)
        self.process: psutil.Process | None = None

        # As of the last `poll`.
        self.cells = self.page.read()
        self.overdue: StalledRank | None = None
        self.stalled_for = 0.0
        self.stopped_for = 0.0
        self.is_waiting = False
        self.holds_gil = False

        # When its clock last started over, and how often it has.
        self._progressed_at = now
        self._progress_count = 0
        # When it last moved or called a collective, and when it last did that or used the CPU.
        self._active_at = now
        self._busy_at = now
        self._queried_at = now
        self._stopped_since: float | None = None
        # Answers to earlier queries are about something that is over.
        self._first_valid_query = 1.0
        self._cpu_sample: _CpuSample | None = None

    @property
    def page_variable(self) -> str:
        """The value that tells the worker where its page and its file for stacks are."""
        return " ".join(f"/proc/{os.getpid()}/fd/{fd}" for fd in (self._page_fd, self._stacks_fd))

    @property
    def stage(self) -> int:
        return int(self.cells[layout.STAGE])

    @property
    def in_phase(self) -> bool:
        """Whether it is inside a `with job.phase(...)`."""
        return bool(self.cells[layout.PHASE_TIMEOUT])

    @property
    def is_outside(self) -> bool:
        """Whether it is in no loop and no phase, where no limit holds."""
        return self.stage == WorkerPhase.OUTSIDE and not self.in_phase

    @property
    def is_stuck(self) -> bool:
        return self.is_waiting or (not self.is_outside and self.stalled_for >= self._quiet_period())

    @property
    def has_answered(self) -> bool:
        """Whether what its page says of its framework's collectives is up to date."""
        return self.cells[layout.ANSWERED] >= self._first_valid_query

    @property
    def limit(self) -> float:
        """The seconds that what it is doing now may take."""
        if self.in_phase:
            return self._limits.for_phase(self.cells[layout.PHASE_TIMEOUT])
        if self.stage == WorkerPhase.OUTSIDE:
            return math.inf
        is_slow_stage = self.stage in (WorkerPhase.BETWEEN_STEPS, WorkerPhase.EVALUATING)
        if is_slow_stage or self.cells[layout.IS_FIRST]:
            return self._limits.for_slow_work()
        return self._limits.for_step()

    @property
    def holds_from(self) -> int | None:
        """The earliest place at which another rank may rightly be waiting for this one."""
        if self.overdue:
            return None
        place = int(self.cells[layout.PLACE])
        if self.stalled_for > self._limits.for_step() and self._owes_last_step_nothing():
            return place + 1
        # One that it has just let go may not have moved yet.
        return max(place - 1, 0)

    def kill_with_stacks(self) -> None:
        """Kills the rank with the signal on which it first writes its stacks."""
        process = self.process
        if process is None or not process.is_running():
            return
        # It may have just ended.
        with contextlib.suppress(psutil.Error):
            if process.pid != self.cells[layout.PID]:
                # It has not opened its page, so it has no handler.
                process.kill()
            elif not self._signal_loop_thread(process.pid):
                process.send_signal(layout.STACK_SIGNAL)
            process.resume()

    def read_stacks(self) -> str:
        return os.pread(self._stacks_fd, _LONGEST_STACK_DUMP, 0).decode(errors="replace")

    def close(self) -> None:
        self.page.close()
        os.close(self._page_fd)
        os.close(self._stacks_fd)

    def poll(self, now: float, step_time: float, excused: bool = False) -> None:
        """Reads the page, and updates `overdue` and the rest. `excused` starts its clock over."""
        before = self.cells
        self.cells = self.page.read()
        moved = self.cells[layout.MOVES] != before[layout.MOVES]
        if moved and _is_ordinary_step(before) and not (self.is_waiting or self.stopped_for):
            self._limits.longest_step = max(self._limits.longest_step, now - self._progressed_at)
        if moved or _calls(self.cells) != _calls(before):
            self._active_at = now
            self._busy_at = now
            self._first_valid_query = self.cells[layout.ASKED] + 1

        was_waiting = self.is_waiting
        self._update_stopped(now, moved)
        self._update_waiting(now)
        # The time that it has spent waiting for a slow rank is not its own.
        wait_ended = was_waiting and not (self.is_waiting or self.holds_gil or self.stopped_for)
        if moved or wait_ended or excused:
            self._progressed_at = now
            self._progress_count += 1
            self._busy_at = now
            self._cpu_sample = None
        self.stalled_for = now - self._progressed_at
        self._query_if_slow(now)
        self._update_busy(now)
        self.overdue = self._describe_stall() if self._is_overdue(now, step_time) else None

    def _signal_loop_thread(self, pid: int) -> bool:
        """Signals the loop's thread, which would otherwise run on while another took the signal."""
        if _tgkill is None:
            return False
        status: int = _tgkill(pid, int(self.cells[layout.TASK]), layout.STACK_SIGNAL)
        return status == 0

    def _owes_last_step_nothing(self) -> bool:
        """Whether it is past its last step, and its threads have been able to send what is left.

        A collective returns before its last message has left. A signal or the GIL can keep that in.
        """
        if self.in_phase or self._stopped_since is not None:
            return False
        return self.is_outside or (self.stage == WorkerPhase.BETWEEN_STEPS and self.has_answered)

    def _is_overdue(self, now: float, step_time: float) -> bool:
        if self._stopped_since is not None:
            return self.stopped_for >= self._limits.while_stopped(step_time)
        limit = self.limit
        if self.in_phase:
            late_by = self.stalled_for - limit
        else:
            idle_for = now - self._busy_at
            late_by = max(idle_for - limit, self.stalled_for - self._limits.while_busy(limit))
        is_explained = self.holds_gil or self.has_answered
        return late_by >= (0 if is_explained else _DELAY_WITHOUT_ANSWER)

    def _describe_stall(self) -> StalledRank:
        return StalledRank(
            rank=self.rank,
            moves=self._progress_count,
            place=int(self.cells[layout.PLACE]),
            calls=int(_calls(self.cells)),
            stopped=self._stopped_since is not None,
            holds_gil=self.holds_gil,
            waiting=self.is_waiting,
            outside=self.is_outside,
        )

    def _quiet_period(self) -> float:
        return min(_QUIET_SECONDS, self.limit / 4)

    def _is_quiet(self, now: float) -> bool:
        return now - self._active_at >= self._quiet_period()

    def _query_if_slow(self, now: float) -> None:
        # Only in an unusually long step, since an answer can cost the rank 0.1 s.
        is_slow = self.stalled_for >= min(2 * self._limits.longest_step, self.limit / 4)
        is_pending = self.cells[layout.ANSWERED] != self.cells[layout.ASKED]
        if is_slow and self._is_quiet(now) and not (self.is_outside or is_pending):
            self.page.cells[layout.ASKED] += 1
            self._queried_at = now

    def _update_waiting(self, now: float) -> None:
        cells = self.cells
        is_stopped = self._stopped_since is not None
        if is_stopped:
            self._queried_at = now
        is_pending = cells[layout.ANSWERED] < cells[layout.ASKED]
        self.holds_gil = is_pending and now - self._queried_at >= _ANSWER_TIMEOUT
        in_our_collective = cells[layout.BLOCKED] or cells[layout.AWAITED]
        in_framework = cells[layout.LIBRARY_WAITS] and self.has_answered
        in_collective = bool(in_our_collective or in_framework)
        can_run = not (self.holds_gil or is_stopped)
        self.is_waiting = in_collective and can_run and self._is_quiet(now)

    def _update_stopped(self, now: float, moved: bool) -> None:
        is_stopped = False
        if self.process and not moved:
            # A debugger's stop has another status. The process may have just ended.
            with contextlib.suppress(psutil.Error):
                is_stopped = self.process.status() == psutil.STATUS_STOPPED
        if is_stopped and self._stopped_since is None:
            self._stopped_since = now
        elif not is_stopped and self._stopped_since is not None:
            # The time for which it was stopped does not count.
            self._progressed_at = min(self._progressed_at + (now - self._stopped_since), now)
            self._busy_at = now
            self._stopped_since = None
        self.stopped_for = 0.0 if self._stopped_since is None else now - self._stopped_since

    def _update_busy(self, now: float) -> None:
        """Notes whether a rank that has stalled under a learned limit is using the CPU."""
        if self._limits.given or self.is_outside or self.stalled_for < _CPU_INTERVAL:
            return
        last = self._cpu_sample
        if self.process is None or (last and now - last.taken_at < _CPU_INTERVAL):
            return
        self._cpu_sample = _CpuSample(now, _cpu_seconds(self.process))
        # A wait may spin, so the time of one does not count.
        if last is None or self.is_waiting:
            return
        used = self._cpu_sample.cpu_seconds - last.cpu_seconds
        if used > _BUSY_SHARE_OF_A_CORE * (now - last.taken_at):
            self._busy_at = now


def _calls(cells: list[float]) -> float:
    return cells[layout.CALLS] + cells[layout.LIBRARY_CALLS]


def _is_ordinary_step(cells: list[float]) -> bool:
    in_step = cells[layout.STAGE] in (WorkerPhase.LOADING, WorkerPhase.STEPPING)
    return in_step and not (cells[layout.IS_FIRST] or cells[layout.PHASE_TIMEOUT])


def _cpu_seconds(process: psutil.Process) -> float:
    """Sums its CPU time with its children's, since a script may evaluate in another program."""
    total = 0.0
    # Any of them may have just ended.
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                times = member.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total
