"""The agent's side of finding hangs: it reads its ranks' pages, and tells the coordinator.

Which rank is to blame is the coordinator's to say, since it may be on any node.
"""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import psutil

from elastic.concurrency.clock import PauseAwareClock
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.health import hang_report
from elastic.launcher.health.hang_limits import HangLimits
from elastic.launcher.health.rank_monitor import RankMonitor
from elastic.launcher.output.console import Console
from elastic.launcher.workers.group import WorkerGroup
from elastic.rendezvous.protocol.messages import HangVerdict, ProgressReport, SnapshotMark
from elastic.runtime.monitor import progress_page as at

# MERGED
# How fast a node's ranks go, from readings of their pages.


# The step time is the mean of this many seconds of steps.
_RECENT = 5.0


class StepTimer:
    def __init__(self, ranks: int) -> None:
        # The node's finished steps, their seconds, and of those what its busiest rank worked.
        self.steps = 0
        self.seconds = 0.0
        self.worked = 0.0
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
            finished = cells[at.FINISHED]
            worked = cells[at.SECONDS] - cells[at.WAITED]
            if (new := finished - self._read[rank][0]) > 0:
                self._work_per_step[rank] = (worked - self._read[rank][1]) / new
                self._read[rank] = finished, worked
        self.worked += max(self._work_per_step) * (steps - self.steps)
        self.steps = steps
        self.seconds = pages[0][at.SECONDS]
        self._marks.append((steps, self.seconds))
        while len(self._marks) > 2 and self.seconds - self._marks[1][1] >= _RECENT:
            self._marks.popleft()


class Watchdog:
    def __init__(self, config: LaunchConfig, console: Console, on_news: Callable[[], None]) -> None:
        """`on_news` is for vitals that should not wait for the next heartbeat."""
        self._workers = config.workers
        self._console = console
        self._on_news = on_news
        self._limits = HangLimits(config.flags.hang_timeout)
        self._clock = PauseAwareClock(longest_step=2 * self._limits.look_interval)
        self._group: WorkerGroup | None = None
        self._watches: list[RankMonitor] = []
        self._pace = StepTimer(0)
        self._launched = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._vitals: ProgressReport | None = None
        self._snapshot: SnapshotMark | None = None
        # The greatest that the page of any earlier worker has had.
        self.reached = 0

    def snapshot_committed(self, steps: int, taken: float | None = None) -> None:
        """For the status: the job's newest snapshot has that many steps, from that Unix time."""
        self._snapshot = SnapshotMark(steps, time.time() if taken is None else taken)

    def vitals(self) -> ProgressReport | None:
        """Of the last generation, also once it is over. None if its script has no job."""
        return self._vitals and replace(self._vitals, snapshot=self._snapshot)

    def follow(self, group: WorkerGroup) -> list[str]:
        """Before its workers start. Returns the variable's value for each."""
        self.close()
        first = group.seat.first_rank
        now = self._clock.tick()
        self._watches = [RankMonitor(first + i, self._limits, now) for i in range(self._workers)]
        self._group = group
        self._vitals = None
        self._pace = StepTimer(self._workers)
        self._launched = time.time()
        self._keep_looking()
        return [watch.paths for watch in self._watches]

    def catch_up(self) -> None:
        """When workers have ended, so that their last steps are counted."""
        self._look()
        self._on_news()

    def hear(self, accusation: HangVerdict | None) -> None:
        if not (accusation and self._group and self._group.training):
            return
        self._look()
        for local_rank, watch in enumerate(self._watches):
            overdue = watch.overdue
            # It may have moved since the report that led to this.
            if overdue and (overdue.rank, overdue.moves) == (accusation.rank, accusation.moves):
                self._condemn(self._group, local_rank, watch, accusation.witness)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        while self._watches:
            watch = self._watches.pop()
            self.reached = max(self.reached, int(watch.page.cells[at.REACHED]))
            watch.close()
        self._group = None

    def _keep_looking(self) -> None:
        before = self._vitals
        self._look()
        if _gist(self._vitals) != _gist(before):
            self._on_news()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._limits.look_interval, self._keep_looking)

    def _look(self) -> None:
        if (group := self._group) is None:
            return
        now = self._clock.tick()
        running = []
        for local_rank, watch in enumerate(self._watches):
            pid = group.pid_of(local_rank)
            _find_process(watch, pid)
            # A pager that nobody reads holds up the workers that print.
            watch.look(now, self._pace.step_time, excused=self._console.congested)
            if pid is not None or watch.process is None:
                running.append(watch)
        self._pace.take([watch.cells for watch in self._watches])
        if self._vitals or any(watch.cells[at.PID] or watch.overdue for watch in self._watches):
            self._vitals = self._sum_up(group, running if group.training else [])

    def _sum_up(self, group: WorkerGroup, running: list[RankMonitor]) -> ProgressReport:
        pace = self._pace
        cells = self._watches[0].cells
        overdue = [watch.overdue for watch in running if watch.overdue]
        stuck = [watch for watch in running if watch.is_stuck and not watch.stopped_for]
        witness = max(stuck, key=lambda w: (w.is_waiting, w.cells[at.PLACE], w.rank), default=None)
        return ProgressReport(
            ticket=group.generation.ticket,
            launched=self._launched,
            first_step=int(cells[at.FIRST_INDEX]) if cells[at.HAS_STEPPED] else None,
            step=int(cells[at.NEXT_INDEX]),
            steps=pace.steps,
            seconds=pace.seconds,
            worked=pace.worked,
            step_time=pace.step_time,
            overdue=min(overdue, key=lambda it: it.order(), default=None),
            holds_from=_least(watch.holds_from for watch in running),
            works_from=_least(watch.holds_from for watch in running if not watch.is_waiting),
            witness=hang_report.what_it_does(witness) if witness else "",
        )

    def _condemn(
        self, group: WorkerGroup, local_rank: int, watch: RankMonitor, witness: str
    ) -> None:
        """Only now is its stack taken: the signal would wake a rank that sleeps."""
        thread = int(watch.cells[at.THREAD])
        rest = hang_report.collectives(watch)
        if witness and not witness.startswith(f"rank {watch.rank} "):
            rest.append(f"Meanwhile {witness}.")
        rest += hang_report.advice(watch, is_learned=self._limits.given is None)
        group.fail_as_hung(
            local_rank,
            hang_report.how_it_hung(watch),
            lambda: "\n".join(hang_report.stacks(watch.stacks(), thread) + rest),
        )
        watch.kill_for_stacks()


def _find_process(watch: RankMonitor, started: int | None) -> None:
    """Under a wrapper script, the rank is a process below the one that was started."""
    pid = int(watch.cells[at.PID]) or started
    if pid and not (watch.process and watch.process.pid == pid):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            # The worker wrote that number, perhaps in a namespace of its own.
            if pid == started or os.getpid() in (parent.pid for parent in process.parents()):
                watch.process = process


def _least(places: Iterable[int | None]) -> int | None:
    return min((place for place in places if place is not None), default=None)


def _gist(vitals: ProgressReport | None) -> object:
    return vitals and (vitals.overdue, vitals.holds_from is None, vitals.works_from is None)
