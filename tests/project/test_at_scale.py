"""What would break in a job of a thousand nodes, tried without one."""

import pytest

from tests.project.test_benchmarks import run_benchmark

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

    # The model's table alone has 100 kB, and a node's inventory has 32 parts.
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
