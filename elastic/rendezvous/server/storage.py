"""A job as it is kept in etcd or SQLite: JSON, with a format version."""

import json
from dataclasses import dataclass, replace
from typing import Any, Protocol

from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.admin import GenerationView
from elastic.rendezvous.protocol.messages import JobSpec, JobState, Member

FORMAT_VERSION = 1


class FormatError(ValueError):
    """Stored data that this version cannot read. It is never overwritten."""


class StorageError(Exception):
    """Storage that cannot be written now. Whether this write took effect is unknown."""


class LeadershipLostError(Exception):
    """Another host has taken over."""


@dataclass(frozen=True)
class LeaderAddress:
    """Where an elected host listens."""

    id: str
    name: str
    address: str
    port: int
    # Tells whose loopback a loopback address is.
    machine: str


@dataclass(frozen=True)
class StoredJob:
    name: str
    spec: JobSpec
    record: JobState
    # Unix time.
    updated: float
    generations: tuple[GenerationView, ...] = ()
    host: LeaderAddress | None = None
    # Of the record's generation. Kept apart, since they are large and change less often.
    members: tuple[Member, ...] = ()


class JobStorage(Protocol):
    """Where a host commits its jobs. Nothing reaches a node before it is saved here."""

    async def save(self, job: StoredJob, with_members: bool) -> None: ...

    async def delete(self, name: str) -> None: ...

    def in_office(self) -> bool:
        """False once another host may have been elected."""


def dump(value: StoredJob | LeaderAddress) -> bytes:
    fields = codec.to_json(replace(value, members=()) if isinstance(value, StoredJob) else value)
    fields.pop("members", None)
    return _dump(fields)


def dump_members(job: StoredJob) -> bytes:
    return _dump({"names_and_workers": [[member.name, member.workers] for member in job.members]})


def dump_mark() -> bytes:
    """The value of a key that says everything by being there."""
    return _dump({})


def load_contact(where: str, data: bytes) -> LeaderAddress:
    try:
        contact = codec.from_json(LeaderAddress, _load(where, data))
    except codec.WireError as error:
        raise _damaged(where, error) from None
    if not (contact.address and 0 < contact.port < 1 << 16):
        raise _damaged(where, "it names no address and port")
    return contact


def load_job(where: str, record: bytes, members: bytes | None) -> StoredJob:
    fields = _load(where, record)
    pairs = _load(where, members).get("names_and_workers", []) if members else []
    try:
        fields["members"] = []
        first_rank = 0
        for name, workers in pairs:
            fields["members"].append({"name": name, "first_rank": first_rank, "workers": workers})
            first_rank += workers
        job = codec.from_json(StoredJob, fields)
    except (TypeError, ValueError) as error:
        raise _damaged(where, error) from None
    if not (job.name and job.spec.min_nodes and job.record.run):
        raise _damaged(where, "fields are missing")
    return job


def _dump(fields: dict[str, Any]) -> bytes:
    versioned = {"format": FORMAT_VERSION, **fields}
    return json.dumps(versioned, ensure_ascii=False, separators=(",", ":")).encode()


def _load(where: str, data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise _damaged(where, error) from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise _damaged(where, "it has no format version")
    if fields["format"] > FORMAT_VERSION:
        raise FormatError(
            f"{where} has format {fields['format']}, and this version reads up to "
            f"{FORMAT_VERSION}. Upgrade elastic-run."
        )
    return fields


def _damaged(where: str, why: object) -> FormatError:
    return FormatError(f"{where} is not a record of ours ({why}). Delete it, or use another place.")
