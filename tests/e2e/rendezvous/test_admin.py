"""`status`, `drain`, `resize` and `stop`, against each host of a coordinator."""

import signal

import pytest

from tests.support.cluster import PUPPET, free_port
from tests.support.daemon import (
    Daemon,
    add_node,
    is_undisturbed,
    jobs_in,
    operate,
    states,
    wait_for_state,
)

STOPPED = 128 + signal.SIGTERM


@pytest.mark.parametrize("backend", ["daemon", "c10d", "etcd"])
@pytest.mark.long_except("c10d")
def test_an_operator_sees_resizes_drains_and_stops_a_job(cluster, start_etcd, backend):
    if backend == "daemon":
        Daemon(cluster)
    if backend == "etcd":
        cluster.endpoint = start_etcd().endpoints
    where = ["--etcd" if backend == "etcd" else "--endpoint", cluster.endpoint]
    host, other = cluster.start(2, "2", f"--rdzv-backend={backend}")
    first = cluster.wait_for_generation(1)
    spare = cluster.add_node("2", f"--rdzv-backend={backend}")
    wait_for_state(spare, "spare", where=where)

    rows = [line.split() for line in operate(cluster, "status", *where).stdout.splitlines()]
    assert rows[1][:6] == ["job", "running", "1", "2/2:2", "1", "dp=2"]
    assert [other.name, "member", str(*first.ranks_of(other)), "127.0.0.1"] in rows
    assert rows[-1][:2] == [spare.name, "spare"]

    assert "resized to 1:3" in operate(cluster, "resize", "job", "1:3", *where).stdout
    assert cluster.wait_for_generation(2).variable("WORLD_SIZE") == "3"

    # Unless there is a daemon, the coordinator goes with this node, and the size must not.
    assert host.name in operate(cluster, "drain", "job", host.name, *where).stdout
    assert host.wait() == STOPPED
    assert cluster.wait_for_generation(3).variable("WORLD_SIZE") == "2"

    operate(cluster, "resize", "job", "1", *where)
    last = cluster.wait_for_generation(4)
    job = jobs_in(operate(cluster, "status", "job", "--json", *where))["job"]
    assert sorted(states(job).values()) == ["member", "spare"]
    assert job["generations"][-1]["reason"] == "an operator resized the job to 1:1"
    assert job["restarts_spent"] == 0

    last.workers[0].run("signal.signal(15, lambda *_: (report('told'), sys.exit(0)))")
    operate(cluster, "stop", "job", *where)
    assert last.workers[0].next_report() == "told"
    for node in (other, spare):
        assert node.wait() == STOPPED
        assert node.output.count("an operator stopped the job") == 1


def test_an_order_that_cannot_be_carried_out_says_why_and_changes_nothing(cluster):
    daemon = Daemon(cluster)
    (node, _), first = daemon.start_job("job", "2", 2, "--mesh=dp=auto,tp=2")

    for code, words, message in [
        (1, ["status", "jab"], "there is no job jab"),
        (1, ["stop", "jab"], "there is no job jab"),
        (1, ["drain", "job", "nobody"], node.name),
        (1, ["resize", "job", "3:2"], "1 <= MIN <= MAX"),
        (1, ["resize", "job", "3"], "needs a multiple of 2 workers"),
        (2, ["resize", "job", "2-4"], "MIN:MAX"),
        (2, ["stop", "job", "--endpoint="], "--endpoint is empty"),
        (2, ["stop", "job", "--etcd-prefix=/x"], "no effect without --etcd"),
        (3, ["stop", "job", f"--endpoint=127.0.0.1:{free_port()}"], "connection refused"),
        (3, ["status", f"--endpoint=127.0.0.1:{daemon.http_port}"], "no coordinator answers"),
    ]:
        assert message in daemon.operate(*words, code=code).stderr

    assert is_undisturbed(cluster, first)
    drained = daemon.operate("drain", "job", "127.0.0.1")
    assert "the job will wait for more nodes" in drained.stdout
    daemon.wait_for_job("job", lambda job: job["state"] == "abandoned")
    assert "it is abandoned" in daemon.operate("stop", "job", code=1).stderr


def test_jobs_in_etcd_are_asked_apart_and_listed_after_their_end(cluster, start_etcd):
    cluster.endpoint = start_etcd().endpoints
    where = ["--etcd", cluster.endpoint]
    node = add_node(cluster, "a", "1:2", "--rdzv-backend=etcd")
    add_node(cluster, "a/b", "1:2", "--rdzv-backend=etcd", env={"ELASTIC_TOKEN": "not yours"})
    _, guarded = (cluster.wait_for_generation(1, job) for job in ("a", "a/b"))

    assert list(jobs_in(operate(cluster, "status", "a", "--json", *where))) == ["a"]
    operate(cluster, "stop", "a", *where)
    assert node.wait() == STOPPED

    partial = operate(cluster, "status", "--json", *where, code=3)
    assert {name: job["state"] for name, job in jobs_in(partial).items()} == {"a": "stopped"}
    assert "it has another token" in partial.stderr
    assert is_undisturbed(cluster, guarded)


@pytest.mark.root("network namespaces")
def test_with_no_endpoint_the_jobs_of_this_machine_are_found(network, cluster):
    machine = network.machine()
    here = {"program": machine.command(*cluster.program)}
    assert "no jobs" in operate(cluster, "status", machine=machine).stdout
    endpoint = ["--nnodes=1:2", "--rdzv-endpoint=localhost", "--rdzv-conf=last_call_timeout=0"]
    cluster.launch(*endpoint, "--rdzv-id=port", PUPPET, **here)
    alone = cluster.launch("--rdzv-id=alone", PUPPET, **here)
    for _ in range(2):
        cluster.launch("--rdzv-id=twin", PUPPET, **here)
    cluster.wait_until(lambda: len(cluster.workers) == 4, "four jobs")

    status = operate(cluster, "status", "--json", machine=machine)
    assert list(jobs_in(status)) == ["alone", "port", "twin"]

    refused = operate(cluster, "stop", "twin", machine=machine, code=1)
    assert "2 running jobs are named twin" in refused.stderr
    operate(cluster, "stop", "alone", machine=machine)
    assert alone.wait() == STOPPED
