"""Daemons that share a real etcd, and launchers that are given all their addresses."""

import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from elastic.rendezvous.protocol import codec
from tests.support.cluster import DEADLINE, free_port
from tests.support.daemon import Daemon, add_node, is_undisturbed, jobs_in, operate


@pytest.fixture
def etcd(start_etcd):
    return start_etcd()


def start_replicas(cluster, etcd):
    leader = Daemon(cluster, etcd=etcd)
    leader.wait_for_role(leader=leader)
    standby = Daemon(cluster, etcd=etcd)
    standby.wait_for_role(leader=leader)
    # The standby first, so that every client has to move on from it.
    cluster.endpoint = f"{standby.endpoint},{leader.endpoint}"
    return leader, standby


def is_serving(daemon, service):
    with grpc.insecure_channel(daemon.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=DEADLINE)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    "fault", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP], ids=lambda s: s.name
)
@pytest.mark.long_except("SIGKILL")
def test_the_standby_carries_on_when_the_leader_is_lost(etcd, cluster, fault):
    leader, standby = start_replicas(cluster, etcd)
    lost, _ = (add_node(cluster, "a", "2") for _ in range(2))
    add_node(cluster, "a/b", "1:2")
    running = [cluster.wait_for_generation(1, job) for job in ("a", "a/b")]
    operate(cluster, "resize", "a", "1:2", "--endpoint", cluster.endpoint)
    before = leader.jobs()

    leader.node.signal(fault)

    standby.wait_for_members("a", 2)
    standby.wait_for_members("a/b", 1)
    assert jobs_in(operate(cluster, "status", "--json", "--endpoint", cluster.endpoint)) == before
    assert all(is_undisturbed(cluster, generation) for generation in running)
    lost.kill()
    second = cluster.wait_for_generation(2, "a")

    if fault == signal.SIGSTOP:
        leader.node.signal(signal.SIGCONT)
    else:
        assert leader.node.wait() == (0 if fault == signal.SIGTERM else -fault)
        leader.start()
    leader.node.wait_for(f"standing by: .* at {standby.endpoint} leads")
    assert leader.jobs() == {}
    assert is_undisturbed(cluster, second) and is_undisturbed(cluster, running[1])


def test_a_standby_says_who_leads_and_takes_no_orders(etcd, cluster):
    leader, standby = start_replicas(cluster, etcd)
    node = add_node(cluster, "job", "1:2")
    cluster.wait_for_generation(1)

    assert f"{leader.endpoint} leads" in standby.operate("stop", "job", code=3).stderr
    assert [is_serving(each, "") for each in (leader, standby)] == [True, True]
    assert [is_serving(each, codec.SERVICE) for each in (leader, standby)] == [True, False]
    assert "elastic_leader 0" in standby.get("/metrics")

    operate(cluster, "stop", "job", "--etcd", etcd.endpoints)
    assert node.wait() == 128 + signal.SIGTERM


def test_a_replica_that_restarts_does_not_wait_for_its_own_lease(etcd, cluster):
    daemon = Daemon(cluster, etcd=etcd)
    daemon.wait_for_role(leader=daemon)

    daemon.node.kill()
    daemon.start()

    daemon.wait_for_role(leader=daemon)
    assert "standing by" not in daemon.node.output


@pytest.mark.long
def test_workers_run_on_while_etcd_is_away_and_no_replica_leads(etcd, cluster):
    daemon = Daemon(cluster, etcd=etcd)
    _, first = daemon.start_job("job", "1:2", 1)

    etcd.members[0].kill()
    cluster.wait_until(lambda: not is_serving(daemon, codec.SERVICE), "a standby", recheck=0.05)
    etcd.members[0].start()

    daemon.wait_for_members("job", 1)
    assert is_undisturbed(cluster, first)
    daemon.node.signal(signal.SIGTERM)
    assert daemon.node.wait() == 0
    assert "no replica leads" in operate(cluster, "status", "--etcd", etcd.endpoints, code=3).stderr


def test_a_record_of_a_newer_format_in_etcd_is_refused_and_left_alone(etcd, cluster):
    key = "/elastic/daemon/jobs/new/record"
    record = '{"format":2}'
    etcd.etcdctl("put", key, record)

    refused = operate(cluster, "serve", "--listen", free_port(), "--etcd", etcd.endpoints, code=2)

    assert f"{key} has format 2" in refused.stderr
    assert etcd.etcdctl("get", "--prefix", "/elastic").split() == [key, record]
