"""A real `elastic-rendezvous` for scenario tests, and clients that break the rules."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import grpc

from elastic.concurrency.backoff import Backoff, wait_until
from elastic.net import calls
from elastic.net.handshake import ClientHandshake
from elastic.rendezvous.protocol import codec
from elastic.rendezvous.protocol.messages import PROTOCOL_VERSION, Hello, JobSpec, NodeInfo, Status
from tests.support.cluster import DEADLINE, default_token, free_port

ELASTIC_RENDEZVOUS = (str(Path(sys.executable).with_name("elastic-rendezvous")),)


def operate(cluster, *words, code=0, machine=None, **options):
    """Runs `elastic-rendezvous` to its end. A failure must be one line."""
    program = machine.command(*ELASTIC_RENDEZVOUS) if machine else ELASTIC_RENDEZVOUS
    done = cluster.run(*words, code=code, program=program, **options)
    assert "Traceback" not in done.stderr
    assert done.stderr.count("elastic-rendezvous: ") == bool(code)
    return done


def jobs_in(status):
    """By name, from what `status --json` has printed."""
    return {job["name"]: job for job in json.loads(status.stdout)["jobs"]}


def states(job):
    return {node["name"]: node["state"] for node in job["nodes"]}


def wait_for_state(node, state, reason="", where=None):
    """Waits until `status --json` shows the node in that state, such as "spare" or "waiting".

    `reason` must be in the node's reason or in its job's. `where` has the flags that find the
    coordinator, if that is not at the cluster's endpoint.
    """
    cluster = node.cluster
    where = where or ("--endpoint", cluster.endpoint)
    command = [*ELASTIC_RENDEZVOUS, "status", "--json", *where]
    answers = []

    def is_in_state():
        status = subprocess.run(command, env=cluster.environment, capture_output=True, text=True)
        answers.append(status.stdout + status.stderr)
        # No coordinator may be up yet, or one may be taking over.
        jobs = jobs_in(status).values() if status.returncode == 0 else []
        return any(
            (each["name"], each["state"]) == (node.name, state)
            and reason in each["reason"] + job["reason"]
            for job in jobs
            for each in job["nodes"]
        )

    is_there = wait_until(is_in_state, DEADLINE, Backoff(first=0.05, longest=0.5))
    assert is_there, f"timed out waiting for {node.name} to be {state}: {answers[-1]}"


def add_node(cluster, job, nnodes, *flags, **options):
    return cluster.add_node(nnodes, f"--rdzv-id={job}", *flags, **options)


class Daemon:
    """The cluster's next nodes come here. It keeps its ports and records over a restart."""

    def __init__(self, cluster, *flags, etcd=None, env=None):
        self.cluster = cluster
        self._env = env
        self.port = free_port()
        self.http_port = free_port()
        self.endpoint = cluster.endpoint = f"127.0.0.1:{self.port}"
        self.url = f"http://127.0.0.1:{self.http_port}/"
        self.data_dir = cluster.folder / "records"
        storage = ["--etcd", etcd.endpoints] if etcd else ["--data-dir", self.data_dir]
        self._flags = ["--listen", self.port, "--http", self.http_port, *storage, *flags]
        self.start()

    def start(self):
        self.node = self.cluster.launch(
            "serve", *self._flags, program=ELASTIC_RENDEZVOUS, env=self._env
        )
        self.node.wait_for("listening on")

    def add_node(self, job, nnodes, *flags, **options):
        return add_node(self.cluster, job, nnodes, "--rdzv-backend=daemon", *flags, **options)

    def start_job(self, job, nnodes, count, *flags, **options):
        """Returns its nodes and its first generation."""
        nodes = [self.add_node(job, nnodes, *flags, **options) for _ in range(count)]
        return nodes, self.cluster.wait_for_generation(1, job)

    def operate(self, command, *words, **options):
        return operate(self.cluster, command, "--endpoint", self.endpoint, *words, **options)

    def get(self, path, expected=200, tls=None, **headers):
        """With the default token, unless `Authorization` is given."""
        headers.setdefault("Authorization", f"Bearer {default_token()}")
        kind = partial(HTTPSConnection, context=tls) if tls else HTTPConnection
        client = kind("127.0.0.1", self.http_port, timeout=DEADLINE)
        with closing(client):
            client.request("GET", path, headers=headers)
            response = client.getresponse()
            assert response.status == expected
            return response.read().decode()

    def jobs(self):
        return {job["name"]: job for job in json.loads(self.get("/status.json"))["jobs"]}

    def wait_for_job(self, name, condition):
        def found():
            job = self.jobs().get(name)
            return job if job and condition(job) else None

        # The port has no event to wait on.
        return self.cluster.wait_until(found, f"job {name} to change", recheck=0.05)

    def wait_for_role(self, leader):
        """Waits until this replica leads, if it is `leader`, or else stands by for that one."""

        def has_role():
            standby = json.loads(self.get("/status.json"))["standby"]
            return not standby if leader is self else f"at {leader.endpoint} leads" in standby

        self.cluster.wait_until(has_role, f"{leader.endpoint} to lead", recheck=0.05)

    def wait_for_members(self, name, count):
        wanted = ["member"] * count
        return self.wait_for_job(
            name, lambda job: job["state"] == "running" and [*states(job).values()] == wanted
        )


def is_undisturbed(cluster, generation):
    """Its workers answer, and its job has started no others."""
    job = generation.variable("TORCHELASTIC_RUN_ID")
    answers = [worker.ask("'here'") for worker in generation.workers]
    latest = [w for w in cluster.workers if w.environment["TORCHELASTIC_RUN_ID"] == job][-1]
    return set(answers) == {"here"} and latest in generation.workers


def hello(job, name="stranger", nnodes=2, **changes):
    """Of a node that never gets ready, and owes no heartbeats."""
    spec = JobSpec(nnodes, nnodes, heartbeat_timeout=3600)
    node = NodeInfo(name, name, 1, "127.0.0.1", "127.0.0.1")
    return replace(Hello(PROTOCOL_VERSION, job, spec, node, 1, Status(), None), **changes)


def connect(endpoint, *options):
    return grpc.aio.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0), *options])


def attend(channel):
    """Opens a node's stream."""
    handshake = ClientHandshake(default_token(), codec.METHOD_PATH)
    return calls.Stream(channel, codec.METHOD_PATH, handshake, DEADLINE)


async def say(channel, message):
    """Opens a node's stream with a message, or with any bytes."""
    stream = attend(channel)
    await stream.write(message if isinstance(message, bytes) else codec.encode_from_node(message))
    return stream


async def hear(stream):
    """None if the stream has ended."""
    data = await stream.read()
    return None if data is None else codec.decode_to_node(data)
