"""Being the host: an election won through a lease, and writes that are fenced on it.

Holding a lease proves nothing to anyone else. What stops a deposed host is that each of its
writes compares the election key, inside the transaction.
"""

import asyncio
import contextlib
import urllib.parse
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from elastic.net import probe
from elastic.net.address import is_loopback
from elastic.net.machine import this_machine
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError, Put
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.storage import (
    LeaderAddress,
    LeadershipLostError,
    StorageError,
    StoredJob,
)

# We step down a little before etcd would depose us, since clocks run at different speeds.
_TRUSTED_SHARE_OF_TTL = 0.95


@dataclass(frozen=True)
class Keys:
    election: str
    _jobs: str
    # Every record that this election governs is below it.
    scope: str
    stranded: str = ""

    @classmethod
    def of_job(cls, prefix: str, job: str) -> Self:
        folder = f"{prefix}/jobs/{_quote(job)}/"
        return cls(f"{folder}host", f"{prefix}/jobs/", folder, f"{prefix}/stranded/{_quote(job)}/")

    @classmethod
    def of_daemon(cls, prefix: str) -> Self:
        return cls(f"{prefix}/daemon/leader", f"{prefix}/daemon/jobs/", f"{prefix}/daemon/jobs/")

    def record(self, job: str) -> str:
        return f"{self._jobs}{_quote(job)}/record"

    def members(self, job: str) -> str:
        return f"{self._jobs}{_quote(job)}/members"


class LeaderLease:
    """A `Ledger` in etcd. It has no loop and no sleep, so a simulation can drive it too."""

    def __init__(self, etcd: Etcd, keys: Keys, ttl: float, clock: Callable[[], float]) -> None:
        self.revision = 0
        self._etcd = etcd
        self._keys = keys
        self._ttl = ttl
        self._clock = clock
        self._lease = self._record_lease = 0
        self._valid_until = 0.0
        self._record_revisions: dict[str, int] = {}

    def in_office(self) -> bool:
        return self._clock() < self._valid_until

    async def campaign(
        self, contact: LeaderAddress, replacing: int, records_live_for: float = 0
    ) -> bool:
        """Win, if the election key still has the revision `replacing` (0 if there is none).

        With `records_live_for`, records expire that long after this host's last sign of life.
        """
        key = self._keys.election
        asked = self._clock()
        self._lease = await self._etcd.grant(self._ttl)
        claim = Put(key, storage.dump(contact), self._lease)
        revision = await self._etcd.commit({key: replacing}, [claim])
        if revision is None:
            # Or we won, and the answer was lost.
            entry, _ = await self._etcd.get(key)
            if entry is None or entry.lease != self._lease:
                return False
            revision = entry.revision
        if records_live_for:
            self._record_lease = await self._etcd.grant(records_live_for)
        self.revision = revision
        self._valid_until = asked + self._ttl * _TRUSTED_SHARE_OF_TTL
        return True

    async def load(self) -> list[StoredJob]:
        entries = {entry.key: entry for entry in await self._etcd.get_prefix(self._keys.scope)}
        jobs = []
        for key, entry in entries.items():
            if key.endswith("/record"):
                members = entries.get(key.removesuffix("record") + "members")
                jobs.append(
                    storage.load_job(
                        f"etcd key {key}", entry.value, members.value if members else None
                    )
                )
                self._record_revisions[key] = entry.revision
        return jobs

    async def renew(self) -> None:
        asked = self._clock()
        ttl = await self._etcd.renew(self._lease)
        if self._record_lease and not await self._etcd.renew(self._record_lease):
            ttl = 0
        # Once lapsed it stays so: the nodes may have been given up by then.
        if self.in_office():
            self._valid_until = asked + min(ttl, self._ttl) * _TRUSTED_SHARE_OF_TTL

    async def resign(self) -> None:
        self._valid_until = 0.0
        if self._lease:
            with contextlib.suppress(EtcdUnavailableError, EtcdRefusedError):
                await self._etcd.revoke(self._lease)

    async def save(self, job: StoredJob, with_members: bool) -> None:
        key = self._keys.record(job.name)
        puts = [Put(key, storage.dump(job), self._record_lease)]
        if with_members:
            puts.append(
                Put(self._keys.members(job.name), storage.dump_members(job), self._record_lease)
            )
        await self._commit(key, puts, [])

    async def delete(self, name: str) -> None:
        key = self._keys.record(name)
        await self._commit(key, [], [key, self._keys.members(name)])
        self._record_revisions.pop(key, None)

    def fence(self) -> dict[str, int]:
        return {self._keys.election: self.revision}

    async def _commit(self, record_key: str, puts: list[Put], deletes: list[str]) -> None:
        # A write that timed out may land later. The second guard keeps it from undoing a newer one.
        guards = self.fence() | {record_key: self._record_revisions.get(record_key, 0)}
        try:
            if revision := await self._etcd.commit(guards, puts, deletes):
                self._record_revisions[record_key] = revision
                return
            for key, expected in self.fence().items():
                entry, _ = await self._etcd.get(key)
                if entry is None or entry.revision != expected:
                    self._valid_until = 0.0
                    raise LeadershipLostError
            entry, _ = await self._etcd.get(record_key)
        except EtcdUnavailableError as error:
            raise StorageError(f"etcd: {error}") from None
        except EtcdRefusedError as error:
            raise StorageError(str(error)) from None
        self._record_revisions[record_key] = entry.revision if entry else 0
        raise StorageError("etcd's answer to an earlier write was lost")


def _quote(job: str) -> str:
    """So that job `a` has no key below job `a/b`'s, nor the reverse."""
    return urllib.parse.quote(job, safe="", errors="backslashreplace")


# MERGED
# What launchers and daemon replicas both do to take office, and to stay in it.


# etcd grants no less.
SHORTEST_LEASE = 2.0

_T = TypeVar("_T")


def can_dial(contact: LeaderAddress) -> bool:
    return not is_loopback(contact.address) or contact.machine == this_machine()


async def is_dead(contact: LeaderAddress, timeout: float = 0.5) -> bool:
    """A candidate keeps its port for life, so a refusal is proof. Silence proves nothing."""
    try:
        if can_dial(contact):
            await probe.reach(contact.address, contact.port, timeout=timeout)
    except probe.UnreachableError as error:
        return isinstance(error, probe.PortClosedError)
    return False


async def first_of(*works: Coroutine[Any, Any, _T]) -> _T:
    """The result of whichever ends first. The others are cancelled, and have ended too."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def serve_term(
    holding: Coroutine[Any, Any, None], etcd: Etcd, keys: Keys, tenure: LeaderLease, ttl: float
) -> None:
    """Runs `holding` until the lease has lapsed or the election key has changed."""

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(ttl / 5)
            with contextlib.suppress(EtcdUnavailableError):
                await tenure.renew()

    try:
        await first_of(
            holding,
            keep_renewing(),
            etcd.wait_for_change(keys.election, tenure.revision, tenure.revision),
        )
    finally:
        await tenure.resign()
