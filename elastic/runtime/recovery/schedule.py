"""When the ranks next meet, and take a snapshot. Pure, so all ranks work out the same."""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from elastic.concurrency import backoff
from elastic.errors import TrainingError
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import SaveRequest
from elastic.snapshot.persist.checkpoint_dir import CheckpointId, DueCheckpoint
from elastic.snapshot.persist.run_files import CheckpointDirWatcher

# MERGED
# `step.save`, which every rank may call, or only some.


_PATIENCE = 2.0
_POLL = 0.002
# More than any number of ranks.
_GAVE_UP = 1 << 24


class SaveRequests:
    def __init__(
        self,
        store: Any,
        prefix: str,
        size: int,
        timeout: float,
        porter: CheckpointDirWatcher | None,
    ) -> None:
        self.porter = porter
        self._store = store
        self._prefix = prefix
        self._size = size
        self._timeout = timeout
        # Until a checkpoint is begun for it.
        self.wish = SaveRequest.NONE
        # This rank has once asked where others have not.
        self.was_alone = False
        # Since the last meeting.
        self._is_new = False

    def ask(self, keep: bool) -> None:
        self.wish = max(self.wish, SaveRequest.KEEP if keep else SaveRequest.SAVE)
        self._is_new = True

    def at_meeting(self, now: CheckpointId, retry: SaveRequest) -> SaveRequest:
        """This rank's vote. `retry` is for a checkpoint that has failed."""
        if self.porter and self.porter.take_request(now):
            self.ask(keep=False)
        self.wish = max(self.wish, retry)
        self._is_new = False
        return self.wish

    def calls_meeting(self, step: int) -> bool:
        """After a step at which none is due. All that have a wish get the same answer.

        A rank with no wish goes on to the next step, so the others can meet only if there is none.
        """
        if not self._is_new or self.was_alone:
            return False
        self.was_alone = self._size > 1 and not self._have_all_come(f"{self._prefix}/{step}")
        return not self.was_alone

    def _have_all_come(self, key: str) -> bool:
        """The last to come decides, or the first to give up."""
        store = self._store
        verdict = f"{key}/verdict"
        began = time.monotonic()
        if store.add(key, 1) == self._size:
            store.set(verdict, "yes")
        has_given_up = False
        while not store.check([verdict]):
            waited = time.monotonic() - began
            if waited > _PATIENCE and not has_given_up:
                has_given_up = True
                if store.add(key, _GAVE_UP) < _GAVE_UP + self._size:
                    store.set(verdict, "no")
            elif waited > self._timeout:
                raise TrainingError("step.save() got no answer from the other ranks.")
            backoff.pause(_POLL, self._size)
        return bool(store.get(verdict) == b"yes")


# MERGED
# Checkpoints that have fallen due, until they are seen in the folder.
#
# A copy or a write may fail, and the node that writes may be lost. So none of them is trusted:
# rank 0 looks, and asks again for what is missing. Every snapshot carries the list over a restart.


# In seconds, between attempts that fail. It doubles, since a write to a full disk is costly.
_FIRST_DELAY = 1.0
_LONGEST_DELAY = 300.0


class PendingCheckpoints:
    """Every rank has the same list. Only rank 0 has a porter, and votes on what has arrived."""

    def __init__(
        self, inherited: Sequence[Sequence[int]], porter: CheckpointDirWatcher | None
    ) -> None:
        self._porter = porter
        # A later state serves for an earlier one, so only the latest of each kind counts.
        self._due = {
            SaveRequest(wish): DueCheckpoint(SaveRequest(wish), CheckpointId(*stamp))
            for wish, *stamp in inherited
        }
        # When the job was first seen with no write under way that could serve each.
        self._idle_since: dict[DueCheckpoint, float] = {}
        self._retry_at = 0.0
        self._delay = _FIRST_DELAY

    @property
    def listed(self) -> list[list[int]]:
        """For `Progress.pending`."""
        return [[due.request, *due.id] for due in self._due.values()]

    def add(self, stamp: CheckpointId, keep: bool) -> None:
        for wish in [SaveRequest.SAVE, SaveRequest.KEEP] if keep else [SaveRequest.SAVE]:
            self._due[wish] = DueCheckpoint(wish, stamp)
        self._publish()

    def arrived(self) -> int:
        """The kinds that are in the folder, as a sum of `SaveRequest`es."""
        found = self._porter.status.found if self._porter else frozenset()
        return sum(due.request for due in self._due.values() if due in found)

    def to_retry(self) -> SaveRequest:
        """The highest kind that is known to be missing, when it is time for another attempt."""
        now = time.monotonic()
        if self._porter is None or now < self._retry_at:
            return SaveRequest.NONE
        look = self._porter.status
        missing = [
            due.request
            for due, idle_since in self._idle_since.items()
            if due in look.missing and look.began > idle_since
        ]
        if not missing:
            return SaveRequest.NONE
        self._retry_at = now + self._delay
        self._delay = min(2 * self._delay, _LONGEST_DELAY)
        return max(missing)

    def settle(self, now: CheckpointId, arrived: int, is_saving: bool) -> None:
        """Takes in a meeting's votes."""
        self._due = {wish: due for wish, due in self._due.items() if not wish & arrived}
        if arrived and not self._due:
            self._retry_at = 0.0
            self._delay = _FIRST_DELAY
        for due in self._due.values():
            # One of this very step may not have been begun yet.
            if not is_saving and due.id < now:
                self._idle_since.setdefault(due, time.monotonic())
        self._publish()

    def _publish(self) -> None:
        awaited = frozenset(self._due.values())
        self._idle_since = {due: at for due, at in self._idle_since.items() if due in awaited}
        if self._porter:
            self._porter.awaited = awaited


# Of the training's time. The rest of the 3% is for what cannot be timed, such as cold caches.
_SNAPSHOT_SHARE = 0.02
_MEETING_SHARE = 0.005
# A planned change is heard of only at a meeting.
_LONGEST_APART = 0.5
_NEVER = 2**62


class SnapshotSchedule:
    def __init__(self, policy: RecoveryConfig, start: int) -> None:
        self._policy = policy
        self._start = start
        self._pauses: deque[float] = deque(maxlen=5)
        self._meetings: deque[float] = deque(maxlen=5)
        self._last_snapshot = start
        # After one step, since a recovery may have left only one copy of some pieces.
        self.meeting = self.snapshot = start + 1
        self.checkpoint = _next_multiple(start, policy.checkpoint_steps)
        self.meets_always = False

    def snapshot_taken(self, step: int) -> None:
        self._last_snapshot = step

    def checkpoint_begun(self, step: int) -> None:
        self.checkpoint = _next_multiple(step, self._policy.checkpoint_steps)

    def plan(
        self, step: int, step_time: float, pause: float, meeting: float, failure_rate: float = 0
    ) -> None:
        """`pause` is what the last snapshot has cost and `meeting` the last meeting, or 0."""
        for costs, cost in ((self._pauses, pause), (self._meetings, meeting)):
            if cost:
                costs.append(cost)
        step_time = max(step_time, 1e-9)
        last = self._last_snapshot

        def steps_for(costs: deque[float], share: float) -> int:
            return math.ceil(statistics.median_low(costs) / share / step_time) if costs else 1

        if self._policy.snapshot_steps:
            self.snapshot = _next_multiple(last, self._policy.snapshot_steps)
        elif self._pauses:
            # Young's formula: the share at which snapshots cost as much as the steps that are lost.
            best = math.sqrt(statistics.median_low(self._pauses) * failure_rate / 2)
            self.snapshot = last + steps_for(self._pauses, max(_SNAPSHOT_SHARE, best))
        else:
            self.snapshot = _NEVER
        apart = min(steps_for(self._meetings, _MEETING_SHARE), int(_LONGEST_APART / step_time))
        # The first steps say little about the later ones.
        apart = 1 if self.meets_always else max(min(apart, step - self._start), 1)
        milestone = _next_multiple(step, self._policy.milestones)
        due = [step + apart, self.snapshot, self.checkpoint, milestone]
        self.meeting = min(at for at in due if at > step)


def _next_multiple(step: int, every: int) -> int:
    return (step // every + 1) * every if every else _NEVER
