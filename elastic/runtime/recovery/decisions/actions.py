"""What the state machine asks its driver to do, and what the driver answers."""

import enum
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from elastic.snapshot.checkpoint_id import CheckpointDirStatus, CheckpointId
from elastic.snapshot.metadata import SnapshotId, TrainingProgress

_Result = TypeVar("_Result")

# The state machine's answer to an event. It yields actions, and is sent the result of each.
Actions = Generator["Action[Any]", Any, _Result]


class Outcome(enum.Enum):
    """What the workers do after a step."""

    CONTINUE = enum.auto()
    # For a planned change, or a SIGTERM.
    STOP = enum.auto()
    # Another job has taken --checkpoint-dir.
    DISPLACED = enum.auto()


class StepSyncFlags(NamedTuple):
    """What a rank brings to a step sync. One all-reduce gives all ranks the maximum of each."""

    # The workers are to stop.
    stop: float = 0
    # A node is to leave the job.
    leaving: float = 0
    # Another job has taken --checkpoint-dir. Only rank 0 knows.
    displaced: float = 0

    # The last snapshot is still being checked, or copied to another node.
    in_flight: float = 0
    replication_failed: float = 0
    short_of_memory: float = 0
    not_finite: float = 0
    # Its frozen weights have turned out to be changed, or others changed while they were copied.
    stale: float = 0

    # The state has another structure than the placement plan.
    structure_changed: float = 0
    # It has gradients that no optimizer has stepped with yet.
    has_gradients: float = 0
    has_frozen: float = 0
    frozen_changed: float = 0

    # A `SaveRequest`.
    save_request: float = 0
    # A rank has once called `step.save()` where others have not.
    lone_request: float = 0
    # A checkpoint is being written.
    saving: float = 0
    # The time of --checkpoint-every has passed.
    overdue: float = 0
    # The pending checkpoints that rank 0 has seen in the folder, as a sum of `SaveRequest`s.
    arrived: float = 0

    # In seconds.
    step_time: float = 0
    snapshot_cost: float = 0
    # Negated to get the minimum, which is that of the rank that came last and did not wait.
    negated_sync_cost: float = 0
    # Failures per second, of those that have lately cost the job steps.
    failure_rate: float = 0


class Action(Generic[_Result]):
    """Something for the driver to do: `result = yield from SomeAction(...)`."""

    def __iter__(self) -> Actions[_Result]:
        result: _Result = yield self
        return result


# What a rank does alone


@dataclass
class ReadClock(Action[float]):
    """Returns monotonic seconds."""


class Observation(NamedTuple):
    # All but those that the state machine knows itself.
    flags: StepSyncFlags
    # Only on rank 0: the latest listing of --checkpoint-dir, and whether it has a new `SAVE`.
    folder: CheckpointDirStatus | None = None
    has_save_file: bool = False


@dataclass
class Observe(Action[Observation]):
    """Asks this rank's agent how things stand."""

    position: CheckpointId
    step_time: float
    has_uncommitted: bool
    # Until the last snapshot has been checked and replicated.
    wait: bool
    # Also walks the state, as `TakeSnapshot` needs, unless a snapshot is still in flight.
    inspect_state: bool
    # Hashes all frozen weights at once, instead of beside the training.
    hash_all: bool


@dataclass
class Commit(Action[None]):
    """Tells the agent that a snapshot is whole, which frees older ones."""

    snapshot: SnapshotId
    step: int
    # The agents then write a checkpoint from it.
    to_save: bool


@dataclass
class Discard(Action[None]):
    """Frees this rank's part of the uncommitted snapshot."""


@dataclass
class SupersedeSnapshots(Action[None]):
    """Frees all snapshots, which a newer checkpoint has made useless."""

    step: int


@dataclass
class WaitForSaves(Action[None]):
    """Waits until this rank's agent writes no checkpoint, or for that many seconds."""

    timeout: float


@dataclass
class Warn(Action[None]):
    """Tells the user, once."""

    text: str


@dataclass
class RequestSync(Action[bool]):
    """Returns whether all ranks want a sync after this step. All that ask get the same answer."""

    step: int


# What all ranks do together


@dataclass
class AllReduce(Action[StepSyncFlags]):
    """Returns the maximum of each flag over all ranks."""

    flags: StepSyncFlags


class SnapshotTaken(NamedTuple):
    snapshot: SnapshotId
    # The snapshot that has its frozen weights.
    base: SnapshotId | None


@dataclass
class TakeSnapshot(Action[SnapshotTaken]):
    """Copies the state that was last inspected to the agent, which replicates it meanwhile."""

    progress: TrainingProgress
    # Of the sync that inspected it.
    flags: StepSyncFlags
    # Frozen weights that need not be copied again.
    base: SnapshotId | None
    to_save: bool
    # It cannot be taken again. So all frozen weights have just been hashed, all replicas are to
    # be, and training's work on a device waits for the copy.
    is_hashed: bool


@dataclass
class HandOver(Action[None]):
    """Moves those earlier snapshots from the nodes that are leaving to nodes that stay."""

    snapshots: list[SnapshotId]


@dataclass
class DisableSnapshots(Action[bool]):
    """Tells the user why. Returns whether the workers have a folder to write to instead."""

    reason: str


@dataclass
class WriteCheckpoint(Action[bool]):
    """Has the workers write a checkpoint themselves. Returns whether they have written one."""

    progress: TrainingProgress
    # A failure then ends the job. Otherwise it is only reported.
    must_succeed: bool
    # No later checkpoint can follow, so after a failure the state goes to a rescue folder.
    is_last_chance: bool


@dataclass
class RefuseNotFinite(Action[None]):
    """Ends the job with an error that names the last snapshot's tensors with NaN or inf."""

    step: int
