"""Defines what a host needs of storage, and the format kept there: JSON, with a version."""

import json
from dataclasses import replace
from typing import Any, Protocol

from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.stored import LeaderAddress, StoredJob

FORMAT_VERSION = 1


class FormatError(ValueError):
    """Stored data that this version cannot read. It is never overwritten."""


class StorageError(Exception):
    """Storage that cannot be written now. Whether this write took effect is unknown."""


class LeadershipLostError(Exception):
    """Another host has taken over."""


class JobStorage(Protocol):
    """Where a host commits its jobs. Nothing reaches a node before it is saved here."""

    async def save(self, job: StoredJob, with_members: bool) -> None:
        """Writes a job durably. Raises `StorageError` or `LeadershipLostError`."""

    async def delete(self, name: str) -> None:
        """Removes a job. Raises as `save` does."""

    def is_leader(self) -> bool:
        """Returns False once another host may have been elected."""


def dump(value: StoredJob | LeaderAddress) -> bytes:
    """Serializes an address, or a job without its members."""
    if isinstance(value, StoredJob):
        value = replace(value, members=())
    fields = codec.to_json(value)
    fields.pop("members", None)
    return _dump(fields)


def dump_members(job: StoredJob) -> bytes:
    """Serializes a job's members compactly. Their ranks follow from their order."""
    return _dump({"names_and_workers": [[member.name, member.workers] for member in job.members]})


def dump_mark() -> bytes:
    """Returns the value of a key that says everything by being there."""
    return _dump({})


def load_leader_address(where: str, data: bytes) -> LeaderAddress:
    """Reads an address. `where` names its place, for a `FormatError`."""
    try:
        address = codec.from_json(LeaderAddress, _load(where, data))
    except codec.WireError as error:
        raise _damaged(where, error) from None
    if not address.is_complete:
        raise _damaged(where, "it names no address and port")
    return address


def load_job(where: str, record: bytes, members: bytes | None) -> StoredJob:
    """Reads what `dump` and `dump_members` wrote. `where` names its place, for a `FormatError`."""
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
