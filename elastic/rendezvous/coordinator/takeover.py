"""Decides what a coordinator takes from an earlier one: which record, and whom to wait for."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.protocol.messages import JobState, Member, VoterSet
from elastic.rendezvous.protocol.voters import generation_number

# Spares reach a new coordinator just after the members, and one that is late costs a restart.
_SPARES_TIMEOUT = 0.5


class LostMember(NamedTuple):
    """A member that will not come to the new coordinator."""

    name: str
    group_rank: int
    why: str


class Takeover:
    """One coordinator's knowledge of those before it."""

    def __init__(self, identity: str, has_storage: bool) -> None:
        # The generation number that storage had, if it had the job.
        self.restored_number: int | None = None
        self.has_started_one = False
        # The ids of the members that our host could not reach, by the ticket of their generation.
        self.unreachable: dict[str, tuple[str, ...]] = {}
        self._identity = identity
        self._has_storage = has_storage
        # How new a record must be to replace ours: its generation's number, and its version.
        self._age = (0, 0.0)
        self._adopted_at = -math.inf
        self._settled_until = -math.inf
        self._spare_ids: set[str] = set()

    def adopt(
        self, record: JobState, *, own: JobState, reconnect_time: float, now: float
    ) -> JobState | None:
        """Returns the record to carry on from, if this is newer than all before it."""
        number = generation_number(record)
        age = (number, record.version)
        if age <= self._age or record.outcome:
            return None
        # Only with voters can a job have gone on under another coordinator while we lived.
        if self.has_started_one and not (record.voter_sets and record.run == own.run):
            return None
        if self.restored_number is not None:
            # Nodes hear only what was saved, so they know better only if storage has gone back.
            if record.run != own.run or number <= self.restored_number:
                return None
            record = replace(record, version=max(record.version, own.version + 1))
        if not (self._has_storage or record.generation):
            # That run may have started elsewhere since, and nothing here would keep us from it.
            record = replace(record, run=self._identity)

        self._age = age
        self._adopted_at = now
        self._spare_ids = {spare.id for spare in record.spares}
        if record.generation and record.settled:
            # Survivors, and nodes that know of a later generation, need a moment to reconnect.
            self._settled_until = now + reconnect_time
        return record

    def on_start(self, number: int) -> None:
        """Notes that this coordinator has started a generation of its own."""
        self.has_started_one = True
        self._age = (number, math.inf)
        self._spare_ids = set()

    def ready_at(self, connected: Container[str]) -> float:
        """Returns from when on a generation may be formed."""
        has_all_spares = all(spare_id in connected for spare_id in self._spare_ids)
        spares_due = -math.inf if has_all_spares else self._adopted_at + _SPARES_TIMEOUT
        return max(self._settled_until, spares_due)

    def find_lost(
        self,
        running: GenerationState,
        *,
        voter_set: VoterSet | None,
        members: Sequence[Member],
        is_overdue: bool,
    ) -> Iterator[LostMember]:
        """Yields the members that have yet to connect, and are not worth waiting for."""
        voters = {voter.group_rank: voter for voter in voter_set.voters} if voter_set else {}
        exited = voter_set.gone if voter_set else ()
        unreachable = self.unreachable.get(running.generation.ticket, ())
        candidates = running.unheard if is_overdue else running.unheard & voters.keys()
        for group_rank in sorted(candidates):
            voter = voters.get(group_rank)
            name = voter.name if voter else f"the node of group rank {group_rank}"
            if group_rank < len(members):
                name = members[group_rank].name
            if voter and voter.id in exited:
                yield LostMember(name, group_rank, "connection closed")
            elif voter and voter.id in unreachable:
                yield LostMember(name, group_rank, "no answer")
            elif is_overdue:
                yield LostMember(name, group_rank, "it did not reconnect")
