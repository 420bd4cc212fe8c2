"""A job under a seeded schedule of faults, with the real coordinator and real participants.

The network, the clock, the workers and the reconnecting client are simulated. To read the story
of a seed: python -m tests.rendezvous.simulation SEED
"""

import heapq
import itertools
import math
import random
import sys
from dataclasses import dataclass, field

from elastic.mesh import MeshSpec, fit
from elastic.rendezvous.coordinator import Coordinator
from elastic.rendezvous.messages import (
    PROTOCOL_VERSION,
    Directive,
    Dismissal,
    Failure,
    Halt,
    Heartbeat,
    Hello,
    JobSpec,
    NodeInfo,
    Progress,
    Proposal,
    Status,
    Store,
)
from elastic.rendezvous.participant import Launch, Participant

CLOSE = "close"


@dataclass(eq=False)
class Stream:
    """Ordered and reliable, like TCP: a partition delays messages and loses none."""

    node: "Node"
    host: "Host"
    session: int
    arrival: dict = field(default_factory=lambda: {"up": 0.0, "down": 0.0})


@dataclass(eq=False)
class Host:
    owner: "Node"
    coordinator: Coordinator
    streams: dict = field(default_factory=dict)
    heard_from: set = field(default_factory=set)
    due: float = math.inf


@dataclass(eq=False)
class Node:
    info: NodeInfo
    can_host: bool
    participant: Participant = field(default_factory=Participant)
    alive: bool = True
    cut_until: float = 0.0
    stream: Stream | None = None
    quiet: list = field(default_factory=list)
    sent: Status | None = None
    heard: float = 0.0
    waiting_since: float = 0.0
    busy: bool = False
    training: str | None = None
    failures: tuple = ()
    last_number: int = 0


@dataclass
class Started:
    generation: object
    host: Host
    seats: dict = field(default_factory=dict)


class Simulation:
    def __init__(self, seed, coordinator_class=Coordinator):
        self.random = rng = random.Random(seed)
        self.coordinator_class = coordinator_class
        least = rng.randint(1, 3)
        self.spec = JobSpec(
            min_nodes=least,
            max_nodes=least + rng.randint(0, 3),
            mesh=rng.choice(["dp=auto", "dp=auto", "dp=auto,tp=2"]),
            max_restarts=1000,
            grow_interval=rng.choice([0, 0, 3, math.inf]),
            grace_period=10,
        )
        self.sizes = rng.choice([[1], [2], [1, 2, 3]])
        self.now = 0.0
        self.queue = []
        self.serial = itertools.count()
        self.nodes = []
        self.host = None
        self.hosts = 0
        self.started = {}
        self.script_failures = 0
        self.story = [str(self.spec)]

    # The schedule

    def run(self):
        rng = self.random
        for _ in range(rng.randint(1, self.spec.max_nodes + 1)):
            self.after(rng.random(), self.join)
        faults = [self.join] * 3 + [self.crash] * 2 + [self.partition] * 2
        faults += [self.leave, self.fail_worker, self.reset_connection, self.crash_coordinator]
        moment = 0.0
        for _ in range(rng.randint(2, 12)):
            # Short gaps land a fault in the middle of the last one's recovery.
            moment += rng.choice([0.02, 0.3, 6]) * rng.random()
            self.after(moment, rng.choice(faults))
        self.run_until(moment + 0.001)
        self.run_until(max([self.now] + [node.cut_until for node in self.nodes]) + 1)
        if not any(node.can_host for node in self.living()):
            self.join(can_host=True)
        self.check_liveness()
        self.check_finishing()

    def run_until(self, end, done=lambda: False):
        while self.queue and self.queue[0][0] <= end and not done():
            self.now, _, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
        if not done():
            self.now = end

    def after(self, delay, action, *arguments):
        heapq.heappush(self.queue, (self.now + delay, next(self.serial), action, arguments))

    def tell(self, text):
        self.story.append(f"{self.now:8.3f} {text}")

    def living(self):
        return [node for node in self.nodes if node.alive]

    def pick(self, verb, among):
        node = self.random.choice(among) if among else None
        if node:
            self.tell(f"{node.info.id} {verb}")
        return node

    # Faults

    def join(self, can_host=None):
        name = f"n{len(self.nodes)}"
        if can_host is None:
            can_host = not self.nodes or self.random.random() < 0.7
        info = NodeInfo(name, name, self.random.choice(self.sizes), "127.0.0.1", "127.0.0.1")
        node = Node(info, can_host, heard=self.now)
        self.nodes.append(node)
        self.tell(f"{name} joins with {info.workers} workers" + " and can host" * can_host)
        self.after(self.random.random() * 2, self.finish, node, node.participant.warmed)
        self.connect(node)
        self.after(1, self.tick, node)

    def crash(self):
        if node := self.pick("is killed", self.living()):
            self.exit(node)

    def leave(self):
        if node := self.pick("is told to stop", self.living()):
            node.participant.leave("SIGTERM")
            self.step(node)

    def partition(self):
        duration = self.random.choice([1, 7, 25]) * self.random.random()
        # A launcher is never cut off from its own machine.
        remote = [node for node in self.living() if not node.can_host]
        for _ in range(self.random.randint(1, 2)):
            if node := self.pick(f"is cut off for {duration:.1f} s", remote):
                node.cut_until = max(node.cut_until, self.now + duration)

    def fail_worker(self):
        if node := self.pick("has a worker crash", [n for n in self.living() if n.training]):
            self.script_failures += 1
            self.break_workers(node, node.training, secondary=False)

    def reset_connection(self):
        # Alone in its generation, a node whose connection closes is taken for dead.
        def has_peers(node):
            return not node.training or self.started[node.training].generation.nodes > 1

        connected = [node for node in self.living() if node.stream and has_peers(node)]
        if node := self.pick("has its connection reset", connected):
            self.send(node.stream, "down", CLOSE)

    def crash_coordinator(self):
        if self.host:
            self.tell("the coordinator's process is killed")
            self.start_host(self.host.owner)

    # The network

    def send(self, stream, way, message):
        delay = self.random.choice([0.001, 0.001, 0.01, 0.15]) * self.random.random()
        stream.arrival[way] = max(stream.arrival[way] + 1e-9, self.now + delay)
        self.after(stream.arrival[way] - self.now, self.deliver, stream, way, message)

    def deliver(self, stream, way, message):
        if self.now < stream.node.cut_until:
            self.after(stream.node.cut_until - self.now + 1e-9, self.deliver, stream, way, message)
            stream.arrival[way] = max(stream.arrival[way], stream.node.cut_until + 1e-6)
        elif way == "up":
            self.host_receives(stream, message)
        else:
            self.node_receives(stream, message)

    # The host, as in server.py

    def start_host(self, owner):
        old, self.host = self.host, None
        for node in self.nodes:
            if node.stream and node.stream.host is old:
                self.send(node.stream, "down", CLOSE)
        if owner:
            self.hosts += 1
            self.tell(f"{owner.info.id} hosts c{self.hosts}")
            coordinator = self.coordinator_class(self.spec, f"c{self.hosts}", owner.info.id)
            self.host = Host(owner, coordinator)

    def host_receives(self, stream, message):
        host, node_id = stream.host, stream.node.info.id
        if host is not self.host:
            return self.send(stream, "down", CLOSE)
        coordinator, current = host.coordinator, host.streams.get(node_id)
        if isinstance(message, Hello):
            if current and current.session > stream.session:
                return None
            assert coordinator.hello(message, self.now) is None
            host.streams[node_id] = stream
            host.heard_from.add(stream.node)
        elif current is not stream:
            return None
        elif message == CLOSE:
            del host.streams[node_id]
            coordinator.disconnect(node_id, self.now)
        elif isinstance(message, Heartbeat):
            coordinator.heartbeat(node_id, self.now)
            return self.send(stream, "down", message)
        else:
            coordinator.update(node_id, message, self.now)
        return self.advance(host)

    def advance(self, host, due=None):
        if host is not self.host or due not in (None, host.due):
            return
        wake = host.coordinator.advance(self.now)
        record = host.coordinator.record
        assert record.restarts_spent <= self.script_failures, "a change of members spent a restart"
        if record.generation and record.generation.ticket not in self.started:
            self.tell(f"{record.generation}")
            self.started[record.generation.ticket] = Started(record.generation, host)
            self.check_number(self.started[record.generation.ticket])
        self.flush(host)
        if wake != host.due and wake < math.inf:
            assert wake >= self.now, "the coordinator asks to be woken in the past"
            host.due = wake
            self.after(wake - self.now + 1e-9, self.advance, host, wake)

    def flush(self, host):
        for node_id, message in host.coordinator.take_outbox():
            if stream := host.streams.get(node_id):
                self.send(stream, "down", message)
                if isinstance(message, Dismissal):
                    self.tell(f"{node_id} is dismissed")
                    del host.streams[node_id]

    # A node, as in client.py and agent.py

    def connect(self, node):
        if not node.alive or node.stream:
            return
        if self.host is None and node.can_host:
            self.start_host(node)
        if self.host is None or self.now < node.cut_until:
            self.after(0.25, self.connect, node)
            return
        participant = node.participant
        node.stream = Stream(node, self.host, next(self.serial))
        node.sent, node.waiting_since = participant.status, self.now
        session, record = node.stream.session, participant.record
        hello = Hello(PROTOCOL_VERSION, "job", self.spec, node.info, session, node.sent, record)
        self.send(node.stream, "up", hello)

    def tick(self, node):
        if not node.alive:
            return
        if node.stream and self.now - node.waiting_since > self.spec.heartbeat_timeout:
            node.quiet.append(node.stream)
            node.stream = None
            self.connect(node)
        elif node.stream:
            self.send(node.stream, "up", Heartbeat())
        if node.training and self.now >= node.heard + self.spec.unattended_limit:
            node.participant.outlast_grace()
            self.step(node)
        self.after(self.spec.heartbeat_interval, self.tick, node)

    def node_receives(self, stream, message):
        node = stream.node
        if not node.alive or stream is not node.stream:
            return
        if message == CLOSE or isinstance(message, Dismissal):
            self.send(stream, "up", CLOSE)
            node.stream = None
            self.after(0.3 * self.random.random(), self.connect, node)
            return
        node.heard = node.waiting_since = self.now
        while node.quiet:
            self.send(node.quiet.pop(), "up", CLOSE)
        if isinstance(message, Directive):
            node.participant.receive(message)
            self.step(node)

    def step(self, node):
        participant = node.participant
        done = participant.record and participant.record.outcome
        action = None if node.busy or done else participant.next_action()
        if node.stream and participant.status != node.sent:
            node.sent = participant.status
            self.send(node.stream, "up", node.sent)
        if done or (participant.status.leaving and not participant.working):
            self.exit(node)
        elif isinstance(action, Launch):
            self.launch(node, action)
        elif isinstance(action, Proposal):
            store = Store(node.info.id, next(self.serial), True) if action.opens_store else None
            self.perform(node, lambda: participant.promise(action, store))
        elif isinstance(action, Halt):
            self.end_training(node)
            progress = participant.status.work.progress
            self.perform(node, lambda: participant.report(progress, node.failures, stopped=True))

    def perform(self, node, result):
        def done():
            node.busy = False
            result()

        node.busy = True
        self.after(self.random.choice([0.01, 0.5]) * self.random.random(), self.finish, node, done)

    def finish(self, node, result):
        if node.alive:
            result()
            self.step(node)

    def launch(self, node, action):
        generation, started = action.generation, self.started[action.generation.ticket]
        self.tell(f"{node.info.id} starts workers in {generation.ticket} as {action.seat}")
        node.training, node.failures = generation.ticket, ()
        assert generation == started.generation, "nodes disagree about a generation"
        assert generation.number > node.last_number, "a node's generation did not go up"
        node.last_number = generation.number
        started.seats[node] = action.seat
        self.check_ranks(started)
        self.check_one_at_a_time(started)

    def end_training(self, node):
        """Its peers' workers crash on the broken connection, sooner or later."""
        ticket, node.training = node.training, None
        for peer in self.living() if ticket else []:
            if peer.training == ticket:
                self.after(0.05 * self.random.random(), self.break_workers, peer, ticket, True)

    def break_workers(self, node, ticket, secondary):
        if node.alive and node.training == ticket:
            self.end_training(node)
            rank = node.participant.status.work.seat.first_rank
            # Half of the time the error is not one that we recognise as a broken connection.
            secondary = secondary and self.random.random() < 0.5
            node.failures = (Failure(node.info.id, rank, 0, 1, 1, False, "", self.now, secondary),)
            node.participant.report(Progress.RUNNING, node.failures, stopped=False)
            self.step(node)

    def exit(self, node):
        node.alive = False
        self.end_training(node)
        for stream in filter(None, [node.stream, *node.quiet]):
            self.send(stream, "up", CLOSE)
        if self.host and self.host.owner is node and not self.host.coordinator.record.outcome:
            self.start_host(None)

    # What must hold

    def could_know_of(self, later, earlier):
        """The embedded coordinator has no storage: it knows what the nodes have told it."""
        return later.host is earlier.host or bool(earlier.seats.keys() & later.host.heard_from)

    def check_number(self, new):
        for old in self.started.values():
            if old is not new and self.could_know_of(new, old):
                assert old.generation.number < new.generation.number, "a number was used twice"

    def check_ranks(self, started):
        generation = started.generation
        ranks = [
            seat.first_rank + local
            for node, seat in started.seats.items()
            for local in range(node.info.workers)
        ]
        assert len(ranks) == len(set(ranks)), "a rank was given twice"
        assert self.spec.min_nodes <= generation.nodes <= self.spec.max_nodes
        if len(started.seats) == generation.nodes:
            assert sorted(ranks) == list(range(generation.world_size)), "a rank is missing"

    def whole(self, started):
        """Whether it can take a step, for which it needs every member."""
        ticket = started.generation.ticket
        return sum(n.training == ticket for n in started.seats) == started.generation.nodes

    def check_one_at_a_time(self, new):
        for old in self.started.values() if self.whole(new) else []:
            if old is not new and old.host is new.host:
                assert not self.whole(old), "two generations are training at once"

    def steady(self):
        """Whether the job trains on as many workers as it can."""
        living = self.living()
        running = [started for started in self.started.values() if self.whole(started)]
        workers = [node.info.workers for node in living]
        spec = self.spec
        best = fit(MeshSpec.parse(spec.mesh), workers, spec.min_nodes, spec.max_nodes)
        if best is None or len(running) != 1:
            return best is None and not running
        generation = running[0].generation
        may_grow = generation.nodes < spec.max_nodes and spec.grow_interval < math.inf
        return not may_grow or generation.world_size == best.mesh.world_size

    def check_liveness(self):
        # The longest honest wait: eviction, then the grace period, then a last call.
        for patience in (8, 30):
            self.run_until(self.now + patience)
            if self.steady():
                return
        raise AssertionError("the job has enough live nodes, and is not training on them")

    def check_finishing(self):
        members = [node for node in self.living() if node.training]
        for node in members:
            node.training = None
            node.participant.report(Progress.ALL_SUCCEEDED, (), stopped=False)
            self.step(node)
        self.run_until(self.now + 2, done=lambda: not self.living())
        assert not members or not self.living(), "the job finished, and a node is still there"


def simulate(seed, coordinator_class=Coordinator):
    simulation = Simulation(seed, coordinator_class)
    try:
        simulation.run()
    except AssertionError as error:
        raise AssertionError("\n".join([f"seed {seed}: {error}", *simulation.story])) from None
    return simulation


if __name__ == "__main__":
    print("\n".join(simulate(int(sys.argv[1])).story))
