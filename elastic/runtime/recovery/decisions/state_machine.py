"""The protocol between two steps: when to snapshot, commit, save and stop.

Every rank runs one `SnapshotStateMachine`. Now and then the ranks sync: each observes its own
node, and one all-reduce gives all of them the same flags. Whatever they must do together follows
from those flags and the step alone, so they stay in lockstep.

A snapshot is committed in two phases, so that training never waits for the network:

1. At one sync, each rank copies its state to its agent and trains on. Meanwhile the copy is
   checked for NaN, and replicated to other nodes.
2. At a later sync, no rank reports it in flight or failed, so it is whole and each rank commits it.
   Only that frees the one before, and starts the agents on a checkpoint if one was due.

Where there is no agent, or snapshots keep failing, the workers write checkpoints themselves.
"""

import logging
import math
from typing import NamedTuple

from elastic.runtime.recovery.decisions.actions import (
    Actions,
    AllReduce,
    Commit,
    DisableSnapshots,
    Discard,
    HandOver,
    Observation,
    Observe,
    Outcome,
    ReadClock,
    RefuseNotFinite,
    RequestSync,
    StepSyncFlags,
    SupersedeSnapshots,
    TakeSnapshot,
    WaitForSaves,
    Warn,
    WriteCheckpoint,
)
from elastic.runtime.recovery.decisions.schedule import (
    Intervals,
    PendingCheckpoints,
    SnapshotSchedule,
)
from elastic.snapshot import skips
from elastic.snapshot.checkpoint_id import CheckpointId, DueCheckpoint
from elastic.snapshot.metadata import SaveRequest, SnapshotId, TrainingProgress

log = logging.getLogger(__name__)

# One may be a lost node, which a new generation deals with.
_MAX_FAILURES_IN_A_ROW = 3
# For so long a requested checkpoint waits for the one before it.
_MAX_QUEUE_SECONDS = 600


class _Uncommitted(NamedTuple):
    snapshot: SnapshotId
    step: int
    to_save: bool


class SnapshotStateMachine:
    """One rank's decisions for one loop.

    The events are `request_save`, `end_step`, `copy_boundary` and `flush`. Every rank gets the last
    three alike, and they return the actions that its driver must perform.
    """

    def __init__(
        self,
        start: TrainingProgress,
        intervals: Intervals,
        *,
        has_agent: bool,
        has_checkpoint_dir: bool,
        now: float,
    ) -> None:
        """`start` has all of the loop's skips, and not only those that it has passed."""
        # What the next snapshot or checkpoint says of itself.
        self.progress = start
        # The last snapshot that was whole, unless a later state is only in a checkpoint.
        self.committed: SnapshotId | None = None
        # The newest step whose state has been kept, and so is known to be finite.
        self.last_good_step = start.step
        # Until a checkpoint is begun for it.
        self.save_request = SaveRequest.NONE

        self._intervals = intervals
        self._skips = skips.merge(start.skipped)
        self._schedule = SnapshotSchedule(intervals, start.step)
        self._pending = PendingCheckpoints(start.pending)

        self._takes_snapshots = has_agent
        self._has_checkpoint_dir = has_checkpoint_dir
        # Also true for a rescue folder, which is opened if snapshots are disabled.
        self._has_folder = has_checkpoint_dir
        # Snapshots have just been disabled, so a checkpoint must make up for them.
        self._has_lost_snapshots = False

        self._uncommitted: _Uncommitted | None = None
        # The snapshot that has the frozen weights, while it can be relied on.
        self._base: SnapshotId | None = None
        self._failures_in_a_row = 0
        # Whether the last sync has walked the state, as a snapshot needs.
        self._has_inspected = False

        # The script has asked for a checkpoint since the last sync.
        self._has_new_request = False
        # It has once done so where other ranks have not.
        self._has_asked_alone = False

        self._last_sync_step = start.step
        self._step_time = 0.0
        self._resumed_at = now
        self._saved_at = now - start.unsaved

    @property
    def awaited_checkpoints(self) -> frozenset[DueCheckpoint]:
        """What rank 0 must look for in the folder."""
        return self._pending.due

    def may_sync(self, step: int) -> bool:
        """Returns False if `end_step` would do nothing for an ordinary step, as for most."""
        wants_sync = self._has_new_request and not self._has_asked_alone
        return step >= self._schedule.next_sync or wants_sync

    # Events

    def request_save(self, *, keep: bool) -> None:
        """Notes that this rank wants a checkpoint of the present step."""
        self.save_request = max(self.save_request, SaveRequest.KEEP if keep else SaveRequest.SAVE)
        self._has_new_request = True

    def end_step(
        self, step: int, *, is_boundary: bool = False, is_last: bool = False
    ) -> Actions[Outcome]:
        """Does whatever is due once `step` steps are done.

        A boundary's snapshot is committed before this ends. The last one is a checkpoint too.
        """
        is_boundary = is_boundary or is_last
        if not is_boundary and step < self._schedule.next_sync:
            have_all_asked = yield from self._request_sync(step)
            if not have_all_asked:
                return Outcome.CONTINUE

        now = yield from ReadClock()
        self._step_time = (now - self._resumed_at) / max(step - self._last_sync_step, 1)
        self.progress = self.progress._replace(
            step=step, skipped=skips.passed(self._skips, step), save_request=SaveRequest.NONE
        )
        milestones = self._intervals.milestone_steps
        if milestones and step % milestones == 0 and step > self._last_sync_step:
            self.request_save(keep=True)

        flags = yield from self._keep_state(is_boundary=is_boundary, is_last=is_last)

        self._schedule.syncs_every_step = bool(flags.lone_request)
        self._schedule.plan(
            step,
            step_time=flags.step_time,
            snapshot_cost=flags.snapshot_cost,
            sync_cost=-flags.negated_sync_cost,
            failure_rate=flags.failure_rate,
        )
        self._last_sync_step = step
        self._resumed_at = yield from ReadClock()
        # Only now, so that this step is in a snapshot or a rescue checkpoint.
        if flags.displaced:
            log.debug("step %d: another job has taken the folder", step)
            return Outcome.DISPLACED
        if flags.stop:
            log.debug("step %d: the workers stop", step)
            return Outcome.STOP
        return Outcome.CONTINUE

    def copy_boundary(self) -> Actions[None]:
        """Keeps a boundary that has just been loaded on this generation's nodes."""
        flags = yield from self._sync(inspect_state=True, wait=True, hash_all=True)
        if self._takes_snapshots:
            yield from self._take_snapshot(flags, to_save=False, is_hashed=True)
            yield from self.flush()
        elif self._has_folder:
            yield from self._write_checkpoint(must_succeed=False, is_last_chance=False)

    def flush(self) -> Actions[StepSyncFlags]:
        """Waits for the snapshot in flight, and commits it if it is whole."""
        return self._sync(inspect_state=False, wait=True)

    # What happens at a sync

    def _request_sync(self, step: int) -> Actions[bool]:
        """Calls a sync for `step.save()` at a step that has none. Returns whether all ranks come.

        A rank that has not asked has gone on to its next step, so the others cannot sync alone.
        The request then waits for the next sync, and from there on every step has one.
        """
        if not self.may_sync(step):
            return False
        have_all_asked = yield from RequestSync(step)
        if not have_all_asked:
            log.debug("step %d: not all ranks have called step.save()", step)
            self._has_asked_alone = True
        return have_all_asked

    def _keep_state(self, *, is_boundary: bool, is_last: bool) -> Actions[StepSyncFlags]:
        """Syncs, then takes the snapshot and begins the checkpoint that are due."""
        step = self.progress.step
        is_snapshot_due = is_boundary or step >= self._schedule.next_snapshot
        # Otherwise a snapshot is put off for as long as the one before it is in flight.
        is_fixed = is_boundary or (is_snapshot_due and self._intervals.snapshot_steps > 0)
        flags = yield from self._sync(inspect_state=is_snapshot_due, wait=is_fixed)
        if flags.save_request and flags.saving:
            yield from self._wait_for_saves()
            flags = yield from self._sync(inspect_state=is_snapshot_due, wait=True)

        must_exit = bool(flags.stop or flags.displaced)
        is_final = is_boundary or must_exit
        to_save = yield from self._decide_checkpoint(flags, is_last=is_last)

        if self._takes_snapshots:
            yield from self._snapshot_if_due(flags, is_final=is_final, to_save=to_save)
        needs_checkpoint = is_final or to_save or self._has_lost_snapshots
        if needs_checkpoint and self._has_folder and not self._takes_snapshots:
            self._has_lost_snapshots = False
            yield from self._write_checkpoint(
                must_succeed=is_last and self._has_checkpoint_dir,
                is_last_chance=is_last or must_exit,
            )
        if to_save:
            self._schedule.checkpoint_begun(step)
            self._saved_at = yield from ReadClock()
        return flags

    def _decide_checkpoint(self, flags: StepSyncFlags, *, is_last: bool) -> Actions[bool]:
        """Notes a checkpoint that falls due as pending. Returns whether to begin it now."""
        step = self.progress.step
        is_scheduled = step >= self._schedule.next_checkpoint or bool(flags.overdue)
        is_periodic = self._has_folder and is_scheduled
        is_forced = self._has_checkpoint_dir and bool(
            is_last or flags.leaving or flags.save_request
        )
        if is_periodic and flags.saving:
            yield from Warn("a checkpoint takes longer than --checkpoint-every, so some come late")
        to_save = is_forced or (is_periodic and not flags.saving)

        request = SaveRequest(int(flags.save_request))
        if request:
            self.save_request = SaveRequest.NONE
        if is_periodic or is_forced:
            log.debug("step %d: a checkpoint is due (%s, begun: %s)", step, request.name, to_save)
            self._pending.add(CheckpointId.of(self.progress), keep=request is SaveRequest.KEEP)
        self.progress = self.progress._replace(
            save_request=int(request), pending=self._pending.to_json()
        )
        return to_save

    def _snapshot_if_due(
        self, flags: StepSyncFlags, *, is_final: bool, to_save: bool
    ) -> Actions[None]:
        """`is_final` means that no step follows which could make up for this snapshot."""
        must_count = is_final or to_save
        must_commit = is_final or bool(flags.save_request)
        latest = flags
        if must_count and (flags.in_flight or flags.has_frozen or not self._has_inspected):
            # It cannot be taken again later, so its frozen weights are checked first.
            latest = yield from self._sync(inspect_state=True, wait=True, hash_all=True)
        if self._takes_snapshots and self._has_inspected and not latest.in_flight:
            yield from self._take_snapshot(latest, to_save=to_save, is_hashed=must_count)
            if must_commit:
                yield from self.flush()
        if self._takes_snapshots and must_commit and self._failures_in_a_row:
            yield from self._disable_snapshots("a copy could not be sent to another node")
        if self._takes_snapshots and flags.leaving:
            # These were taken before the node was known to leave, and may have too few copies.
            boundaries = self.progress.kept_boundaries
            snapshots = [boundary.snapshot for boundary in boundaries if boundary.snapshot]
            if snapshots:
                yield from HandOver(snapshots)

    def _wait_for_saves(self) -> Actions[None]:
        """Lets the agents finish, since a later checkpoint would replace a queued one."""
        log.debug("step %d: waiting for an earlier checkpoint", self.progress.step)
        for _ in range(_MAX_QUEUE_SECONDS):
            yield from WaitForSaves(timeout=1)
            flags = yield from self.flush()
            if flags.stop or not flags.saving:
                return

    # One sync

    def _sync(
        self, *, inspect_state: bool, wait: bool, hash_all: bool = False
    ) -> Actions[StepSyncFlags]:
        """Reduces the ranks' flags, and commits the last snapshot if it is whole."""
        position = CheckpointId.of(self.progress)
        uncommitted = self._uncommitted
        self._has_inspected = inspect_state and self._takes_snapshots
        observation = yield from Observe(
            position,
            step_time=self._step_time,
            has_uncommitted=uncommitted is not None,
            wait=wait,
            inspect_state=self._has_inspected,
            hash_all=hash_all,
        )
        now = yield from ReadClock()
        flags = yield from AllReduce(self._own_flags(observation, now))
        # Read again: only a listing that begins after all agents were idle proves a failure.
        now = yield from ReadClock()
        self._pending.update(
            position, arrived=int(flags.arrived), is_saving=bool(flags.saving), now=now
        )

        if uncommitted is None:
            return flags
        if flags.not_finite:
            yield from self._discard(uncommitted, "it has NaN or inf")
            yield from RefuseNotFinite(uncommitted.step)
        elif flags.stale:
            yield from self._discard(uncommitted, "the script has changed its weights meanwhile")
            return (yield from self._sync(inspect_state=True, wait=True, hash_all=hash_all))
        elif not flags.in_flight:
            yield from self._conclude(uncommitted, flags)
        return flags

    def _own_flags(self, observation: Observation, now: float) -> StepSyncFlags:
        """Adds what the state machine knows to what the driver has observed."""
        if observation.has_save_file:
            self.request_save(keep=False)
        self._has_new_request = False
        arrived = 0
        if observation.folder is not None:
            arrived = self._pending.arrived(observation.folder)
            retry = self._pending.retry(observation.folder, now)
            if retry:
                log.debug("step %d: retrying a missing checkpoint", self.progress.step)
                self.save_request = max(self.save_request, retry)
        will_save = self._uncommitted is not None and self._uncommitted.to_save
        return observation.flags._replace(
            save_request=self.save_request,
            lone_request=self._has_asked_alone,
            saving=observation.flags.saving or will_save,
            overdue=now - self._saved_at >= (self._intervals.checkpoint_seconds or math.inf),
            arrived=arrived,
            step_time=self._step_time,
        )

    # The life of a snapshot

    def _take_snapshot(
        self, flags: StepSyncFlags, *, to_save: bool, is_hashed: bool
    ) -> Actions[None]:
        step = self.progress.step
        now = yield from ReadClock()
        taken = yield from TakeSnapshot(
            self.progress._replace(unsaved=0.0 if to_save else now - self._saved_at),
            flags=flags,
            base=None if flags.frozen_changed else self._base,
            to_save=to_save,
            is_hashed=is_hashed,
        )
        log.debug("step %d: took %s (to save: %s)", step, taken.snapshot, to_save)
        self._base = taken.base
        self._uncommitted = _Uncommitted(taken.snapshot, step, to_save)
        self._schedule.snapshot_taken(step)

    def _conclude(self, uncommitted: _Uncommitted, flags: StepSyncFlags) -> Actions[None]:
        """Commits a snapshot that is no longer in flight, unless a part of it is missing."""
        self._uncommitted = None
        if flags.short_of_memory:
            yield from self._disable_snapshots("a node is too short of memory for snapshots")
            return
        if flags.replication_failed:
            log.debug("%s is not committed: a copy has failed", uncommitted.snapshot)
            self._failures_in_a_row += 1
            # The copy that failed may have been the frozen weights'.
            self._base = None
            if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                yield from self._disable_snapshots("snapshots cannot be copied between the nodes")
            return

        log.debug("committing %s, of step %d", uncommitted.snapshot, uncommitted.step)
        self._failures_in_a_row = 0
        # A boundary's copy is older than the job's newest state, which must not be freed for it.
        if not self.progress.is_boundary_copy:
            yield from Commit(uncommitted.snapshot, uncommitted.step, uncommitted.to_save)
        self.committed = uncommitted.snapshot
        self.last_good_step = uncommitted.step

    def _discard(self, uncommitted: _Uncommitted, reason: str) -> Actions[None]:
        log.debug("discarding %s: %s", uncommitted.snapshot, reason)
        yield from Discard()
        self._uncommitted = None
        self._base = None
        self._schedule.next_snapshot = uncommitted.step

    # With no snapshots

    def _disable_snapshots(self, reason: str) -> Actions[None]:
        log.debug("no more snapshots: %s", reason)
        self._takes_snapshots = False
        self._has_lost_snapshots = True
        self.committed = None
        self._has_folder = yield from DisableSnapshots(reason)

    def _write_checkpoint(self, *, must_succeed: bool, is_last_chance: bool) -> Actions[None]:
        step = self.progress.step
        log.debug("step %d: the workers write a checkpoint", step)
        is_written = yield from WriteCheckpoint(
            self.progress, must_succeed=must_succeed, is_last_chance=is_last_chance
        )
        if is_written:
            self.last_good_step = step
            yield from SupersedeSnapshots(step)
