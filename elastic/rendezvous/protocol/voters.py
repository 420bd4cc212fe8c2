"""Combines what different nodes know of a job's voters. `coordinator/quorum.py` counts them.

Knowledge only grows, and the order in which it arrives does not matter.
"""

from collections.abc import Iterable
from dataclasses import replace

from elastic.rendezvous.protocol.messages import JobState, Peer, VoterSet

# The record that lists them goes to every node, and each of them watches all the others. In a
# larger generation, the voters are spread evenly over the ranks.
MOST_VOTERS = 16
MOST_SPARES = 4


def merge(*known: Iterable[VoterSet]) -> tuple[VoterSet, ...]:
    """Returns the newest set that has started, and then all proposals that may come after it."""
    by_ticket: dict[str, VoterSet] = {}
    for voter_sets in known:
        for voter_set in voter_sets:
            same = by_ticket.get(voter_set.ticket)
            by_ticket[voter_set.ticket] = _merge_copies(same, voter_set) if same else voter_set
    newest = started_number(by_ticket.values())
    needed = [
        voter_set
        for voter_set in by_ticket.values()
        if voter_set.number > newest or (voter_set.started and voter_set.number == newest)
    ]
    return tuple(sorted(needed, key=lambda voter_set: (voter_set.number, voter_set.ticket)))


def _merge_copies(first: VoterSet, second: VoterSet) -> VoterSet:
    def recency(copy: VoterSet) -> tuple[int, list[str]]:
        return copy.alternates_version, [peer.id for peer in copy.alternates]

    return replace(
        max(first, second, key=recency),
        started=first.started or second.started,
        gone=tuple(sorted({*first.gone, *second.gone})),
    )


def after_exit(
    peer_id: str, last_record: JobState, known: tuple[VoterSet, ...]
) -> tuple[VoterSet, ...]:
    """Returns the voter sets once a peer has exited, whose last record has all that it voted for.

    Without that record, its exit would prove nothing: it may have voted for a rival first.
    """
    its_peers = peers(last_record.voter_sets, last_record.spares).values()
    voter_sets = []
    for voter_set in merge(known, last_record.voter_sets):
        news = replace(voter_set, gone=(peer_id,))
        voter_ids = {voter.id for voter in voter_set.voters}
        if peer_id in voter_ids:
            others = [peer for peer in its_peers if peer.id not in voter_ids]
            alternates = tuple(others[:MOST_SPARES])
            news = replace(news, alternates=alternates, alternates_version=last_record.version)
        voter_sets.append(_merge_copies(voter_set, news))
    return tuple(voter_sets)


def remaining(voter_set: VoterSet) -> list[Peer]:
    """Returns the nodes whose votes count: the voters that are not gone, or else one alternate."""
    voters = [peer for peer in voter_set.voters if peer.id not in voter_set.gone]
    alternates = [peer for peer in voter_set.alternates if peer.id not in voter_set.gone]
    return voters or alternates[:1]


def peers(voter_sets: tuple[VoterSet, ...], spares: tuple[Peer, ...]) -> dict[str, Peer]:
    """Returns the launchers that watch each other, by id, in the order in which they would host."""
    listed = [voter for voter_set in voter_sets for voter in voter_set.voters]
    listed += spares
    listed += [alternate for voter_set in voter_sets for alternate in voter_set.alternates]
    gone = {peer_id for voter_set in voter_sets for peer_id in voter_set.gone}
    return {peer.id: peer for peer in listed if peer.port and peer.id not in gone}


def started_number(voter_sets: Iterable[VoterSet]) -> int:
    """Returns the number of the newest of them that is known to have started, or 0."""
    return max((voter_set.number for voter_set in voter_sets if voter_set.started), default=0)


def generation_number(record: JobState) -> int:
    return record.generation.number if record.generation else 0
