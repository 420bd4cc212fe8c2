"""Defines what is kept in etcd and in `--data-dir`. `protos/` mirrors it field by field.

These are stored as JSON, so the names of their fields, at every depth, are a released format.
"""

from dataclasses import dataclass

from elastic.rendezvous.protocol.admin import Departure, GenerationView
from elastic.rendezvous.protocol.messages import GoodputTotals, JobSpec, JobState, Member

_HIGHEST_PORT = 65535


@dataclass(frozen=True)
class LeaderAddress:
    """Where an elected host listens."""

    id: str
    name: str
    address: str
    port: int
    # Tells whose loopback a loopback address is.
    machine: str

    @property
    def is_complete(self) -> bool:
        return bool(self.address) and 0 < self.port <= _HIGHEST_PORT


@dataclass(frozen=True)
class StoredJob:
    """All that a new host needs to carry a job on, or to list it once it has ended."""

    name: str
    spec: JobSpec
    record: JobState
    # Unix time.
    updated: float
    generations: tuple[GenerationView, ...] = ()
    host: LeaderAddress | None = None
    # Of the record's generation. Kept apart, since they are large and change less often.
    members: tuple[Member, ...] = ()
    departures: tuple[Departure, ...] = ()
    # The record's `tally`, and the training of its generation as well.
    totals: GoodputTotals | None = None
    # Unix time at which the job was last known to have a node, and those totals.
    attended: float = 0.0
