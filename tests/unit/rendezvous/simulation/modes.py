"""The three hosts of a coordinator, and the faults that are their own."""

from elastic.rendezvous.etcd.election import Keys
from tests.unit.rendezvous.simulation import etcd
from tests.unit.rendezvous.simulation.invariants import DurableInvariants
from tests.unit.rendezvous.simulation.resolvers import (
    DaemonResolver,
    EmbeddedResolver,
    EtcdResolver,
    Replica,
)
from tests.unit.rendezvous.simulation.schedule import Simulation
from tests.unit.rendezvous.simulation.server import JOB


class Embedded(Simulation):
    # The endpoint's machine.
    HEAD = "head"
    lock = server = None

    def __init__(self, seed):
        super().__init__(seed)
        self.share_on_head = self.random.choice([0, 0.7, 0.7])

    def place(self, name):
        return self.HEAD if not self.nodes or self.random.random() < self.share_on_head else name

    def warm_up(self, node):
        # Only if the host is a spare can a whole generation be cut off from it.
        return 6 if node.machine == self.HEAD and not self.share_on_head else super().warm_up(node)

    def resolver(self, node):
        return EmbeddedResolver(self, node)

    def registries(self):
        return [self.server.registry] if self.server and self.server.process.alive else []

    def partition(self):
        remote = [node.machine for node in self.living() if node.machine != self.HEAD]
        self.isolate(self.random.sample(remote, min(len(remote), self.random.randint(1, 2))))

    def isolate(self, machines):
        duration = self.world.some_time(1, 7, 25, 35)
        for machine in machines:
            if machine != self.HEAD:
                self.world.tell(f"{machine} is cut off for {duration:.1f} s")
                self.world.cut(machine, self.HEAD, duration)
                self.world.cut(self.HEAD, machine, duration)

    def crash_host(self):
        if self.registries():
            self.world.tell("the coordinator's process is killed")
            self.server.kill()

    def steady(self):
        if not any(node.machine == self.HEAD for node in self.living()):
            self.join(self.HEAD)
            return False
        return super().steady()


class Durable(Simulation):
    invariants_class = DurableInvariants

    def __init__(self, seed):
        super().__init__(seed)
        self.etcd = etcd.Store(self.world, self._on_put, self.invariants.expired)
        self.candidates = {}

    def _on_put(self, put, writer):
        self.invariants.put(put, writer, self.etcd.entries.get(self.keys.election))

    def faults(self):
        return super().faults() | {
            self.crash_host: 3,
            self.freeze_host: 2,
            self.freeze_host_at_a_write: 2,
            self.freeze_node: 1,
            self.cut_host_from_etcd: 2,
            self.cut_host_from_nodes: 2,
            self.unplug_node: 1,
            self.stop_etcd: 1.5,
            self.upset_etcd: 3,
            self.resize: 2,
            self.drain: 2,
        }

    def place(self, name):
        return name

    def hosts(self):
        return [host for host in self.candidates.values() if host.lease and host.process.alive]

    def registries(self):
        return [host.server.registry for host in self.hosts()]

    def calm_down(self):
        for candidate in self.candidates.values():
            candidate.etcd.freeze_at_write = 0.0
        super().calm_down()

    def duration(self):
        return self.world.some_time(1, 8, 15, 35)

    def cut(self, these, those):
        duration = self.duration()
        ways = self.random.choice(["<->", "<->", "->", "<-"])
        self.world.tell(f"{' '.join(these)} {ways} {' '.join(those)} is cut for {duration:.1f} s")
        for here in these:
            for there in those:
                if ">" in ways:
                    self.world.cut(here, there, duration)
                if "<" in ways:
                    self.world.cut(there, here, duration)

    def machines(self):
        processes = [*self.living(), *(c.process for c in self.candidates.values())]
        return sorted({etcd.MACHINE, *(p.machine for p in processes if p.alive)})

    def isolate(self, machines):
        self.cut(machines, [other for other in self.machines() if other not in machines])

    def partition(self):
        """In two sides; and some machines may be on neither, and reach both."""
        if len(machines := self.machines()) > 1:
            self.random.shuffle(machines)
            split = self.random.randint(1, len(machines) - 1)
            end = self.random.choice([len(machines), split + 1])
            self.cut(machines[:split], machines[split:end])

    def cut_host_from_etcd(self):
        for host in self.hosts():
            self.cut([host.process.machine], [etcd.MACHINE])

    def cut_host_from_nodes(self):
        """It keeps its lease."""
        for host in self.hosts():
            here = host.process.machine
            self.cut([here], [node.machine for node in self.living() if node.machine != here])

    def freeze_host(self):
        for host in self.hosts():
            host.process.freeze(self.duration())

    def freeze_host_at_a_write(self):
        for host in self.hosts():
            host.etcd.freeze_at_write = self.duration()
        self.random.choice([self.fail_worker, self.resize, self.join])()

    def freeze_node(self):
        if living := self.living():
            self.random.choice(living).freeze(self.duration())

    def unplug_node(self):
        if node := self.pick("loses power", self.living()):
            self.world.unplug(node.machine)
            node.exit()

    def stop_etcd(self):
        duration = self.duration()
        self.world.tell(f"etcd is down for {duration:.1f} s")
        self.etcd.go_down(duration)

    def upset_etcd(self):
        duration = self.duration()
        self.world.tell(f"etcd loses and delays requests and replies for {duration:.1f} s")
        self.etcd.flaky_until = max(self.etcd.flaky_until, self.world.fault_until(duration))


class Etcd(Durable):
    keys = Keys.of_job("/elastic", JOB)

    def resolver(self, node):
        return EtcdResolver(self, node)

    def crash_host(self):
        if node := self.pick("is killed", [host.process for host in self.hosts()]):
            node.exit()


class Daemon(Durable):
    keys = Keys.of_daemon("/elastic")

    def __init__(self, seed):
        super().__init__(seed)
        self.replicas = {}
        for index in range(self.random.randint(1, 3)):
            self.start_replica(f"d{index}")

    def start_replica(self, machine):
        self.replicas[machine] = Replica(self, machine)

    def resolver(self, node):
        return DaemonResolver(self, node)

    def crash_host(self):
        for host in self.hosts():
            away = self.duration()
            self.world.tell(f"{host.process.name} is killed, and restarted in {away:.1f} s")
            host.server.kill()
            self.world.fault_until(away)
            self.world.after(away, self.start_replica, host.process.machine)


MODES = {"embedded": Embedded, "etcd": Etcd, "daemon": Daemon}
