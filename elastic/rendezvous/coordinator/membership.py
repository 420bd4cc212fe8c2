"""The nodes that are connected to a job, and what is yet to be sent to them."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields

from elastic.mesh import MeshError, MeshSpec
from elastic.rendezvous.coordinator.assignment import Candidate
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

# MERGED
# Why a node may not join a job.


# With names of this length, the members of the largest job fit one etcd request.
MAX_NODES = 8_192
MAX_NODE_NAME_BYTES = 80
MAX_JOBS = 1_000
MAX_MESSAGE_BYTES = 256 << 10
MAX_WORKERS_PER_NODE = 1_024
MAX_NAME_LENGTH = 256
MIN_HEARTBEAT_TIMEOUT = 1.0


def other_protocol(version: int) -> str | None:
    if version == PROTOCOL_VERSION:
        return None
    return (
        f"this launcher speaks protocol {version} and the coordinator speaks "
        f"{PROTOCOL_VERSION}. Install the same version of elastic-run on every node."
    )


def malformed(hello: Hello) -> str | None:
    """What is wrong with a hello whatever job it is for."""
    spec = hello.spec
    node = hello.node
    if refusal := other_protocol(hello.protocol_version):
        return refusal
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
    if not (spec.heartbeat_timeout >= MIN_HEARTBEAT_TIMEOUT and all(t >= 0 for t in times)):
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
    """A node's record may be saved, and a daemon that cannot read one of them does not start."""
    generation = record.generation
    size = record.resized
    return (
        0 < len(record.run) <= MAX_NAME_LENGTH
        and (generation is None or 1 <= generation.nodes <= MAX_NODES)
        and (size is None or is_valid_size(size))
        and record.sizes.healthy_nodes <= MAX_NODES
    )


def conflict(hello: Hello, specs: Sequence[JobSpec], present: Iterable[NodeInfo]) -> str | None:
    """How a hello disagrees with a job that goes by any of `specs`."""
    if hello.spec not in specs:
        return disagreement(hello, hello.spec, specs[0])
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


def disagreement(hello: Hello, mine: JobSpec, agreed: JobSpec) -> str:
    flags = _flags_of_a_check if hello.node.role == CHECK_ROLE else _flags
    pairs = [pair for pair in zip(flags(mine), flags(agreed), strict=True) if pair[0] != pair[1]]
    # The check of another version may differ in more.
    pairs = pairs or [it for it in zip(_flags(mine), _flags(agreed), strict=True) if it[0] != it[1]]
    given, wanted = (" ".join(side) for side in zip(*pairs, strict=True))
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
    times = [f.name for f in fields(spec) if f.name.endswith(("_timeout", "_period", "_after"))]
    return flags + [f"--rdzv-conf {name}={getattr(spec, name)!r}" for name in times]


def _flags_of_a_check(spec: JobSpec) -> list[str]:
    """Those that the user has typed, from which the check has made its own settings."""
    return [
        f"--nnodes with a MAX of {spec.max_nodes}",
        f"--rdzv-conf join_timeout={spec.last_call_timeout:g}",
        f"--rdzv-conf heartbeat_timeout={spec.heartbeat_timeout:g}",
    ]


# Each of them knows the others that have a part in its snapshots.
MOST_HOLDERS = 64


@dataclass
class Node:
    info: NodeInfo
    status: Status
    arrived: float
    last_seen: float
    ready_since: float | None = None
    drain: bool = False
    join_notice: JobEvent | None = None
    # The last one sent.
    directive: Directive | None = None


class NodeTable:
    def __init__(self, identity: str) -> None:
        self.nodes: dict[str, Node] = {}
        self.outbox: list[tuple[str, ToNode]] = []
        self._identity = identity
        self._serial = 0
        self._subscribers: set[str] = set()
        self._next_expiry = -math.inf

    def unique(self) -> str:
        self._serial += 1
        return f"{self._identity}/{self._serial}"

    def add(self, info: NodeInfo, announce: bool, now: float) -> Node:
        node = Node(info, Status(), now, now)
        if info.wants_events and info.role != CHECK_ROLE:
            self._subscribers.add(info.id)
            earlier = (other.join_notice for other in self.nodes.values() if announce)
            self.outbox += [(info.id, notice) for notice in earlier if notice]
        self.nodes[info.id] = node
        if announce:
            reason = f"{info.name} joined"
            node.join_notice = JobEvent(self.unique(), JobEventKind.JOIN, reason, node=info.name)
            self.notify(node.join_notice)
        return node

    def remove(self, node_id: str) -> None:
        del self.nodes[node_id]
        self._subscribers.discard(node_id)

    def notify(self, notice: JobEvent) -> None:
        self.outbox += [
            (node, notice) for node in (self.nodes if notice.loud else self._subscribers)
        ]

    def announce(self, generation: JobEvent, first: NodeInfo) -> None:
        self.notify(generation)
        if first.role == CHECK_ROLE:
            self.outbox.append((first.id, generation))

    def silent(self, timeout: float, now: float) -> tuple[list[Node], float]:
        """The nodes that have been silent for `timeout`, and when another may be."""
        if now < self._next_expiry:
            return [], self._next_expiry
        silent = [node for node in self.nodes.values() if now >= node.last_seen + timeout]
        heard = (node.last_seen for node in self.nodes.values() if now < node.last_seen + timeout)
        self._next_expiry = min(heard, default=now) + timeout
        return silent, self._next_expiry

    def holders(self, seated: Container[str]) -> tuple[SnapshotHolder, ...]:
        """The launchers with no seat that may hold snapshots, the latest members first."""
        unseated = [node.status for node_id, node in self.nodes.items() if node_id not in seated]
        unseated.sort(key=lambda status: status.ack.number if status.ack else 0)
        found = [status.holder for status in unseated[::-1] if status.holder and not status.leaving]
        return tuple(found[:MOST_HOLDERS])

    def candidates(self, seated: Container[str], now: float) -> list[Candidate]:
        candidates = []
        for node_id, node in self.nodes.items():
            status = node.status
            idle = status.worker_group is None or status.worker_group.stopped or node_id in seated
            if not (status.warm and idle):
                node.ready_since = None
            elif node.ready_since is None:
                node.ready_since = now
            if not (status.leaving or node.drain):
                candidates.append(Candidate(node.info, node.arrived, node.ready_since))
        return candidates
