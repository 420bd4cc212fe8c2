"""Finding a host or becoming it, as in embedded.py, locator.py, etcd/locator.py and replica.py."""

import contextlib
import math

from elastic.net.probe import CONNECT_TIMEOUT
from elastic.rendezvous.etcd.client import EtcdUnavailableError
from elastic.rendezvous.etcd.election import LeaderLease
from elastic.rendezvous.etcd.failover import could_end_wait
from elastic.rendezvous.protocol.stored import LeaderAddress
from elastic.rendezvous.server import storage
from tests.unit.rendezvous.simulation.etcd import Client
from tests.unit.rendezvous.simulation.office import JOB, Office, Server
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


class Locator:
    """`find` gives a server, or None for now."""

    def when_replaced(self, action):
        pass

    def on_connected(self):
        pass

    def on_failure(self, silent):
        pass

    def close(self):
        pass


class EmbeddedLocator(Locator):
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
                simulation.server.office = Office(simulation.promises, process, node.name)
        server = simulation.server
        return server if server and await reach(node, server) == OPEN else None

    def close(self):
        if self._simulation.lock is self._node:
            self._simulation.lock = None
            self._simulation.server.kill()


class DaemonLocator(Locator):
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
    """What launchers and replicas both do to take office, and to stay in it."""

    def __init__(self, simulation, process):
        self.process = process
        self.server = Server(process)
        self.etcd = Client(simulation.etcd, process)
        self.contact = LeaderAddress(
            process.name, process.name, process.machine, 1, process.machine
        )
        self.tenure = None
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

    async def _wait_for_news(self, timeout):
        def arrange(resume):
            self.process.world.after(timeout, resume, False)
            self.when_replaced(lambda: resume(True))

        return await suspend(arrange)

    def _serve_term(self, office, tenure, ttl):
        process = self.process
        process.world.tell(f"{process.name} takes office")
        self.server.office = office
        self.tenure = tenure

        async def keep_renewing():
            while self.tenure is tenure:
                await process.sleep(ttl / 5)
                with contextlib.suppress(EtcdUnavailableError):
                    await tenure.renew()

        def look_at_the_clock():
            if office.is_leader:
                process.after(0.5, look_at_the_clock)
            else:
                self._step_down(tenure)

        Task(process, keep_renewing())
        self.etcd.watch(self._keys.election, tenure.revision, lambda: self._step_down(tenure))
        look_at_the_clock()

    def _step_down(self, tenure):
        if tenure is not None and self.tenure is tenure:
            self.process.world.tell(f"{self.process.name} steps down")
            self.server.office.close()
            self.server.office = self.tenure = None
            Task(self.process, tenure.resign())


class EtcdLocator(Candidate, Locator):
    def __init__(self, simulation, node):
        super().__init__(simulation, node)
        self._pause = 0.0
        self._successor = None
        # The term whose host does not answer, and since when.
        self._stranded = (0, 0.0)

    async def find(self):
        successor = self._successor
        self._successor = None
        if successor and await reach(self.process, successor) == OPEN:
            self.process.world.seen["successor followed"] += 1
            return successor
        with contextlib.suppress(EtcdUnavailableError):
            if self._pause:
                await self._wait_for_news(self._pause)
            while True:
                host = await self._read_election()
                self._successor = None
                if host and not (host is self and self.tenure is None):
                    answer = await self._reach_unless_replaced(host.server)
                    if answer == OPEN:
                        return host.server
                    if answer is None:
                        continue
                    if answer == SILENT and not await self._may_take_over():
                        return None
                if host is self or not await self._wait_for_news(self._turn()):
                    await self._campaign()
        return None

    def on_connected(self):
        self._pause = 0.0
        self._stranded = (0, 0.0)

    def hear_of(self, successor):
        """As `Handover`."""
        self._successor = successor

    def on_failure(self, silent):
        self._pause = min(2 * self._pause + 0.001, 1.0)

    def close(self):
        self.server.kill()

    def _turn(self):
        """Any order of candidates, and often a tie."""
        return self.process.world.some_time(0, 0.3)

    async def _may_take_over(self):
        """As `Stranded`, but sooner and without a count of the others: safety needs neither."""
        world = self.process.world
        term = self._seen[1]
        if term != self._stranded[0]:
            self._stranded = (term, world.now)
        if world.now < self._stranded[1] + self._simulation.spec.heartbeat_timeout:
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
        self._step_down(self.tenure)
        simulation = self._simulation
        node = self.process
        spec = simulation.spec
        tenure = LeaderLease(self.etcd, self._keys, spec.heartbeat_timeout, node.monotonic)
        records_live_for = spec.unattended_limit + 3 * spec.heartbeat_timeout
        if not await tenure.campaign(self.contact, self._seen[1], records_live_for):
            await tenure.resign()
            return
        jobs = await tenure.load()
        last = simulation.candidates[jobs[0].host.id] if jobs else None
        last_is_dead = last is not None and await reach(node, last.server, timeout=0.5) == REFUSED
        if last not in (None, self):
            there = last.process
            node.world.carry(node.machine, there.machine, there.run, last.hear_of, self.server)
        office = Office(simulation.promises, node, node.name, tenure, self.contact)
        office.restore(jobs, last_is_dead)
        self._serve_term(office, tenure, spec.heartbeat_timeout)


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
            if await self._wait_for_news(1):
                return
        tenure = LeaderLease(self.etcd, self._keys, self.TTL, self.process.monotonic)
        if await tenure.campaign(self.contact, self._seen[1]):
            office = Office(self._simulation.promises, self.process, "", tenure)
            office.restore(await tenure.load())
            self._serve_term(office, tenure, self.TTL)
            while self.tenure:
                await self.process.sleep(1)
        await tenure.resign()
