"""A class for each message of `agent.proto`, with the same name and fields.

The `.proto` says which message answers which, and what raw bytes follow it.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from elastic.errors import TrainingError
from elastic.net.address import AgentAddress
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import Inventory, Location, PartMetadata, SnapshotId, SnapshotStep

# Rises when workers and agents of one release cannot work with those of the last.
PROTOCOL_VERSION = 5
OTHER_RELEASE = (
    "the job's launchers and workers are of different releases of elastic-run. "
    "Install one on all nodes, and start the job again."
)


# Replies to any request


class Done(NamedTuple):
    """The request has been carried out."""


class Refusal(NamedTuple):
    """The request will not be carried out."""

    reason: str


class Heartbeat(NamedTuple):
    """The reply is still being worked on."""


# A worker's start


class Join(NamedTuple):
    """Asks what this node holds, and has the agent open its port to other nodes."""

    protocol_version: int


@dataclass(frozen=True)
class NodeInfo:
    """What an agent tells a worker that joins. With no agent, a worker makes one up."""

    run: str
    config: RecoveryConfig
    # Where the state may go if there is no --checkpoint-dir, or if that fails.
    rescue_folders: list[str]
    first_rank: int = 0
    # None with no agent.
    inventory: Inventory | None = None
    # Agents outside the generation that may hold snapshots. Only rank 0's node is told of them.
    holders: list[AgentAddress] = field(default_factory=list)
    # In an earlier generation, of which no node need be left.
    had_stepped: bool = False
    had_snapshot: bool = False
    # The furthest loop and step so far, in one number as the progress page has them.
    reached: int = 0
    location: Location = field(default_factory=Location)

    @property
    def agent_id(self) -> str:
        return self.inventory.agent.id if self.inventory else ""

    def to_json(self) -> dict[str, Any]:
        """Encodes it for a gather among the ranks."""
        return vars(self) | {
            "protocol_version": PROTOCOL_VERSION,
            "config": dataclasses.asdict(self.config),
            "inventory": self.inventory.to_json() if self.inventory else None,
        }

    @classmethod
    def from_json(cls, encoded: dict[str, Any]) -> Self:
        """Decodes another rank's. Raises `TrainingError` if that runs another release."""
        fields = dict(encoded)
        if fields.pop("protocol_version", None) != PROTOCOL_VERSION:
            raise TrainingError(OTHER_RELEASE)
        fields["config"] = RecoveryConfig(**fields["config"])
        fields["holders"] = [AgentAddress(*holder) for holder in fields["holders"]]
        fields["location"] = Location(*fields["location"])
        if fields["inventory"]:
            fields["inventory"] = Inventory.from_json(fields["inventory"])
        return cls(**fields)


class VersionMismatch(NamedTuple):
    """The agent is of another release than the worker."""


class GetRunIdentity(NamedTuple):
    """Asks for `job.run_id`."""

    # The id that the worker has found in the folder, if it has looked.
    known_id: str | None


class RunIdentity(NamedTuple):
    """What the agent knows of `job.run_id`."""

    directory: str | None
    # For a folder that has no id yet.
    run_id: str
    # The id that a worker of this node has already found in the folder.
    known_id: str | None
    had_snapshot: bool
    # The same in every generation, and another in each launch, also of a job with a name.
    launch: str
    # Whether this node has joined after the launch's first generation.
    is_late_node: bool
    # The same in all launches for which a daemon or etcd has one record. An older agent gives none.
    record: str
    has_resume_from: bool = False


class Restored(NamedTuple):
    """What the generation starts from: a snapshot, a checkpoint or neither."""

    # The generation's agents, in the order of their ranks.
    peers: Sequence[AgentAddress]
    # The one that the job goes by, which may be another node's.
    config: RecoveryConfig
    # The newest snapshot that is known to have been whole.
    committed: SnapshotStep
    snapshot: SnapshotId | None
    checkpoint: str | None
    step: int | None
    # A snapshot that this agent must still write a checkpoint of.
    owed: SnapshotStep | None


# A worker's loop


class BeginLoop(NamedTuple):
    """The worker can now stop between steps, if it is asked to."""


class SkipToLoop(NamedTuple):
    """The saved state belongs to a later loop, which the script must reach."""

    loop: int


class EndLoop(NamedTuple):
    """The worker's loop is over."""

    # The step that `break` or an error has ended.
    left_in: int | None


class GetStatus(NamedTuple):
    """Asks, between two steps, whether to stop and how the last snapshot has fared."""

    wait_for_replication: bool
    # In seconds: of a step, and of the stall that a snapshot causes.
    step_time: float
    pause: float


class AgentStatus(NamedTuple):
    """What a worker learns from its agent between two steps. The defaults are for no agent."""

    # The workers are to stop after this step, and this node is to leave the job.
    stop: bool = False
    leaving: bool = False
    # Of this rank's last part: a copy is on its way, a copy has failed, or memory was short.
    replication_pending: bool = False
    replication_failed: bool = False
    short_of_memory: bool = False
    # A checkpoint is being written.
    saving: bool = False
    # Seconds of this node's cores that replication took.
    snapshot_cost: float = 0.0
    # Failures in a second, of those that have lately cost the job steps.
    failure_rate: float = 0.0


class WaitForRelease(NamedTuple):
    """The worker has taken its last snapshot, and waits for leave to exit."""

    is_signalled: bool
    # No node stays to hold that snapshot.
    all_leave: bool


class Release(NamedTuple):
    """Ends that wait."""

    # False if the worker has had a signal and the agent wants no stop.
    is_released: bool


class Say(NamedTuple):
    """A line for the launcher to print."""

    text: str


class Subscribe(NamedTuple):
    """Asks for the agent's pushes."""


class StopRequested(NamedTuple):
    """The workers are to stop after their step, as their next `AgentStatus` will say."""

    leaving: bool


# What an agent sends to a worker unasked.
Push = StopRequested


# A worker's snapshots


class AcquireBuffer(NamedTuple):
    """Asks for a buffer for the rank's next part, and gives up its last one if not committed."""

    rank: int
    size: int
    # The buffers that the worker has mapped already, which are cheaper for it.
    mapped: Sequence[int]
    # The snapshot that has the new one's frozen weights.
    base: SnapshotId | None


class BufferAcquired(NamedTuple):
    """The buffer to write into."""

    # None if the agent has no memory for one.
    number: int | None
    # Those of the worker's mapped buffers that still exist.
    kept: Sequence[int]


class Seal(NamedTuple):
    """The acquired buffer now holds that part, which the agent is to copy to `receivers`."""

    part: PartMetadata
    receivers: Sequence[AgentAddress]


class Discard(NamedTuple):
    """Gives up the rank's part of a snapshot that is not committed."""

    rank: int


class Commit(NamedTuple):
    """Every part of that snapshot is in place, so older ones may go."""

    snapshot: SnapshotId
    step: int
    # By the wall clock. None if it has no parts, and stands for a checkpoint of the workers' own.
    taken_at: float | None
    # From rank 0, whose agent tells the nodes that have left, and writes the checkpoint.
    leads: bool
    to_save: bool


class HandOver(NamedTuple):
    """Moves the rank's parts of those snapshots, and of their frozen weights, to another agent."""

    rank: int
    snapshots: Sequence[SnapshotId]
    receiver: AgentAddress


class StateSize(NamedTuple):
    """Lets the agent warn if a rescue checkpoint would not fit."""

    state_bytes: int
    nodes: int


class SnapshotsOff(NamedTuple):
    """Training goes on with neither snapshots nor --checkpoint-dir."""


class WaitForSaves(NamedTuple):
    """Waits for the checkpoints that the agent is writing."""

    timeout: float


class CheckpointWritten(NamedTuple):
    """A checkpoint is complete."""

    step: int
    path: str


# Reading and copying parts


class GetInventory(NamedTuple):
    """Asks what the agent holds."""


class OpenPart(NamedTuple):
    """Has the agent keep a part for as long as this connection lasts."""

    snapshot: SnapshotId
    rank: int


class PartOpened(NamedTuple):
    """Whether the agent still has that part."""

    is_here: bool


class ReadPart(NamedTuple):
    """Asks for bytes of a part that has been opened."""

    snapshot: SnapshotId
    rank: int
    # Counted from the first byte that the agent holds.
    start: int
    size: int


class CopyPart(NamedTuple):
    """Offers a part, or a copy of one, to another agent."""

    part: PartMetadata
    # The sender's, so that the receiver can first free what is older.
    committed: SnapshotStep


class CopyAccepted(NamedTuple):
    """Whether the receiver can take the part."""

    has_memory: bool


class Superseded(NamedTuple):
    """Tells an agent outside the generation that its older parts are no longer needed."""

    committed: SnapshotStep


# Checkpoints


class SaveLast(NamedTuple):
    """Asks, on a node's way out, for a checkpoint of that snapshot."""

    snapshot: SnapshotId


class SaveOutcome(NamedTuple):
    """Why that checkpoint is missing, or an empty error."""

    error: str


class SaveEnded(NamedTuple):
    """Tells the other agents that they need keep no parts for that checkpoint."""

    snapshot: SnapshotId
    is_stored: bool
    # How long the last checkpoint took.
    seconds: float


class WriteShare(NamedTuple):
    """Asks an agent to write those ranks' files of a checkpoint that another has begun."""

    snapshot: SnapshotId
    ranks: Sequence[int]
    # The fields of the `StagedCheckpoint`. `target` only chooses among the agent's own folders.
    target: str
    token: str
    is_staged: bool
    # Of the agents that have what goes into the files.
    inventories: Sequence[Inventory]


class RescueRequest(NamedTuple):
    """Asks for a rescue checkpoint, unless the job may go on and has its state without `asker`."""

    snapshot: SnapshotId
    asker: str
    is_over: bool
    # Of the agents that have tried before.
    errors: Sequence[str] = ()


class Rescue(NamedTuple):
    """A rescue checkpoint that has been written."""

    step: int
    # Of the checkpoint, on that machine.
    path: str
    host: str


class RescueOutcome(NamedTuple):
    """What an agent's rescues have come to."""

    # The newest snapshot that has been written, or that no node is left to try.
    tried: SnapshotId
    latest: Rescue | None
    error: str


# The agent's child processes


class RescueTerms(NamedTuple):
    """Makes a checkpoint a rescue."""

    # Where it may go, the best first.
    folders: Sequence[str]
    is_over: bool
    # In seconds, until the agent must exit.
    time_left: float
    run_id: str


class WriterTask(NamedTuple):
    """What a checkpoint writer is to do: a whole checkpoint, a `share` of one, or a `rescue`."""

    agent_socket: str
    # From `Security.dump`.
    security: bytes
    directory: str
    keep: int
    # Only its owner may read the files.
    is_private: bool
    snapshot: SnapshotId
    share: WriteShare | None = None
    rescue: RescueTerms | None = None


class RankFile(NamedTuple):
    """One rank's file in a checkpoint."""

    rank: int
    size: int
    checksum: str


class WriterResult(NamedTuple):
    """What a checkpoint writer has done. With every field unset, there was nothing to write."""

    error: str | None = None
    # The error is that its storage hung.
    has_stalled: bool = False
    written: CheckpointWritten | None = None
    # Of a share.
    files: Sequence[RankFile] = ()
    # The nodes that stay hold the state, without these agents.
    is_rescue_needless: bool = False
    leaving_agents: Sequence[str] = ()


class HoldClaim(NamedTuple):
    """Has a child keep that run's claim on --checkpoint-dir."""

    directory: str
    run: str


# fmt: off
Message = (
    Done | Refusal | Heartbeat
    | Join | NodeInfo | VersionMismatch | GetRunIdentity | RunIdentity | Restored
    | BeginLoop | SkipToLoop | EndLoop | GetStatus | AgentStatus | WaitForRelease | Release | Say
    | Subscribe | StopRequested
    | AcquireBuffer | BufferAcquired | Seal | Discard | Commit | HandOver | StateSize
    | SnapshotsOff | WaitForSaves | CheckpointWritten
    | GetInventory | Inventory | OpenPart | PartOpened | ReadPart | CopyPart | CopyAccepted
    | Superseded | SaveLast | SaveOutcome | SaveEnded | WriteShare | RescueRequest | RescueOutcome
    | WriterTask | WriterResult | HoldClaim
)
# fmt: on
