"""The protocol between two steps, in stories of one rank whose agent says what a test wants."""

import pytest

from elastic.runtime.recovery.decisions import actions
from elastic.runtime.recovery.decisions.actions import Outcome, StepSyncFlags
from elastic.runtime.recovery.decisions.schedule import Intervals
from elastic.runtime.recovery.decisions.state_machine import SnapshotStateMachine
from elastic.snapshot.metadata import SaveRequest, SnapshotId, TrainingProgress

# Dear enough that, left to itself, the machine syncs and snapshots only now and then.
COSTS = {"snapshot_cost": 1.0, "negated_sync_cost": -1.0}
STEP_TIME = 0.001


class Rank:
    def __init__(self, *, has_agent=True, **intervals):
        start = TrainingProgress("run", generation=1, era=1, loop=0, step=0, order=None)
        self.machine = SnapshotStateMachine(
            start, Intervals(**intervals), has_agent=has_agent, has_checkpoint_dir=True, now=0.0
        )
        self.step = 0
        self.others_ask_too = True
        self.outcome = None
        self.saved = None

    def train(self, steps=1, *, is_last=False, **flags):
        """Returns what the driver was asked to do in those steps, but for the syncs themselves."""
        story = []
        for _ in range(steps):
            self.step += 1
            decisions = self.machine.end_step(self.step, is_last=is_last)
            result = None
            try:
                while True:
                    result = self._perform(decisions.send(result), flags, story)
            except StopIteration as end:
                self.outcome = end.value
        return story

    def _perform(self, action, flags, story):
        match action:
            case actions.ReadClock():
                return self.step * STEP_TIME
            case actions.Observe():
                return actions.Observation(StepSyncFlags(**COSTS, **flags))
            case actions.AllReduce(own):
                return own
            case actions.RequestSync():
                return self.others_ask_too
            case actions.TakeSnapshot(progress):
                story.append(f"snapshot {progress.step}")
                self.saved = progress
                return actions.SnapshotTaken(SnapshotId(1, progress.step), base=None)
            case actions.Commit(step=step, to_save=to_save):
                story.append(f"commit and save {step}" if to_save else f"commit {step}")
            case actions.WriteCheckpoint(progress):
                story.append(f"write {progress.step}")
            case actions.RefuseNotFinite():
                raise FloatingPointError(story)
            case _:
                story.append(type(action).__name__)
        return True


def test_a_snapshot_is_committed_at_the_sync_after_it():
    rank = Rank(snapshot_steps=1)

    assert rank.train() == ["snapshot 1"]
    assert rank.train() == ["commit 1", "snapshot 2"]


def test_training_does_not_wait_for_a_snapshot_in_flight():
    rank = Rank()
    rank.train()

    assert rank.train(in_flight=True) == []
    assert rank.train(2) == ["commit 1"]


def test_a_periodic_checkpoint_is_begun_once_its_snapshot_is_whole():
    rank = Rank(snapshot_steps=1, checkpoint_steps=2)
    rank.train(2)

    assert rank.train() == ["commit and save 2", "snapshot 3"]


def test_a_planned_stop_commits_its_very_step():
    rank = Rank()

    assert rank.train(stop=True) == ["snapshot 1", "commit 1"]
    assert rank.outcome is Outcome.STOP


def test_a_node_that_leaves_has_a_checkpoint_written_too():
    assert Rank().train(stop=True, leaving=True) == ["snapshot 1", "commit and save 1"]


def test_a_displaced_job_keeps_its_step_before_it_ends():
    rank = Rank()

    assert rank.train(displaced=True) == ["snapshot 1", "commit 1"]
    assert rank.outcome is Outcome.DISPLACED


def test_one_failed_copy_costs_one_snapshot_and_three_in_a_row_cost_all():
    rank = Rank(snapshot_steps=1)
    rank.train()

    assert rank.train(2, replication_failed=True) == ["snapshot 2", "snapshot 3"]
    story = rank.train(replication_failed=True)

    assert story == ["DisableSnapshots", "write 4", "SupersedeSnapshots"]


def test_a_snapshot_with_nan_is_discarded_and_the_one_before_it_stays():
    rank = Rank(snapshot_steps=1)
    rank.train(2)

    with pytest.raises(FloatingPointError, match="Discard"):
        rank.train(not_finite=True)

    assert rank.machine.committed == SnapshotId(1, 1)
    assert rank.machine.last_good_step == 1


def test_a_request_of_all_ranks_is_served_at_a_step_that_had_no_sync():
    rank = Rank()
    rank.train(100)
    assert not rank.machine.may_sync(101)

    rank.machine.request_save(keep=True)

    assert rank.train() == ["snapshot 101", "commit and save 101"]
    assert rank.saved.save_request == SaveRequest.KEEP


def test_a_lone_request_waits_for_the_next_sync_and_then_every_step_has_one():
    rank = Rank()
    rank.others_ask_too = False
    rank.train(100)

    rank.machine.request_save(keep=False)

    assert rank.train() == []
    assert rank.train(50) == ["snapshot 128", "commit and save 128"]
    assert rank.machine.may_sync(rank.step + 1)


def test_with_no_agent_the_workers_write_only_the_checkpoints_that_are_due():
    rank = Rank(has_agent=False, checkpoint_steps=3)

    assert rank.train(4) == ["write 3", "SupersedeSnapshots"]
    assert rank.train(is_last=True) == ["write 5", "SupersedeSnapshots"]
