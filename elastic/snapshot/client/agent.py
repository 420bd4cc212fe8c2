"""A worker's connection to its node's agent, with a method for each request."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from elastic.errors import TrainingError
from elastic.net.rpc import AgentAddress, RpcConnection, dial_agent
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import PROTOCOL_VERSION, Inventory, PartMetadata, SnapshotId

_OTHER_RELEASE = (
    "the job's launchers and workers are of different releases of elastic-run. "
    "Install one on all nodes, and start the job again."
)


class RunIdentity(NamedTuple):
    """What the agent knows of `job.run_id`."""

    directory: str | None
    # For a folder that has no id yet.
    run_id: str
    # The id that a worker of this node has already found in the folder.
    known_id: str | None
    had_snapshot: bool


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
            raise TrainingError(_OTHER_RELEASE)
        fields["config"] = RecoveryConfig(**fields["config"])
        fields["holders"] = [AgentAddress(*holder) for holder in fields["holders"]]
        if fields["inventory"]:
            fields["inventory"] = Inventory.from_json(fields["inventory"])
        return cls(**fields)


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


class BufferGrant(NamedTuple):
    """A buffer of the agent's for a worker to write its part into."""

    # None if the agent has no memory for one.
    number: int | None
    # Its file, unless the worker has it mapped already. The caller closes it.
    fd: int | None
    # Those of the worker's mapped buffers that still exist.
    kept: list[int]


class AgentClient:
    """Methods raise `OSError`. One thread may use it at a time, and a second may `seal`."""

    def __init__(self, connection: RpcConnection) -> None:
        self._connection = connection

    @classmethod
    def connect(cls, socket_name: str) -> Self:
        return cls(dial_agent(socket_name))

    def close(self) -> None:
        self._connection.close()

    # Starting

    def run_identity(self, known_id: str | None = None) -> RunIdentity:
        """Asks for the run's id. `known_id` tells the agent which one the folder has."""
        return RunIdentity(**self._connection.ask("introduce", known_id=known_id))

    def join(self) -> NodeInfo:
        """Asks what this node holds. Raises `TrainingError` if the agent is of another release."""
        reply = self._connection.ask("join")
        if reply["dialect"] != PROTOCOL_VERSION:
            raise TrainingError(_OTHER_RELEASE)
        return NodeInfo(
            run=reply["run"],
            config=RecoveryConfig(**reply["policy"]),
            rescue_folders=reply["rescue_folders"],
            first_rank=reply["first_rank"],
            inventory=Inventory.read(reply["inventory"]),
            holders=[AgentAddress(*holder) for holder in reply["holders"]],
            had_stepped=reply["had_stepped"],
            had_snapshot=reply["had_snapshot"],
            reached=reply["reached"],
        )

    def report_restored(
        self,
        *,
        peers: Sequence[AgentAddress],
        config: RecoveryConfig,
        committed: tuple[SnapshotId, int],
        snapshot: SnapshotId | None,
        checkpoint: str | None,
        step: int | None,
        owed: tuple[SnapshotId, int] | None,
    ) -> None:
        """Says what the generation starts from: a snapshot, a checkpoint or neither.

        `committed` is the newest snapshot known to have been whole, and `owed` one that this agent
        must still write a checkpoint of. Each comes with its step.
        """
        self._connection.tell(
            "restored",
            peers=peers,
            policy=dataclasses.asdict(config),
            committed=committed,
            name=snapshot,
            step=step,
            checkpoint=checkpoint,
            owed=owed,
        )

    # The loop

    def begin_loop(self) -> None:
        """Says that this worker can now stop between steps, if it is asked to."""
        self._connection.tell("begin")

    def skip_to_loop(self, loop: int) -> None:
        """Says that the saved state belongs to that later loop, which the script must reach."""
        self._connection.tell("skip", to=loop)

    def end_loop(self, left_in: int | None = None) -> None:
        """Says that the loop is over. `left_in` is the step that `break` or an error has ended."""
        self._connection.tell("end", left_in=left_in)

    def status(self, *, wait_for_replication: bool, step_time: float, pause: float) -> AgentStatus:
        """Asks between two steps. `pause` is the seconds for which a snapshot stalls training."""
        reply = self._connection.ask(
            "status", waits=wait_for_replication, step_time=step_time, pause=pause
        )
        return AgentStatus(*reply.values())

    def wait_for_release(self, *, is_signalled: bool, all_leave: bool) -> bool:
        """Waits, after the last snapshot, until the agent lets this worker exit.

        Returns False if the worker has had a signal and the agent wants no stop.
        """
        # An exit that the agent has not asked for is a failure. It has the deadlines.
        self._connection.socket.settimeout(None)
        reply = self._connection.ask("park", is_signalled=is_signalled, all_leave=all_leave)
        return bool(reply["is_released"])

    def say(self, text: str) -> None:
        """Has the launcher print a line for the user."""
        self._connection.tell("say", text=text)

    # Snapshots

    def acquire_buffer(
        self, *, rank: int, size: int, mapped: list[int], base: SnapshotId | None
    ) -> BufferGrant:
        """Gets a buffer for this rank's next part, and gives up its last one if not committed."""
        reply = self._connection.ask("borrow", rank=rank, size=size, mapped=mapped, base=base)
        is_new = reply["buffer"] is not None and reply["buffer"] not in mapped
        fd = self._connection.receive_file() if is_new else None
        return BufferGrant(reply["buffer"], fd, reply["kept"])

    def seal(self, part: PartMetadata, receivers: Sequence[AgentAddress]) -> None:
        """Says that the buffer now holds that part, which the agent copies to `receivers`."""
        self._connection.tell("seal", label=part, receivers=receivers)

    def discard(self, rank: int) -> None:
        """Gives up this rank's part of a snapshot that is not committed."""
        self._connection.tell("discard", rank=rank)

    def commit(
        self, snapshot: SnapshotId, *, step: int, taken_at: float | None, leads: bool, to_save: bool
    ) -> None:
        """Says that every part is in place. The agent of the rank that `leads` saves it, if due."""
        self._connection.tell(
            "commit", name=snapshot, step=step, taken=taken_at, leads=leads, to_save=to_save
        )

    def hand_over(self, rank: int, snapshots: Sequence[SnapshotId], receiver: AgentAddress) -> None:
        """Moves that rank's parts of those snapshots, and of their frozen weights, and waits."""
        self._connection.ask("hand_over", rank=rank, names=snapshots, receiver=receiver)

    def report_state_size(self, state_bytes: int, nodes: int) -> None:
        """Lets the agent warn if a rescue checkpoint of that size would not fit."""
        self._connection.tell("sized", state_bytes=state_bytes, nodes=nodes)

    def report_snapshots_off(self) -> None:
        """Says that training goes on with neither snapshots nor --checkpoint-dir."""
        self._connection.tell("unkept")

    # Checkpoints

    def wait_for_saves(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the checkpoints that this agent is writing."""
        self._connection.ask("await_saves", timeout=timeout)

    def report_checkpoint(self, step: int, path: str) -> None:
        """Says that the workers have written a checkpoint themselves."""
        self._connection.tell("stored", step=step, path=path)
