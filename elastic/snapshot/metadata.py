"""What is known of a snapshot without opening it. All of it travels as JSON."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from elastic.net.rpc import AgentAddress

# Rises when workers and agents of one release cannot work with those of the last.
PROTOCOL_VERSION = 3


class SnapshotId(NamedTuple):
    """A later snapshot has a greater one."""

    generation: int
    number: int


NO_SNAPSHOT = SnapshotId(0, 0)


class SaveRequest(enum.IntEnum):
    """For a checkpoint of one step, and of no other."""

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
        boundary = cls(*fields)
        return boundary._replace(snapshot=boundary.snapshot and SnapshotId(*boundary.snapshot))


class TrainingProgress(NamedTuple):
    """How far a state has been trained, and by whom."""

    run: str
    generation: int
    # The generation, counted on from earlier runs in the same checkpoint folder.
    era: int
    # Which of the script's loops, from 0.
    loop: int
    # How many steps are done.
    step: int
    # The fields of its `Order`, if it has data.
    order: dict[str, Any] | None
    # Seconds of training since the last checkpoint, so that restarts do not put the next off.
    unsaved: float = 0.0
    # The ranges of batches that the steps have left out.
    skipped: Sequence[Sequence[int]] = ()
    # The `--resume-from` that has been obeyed.
    resumed_from: str | None = None
    # `Guard.exempt`, and None in a checkpoint that does not say.
    exempt: Sequence[int] | None = None
    # The name of the frozen weights.
    frozen: str | None = None
    save_request: int = SaveRequest.NONE
    # The configs of the state's PEFT models, which only `elastic-ckpt` reads.
    peft: Sequence[dict[str, Any]] = ()
    # The checkpoints that have fallen due and are not yet known to be written: a wish and a stamp.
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
        boundaries = map(Boundary.read, self.boundaries)
        return [boundary for boundary in boundaries if boundary.checkpoint]

    @property
    def position(self) -> tuple[int, int]:
        return self.loop, self.step


class PartMetadata(NamedTuple):
    """One rank's part of a snapshot: the plan, tensors, values and generators, end to end."""

    snapshot: SnapshotId
    rank: int
    progress: TrainingProgress
    plan_size: int
    # From here on is what too few nodes hold, which is all that a peer's copy has.
    scarce_at: int
    values_at: int
    generators_at: int
    size: int
    # A checkpoint is to be written from it.
    to_save: bool
    is_copy: bool = False
    # The snapshot that has the frozen weights. That one names itself.
    base: SnapshotId | None = None

    @classmethod
    def read(cls, fields: list[Any]) -> "PartMetadata":
        name, rank, progress, *rest, base = fields
        label = cls(SnapshotId(*name), rank, TrainingProgress(*progress), *rest)
        return label._replace(base=base and SnapshotId(*base))

    @property
    def is_base(self) -> bool:
        return self.base == self.snapshot

    @property
    def is_resumable(self) -> bool:
        """Whether it is of a snapshot that a job may go on from."""
        return not (self.is_base or self.progress.is_boundary_copy)

    @property
    def origin(self) -> int:
        """The offset of its first byte."""
        return self.scarce_at if self.is_copy else 0


class Inventory(NamedTuple):
    agent: AgentAddress
    parts: list[PartMetadata]
    # The newest snapshot that it knows to have been whole, and how many steps that had done.
    committed: SnapshotId
    committed_step: int
    # The agent is on its way out, so nobody may count on what it holds.
    is_leaving: bool = False

    @classmethod
    def read(cls, fields: list[Any]) -> "Inventory":
        labels = [PartMetadata.read(label) for label in fields[1]]
        return cls(AgentAddress(*fields[0]), labels, SnapshotId(*fields[2]), *fields[3:])

    def to_json(self) -> list[Any]:
        """For every rank of a job to read. What a snapshot's parts have in common is there once."""
        snapshots: dict[SnapshotId, list[Any]] = {}
        for it in sorted(self.parts, key=lambda it: it.is_copy):
            shared = snapshots.setdefault(it.snapshot, [it.snapshot, it.progress, it.base, []])
            shared[-1].append([it.rank, *it[3:-1]])
        return [self.agent, list(snapshots.values()), self.committed, self.committed_step]

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Inventory":
        labels = []
        for name, progress, base, parts in fields[1]:
            name = SnapshotId(*name)
            progress = TrainingProgress(*progress)
            base = base and SnapshotId(*base)
            labels += [
                PartMetadata._make([name, rank, progress, *rest, base]) for rank, *rest in parts
            ]
        return cls(AgentAddress(*fields[0]), labels, SnapshotId(*fields[2]), fields[3])
