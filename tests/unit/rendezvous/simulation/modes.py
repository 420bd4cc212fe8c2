"""The hosts of a coordinator, and the faults that are their own."""

from collections import defaultdict

from elastic.rendezvous.embedded.succession import started_run
from elastic.rendezvous.etcd.election import Keys
from elastic.rendezvous.protocol.admin import ForceQuorum
from elastic.rendezvous.protocol.voters import remaining
from tests.unit.rendezvous.simulation import etcd
from tests.unit.rendezvous.simulation.failover import FailoverResolver, Folder
from tests.unit.rendezvous.simulation.invariants import DurableInvariants, QuorumInvariants
from tests.unit.rendezvous.simulation.resolvers import (
    DaemonResolver,
    EmbeddedResolver,
    EtcdResolver,
    Replica,
)
from tests.unit.rendezvous.simulation.schedule import Simulation
from tests.unit.rendezvous.simulation.server import JOB


class Embedded(Simulation):
    """The embedded coordinator, which stays on the endpoint's machine."""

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


class Networked(Simulation):
    """Any machine may be cut off from any other. A mode gives `machines`."""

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

    def isolate(self, machines):
        self.cut(machines, [other for other in self.machines() if other not in machines])

    def partition(self):
        """In two sides; and some machines may be on neither, and reach both."""
        if len(machines := self.machines()) > 1:
            self.random.shuffle(machines)
            split = self.random.randint(1, len(machines) - 1)
            end = self.random.choice([len(machines), split + 1])
            self.cut(machines[:split], machines[split:end])

    def freeze_node(self):
        if living := self.living():
            self.random.choice(living).freeze(self.duration())


class Failover(Networked):
    """The embedded coordinator, on an endpoint that other machines can reach."""

    invariants_class = QuorumInvariants
    HEAD = "head"
    lock = server = None

    def __init__(self, seed):
        super().__init__(seed)
        self.share_on_head = self.random.choice([0, 0, 0.3])
        self.servers = []
        self._looks_without_quorum = 0
        self.folder_kind = self.random.choice(["none", "none", "shared", "shared", "own", "mixed"])
        self._folders = defaultdict(Folder)
        self.world.tell(f"folders: {self.folder_kind}")

    def faults(self):
        return super().faults() | {
            self.partition: 7,
            self.kill_host: 4,
            self.partition_at_a_start: 4,
            self.cut_off_host: 4,
            self.freeze_node: 1.5,
            self.freeze_machine: 2,
            self.cut_power: 2,
            self.reset_watches: 1,
            self.break_folder: 1,
        }

    def place(self, name):
        is_head_empty = not any(node.machine == self.HEAD for node in self.living())
        share = 0.5 if is_head_empty else self.share_on_head
        return self.HEAD if not self.nodes or self.random.random() < share else name

    def resolver(self, node):
        kind = self.folder_kind
        if kind == "mixed":
            kind = self.random.choice(["none", "shared", "shared", "own"])
        folders = {"none": None, "shared": self._folders[""], "own": self._folders[node.machine]}
        return FailoverResolver(self, node, folders[kind])

    def registries(self):
        return [server.registry for server in self.servers if server.process.alive]

    def hosts(self):
        ids = {node.participant.record.host_id for node in self.living() if node.participant.record}
        return [node for node in self.living() if node.name in ids]

    def machines(self):
        return sorted({self.HEAD, *(node.machine for node in self.living())})

    def crash_host(self):
        if servers := [server for server in self.servers if server.process.alive]:
            server = self.random.choice(servers)
            self.world.tell(f"{server.process.name} is killed")
            server.kill()

    def kill_host(self):
        if node := self.pick("is killed", self.hosts()):
            node.exit()

    def cut_off_host(self):
        if hosts := self.hosts():
            self.isolate([self.random.choice(hosts).machine])

    def partition_at_a_start(self):
        """One side knows that the generation has started, and the other only of its proposal."""

        def partition(host):
            others = [machine for machine in self.machines() if machine != host.machine]
            self.isolate([host.machine, *self.random.sample(others, len(others) // 3)])
            if self.random.random() < 0.3:
                self.world.after(self.world.some_time(0.5), self.crash)

        self.invariants.before_start = partition
        for change in self.random.choices([self.join, self.resize, self.fail_worker], k=2):
            change()

    def calm_down(self):
        self.invariants.before_start = None
        super().calm_down()

    def _on(self, machine):
        servers = [s for s in self.servers if s.process.alive and s.process.machine == machine]
        return [node for node in self.living() if node.machine == machine], servers

    def freeze_machine(self):
        nodes, servers = self._on(self.random.choice(self.machines()))
        duration = self.duration()
        for process in [*nodes, *(server.process for server in servers)]:
            process.freeze(duration)

    def cut_power(self):
        """The head comes back, and perhaps with the same command."""
        machine = self.random.choice([*self.machines(), *(host.machine for host in self.hosts())])
        nodes, servers = self._on(machine)
        self.world.tell(f"{machine} loses power")
        for node in nodes:
            node.lose_power()
        for server in servers:
            server.kill(silently=True)
        if machine != self.HEAD:
            self.world.unplug(machine)
            return
        self.lock = None
        away = self.duration()
        for other in self.machines():
            self.world.cut(machine, other, away)
            self.world.cut(other, machine, away)
        if self.random.random() < 0.7:
            self.world.fault_until(away)
            self.world.after(away, self.join, self.HEAD)

    def reset_watches(self):
        if node := self.pick("has its watches reset", self.living()):
            node.resolver.reset_watches()

    def break_folder(self):
        self._folders[""].down_until = self.world.fault_until(self.duration())

    def current_jobs(self):
        return [job for job in super().current_jobs() if job.streams]

    def steady(self):
        """Also does what an operator would."""
        if not any(node.machine == self.HEAD for node in self.living()):
            self.join(self.HEAD)
            return False
        runs = {node: started_run(node.participant.record) for node in self.living()}
        if len(set(runs.values()) - {""}) > 1:
            self.world.seen["second run begun"] += 1
            second = max(runs.values())
            for node in [node for node, run in runs.items() if run == second]:
                self.world.tell(f"{node.name} is of a second run, and is killed")
                node.exit()
            return False
        jobs = self.current_jobs()
        if len(jobs) != 1 or len(jobs[0].streams) < len(runs):
            return False
        wait = jobs[0].coordinator.wait
        if wait and wait.lacks_quorum:
            self._force_quorum(jobs[0])
            return False
        return super().steady()

    def _force_quorum(self, job):
        # The witness is asked again now and then, so a refusal may be out of date.
        self._looks_without_quorum += 1
        if self._looks_without_quorum < 4:
            return
        self._looks_without_quorum = 0
        self.world.seen["quorum forced"] += 1
        votes = [remaining(voter_set) for voter_set in job.coordinator.record.voter_sets]
        majorities = [2 * sum(peer.id in job.streams for peer in its) > len(its) for its in votes]
        assert not all(majorities), "a majority waits for a quorum"
        self.invariants.era += 1
        self.order(ForceQuorum(JOB))


class Durable(Networked):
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

    def machines(self):
        processes = [*self.living(), *(c.process for c in self.candidates.values())]
        return sorted({etcd.MACHINE, *(p.machine for p in processes if p.alive)})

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


MODES = {"embedded": Embedded, "failover": Failover, "etcd": Etcd, "daemon": Daemon}
