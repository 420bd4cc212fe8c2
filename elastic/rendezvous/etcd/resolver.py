"""Finds the launcher that etcd has elected to host the coordinator, or becomes it."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace

from elastic.concurrency.backoff import Backoff
from elastic.concurrency.tasks import first_of
from elastic.net import probe
from elastic.net.address import host_and_port, is_loopback
from elastic.net.machine import this_machine
from elastic.net.probe import Route, UnreachableError
from elastic.net.security import Security
from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.client.resolver import UNPROTECTED_WARNING, RefusedError, Resolver
from elastic.rendezvous.etcd import election
from elastic.rendezvous.etcd.client import Etcd, EtcdRefusedError, EtcdUnavailableError
from elastic.rendezvous.etcd.election import Keys, LeaderLease
from elastic.rendezvous.etcd.failover import LeaderAnnouncer, UnreachableLeaderMonitor
from elastic.rendezvous.options import EtcdSettings
from elastic.rendezvous.protocol.messages import JobSpec, wire_text
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server import storage
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.service import SHUTDOWN_TIMEOUT, RendezvousServer
from elastic.rendezvous.server.storage import FormatError

_log = logging.getLogger(__name__)

# An election takes a few writes to etcd's disk. Candidates wait multiples of this for one another.
_ELECTION_TIME = 0.1


class EtcdResolver(Resolver):
    """Reads the host's address from etcd. If there is no live host, it campaigns to be the next."""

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
        self._job = wire_text(job)
        self._spec = spec
        self._node_id = node_id
        self._node_name = node_name
        self._local_addr = local_addr
        self._participant = participant
        self._security = security
        self._warn = warn
        self._etcd = Etcd(settings)
        self._keys = Keys.of_job(settings.prefix, self._job)

        # As of the last read of the election key: the store's revision, and the key's or 0.
        self._store_revision = 0
        self._election_revision = 0
        # The first retry is at once. Later ones leave etcd in peace, unless the host changes.
        self._backoff = Backoff(first=0.001, longest=1.0, growth=2)
        self._retry_delay = 0.0

        # Both are set at the first campaign, and kept for life.
        self._server: RendezvousServer | None = None
        self._own_address: LeaderAddress | None = None
        # Runs for as long as this node is the host.
        self._term: asyncio.Task[None] | None = None
        self._announcer = LeaderAnnouncer(security, self._reach)
        self._unreachable_leader = UnreachableLeaderMonitor(
            self._etcd, self._keys, job=self._job, spec=spec, node_id=node_id
        )

    async def find(self) -> Route:
        try:
            return await self._ask_etcd_or_successor()
        except EtcdUnavailableError as error:
            raise UnreachableError(str(error)) from None
        except (EtcdRefusedError, FormatError) as error:
            if self._participant.record:
                # A running job waits for etcd to be put right.
                raise UnreachableError(str(error)) from None
            raise RefusedError(str(error)) from None

    async def wait_until_replaced(self) -> None:
        await self._etcd.wait_for_change(
            self._keys.election, self._store_revision, self._election_revision
        )

    def on_connected(self, by_daemon: bool) -> None:
        self._retry_delay = 0.0
        self._backoff.reset()
        self._unreachable_leader.reset()

    def on_failure(self, silent: bool) -> None:
        self._announcer.on_failure()
        self._retry_delay = self._backoff.next_delay()

    async def close(self) -> None:
        if self._term is not None:
            self._term.cancel()
            await asyncio.wait([self._term], timeout=2 * SHUTDOWN_TIMEOUT)
        if self._server is not None:
            await self._server.stop()
        await self._etcd.close()

    # Finding the host

    async def _ask_etcd_or_successor(self) -> Route:
        try:
            return await first_of(self._ask_etcd(), self._announcer.wait_for_successor())
        except (EtcdUnavailableError, EtcdRefusedError):
            # With no route to etcd, that fails sooner than any successor can answer.
            route = await self._announcer.try_successor()
            if route is None:
                raise
            return route

    async def _ask_etcd(self) -> Route:
        if self._retry_delay:
            await self._replaced_within(self._retry_delay)
        while True:
            route = await self._reach_or_replace_host()
            if route is not None:
                return route

    async def _reach_or_replace_host(self) -> Route | None:
        """Returns a route, or None if the election key has changed and must be read again."""
        host = await self._read_election()
        is_us = host is not None and host == self._own_address
        has_stepped_down = is_us and (self._term is None or self._term.done())
        if host is not None and not has_stepped_down:
            try:
                return await first_of(self._reach(host), self.wait_until_replaced())
            except probe.PortClosedError:
                _log.debug("the host, %s, is dead", host.name)
            except UnreachableError:
                group = self._participant.status.worker_group
                if not await self._unreachable_leader.may_take_over(self._election_revision, group):
                    raise
        if not is_us:
            another_has_won = await self._replaced_within(self._campaign_delay())
            if another_has_won:
                return None
        await self._campaign()
        return None

    async def _read_election(self) -> LeaderAddress | None:
        announced = self._announcer.successor
        entry, self._store_revision = await self._etcd.get(self._keys.election)
        self._election_revision = entry.revision if entry else 0
        host = storage.load_leader_address(f"etcd key {entry.key}", entry.value) if entry else None
        self._announcer.on_etcd_read(host, outdated=announced)
        return host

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
        if not is_loopback(route.own_address):
            return route
        # On the host's own machine, the route could leave from any of its addresses.
        return replace(route, own_address=await self._etcd.own_address())

    async def _replaced_within(self, timeout: float) -> bool:
        try:
            async with asyncio.timeout(timeout):
                await self.wait_until_replaced()
        except TimeoutError:
            return False
        return True

    # Becoming the host

    def _campaign_delay(self) -> float:
        """Returns how long to let others go first, so that not all nodes write at once."""
        record = self._participant.record
        group = self._participant.status.worker_group
        if record is None:
            return 0.0
        if group is None or record.generation is None or group.ticket != record.generation.ticket:
            # A spare goes after the first member, and few spares go early.
            return _ELECTION_TIME * (1 + 4 * math.sqrt(random.random()))
        members_ahead = group.assignment.group_rank
        if record.host_seat is not None and record.host_seat < members_ahead:
            members_ahead -= 1
        return _ELECTION_TIME * math.log2(1 + members_ahead)

    async def _campaign(self) -> None:
        """Stands for election, and begins a term if this node wins."""
        if self._term is not None:
            self._term.cancel()
            await asyncio.gather(self._term, return_exceptions=True)
        server, address = await self._listen()
        if await election.is_dead(address):
            # Every node, this one too, would take us for dead and call the next election.
            raise RefusedError(
                f"this node listens on port {address.port}, but {address.address} refuses "
                "connections to it. Give --local-addr an address of this machine that the other "
                "nodes can reach, and check its firewall."
            )
        spec = self._spec
        ttl = min(max(spec.heartbeat_timeout, election.SHORTEST_LEASE), spec.unattended_limit)
        lease = LeaderLease(self._etcd, self._keys, ttl=ttl, clock=time.monotonic)
        # By then no worker of a host that has fallen silent can be running.
        records_live_for = spec.unattended_limit + 3 * spec.heartbeat_timeout
        server.standby = "its host is taking over"
        has_won = await lease.campaign(address, self._election_revision, records_live_for)
        _log.debug("this node has %s the election", "won" if has_won else "lost")
        if not has_won:
            await lease.resign()
            return
        try:
            jobs = await lease.load()
        except FormatError:
            await lease.resign()
            raise

        last_host = jobs[0].host if jobs else None
        last_host_is_dead = False
        if last_host is not None:
            last_host_is_dead = await election.is_dead(last_host)
        registry = JobRegistry(address.id, lease, address=address, only_job=self._job)
        registry.restore(jobs, last_host_is_dead)

        async def announce() -> None:
            if last_host is None or last_host == address or last_host_is_dead:
                return
            if election.can_dial(last_host):
                await self._announcer.announce(address, last_host, spec.heartbeat_timeout)

        async def serve() -> None:
            async with asyncio.TaskGroup() as tasks:
                announcing = tasks.create_task(announce())
                await server.serve(registry)
                announcing.cancel()

        term = election.serve_term(serve(), etcd=self._etcd, keys=self._keys, lease=lease, ttl=ttl)
        self._term = asyncio.create_task(term)

    async def _listen(self) -> tuple[RendezvousServer, LeaderAddress]:
        """Opens this node's port, the first time that it stands for election."""
        if self._server is None or self._own_address is None:
            address = self._local_addr or await self._etcd.own_address()
            is_private = is_loopback(address)
            self._server = RendezvousServer(self._security)
            self._announcer.serve_on(self._server.grpc)
            port = await self._server.start(host_and_port(address if is_private else "::", 0))
            self._own_address = LeaderAddress(
                id=self._node_id,
                name=self._node_name,
                address=address,
                port=port,
                machine=this_machine(),
            )
            if not (is_private or self._security.authenticates):
                self._warn(UNPROTECTED_WARNING.format(host_and_port(address, port)))
        return self._server, self._own_address
