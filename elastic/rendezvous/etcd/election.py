"""Elects a leader through an etcd lease, and fences the leader's writes on that election.

Holding a lease proves nothing to anyone else. What stops a deposed host is that each of its
writes compares the election key, inside the transaction.
"""

import asyncio
import logging
import urllib.parse
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

from elastic.concurrency.tasks import first_of
from elastic.net import probe
from elastic.net.address import is_loopback
from elastic.net.machine import this_machine
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError, Put
from elastic.rendezvous.protocol.stored import LeaderAddress, StoredJob
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.storage import LeadershipLostError, StorageError

_log = logging.getLogger(__name__)

# We step down a little before etcd would depose us, since clocks run at different speeds.
_TRUSTED_SHARE_OF_TTL = 0.95
_RENEWALS_PER_TTL = 5
# etcd grants no less.
SHORTEST_LEASE = 2.0

_PROBE_TIMEOUT = 0.5


@dataclass(frozen=True)
class Keys:
    """The keys of one election, and of the records that its winner may write."""

    # Holds the leader's address, for as long as its lease lives.
    election: str
    jobs_folder: str
    # Every record that this election governs is below it.
    scope: str
    # Below it, nodes note that they cannot reach the leader.
    stranded: str = ""

    @classmethod
    def of_job(cls, prefix: str, job: str) -> Self:
        """Returns the keys by which a job's launchers elect one of themselves."""
        folder = f"{prefix}/jobs/{_quote(job)}/"
        return cls(
            election=f"{folder}host",
            jobs_folder=f"{prefix}/jobs/",
            scope=folder,
            stranded=f"{prefix}/stranded/{_quote(job)}/",
        )

    @classmethod
    def of_daemon(cls, prefix: str) -> Self:
        """Returns the keys by which the daemon's replicas elect a leader."""
        folder = f"{prefix}/daemon/jobs/"
        return cls(election=f"{prefix}/daemon/leader", jobs_folder=folder, scope=folder)

    def record(self, job: str) -> str:
        return f"{self.jobs_folder}{_quote(job)}/record"

    def members(self, job: str) -> str:
        return f"{self.jobs_folder}{_quote(job)}/members"


class LeaderLease:
    """A `JobStorage` in etcd. It has no loop and no sleep, so a simulation can drive it too."""

    def __init__(self, etcd: Etcd, keys: Keys, ttl: float, clock: Callable[[], float]) -> None:
        # Of the election key, as we wrote it.
        self.revision = 0
        self._etcd = etcd
        self._keys = keys
        self._ttl = ttl
        self._clock = clock
        self._lease = 0
        self._record_lease = 0
        self._valid_until = 0.0
        self._record_revisions: dict[str, int] = {}

    def is_leader(self) -> bool:
        return self._clock() < self._valid_until

    async def campaign(
        self, leader: LeaderAddress, replacing: int, records_live_for: float = 0
    ) -> bool:
        """Tries to win, which it does if the election key still has the revision `replacing`.

        That is 0 if there is no such key. With `records_live_for`, records expire that long after
        this host's last sign of life.
        """
        key = self._keys.election
        asked_at = self._clock()
        self._lease = await self._etcd.grant(self._ttl)
        claim = Put(key, storage.dump(leader), self._lease)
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
        self._valid_until = asked_at + self._ttl * _TRUSTED_SHARE_OF_TTL
        return True

    async def load(self) -> list[StoredJob]:
        """Reads every job that this election governs."""
        entries = {entry.key: entry for entry in await self._etcd.get_prefix(self._keys.scope)}
        jobs = []
        for key, entry in entries.items():
            if not key.endswith("/record"):
                continue
            members = entries.get(key.removesuffix("record") + "members")
            members_data = members.value if members else None
            jobs.append(storage.load_job(f"etcd key {key}", entry.value, members_data))
            self._record_revisions[key] = entry.revision
        return jobs

    async def renew(self) -> None:
        """Extends the lease, and with it the time for which `is_leader` holds."""
        asked_at = self._clock()
        ttl = await self._etcd.renew(self._lease)
        if self._record_lease:
            record_ttl = await self._etcd.renew(self._record_lease)
            if not record_ttl:
                ttl = 0
        # Once lapsed it stays so: the nodes may have been given up by then.
        if self.is_leader():
            self._valid_until = asked_at + min(ttl, self._ttl) * _TRUSTED_SHARE_OF_TTL

    async def resign(self) -> None:
        """Steps down, and spares the next leader the wait for the lease if etcd can be reached."""
        self._valid_until = 0.0
        if self._lease:
            try:
                await self._etcd.revoke(self._lease)
            except (EtcdUnavailableError, EtcdRefusedError) as error:
                _log.debug("the lease is left to expire: %s", error)

    async def save(self, job: StoredJob, with_members: bool) -> None:
        key = self._keys.record(job.name)
        puts = [Put(key, storage.dump(job), self._record_lease)]
        if with_members:
            members_key = self._keys.members(job.name)
            puts.append(Put(members_key, storage.dump_members(job), self._record_lease))
        await self._commit(key, puts=puts, deletes=[])

    async def delete(self, name: str) -> None:
        key = self._keys.record(name)
        await self._commit(key, puts=[], deletes=[key, self._keys.members(name)])
        self._record_revisions.pop(key, None)

    def fence(self) -> dict[str, int]:
        """Returns the guard that fails once another leader has been elected."""
        return {self._keys.election: self.revision}

    async def _commit(self, record_key: str, puts: list[Put], deletes: list[str]) -> None:
        # A write that timed out may land later. The second guard keeps it from undoing a newer one.
        guards = self.fence() | {record_key: self._record_revisions.get(record_key, 0)}
        try:
            revision = await self._etcd.commit(guards, puts, deletes)
            if revision:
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
    """Escapes a job's name, so that the keys of job `a/b` are not below those of job `a`."""
    return urllib.parse.quote(job, safe="")


def can_dial(leader: LeaderAddress) -> bool:
    """Tells whether the address means here what it meant to the leader."""
    return not is_loopback(leader.address) or leader.machine == this_machine()


async def is_dead(leader: LeaderAddress) -> bool:
    """Tells whether its port refuses: a candidate keeps that for life. Silence proves nothing."""
    try:
        if can_dial(leader):
            await probe.reach(leader.address, leader.port, timeout=_PROBE_TIMEOUT)
    except probe.UnreachableError as error:
        return isinstance(error, probe.PortClosedError)
    return False


async def serve_term(
    serving: Coroutine[Any, Any, None], *, etcd: Etcd, keys: Keys, lease: LeaderLease, ttl: float
) -> None:
    """Runs `serving` until the lease has lapsed or the election key has changed."""

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(ttl / _RENEWALS_PER_TTL)
            try:
                await lease.renew()
            except EtcdUnavailableError as error:
                _log.debug("cannot renew the lease: %s", error)

    try:
        await first_of(
            serving,
            keep_renewing(),
            etcd.wait_for_change(keys.election, lease.revision, lease.revision),
        )
    finally:
        _log.debug("stepping down")
        await lease.resign()
