"""Finding the launcher that etcd has elected to host the coordinator, or becoming it."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace

from elastic.net import probe
from elastic.net.address import host_and_port, is_loopback
from elastic.net.machine import this_machine
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.client.resolver import UNPROTECTED, RefusedError, Resolver
from elastic.rendezvous.etcd import election
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
from elastic.rendezvous.etcd.election import Keys, LeaderLease
from elastic.rendezvous.etcd.failover import LeaderAnnouncer, UnreachableLeaderMonitor
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import FAREWELL_TIMEOUT, RendezvousServer
from elastic.rendezvous.server.storage import FormatError, LeaderAddress

# An election takes a few writes to etcd's disk.
_TURN = 0.1


class EtcdResolver(Resolver):
    def __init__(
        self,
        settings: EtcdSettings,
        *,
        job: str,
        spec: JobSpec,
        node_id: str,
        node_name: str,
        local_addr: str | None,
        participant: Participant,
        security: Security,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(settings)
        self._etcd = Etcd(settings)
        self._keys = Keys.of_job(settings.prefix, job)
        self._job = job
        self._spec = spec
        self._node = (node_id, node_name)
        self._local_addr = local_addr
        self._participant = participant
        self._security = security
        self._warn = warn
        # The election key as last read: the store's revision, and the key's.
        self._seen = (0, 0)
        self._pause = 0.0
        self._server: RendezvousServer | None = None
        self._contact: LeaderAddress | None = None
        self._term: asyncio.Task[None] | None = None
        self._handover = LeaderAnnouncer(security, self._reach)
        self._stranded = UnreachableLeaderMonitor(self._etcd, self._keys, job, spec, node_id)

    async def find(self) -> Route:
        try:
            return await self._ask_etcd_or_successor()
        except EtcdUnavailableError as error:
            raise UnreachableError(str(error)) from None
        except (EtcdRefusedError, FormatError) as error:
            # A running job waits for etcd to be put right.
            raise (UnreachableError if self._participant.record else RefusedError)(
                str(error)
            ) from None

    async def replaced(self) -> None:
        await self._etcd.wait_for_change(self._keys.election, *self._seen)

    def on_connected(self, by_daemon: bool) -> None:
        self._pause = 0.0
        self._stranded.reached()

    def on_failure(self, silent: bool) -> None:
        self._handover.on_failure()
        # The first retry is at once. Later ones leave etcd in peace, unless it has news.
        self._pause = min(2 * self._pause + 0.001, 1.0)

    async def close(self) -> None:
        if self._term is not None:
            self._term.cancel()
            await asyncio.wait([self._term], timeout=2 * FAREWELL_TIMEOUT)
        if self._server is not None:
            await self._server.stop()
        await self._etcd.close()

    async def _ask_etcd_or_successor(self) -> Route:
        try:
            return await election.first_of(self._ask_etcd(), self._handover.wait_for_successor())
        except (EtcdUnavailableError, EtcdRefusedError):
            # With no route to etcd, that fails sooner than any successor can answer.
            if route := await self._handover.try_successor():
                return route
            raise

    async def _ask_etcd(self) -> Route:
        if self._pause:
            await self._wait_for_news(self._pause)
        while (route := await self._look()) is None:
            pass
        return route

    async def _look(self) -> Route | None:
        """None if the election key has changed, and must be read again."""
        announced = self._handover.successor
        entry, revision = await self._etcd.get(self._keys.election)
        self._seen = (revision, entry.revision if entry else 0)
        host = storage.load_contact(f"etcd key {entry.key}", entry.value) if entry else None
        self._handover.read_in_etcd(host, outdated=announced)
        ours = host is not None and host == self._contact
        if host is not None and not (ours and (self._term is None or self._term.done())):
            try:
                return await election.first_of(self._reach(host), self.replaced())
            except probe.PortClosedError:
                pass
            except UnreachableError:
                work = self._participant.status.worker_group
                if not await self._stranded.may_take_over(self._seen[1], work):
                    raise
        if ours or not await self._wait_for_news(self._turn()):
            await self._campaign()
        return None

    async def _reach(self, host: LeaderAddress) -> Route:
        if not election.can_dial(host):
            raise RefusedError(
                f"{host.name} hosts job {self._job} at {host.address}, which is its own loopback. "
                "Give every node --local-addr, or an etcd address that is not loopback."
            )
        try:
            route = await probe.reach(host.address, host.port)
        except UnreachableError as error:
            where = host_and_port(host.address, host.port)
            raise type(error)(f"its host is {host.name} at {where}: {error}") from None
        # Not the route's: on the host's own machine that could be any of its addresses.
        own = (
            await self._etcd.own_address() if is_loopback(route.own_address) else route.own_address
        )
        return replace(route, own_address=own)

    def _turn(self) -> float:
        """How long to let others go first, so that a thousand nodes do not all write at once."""
        record = self._participant.record
        work = self._participant.status.worker_group
        if record is None:
            return 0.0
        if work is None or record.generation is None or work.ticket != record.generation.ticket:
            return _TURN * (1 + 4 * math.sqrt(random.random()))
        place = work.assignment.group_rank
        place -= record.host_seat is not None and record.host_seat < place
        return _TURN * math.log2(1 + place)

    async def _wait_for_news(self, timeout: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.replaced()
                return True
        return False

    async def _campaign(self) -> None:
        if self._term is not None:
            self._term.cancel()
            await asyncio.gather(self._term, return_exceptions=True)
        server, contact = await self._listen()
        if await election.is_dead(contact):
            # Every node, this one too, would take us for dead and call the next election.
            raise RefusedError(
                f"this node listens on port {contact.port}, but {contact.address} refuses "
                "connections to it. Give --local-addr an address of this machine that the other "
                "nodes can reach, and check its firewall."
            )
        spec = self._spec
        ttl = min(max(spec.heartbeat_timeout, election.SHORTEST_LEASE), spec.unattended_limit)
        tenure = LeaderLease(self._etcd, self._keys, ttl, time.monotonic)
        # By then no worker of a host that has fallen silent can be running.
        records_live_for = spec.unattended_limit + 3 * spec.heartbeat_timeout
        server.standby = "its host is taking office"
        try:
            if not await tenure.campaign(contact, self._seen[1], records_live_for):
                await tenure.resign()
                return
            jobs = await tenure.load()
        except FormatError:
            await tenure.resign()
            raise
        last = jobs[0].host if jobs else None
        office = JobRegistry(contact.id, tenure, contact=contact, only_job=self._job)
        is_dead = last is not None and await election.is_dead(last)
        office.restore(jobs, is_dead)

        async def announce() -> None:
            if last and last != contact and not is_dead and election.can_dial(last):
                await self._handover.announce(contact, last, spec.heartbeat_timeout)

        async def hold() -> None:
            async with asyncio.TaskGroup() as tasks:
                announcing = tasks.create_task(announce())
                await server.hold(office)
                announcing.cancel()

        self._term = asyncio.create_task(
            election.serve_term(hold(), self._etcd, self._keys, tenure, ttl)
        )

    async def _listen(self) -> tuple[RendezvousServer, LeaderAddress]:
        if self._server is None or self._contact is None:
            address = self._local_addr or await self._etcd.own_address()
            private = is_loopback(address)
            self._server = RendezvousServer(self._security)
            self._handover.serve_on(self._server.grpc)
            port = await self._server.start(host_and_port(address if private else "::", 0))
            self._contact = LeaderAddress(*self._node, address, port, this_machine())
            if not (private or self._security.authenticates):
                self._warn(UNPROTECTED.format(host_and_port(address, port)))
        return self._server, self._contact
