"""What must hold at every moment, whatever the schedule."""

import json
from dataclasses import dataclass, field

from elastic.rendezvous.protocol import ports
from elastic.rendezvous.protocol.admin import Resize, Stop
from elastic.rendezvous.protocol.messages import Generation, Outcome, Size


@dataclass
class Started:
    """A generation that some host has published."""

    generation: Generation
    run: str
    registry: object
    # How many times etcd had let the record expire by then, or an operator had forced a quorum.
    era: int
    assignments: dict = field(default_factory=dict)
    has_trained: bool = False

    @property
    def whole(self):
        """Whether it can take a step, for which it needs every member."""
        ticket = self.generation.ticket
        return sum(node.training == ticket for node in self.assignments) == self.generation.nodes


@dataclass
class Script:
    reports_steps: bool
    # The world sizes on which it fails as it starts.
    bad_sizes: set
    errors_are_lasting: bool


class Invariants:
    """Is told what hosts publish and what nodes launch, and asserts that it is safe."""

    def __init__(self, world, spec, script):
        self.world = world
        self.spec = spec
        self._script = script
        self.size_failed_in = set()
        self.started = {}
        self.script_failed_in = set()
        self.ended_runs = set()
        self.era = 0
        self._last_numbers = {}
        self._sizes = {spec.size}
        self._told = None
        self._last_registry = None

    def published(self, record, registry):
        generation = record.generation
        halt = record.halt
        if generation and generation.ticket not in self.started:
            self.world.tell(
                f"generation {generation.number} is {generation.ticket}, "
                f"on {generation.nodes} nodes: {generation.reason}"
            )
            new = Started(generation, record.run, registry, self.era)
            for old in self.started.values():
                if old.run == new.run and self.must_know_of(new, old):
                    assert self.are_in_order(old.generation, generation), "a number was used twice"
            if self._last_registry not in (None, registry):
                self.world.seen["generation started after a failover"] += 1
            self._last_registry = registry
            assert any(generation.nodes in size.counts for size in self._sizes)
            if not record.sizes.healthy_workers:
                # A job that begins on a bad size has none to go back to.
                self._script.bad_sizes.discard(generation.world_size)
            self._check_not_given_up(generation, record.sizes)
            self.started[generation.ticket] = new
        told = (generation.ticket, halt.reason, record.settled) if halt else self._told
        if told != self._told:
            self._told = told
            self.world.tell(f"{told[0]} is {'settled' if record.settled else 'halted'}: {told[1]}")
        if record.outcome:
            self.world.tell(f"run {record.run} is {record.outcome.name.lower()}")
            self.ended_runs.add(record.run)
        assert record.outcome is not Outcome.FAILED, "a bad size ended the job"
        blamed = record.settled and not halt.blameless
        assert record.restarts_spent <= len(self.script_failed_in) and (
            not blamed or generation.ticket in self.script_failed_in | self.size_failed_in
        ), "a change of members, or a bad size, spent a restart"
        for entry in record.suspects.set_aside:
            assert entry.ticket in self.script_failed_in, "a node was set aside for a bad size"
        for failed in record.sizes.given_up:
            self._check_deserves_giving_up(failed.max_workers)

    def _check_not_given_up(self, generation, sizes):
        for failed in sizes.given_up:
            self.world.seen["generation started after a size was given up"] += 1
            is_covered = failed.min_workers <= generation.world_size <= failed.max_workers
            assert failed.suspects or not is_covered, "a size that was given up was tried again"

    def _check_deserves_giving_up(self, world_size):
        tried = {
            ticket
            for ticket, started in self.started.items()
            if started.generation.world_size == world_size
        }
        assert tried & self.size_failed_in or len(tried & self.script_failed_in) > 1, (
            "a size was given up for one unlucky failure"
        )

    def launched(self, node, launch):
        generation = launch.generation
        started = self.started[launch.generation.ticket]
        assert generation == started.generation, "nodes disagree about a generation"
        last_number = self._last_numbers.get(node, 0)
        assert generation.number > last_number, "a node's generation did not go up"
        self._last_numbers[node] = generation.number
        started.assignments[node] = launch.assignment
        endpoints = ports.endpoints(launch.ports, generation.world_size)
        for member, assignment in started.assignments.items():
            own = [f"{assignment.address}:{1000 + local}" for local in range(member.info.workers)]
            listed = endpoints[assignment.first_rank :][: len(own)]
            assert listed == own or (member is not node and set(listed) == {ports.NOWHERE})
        ranks = [
            assignment.first_rank + local
            for member, assignment in started.assignments.items()
            for local in range(member.info.workers)
        ]
        assert len(ranks) == len(set(ranks)), "a rank was given twice"
        if len(started.assignments) == generation.nodes:
            assert sorted(ranks) == list(range(generation.world_size)), "a rank is missing"
        for old in self.started.values() if started.whole else ():
            if old is not started and old.whole and self.must_outlast(started, old):
                raise AssertionError("two generations are training at once")

    def order_given(self, order):
        if isinstance(order, Resize):
            self._sizes.add(Size(order.min_nodes, order.max_nodes))

    def order_acknowledged(self, order):
        self.world.tell(f"{order} is acknowledged")

    def are_in_order(self, earlier, later):
        return earlier.number < later.number

    def must_know_of(self, later, earlier):
        """On one machine the embedded coordinator knows only what the nodes have told it."""
        registry = later.registry
        return registry is earlier.registry or bool(
            earlier.assignments.keys() & registry.heard_from
        )

    def must_outlast(self, later, earlier):
        return later.registry is earlier.registry and earlier.run not in self.ended_runs


class QuorumInvariants(Invariants):
    """With voters, nothing excuses a rival but an operator's `force-quorum`, which ends an era."""

    # Called once, as the next generation starts and before any node hears of it.
    before_start = None

    def published(self, record, registry):
        is_new = record.generation and record.generation.ticket not in self.started
        super().published(record, registry)
        if is_new and self.before_start:
            fault = self.before_start
            self.before_start = None
            fault(registry.process)

    def launched(self, node, launch):
        super().launched(node, launch)
        started = self.started[launch.generation.ticket]
        if not started.whole:
            return
        started.has_trained = True
        for other in self.started.values():
            if other.has_trained and (other.run, other.era) == (started.run, started.era):
                is_in_order = other.generation.number <= started.generation.number
                assert is_in_order, "an older generation trains after a newer"

    def are_in_order(self, earlier, later):
        """A host that was frozen may publish one late, which then never trains."""
        return earlier.number != later.number

    def must_know_of(self, later, earlier):
        return later.era == earlier.era

    def must_outlast(self, later, earlier):
        return later.run == earlier.run and earlier.run not in self.ended_runs


class DurableInvariants(Invariants):
    """With a record in etcd, a host has no excuse for not knowing."""

    def __init__(self, world, spec, script):
        super().__init__(world, spec, script)
        self._leader = None
        self._expired_runs = set()
        self._forget()

    def expired(self, key):
        name = key.rpartition("/")[2]
        self.world.tell(f"etcd's key {name} expires")
        if name in ("host", "leader"):
            self.world.seen["lease of the host expired"] += 1
        if name == "record":
            self.world.seen["record expired"] += 1
            self.era += 1
            self._expired_runs.add(self._stored["run"])
            self._forget()

    def _forget(self):
        self._stored = {}
        # The last resize that was acknowledged, and any given since.
        self._resizes = []
        self._must_be_resized = False
        self._must_stop = False

    def put(self, put, writer, election):
        """`election` is that key's entry now."""
        if put.key.endswith("/record"):
            self.check_writer(writer, election)
            self._check_write(json.loads(put.value)["record"])
        elif election and put.key == election.key:
            self._leader = writer

    def check_writer(self, writer, election):
        assert election and self._leader is writer, "a deposed host wrote to etcd"

    def _check_write(self, new):
        old = self._stored
        if old.get("outcome") and new["run"] != old["run"]:
            self._forget()
        elif old and self._restores_what_expired(old, new):
            self.world.seen["expired record brought back by a node"] += 1
        elif old:
            assert new["run"] == old["run"], "a run was overwritten"
            assert new["version"] >= old["version"], "the record in etcd went back"
            before, after = (record.get("generation", {"number": 0}) for record in (old, new))
            assert before == after or before["number"] < after["number"], (
                "a generation in etcd did not go up"
            )
        self._stored = new
        if new.get("outcome"):
            self.ended_runs.add(new["run"])
        self._check_orders()

    def _restores_what_expired(self, old, new):
        """A host that finds no record opens a run, and gives it up unstarted for a survivor's."""
        lost = new["run"] != old["run"] and new["run"] in self._expired_runs
        return lost and "generation" not in old

    def order_given(self, order):
        super().order_given(order)
        if isinstance(order, Resize):
            self._resizes.append(order)

    def order_acknowledged(self, order):
        super().order_acknowledged(order)
        self.world.seen[f"{type(order).__name__} acknowledged"] += 1
        if not self._stored:
            return
        if order in self._resizes:
            del self._resizes[: self._resizes.index(order)]
            self._must_be_resized = True
        self._must_stop |= isinstance(order, Stop)
        self._check_orders()

    def _check_orders(self):
        record = self._stored
        lost = "an acknowledged order was lost"
        allowed = [
            {"min_nodes": order.min_nodes, "max_nodes": order.max_nodes, "node_counts": []}
            for order in self._resizes
        ]
        assert record.get("resized") in allowed or not self._must_be_resized, lost
        assert record["stop_ordered"] or not self._must_stop, lost

    def must_know_of(self, later, earlier):
        """etcd drops a job that has had no host for longer than any worker can run."""
        return later.era == earlier.era

    def must_outlast(self, later, earlier):
        return earlier.run not in self.ended_runs
