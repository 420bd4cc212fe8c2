"""The faults that every mode meets, and what must be so once they are over."""

import itertools
import math
from dataclasses import replace

from elastic.mesh import MeshSpec
from elastic.rendezvous.protocol.admin import Drain, Resize, Stop
from elastic.rendezvous.protocol.messages import JobSpec, Size
from tests.unit.rendezvous.simulation.invariants import Invariants, Script
from tests.unit.rendezvous.simulation.node import Node
from tests.unit.rendezvous.simulation.server import JOB
from tests.unit.rendezvous.simulation.world import World


class Simulation:
    """A mode gives `place`, `resolver`, `registries`, `partition`, `isolate` and `crash_host`."""

    invariants_class = Invariants

    def __init__(self, seed):
        self.world = World(seed)
        self.random = rng = self.world.random
        least = rng.randint(1, 3)
        self.spec = JobSpec(
            min_nodes=least,
            max_nodes=least + rng.randint(0, 3),
            mesh=rng.choice(["dp=auto", "dp=auto", "dp=auto,tp=2"]),
            max_restarts=1000,
            grow_interval=rng.choice([0, 0, 3, math.inf]),
            grace_period=rng.choice([10, 10, 20]),
        )
        self.sizes = rng.choice([[1], [2], [1, 2, 3]])
        if rng.random() < 0.2:
            gaps = Size.of([least, least + 2, self.spec.max_nodes])
            self.spec = replace(self.spec, **vars(gaps))
        self.script = Script(
            reports_steps=rng.random() < 0.7,
            bad_sizes=set(rng.sample(range(1, 9), rng.choice([0, 0, 2, 4]))),
            errors_are_lasting=rng.random() < 0.5,
        )
        self.nodes = []
        self.invariants = self.invariants_class(self.world, self.spec, self.script)
        self.world.tell(self.spec)
        self.world.tell(self.script)

    def faults(self):
        return {
            self.join: 6,
            self.crash: 4,
            self.partition: 4,
            self.cut_off_the_generation: 1.5,
            self.leave: 2,
            self.fail_worker: 3,
            self.go_faulty: 1.5,
            self.reset_connection: 2,
            self.crash_host: 2,
            self.drain: 1,
            self.resize: 1,
            self.stop: 0.25,
        }

    def run(self):
        world = self.world
        rng = self.random
        faults = self.faults()
        for _ in range(rng.randint(rng.choice([1, self.spec.max_nodes]), self.spec.max_nodes + 2)):
            world.after(rng.random(), self.join)
        moment = world.some_time(0, 6, 10)
        for fault in rng.choices(list(faults), list(faults.values()), k=rng.randint(2, 16)):
            # Short gaps land a fault in the middle of the last one's recovery.
            moment += world.some_time(0.02, 0.3, 6)
            world.after(moment, fault)
        world.run_until(moment + 0.001)
        self.calm_down()
        world.tell("the faults are over")
        self.check_liveness()
        if faulty := [node for node in self.living() if node.faulty]:
            self.repair(*faulty)
            self.check_liveness()
        self.check_finishing()

    def calm_down(self):
        self.world.run_until(max(self.world.now, self.world.calm_at) + 1)

    def warm_up(self, node):
        return self.world.some_time(2)

    def living(self):
        return [node for node in self.nodes if node.alive]

    def pick(self, verb, among):
        node = self.random.choice(among) if among else None
        if node:
            self.world.tell(f"{node.name} {verb}")
        return node

    # Faults

    def join(self, machine=None):
        name = f"n{len(self.nodes)}"
        node = Node(self, name, machine or self.place(name), self.random.choice(self.sizes))
        self.nodes.append(node)
        self.world.tell(f"{name} joins from {node.machine} with {node.info.workers} workers")
        node.start(self.resolver(node), self.warm_up(node))

    def crash(self):
        if node := self.pick("is killed", self.living()):
            node.exit()

    def leave(self):
        if node := self.pick("is told to stop", self.living()):
            node.run(node.leave, "SIGTERM")

    def fail_worker(self):
        if training := [node for node in self.living() if node.training]:
            node = self.random.choice(training)
            node.crash_workers(node.training)

    def go_faulty(self):
        # Two that fail together look like a bad script.
        if any(node.faulty for node in self.living()):
            return
        if node := self.pick("will always fail", self.living()):
            node.faulty = True
            if node.training:
                node.crash_workers(node.training)

    def repair(self, node):
        self.world.tell(f"{node.name} is repaired")
        node.faulty = False

    def cut_off_the_generation(self):
        """Its workers train on, and enough spares to replace them can reach the coordinator."""
        if members := [node.machine for node in self.living() if node.training]:
            for _ in range(self.spec.min_nodes - (len(self.living()) - len(members))):
                self.join()
            self.isolate(sorted(set(members)))

    def reset_connection(self):
        # Alone in its generation, a node whose connection closes is taken for dead.
        def has_peers(node):
            return not node.training or self.invariants.started[node.training].generation.nodes > 1

        connected = [node for node in self.living() if node.stream and has_peers(node)]
        if node := self.pick("has its connection reset", connected):
            node.stream.send(None)

    def drain(self):
        if living := self.living():
            self.order(Drain(JOB, self.random.choice(living).name))

    def resize(self):
        least = self.random.randint(1, 3)
        self.order(Resize(JOB, least, least + self.random.randint(0, 3)))

    def stop(self):
        self.order(Stop(JOB))

    def order(self, order):
        for registry in self.registries():
            self.world.tell(f"{registry.process.name} is sent {order}")
            registry.process.run(registry.operate, order)

    # Afterwards

    def current_jobs(self):
        leaders = [registry for registry in self.registries() if registry.is_leader]
        return [registry.job for registry in leaders if registry.job]

    def current_spec(self):
        jobs = self.current_jobs()
        return jobs[0].coordinator.spec if jobs else self.spec

    def best_world_size(self):
        spec = self.current_spec()
        workers = [n.info.workers for n in self.living() if not n.faulty]
        mesh = MeshSpec.parse(spec.mesh)
        doubtful = self.doubtful_sizes()
        choices = (set(itertools.combinations(sorted(workers), n)) for n in spec.size.counts)
        sizes = {sum(chosen) for some in choices for chosen in some} - doubtful
        return max(filter(mesh.resolve, sizes), default=None)

    def doubtful_sizes(self):
        """Those that are given up, for all nodes or for one that is still here."""
        living = {node.name for node in self.living()}
        jobs = self.current_jobs()
        return {
            world_size
            for failed in (jobs[0].coordinator.sizes.given_up if jobs else ())
            if not failed.suspects or living.intersection(failed.suspects)
            for world_size in range(failed.min_workers, failed.max_workers + 1)
        }

    def steady(self):
        """Whether the job trains on as many sound workers as it can."""
        running = [started for started in self.invariants.started.values() if started.whole]
        spec = self.current_spec()
        best = self.best_world_size()
        if best is None or len(running) != 1:
            return best is None and (not running or bool(self.doubtful_sizes()))
        generation = running[0].generation
        may_grow = generation.nodes < spec.max_nodes and spec.grow_interval < math.inf
        return (
            not any(node.faulty for node in running[0].assignments)
            and generation.nodes in spec.size.counts
            and generation.world_size not in self.script.bad_sizes
            and (not may_grow or generation.world_size >= best)
        )

    def check_liveness(self):
        # The longest honest wait: an election, eviction, the grace period, then a last call.
        steady_for = 0
        for _ in range(20):
            for node in self.living():
                if node.faulty and self.best_world_size() is None:
                    self.repair(node)
            generations = len(self.invariants.started)
            self.world.run_until(self.world.now + 3)
            is_at_rest = self.steady() and len(self.invariants.started) == generations
            steady_for = steady_for + 1 if is_at_rest else 0
            if steady_for == 4:
                return
        raise AssertionError("the job has enough live nodes, and is not training on them")

    def check_finishing(self):
        members = [node for node in self.living() if node.training]
        self.world.tell("the script ends")
        for node in members:
            node.succeed()
        self.world.run_until(self.world.now + 5, done=lambda: not self.living())
        assert not members or not self.living(), "the job finished, and a node is still there"
