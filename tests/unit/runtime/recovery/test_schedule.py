"""How often snapshots are taken."""

import pytest

from elastic.runtime.recovery.decisions.schedule import Intervals, SnapshotSchedule
from elastic.snapshot.server.node_state import FailureRateEstimator


@pytest.mark.parametrize("step_time", [0.001, 0.05, 10])
def test_snapshots_and_syncs_take_less_than_3_percent_and_not_far_less(step_time):
    schedule = SnapshotSchedule(Intervals(), 0)
    pause = 0.02
    sync_cost = 0.0005
    spent = 0.0
    steps = 20_000

    while (step := schedule.next_sync) <= steps:
        spent += sync_cost
        if step >= schedule.next_snapshot:
            spent += pause
            schedule.snapshot_taken(step)
        schedule.plan(step, step_time=step_time, snapshot_cost=pause, sync_cost=sync_cost)
        assert (schedule.next_sync - step) * step_time <= max(0.5, step_time)

    assert min(0.015, pause / step_time) <= spent / (steps * step_time) <= 0.03


@pytest.mark.parametrize("fails_every", [10, 100, 10_000])
def test_frequent_failures_bring_the_interval_that_loses_least(fails_every):
    schedule = SnapshotSchedule(Intervals(), 0)
    failures = FailureRateEstimator()
    pause = 0.5
    step_time = 0.01
    failures.start(-1e6)
    for generation in range(1, 11):
        now = generation * fails_every
        failures.start(now)
        # Each directive repeats the halt.
        failures.record_failure(generation, now)
        failures.record_failure(generation, now + 0.1)

    schedule.plan(
        1, step_time=step_time, snapshot_cost=pause, sync_cost=0, failure_rate=failures.rate(now)
    )
    hurried = schedule.next_snapshot
    schedule.plan(
        2, step_time=step_time, snapshot_cost=0, sync_cost=0, failure_rate=failures.rate(now + 1e6)
    )

    def lost(steps):
        return pause / (steps * step_time) + steps * step_time / 2 / fails_every

    assert schedule.next_snapshot * step_time == pytest.approx(pause / 0.02, rel=0.01)
    assert abs(hurried - min(range(1, schedule.next_snapshot + 1), key=lost)) <= 1
