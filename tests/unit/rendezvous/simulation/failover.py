"""`FailoverResolver` with its peer port, and the witness. Their decisions are the real ones."""

from collections import deque
from dataclasses import asdict, replace

from elastic.rendezvous.embedded import succession
from elastic.rendezvous.protocol.messages import Directive, PeerReport
from elastic.snapshot.persist import witness
from tests.unit.rendezvous.simulation.resolvers import OPEN, Resolver, reach
from tests.unit.rendezvous.simulation.server import JOB, Registry, Server
from tests.unit.rendezvous.simulation.world import Process, Task, suspend

# Often too short for a round trip, so that peers are also wrongly taken to be lost.
PATIENCE = 0.25


class Folder:
    """A `--checkpoint-dir`."""

    def __init__(self):
        # The run and the generation that each node has announced last.
        self.nodes = {}
        self.claims = []
        self.down_until = 0.0

    def announce(self, node, run, number):
        self.nodes[node.name] = (run, number)

    def is_shared(self, run, voter_set):
        ids = [voter.id for voter in voter_set.voters if voter.id not in voter_set.gone]
        announced = [self.nodes.get(node_id, ("", 0)) for node_id in ids]
        return all(theirs == run and number >= voter_set.number for theirs, number in announced)

    def claim(self, ballot, record):
        """Returns the refusal, and the unknown claims."""
        known = {voter_set.ticket: voter_set for voter_set in record.voter_sets}
        if not all(self.is_shared(record.run, known[ticket]) for ticket in ballot.outvoted_in):
            return witness.NOT_SHARED, ()
        proposal = known[ballot.ticket]
        context = (asdict(proposal), [asdict(voter_set) for voter_set in known.values()])
        unknown = tuple(
            earlier
            for run, earlier in self.claims
            if run == record.run and not witness.is_accounted_for(asdict(earlier), *context)
        )
        if unknown:
            return witness.TAKEN, unknown
        self.claims.append((record.run, proposal))
        return "", ()


class Watch:
    """A watcher's connection: the peer's records in order, and None if the peer exits."""

    def __init__(self, watcher, peer):
        self.is_open = True
        self._watcher = watcher
        self._peer = peer
        self._sent = deque()
        self._last_record = None
        watcher.world.carry(watcher.machine, peer.machine, peer.run, peer.resolver.accept, self)

    def send(self, record):
        self._sent.append(record)
        watcher = self._watcher
        watcher.world.carry(self._peer.machine, watcher.machine, watcher.run, self._receive)

    def _receive(self):
        record = self._sent.popleft()
        if record:
            self._last_record = record
        elif self.is_open and self._last_record:
            self._watcher.resolver.on_peer_exited(self._peer, self._last_record)


class FailoverResolver(Resolver):
    def __init__(self, simulation, node, folder):
        self._simulation = simulation
        self._world = node.world
        self._node = node
        self._participant = node.participant
        self._folder = folder
        self._successor = None
        self._server = None
        self._failures = 0
        self._next = None
        self._published = None
        self._watches = {}
        self._watchers = []

    def describe(self, info):
        return replace(info, peer_port=1, has_witness=self._folder is not None)

    # Finding a coordinator

    async def find(self):
        self._server = None
        self._participant.unreachable = ()
        self._participant.forget_run_if_outsider()
        server = self._next or await self._find()
        self._next = None
        self._server = server
        return server

    async def _find(self):
        reports = await self._ask_peers()
        if server := await self._reach_best(reports):
            return server
        priorities = {name: report.priority for name, report in reports.items()}
        host = succession.next_host(priorities | {self._node.name: self.report().priority})
        if host is None:
            return await self._find_at_endpoint()
        return await self._host(reports) if host == self._node.name else None

    async def _find_at_endpoint(self):
        self._host_if_vacant()
        server = self._simulation.server
        return server if server and await reach(self._node, server) == OPEN else None

    def _host_if_vacant(self):
        simulation = self._simulation
        node = self._node
        if node.machine == simulation.HEAD and simulation.lock in (None, node):
            simulation.lock = node
            if not (simulation.server and simulation.server.process.alive):
                simulation.server = self._start_server()

    def _start_server(self):
        node = self._node
        name = f"{node.name}'s host {len(self._simulation.servers)}"
        self._world.tell(f"{name} starts")
        server = Server(Process(self._world, name, node.machine))
        server.registry = Registry(self._simulation.invariants, server.process, node.name)
        self._simulation.servers.append(server)
        return server

    @property
    def _hosts_successor(self):
        return self._successor is not None and self._successor.process.alive

    def _kill_successor(self):
        if self._hosts_successor:
            self._successor.kill()

    async def _host(self, reports):
        node = self._node
        self._participant.unreachable = succession.unreachable_peers(
            node.name, self._participant, answered=reports, accepting=()
        )
        is_on_head = node.machine == self._simulation.HEAD
        if self._failures >= 3:
            self._kill_successor()
        elif is_on_head and not self._hosts_successor:
            server = await self._find_at_endpoint()
            if server:
                return server
        if not self._hosts_successor:
            self._failures = 0
            await node.sleep(0.3)
            self._world.seen["coordinator moved"] += 1
            self._successor = self._start_server()
        return self._successor

    async def _ask_peers(self):
        node = self._node
        names = {*succession.known_peers(self._participant)}
        if self._folder and self._folder.down_until <= self._world.now:
            names.update(self._folder.nodes)
        reports = {}

        def answer(peer):
            report = peer.resolver.report()
            self._world.carry(peer.machine, node.machine, reports.update, {peer.name: report})

        for peer in self._simulation.living():
            if peer.name in names and peer is not node:
                self._world.carry(node.machine, peer.machine, peer.run, answer, peer)
        await node.sleep(PATIENCE)
        own = self.report()
        return {name: it for name, it in reports.items() if succession.is_same_job(own, it)}

    async def _reach_best(self, reports):
        for info in succession.coordinators_to_try(self.report(), reports.values()):
            server = self._simulation.servers[info.port]
            if await reach(self._node, server, timeout=0.4) == OPEN:
                return server
        return None

    def report(self):
        participant = self._participant
        run = succession.started_run(participant.record)
        if not (self._server and self._node.is_in_touch):
            priority = succession.own_priority(self._node.name, participant)
            return PeerReport(JOB, run, priority=priority)
        port = self._simulation.servers.index(self._server)
        coordinator = succession.describe_coordinator(participant.directive, "", port)
        return PeerReport(JOB, run, coordinator)

    def when_replaced(self, action):
        self._looking = Task(self._node, self._look_around(action))

    async def _look_around(self, action):
        while self._next is None:
            await self._node.sleep(0.5)
            directive = self._participant.directive
            if not self._node.is_in_touch:
                continue
            if await self._should_hand_back(directive.record):
                self._world.seen["job handed back"] += 1
                self._next = self._simulation.server
            elif not directive.is_training:
                self._next = await self._reach_best(await self._ask_peers())
        self._world.tell(f"{self._node.name} moves to {self._next.process.name}")
        self._server = None
        self._kill_successor()
        action()

    async def _should_hand_back(self, record):
        if record.host_id != self._node.name or not self._hosts_successor:
            self._kill_successor()
            self._host_if_vacant()
            return False
        server = await self._find_at_endpoint()
        if server is None:
            return False

        def describe(resume):
            def answer():
                job = server.registry.job
                theirs = job.coordinator.record if job and job.streams else None
                is_vacant = succession.started_run(theirs) in ("", record.run)
                self._world.carry(server.process.machine, self._node.machine, resume, is_vacant)

            process = server.process
            self._world.carry(self._node.machine, process.machine, process.run, answer)
            self._world.after(3, resume, False)

        return await suspend(describe)

    def on_failure(self, silent):
        self._looking.cancel()
        self._server = None
        self._failures += 1

    # Watching

    def on_connected(self):
        self._failures = 0
        record = self._participant.record
        if record != self._published:
            self._published = record
            for watch in self._watchers:
                watch.send(record)
            self._watch_peers()

    def _watch_peers(self):
        node = self._node
        names = succession.known_peers(self._participant)
        wanted = [peer for peer in self._simulation.nodes if peer.name in names]
        if node not in wanted:
            wanted = []
        for peer in [peer for peer in self._watches if peer not in wanted]:
            self._watches.pop(peer).is_open = False
        for peer in wanted:
            if peer is not node and peer not in self._watches:
                self._watches[peer] = Watch(node, peer)

    def reset_watches(self):
        while self._watches:
            self._watches.popitem()[1].is_open = False
        self._node.after(self._world.some_time(2), self._watch_peers)

    def accept(self, watch):
        self._watchers.append(watch)
        if self._published:
            watch.send(self._published)

    def on_peer_exited(self, peer, last_record):
        node = self._node
        if succession.has_missed_the_end(self._participant.record, last_record):
            self._world.seen["end learnt from a peer"] += 1
            node.follow(Directive(last_record))
        elif not last_record.outcome:
            self._world.tell(f"{node.name} sees that {peer.name} has exited")
            self._participant.on_peer_exited(peer.name, last_record)
            node.step()

    def close(self):
        for watch in self._watchers:
            watch.send(None)
        self._kill_successor()
        if self._simulation.lock is self._node:
            self._simulation.lock = None
            self._simulation.server.kill()

    # The witness

    def on_proposal(self, proposal):
        def announce(run):
            if self._folder.down_until <= self._world.now:
                self._folder.announce(self._node, run, proposal.number)

        if self._folder:
            self._node.after(self._world.some_time(0.5), announce, self._participant.record.run)

    def vote(self, ballot, record):
        refusal = ""
        if ballot.asks_witness and self._folder.down_until > self._world.now:
            refusal = "it is down"
        elif ballot.asks_witness:
            refusal, unknown = self._folder.claim(ballot, record)
            self._participant.learn(unknown)
            self._world.tell(f"the witness on {ballot.ticket}: {refusal or 'agreed'}")
            if refusal == witness.TAKEN:
                self._world.seen["witness taken by a rival"] += 1
            if ballot.outvoted_in and not refusal:
                self._world.seen["witness stood in for a majority"] += 1
        self._participant.vote(ballot, refusal)
