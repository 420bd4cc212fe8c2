"""The nodes that are connected to a job, and what is yet to be sent to them."""

import math
from collections.abc import Container
from dataclasses import dataclass

from elastic.rendezvous.formation import Candidate
from elastic.rendezvous.messages import (
    CHECK_ROLE,
    Directive,
    NodeInfo,
    Notice,
    NoticeKind,
    SnapshotHolder,
    Status,
    ToNode,
)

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
    join_notice: Notice | None = None
    # The last one sent.
    directive: Directive | None = None


class Roster:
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
            node.join_notice = Notice(self.unique(), NoticeKind.JOIN, reason, node=info.name)
            self.notify(node.join_notice)
        return node

    def remove(self, node_id: str) -> None:
        del self.nodes[node_id]
        self._subscribers.discard(node_id)

    def notify(self, notice: Notice) -> None:
        self.outbox += [
            (node, notice) for node in (self.nodes if notice.loud else self._subscribers)
        ]

    def announce(self, generation: Notice, first: NodeInfo) -> None:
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
        unseated.sort(key=lambda status: status.promise.number if status.promise else 0)
        found = [status.holder for status in unseated[::-1] if status.holder and not status.leaving]
        return tuple(found[:MOST_HOLDERS])

    def candidates(self, seated: Container[str], now: float) -> list[Candidate]:
        candidates = []
        for node_id, node in self.nodes.items():
            status = node.status
            idle = status.work is None or status.work.stopped or node_id in seated
            if not (status.warm and idle):
                node.ready_since = None
            elif node.ready_since is None:
                node.ready_since = now
            if not (status.leaving or node.drain):
                candidates.append(Candidate(node.info, node.arrived, node.ready_since))
        return candidates
