"""The command line of `paddle.distributed.launch`, as `elastic-run` reads it."""

import re
import shlex

import pytest

from elastic.launcher.config import paddle
from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.config.node import read_config
from elastic.launcher.errors import UsageError
from elastic.launcher.platform.paddle_devices import installed_paddle
from elastic.net.address import MachineEndpoint, NetworkEndpoint

PADDLES_PARSER = (installed_paddle() / "distributed/launch/context/args_envs.py").read_text()
PADDLES_FLAGS = re.findall(r'"(--\w+)"', PADDLES_PARSER)
# From the range that is kept for documentation, and never connected to.
FAR = "203.0.113.71"
FARTHER = "203.0.113.72"


@pytest.fixture(autouse=True)
def beside_scripts(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    (tmp_path / "run.sh").touch(0o755)
    monkeypatch.chdir(tmp_path)


def config(line, **environ):
    return read_config(parse_flags(shlex.split(line), environ), environ)


def test_every_flag_of_paddles_own_parser_is_known():
    assert len(PADDLES_FLAGS) > 25

    for flag in PADDLES_FLAGS:
        assert getattr(parse_flags([flag, "-1", "x"], {}), flag[2:]) == "-1"


@pytest.mark.parametrize(
    ("paddles", "ours"),
    [
        ("--master head:8090 --job_id a", "--rdzv-endpoint head:8090 --rdzv-id a"),
        ("--master http://head:8090 --rank -1", "--rdzv-endpoint head:8090"),
        ("--master head:1 --rank 1", "--rdzv-endpoint head:1 --node-rank 1"),
        (
            "--master etcd://a:2379 --job_id a",
            "--rdzv-backend etcd --rdzv-endpoint a:2379 --rdzv-id a",
        ),
        (f"--host {FAR}", f"--local-addr {FAR}"),
        ("--max_restart 7", "--max-restarts 7"),
        ("--elastic_level 1", "--max-restarts 3"),
        ("--elastic_level 1 --max_restart 0", "--max-restarts 0"),
        ("--elastic_timeout 9", "--rdzv-conf last_call_timeout=9"),
        ("--run_mode collective --log_level debug --legacy false --enable_gpu_log 0", ""),
        (
            f"--ips {FAR},127.0.0.1",
            f"--rdzv-endpoint {FAR}:6070 --node-rank 1 --local-addr 127.0.0.1",
        ),
        (
            f"--ips {FAR},{FARTHER} --host {FAR} --start_port 7",
            f"--rdzv-endpoint {FAR}:7 --node-rank 0 --local-addr {FAR}",
        ),
    ],
)
def test_what_paddles_flags_stand_for(paddles, ours):
    first, second = (vars(config(f"--nnodes 2 {flags} train.py")) for flags in (paddles, ours))

    assert first | {"paddle": None} == second | {"paddle": None}


def test_the_master_need_not_be_rank_0():
    endpoint = config("--nnodes 2 --master head:1 --rank 0 train.py").rendezvous.endpoint

    assert endpoint == NetworkEndpoint("head", 1, is_host=None)


def test_an_elastic_level_below_1_turns_restarts_off():
    assert config("--nnodes 1:2 --elastic_level -1 train.py").spec.max_restarts == 0


OPERATORS = {
    "PADDLE_MASTER": "head:1",
    "PADDLE_NNODES": "2:4",
    "PADDLE_JOB_ID": "a",
    "POD_IP": FAR,
}


def test_paddles_variables_stand_in_for_flags():
    read = config("train.py", **OPERATORS)

    assert (read.rendezvous.endpoint, read.rendezvous.job) == (NetworkEndpoint("head", 1), "a")
    assert (read.spec.max_nodes, read.flags.local_addr) == (4, FAR)
    typed = config("--rdzv-endpoint other:2 --rdzv-id b train.py", **OPERATORS).rendezvous
    assert (typed.endpoint.host, typed.job) == ("other", "b")


def test_a_launcher_that_a_worker_starts_has_a_job_of_its_own():
    read = config("train.py", **OPERATORS, PADDLE_GLOBAL_RANK="0")

    assert isinstance(read.rendezvous.endpoint, MachineEndpoint)
    assert (read.spec.max_nodes, read.flags.local_addr) == (1, None)


def test_what_is_not_python_is_run_as_a_program():
    assert config("--job_id a ./run.sh").command.kind == "program"
    assert config("./run.sh").command.kind == "script"


@pytest.mark.parametrize(
    ("source", "is_certain"),
    [
        ("import paddle", True),
        ("import os, paddle.distributed as dist", True),
        ("def main():\n    from paddlenlp.trainer import Trainer", True),
        ("import torch  # import paddle", False),
    ],
)
def test_a_script_that_imports_paddle_is_known_for_it(tmp_path, source, is_certain):
    (tmp_path / "train.py").write_text(source)

    assert config("train.py").paddle.is_certain is is_certain


def test_a_broken_plug_in_stops_only_the_jobs_that_need_it(tmp_path):
    (tmp_path / "libnpu.so").touch()
    (python := tmp_path / "python").write_text("#!/bin/sh\necho 'no driver' >&2; exit 1\n")
    python.chmod(0o755)
    broken = {"CUSTOM_DEVICE_ROOT": str(tmp_path), "PYTHON_EXEC": str(python)}

    assert config("--nproc-per-node 2 train.py", **broken).workers == 2
    assert config("--nproc-per-node auto train.py", **broken).paddle.devices.backend != "xccl"
    for flags in ("--job_id a", "--nproc-per-node custom"):
        with pytest.raises(UsageError, match=r"could not load the device plug-ins .*no driver"):
            config(f"{flags} train.py", **broken)


def test_without_paddle_only_its_flags_bring_its_variables(monkeypatch):
    monkeypatch.setattr(paddle, "installed_paddle", lambda: None)

    assert config("--max-restart 1 train.py").paddle is None
    assert config("--run_mode collective ./run.sh").paddle.is_certain


@pytest.mark.parametrize(
    "flag", ["servers", "server_num", "trainers", "trainer_num", "gloo_port", "heter_workers"]
)
def test_a_flag_for_parameter_servers_is_refused_by_name(flag):
    with pytest.raises(UsageError, match=f"--{flag} is for parameter servers"):
        config(f"--{flag} 1 train.py")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run_mode ps", "--run_mode ps is not supported"),
        ("--auto_tuner_json a.json", "--auto_tuner_json is for Paddle's tuners"),
        ("--legacy true", "--legacy is not supported"),
        ("--sort_ip 1", "Give each node a --rank"),
        ("--log_level loud", "--log_level must be a level"),
        ("--log_overwrite maybe", "true or false"),
        ("--master zk://a:1", "HOST:PORT or etcd://HOST:PORT"),
        ("--master etcd://", "has no address"),
        ("--master a:b", "--master 'a:b' is not an address"),
        ("--master etcd://a:b", "--master 'a:b' is not an address"),
        ("--nnodes 2 --master etcd://a:1", "name this one with --job_id"),
        ("--master a:1 --rdzv-endpoint b:1", "--master and --rdzv-endpoint disagree"),
        ("--job_id a --rdzv-id b", "--job_id and --rdzv-id disagree"),
        ("--rank first", "--rank must be a whole number"),
        ("--max_restart many", "must be a whole number"),
        ("--elastic_level 7", "must be -1, 0 or 1"),
        ("--elastic_timeout soon", "--elastic_timeout must be a number of seconds"),
        (f"--ips {FAR},{FARTHER}", "Give it as --host"),
        ("--ips 127.0.0.1,127.0.0.2", "Give it as --host"),
        (f"--ips {FAR},{FAR}", "each node once"),
        (f"--ips {FAR},127.0.0.1 --nnodes 3", "--ips and --nnodes disagree"),
        ("--devices 0,,1", "between commas"),
        ("--devices first", "the numbers of devices"),
        ("--gpus 0 --xpus 0", "--gpus and --xpus both choose devices"),
        ("--gpus 0 --virtual-local-rank", "both choose devices"),
        ("--devices 0,1 --nproc_per_node 3", "names 2 devices, but --nproc_per_node is 3"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(UsageError) as error:
        config(f"{flags} train.py")

    assert message in str(error.value)
