"""Defines what a node and the coordinator tell each other. `protos/` mirrors it field by field.

Each side sends its whole state whenever it changes: a node its `Status`, the coordinator a
`Directive`. So a lost connection loses nothing, and the first message on a new one catches up.
Only a `JobEvent` for an event log, and the ports that Paddle needs, grow with the number of nodes.

`JobSpec`, `JobState` and all that they hold are also stored, as JSON, so their fields keep their
names. In those names a *seat* is a group rank, and a node that is *set aside* is in quarantine.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from elastic import tracebacks

PROTOCOL_VERSION = 2
# The nodes of `elastic-run --check`. Only the first needs to hear who the others are.
CHECK_ROLE = "elastic-check"


def wire_text(text: str) -> str:
    """Escapes the bytes that are not UTF-8 in an argument or a file name, as protobuf requires."""
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class Size:
    """The value of `--nnodes`."""

    min_nodes: int
    max_nodes: int
    # In ascending order. Empty if every number from the least to the most will do.
    node_counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, counts: Iterable[int]) -> Self:
        """Makes a size from a list. One with no gaps equals its range, so either may be written."""
        ordered = tuple(sorted(set(counts)))
        has_gaps = len(ordered) <= ordered[-1] - ordered[0]
        return cls(ordered[0], ordered[-1], ordered if has_gaps else ())

    @property
    def counts(self) -> Sequence[int]:
        return self.node_counts or range(self.min_nodes, self.max_nodes + 1)

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The allowed counts, as pairs of the least and the most."""
        return [(count, count) for count in self.node_counts] or [(self.min_nodes, self.max_nodes)]

    def __str__(self) -> str:
        return ",".join(map(str, self.node_counts)) or f"{self.min_nodes}:{self.max_nodes}"


@dataclass(frozen=True)
class JobSpec:
    """The settings on which all nodes of a job must agree. Times are in seconds."""

    min_nodes: int
    max_nodes: int
    mesh: str = "dp=auto"
    max_restarts: int = 0
    grow_interval: float = 0.0
    last_call_timeout: float = 2.0
    heartbeat_timeout: float = 5.0
    grace_period: float = 600.0
    healthy_period: float = 600.0
    # Failures in a row on one node after which it is set aside; 0 for never.
    set_aside_after: int = 2
    # As in `Size`.
    node_counts: tuple[int, ...] = ()

    @property
    def size(self) -> Size:
        return Size(self.min_nodes, self.max_nodes, self.node_counts)

    def with_size(self, size: Size) -> Self:
        return replace(
            self, min_nodes=size.min_nodes, max_nodes=size.max_nodes, node_counts=size.node_counts
        )

    @property
    def heartbeat_interval(self) -> float:
        return min(self.heartbeat_timeout / 5, 5.0)

    @property
    def unattended_limit(self) -> float:
        """How long workers may run on after the coordinator's last word."""
        return max(self.grace_period, 2 * self.heartbeat_timeout)


@dataclass(frozen=True)
class NodeInfo:
    """What does not change about a node."""

    id: str
    name: str
    workers: int
    address: str
    # Where this node found the coordinator, which is how it can reach that machine.
    endpoint_address: str
    role: str = "default"
    node_rank: int | None = None
    node_rank_is_exclusive: bool = False
    wants_events: bool = False
    # A digest, if nothing else tells this node from one of another job with the same script.
    arguments: str = ""
    # Where the other launchers watch it, or 0 if the embedded coordinator cannot move to it.
    peer_port: int = 0
    # It has a `--checkpoint-dir`, which may serve as the witness.
    has_witness: bool = False


@dataclass(frozen=True)
class StoreAddress:
    """Where a generation's workers meet. Unless an agent serves it, rank 0 must."""

    address: str
    port: int
    served: bool


@dataclass(frozen=True)
class Generation:
    """One start of the job's workers, on a fixed set of nodes."""

    number: int
    # Its id. Unique across coordinators, which numbers are not when every node is replaced.
    ticket: str
    nodes: int
    world_size: int
    mesh: str
    store: StoreAddress
    restart_count: int
    # Why it was started.
    reason: str
    # The number with which the job was last launched anew, after all its nodes had gone, or 0.
    relaunched_at: int = 0


@dataclass(frozen=True)
class NodeAssignment:
    """One node's ranks in a generation."""

    group_rank: int
    first_rank: int
    role_first_rank: int
    role_world_size: int
    address: str
    # The node came with this size, so it is the first to go if the size is given up.
    newcomer: bool = False


class NodeFault(enum.Enum):
    """Why no worker can train on a node, whatever the script does."""

    # It should have a device, and has none that works.
    DEVICE = 1
    # Its device, back end or versions differ from the job's.
    MISMATCH = 2


@dataclass(frozen=True)
class Failure:
    """A worker that has exited with an error, or was killed."""

    node: str
    rank: int
    local_rank: int
    pid: int
    # Negative for a signal, as in `subprocess`.
    exit_code: int
    out_of_memory: bool
    traceback: str
    time: float
    # It reads like a broken connection, so its cause is probably on another rank.
    secondary: bool
    # Where and how it hung, if it was killed for that.
    hang: str = ""
    # A restart would fail alike. In place of a traceback it has a message for the user.
    lasting: bool = False
    # Its exit code asks to be started again, so it is no failure of the script's.
    asks_restart: bool = False
    # It is lasting because no state can be restored, which a smaller size would not change.
    state_lost: bool = False
    # It is lasting on this node only.
    node_fault: NodeFault | None = None

    def order(self) -> tuple[bool, bool, bool, float, int]:
        """Returns a key by which the likeliest first cause sorts first."""
        return not self.node_fault, not self.hang, self.secondary, self.time, self.rank

    def headline(self) -> str:
        """Returns the error's type and message in one line, or "" if the worker has left none."""
        if self.hang:
            return tracebacks.hang_headline(self.hang, self.traceback)
        if self.lasting:
            kind = "StateLostError" if self.state_lost else "TrainingError"
            if self.node_fault:
                kind = "DeviceError" if self.node_fault is NodeFault.DEVICE else "MismatchError"
            return tracebacks.headline(f"{kind}: {self.traceback}")
        return tracebacks.error_headline(self.traceback)


class Urgency(enum.Enum):
    # The workers may finish their step.
    PLANNED = 1
    # A peer is gone, so no step can finish.
    BROKEN = 2


@dataclass(frozen=True)
class Halt:
    """Why a generation's workers must stop."""

    reason: str
    urgency: Urgency
    # A change of membership, which does not spend a restart.
    blameless: bool


STOP_ORDER = Halt("an operator stopped the job", Urgency.PLANNED, blameless=True)


class Outcome(enum.Enum):
    FINISHED = 1
    FAILED = 2
    STOPPED = 3


@dataclass(frozen=True)
class FailedSize:
    """World sizes that the job has given up."""

    min_workers: int
    max_workers: int
    # The ids of nodes that may be the real cause. Without them the size may be tried again.
    suspects: tuple[str, ...]
    # One line, with the error.
    reason: str

    def covers(self, world_size: int) -> bool:
        return self.min_workers <= world_size <= self.max_workers


@dataclass(frozen=True)
class SizeHistory:
    """What the job knows of the sizes on which its script runs."""

    # The last size on which it has trained, or else its first. Any other is on trial.
    healthy_nodes: int = 0
    healthy_workers: int = 0
    # The last world size that ended for another reason than a failure.
    last_workers: int = 0
    # The size on trial, the failures that count against it, and the restarts spent on it.
    trial_workers: int = 0
    trial_failures: int = 0
    trial_restarts: int = 0
    given_up: tuple[FailedSize, ...] = ()
    given_up_in_a_row: int = 0
    # World sizes on which it has trained. If one is given up, it gets another trial.
    trained_workers: tuple[int, ...] = ()


@dataclass(frozen=True)
class QuarantineEntry:
    """A node that is set aside, because it has a fault, or kept failing while no other did."""

    node_id: str
    reason: str
    # Of the generation that it broke last. The node answers with this when it is fit to return.
    ticket: str
    # With one, it would fail again for certain, so a job that is short of nodes leaves it out too.
    fault: NodeFault | None = None


@dataclass(frozen=True)
class Quarantine:
    """The nodes that are set aside, and the one that may be next."""

    # The node of the latest failures, and how many in a row were its alone.
    node_id: str = ""
    strikes: int = 0
    set_aside: tuple[QuarantineEntry, ...] = ()


@dataclass(frozen=True)
class GoodputTotals:
    """A job's training so far."""

    # Unix time at which the workers of its first step started.
    began: float
    # Steps finished, which is the index of the next.
    step: int
    # Seconds in those steps, without any that were lost and repeated.
    kept: float
    step_time: float


@dataclass(frozen=True)
class Peer:
    """A launcher that the others watch, and ask for the coordinator."""

    id: str
    name: str
    address: str
    port: int
    # Of a voter.
    group_rank: int = 0


@dataclass(frozen=True)
class VoterSet:
    """The members of a generation, or of a proposed one, whose votes any later one needs."""

    number: int
    ticket: str
    # A tie goes to the side of the first that is not gone.
    voters: tuple[Peer, ...]
    # If not, it may still have started without our knowing.
    started: bool = False
    # The ids of nodes that are proved to have exited, and whose every vote is known.
    gone: tuple[str, ...] = ()
    # Once all voters are gone, the first of these that is not gone decides alone. They are other
    # peers in the newest record that a voter held as it exited, and that record's version.
    alternates: tuple[Peer, ...] = ()
    alternates_version: int = 0


@dataclass(frozen=True)
class JobState:
    """The job so far. Every node keeps a copy, from which a new coordinator carries on."""

    # Names this run of the job, from its first coordinator until its outcome.
    run: str
    # Goes up with each change.
    version: int = 0
    generation: Generation | None = None
    halt: Halt | None = None
    # The generation has stopped everywhere, and its blame is counted.
    settled: bool = False
    outcome: Outcome | None = None
    restarts_spent: int = 0
    # Since the last failure.
    healthy_seconds: float = 0.0
    # The node that hosts the coordinator, and its group rank. The daemon has none.
    host_id: str = ""
    host_name: str = ""
    host_seat: int | None = None
    # The group ranks of the members that are lost.
    gone_seats: tuple[int, ...] = ()
    # Of the members that may not be there to say so themselves, those whose workers exited 0.
    finished_seats: tuple[int, ...] = ()
    # A member is known to have stopped, so the others cannot be training.
    some_stopped: bool = False
    # The coordinator that wrote this version.
    coordinator: str = ""
    suspects: Quarantine = Quarantine()
    # An operator's orders.
    resized: Size | None = None
    stop_ordered: bool = False
    # The host cannot form a generation from the nodes that reach it.
    short_of_nodes: bool = False
    # The workers of every member but this one have exited 0.
    last_unfinished_seat: int | None = None
    # Of the generations before this one, or of all once there is an outcome.
    tally: GoodputTotals | None = None
    # So the job must never begin at step 0 again, even when all its members are new.
    has_snapshot: bool = False
    sizes: SizeHistory = SizeHistory()
    # With no size left: the seconds since the halt, roughly, so that a new coordinator does not
    # begin the wait for their retry anew.
    retry_waited: int = 0
    # Only of an embedded coordinator that may move: see `coordinator/quorum.py`.
    voter_sets: tuple[VoterSet, ...] = ()
    # A few of the nodes that are no voters.
    spares: tuple[Peer, ...] = ()


@dataclass(frozen=True)
class Proposal:
    """A generation that starts once every member has acknowledged it."""

    number: int
    ticket: str
    assignment: NodeAssignment

    @property
    def opens_store(self) -> bool:
        return self.assignment.group_rank == 0


@dataclass(frozen=True)
class ProposalAck:
    """A node's promise to take part in a proposed generation."""

    number: int
    ticket: str
    # A coordinator may commit the generation and die before it tells anyone.
    assignment: NodeAssignment
    store: StoreAddress | None
    # Of its workers, which have one each. With it, the node asks for those of all members.
    first_port: int = 0


@dataclass(frozen=True)
class Ballot:
    """Asks a voter to agree to a proposed generation, of which it need not be a member."""

    ticket: str
    # Some voters are silent, so this one must get the witness's vote too.
    asks_witness: bool = False
    # The tickets of the voter sets in which the witness has to stand in for a majority.
    outvoted_in: tuple[str, ...] = ()
    # How many members of the last generation are gone.
    lost_members: int = 0


@dataclass(frozen=True)
class Vote:
    """A voter's answer, which also says that its workers have stopped."""

    ticket: str
    # Why the witness has not agreed.
    refusal: str = ""


class ExitProgress(enum.Enum):
    """How many of a node's workers have exited 0."""

    RUNNING = 1
    SOME_SUCCEEDED = 2
    ALL_SUCCEEDED = 3


@dataclass(frozen=True)
class WorkerGroupStatus:
    """A node's workers in the last generation of which it was a member."""

    ticket: str
    assignment: NodeAssignment
    progress: ExitProgress = ExitProgress.RUNNING
    failures: tuple[Failure, ...] = ()
    stopped: bool = False


@dataclass(frozen=True)
class SnapshotHolder:
    """Where a launcher serves its snapshots. Only who knows the id is let in."""

    id: str
    address: str
    port: int


@dataclass(frozen=True)
class Status:
    """A node's whole state."""

    # It can start workers.
    warm: bool = False
    # Why the node is on its way out, if it is.
    leaving: str = ""
    # The last proposal that it has acknowledged.
    ack: ProposalAck | None = None
    worker_group: WorkerGroupStatus | None = None
    # The `QuarantineEntry` whose cool-down and health command it has passed.
    cleared: str = ""
    # How its health command failed.
    unhealthy: str = ""
    has_snapshot: bool = False
    # Once it has held a part of a snapshot.
    holder: SnapshotHolder | None = None
    vote: Vote | None = None
    # What it has learnt from peers that have exited and from the witness, and its record lacks.
    voter_sets: tuple[VoterSet, ...] = ()
    # It has seen this run go on, or has voted in it. If not, it only follows its coordinator.
    has_taken_part: bool = False


@dataclass(frozen=True)
class Hello:
    """The first message on a node's stream."""

    protocol_version: int
    job: str
    spec: JobSpec
    node: NodeInfo
    # Counts this node's connections, so that a late hello cannot replace a newer one.
    session: int
    status: Status
    record: JobState | None
    # From a node that has just taken over the coordinator: the ids of the peers that are lost.
    unreachable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wait:
    """Why a node runs no workers for now."""

    reason: str
    # Only a job that cannot start for lack of nodes runs down the join timeout.
    short_of_nodes: bool = False
    # The job may be going on elsewhere, so no number of new nodes would end the wait.
    lacks_quorum: bool = False


@dataclass(frozen=True)
class HangVerdict:
    """The job is waiting for this rank of the node's, unless it has moved since."""

    rank: int
    moves: int
    # What another rank is doing meanwhile.
    witness: str


@dataclass(frozen=True)
class Directive:
    """All that the coordinator has to say to one node."""

    record: JobState
    assignment: NodeAssignment | None = None
    proposal: Proposal | None = None
    wait: Wait | None = None
    drain: bool = False
    hang: HangVerdict | None = None
    # As `ports.entry` writes them, for a member that has asked and has yet to start its workers.
    ports: str = ""
    # For the node of rank 0: launchers that are no members, and may hold the state.
    holders: tuple[SnapshotHolder, ...] = ()
    ballot: Ballot | None = None

    @property
    def is_training(self) -> bool:
        return self.record.generation is not None and self.record.halt is None

    @property
    def is_leading(self) -> bool:
        """Whether its coordinator has workers that train, or lacks only nodes to start them."""
        wait = self.wait
        lacks_only_nodes = wait is not None and wait.short_of_nodes and not wait.lacks_quorum
        return self.is_training or lacks_only_nodes


@dataclass(frozen=True, order=True)
class CoordinatorInfo:
    """A coordinator that a launcher is connected to. Of two, the greater is the one to join."""

    generation: int
    has_quorum: bool
    identity: str
    address: str
    port: int


@dataclass(frozen=True)
class PeerReport:
    """A launcher's answer to another that is looking for the coordinator."""

    job: str
    # Empty until the job has started.
    run: str
    coordinator: CoordinatorInfo | None = None
    # If it has none and could host one. The greatest does.
    priority: tuple[int, ...] = ()


class JobEventKind(enum.Enum):
    JOIN = 1
    LEAVE = 2
    FAILURE = 3
    GENERATION = 4
    SET_ASIDE = 5
    STRAGGLER = 6
    SIZE_GIVEN_UP = 7


@dataclass(frozen=True)
class Member:
    """A node of a generation, as logs and operators see it."""

    name: str
    first_rank: int
    workers: int


@dataclass(frozen=True)
class Pause:
    """The seconds between two generations: until all workers had stopped, and from then on."""

    stopping: float
    forming: float


@dataclass(frozen=True)
class JobEvent:
    """Something that happened, for logs. No decision depends on its arrival."""

    id: str
    kind: JobEventKind
    reason: str
    # Shown on the console as well as in the event log.
    loud: bool = False
    node: str = ""
    generation: Generation | None = None
    members: tuple[Member, ...] = ()
    failure: Failure | None = None
    # The ranks that failed after the first, as a phrase.
    followers: str = ""
    # Before the generation that it announces.
    pause: Pause | None = None
    # Unix time on the coordinator's machine, from which a node learns how its own clock differs.
    sent: float = 0.0


@dataclass(frozen=True)
class Rejection:
    """Why a node may not join. Trying again will not help."""

    reason: str


@dataclass(frozen=True)
class StalledRank:
    """A rank that has made no progress within its limit. It may only be waiting for another."""

    rank: int
    moves: int
    # How many loops and steps it has begun, and how many collectives.
    place: int
    calls: int
    stopped: bool = False
    holds_gil: bool = False
    waiting: bool = False
    # Of the loop and of any phase, where only a stopped rank is overdue.
    outside: bool = False

    def order(self) -> tuple[int, ...]:
        """Returns a key by which the rank that others likeliest wait for sorts first."""
        signs = (not self.stopped, self.outside, not self.holds_gil, self.waiting)
        return *signs, self.place, self.calls, self.rank


@dataclass(frozen=True)
class SnapshotMark:
    """A committed snapshot."""

    step: int
    # Unix time.
    time: float


@dataclass(frozen=True)
class ProgressReport:
    """How a node's workers are doing, in totals for their generation."""

    ticket: str
    # Unix time.
    launched: float
    # The index of the step that they began with, and of the one after the last that they finished.
    first_step: int | None = None
    step: int = 0
    # Finished steps, their seconds, and the part of those not spent waiting for other ranks.
    steps: int = 0
    seconds: float = 0.0
    worked: float = 0.0
    step_time: float = 0.0
    # The job's newest, as far as this node knows.
    snapshot: SnapshotMark | None = None
    # Its likeliest to have hung.
    overdue: StalledRank | None = None
    # The earliest place at which a rank could be waiting for one of this node's that is not
    # overdue; and for one that is not waiting either.
    holds_from: int | None = None
    works_from: int | None = None
    # What one of its ranks that stands still is doing.
    witness: str = ""


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life, in either direction."""

    # From a coordinator that is there and can decide nothing: why not.
    stall: str = ""
    # From a node whose script has a job. Not in its `Status`, where each change costs a turn.
    progress: ProgressReport | None = None


@dataclass(frozen=True)
class Reconnect:
    """Ends a node's stream. If the node is alive, it comes back as a new one."""

    reason: str = "it took this node for lost"


FromNode = Hello | Status | Heartbeat
ToNode = Directive | JobEvent | Rejection | Heartbeat | Reconnect
