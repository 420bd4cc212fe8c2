"""A job under a seeded schedule of faults, each aimed at a moment that a worker reports."""

import contextlib
import itertools
import json
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.cluster import DEADLINE

SCRIPT = str(Path(__file__).with_name("train.py"))
KINDS = ("kill worker", "freeze worker", "kill node", "freeze node", "partition", "leave", "join")
# The last two are those of a recovery from the fault before.
MOMENTS = ("step", "backward", "snapshot", "start", "restore")
FLAGS = ("--max-restarts=10000", "--hang-timeout=4", "--checkpoint-every=7")
CONF = "heartbeat_timeout=2,last_call_timeout=0.3,set_aside_after=0"


@dataclass(frozen=True)
class Shape:
    mesh: str
    workers: int
    fewest: int
    most: int
    arguments: tuple = ()


@dataclass(frozen=True)
class Fault:
    kind: str
    moment: str
    # Steps after the fault before it.
    after: int
    hits_reporter: bool
    # Of a freeze or a partition: less than a heartbeat timeout, or more.
    seconds: float


def schedule(seed, count):
    rng = random.Random(seed)
    kinds = [kind for _ in range(count) for kind in rng.sample(KINDS, len(KINDS))]
    moments = [moment for _ in range(count) for moment in rng.sample(MOMENTS, len(MOMENTS))]
    return [
        Fault(
            kind,
            moment,
            rng.randint(1, 4) * (moment in MOMENTS[:3]),
            rng.random() < 0.6,
            rng.choice([0.5, 3, 5]),
        )
        for kind, moment in zip(kinds[:count], moments, strict=False)
    ]


class Record:
    """What the workers of a job have reported."""

    def __init__(self):
        self.losses = defaultdict(set)
        self.worlds = set()
        self.top = -1
        # By step, then by the generation that ran it and the data rank.
        self.seen = defaultdict(lambda: defaultdict(dict))

    def add(self, worker, report):
        environment = worker.environment
        self.top = max(self.top, report.get("step", -1))
        if report["moment"] == "step":
            assert report["counted"] == report["step"], "the state is of another step"
        if report["moment"] == "backward":
            generation = environment["ELASTIC_GENERATION"], environment["MASTER_PORT"]
            self.worlds.add(int(environment["WORLD_SIZE"]))
            self.losses[report["step"]].add(report["loss"])
            self.seen[report["step"]][generation][report["data_rank"]] = report["seen"]

    def micro_batches(self, step):
        """Of each time that it was run, whole or in part."""
        return [Counter(itertools.chain(*ranks.values())) for ranks in self.seen[step].values()]


def serve(cluster, nodes, record, answer, tick=lambda: None):
    """Until all of `nodes` have exited."""
    heard = time.monotonic()
    while any(node.process.poll() is None for node in nodes):
        for worker, report in cluster.take_reports(timeout=0.05):
            top = record.top
            record.add(worker, report)
            heard = time.monotonic() if record.top > top else heard
            if (text := answer(worker, report)) is not None:
                let_on(worker, text)
        tick()
        assert time.monotonic() < heard + DEADLINE, f"no step after step {record.top}"


def let_on(worker, text):
    with contextlib.suppress(OSError):
        worker.connection.sendall(json.dumps(text).encode() + b"\n")


def undisturbed(cluster, shape, world, last, result):
    flags = f"--nproc-per-node={world}", f"--mesh={shape.mesh}"
    node = cluster.launch(*flags, SCRIPT, result, *shape.arguments)
    record = Record()
    serve(cluster, [node], record, lambda _, report: "finish" * (report.get("step") == last))
    assert node.wait() == 0
    return record


class Storm:
    def __init__(self, cluster, network, etcd, shape, seed, count):
        self.cluster = cluster
        self.shape = shape
        self.record = Record()
        self.faults = schedule(seed, count)
        self.story = []
        self.last = None
        self._rng = random.Random(seed)
        self._network = network
        # Without etcd, the first machine is the endpoint.
        self._machines = [network.machine()]
        self._nodes = {}
        self._flags = [*FLAGS, f"--checkpoint-dir={cluster.folder}/checkpoints"]
        self._flags += [f"--mesh={shape.mesh}", f"--nproc-per-node={shape.workers}"]
        self._flags += ["--rdzv-backend=etcd"] * bool(etcd)
        cluster.endpoint = etcd.endpoints if etcd else f"{self._machines[0].address}:29400"
        self._needs_first_machine = not etcd
        self._since = 0
        # When each is due, and what it does.
        self._later = []
        self._disrupted = set()
        self._cold = set()

    def run(self):
        for _ in range(self.shape.fewest + 1):
            self._add_node()
        try:
            serve(self.cluster, self._nodes, self.record, self._answer, self._tick)
        finally:
            print("\n".join(self.story))

    def _answer(self, worker, report):
        if report["moment"] == "step" and report["step"] == self.last:
            return "finish"
        # Before that, losing two nodes at once would rightly end the job.
        has_checkpoint = any(self.cluster.folder.glob("checkpoints/step-*/index.json"))
        if self.faults and has_checkpoint and self._is_due(self.faults[0], report["moment"]):
            self._strike(self.faults.pop(0), worker, report["moment"])
        if report["moment"] == "step" and self._is_warming_up():
            # Or the steps would take its processor, and the undisturbed run have to repeat them.
            self._after(0.5, lambda: let_on(worker, ""))
            return None
        return ""

    def _is_due(self, fault, moment):
        passed = self.record.top - self._since
        return (moment == fault.moment and passed >= fault.after) or passed > fault.after + 12

    def _tick(self):
        for entry in [entry for entry in self._later if entry[0] <= time.monotonic()]:
            self._later.remove(entry)
            entry[1]()
        for node in self._nodes:
            assert node.process.poll() is None or self.record.top == self.last, (
                f"{node.name} exited"
            )
        is_calm = not (self.faults or self._disrupted or self._is_warming_up())
        if self.last is None and is_calm and self.record.top > self._since + 3:
            self.last = self.record.top + 8

    def _strike(self, fault, reporter, moment):
        self._since = self.record.top
        kind = fault.kind
        healthy = [node for node in self._nodes if node not in self._disrupted]
        own = [node for node in healthy if node.pid == reporter.launcher_pid]
        node = (
            self._rng.choice((fault.hits_reporter and own) or healthy) if len(healthy) > 1 else None
        )
        if kind == "join" and len(self._nodes) > self.shape.most:
            kind = "leave"
        if node is None and kind != "join":
            kind = kind if "worker" in kind else "kill worker"
        victim = f"rank {reporter.rank}" if "worker" in kind else node and node.name
        self.story.append(f"step {self.record.top}, at {moment}: {kind} {victim}")

        if "worker" in kind:
            _signal([reporter.process], signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
        elif kind == "join":
            self._add_node()
        elif kind == "freeze node":
            processes = [psutil.Process(node.pid), *node.descendants()]
            _signal(processes, signal.SIGSTOP)
            self._disrupt(node, fault.seconds, lambda: _signal(processes, signal.SIGCONT))
        elif kind == "partition":
            self._nodes[node].block()
            self._disrupt(node, fault.seconds, self._nodes[node].heal)
        else:
            self._remove(node, gently=kind == "leave")

    def _remove(self, node, gently):
        machine = self._nodes.pop(node)
        if gently:
            node.signal(signal.SIGTERM)
        else:
            _signal([psutil.Process(node.pid), *node.descendants()], signal.SIGKILL)
        is_needed = self._needs_first_machine and machine is self._machines[0]
        if is_needed or len(self._nodes) < self.shape.fewest:
            self._add_node()

    def _add_node(self):
        if all(machine in self._nodes.values() for machine in self._machines):
            self._machines.append(self._network.machine())
        machine = next(machine for machine in self._machines if machine not in self._nodes.values())
        shape = self.shape
        events = self.cluster.folder / f"events-{len(self.cluster.nodes)}.jsonl"
        node = self.cluster.add_node(
            f"{shape.fewest}:{shape.most}",
            *self._flags,
            f"--events={events}",
            conf=CONF,
            script=(SCRIPT, "result", *shape.arguments),
            program=machine.command(*self.cluster.program),
            # Of its own, since a machine that vanishes cleans nothing up.
            env={"OMP_NUM_THREADS": "1", "TMPDIR": tempfile.mkdtemp(dir=self.cluster.temporary)},
        )
        self._nodes[node] = machine
        self._cold.add(node)
        self._see_whether_warm(node)

    def _is_warming_up(self):
        return any(node in self._nodes for node in self._cold)

    def _see_whether_warm(self, node, before=0):
        """It is when it has workers, or when its fork server has come to rest."""
        if node in self._nodes:
            used = _processor_time(node)
            if 0 < used == before or any(
                worker.launcher_pid == node.pid for worker in self.cluster.workers
            ):
                self._cold.remove(node)
            else:
                self._after(0.5, lambda: self._see_whether_warm(node, used))

    def _disrupt(self, node, seconds, heal):
        self._disrupted.add(node)
        self._after(seconds, lambda: (heal(), self._disrupted.remove(node)))

    def _after(self, seconds, action):
        self._later.append((time.monotonic() + seconds, action))


def _processor_time(node):
    """Of its processes that have begun to import torch."""
    total = 0
    for process in node.descendants():
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            if "libtorch" in Path(f"/proc/{process.pid}/maps").read_text():
                total += sum(process.cpu_times()[:2])
    return total


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
