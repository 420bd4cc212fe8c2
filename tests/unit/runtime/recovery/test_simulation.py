"""Snapshots and checkpoints under seeded schedules of kills, failed copies and slow storage."""

from collections import Counter

import pytest

from elastic.runtime.recovery.decisions.actions import SupersedeSnapshots, WriteCheckpoint
from elastic.runtime.recovery.decisions.schedule import PendingCheckpoints
from elastic.runtime.recovery.decisions.state_machine import SnapshotStateMachine
from elastic.snapshot.metadata import SaveRequest
from elastic.snapshot.server.buffer_pool import BufferPool
from tests.unit.runtime.recovery.simulation import agent, simulate
from tests.unit.runtime.recovery.simulation.promises import FREED_EARLY, NOT_WHOLE, NOT_WRITTEN

EVENTS = {
    *("worker killed", "node killed", "node preempted", "node added"),
    *("failed copy", "stale base", "no more snapshots", "lone request"),
    *("slow storage", "storage down", "report", "job fails"),
    *("restore from memory", "restore from storage", "boundary copied"),
}


def test_the_promises_hold_and_the_schedules_cover_every_kind_of_fault():
    seen = sum((simulate(seed).world.seen for seed in range(150)), Counter())

    assert seen.keys() >= EVENTS


@pytest.mark.long
@pytest.mark.parametrize("first", range(1000, 5000, 1000))
def test_the_promises_hold_under_thousands_of_schedules(first):
    for seed in range(first, first + 1000):
        simulate(seed)


def test_a_seed_always_tells_the_same_story():
    assert simulate(7).world.story == simulate(7).world.story


def commits_despite_a_failed_copy(monkeypatch):
    conclude = SnapshotStateMachine._conclude

    def ignore_failure(machine, uncommitted, flags):
        return conclude(machine, uncommitted, flags._replace(replication_failed=False))

    monkeypatch.setattr(SnapshotStateMachine, "_conclude", ignore_failure)


def keeps_frozen_weights_whose_copy_failed(monkeypatch):
    conclude = SnapshotStateMachine._conclude

    def keep_base(machine, uncommitted, flags):
        base = machine._base
        yield from conclude(machine, uncommitted, flags)
        machine._base = base

    monkeypatch.setattr(SnapshotStateMachine, "_conclude", keep_base)


def frees_snapshots_after_a_failed_write(monkeypatch):
    def write(machine, **options):
        yield from WriteCheckpoint(machine.progress, **options)
        yield from SupersedeSnapshots(machine.progress.step)

    monkeypatch.setattr(SnapshotStateMachine, "_write_checkpoint", write)


def frees_a_snapshot_when_the_next_begins(monkeypatch):
    def abandon(pool, generation, rank, base=None):
        pool._drop(lambda part: part.rank == rank and part.snapshot != base)

    monkeypatch.setattr(BufferPool, "abandon", abandon)


def never_retries_a_checkpoint(monkeypatch):
    monkeypatch.setattr(PendingCheckpoints, "retry", lambda *_: SaveRequest.NONE)


def forgets_pending_checkpoints_in_a_restart(monkeypatch):
    monkeypatch.setattr(PendingCheckpoints, "to_json", lambda _: [])


def lets_a_later_checkpoint_hide_a_missing_milestone(monkeypatch):
    monkeypatch.setattr(
        agent, "is_milestone", lambda progress, _: progress.save_request == SaveRequest.KEEP
    )


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (commits_despite_a_failed_copy, NOT_WHOLE),
        (keeps_frozen_weights_whose_copy_failed, NOT_WHOLE),
        (frees_snapshots_after_a_failed_write, FREED_EARLY),
        (frees_a_snapshot_when_the_next_begins, FREED_EARLY),
        (never_retries_a_checkpoint, NOT_WRITTEN),
        pytest.param(forgets_pending_checkpoints_in_a_restart, NOT_WRITTEN, marks=pytest.mark.long),
        pytest.param(
            lets_a_later_checkpoint_hide_a_missing_milestone, NOT_WRITTEN, marks=pytest.mark.long
        ),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, plant, promise):
    plant(monkeypatch)

    with pytest.raises(AssertionError, match=promise):
        for seed in range(5000):
            simulate(seed)
