"""A job of real launchers that meet through a real etcd, and train in lockstep."""

import json

from tests.support import lockstep

# A crash that is taken for the script's fault ends the job, and so fails the test.
FLAGS = ("--rdzv-backend=etcd", "--max-restarts=0")


class EtcdJob:
    def __init__(self, cluster, etcd, nnodes, *flags, conf="", name="job"):
        self.cluster = cluster
        self.etcd = etcd
        self.steps = lockstep.Steps(cluster)
        self._nnodes = nnodes
        self._flags = (*FLAGS, f"--rdzv-id={name}", *flags)
        self._conf = f"last_call_timeout=600,{conf}"

    def add_node(self, *flags, machine=None, script=(lockstep.__file__,), **options):
        self.cluster.endpoint = self.etcd.endpoints
        if machine:
            options["program"] = machine.command(*self.cluster.program)
        return self.cluster.add_node(
            self._nnodes, *self._flags, *flags, conf=self._conf, script=script, **options
        )

    def start(self, machines, **options):
        """Nodes that have joined in this order, so that the first of a job is its host."""
        nodes = []
        for machine in [None] * machines if isinstance(machines, int) else machines:
            events = self.cluster.folder / f"events-{len(self.cluster.nodes)}.jsonl"
            node = self.add_node("--events", events, machine=machine, **options)
            node.wait_for_event("join", node=node.name)
            nodes.append(node)
        return nodes

    def trains(self, number):
        generation = self.cluster.wait_for_generation(number)
        self.steps.wait_for(number)
        self.steps.check_one_generation_at_a_time()
        return generation

    def keys(self, prefix="/elastic"):
        """As etcd's own tool shows them."""
        lines = self.etcd.etcdctl("get", "--prefix", prefix).splitlines()
        return dict(zip(lines[::2], map(json.loads, lines[1::2]), strict=True))

    def host(self):
        return self.keys().get("/elastic/jobs/job/host", {}).get("name")

    def record(self):
        return self.keys()["/elastic/jobs/job/record"]["record"]

    def wait_for_host(self, other_than):
        def taken_over():
            keys = self.keys()
            host = keys.get("/elastic/jobs/job/host", {})
            writer = keys["/elastic/jobs/job/record"]["record"]["host_id"]
            return host.get("id") == writer and host["name"] != other_than.name and host["name"]

        return self.cluster.wait_until(taken_over, "a new host", recheck=0.2)
