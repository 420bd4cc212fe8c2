"""What a command means with Slurm's variables around it. No Slurm runs here."""

import dataclasses
import shlex
import signal

import pytest

import elastic
from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.config.node import read_config
from elastic.launcher.errors import UsageError
from elastic.launcher.platform.slurm import first_host, zone
from elastic.launcher.process.descendants import signal_each
from elastic.net.address import DaemonEndpoint, NetworkEndpoint
from tests.support.cluster import PUPPET
from tests.support.learning import FOLDER, learner, step_in, steps_done, train

# The second of three tasks. Its machines are addresses, so that no name is looked up.
TASK = {
    "SLURM_JOB_ID": "41",
    "SLURM_JOB_NUM_NODES": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NUM_NODES": "3",
    "SLURM_STEP_NODELIST": "10.0.0.[8-9,11]",
    "SLURMD_NODENAME": "10.0.0.9",
    "SLURM_PROCID": "1",
    "SLURM_GTIDS": "1",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}
ALONE = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "0"}
PAIRS = {"SLURM_STEP_NUM_TASKS": "6", "SLURM_GTIDS": "0,1", "SLURM_LOCALID": "1"}
IN_A_JOB = {"SLURM_JOB_ID": "41"}


def config(flags, environ):
    return read_config(parse_flags([*shlex.split(flags), PUPPET], environ), environ)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("--nnodes 3 --rdzv-endpoint head:1 --rdzv-backend c10d --rdzv-id 41", {}),
        ("--nnodes 2:3 --rdzv-endpoint head", {}),
        ("--nnodes 3 --master-addr head --node-rank 2 --nproc-per-node 2", PAIRS),
        ("--nnodes 3 --rdzv-backend etcd --rdzv-endpoint head --rdzv-id a", {}),
        ("--nnodes 3 --rdzv-endpoint a,b --rdzv-id a", {"SLURM_PROCID": "nonsense"}),
        ("--nnodes 1 --rdzv-endpoint a,b", {}),
        ("--nnodes 1", {}),
        ("--nnodes 2", PAIRS),
        ("--nnodes 2:4", ALONE),
        ("--standalone", {}),
        ("--local-nodes 2", {}),
        ("--master-port 29501", {}),
        ("--rdzv-endpoint localhost:0 --rdzv-backend c10d", {}),
        ("--rdzv-endpoint head", ALONE),
        ("", {"PET_NNODES": "3", "PET_RDZV_ENDPOINT": "head"}),
        ("", {"ELASTIC_LAUNCHER": "1"}),
        ("", {"SLURM_STEP_ID": "4294967290"}),
    ],
)
def test_a_command_that_says_where_to_meet_means_what_it_does_elsewhere(
    monkeypatch, flags, variables
):
    monkeypatch.setattr("secrets.token_hex", lambda _: "unique")
    environ = TASK | variables
    elsewhere = {name: value for name, value in environ.items() if "SLURM" not in name}

    inside = config(flags, environ)

    assert inside.environment == environ
    rest = dataclasses.replace(inside, environment=elsewhere, time_limit_signals=(), warning="")
    assert rest == config(flags, elsewhere)


@pytest.mark.parametrize(
    ("flags", "nnodes", "endpoint", "job", "workers"),
    [
        ("", (3, 3), NetworkEndpoint("10.0.0.8", 20041), "slurm-41.0", 4),
        ("--nnodes 1:3 --rdzv-id a", (1, 3), NetworkEndpoint("10.0.0.8", 20041), "a", 4),
        ("--nnodes 3 --master-port 7", (3, 3), NetworkEndpoint("10.0.0.8", 7), "slurm-41.0", 4),
        (
            "--rdzv-endpoint h:7 --nproc-per-node 2",
            (3, 3),
            NetworkEndpoint("h", 7),
            "slurm-41.0",
            2,
        ),
        ("--rdzv-endpoint a:1,b:2", (3, 3), DaemonEndpoint((("a", 1), ("b", 2))), "slurm-41.0", 4),
    ],
)
def test_only_what_is_left_out_is_filled_in(flags, nnodes, endpoint, job, workers):
    read = config(flags, TASK)

    assert (read.spec.min_nodes, read.spec.max_nodes) == nnodes
    assert (read.rendezvous.endpoint, read.rendezvous.job, read.workers) == (endpoint, job, workers)
    assert read.flags.node_rank == 1 and not read.warning


@pytest.mark.parametrize(
    ("variables", "workers", "mask"),
    [
        ({}, 2, "2,3"),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, 2, "0,1"),
        ({"CUDA_VISIBLE_DEVICES": "5", "SLURM_GPUS_ON_NODE": "1"}, 1, "5"),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": ""}, 1, ""),
    ],
)
def test_the_second_task_of_a_machine_has_its_share_of_the_gpus(variables, workers, mask):
    read = config("", TASK | PAIRS | variables)

    assert (read.workers, read.environment["CUDA_VISIBLE_DEVICES"]) == (workers, mask)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--nnodes 4", {}, "needs 4 nodes, but srun has started 3"),
        ("--nnodes some", {}, "--nnodes must be a number or MIN:MAX"),
        ("--nnodes 4 --rdzv-endpoint a,b", {}, "name this one with --rdzv-id"),
        ("", {"SLURM_STEP_NODELIST": "gpu[1-"}, "not a list of hosts. Give --nnodes and"),
        ("", {"SLURM_STEP_NUM_TASKS": "0"}, "Slurm's SLURM_STEP_NUM_TASKS"),
    ],
)
def test_a_mistake_is_named(flags, variables, message):
    with pytest.raises(UsageError, match=message):
        config(flags, TASK | variables)


def test_a_list_of_hosts_may_have_a_suffix():
    # The Slurm of the other tests refuses these.
    assert first_host("rack[2-3]-n[08,10]-ib.example.org,b") == "rack2-n08-ib.example.org"


@pytest.mark.parametrize(
    ("address", "pattern", "machine", "expected"),
    [
        ("s0.s4.s[8-9].tux1", "switch.switch.switch.node", "tux1", "s0.s4.s[8-9]"),
        ("b8.tux1.example.org", "block.node", "tux1.example.org", "b8"),
        ("b8.tux1", "block.node", "", "b8"),
        ("tux1.example.org", "node", "tux1.example.org", ""),
        ("", "", "", ""),
    ],
)
def test_the_zone_is_all_of_the_topologys_address_but_the_machine(
    address, pattern, machine, expected
):
    variables = {"SLURM_TOPOLOGY_ADDR": address, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern}

    assert zone(variables | {"SLURMD_NODENAME": machine}) == expected


def test_machines_that_would_go_unused_get_a_warning():
    assert "put srun in front" in config("", TASK | {"SLURM_STEP_ID": ""}).warning
    assert "each command is a job of its own" in config("--master-port 7", TASK).warning
    assert not config("--master-port 7 --standalone", TASK).warning


def test_a_user_signal_that_had_a_meaning_keeps_it():
    assert config("", {}).time_limit_signals == ()
    assert config("--signals-to-handle SIGUSR1", IN_A_JOB).time_limit_signals == (signal.SIGUSR2,)
    earlier = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        assert config("", IN_A_JOB).time_limit_signals == (signal.SIGUSR1,)
    finally:
        signal.signal(signal.SIGUSR2, earlier)


@pytest.mark.long_except("--start-method=spawn")
@pytest.mark.parametrize("flag", ["--local-nodes=2", "--start-method=spawn"])
def test_usr1_to_every_process_leads_to_a_checkpoint(cluster, flag):
    flags = (flag, f"--rdzv-id={cluster.folder}", *FOLDER, "--snapshot-every=1000000")
    node = cluster.launch(*flags, *learner(), env=IN_A_JOB)
    train(cluster, 1)

    signal_each(node.descendants()[::-1], signal.SIGUSR1)
    node.signal(signal.SIGUSR1)

    assert node.wait() == 138
    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) == len(steps_done(cluster))


def test_a_script_without_job_steps_gets_sigterm_for_usr1(cluster):
    node = cluster.launch(PUPPET, env=IN_A_JOB)
    (worker,) = cluster.wait_for_generation(1).workers
    worker.run("signal.signal(signal.SIGTERM, lambda number, _: (report(number), sys.exit()))")

    node.signal(signal.SIGUSR1)

    assert worker.next_report() == signal.SIGTERM and node.wait() == 138
