"""Decides, from its peers' reports, which coordinator a launcher joins, or that it hosts one.

A wrong choice only costs time: `coordinator/quorum.py` keeps two coordinators from both going on.
"""

from collections.abc import Container, Iterable

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.protocol import voters
from elastic.rendezvous.protocol.messages import (
    CoordinatorInfo,
    Directive,
    JobState,
    Peer,
    PeerReport,
)


def known_peers(participant: Participant) -> dict[str, Peer]:
    """Returns the launchers that may host, this one among them, in order. Empty if none may."""
    record = participant.record
    return voters.peers(participant.voter_sets, record.spares) if record else {}


def own_priority(node_id: str, participant: Participant) -> tuple[int, ...]:
    """Returns this launcher's `PeerReport.priority`, which is empty if it is not to host."""
    record = participant.record
    order = list(known_peers(participant))
    may_host = participant.status.has_taken_part and not participant.leaving
    if record is None or node_id not in order or not may_host:
        return ()
    # The last host first, since its coordinator may still be there.
    was_host = int(record.host_id == node_id)
    return voters.generation_number(record), was_host, -order.index(node_id)


def started_run(record: JobState | None) -> str:
    """Returns the `PeerReport.run` of a launcher with this record."""
    return record.run if record and record.generation else ""


def describe_coordinator(directive: Directive, address: str, port: int) -> CoordinatorInfo:
    """Describes the coordinator at that address, from its latest directive."""
    return CoordinatorInfo(
        generation=voters.generation_number(directive.record),
        has_quorum=not (directive.wait and directive.wait.lacks_quorum),
        identity=directive.record.coordinator,
        address=address,
        port=port,
    )


def is_same_job(own: PeerReport, other: PeerReport) -> bool:
    runs_differ = own.run and other.run and own.run != other.run
    return own.job == other.job and not runs_differ


def coordinators_to_try(own: PeerReport, reports: Iterable[PeerReport]) -> list[CoordinatorInfo]:
    """Returns the coordinators that are better than this launcher's, if it has one, best first."""
    found = {}
    for info in sorted(report.coordinator for report in reports if report.coordinator):
        found[info.identity] = info
    current = own.coordinator
    if current:
        found.pop(current.identity, None)
    better = [info for info in found.values() if current is None or info > current]
    return sorted(better, reverse=True)


def next_host(priorities: dict[str, tuple[int, ...]]) -> str | None:
    """Returns which of the launchers, by id, is to host. None if none of them can."""
    candidates = [(priority, node_id) for node_id, priority in priorities.items() if priority]
    return max(candidates)[1] if candidates else None


def unreachable_peers(
    node_id: str, participant: Participant, *, answered: Container[str], accepting: Container[str]
) -> tuple[str, ...]:
    """Returns the `Hello.unreachable` of a new host, given which peers have shown signs of life.

    Without it, the coordinator would give them one more heartbeat timeout. While the last host
    answers, it does: nothing is known to be broken, and giving up on a member stops all workers.
    """
    record = participant.record
    if record is None or record.host_id == node_id or record.host_id in answered:
        return ()
    others = [peer_id for peer_id in known_peers(participant) if peer_id != node_id]
    return tuple(peer for peer in others if peer not in answered and peer not in accepting)


def has_missed_the_end(record: JobState | None, last_record: JobState) -> bool:
    """Whether the last record of a peer has the job's outcome, and this launcher's does not."""
    if record is None or record.outcome or record.run != last_record.run:
        return False
    is_newer = voters.generation_number(last_record) >= voters.generation_number(record)
    return last_record.outcome is not None and is_newer
