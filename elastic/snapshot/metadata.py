"""What is known of a snapshot without opening it."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from elastic.net.address import AgentAddress


class SnapshotId(NamedTuple):
    """Names a snapshot. A later snapshot has a greater one."""

    generation: int
    number: int


NO_SNAPSHOT = SnapshotId(0, 0)


class SnapshotStep(NamedTuple):
    """A snapshot, and how many steps it had done."""

    snapshot: SnapshotId
    step: int


class Location(NamedTuple):
    """Where a node runs. Nodes that share either of the two may be lost together."""

    machine: str = ""
    # A rack or an availability zone. Empty if it is not known.
    zone: str = ""


class SaveRequest(enum.IntEnum):
    """A request for a checkpoint of one step, and of no other. `KEEP` is never pruned."""

    NONE = 0
    SAVE = 1
    KEEP = 2


class Finish(enum.IntEnum):
    """Whether a loop is over."""

    NOT_YET = 0
    # By `break` or by reaching its total. A later launch may train on.
    FOR_LAUNCH = 1
    # By `step.stop()`.
    FOR_GOOD = 2


class Boundary(NamedTuple):
    """The state with which a loop ended or an epoch began. A restart gives it to the code there."""

    loop: int
    # Its name in the folder. None once only `numbers` are kept.
    checkpoint: str | None
    snapshot: SnapshotId | None
    # The numbers in the state's own dict, encoded.
    numbers: dict[str, Any]
    # Otherwise it is kept only until the next boundary.
    is_lasting: bool = False

    @classmethod
    def read(cls, fields: Sequence[Any]) -> "Boundary":
        """Rebuilds one from the list that JSON has made of it."""
        boundary = cls(*fields)
        snapshot = SnapshotId(*boundary.snapshot) if boundary.snapshot else None
        return boundary._replace(snapshot=snapshot)


class TrainingProgress(NamedTuple):
    """How far a state has been trained, and by whom.

    Checkpoints store most of these fields under their names, so those must not change.
    """

    run: str
    generation: int
    # The global generation: counted on from earlier runs in the same checkpoint folder.
    era: int
    # Which of the script's loops, from 0.
    loop: int
    # How many steps are done.
    step: int
    # The fields of its `GlobalBatchSampler`, if it has data.
    order: dict[str, Any] | None
    # Seconds of training since the last checkpoint, so that restarts do not put the next off.
    unsaved: float = 0.0
    # The ranges of batches that the steps have left out.
    skipped: Sequence[Sequence[int]] = ()
    # The `--resume-from` that has been obeyed.
    resumed_from: str | None = None
    # `FiniteChecker.exempt`, and None in a checkpoint that does not say.
    exempt: Sequence[int] | None = None
    # The name of the frozen weights.
    frozen: str | None = None
    save_request: int = SaveRequest.NONE
    # The configs of the state's PEFT models, which only `elastic-ckpt` reads.
    peft: Sequence[dict[str, Any]] = ()
    # The checkpoints that have fallen due and are not yet known to be written: each a
    # `SaveRequest` and the fields of a `CheckpointId`.
    pending: Sequence[Sequence[int]] = ()
    # What `job.steps` was given.
    total: int | None = None
    finish: int = Finish.NOT_YET
    # In `job.epochs`: how many are done, and how many steps those had.
    epoch: int | None = None
    epoch_start: int = 0
    # Each a `Boundary`, in the script's order.
    boundaries: Sequence[Sequence[Any]] = ()
    # A boundary's state that has been snapshotted again, so its name says nothing of its age.
    is_boundary_copy: bool = False
    # The file name or module of the script, and None in a checkpoint that does not say.
    script: str | None = None
    # In `job.epochs`, the `EpochLength` of the latest `job.steps`.
    epoch_length: Sequence[Any] = ()

    @property
    def kept_boundaries(self) -> list[Boundary]:
        """Those of which the whole state is kept."""
        boundaries = map(Boundary.read, self.boundaries)
        return [boundary for boundary in boundaries if boundary.checkpoint]

    @property
    def position(self) -> tuple[int, int]:
        """The loop and the step."""
        return self.loop, self.step


class PartMetadata(NamedTuple):
    """Describes one rank's part of a snapshot.

    A part is one buffer. End to end it holds the plan, the shards that enough nodes have, the
    under-replicated shards, the plain values and the random generators.
    """

    snapshot: SnapshotId
    rank: int
    progress: TrainingProgress
    plan_size: int
    # From this offset on is what too few nodes hold, which is all that another node's copy has.
    under_replicated_at: int
    values_at: int
    generators_at: int
    size: int
    # A checkpoint is to be written from it.
    to_save: bool
    is_copy: bool = False
    # The snapshot that has the frozen weights. That one names itself.
    base: SnapshotId | None = None

    @property
    def is_base(self) -> bool:
        """Whether its snapshot holds only frozen weights, for other snapshots to refer to."""
        return self.base == self.snapshot

    @property
    def is_resumable(self) -> bool:
        """Whether it is of a snapshot that a job may go on from."""
        return not (self.is_base or self.progress.is_boundary_copy)

    @property
    def first_byte(self) -> int:
        """The offset, in the whole part, at which the buffer begins."""
        return self.under_replicated_at if self.is_copy else 0


class Inventory(NamedTuple):
    """What one agent holds."""

    agent: AgentAddress
    parts: list[PartMetadata]
    # The newest snapshot that it knows to have been whole, and how many steps that had done.
    committed: SnapshotId
    committed_step: int
    # The agent is on its way out, so nobody may count on what it holds.
    is_leaving: bool = False

    def to_json(self) -> list[Any]:
        """Encodes it for every rank of a job to read, with what parts have in common only once."""
        shared: dict[SnapshotId, PartMetadata] = {}
        rows: dict[SnapshotId, list[list[Any]]] = {}
        for part in sorted(self.parts, key=lambda part: part.is_copy):
            shared.setdefault(part.snapshot, part)
            row = [getattr(part, name) for name in _FIELDS_OF_EACH_PART]
            rows.setdefault(part.snapshot, []).append(row)
        snapshots = [
            [snapshot, part.progress, part.base, rows[snapshot]]
            for snapshot, part in shared.items()
        ]
        return [self.agent, snapshots, self.committed, self.committed_step]

    @classmethod
    def from_json(cls, encoded: Sequence[Any]) -> "Inventory":
        """Decodes what `to_json` has returned."""
        agent, snapshots, committed, committed_step = encoded
        parts = []
        for snapshot, progress, base, rows in snapshots:
            snapshot = SnapshotId(*snapshot)
            progress = TrainingProgress(*progress)
            base = SnapshotId(*base) if base else None
            # By position, since a large job has hundreds of thousands.
            for rank, *rest in rows:
                parts.append(PartMetadata._make([snapshot, rank, progress, *rest, base]))
        return cls(AgentAddress(*agent), parts, SnapshotId(*committed), committed_step)


_FIELDS_OF_EACH_PART = [
    name for name in PartMetadata._fields if name not in ("snapshot", "progress", "base")
]
