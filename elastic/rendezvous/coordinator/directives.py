"""Turns the coordinator's state into a directive for each node, and sends only what has changed."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from elastic.rendezvous.coordinator.assignment import RankAssignment
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.coordinator.membership import Node, NodeTable
from elastic.rendezvous.protocol.messages import (
    Ballot,
    Directive,
    JobState,
    NodeAssignment,
    Proposal,
    VoterSet,
    Wait,
)

_log = logging.getLogger(__name__)

# A thousand arrivals must not each send a new count to every node. So the reason for a wait is
# updated once in this many seconds, and in a larger job that much less often.
WAIT_UPDATE_INTERVAL = 0.5
_NODES_PER_WAIT_UPDATE = 32


@dataclass(frozen=True)
class ProposedGeneration:
    """A generation that starts once all its members have acknowledged it, and all voters agree."""

    number: int
    ticket: str
    ranks: RankAssignment
    # By node id.
    assignments: dict[str, NodeAssignment]
    # The ids of the nodes that have yet to acknowledge it.
    awaited: set[str]
    # If the coordinator may move: its own voters, the ballots of those before it by node id, and
    # the ids of the nodes that have yet to vote.
    voter_set: VoterSet | None
    ballots: dict[str, Ballot]
    votes_awaited: set[str]

    def proposal_for(self, node_id: str) -> Proposal | None:
        assignment = self.assignments.get(node_id)
        return Proposal(self.number, self.ticket, assignment) if assignment else None


class DirectiveSender:
    """Queues directives in the table's outbox.

    Most decisions change nothing for most nodes, and must not cost time for each. So it visits
    all nodes only if something that they share has changed, and otherwise those that are marked.
    """

    def __init__(self, table: NodeTable) -> None:
        # What the nodes that run no workers are told.
        self.wait: Wait | None = None
        self._table = table
        self._wait_changed_at = -math.inf
        # What all directives had in common when they were last sent.
        self._last_shared: object = None
        self._marked: list[str] = []

    def mark(self, node_id: str) -> None:
        """Notes that this node's directive may have changed."""
        self._marked.append(node_id)

    def mark_all(self) -> None:
        self._last_shared = None

    def set_wait(self, wait: Wait | None, now: float) -> float:
        """Changes what waiting nodes are told. If it is too soon for that, returns when to."""
        if wait == self.wait:
            return math.inf
        slowdown = max(1, len(self._table.nodes) / _NODES_PER_WAIT_UPDATE)
        due = self._wait_changed_at + WAIT_UPDATE_INTERVAL * slowdown
        if wait and self.wait and now < due:
            return due
        _log.debug("%s", wait.reason if wait else "no longer waiting")
        self.wait = wait
        self._wait_changed_at = now
        return math.inf

    def send(
        self,
        record: JobState,
        *,
        assignments: Mapping[str, NodeAssignment],
        running: GenerationState | None,
        proposed: ProposedGeneration | None,
    ) -> None:
        """Queues a directive for each node whose own has changed."""
        table = self._table
        quarantined = {entry.node_id for entry in record.suspects.set_aside}

        def directive_for(node_id: str, node: Node) -> Directive:
            assignment = assignments.get(node_id)
            wait = self.wait
            if wait and node_id in quarantined and not wait.short_of_nodes:
                wait = None
            ports = ""
            is_first_node = False
            if running and assignment:
                wait = None
                ports = running.ports_for(node.status)
                is_first_node = assignment.group_rank == 0
            return Directive(
                record=record,
                assignment=assignment,
                proposal=proposed.proposal_for(node_id) if proposed else None,
                wait=wait,
                drain=node.drain,
                hang=running.training.hang_on(node_id) if running else None,
                ports=ports,
                holders=table.snapshot_holders(assignments) if is_first_node else (),
                ballot=proposed.ballots.get(node_id) if proposed else None,
            )

        proposed_ticket = proposed.ticket if proposed else None
        all_heard = running and not running.unheard
        shared = (record, proposed_ticket, self.wait, all_heard)
        affected = self._marked if shared == self._last_shared else table.nodes
        self._last_shared = shared
        self._marked = []
        for node_id in affected:
            node = table.nodes.get(node_id)
            if node is None:
                continue
            directive = directive_for(node_id, node)
            if directive != node.last_directive:
                node.last_directive = directive
                table.outbox.append((node_id, directive))
