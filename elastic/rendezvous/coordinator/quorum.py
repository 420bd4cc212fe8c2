"""Decides whether an embedded coordinator may form a generation, when it may have a rival.

The members of a generation are the voters on the next. A proposal needs the votes of a quorum of
the last generation that started, and of every later proposal that may have started unseen. A
quorum is one of these, not counting the voters that are proved to have exited:

- all voters;
- a majority, where a tie goes to the side of that generation's host;
- any voter, with the witness: a file in a `--checkpoint-dir` that all of them share. So that this
  and a majority never admit different sides, a majority asks the witness too.

Any two quorums share a voter or the witness, which tells the second of the first one's proposal.
A node votes only with its workers stopped, so the generation that it was in cannot be training.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from elastic.formatting import listed
from elastic.rendezvous.coordinator.assignment import public_addresses
from elastic.rendezvous.coordinator.membership import Node
from elastic.rendezvous.coordinator.scheduling import Deferral
from elastic.rendezvous.protocol import voters
from elastic.rendezvous.protocol.messages import (
    Ballot,
    JobSpec,
    NodeAssignment,
    NodeInfo,
    Peer,
    VoterSet,
    Wait,
)
from elastic.rendezvous.protocol.voters import MOST_SPARES, MOST_VOTERS

# The proof that a voter has exited comes a moment after its stream has closed.
_PROOF_DELAY = 1.0
# Of the sides of a partition, the largest should get the witness. So a minority waits for this many
# heartbeat timeouts, times the share of the voters that it lacks.
_MINORITY_DELAY = 2


@dataclass
class Poll:
    """The votes that a proposal needs."""

    voter_ids: set[str] = field(default_factory=set)
    # The voters that ask the witness, each with the tickets of the sets that lack a majority.
    witness_requests: dict[str, list[str]] = field(default_factory=dict)
    # Of the voters that are not here.
    silent_names: set[str] = field(default_factory=set)
    # The greatest share of a set's voters that is not here, if that is more than half.
    missing_share: float = 0.0
    is_hopeless: bool = False

    @property
    def is_outvoted(self) -> bool:
        """Whether the witness has to stand in for a majority."""
        return any(self.witness_requests.values())

    def ballots(self, ticket: str, lost_members: int) -> dict[str, Ballot]:
        """Returns each voter's ballot, by its id."""
        return {
            voter_id: Ballot(
                ticket,
                asks_witness=voter_id in self.witness_requests,
                outvoted_in=tuple(self.witness_requests.get(voter_id, ())),
                lost_members=lost_members,
            )
            for voter_id in sorted(self.voter_ids)
        }


class Quorum:
    """One coordinator's view of the voters. `nodes` are its connected nodes, by id."""

    def __init__(
        self, spec: JobSpec, identity: str, host_id: str, nodes: Mapping[str, Node]
    ) -> None:
        # Without our own open proposal. Empty if no other coordinator can exist.
        self.voter_sets: tuple[VoterSet, ...] = ()
        # What the nodes have been told, which stands while the witness is asked.
        self.wait: Wait | None = None
        self._spec = spec
        self._identity = identity
        self._host_id = host_id
        self._nodes = nodes
        self._incomplete_since = math.inf
        self._refusal = ""
        self._refusals = 0
        self._retry_at = -math.inf

    @property
    def highest_number(self) -> int:
        return self.voter_sets[-1].number if self.voter_sets else 0

    def of(self, ticket: str) -> VoterSet | None:
        return next((known for known in self.voter_sets if known.ticket == ticket), None)

    def learn(self, voter_sets: Iterable[VoterSet]) -> bool:
        """Takes in what a node knows. Returns whether one more set must now have a quorum."""
        tickets = {known.ticket for known in self.voter_sets}
        # We know that our other proposals never started.
        relevant = [
            voter_set
            for voter_set in voter_sets
            if voter_set.ticket in tickets or not voter_set.ticket.startswith(f"{self._identity}/")
        ]
        merged = voters.merge(self.voter_sets, relevant)
        if not voters.started_number(merged):
            # A job's first proposal needed no votes, so it is no proof against any other.
            return False
        self.voter_sets = merged
        has_news = any(known.ticket not in tickets for known in self.voter_sets)
        if has_news:
            self._retry_at = -math.inf
        return has_news

    def start(self, voter_set: VoterSet) -> None:
        """Notes that our proposal has started."""
        self.voter_sets = (replace(voter_set, started=True),)
        self._reset()

    def on_refusal(self, why: str, now: float) -> None:
        """Notes that the witness has not agreed."""
        self._refusal = why
        self._refusals += 1
        self._retry_at = now + self._spec.heartbeat_timeout

    def force(self, version: int) -> None:
        """Takes every voter that is not here to have exited."""
        spares = self.spares(())
        forced = []
        for voter_set in self.voter_sets:
            absent = {peer.id for peer in voter_set.voters if peer.id not in self._nodes}
            forced.append(
                replace(
                    voter_set,
                    gone=tuple(sorted(absent.union(voter_set.gone))),
                    alternates=spares,
                    alternates_version=max(version, voter_set.alternates_version) + 1,
                )
            )
        self.voter_sets = tuple(forced)

    # Proposing

    def plan_poll(self, now: float) -> Poll | Deferral:
        """Returns the votes to ask for, or why no generation can be proposed now."""
        poll = Poll()
        for voter_set in self.voter_sets:
            # If such a proposal did start, nothing can have come of it that we do not know.
            is_dead_end = not (voter_set.started or voters.remaining(voter_set))
            if not is_dead_end:
                self._count(voter_set, poll)
        if not (poll.silent_names or poll.is_hopeless):
            self._reset()
            return poll

        self._incomplete_since = min(self._incomplete_since, now)
        ask_at = math.inf
        if not poll.is_hopeless:
            delay = _MINORITY_DELAY * self._spec.heartbeat_timeout * poll.missing_share
            ask_at = max(self._retry_at, self._incomplete_since + delay)
        must_wait = poll.is_hopeless or (poll.witness_requests and now < ask_at)
        announce_at = self._incomplete_since + _PROOF_DELAY
        if not must_wait:
            return poll
        if now < announce_at and not self._refusal:
            return Deferral(until=min(announce_at, ask_at))
        self.wait = self._explain(poll)
        return Deferral(self.wait, until=ask_at)

    def explain_shortfall(self, wait: Wait, poll: Poll) -> Wait:
        """Adds to a wait for nodes that this side may not be the job, if it has no majority."""
        if not poll.is_outvoted:
            return wait
        reason = f"{wait.reason}, and {_describe_rival(poll)}"
        return replace(wait, reason=reason, lacks_quorum=True)

    def _count(self, voter_set: VoterSet, poll: Poll) -> None:
        """Adds to the poll what a quorum of this set needs."""
        remaining = voters.remaining(voter_set)
        here = [peer for peer in remaining if self._can_vote(peer.id)]
        poll.voter_ids.update(peer.id for peer in here)
        poll.silent_names.update(peer.name for peer in remaining if peer not in here)
        if not here:
            poll.is_hopeless = True
            return
        if len(here) == len(remaining):
            return
        is_tie = 2 * len(here) == len(remaining)
        has_majority = 2 * len(here) > len(remaining) or (is_tie and remaining[0] in here)
        # Each try is by another, since one node's mount may be at fault.
        asker = here[self._refusals % len(here)]
        if self._nodes[asker.id].info.has_witness:
            outvoted_in = poll.witness_requests.setdefault(asker.id, [])
            if not has_majority:
                outvoted_in.append(voter_set.ticket)
                missing_share = 0.0 if is_tie else 1 - len(here) / len(remaining)
                poll.missing_share = max(poll.missing_share, missing_share)
        elif not has_majority:
            poll.is_hopeless = True

    def _can_vote(self, node_id: str) -> bool:
        node = self._nodes.get(node_id)
        return node is not None and not node.status.leaving

    def _explain(self, poll: Poll) -> Wait:
        why = _describe_rival(poll)
        if self._refusal:
            why += f", and {self._refusal}"
        return Wait(f"waiting for a quorum: {why}", short_of_nodes=True, lacks_quorum=True)

    def _reset(self) -> None:
        self.wait = None
        self._incomplete_since = math.inf
        self._refusal = ""
        self._retry_at = -math.inf

    def choose_voters(
        self, number: int, ticket: str, assignments: Mapping[str, NodeAssignment]
    ) -> VoterSet | None:
        """Returns the voters of a proposed generation, or None if the job needs none."""
        members = [self._nodes[node_id].info for node_id in assignments]
        if not (self.voter_sets or any(member.peer_port for member in members)):
            return None
        size = min(len(members), MOST_VOTERS)
        spread = [members[index * len(members) // size] for index in range(size)]
        hosts = [member for member in members if member.id == self._host_id]
        chosen = hosts + [member for member in spread if member.id != self._host_id]
        peers = []
        for member in chosen[:size]:
            assignment = assignments[member.id]
            peers.append(_as_peer(member, assignment.address, assignment.group_rank))
        return VoterSet(number, ticket, tuple(peers))

    def spares(self, voter_sets: tuple[VoterSet, ...]) -> tuple[Peer, ...]:
        """Returns a few of the nodes that vote in none of these sets, the host first."""
        if not (voter_sets or self.voter_sets):
            return ()
        voter_ids = {voter.id for voter_set in voter_sets for voter in voter_set.voters}
        host = [self._host_id] if self._host_id in self._nodes else []
        others = (node_id for node_id in self._nodes if node_id != self._host_id)
        eligible = (
            self._nodes[node_id].info
            for node_id in itertools.chain(host, others)
            if node_id not in voter_ids and self._can_vote(node_id)
        )
        chosen = list(itertools.islice(eligible, MOST_SPARES))
        # A few more, since one on another machine knows the address of the endpoint's.
        more = [node.info for node in itertools.islice(self._nodes.values(), MOST_VOTERS)]
        addresses = public_addresses(chosen + more) if chosen else {}
        return tuple(_as_peer(info, addresses[info.id]) for info in chosen)


def _describe_rival(poll: Poll) -> str:
    if not poll.silent_names:
        return "the last generation's members have gone, and the job may have gone on elsewhere"
    return f"the job may be going on with {listed(sorted(poll.silent_names))}, out of reach"


def _as_peer(node: NodeInfo, address: str, group_rank: int = 0) -> Peer:
    return Peer(node.id, node.name, address, node.peer_port, group_rank)
