"""Jobs on etcd across machines, each a network namespace, with nftables between them."""

import signal

import pytest

from tests.support.cluster import is_running
from tests.support.etcd_job import EtcdJob

pytestmark = pytest.mark.root("network namespaces")

QUICK = "heartbeat_timeout=3"
WAYS = {
    "both ways": {},
    "only to it": {"outgoing": False},
    "only from it": {"incoming": False},
}


def set_up(network, cluster, start_etcd, count, nnodes, conf=QUICK, members=1):
    etcd = start_etcd(machines=[network.machine() for _ in range(members)])
    job = EtcdJob(cluster, etcd, nnodes, conf=conf)
    machines = [network.machine() for _ in range(count)]
    nodes = job.start(machines)
    return job, machines, nodes, job.trains(1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("victim", [0, 2], ids=["host", "guest"])
@pytest.mark.long_except("host-both ways", "guest-only to it")
def test_a_node_that_is_cut_off_is_left_behind_and_rejoins(
    network, cluster, start_etcd, victim, way
):
    job, machines, nodes, first = set_up(network, cluster, start_etcd, 3, "2:3")
    lost = nodes.pop(victim)

    machines[victim].block(**WAYS[way])
    assert [job.trains(2).ranks_of(node) for node in nodes] == [[0], [1]]
    assert job.host() == nodes[0].name

    machines[victim].heal()
    first.on(lost)[0].wait_for_exit()
    assert job.trains(3).ranks_of(lost) == [2]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.long_except("only from it")
def test_a_host_that_loses_only_etcd_is_replaced_and_no_worker_stops(
    network, cluster, start_etcd, way
):
    job, machines, nodes, first = set_up(network, cluster, start_etcd, 3, "2:3", conf="")

    machines[0].block(job.etcd.members[0].machine, **WAYS[way])
    successor = job.wait_for_host(other_than=nodes[0])
    job.trains(1)
    assert all(is_running(worker.process) for worker in first.workers)

    (victim,) = [node for node in nodes[1:] if node.name != successor]
    victim.kill()
    assert job.trains(2).ranks_of(nodes[0]) == [0]


@pytest.mark.long
def test_a_host_that_only_etcd_can_reach_does_not_hold_the_job_hostage(
    network, cluster, start_etcd
):
    job, machines, nodes, _ = set_up(network, cluster, start_etcd, 3, "2", "heartbeat_timeout=2")

    for other in machines[1:]:
        machines[0].block(other)

    assert sorted(job.trains(2).ranks_of(node) for node in nodes[1:]) == [[0], [1]]


@pytest.mark.long
def test_a_spare_host_that_only_etcd_can_reach_does_not_either(network, cluster, start_etcd):
    etcd = start_etcd(machines=[network.machine()])
    job = EtcdJob(cluster, etcd, "2", "--mesh=tp=4", "--uneven-nodes", conf="heartbeat_timeout=2")
    aside, *machines = [network.machine() for _ in range(3)]
    (host,) = job.start([aside])
    members = [job.add_node("--nproc-per-node=2", machine=machine) for machine in machines]
    assert job.trains(1).ranks_of(host) == []

    for other in machines:
        aside.block(other)

    assert len(job.trains(2).workers) == 4
    assert job.host() in [node.name for node in members]


def test_a_local_addr_that_refuses_connections_is_named(network, cluster, start_etcd):
    other = network.machine()
    job = EtcdJob(cluster, start_etcd(machines=[other]), "1:2")

    node = job.add_node("--local-addr", other.address, machine=network.machine())

    assert node.wait() == 2
    assert f"{other.address} refuses connections to it. Give --local-addr" in node.stderr
    assert job.keys() == {}


@pytest.mark.long
def test_nodes_that_cannot_reach_a_working_host_do_not_depose_it(network, cluster, start_etcd):
    job, machines, nodes, _ = set_up(network, cluster, start_etcd, 2, "1:2", "heartbeat_timeout=2")

    machines[0].block(machines[1])
    job.trains(2)
    nodes[1].wait_for("its host is .* timed out")
    # The partition is the fault here, and has to outlast the stranded node's patience.
    cluster.wait_for_generation(2).workers[0].run("import time; time.sleep(8)")

    assert job.host() == nodes[0].name
    job.trains(2)


@pytest.mark.long
def test_spares_wait_until_a_generation_that_is_cut_off_has_stopped(network, cluster, start_etcd):
    job, machines, nodes, first = set_up(
        network, cluster, start_etcd, 4, "2", f"{QUICK},grace_period=12"
    )

    for inside in machines[:2]:
        for outside in [job.etcd.members[0].machine, *machines[2:]]:
            inside.block(outside)
    nodes[2].wait_for("until the silent nodes of generation 1 cannot be training")
    job.trains(1)

    second = job.trains(2)
    assert sorted(rank for node in nodes[2:] for rank in second.ranks_of(node)) == [0, 1]
    assert not any(is_running(worker.process) for worker in first.workers)


def test_a_generation_that_was_cut_off_goes_on_or_yields_when_the_network_heals(
    network, cluster, start_etcd
):
    job, machines, nodes, _ = set_up(network, cluster, start_etcd, 4, "2")
    for inside in machines[:2]:
        for outside in [job.etcd.members[0].machine, *machines[2:]]:
            inside.block(outside)
    nodes[2].wait_for("until the silent nodes of generation 1 cannot be training")

    for inside in machines[:2]:
        inside.heal()

    assert len(job.trains(2).workers) == 2


@pytest.mark.long
def test_a_host_whose_machine_is_frozen_cannot_train_on_when_it_wakes(network, cluster, start_etcd):
    job, _, nodes, _ = set_up(network, cluster, start_etcd, 3, "1:3")
    frozen = [nodes[0].process, *nodes[0].descendants()]

    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    job.trains(2)
    for process in frozen:
        process.send_signal(signal.SIGCONT)

    assert job.trains(3).ranks_of(nodes[0]) == [2]
    assert job.host() != nodes[0].name


@pytest.mark.long
def test_cutting_off_etcds_leader_and_then_restarting_etcd_stops_no_worker(
    network, cluster, start_etcd
):
    job, _, nodes, first = set_up(network, cluster, start_etcd, 3, "2:3", conf="", members=3)
    etcd = job.etcd
    leader = job.etcd.leader()

    leader.machine.block()
    etcd.wait_healthy([member for member in etcd.members if member is not leader])
    job.trains(1)
    leader.machine.heal()
    for member in etcd.members:
        member.kill()
    nodes[1].wait_for("the workers run on")
    for member in etcd.members:
        member.start()
    for node in nodes:
        node.wait_for("the coordinator is back")

    job.trains(1)
    assert all(is_running(worker.process) for worker in first.workers)
    nodes[0].kill()
    assert len(job.trains(2).workers) == 2
