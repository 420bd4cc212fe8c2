"""When a rank is overdue, on a simulated clock. The page and the processes are real."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from elastic.errors import TrainingError
from elastic.launcher.config import parsers
from elastic.launcher.health.hang_limits import HangLimits
from elastic.launcher.health.rank_monitor import RankMonitor
from elastic.options import OptionError
from elastic.rendezvous.coordinator.progress import find_hung_rank
from elastic.rendezvous.protocol.messages import ProgressReport
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.heartbeat import ProgressReporter
from elastic.runtime.monitor.progress_page import WorkerPhase


class Rank:
    """A worker's side and its agent's, in one process."""

    def __init__(self, given=None):
        self.now = 0.0
        self.monitor = RankMonitor(0, HangLimits(given), 0.0)
        self.reporter = ProgressReporter()
        self.cells = self.reporter._cells = self.monitor.page.cells
        steps = (SimpleNamespace(index=index, global_index=index) for index in range(10**9))
        self.steps = self.reporter.loop(steps)

    def step(self, *durations):
        for duration in durations:
            next(self.steps)
            assert self.overdue_after(limit=duration) is None

    def overdue_after(self, limit=20_000, meanwhile=lambda: None):
        began = self.now
        while True:
            self.cells[at.ANSWERED] = self.cells[at.ASKED]
            self.monitor.poll(self.now, step_time=1.0)
            if self.monitor.overdue or self.now >= began + limit:
                return self.now - began if self.monitor.overdue else None
            meanwhile()
            self.now += 1


@pytest.fixture
def make_rank():
    made = []
    yield lambda *given: made.append(Rank(*given)) or made[-1]
    for rank in made:
        rank.steps.close()
        rank.monitor.close()


@pytest.fixture
def process():
    """It burns a little time for each line that it is sent."""
    code = (
        "import sys, time\nfor _ in sys.stdin:\n end = time.process_time() + 0.03\n"
        " while time.process_time() < end: pass\n print(flush=True)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with psutil.Popen([sys.executable, "-c", code], **pipes) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(
    "given, steps, limit",
    [
        (None, [], 1800),
        (None, [1000, 1, 1], 300),
        (None, [1, 1, 200, 1], 2000),
        (5, [], 50),
        (5, [40, 4], 5),
    ],
)
def test_the_limit_is_given_or_learned_with_room_for_a_first_step(make_rank, given, steps, limit):
    rank = make_rank(given)
    rank.step(*steps, 0)

    assert rank.overdue_after() == limit


def test_time_outside_the_loop_does_not_count(make_rank):
    rank = make_rank(1)
    assert rank.overdue_after(5000) is None
    rank.step(0, 0)
    rank.steps.close()

    assert rank.overdue_after(5000) is None


def test_a_break_leaves_the_loop_though_its_steps_are_still_held(make_rank):
    rank = make_rank(5)
    for step in rank.steps:
        if step.index == 3:
            break
    assert rank.overdue_after(5000) is None

    for step in rank.steps:
        assert (step.index, rank.overdue_after()) == (4, 5)
        break


def test_a_phase_has_its_own_limit_and_teaches_nothing(make_rank):
    rank = make_rank()
    rank.step(1, 1)

    with rank.reporter.phase("evaluation", None):
        assert rank.overdue_after(5000) is None
        with rank.reporter.phase("one part", 7):
            assert rank.overdue_after() == 7
        assert rank.overdue_after(500) is None

    assert rank.overdue_after() == 300


def test_a_rank_that_keeps_calling_collectives_gets_an_hour(make_rank):
    rank = make_rank()
    rank.step(1, 1, 0)

    def call():
        rank.cells[at.CALLS] += 1

    assert 3600 <= rank.overdue_after(meanwhile=call) < 3610


@pytest.mark.parametrize("waits", [False, True])
def test_a_rank_gets_longer_while_it_computes_unless_that_is_a_wait(make_rank, process, waits):
    rank = make_rank()
    rank.monitor.process = process
    rank.step(1, 1, 0)
    rank.cells[at.BLOCKED] = waits
    began = rank.now

    def compute():
        if 100 <= rank.now - began < 120:
            process.stdin.write(b"\n")
            process.stdout.readline()

    late = rank.overdue_after(meanwhile=compute)
    assert late == 300 if waits else 400 < late < 440


def test_a_stopped_rank_is_overdue_soon_even_in_a_phase(make_rank, process):
    rank = make_rank()
    rank.monitor.process = process
    process.suspend()
    os.waitpid(process.pid, os.WUNTRACED)

    with rank.reporter.phase("evaluation", None):
        assert 30 <= rank.overdue_after() <= 31 and rank.monitor.overdue.stopped


@pytest.mark.parametrize(
    "stage, how, blamed",
    [
        (WorkerPhase.BETWEEN_STEPS, "stopped", "ahead"),
        (WorkerPhase.BETWEEN_STEPS, "holds the GIL", "ahead"),
        (WorkerPhase.OUTSIDE, "stopped", "ahead"),
        # It has sent all that it will, so the other waits for a call that nobody else makes.
        (WorkerPhase.BETWEEN_STEPS, "sleeps", "waiting"),
        (WorkerPhase.OUTSIDE, "sleeps", "waiting"),
    ],
)
def test_a_rank_that_cannot_send_its_steps_last_message_is_blamed_and_not_its_peer(
    make_rank, process, stage, how, blamed
):
    ranks = {"waiting": make_rank(2), "ahead": make_rank(2)}
    waiting, ahead = ranks.values()
    for rank in ranks.values():
        rank.step(0, 0, 0)
    waiting.cells[at.BLOCKED] = 1
    ahead.cells[at.STAGE] = stage
    ahead.cells[at.MOVES] += 1
    ahead.monitor.process = process

    for now in (tick / 4 for tick in range(100)):
        if how == "stopped" and now == 0.5:
            process.suspend()
            os.waitpid(process.pid, os.WUNTRACED)
        reports = {}
        for name, rank in ranks.items():
            if rank is waiting or how == "sleeps":
                rank.cells[at.ANSWERED] = rank.cells[at.ASKED]
            monitor = rank.monitor
            monitor.poll(now, step_time=0.0)
            reports[name] = ProgressReport(
                "ticket", 0.0, overdue=monitor.overdue, holds_from=monitor.holds_from, witness=name
            )
        if hang := find_hung_rank(reports, all_reported=True):
            break

    assert hang.node_id == blamed


def test_a_rank_is_not_charged_for_a_wait_that_has_ended(make_rank):
    rank = make_rank(5)
    rank.step(0, 0)
    rank.cells[at.BLOCKED] = 1
    assert rank.overdue_after() == 5 and rank.monitor.overdue.waiting

    rank.cells[at.BLOCKED] = 0

    assert rank.overdue_after() == 5 and not rank.monitor.overdue.waiting


def test_a_wait_for_another_ranks_phase_teaches_nothing(make_rank):
    rank = make_rank()
    rank.step(1, 1)
    rank.cells[at.BLOCKED] = 1
    assert rank.overdue_after(250) is None

    rank.cells[at.BLOCKED] = 0
    rank.step(0)

    assert rank.overdue_after() == 300


@pytest.mark.parametrize("value", ["0", "0.5", "soon", "inf", "nan"])
def test_a_bad_timeout_is_refused(value):
    with pytest.raises(OptionError, match="must be auto, off, or a number of seconds"):
        parsers.hang_timeout("--hang-timeout", value)


@pytest.mark.parametrize(
    "given", [("", 1), (600, None), ("x", 0), ("x", "1h"), ("x", float("nan"))]
)
def test_a_bad_phase_is_refused(given):
    with pytest.raises(TrainingError, match="phase"):
        ProgressReporter().phase(*given)
