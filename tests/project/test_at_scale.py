"""What would break in a job of a thousand nodes, tried without one."""

import threading
from unittest import mock

import pytest

from elastic.net.rpc import AgentAddress
from elastic.snapshot.server.checkpointer import Checkpointer
from tests.project.test_benchmarks import run_benchmark
from tests.support.cluster import DEADLINE

UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.mark.parametrize("mesh", ["pipeline", "stage-3", "replicas"])
@pytest.mark.long
def test_no_cost_of_a_rank_grows_with_nodes_times_tensors_or_nodes_squared(cluster, mesh):
    nodes = 1024
    rows = run_benchmark(cluster, "at_scale.py", f"--meshes {mesh} --nodes {nodes}")
    found = {title: cells for title, *cells in rows}

    def amount(title, column=0):
        number, _, unit = found[title][column].replace(",", "").partition(" ")
        return float(number) * UNITS.get(unit, 1)

    # The model's table alone has 100 kB, and a node's inventory has 32 labels.
    assert amount("What it receives to agree on a plan") < 1e6 + 4000 * nodes
    assert amount("Inventories that a rank receives") < 4000 * nodes
    assert amount("A checkpoint: its leader's messages") < 15_000 * nodes
    assert amount("Restoring: other agents that a rank calls") <= 8
    assert amount("Loading: files that a rank opens") <= 150
    assert amount("Slices of buckets in a backward pass") < 10_000
    assert amount("The first call", column=2) <= 60
    for call in ("A meeting", "A round in which all agree", "A round in which they differ"):
        assert amount(call, column=1) <= 40


@pytest.mark.long
def test_the_store_takes_more_clients_than_the_usual_limit_of_open_files(cluster):
    script = cluster.write(
        "clients.py",
        """
        import os, resource
        from datetime import timedelta
        import torch.distributed as dist

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        clients = [dist.TCPStore(*where, timeout=timedelta(seconds=10)) for _ in range(200)]
        print("allowed", allowed, "served", [client.add("came", 1) for client in clients][-1])
        """,
    )

    node = cluster.run(script, program=["prlimit", "--nofile=128:", *cluster.program])

    assert "allowed 128 served 200" in node.stdout


def test_agents_that_have_vanished_do_not_hold_up_the_news_for_the_others(monkeypatch):
    peers = [AgentAddress(str(node), "", 0) for node in range(200)]
    told = []
    # Each of the first is given up on only once all of them are being waited for.
    vanished = threading.Barrier(20, timeout=DEADLINE)

    def dial(contact, *_):
        if contact in peers[:20]:
            vanished.wait()
            raise TimeoutError
        return mock.Mock(tell=lambda *_: told.append(contact))

    monkeypatch.setattr("elastic.snapshot.server.checkpointer.dial_peer", dial)

    Checkpointer(mock.Mock(), None, "", print).tell_all(peers, "saved", {})

    assert sorted(told) == sorted(peers[20:])
