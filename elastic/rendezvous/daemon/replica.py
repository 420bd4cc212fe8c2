"""One of several daemons on one etcd: it leads, or it stands by to."""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Awaitable, Callable

from elastic.phrases import count
from elastic.rendezvous import stored
from elastic.rendezvous.endpoint import host_and_port
from elastic.rendezvous.etcd import election
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
from elastic.rendezvous.etcd.settings import EtcdSettings
from elastic.rendezvous.etcd.tenure import Keys, Tenure
from elastic.rendezvous.machine import this_machine
from elastic.rendezvous.office import Office, log
from elastic.rendezvous.server import RendezvousServer
from elastic.rendezvous.stored import Contact

LEASE_TTL = 4.0
_RETRY = 0.25


class Replica:
    def __init__(
        self,
        server: RendezvousServer,
        settings: EtcdSettings,
        listening: tuple[str, int],
        keep_past_for: float,
        on_role: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._server, self._settings, self._listening = server, settings, listening
        self._keep_past_for, self._on_role = keep_past_for, on_role
        self._etcd, self._keys = Etcd(settings), Keys.of_daemon(settings.prefix)
        self._id = secrets.token_hex(8)
        self._told = ""
        self._admitted = False

    async def run(self) -> None:
        """Until cancelled. Raises if etcd refuses us from the start."""
        try:
            while True:
                try:
                    await self._take_part()
                except (EtcdUnavailableError, EtcdRefusedError) as error:
                    if isinstance(error, EtcdRefusedError) and not self._admitted:
                        raise
                    self._stand_by(f"it cannot use {self._settings}: {error}")
                    await asyncio.sleep(_RETRY)
        finally:
            await self._etcd.close()

    async def _take_part(self) -> None:
        """Lead or follow for one term."""
        key = self._keys.election
        entry, revision = await self._etcd.get(key)
        self._admitted = True
        leader = stored.load_contact(f"etcd key {key}", entry.value) if entry else None
        contact = await self._contact()
        if (
            entry
            and leader
            and not (_has_our_port(leader, contact) or await election.is_dead(leader))
        ):
            where = host_and_port(leader.address, leader.port)
            self._stand_by(f"{leader.name} at {where} leads")
            changed = self._etcd.wait_for_change(key, revision, entry.revision)
            await election.first_of(changed, _until_dead(leader))
            return

        tenure = Tenure(self._etcd, self._keys, LEASE_TTL, time.monotonic)
        try:
            if await tenure.campaign(contact, entry.revision if entry else 0):
                await self._lead(tenure)
        finally:
            await self._on_role(False)
            await tenure.resign()

    async def _contact(self) -> Contact:
        address, port = self._listening
        if address in ("0.0.0.0", "::"):
            address = await self._etcd.own_address()
        return Contact(self._id, socket.gethostname(), address, port, this_machine())

    async def _lead(self, tenure: Tenure) -> None:
        office = Office("", tenure, keep_past_for=self._keep_past_for)

        async def hold() -> None:
            office.restore(await tenure.load())
            self._told = ""
            log.info(
                "leading, with %s from %s", count(len(office.jobs), "running job"), self._settings
            )
            await self._on_role(True)
            await self._server.hold(office)

        await election.serve_term(hold(), self._etcd, self._keys, tenure, LEASE_TTL)
        self._stand_by("its term has ended")

    def _stand_by(self, why: str) -> None:
        self._server.standby = f"this replica stands by: {why}"
        if why != self._told:
            self._told = why
            log.info("standing by: %s", why)


def _has_our_port(leader: Contact, us: Contact) -> bool:
    """Then it is ourselves, or the process that we were before a restart."""
    return (leader.machine, leader.address, leader.port) == (us.machine, us.address, us.port)


async def _until_dead(leader: Contact) -> None:
    """A connection that we hold open closes the moment its process dies."""
    if not election.can_dial(leader):
        await asyncio.Event().wait()
    while not await election.is_dead(leader):
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(leader.address, leader.port)
            with contextlib.closing(writer):
                while await reader.read(4096):
                    pass
        await asyncio.sleep(_RETRY / 5)
