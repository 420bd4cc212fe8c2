"""Nodes on separate machines, each a network namespace."""

import pytest

from tests.support.cluster import PUPPET

pytestmark = pytest.mark.root("network namespaces")

ALL_REDUCE = f"""
    import runpy, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    runpy.run_path({PUPPET!r}, {{"total": total.item()}})
"""


def on(cluster, machine):
    return {"program": machine.command(*cluster.program), "env": {"GLOO_SOCKET_IFNAME": None}}


@pytest.mark.parametrize("family", ["address", "address6"])
@pytest.mark.long_except("address6")
def test_nodes_advertise_the_address_by_which_they_reach_the_endpoint(network, cluster, family):
    home = network.machine()
    away = network.machine()
    cluster.endpoint = f"[{home.address6}]:29400" if family == "address6" else home.address
    script = [cluster.write("train.py", ALL_REDUCE)]

    # c10d, under which node rank 0 need not be the host.
    for rank, machine in enumerate([away, home]):
        flags = ["--rdzv-backend=c10d", f"--node-rank={rank}"]
        cluster.add_node("2", *flags, script=script, **on(cluster, machine))

    first = cluster.wait_for_generation(1)
    assert first.variable("MASTER_ADDR") == getattr(away, family)
    assert [worker.ask("total") for worker in first.workers] == [3, 3]


def test_a_host_that_knows_itself_as_localhost_is_reached_at_its_real_address(network, cluster):
    home = network.machine()
    away = network.machine()
    cluster.endpoint = "localhost"
    cluster.add_node("2", "--node-rank=0", conf="is_host=1", **on(cluster, home))
    cluster.endpoint = home.address
    cluster.add_node("2", "--node-rank=1", **on(cluster, away))

    first = cluster.wait_for_generation(1)

    assert first.variable("MASTER_ADDR") == home.address
    assert first.variable("GLOO_SOCKET_IFNAME") == "eth0"


def start_on(cluster, machines, nnodes, conf, *more_flags):
    cluster.endpoint = machines[0].address
    flags = ["--max-restarts=0", "--rdzv-backend=c10d", *more_flags]
    return [
        cluster.add_node(nnodes, *flags, f"--node-rank={rank}", conf=conf, **on(cluster, machine))
        for rank, machine in enumerate(machines)
    ]


@pytest.mark.long
def test_a_node_that_is_cut_off_is_lost_and_rejoins_when_the_network_heals(network, cluster):
    machines = [network.machine() for _ in range(3)]
    a, b, c = start_on(cluster, machines, "2:3", "last_call_timeout=600,heartbeat_timeout=3")
    first = cluster.wait_for_generation(1)

    machines[1].block()
    second = cluster.wait_for_generation(2)
    assert [second.ranks_of(a), second.ranks_of(c)] == [[0], [1]]
    b.wait_for("waiting for a quorum")

    machines[1].heal()
    first.on(b)[0].wait_for_exit()
    assert len(cluster.wait_for_generation(3).workers) == 3


def test_a_static_job_goes_on_when_its_first_node_is_started_again(network, cluster):
    machines = [network.machine() for _ in range(3)]
    host, b, c = start_on(cluster, machines, "3", "")
    cluster.wait_for_generation(1)

    host.kill()
    for node in (b, c):
        node.wait_for("waiting for nodes: 2 of the 3 needed")
    (successor,) = start_on(cluster, machines[:1], "3", "")

    second = cluster.wait_for_generation(2)
    assert [second.ranks_of(node) for node in (successor, b, c)] == [[0], [1], [2]]
    assert second.variable("TORCHELASTIC_RESTART_COUNT") == "1"


def test_a_newcomers_typo_does_not_lock_a_job_out_of_its_endpoint(network, cluster):
    machines = [network.machine() for _ in range(2)]
    host, survivor = start_on(cluster, machines, "2", "")
    cluster.wait_for_generation(1)
    host.kill()

    (typo,) = start_on(cluster, machines[:1], "3", "")
    assert typo.wait() == 2
    start_on(cluster, machines[:1], "2", "")

    assert cluster.wait_for_generation(2).ranks_of(survivor) == [1]


@pytest.mark.parametrize(
    ("endpoint", "why"),
    [("10.77.0.99", "no route to host|connection timed out"), ("no-such.invalid", "not resolve")],
)
def test_an_unreachable_endpoint_is_named_with_the_reason(network, cluster, endpoint, why):
    cluster.endpoint = endpoint

    node = cluster.add_node("2", conf="join_timeout=1", **on(cluster, network.machine()))

    assert node.wait() == 3
    node.wait_for(f"elastic-run: gave up .* at {endpoint}:29400: .*({why})")
