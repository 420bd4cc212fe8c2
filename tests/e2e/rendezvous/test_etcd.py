"""Jobs that meet through etcd, on loopback."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.e2e.rendezvous.test_machines import ALL_REDUCE
from tests.support.certificates import Certificates
from tests.support.cluster import PUPPET, free_port, is_running
from tests.support.daemon import jobs_in, operate
from tests.support.etcd_job import EtcdJob

QUICK = "heartbeat_timeout=3"


def test_etcdctl_shows_a_readable_record(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2", "--etcd-prefix=/team/x/")
    a, b = job.start(2)
    first = job.trains(1)

    keys = job.keys("/")
    folder = "/team/x/jobs/job/"
    assert list(keys) == [folder + "host", folder + "members", folder + "record"]
    assert {value["format"] for value in keys.values()} == {1}
    assert keys[folder + "host"]["name"] == a.name
    assert keys[folder + "members"]["names_and_workers"] == [[a.name, 1], [b.name, 1]]
    assert keys[folder + "record"]["record"]["generation"]["number"] == 1

    first.finish()
    assert [a.wait(), b.wait()] == [0, 0]
    assert b.stderr == "[elastic] generation 1: 2 nodes, dp=2\n"
    assert a.stderr.endswith(f"1 of the 2 needed are here (job job, for up to 600 s)\n{b.stderr}")


def test_the_job_outlives_one_host_after_another(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(3), "1:4")
    nodes = {node.name: node for node in job.start(4)}
    job.trains(1)

    for number in (2, 3, 4):
        host = nodes.pop(job.host())
        host.kill()
        generation = job.trains(number)
        assert [generation.ranks_of(node) for node in nodes.values()] == [
            [r] for r in range(len(nodes))
        ]
        assert generation.variable("TORCHELASTIC_RESTART_COUNT") == str(number - 1)
        assert job.record()["generation"]["reason"] == f"{host.name} was lost (connection closed)"


@pytest.mark.long
def test_a_torch_job_goes_on_when_its_host_is_killed(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2:3")
    host, _, _ = job.start(3, script=[cluster.write("train.py", ALL_REDUCE)])
    assert cluster.wait_for_generation(1).workers[0].ask("total") == 6

    host.kill()

    assert [worker.ask("total") for worker in cluster.wait_for_generation(2).workers] == [3, 3]


@pytest.mark.long
def test_a_host_that_is_told_to_stop_hands_over(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2:3")
    host, b, c = job.start(3)
    job.trains(1)

    host.signal(signal.SIGTERM)

    assert host.wait() == 143
    assert [job.trains(2).ranks_of(node) for node in (b, c)] == [[0], [1]]
    assert job.record()["generation"]["reason"] == f"{host.name} is leaving (SIGTERM)"


@pytest.mark.long
def test_losing_a_host_that_is_a_spare_stops_no_worker(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2", "--mesh=tp=4", "--uneven-nodes")
    (host,) = job.start(1)
    members = [job.add_node("--nproc-per-node=2") for _ in range(2)]
    first = job.trains(1)
    assert first.ranks_of(host) == []

    host.kill()

    assert job.wait_for_host(other_than=host) in [node.name for node in members]
    job.trains(1).finish()
    assert [node.wait() for node in members] == [0, 0]


def test_a_frozen_host_is_deposed_and_wakes_up_to_join_as_any_node(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2:3", conf=QUICK)
    host, b, c = job.start(3)
    job.trains(1)

    host.signal(signal.SIGSTOP)
    assert [job.trains(2).ranks_of(node) for node in (b, c)] == [[0], [1]]
    successor = job.host()
    host.signal(signal.SIGCONT)

    assert [job.trains(3).ranks_of(node) for node in (b, c, host)] == [[0], [1], [2]]
    assert job.host() == successor != host.name


def test_killing_etcds_leader_stops_no_worker(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(3), "2:3")
    _, _, c = job.start(3)
    first = job.trains(1)

    etcd.leader().kill()
    etcd.leader()
    job.trains(1)
    assert all(is_running(worker.process) for worker in first.workers)

    c.kill()
    assert len(job.trains(2).workers) == 2


def test_workers_train_on_while_all_of_etcd_is_away_and_restarts(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "2:3", conf=QUICK)
    nodes = job.start(3)
    first = job.trains(1)

    etcd.members[0].kill()
    for node in nodes:
        node.wait_for("cannot reach the coordinator at etcd .*refused; the workers run on")
    job.trains(1)
    etcd.members[0].start()
    for node in nodes:
        node.wait_for("the coordinator is back")

    job.trains(1)
    assert all(is_running(worker.process) for worker in first.workers)
    nodes[1].kill()
    assert len(job.trains(2).workers) == 2


def test_a_job_outlives_the_loss_of_etcds_data(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "2:3")
    _, _, c = job.start(3)
    job.trains(1)

    etcd.etcdctl("del", "--prefix", "/elastic")
    cluster.wait_until(lambda: len(job.keys()) == 3, "the record", recheck=0.2)

    assert job.record()["generation"]["number"] == 1
    c.kill()
    assert len(job.trains(2).workers) == 2


@pytest.mark.long
def test_workers_stop_when_etcd_is_away_for_the_whole_grace_period(cluster, start_etcd):
    conf = "heartbeat_timeout=2,grace_period=4,join_timeout=1"
    # With a MIN of 1, the first node's join timeout does not run while the second starts.
    job = EtcdJob(cluster, etcd := start_etcd(), "1:2", conf=conf)
    nodes = job.start(2)
    job.trains(1)

    etcd.members[0].kill()

    assert [node.wait() for node in nodes] == [3, 3]
    assert any("away for the whole grace period" in node.stderr for node in nodes)
    assert all("that etcd runs on that machine" in node.stderr for node in nodes)


@pytest.mark.long
def test_nodes_say_why_and_give_up_when_etcd_is_full(cluster, start_etcd):
    etcd = start_etcd(flags=["--quota-backend-bytes=500000"])
    job = EtcdJob(cluster, etcd, "2", conf=QUICK)
    _, member = job.start(2, script=[PUPPET])
    first = cluster.wait_for_generation(1)
    assert etcd.etcdctl("put", "/other", stdin="x" * 600_000, check=False) is None

    first.on(member)[0].do("sys.exit(1)")
    newcomer = EtcdJob(cluster, etcd, "2", conf=f"{QUICK},join_timeout=4").add_node()

    advice = "compact it, and start it with --auto-compaction-retention"
    why = f"the job's record cannot be saved (etcd: out of space; {advice})"
    assert newcomer.wait() == 3
    assert f"gave up after 4 s: {why}" in newcomer.stderr
    member.wait_for("cannot be saved .*; waiting for up to 600 s")
    status = operate(cluster, "status", "--json", "--etcd", etcd.endpoints)
    assert jobs_in(status)["job"]["reason"] == why

    page = (Path(__file__).parents[3] / "docs/guides/etcd.md").read_text()
    etcd.run_script(re.search(r"(?s)```sh\n(etcdctl .*?)```", page)[1])

    # The worker's failure can be recorded at last.
    assert member.wait() == 1


@pytest.mark.long
def test_nodes_that_finish_while_etcd_is_away_say_what_they_know(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "1:2", conf=f"{QUICK},join_timeout=3")
    fast, slow = job.start(2, script=[PUPPET])
    first = cluster.wait_for_generation(1)
    first.on(fast)[0].do("sys.exit(0)")
    cluster.wait_until(lambda: "last_unfinished_seat" in job.record(), "the record", recheck=0.1)
    # It has been told, once the host has gone on to its next decision.
    operate(cluster, "resize", "job", "1:3", "--etcd", etcd.endpoints)

    etcd.members[0].kill()
    slow.wait_for("the workers run on")
    first.on(slow)[0].do("sys.exit(0)")

    assert [fast.wait(), slow.wait()] == [3, 0]
    assert "this node's workers all exited 0, but whether the other nodes' did" in fast.stderr
    assert "every worker of job job has exited 0, but that is not recorded" in slow.stderr


@pytest.mark.long
def test_a_finished_jobs_name_is_free_at_once_and_its_keys_expire(cluster, start_etcd):
    job = EtcdJob(cluster, start_etcd(), "2", conf="heartbeat_timeout=2,grace_period=0")
    for _ in range(2):
        cluster.workers.clear()
        nodes = job.start(2, script=[PUPPET])
        cluster.wait_for_generation(1).finish()
        assert [node.wait() for node in nodes] == [0, 0]
        assert job.record()["outcome"] == "OUTCOME_FINISHED"

    cluster.wait_until(lambda: not job.keys(), "the keys to expire", recheck=0.5)


@pytest.mark.long
def test_a_job_whose_nodes_were_all_killed_starts_again_with_a_higher_number(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "2", conf=QUICK)
    nodes = job.start(2)
    job.trains(1)
    for node in nodes:
        node.kill()

    again = EtcdJob(cluster, etcd, "3", conf=QUICK)
    again.start(3)

    assert again.trains(2).variable("TORCHELASTIC_RESTART_COUNT") == "0"


@pytest.mark.long
def test_a_node_that_disagrees_is_refused_and_the_job_goes_on(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "2")
    job.start(2)
    job.trains(1)

    typo = EtcdJob(cluster, etcd, "3").add_node()

    assert typo.wait() == 2
    assert "this node has --nnodes 3:3, but job job was started with --nnodes 2:2" in typo.stderr
    job.trains(1)


def test_job_names_are_text_in_keys(cluster, start_etcd):
    etcd = start_etcd()
    names = ["a", "a/b", "a/record", "../a", "é %2F"]
    jobs = [EtcdJob(cluster, etcd, "1:2", "--rdzv-conf=last_call_timeout=0", name=n) for n in names]
    nodes = [job.add_node(script=[PUPPET]) for job in jobs]
    generations = [cluster.wait_for_generation(1, name) for name in names]

    generations[0].finish()

    assert nodes[0].wait() == 0
    records = [value for key, value in jobs[0].keys().items() if key.endswith("/record")]
    assert {job["name"] for job in records if "outcome" not in job["record"]} == set(names[1:])


def test_tls_client_certificates_and_a_user_with_a_dead_first_endpoint(cluster, start_etcd):
    files = Certificates(cluster.folder)
    etcd = start_etcd(certificates=files, flags=["--client-cert-auth"])
    etcd.enable_auth("trainer", "open sesame")
    etcd.endpoints = f"127.0.0.1:{free_port()},{etcd.endpoints}"
    password = cluster.write("password", "open sesame\n")
    tls = [f"--etcd-ca={files.ca}", f"--etcd-cert={files.cert}", f"--etcd-key={files.key}"]
    job = EtcdJob(cluster, etcd, "1:2", *tls, "--etcd-user=trainer")
    (host,) = job.start(1, env={"ELASTIC_ETCD_PASSWORD": "open sesame"})
    other = job.add_node("--etcd-password-file", password)
    first = job.trains(1)

    host.kill()

    assert job.trains(2).ranks_of(other) == [0]
    assert "sesame" not in host.output + other.output + str([w.environment for w in first.workers])
    wrong = job.add_node(env={"ELASTIC_ETCD_PASSWORD": "barley"})
    assert wrong.wait() == 2
    assert "does not accept the user 'trainer' with this password" in wrong.stderr


def test_the_elected_host_demands_the_jobs_token_and_tls(cluster, start_etcd):
    files = Certificates(cluster.folder)
    tls = [f"--tls-ca={files.ca}", f"--tls-cert={files.cert}", f"--tls-key={files.key}"]
    job = EtcdJob(cluster, start_etcd(), "1:2", *tls, "--tls-mutual")
    host, other = job.start(2, env={"ELASTIC_TOKEN": "open sesame"})
    job.trains(1)
    host.kill()
    assert job.trains(2).ranks_of(other) == [0]

    stranger = job.add_node(env={"ELASTIC_TOKEN": "barley"})

    assert stranger.wait() == 2
    assert "it has another token" in stranger.stderr
    assert "sesame" not in str(job.keys())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("record", json.dumps({"format": 2}), "has format 2, and this version reads up to 1"),
        ("record", "[1]", "is not a record of ours"),
        ("host", "{}", "is not a record of ours"),
    ],
)
def test_a_key_that_we_cannot_read_is_named_and_left_alone(
    cluster, start_etcd, key, value, message
):
    job = EtcdJob(cluster, start_etcd(), "2")
    key = f"/elastic/jobs/job/{key}"
    job.etcd.etcdctl("put", key, value)

    node = job.add_node()

    assert node.wait() == 2
    assert f"elastic-run: etcd key {key} {message}" in node.stderr
    assert job.keys() == {key: json.loads(value)}


def test_keys_that_we_cannot_read_hide_no_other_job_from_the_status(cluster, start_etcd):
    job = EtcdJob(cluster, etcd := start_etcd(), "2")
    job.start(1)
    etcd.etcdctl("put", "/elastic/jobs/newer/record", '{"format": 2}')
    etcd.etcdctl("put", "/elastic/jobs/odd/host", '{"format": 1, "port": 70000}')

    status = operate(cluster, "status", "--json", "--etcd", etcd.endpoints, code=3)

    assert list(jobs_in(status)) == ["job"]
    assert "/elastic/jobs/newer/record has format 2" in status.stderr
    assert "/elastic/jobs/odd/host is not a record of ours" in status.stderr


def test_etcd_that_is_not_there_is_named(cluster):
    node = cluster.add_node("2", "--rdzv-backend=etcd", conf="join_timeout=1")

    assert node.wait() == 3
    node.wait_for(f"gave up .* at etcd {cluster.endpoint}: connection refused")


def test_etcd_with_the_back_end_left_out_gets_a_hint(cluster, start_etcd):
    cluster.endpoint = start_etcd().endpoints

    node = cluster.add_node("2")

    assert node.wait() == 2
    assert "For etcd" in node.stderr
