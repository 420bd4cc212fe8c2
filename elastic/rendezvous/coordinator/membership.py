"""Checks whether a node may join a job, and keeps the table of those that have."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from elastic.mesh import MeshError, MeshSpec
from elastic.rendezvous.coordinator.scheduling import Candidate
from elastic.rendezvous.protocol.messages import (
    CHECK_ROLE,
    PROTOCOL_VERSION,
    Directive,
    Hello,
    JobEvent,
    JobEventKind,
    JobSpec,
    JobState,
    NodeInfo,
    Size,
    SnapshotHolder,
    Status,
    ToNode,
)

# With names of this length, the members of the largest job fit one etcd request.
MAX_NODES = 8_192
MAX_NODE_NAME_BYTES = 80
MAX_JOBS = 1_000
MAX_MESSAGE_BYTES = 256 << 10
MAX_WORKERS_PER_NODE = 1_024
MAX_NAME_LENGTH = 256
MIN_HEARTBEAT_TIMEOUT = 1.0
# Of the snapshot holders that rank 0 is told of. Each knows the others that have a part in its own.
MOST_HOLDERS = 64


def check_protocol_version(version: int) -> str | None:
    """Returns why a node that speaks this version is rejected, if it is."""
    if version == PROTOCOL_VERSION:
        return None
    return (
        f"this launcher speaks protocol {version} and the coordinator speaks "
        f"{PROTOCOL_VERSION}. Install the same version of elastic-run on every node."
    )


def find_malformed(hello: Hello) -> str | None:
    """Returns what is wrong with a hello, whatever job it is for."""
    spec = hello.spec
    node = hello.node
    if rejection := check_protocol_version(hello.protocol_version):
        return rejection
    names = {"job id": hello.job, "node id": node.id, "role": node.role, "mesh": spec.mesh}
    addresses = {"node's address": node.address, "coordinator's address": node.endpoint_address}
    for what, name in (names | addresses).items():
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            return f"a {what} must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}."
    if not (0 < len(node.name.encode()) <= MAX_NODE_NAME_BYTES and node.name.isprintable()):
        return f"a node name must be printable, and 1 to {MAX_NODE_NAME_BYTES} bytes long."
    if not is_valid_size(spec.size):
        return f"--nnodes must be within 1:{MAX_NODES}."
    if not 1 <= node.workers <= MAX_WORKERS_PER_NODE:
        return f"--nproc-per-node must be between 1 and {MAX_WORKERS_PER_NODE}."
    times = [spec.grow_interval, spec.last_call_timeout, spec.grace_period, spec.healthy_period]
    # Written so that NaN fails too.
    if not (spec.heartbeat_timeout >= MIN_HEARTBEAT_TIMEOUT and all(time >= 0 for time in times)):
        return "the job's timeouts are out of range."
    if hello.record and not _is_sound(hello.record):
        return "the job's record is damaged."
    try:
        MeshSpec.parse(spec.mesh)
    except MeshError as error:
        return str(error)
    return None


def is_valid_size(size: Size) -> bool:
    if size.node_counts and size != Size.of(size.node_counts):
        return False
    return 1 <= size.min_nodes <= size.max_nodes <= MAX_NODES


def _is_sound(record: JobState) -> bool:
    """Checks a node's record: it may be saved, and a daemon that cannot read one does not start."""
    generation = record.generation
    size = record.resized
    return (
        0 < len(record.run) <= MAX_NAME_LENGTH
        and (generation is None or 1 <= generation.nodes <= MAX_NODES)
        and (size is None or is_valid_size(size))
        and record.sizes.healthy_nodes <= MAX_NODES
    )


def find_conflict(
    hello: Hello, specs: Sequence[JobSpec], present: Iterable[NodeInfo]
) -> str | None:
    """Returns how a hello disagrees with a job that goes by any of `specs`."""
    if hello.spec not in specs:
        return explain_disagreement(hello, hello.spec, specs[0])
    node = hello.node
    if node.node_rank is not None and node.node_rank_is_exclusive:
        for other in present:
            if other.node_rank == node.node_rank and other.id != node.id:
                return (
                    f"--node-rank {node.node_rank} is taken by {other.name} in job {hello.job}. "
                    "Give each node its own, or another --rdzv-id for another job."
                )
    elif node.arguments:
        other = next((peer for peer in present if peer.arguments), node)
        if other.arguments != node.arguments:
            return (
                f"{other.name} runs {hello.job} with other arguments at this endpoint. If that is "
                "the same job, give each node a --node-rank; if not, give this one an --rdzv-id."
            )
    return None


def explain_disagreement(hello: Hello, mine: JobSpec, agreed: JobSpec) -> str:
    """Names the flags in which a node's settings differ from the job's."""
    to_flags = _flags
    # The check of another version may differ in more than what the user has typed.
    if hello.node.role == CHECK_ROLE and _flags_of_a_check(mine) != _flags_of_a_check(agreed):
        to_flags = _flags_of_a_check
    my_flags = to_flags(mine)
    agreed_flags = to_flags(agreed)
    given = " ".join(flag for flag in my_flags if flag not in agreed_flags)
    wanted = " ".join(flag for flag in agreed_flags if flag not in my_flags)
    return (
        f"this node has {given}, but job {hello.job} was started with {wanted}. "
        "Give every node the same value, or another --rdzv-id for another job."
    )


def _flags(spec: JobSpec) -> list[str]:
    grow = "never" if math.isinf(spec.grow_interval) else repr(spec.grow_interval)
    flags = [
        f"--nnodes {spec.size}",
        f"--mesh {spec.mesh}",
        f"--max-restarts {spec.max_restarts}",
        f"--grow-interval {grow}",
    ]
    keys = [name for name in vars(spec) if name.endswith(("_timeout", "_period", "_after"))]
    return flags + [f"--rdzv-conf {key}={getattr(spec, key)!r}" for key in keys]


def _flags_of_a_check(spec: JobSpec) -> list[str]:
    """Returns the flags that the user has typed, from which the check has made its settings."""
    return [
        f"--nnodes with a MAX of {spec.max_nodes}",
        f"--rdzv-conf join_timeout={spec.last_call_timeout:g}",
        f"--rdzv-conf heartbeat_timeout={spec.heartbeat_timeout:g}",
    ]


@dataclass
class Node:
    """A connected node."""

    info: NodeInfo
    status: Status
    arrived: float
    last_seen: float
    # Since when it has been able to start workers.
    ready_since: float | None = None
    # An operator has told it to leave.
    drain: bool = False
    join_event: JobEvent | None = None
    last_directive: Directive | None = None


class NodeTable:
    """The connected nodes by id, in the order of their arrival, and the messages due to them."""

    def __init__(self, identity: str) -> None:
        self.nodes: dict[str, Node] = {}
        self.outbox: list[tuple[str, ToNode]] = []
        self._published: list[JobEvent] = []
        self._identity = identity
        self._serial = 0
        # The nodes that keep an event log.
        self._subscribers: set[str] = set()
        self._next_expiry = -math.inf

    def new_id(self) -> str:
        """Returns an id for an event or a generation, which no other coordinator will use."""
        self._serial += 1
        return f"{self._identity}/{self._serial}"

    def add(self, info: NodeInfo, announce: bool, now: float) -> Node:
        node = Node(info, Status(), arrived=now, last_seen=now)
        if info.wants_events and info.role != CHECK_ROLE:
            self._subscribers.add(info.id)
            if announce:
                # Its event log begins with the joins that it has missed.
                earlier = (other.join_event for other in self.nodes.values())
                self.outbox += [(info.id, event) for event in earlier if event]
        self.nodes[info.id] = node
        if announce:
            reason = f"{info.name} joined"
            node.join_event = JobEvent(self.new_id(), JobEventKind.JOIN, reason, node=info.name)
            self.publish(node.join_event)
        return node

    def remove(self, node_id: str) -> None:
        del self.nodes[node_id]
        self._subscribers.discard(node_id)

    def publish(self, event: JobEvent) -> None:
        """Queues an event for every node if it is loud, and otherwise for those that log events."""
        recipients = self.nodes if event.loud else self._subscribers
        self.outbox += [(node_id, event) for node_id in recipients]
        self._published.append(event)

    def take_events(self) -> list[JobEvent]:
        """Returns what has been published, even to nobody, and forgets it."""
        events = self._published
        self._published = []
        return events

    def publish_generation(self, event: JobEvent, first_node: NodeInfo) -> None:
        """Publishes a generation's start. In a `--check`, the first node needs its members."""
        self.publish(event)
        if first_node.role == CHECK_ROLE:
            self.outbox.append((first_node.id, event))

    def find_silent(self, timeout: float, now: float) -> tuple[list[Node], float]:
        """Returns the nodes that have been silent for `timeout`, and when another may be."""
        if now < self._next_expiry:
            return [], self._next_expiry
        silent = [node for node in self.nodes.values() if now >= node.last_seen + timeout]
        heard = (node.last_seen for node in self.nodes.values() if now < node.last_seen + timeout)
        self._next_expiry = min(heard, default=now) + timeout
        return silent, self._next_expiry

    def snapshot_holders(self, members: Container[str]) -> tuple[SnapshotHolder, ...]:
        """Returns the other nodes that may hold snapshots, those that were members last first."""
        statuses = [node.status for node_id, node in self.nodes.items() if node_id not in members]
        statuses.sort(key=lambda status: status.ack.number if status.ack else 0)
        statuses.reverse()
        holders = [status.holder for status in statuses if status.holder and not status.leaving]
        return tuple(holders[:MOST_HOLDERS])

    def candidates(self, members: Container[str], now: float) -> list[Candidate]:
        """Returns the nodes that are not leaving, and notes which are ready to start workers."""
        candidates = []
        for node_id, node in self.nodes.items():
            status = node.status
            group = status.worker_group
            has_stale_workers = group is not None and not group.stopped and node_id not in members
            if has_stale_workers or not status.warm:
                node.ready_since = None
            elif node.ready_since is None:
                node.ready_since = now
            if not (status.leaving or node.drain):
                candidates.append(Candidate(node.info, node.arrived, node.ready_since))
        return candidates
