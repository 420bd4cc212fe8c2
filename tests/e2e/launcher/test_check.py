"""`elastic-run --check` on real launchers, with one thing or another wrong."""

import os
import re
import signal
import subprocess

import pytest

from tests.e2e.rendezvous.test_machines import on
from tests.e2e.rendezvous.test_security import tls_flags
from tests.support.certificates import Certificates
from tests.support.daemon import Daemon, is_undisturbed

FOLDER = "--checkpoint-dir=saved"
NVIDIA_SMI = """
    #!/bin/sh
    case "$1" in
        -L) echo "GPU 0: H100 (UUID: GPU-0a)" ;;
        *) echo "0, GPU-0a, H100, 80000, $FREE, 570.1" ;;
    esac
"""
needs_machines = pytest.mark.root("network namespaces")


def add(cluster, nnodes, rank, *flags, conf="", script=(), **options):
    flags = "--check", f"--node-rank={rank}", *flags
    return cluster.add_node(nnodes, *flags, conf=conf, script=script, **options)


def on_machines(cluster, machines, *flags, conf="heartbeat_timeout=4"):
    cluster.endpoint = machines[0].address
    return [
        add(cluster, len(machines), rank, *flags, conf=conf, **on(cluster, machine))
        for rank, machine in enumerate(machines)
    ]


def codes(nodes):
    found = [node.wait() for node in nodes]
    assert not any("Traceback" in node.output for node in nodes)
    return found


def faults(node):
    return re.findall(r"^FAULT: (.*)", node.stdout, re.MULTILINE)


def row(node, of):
    (line,) = re.findall(rf"^{of.name} .*", node.stdout, re.MULTILINE)
    return re.split("  +", line)[1:]


def with_torch(cluster, version):
    """Variables under which that version seems to be installed."""
    cluster.write(f"other/torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}")
    return {"PYTHONPATH": str(cluster.folder / "other")}


def test_a_healthy_cluster_passes_and_leaves_no_file(cluster):
    script = [cluster.write("train.py", "open('ran', 'w')")]
    flags = FOLDER, "--events=events.jsonl", "--log-dir=logs"
    a, b = nodes = [add(cluster, 2, rank, *flags, script=script) for rank in range(2)]

    assert codes(nodes) == [0, 0]

    for node in nodes:
        address, devices, memory, reaches, folder, speed, result = row(a, of=node)
        assert (address, devices, reaches, result) == ("127.0.0.1", "CPU", "1 of 1", "ok")
        assert memory.endswith("B") and folder.endswith("B free") and speed.endswith("B/s")
    assert "B/s over grpc, with 2 ranks on 2 nodes" in a.stdout
    assert row(b, of=b) == row(a, of=b)
    assert b.stdout.endswith(f"The check passed on 2 nodes. The whole table is on {a.name}.\n")
    assert sorted(path.name for path in cluster.folder.rglob("*")) == ["saved", "train.py"]


@pytest.mark.long
def test_another_version_and_a_folder_that_is_not_shared_are_named(cluster):
    conf = "heartbeat_timeout=5"
    a = add(cluster, 3, 0, FOLDER, conf=conf)
    b = add(cluster, 3, 1, FOLDER, conf=conf, env=with_torch(cluster, "1.13.1"))
    c = add(cluster, 3, 2, "--checkpoint-dir=local", conf=conf)

    assert codes([a, b, c]) == [1, 1, 1]

    versions, folder = faults(a)
    assert versions.startswith(f"{b.name}: has torch 1.13.1, where 2 other nodes have 2.")
    assert folder.startswith(f"{c.name}: --checkpoint-dir is not the folder that the other nodes")
    assert [row(a, of)[-1] for of in (a, b, c)] == ["ok", "FAULT: versions", "FAULT: folder"]
    assert faults(b) == faults(c) == faults(a)
    assert a.stdout.endswith(f"The check failed on {b.name} and {c.name}.\n")
    assert [*cluster.folder.glob("saved/*"), *cluster.folder.glob("local/*")] == []


@pytest.mark.parametrize(("nnodes", "code"), [("2", 1), ("1:2", 0)])
@pytest.mark.long_except("2-1")
def test_a_missing_node_is_a_fault_if_the_job_needs_it(cluster, nnodes, code):
    node = add(cluster, nnodes, 0, conf="join_timeout=2")

    assert codes([node]) == [code]
    assert "came within 2 s. Not heard from: --node-rank 1." in node.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("nnodes", "wait", "given", "wanted"),
    [
        ("2:3", 600, "--nnodes with a MAX of 3", "--nnodes with a MAX of 2"),
        ("2", 90, "--rdzv-conf join_timeout=90", "--rdzv-conf join_timeout=600"),
    ],
)
def test_a_node_that_is_refused_is_told_of_its_own_flags(cluster, nnodes, wait, given, wanted):
    daemon = Daemon(cluster)
    flags = "--rdzv-backend=daemon"
    first = add(cluster, 2, 0, flags, conf="join_timeout=600")
    daemon.wait_for_job("job:check", lambda job: first.name in str(job))

    second = add(cluster, nnodes, 1, flags, conf=f"join_timeout={wait}")

    assert codes([second]) == [2]
    assert f"has {given}, but job job:check was started with {wanted}. " in second.stderr


@pytest.mark.long
def test_with_no_coordinator_it_gives_up(cluster):
    node = add(cluster, 2, 1, conf="join_timeout=1,is_host=0")

    assert codes([node]) == [3]
    assert "cannot reach the coordinator" in node.stderr


@pytest.mark.long
@pytest.mark.root("a mount of its own")
def test_a_read_only_folder_is_named(cluster):
    (cluster.folder / "saved").mkdir()
    mount = "unshare", "-m", "sh", "-c", 'mount -o bind,ro saved saved && exec "$@"', "sh"
    a = add(cluster, 2, 0, FOLDER)
    b = add(cluster, 2, 1, FOLDER, program=[*mount, *cluster.program])

    assert codes([a, b]) == [1, 1]
    why = "writing to it failed (Read-only file system)"
    assert faults(a) == [f"{b.name}: cannot use --checkpoint-dir: {why}."]


@pytest.mark.long
def test_what_would_keep_the_job_from_starting_is_named(cluster):
    scripts = [cluster.write(f"{name}/train.py", name) for name in "ab"]
    health = "--health-command=sh -c 'echo the fan has stopped; exit 7'"
    a = add(cluster, 2, 0, script=scripts[:1])
    b = add(cluster, 2, 1, "--max-restarts=9", "--nproc-per-node=gpu", health, script=scripts[1:])

    assert codes([a, b]) == [1, 1]
    assert all(fault.startswith(b.name) for fault in faults(a))
    for words in ("gpu found no", "code 7 (the fan", "--max-restarts 9", "another train.py"):
        assert any(words in fault for fault in faults(a)), words


@pytest.mark.long
@pytest.mark.parametrize(
    ("free", "fault"), [(8000, "only 10% of GPU 0's memory"), (79000, "over nccl on 1 node fails")]
)
def test_a_gpu_that_is_busy_or_does_not_work_is_named(cluster, free, fault):
    os.chmod(cluster.write("bin/nvidia-smi", NVIDIA_SMI), 0o755)
    env = {"PATH": f"{cluster.folder}/bin:{os.environ['PATH']}", "FREE": str(free)}
    env["CUDA_VISIBLE_DEVICES"] = "GPU-0a"

    node = cluster.run("--check", "--nproc-per-node=gpu", env=env, code=1)

    assert row(node, of=node)[1] == "1 x H100"
    assert fault in faults(node)[0] and "NVIDIA driver 570.1" in node.stdout


@pytest.mark.long
def test_a_script_that_imports_torch_is_checked_over_gloo(cluster):
    script = cluster.write("train.py", "import torch")

    node = cluster.run("--check", "--local-nodes=2", script)

    assert "over gloo, with 2 ranks on 2 nodes" in node.stdout


@pytest.mark.long
def test_the_jobs_short_hang_timeout_is_not_the_checks(cluster):
    node = cluster.run(
        "--check", "--hang-timeout=1", "--local-nodes=2", cluster.write("train.py", "import torch")
    )

    assert "The check passed on 2 nodes." in node.stdout


@pytest.mark.long
def test_it_runs_beside_the_job_and_again(cluster):
    daemon = Daemon(cluster)
    _, generation = daemon.start_job("job", 2, 2)

    for _ in range(2):
        nodes = [add(cluster, 2, rank, "--rdzv-backend=daemon") for rank in range(2)]
        assert codes(nodes) == [0, 0]

    assert is_undisturbed(cluster, generation)


@pytest.mark.long
def test_it_has_the_jobs_token_and_tls(cluster):
    cluster.environment["ELASTIC_TOKEN"] = "a token that is long enough"
    ours = Certificates(cluster.folder / "certificates")
    nodes = [add(cluster, 2, rank, "--tls-mutual", *tls_flags(ours, ours)) for rank in range(2)]

    assert codes(nodes) == [0, 0]
    assert "with 2 ranks on 2 nodes" in nodes[0].stdout


@pytest.mark.long
def test_it_meets_in_etcd(cluster, start_etcd):
    cluster.endpoint = start_etcd().endpoints

    for _ in range(2):
        nodes = [add(cluster, 2, rank, "--rdzv-backend=etcd") for rank in range(2)]
        assert codes(nodes) == [0, 0]


def held_in_its_survey(cluster, nnodes, rank, conf=""):
    command = "--health-command=sh -c 'touch surveying; exec sleep 3600'"
    node = add(cluster, nnodes, rank, command, conf=conf)
    cluster.wait_until((cluster.folder / "surveying").exists, "the survey", recheck=0.05)
    return node


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_node_that_goes_during_the_check_is_named(cluster, number):
    a, b = (add(cluster, 3, rank) for rank in range(2))
    c = held_in_its_survey(cluster, 3, 2)

    c.signal(number)

    assert codes([a, b, c]) == [1, 1, -9 if number == signal.SIGKILL else 143]
    (fault,) = faults(a)
    assert fault.startswith(c.name) and "during the check" in fault


@pytest.mark.long
def test_a_node_that_hangs_is_named_and_holds_nobody(cluster):
    conf = "heartbeat_timeout=3,join_timeout=15"
    a = add(cluster, 2, 0, conf=conf)
    b = held_in_its_survey(cluster, 2, 1, conf=conf)
    (checker,) = (p for p in b.descendants() if "elastic.launcher.preflight.node" in p.cmdline())

    checker.suspend()

    assert codes([a, b]) == [1, 3]
    assert "this node's check hung" in b.stderr
    assert faults(a) == [f"{b.name}: hangs: it gave no sign of life for 6 s."]


@pytest.mark.long
@needs_machines
def test_a_pair_that_cannot_reach_each_other_is_named(network, cluster):
    machines = [network.machine() for _ in range(3)]
    machines[1].block(machines[2])
    a, b, c = nodes = on_machines(cluster, machines)

    assert codes(nodes) == [1, 1, 1]
    assert faults(a) == [
        f"{b.name}: cannot connect to {c.name} (timed out).",
        f"{c.name}: cannot connect to {b.name} (timed out).",
    ]
    assert [row(a, of)[3] for of in nodes] == ["2 of 2", "1 of 2", "1 of 2"]


@pytest.mark.long
@needs_machines
def test_a_node_that_reaches_only_the_coordinator_is_named(network, cluster):
    machines = [network.machine() for _ in range(3)]
    rules = "add table inet t; add chain inet t out { type filter hook output priority 0; }; "
    rules += "add rule inet t out tcp dport != 29400 drop"
    subprocess.run(machines[2].command("nft", rules), check=True, timeout=30)
    a, _, c = nodes = on_machines(cluster, machines)

    assert codes(nodes) == [1, 1, 1]
    (fault,) = faults(a)
    assert fault.startswith(f"{c.name}: did not connect to {a.name}. Check the firewalls")
    assert "cannot reach the check's first node" in c.stdout


@pytest.mark.long
@needs_machines
def test_a_slow_node_is_named(network, cluster):
    machines = [network.machine() for _ in range(4)]
    # The others too, or the machine's load would decide how fast they are.
    for machine, rate in zip(machines, ("80mbit", "80mbit", "8mbit", "80mbit"), strict=True):
        limit = f"tc qdisc add dev eth0 root tbf rate {rate} burst 64kb latency 400ms"
        subprocess.run(machine.command(*limit.split()), check=True, timeout=30)
    a, _, c, _ = nodes = on_machines(cluster, machines, conf="")

    assert codes(nodes) == [1] * 4
    (fault,) = faults(a)
    assert fault.startswith(f"{c.name}: is slow: ")
    assert "with 3 ranks on 3 nodes" in a.stdout
