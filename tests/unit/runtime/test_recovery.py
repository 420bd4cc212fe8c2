"""The parts of recovery that need no other process."""

import itertools
import json
import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from elastic import cgroups
from elastic.checkpoint.saving import Extras, SaveOperation
from elastic.checkpoint.state.entries import TensorEntry
from elastic.checkpoint.state.tensors import ranks_of_call
from elastic.dtypes import BY_NAME
from elastic.net.rpc import AgentAddress
from elastic.runtime.recovery.decisions.schedule import Intervals, SnapshotSchedule
from elastic.runtime.recovery.state.rng import RngState
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.metadata import Inventory, PartMetadata, SnapshotId, TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir, job_field
from elastic.snapshot.server.buffer_pool import BufferPool
from elastic.snapshot.server.server import FailureRateEstimator

NODES = 4
WORKERS = 2
GRID = Grid(("dp", "sharding", "tp"), (2, 2, 2), tuple(range(8)))
LAYOUTS = {
    "everywhere": Layout(GRID),
    "on two nodes": Layout(GRID, (Split(1, 0),)),
    "on one node": Layout(GRID, (Split(0, 0), Split(1, 1))),
    "flat": Layout(GRID, (Split(0, 0),), Flat(1, 3, 32)),
    "one stage": Layout(Grid.of_ranks([6, 7])),
}


def plan_for(layouts, replicas, leaving=()):
    table = {
        (name,): TensorEntry(BY_NAME["int8"], (8, 8), LAYOUTS[name], "numpy") for name in layouts
    }
    peers = [AgentAddress(str(node), "", 0) for node in range(NODES)]
    nodes = [rank // WORKERS for rank in range(NODES * WORKERS)]
    plan = PlacementPlan(table, [list(range(8))], nodes, peers, list(leaving), replicas)
    return PlacementPlan.from_bytes(plan.text)


def survives(plan, lost):
    whole = {rank for rank, node in enumerate(plan.nodes) if node not in lost}
    copied = {
        rank
        for rank, node in enumerate(plan.nodes)
        if any(int(peer.id) not in lost for peer in plan.receivers(node))
    }
    return plan.is_covered(whole, whole | copied)


@pytest.mark.parametrize("replicas", [0, 1, 2])
@pytest.mark.parametrize("leaving", [(), (3,)])
def test_as_many_nodes_may_be_lost_as_there_are_replicas_beside_those_that_leave(replicas, leaving):
    plan = plan_for(LAYOUTS, replicas, leaving)
    staying = set(range(NODES)) - set(leaving)

    def losses(count):
        return [{*lost, *leaving} for lost in itertools.combinations(staying, count)]

    assert all(survives(plan, lost) for lost in losses(replicas))
    assert not all(survives(plan, lost) for lost in losses(replicas + 1))


@pytest.mark.parametrize(
    ("layout", "replicas", "kept", "sent"),
    [("everywhere", 3, 4, 0), ("on two nodes", 1, 2, 0), ("on two nodes", 2, 2, 1)],
)
def test_only_what_too_few_nodes_hold_is_sent(layout, replicas, kept, sent):
    plan = plan_for([layout], replicas)
    shards = 8 // LAYOUTS[layout].replicas

    slots = [plan.slots(rank) for rank in range(8)]

    assert sum(len(it.offsets) for it in slots) == kept * shards
    assert sum(it.end > it.scarce_at for it in slots) == sent * shards


@pytest.mark.parametrize("leaving", [range(32, 64), range(0, 64, 2), range(8)])
def test_many_nodes_that_leave_at_once_send_to_all_that_stay_alike(leaving):
    peers = [AgentAddress(str(node), "", 0) for node in range(64)]
    plan = PlacementPlan({}, [], list(range(64)), peers, list(leaving), 1)

    receivers = [{int(peer.id) for peer in plan.receivers(node)} for node in leaving]

    assert all(len(some) == 2 and some.isdisjoint(leaving) for some in receivers)
    assert max(Counter(node for some in receivers for node in some).values()) <= 2


def test_whether_a_snapshot_is_whole_is_asked_only_of_the_shards_of_lost_ranks(monkeypatch):
    grid = Grid(("sharding", "tp"), (1024, 8), tuple(range(8192)))
    ranks = range(8192)
    layouts = [Layout(grid), Layout(grid, (Split(1, 0),), Flat(0, 0, 1))]
    table = {(n,): TensorEntry(BY_NAME["int8"], (8, 1024), it, "") for n, it in enumerate(layouts)}
    peers = [AgentAddress(str(node), "", 0) for node in range(1024)]
    plan = PlacementPlan(table, [list(ranks)], [rank // 8 for rank in ranks], peers, [], 1)
    monkeypatch.setattr(plan, "sources", asked := mock.Mock(wraps=plan.sources))

    assert plan.is_covered(whole=ranks[8:], some=ranks)
    assert asked.call_count == 1 + 8
    assert not plan.is_covered(whole=ranks[8:], some=ranks[1:])


def test_a_packed_inventory_has_the_progress_of_each_snapshot_once():
    progress = TrainingProgress("a-run", 1, 1, 0, 5, None)
    labels = [
        PartMetadata(
            SnapshotId(1, number),
            rank,
            progress,
            1,
            2,
            3,
            4,
            5 + rank,
            False,
            rank >= 8,
            SnapshotId(1, 1),
        )
        for number in (2, 3)
        for rank in range(16)
    ]
    inventory = Inventory(AgentAddress("id", "", 0), labels, SnapshotId(1, 2), 4)

    text = json.dumps(inventory.to_json())

    assert json.dumps(Inventory.from_json(json.loads(text))) == json.dumps(inventory)
    assert text.count("a-run") == 2


def test_a_buffer_is_used_again_only_after_a_newer_commit_and_its_last_reader():
    shelf = BufferPool()

    def take(*name):
        label = PartMetadata(
            SnapshotId(*name), 0, TrainingProgress("", 1, 1, 0, 0, None), 0, 0, 0, 0, 8, False
        )
        shelf.abandon(name[0], 0)
        shelf.put(label, buffer := shelf.lend(8))
        return buffer

    first = take(1, 1)
    shelf.commit(SnapshotId(1, 1), 1)
    unfinished = take(1, 2)
    assert take(1, 3) is unfinished is not first
    shelf.settle(2, restored=SnapshotId(1, 3))
    assert take(2, 1) not in (first, unfinished)

    shelf.open(SnapshotId(1, 3), 0)
    shelf.commit(SnapshotId(2, 1), 4)
    assert take(2, 2) is first
    shelf.commit(SnapshotId(2, 2), 5)
    assert unfinished not in (shelf.lend(8), shelf.lend(8))
    shelf.close()


def test_a_generation_that_was_cut_off_neither_outranks_nor_prunes_a_later_one(tmp_path):
    folder = CheckpointDir(str(tmp_path))

    def save(era, step):
        progress = TrainingProgress("run", era, era, 0, step, None)
        stamp = CheckpointId.of(progress)
        extras = Extras(job_field(progress))
        is_lacking = folder.lacks(progress)
        SaveOperation(
            {"step": step}, folder.path_of(stamp), ranks_of_call(True), extras=extras
        ).finish()
        folder.prune(stamp, keep=1)
        return is_lacking

    assert save(era=1, step=10) and save(era=2, step=20)
    # As if it had looked a moment before the later one wrote.
    assert not save(era=1, step=20) and not save(era=1, step=30)

    assert folder.checkpoints() == [CheckpointId(2, 0, 20), CheckpointId(1, 0, 30)]
    assert save(era=2, step=25)
    assert [path.name for path in tmp_path.iterdir()] == ["step-000025-gen-2"]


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
    setbacks.watch(-1e6)
    for generation in range(1, 11):
        setbacks.watch(now := generation * fails_every)
        # Each directive repeats the halt.
        setbacks.note(generation, now)
        setbacks.note(generation, now + 0.1)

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
