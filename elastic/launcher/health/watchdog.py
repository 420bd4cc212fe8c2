"""The agent's side of finding hangs: it polls its ranks' pages, and reports to the coordinator.

Which rank is to blame is the coordinator's to say, since it may be on any node.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import psutil

from elastic.concurrency.clock import PauseAwareClock
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.health import hang_report
from elastic.launcher.health.hang_limits import HangLimits
from elastic.launcher.health.rank_monitor import RankMonitor
from elastic.launcher.output.console import Console
from elastic.launcher.workers.group import WorkerGroup
from elastic.rendezvous.protocol.messages import (
    HangVerdict,
    ProgressReport,
    SnapshotMark,
    StalledRank,
)
from elastic.runtime.monitor import progress_page as layout

_log = logging.getLogger(__name__)

# The step time is the mean of this many seconds of steps.
_RECENT_SECONDS = 5.0


class _Reading(NamedTuple):
    steps: float = 0
    seconds: float = 0.0


class StepTimer:
    """Measures how fast a node's ranks go, from readings of their pages."""

    def __init__(self, ranks: int) -> None:
        # The node's finished steps, their seconds, and of those what its busiest rank worked.
        self.steps = 0
        self.seconds = 0.0
        self.worked = 0.0
        self._recent: deque[_Reading] = deque()
        self._work_so_far = [_Reading()] * ranks
        self._work_per_step = [0.0] * ranks

    @property
    def step_time(self) -> float:
        """The mean of the recent steps, without the first step once there are others."""
        start = self._recent[0] if len(self._recent) > 1 else _Reading()
        return (self.seconds - start.seconds) / max(self.steps - start.steps, 1)

    def update(self, pages: Sequence[list[float]]) -> None:
        """Takes the cells of each rank's page."""
        steps = int(pages[0][layout.FINISHED])
        if steps <= self.steps:
            return
        # Each by its own count, since they are read at different points of a step.
        for rank, cells in enumerate(pages):
            before = self._work_so_far[rank]
            work = _Reading(cells[layout.FINISHED], cells[layout.SECONDS] - cells[layout.WAITED])
            new_steps = work.steps - before.steps
            if new_steps > 0:
                self._work_per_step[rank] = (work.seconds - before.seconds) / new_steps
                self._work_so_far[rank] = work
        self.worked += max(self._work_per_step) * (steps - self.steps)
        self.steps = steps
        self.seconds = pages[0][layout.SECONDS]
        self._recent.append(_Reading(steps, self.seconds))
        while len(self._recent) > 2 and self.seconds - self._recent[1].seconds >= _RECENT_SECONDS:
            self._recent.popleft()


class Watchdog:
    """Sums up this node's ranks in a `ProgressReport`, and kills one that is found to hang."""

    def __init__(
        self, config: LaunchConfig, console: Console, *, on_urgent: Callable[[], None]
    ) -> None:
        """`on_urgent` is called when the report should not wait for the next heartbeat."""
        # The furthest that the page of any earlier worker says the job has got.
        self.reached = 0
        self._workers = config.workers
        self._console = console
        self._on_urgent = on_urgent
        self._limits = HangLimits(config.flags.hang_timeout)
        self._clock = PauseAwareClock(longest_step=2 * self._limits.poll_interval)
        self._group: WorkerGroup | None = None
        self._monitors: list[RankMonitor] = []
        self._step_timer = StepTimer(0)
        self._launched_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._report: ProgressReport | None = None
        self._snapshot: SnapshotMark | None = None

    def watch(self, group: WorkerGroup) -> list[str]:
        """Begins to watch workers that are about to start. Returns each one's page variable."""
        self.close()
        now = self._clock.tick()
        first = group.assignment.first_rank
        ranks = range(first, first + self._workers)
        self._monitors = [RankMonitor(rank, self._limits, now) for rank in ranks]
        self._group = group
        self._report = None
        self._step_timer = StepTimer(self._workers)
        self._launched_at = time.time()
        self._poll_periodically()
        return [monitor.page_variable for monitor in self._monitors]

    def progress_report(self) -> ProgressReport | None:
        """Returns the last generation's, also once it is over. None if its script has no job."""
        if self._report is None:
            return None
        return replace(self._report, snapshot=self._snapshot)

    def note_snapshot(self, steps: int, taken_at: float) -> None:
        """Notes that the job's newest snapshot has that many steps, from that Unix time."""
        self._snapshot = SnapshotMark(steps, taken_at)

    def report_now(self) -> None:
        """Polls and reports at once, so that the last steps of workers that ended are counted."""
        self._poll()
        self._on_urgent()

    def on_verdict(self, verdict: HangVerdict) -> None:
        """Kills the rank that the coordinator blames, if it is ours and still hangs."""
        group = self._group
        if not (group and group.training):
            return
        self._poll()
        for local_rank, monitor in enumerate(self._monitors):
            overdue = monitor.overdue
            # It may have moved since the report that led to this.
            if overdue and overdue.rank == verdict.rank and overdue.moves == verdict.moves:
                self._kill_hung_rank(group, local_rank, verdict.witness)

    def close(self) -> None:
        """Stops watching the present workers."""
        if self._timer:
            self._timer.cancel()
        while self._monitors:
            monitor = self._monitors.pop()
            self.reached = max(self.reached, int(monitor.page.cells[layout.REACHED]))
            monitor.close()
        self._group = None

    def _poll_periodically(self) -> None:
        before = _urgent_part(self._report)
        self._poll()
        after = _urgent_part(self._report)
        if after != before:
            _log.debug("reporting at once: %s", self._report)
            self._on_urgent()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._limits.poll_interval, self._poll_periodically)

    def _poll(self) -> None:
        group = self._group
        if group is None:
            return
        now = self._clock.tick()
        running = []
        for local_rank, monitor in enumerate(self._monitors):
            pid = group.pid_of(local_rank)
            _find_process(monitor, pid)
            # A pager that nobody reads holds up the workers that print.
            monitor.poll(now, self._step_timer.step_time, excused=self._console.congested)
            is_starting = monitor.process is None
            if pid is not None or is_starting:
                running.append(monitor)
        self._step_timer.update([monitor.cells for monitor in self._monitors])
        if self._report or any(m.cells[layout.PID] or m.overdue for m in self._monitors):
            self._report = self._sum_up(group, running if group.training else [])

    def _sum_up(self, group: WorkerGroup, running: list[RankMonitor]) -> ProgressReport:
        timer = self._step_timer
        cells = self._monitors[0].cells
        overdue = [monitor.overdue for monitor in running if monitor.overdue]
        stuck = [monitor for monitor in running if monitor.is_stuck and not monitor.stopped_for]
        # The rank whose activity says the most about another's hang.
        witness = max(
            stuck, key=lambda m: (m.is_waiting, m.cells[layout.PLACE], m.rank), default=None
        )
        working = [monitor for monitor in running if not monitor.is_waiting]
        return ProgressReport(
            ticket=group.generation.ticket,
            launched=self._launched_at,
            first_step=int(cells[layout.FIRST_INDEX]) if cells[layout.HAS_STEPPED] else None,
            step=int(cells[layout.NEXT_INDEX]),
            steps=timer.steps,
            seconds=timer.seconds,
            worked=timer.worked,
            step_time=timer.step_time,
            overdue=min(overdue, key=StalledRank.order, default=None),
            holds_from=_earliest(monitor.holds_from for monitor in running),
            works_from=_earliest(monitor.holds_from for monitor in working),
            witness=hang_report.activity(witness) if witness else "",
        )

    def _kill_hung_rank(self, group: WorkerGroup, local_rank: int, witness: str) -> None:
        """Only now is its stack taken: the signal would wake a rank that sleeps."""
        monitor = self._monitors[local_rank]
        _log.debug("killing rank %d, which the coordinator has found to hang", monitor.rank)
        loop_thread = int(monitor.cells[layout.THREAD])
        details = hang_report.collectives(monitor)
        if witness and not witness.startswith(f"rank {monitor.rank} "):
            details.append(f"Meanwhile {witness}.")
        details += hang_report.advice(monitor, limit_is_learned=self._limits.given is None)

        def make_report() -> str:
            return "\n".join(hang_report.stacks(monitor.read_stacks(), loop_thread) + details)

        group.mark_hung(local_rank, hang_report.summary(monitor), make_report)
        monitor.kill_with_stacks()


def _find_process(monitor: RankMonitor, started_pid: int | None) -> None:
    """Sets `monitor.process`, which under a wrapper script is below the one that was started."""
    pid = int(monitor.cells[layout.PID]) or started_pid
    if not pid or (monitor.process and monitor.process.pid == pid):
        return
    # It may have just ended.
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # The worker wrote that number, perhaps in a namespace of its own.
        if pid == started_pid or os.getpid() in (parent.pid for parent in process.parents()):
            monitor.process = process


def _earliest(places: Iterable[int | None]) -> int | None:
    return min((place for place in places if place is not None), default=None)


def _urgent_part(report: ProgressReport | None) -> object:
    """Returns what the coordinator must hear of at once if it changes."""
    if report is None:
        return None
    return report.overdue, report.holds_from is None, report.works_from is None
