"""What the coordinator makes of its nodes' progress reports, on a simulated clock."""

import time
from dataclasses import replace

import pytest

from elastic.rendezvous.protocol.messages import (
    ExitProgress,
    GoodputTotals,
    ProgressReport,
    SnapshotMark,
    StalledRank,
)
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server.admin import describe_job
from tests.unit.rendezvous.coordinator.harness import Job


def running(names="abc", **settings):
    job = Job(len(names), len(names), **settings)
    job.join(*names)
    return job


def report(job, name, **fields):
    """Returns whether that gave the coordinator something to do."""
    job.now += 0.01
    progress_report = ProgressReport(job.record.generation.ticket, **{"launched": 1000.0} | fields)
    return job.coordinator.observe(name, progress_report, job.now)


def hung(job):
    job.settle()
    return {name: n.directive.hang for name, n in job.nodes.items() if n.directive.hang}


def overdue(rank, place=5, calls=10, **signs):
    return {"overdue": StalledRank(rank, 1, place, calls, **signs)}


def view(job):
    stored = StoredJob("job", job.spec, job.record, time.time())
    return describe_job(stored, job.coordinator)


WAITS = overdue(0, waiting=True)


@pytest.mark.parametrize(
    "a, b, culprit",
    [
        pytest.param(WAITS, overdue(1, calls=99), "b", id="it does not wait"),
        pytest.param(overdue(0), overdue(1, place=4), "b", id="it is a step behind"),
        pytest.param(overdue(0), overdue(1, calls=9), "b", id="it is a call behind"),
        pytest.param(overdue(0), overdue(1, holds_gil=True), "b", id="it holds the GIL"),
        pytest.param(
            {"holds_from": 4, "works_from": 4}, overdue(1, stopped=True), "b", id="stopped"
        ),
        pytest.param({"holds_from": 4}, overdue(1), "b", id="the other waits, in time"),
        pytest.param({"holds_from": 6, "works_from": 6}, overdue(1), "b", id="the other runs on"),
        pytest.param(WAITS, {"holds_from": 4, "works_from": 4}, None, id="the other is in time"),
        pytest.param(WAITS, {"holds_from": 4}, None, id="both wait, one in time"),
        pytest.param(WAITS, None, None, id="the other has not begun"),
        pytest.param({}, overdue(1, stopped=True, outside=True), None, id="nobody waits for it"),
    ],
)
def test_only_the_rank_that_the_others_wait_for_has_hung(a, b, culprit):
    job = running("ab")

    report(job, "a", **a)
    if b is not None:
        report(job, "b", **b)

    assert list(hung(job)) == ([culprit] if culprit else [])


def run_steps(job, seconds, work, totals):
    """One step a second, of which each node works its share."""
    woken = 0
    for _ in range(seconds):
        job.wait(1)
        for name, share in work.items():
            steps, worked = totals[name] = totals[name][0] + 1, totals[name][1] + share
            woken += report(job, name, first_step=0, steps=steps, seconds=steps, worked=worked)
    return woken


def slow(job):
    return [node.name for node in view(job).nodes if node.slow]


def test_a_node_is_slow_only_once_and_while_it_is_steadily_so():
    job = running()
    totals = dict.fromkeys("abc", (0, 0.0))
    even = {"a": 0.5, "b": 0.55, "c": 0.6}
    uneven = {"a": 0.5, "b": 0.9, "c": 0.5}
    record = job.record
    messages = job.messages

    for _ in range(5):
        assert run_steps(job, 6, even, totals) + run_steps(job, 5, uneven, totals) == 0
    assert run_steps(job, 20, uneven, totals) == 1 and slow(job) == ["b"]
    assert run_steps(job, 4, even, totals) == 0 and slow(job) == ["b"]
    assert run_steps(job, 20, even, totals) == 0 and slow(job) == []
    assert (job.record, job.messages) == (record, messages)


def test_a_node_is_compared_only_with_those_of_its_pipeline_stage():
    job = running("abcd", mesh="dp=2,pp=2")
    totals = dict.fromkeys("abcd", (0, 0.0))

    run_steps(job, 30, {"a": 0.3, "b": 0.6, "c": 0.3, "d": 0.9}, totals)

    assert slow(job) == ["d"]


@pytest.mark.parametrize("resumed, kept", [(100, 220.0), (90, 200.0), (102, 224.0), (0, 20.0)])
def test_only_steps_that_are_not_repeated_are_kept(resumed, kept):
    job = running("ab", max_restarts=1)
    for name, seconds in (("a", 260.0), ("b", 200.0)):
        report(job, name, first_step=0, step=100, steps=100, seconds=seconds, step_time=2.0)

    job.fail("a")
    report(job, "a", launched=2000.0)
    assert job.coordinator.totals == job.record.tally == GoodputTotals(1000.0, 100, 200.0, 2.0)

    done = {"step": resumed + 5, "steps": 5, "seconds": 20.0, "step_time": 4.0}
    report(job, "a", launched=2000.0, first_step=resumed, **done)
    for name, node in job.nodes.items():
        node.report(ExitProgress.ALL_SUCCEEDED, (), stopped=False)
        job.tell(name)
    job.settle()

    assert (
        job.coordinator.totals == job.record.tally == GoodputTotals(1000.0, resumed + 5, kept, 4.0)
    )
    stored = StoredJob("job", job.spec, job.record, updated=2000.0)
    assert describe_job(stored, None).training.goodput == kept / 1000


def test_the_newest_snapshot_counts_and_nonsense_does_not():
    job = running("ab")
    mark = SnapshotMark(40, time.time() - 100)

    report(job, "a", first_step=0, step=42, snapshot=mark)
    report(job, "b", first_step=0, step=42, snapshot=replace(mark, step=30, time=mark.time - 9))
    report(job, "b", first_step=0, step=99, steps=99, seconds=float("nan"))

    training = view(job).training
    assert (training.step, training.snapshot_step) == (42, 40) and training.snapshot_age >= 100
