"""Finds a host or becomes it, as the three real resolvers and the daemon's `Replica` do."""

import contextlib
import math

from elastic.net.probe import CONNECT_TIMEOUT
from elastic.rendezvous.etcd.client import EtcdUnavailableError
from elastic.rendezvous.etcd.election import LeaderLease
from elastic.rendezvous.etcd.failover import could_end_wait
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server import storage
from tests.unit.rendezvous.simulation.etcd import Client
from tests.unit.rendezvous.simulation.server import JOB, Registry, Server
from tests.unit.rendezvous.simulation.world import Process, Task, suspend

OPEN = "open"
REFUSED = "refused"
SILENT = "silent"


def dial(process, server, resume, timeout=CONNECT_TIMEOUT):
    world = process.world
    here = process.machine
    there = server.process.machine

    def answer():
        world.carry(there, here, resume, OPEN if server.process.alive else REFUSED)

    world.carry(here, there, answer)
    world.after(timeout, resume, SILENT)


async def reach(process, server, timeout=CONNECT_TIMEOUT):
    return await suspend(lambda resume: dial(process, server, resume, timeout))


class Resolver:
    """`find` gives a server, or None for now."""

    def describe(self, info):
        return info

    def on_proposal(self, proposal):
        pass

    def when_replaced(self, action):
        pass

    def on_connected(self):
        pass

    def on_failure(self, silent):
        pass

    def close(self):
        pass


class EmbeddedResolver(Resolver):
    def __init__(self, simulation, node):
        self._simulation = simulation
        self._node = node

    async def find(self):
        simulation = self._simulation
        node = self._node
        if node.machine == simulation.HEAD and simulation.lock in (None, node):
            simulation.lock = node
            if not (simulation.server and simulation.server.process.alive):
                node.world.tell(f"{node.name} hosts")
                process = Process(node.world, f"{node.name}'s host", node.machine)
                simulation.server = Server(process)
                simulation.server.registry = Registry(simulation.invariants, process, node.name)
        server = simulation.server
        return server if server and await reach(node, server) == OPEN else None

    def close(self):
        if self._simulation.lock is self._node:
            self._simulation.lock = None
            self._simulation.server.kill()


class DaemonResolver(Resolver):
    def __init__(self, simulation, node):
        self._simulation = simulation
        self._node = node
        self._retry_at = dict.fromkeys(simulation.replicas, -math.inf)
        self._current = None

    async def find(self):
        for self._current in sorted(self._retry_at, key=self._retry_at.get):  # noqa: B020
            server = self._simulation.replicas[self._current].server
            if (answer := await reach(self._node, server, timeout=1)) == OPEN:
                return server
            self.on_failure(answer == SILENT)
        return None

    def on_failure(self, silent):
        self._retry_at[self._current] = self._node.world.now + 10 * silent


class Candidate:
    """What launchers and replicas both do to become the leader, and to stay it."""

    def __init__(self, simulation, process):
        self.process = process
        self.server = Server(process)
        self.etcd = Client(simulation.etcd, process)
        self.address = LeaderAddress(
            process.name, process.name, process.machine, 1, process.machine
        )
        self.lease = None
        self._simulation = simulation
        self._keys = simulation.keys
        self._seen = (0, 0)
        simulation.candidates[process.name] = self

    async def _read_election(self):
        entry, revision = await self.etcd.get(self._keys.election)
        self._seen = (revision, entry.revision if entry else 0)
        return (
            entry and self._simulation.candidates[storage.load_leader_address("", entry.value).id]
        )

    def when_replaced(self, action):
        self.etcd.watch(self._keys.election, self._seen[0], action)

    async def _replaced_within(self, timeout):
        def arrange(resume):
            self.process.world.after(timeout, resume, False)
            self.when_replaced(lambda: resume(True))

        return await suspend(arrange)

    def _serve_term(self, registry, lease, ttl):
        process = self.process
        process.world.tell(f"{process.name} becomes the leader")
        self.server.registry = registry
        self.lease = lease

        async def keep_renewing():
            while self.lease is lease:
                await process.sleep(ttl / 5)
                with contextlib.suppress(EtcdUnavailableError):
                    await lease.renew()

        def look_at_the_clock():
            if registry.is_leader:
                process.after(0.5, look_at_the_clock)
            else:
                self._step_down(lease)

        Task(process, keep_renewing())
        self.etcd.watch(self._keys.election, lease.revision, lambda: self._step_down(lease))
        look_at_the_clock()

    def _step_down(self, lease):
        if lease is not None and self.lease is lease:
            self.process.world.tell(f"{self.process.name} steps down")
            self.server.registry.close()
            self.server.registry = self.lease = None
            Task(self.process, lease.resign())


class EtcdResolver(Candidate, Resolver):
    def __init__(self, simulation, node):
        super().__init__(simulation, node)
        self._retry_delay = 0.0
        self._successor = None
        # The term whose host does not answer, and since when.
        self._unreachable_since = (0, 0.0)

    async def find(self):
        successor = self._successor
        self._successor = None
        if successor and await reach(self.process, successor) == OPEN:
            self.process.world.seen["successor followed"] += 1
            return successor
        with contextlib.suppress(EtcdUnavailableError):
            if self._retry_delay:
                await self._replaced_within(self._retry_delay)
            while True:
                host = await self._read_election()
                self._successor = None
                if host and not (host is self and self.lease is None):
                    answer = await self._reach_unless_replaced(host.server)
                    if answer == OPEN:
                        return host.server
                    if answer is None:
                        continue
                    if answer == SILENT and not await self._may_take_over():
                        return None
                if host is self or not await self._replaced_within(self._campaign_delay()):
                    await self._campaign()
        return None

    def on_connected(self):
        self._retry_delay = 0.0
        self._unreachable_since = (0, 0.0)

    def on_announcement(self, successor):
        """As `LeaderAnnouncer`."""
        self._successor = successor

    def on_failure(self, silent):
        self._retry_delay = min(2 * self._retry_delay + 0.001, 1.0)

    def close(self):
        self.server.kill()

    def _campaign_delay(self):
        """Any order of candidates, and often a tie."""
        return self.process.world.some_time(0, 0.3)

    async def _may_take_over(self):
        """As `UnreachableLeaderMonitor`, but sooner and with no count: safety needs neither."""
        world = self.process.world
        term = self._seen[1]
        if term != self._unreachable_since[0]:
            self._unreachable_since = (term, world.now)
        if world.now < self._unreachable_since[1] + self._simulation.spec.heartbeat_timeout:
            return False
        entry, _ = await self.etcd.get(self._keys.record(JOB))
        record = entry and storage.load_job("", entry.value, None).record
        if record is None or not could_end_wait(
            record, self.process.participant.status.worker_group
        ):
            return False
        world.seen["live host challenged"] += 1
        return True

    async def _reach_unless_replaced(self, server):
        def arrange(resume):
            dial(self.process, server, resume)
            self.when_replaced(resume)

        return await suspend(arrange)

    async def _campaign(self):
        self._step_down(self.lease)
        simulation = self._simulation
        node = self.process
        spec = simulation.spec
        lease = LeaderLease(self.etcd, self._keys, spec.heartbeat_timeout, node.monotonic)
        records_live_for = spec.unattended_limit + 3 * spec.heartbeat_timeout
        if not await lease.campaign(self.address, self._seen[1], records_live_for):
            await lease.resign()
            return
        jobs = await lease.load()
        last = simulation.candidates[jobs[0].host.id] if jobs else None
        last_is_dead = last is not None and await reach(node, last.server, timeout=0.5) == REFUSED
        if last not in (None, self):
            there = last.process
            node.world.carry(
                node.machine, there.machine, there.run, last.on_announcement, self.server
            )
        registry = Registry(simulation.invariants, node, node.name, lease, self.address)
        registry.restore(jobs, last_is_dead)
        self._serve_term(registry, lease, spec.heartbeat_timeout)


class Replica(Candidate):
    TTL = 4.0

    def __init__(self, simulation, machine):
        world = simulation.world
        super().__init__(simulation, Process(world, f"{machine}.{next(world.serial)}", machine))
        self.process.suspends = world.random.random() < 0.5
        Task(self.process, self._run())

    async def _run(self):
        while True:
            with contextlib.suppress(EtcdUnavailableError):
                await self._take_part()
            await self.process.sleep(0.25)

    async def _take_part(self):
        leader = await self._read_election()
        while leader and leader is not self:
            # Its port is the same after a restart.
            server = self._simulation.replicas[leader.process.machine].server
            if await reach(self.process, server, timeout=0.5) == REFUSED:
                break
            if await self._replaced_within(1):
                return
        lease = LeaderLease(self.etcd, self._keys, self.TTL, self.process.monotonic)
        if await lease.campaign(self.address, self._seen[1]):
            registry = Registry(self._simulation.invariants, self.process, "", lease)
            registry.restore(await lease.load())
            self._serve_term(registry, lease, self.TTL)
            while self.lease:
                await self.process.sleep(1)
        await lease.resign()
