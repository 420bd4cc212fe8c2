"""The parts of recovery that need no other process."""

import random

import numpy as np
import pytest

from elastic import cgroups
from elastic.runtime.recovery.decisions.schedule import Intervals, SnapshotSchedule
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot.server.node_state import FailureRateEstimator


def test_a_new_rank_shares_the_generators_that_all_share_and_has_the_others_to_itself():
    def begin(rank):
        random.seed(0)
        np.random.seed(rank)
        return RngState("cpu")

    def draw():
        return random.random(), np.random.random()

    first = begin(0)
    draw()
    saved = first.dump()
    next_of_first = draw()
    begin(1)
    at_step_0 = draw()

    newcomer = begin(1)
    newcomer.adopt(saved, {"numpy": newcomer.digests()["numpy"]}, step=1)

    shared, own = draw()
    assert shared == next_of_first[0] and own not in (next_of_first[1], at_step_0[1])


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
def test_frequent_failures_bring_the_pace_that_loses_least(fails_every):
    schedule = SnapshotSchedule(Intervals(), 0)
    setbacks = FailureRateEstimator()
    pause = 0.5
    step_time = 0.01
    setbacks.start(-1e6)
    for generation in range(1, 11):
        setbacks.start(now := generation * fails_every)
        # Each directive repeats the halt.
        setbacks.record_failure(generation, now)
        setbacks.record_failure(generation, now + 0.1)

    schedule.plan(
        1, step_time=step_time, snapshot_cost=pause, sync_cost=0, failure_rate=setbacks.rate(now)
    )
    hurried = schedule.next_snapshot
    schedule.plan(
        2, step_time=step_time, snapshot_cost=0, sync_cost=0, failure_rate=setbacks.rate(now + 1e6)
    )

    def lost(steps):
        return pause / (steps * step_time) + steps * step_time / 2 / fails_every

    assert schedule.next_snapshot * step_time == pytest.approx(pause / 0.02, rel=0.01)
    assert abs(hurried - min(range(1, schedule.next_snapshot + 1), key=lost)) <= 1


def test_spare_memory_is_the_tightest_limit_less_what_cannot_be_reclaimed(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 2000 kB\nMemAvailable:    1100 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys rw - cgroup2 cgroup2 rw\n",
        "sys/job/memory.max": "max\n",
        "sys/job/memory.current": "900\n",
        "sys/job/memory.stat": "shmem 500\ninactive_file 100\nactive_file 20\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.spare_memory(root=tmp_path) == 1000 * 1024

    (tmp_path / "sys/job/memory.max").write_text("1000\n")
    assert cgroups.spare_memory(root=tmp_path) == 950 - 900 + 120
