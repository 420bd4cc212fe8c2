"""Runs one of several daemons on one etcd: it leads, or it stands by to."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable

from elastic.concurrency.backoff import Backoff
from elastic.concurrency.tasks import first_of
from elastic.formatting import count
from elastic.net.address import host_and_port
from elastic.net.machine import this_machine
from elastic.rendezvous.etcd import election
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
from elastic.rendezvous.etcd.election import Keys, LeaderLease
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import RendezvousServer

_log = logging.getLogger(__name__)

LEASE_TTL = 4.0
_WILDCARD_ADDRESSES = ("0.0.0.0", "::")


class Replica:
    """Takes part in the replicas' election. `on_role` is told whether this one leads."""

    def __init__(
        self,
        server: RendezvousServer,
        settings: EtcdSettings,
        *,
        listening_on: tuple[str, int],
        keep_past_for: float,
        on_role: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._server = server
        self._settings = settings
        self._listening_on = listening_on
        self._keep_past_for = keep_past_for
        self._on_role = on_role
        self._etcd = Etcd(settings)
        self._keys = Keys.of_daemon(settings.prefix)
        self._id = secrets.token_hex(8)
        self._logged_reason = ""
        self._etcd_has_answered = False

    async def run(self) -> None:
        """Runs until it is cancelled. Raises if etcd refuses us from the start."""
        backoff = Backoff(first=0.05, longest=0.25, growth=2)
        try:
            while True:
                try:
                    await self._lead_or_follow()
                    backoff.reset()
                except (EtcdUnavailableError, EtcdRefusedError) as error:
                    if isinstance(error, EtcdRefusedError) and not self._etcd_has_answered:
                        raise
                    self._stand_by(f"it cannot use {self._settings}: {error}")
                    await asyncio.sleep(backoff.next_delay())
        finally:
            await self._etcd.close()

    async def _lead_or_follow(self) -> None:
        """Leads or follows for one term."""
        key = self._keys.election
        entry, store_revision = await self._etcd.get(key)
        self._etcd_has_answered = True
        election_revision = entry.revision if entry else 0
        leader = storage.load_leader_address(f"etcd key {key}", entry.value) if entry else None
        us = await self._own_address()
        if leader and not _has_our_port(leader, us):
            leader_is_dead = await election.is_dead(leader)
            if not leader_is_dead:
                where = host_and_port(leader.address, leader.port)
                self._stand_by(f"{leader.name} at {where} leads")
                changed = self._etcd.wait_for_change(key, store_revision, election_revision)
                await first_of(changed, _wait_until_dead(leader))
                return

        lease = LeaderLease(self._etcd, self._keys, ttl=LEASE_TTL, clock=time.monotonic)
        try:
            if await lease.campaign(us, election_revision):
                await election.serve_term(
                    self._lead(lease), etcd=self._etcd, keys=self._keys, lease=lease, ttl=LEASE_TTL
                )
                self._stand_by("its term has ended")
        finally:
            await self._on_role(False)
            await lease.resign()

    async def _own_address(self) -> LeaderAddress:
        address, port = self._listening_on
        if address in _WILDCARD_ADDRESSES:
            address = await self._etcd.own_address()
        name = socket.gethostname()
        return LeaderAddress(self._id, name, address=address, port=port, machine=this_machine())

    async def _lead(self, lease: LeaderLease) -> None:
        registry = JobRegistry("", lease, keep_past_for=self._keep_past_for)
        registry.restore(await lease.load())
        self._logged_reason = ""
        jobs = count(len(registry.jobs), "running job")
        _log.info("leading, with %s from %s", jobs, self._settings)
        await self._on_role(True)
        await self._server.serve(registry)

    def _stand_by(self, why: str) -> None:
        self._server.standby = f"this replica stands by: {why}"
        if why != self._logged_reason:
            self._logged_reason = why
            _log.info("standing by: %s", why)


def _has_our_port(leader: LeaderAddress, us: LeaderAddress) -> bool:
    """Tells whether the leader is ourselves, or the process that we were before a restart."""
    return (leader.machine, leader.address, leader.port) == (us.machine, us.address, us.port)


async def _wait_until_dead(leader: LeaderAddress) -> None:
    """Holds a connection to the leader open, since that closes the moment its process dies."""
    if not election.can_dial(leader):
        await asyncio.Event().wait()
    backoff = Backoff(first=0.01, longest=0.05, growth=2)
    while not await election.is_dead(leader):
        # However the connection ends, `is_dead` tells what that means.
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(leader.address, leader.port)
            with contextlib.closing(writer):
                while await reader.read(4096):
                    pass
        await asyncio.sleep(backoff.next_delay())
