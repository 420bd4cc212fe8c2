"""At which steps the ranks sync, snapshot and save, and when a missing checkpoint is retried."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from elastic.snapshot.checkpoint_id import CheckpointDirStatus, CheckpointId, DueCheckpoint
from elastic.snapshot.metadata import SaveRequest

# Of the training's time. The rest of the 3% is for what cannot be timed, such as cold caches.
_SNAPSHOT_SHARE = 0.02
_SYNC_SHARE = 0.005
# A planned change is heard of only at a sync.
_MAX_SECONDS_BETWEEN_SYNCS = 0.5
_COSTS_REMEMBERED = 5
_MIN_STEP_TIME = 1e-9
_NEVER = 2**62

# In seconds. It doubles with each retry, since a write to a full disk is costly.
_FIRST_RETRY_DELAY = 1.0
_MAX_RETRY_DELAY = 300.0


class Intervals(NamedTuple):
    """What the user's flags ask for. 0 means that one is not set."""

    snapshot_steps: int = 0
    checkpoint_steps: int = 0
    checkpoint_seconds: float = 0
    milestone_steps: int = 0


class SnapshotSchedule:
    """Plans the next sync, snapshot and checkpoint from reduced costs, so all ranks agree."""

    def __init__(self, intervals: Intervals, first_step: int) -> None:
        self._intervals = intervals
        self._first_step = first_step
        self._snapshot_costs: deque[float] = deque(maxlen=_COSTS_REMEMBERED)
        self._sync_costs: deque[float] = deque(maxlen=_COSTS_REMEMBERED)
        self._last_snapshot = first_step
        # After one step, since a recovery may have left only one copy of some shards.
        self.next_sync = first_step + 1
        self.next_snapshot = first_step + 1
        self.next_checkpoint = _next_multiple(first_step, intervals.checkpoint_steps)
        self.syncs_every_step = False

    def snapshot_taken(self, step: int) -> None:
        self._last_snapshot = step

    def checkpoint_begun(self, step: int) -> None:
        self.next_checkpoint = _next_multiple(step, self._intervals.checkpoint_steps)

    def plan(
        self,
        step: int,
        *,
        step_time: float,
        snapshot_cost: float,
        sync_cost: float,
        failure_rate: float = 0,
    ) -> None:
        """Sets the next snapshot and sync after one at `step`. A cost of 0 is not yet known."""
        if snapshot_cost:
            self._snapshot_costs.append(snapshot_cost)
        if sync_cost:
            self._sync_costs.append(sync_cost)
        step_time = max(step_time, _MIN_STEP_TIME)
        self.next_snapshot = self._plan_snapshot(step_time, failure_rate)
        candidates = [
            step + self._steps_between_syncs(step, step_time),
            self.next_snapshot,
            self.next_checkpoint,
            _next_multiple(step, self._intervals.milestone_steps),
        ]
        self.next_sync = min(candidate for candidate in candidates if candidate > step)

    def _plan_snapshot(self, step_time: float, failure_rate: float) -> int:
        if self._intervals.snapshot_steps:
            return _next_multiple(self._last_snapshot, self._intervals.snapshot_steps)
        if not self._snapshot_costs:
            return _NEVER
        cost = statistics.median_low(self._snapshot_costs)
        # Young's formula: the share at which snapshots cost as much as the steps that are lost.
        best_share = math.sqrt(cost * failure_rate / 2)
        share = max(_SNAPSHOT_SHARE, best_share)
        return self._last_snapshot + math.ceil(cost / share / step_time)

    def _steps_between_syncs(self, step: int, step_time: float) -> int:
        if self.syncs_every_step or not self._sync_costs:
            return 1
        affordable = math.ceil(statistics.median_low(self._sync_costs) / _SYNC_SHARE / step_time)
        responsive = int(_MAX_SECONDS_BETWEEN_SYNCS / step_time)
        # The first steps say little about the later ones.
        measured = step - self._first_step
        return max(min(affordable, responsive, measured), 1)


def _next_multiple(step: int, every: int) -> int:
    return (step // every + 1) * every if every else _NEVER


class PendingCheckpoints:
    """The checkpoints that have fallen due, until they are seen in the folder.

    A copy or a write may fail, and the node that writes may be lost. So none of them is trusted:
    rank 0 lists the folder, and asks again for what is missing. Every rank has the same pending
    checkpoints, and every snapshot carries them over a restart.
    """

    def __init__(self, inherited: Sequence[Sequence[int]]) -> None:
        # A later state serves for an earlier one, so only the latest of each kind counts.
        self._due: dict[SaveRequest, CheckpointId] = {
            SaveRequest(kind): CheckpointId(*position) for kind, *position in inherited
        }
        # When the job was first seen with no write under way that could serve each.
        self._idle_since: dict[DueCheckpoint, float] = {}
        self._retry_at = 0.0
        self._retry_delay = _FIRST_RETRY_DELAY

    @property
    def due(self) -> frozenset[DueCheckpoint]:
        return frozenset(DueCheckpoint(kind, position) for kind, position in self._due.items())

    def to_json(self) -> list[list[int]]:
        """Returns them as `TrainingProgress.pending` has them."""
        return [[kind, *position] for kind, position in self._due.items()]

    def add(self, position: CheckpointId, *, keep: bool) -> None:
        self._due[SaveRequest.SAVE] = position
        if keep:
            self._due[SaveRequest.KEEP] = position

    def arrived(self, folder: CheckpointDirStatus) -> int:
        """Returns the kinds that the folder has, as a sum of `SaveRequest`s."""
        return sum(due.request for due in self.due & folder.found)

    def retry(self, folder: CheckpointDirStatus, now: float) -> SaveRequest:
        """Returns the highest kind that is known to be missing, if it is time to try again."""
        if now < self._retry_at:
            return SaveRequest.NONE
        missing = [
            due
            for due in self.due & folder.missing
            if folder.began > self._idle_since.get(due, math.inf)
        ]
        if not missing:
            return SaveRequest.NONE
        self._retry_at = now + self._retry_delay
        self._retry_delay = min(2 * self._retry_delay, _MAX_RETRY_DELAY)
        return max(due.request for due in missing)

    def update(self, position: CheckpointId, *, arrived: int, is_saving: bool, now: float) -> None:
        """Takes in the flags of a sync at that position."""
        self._due = {kind: due for kind, due in self._due.items() if not kind & arrived}
        if arrived and not self._due:
            self._retry_at = 0.0
            self._retry_delay = _FIRST_RETRY_DELAY
        still_due = self.due
        self._idle_since = {due: at for due, at in self._idle_since.items() if due in still_due}
        if is_saving:
            return
        for due in still_due:
            # One of this very step may not have been begun yet.
            if due.id < position:
                self._idle_since.setdefault(due, now)
