import math
import shlex

import pytest
from torch.distributed.run import get_args_parser

from elastic.launcher.config.command_line import TORCHRUN_FLAGS as ABBREVIATED_FIRST
from elastic.launcher.config.command_line import parse_flags
from elastic.launcher.config.node import read_config
from elastic.launcher.errors import UsageError
from elastic.net.address import DaemonEndpoint, MachineEndpoint, NetworkEndpoint
from elastic.net.security import Tls


@pytest.fixture(autouse=True)
def beside_a_script(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)


def config(line, **environ):
    return read_config(parse_flags(shlex.split(line), environ), environ)


TORCHRUN_FLAGS = [a for a in get_args_parser()._actions if a.option_strings and a.dest != "help"]


@pytest.mark.parametrize("action", TORCHRUN_FLAGS, ids=lambda action: action.dest)
def test_every_spelling_and_variable_of_torchruns_flags_is_known(action):
    value, expected = ([], True) if action.nargs == 0 else (["1"], "1")

    for spelling in action.option_strings:
        assert getattr(parse_flags([spelling, *value, "x"], {}), action.dest) == expected
    assert getattr(parse_flags(["x"], {f"PET_{action.dest.upper()}": "1"}), action.dest) == expected


def test_torchruns_flags_come_first_for_an_abbreviation():
    names = {"--" + action.dest.replace("_", "-") for action in TORCHRUN_FLAGS}

    assert names <= ABBREVIATED_FIRST


def test_a_time_with_a_unit_works_for_every_duration():
    flags = "--grow-interval 10m --shutdown-timeout 1m --hang-timeout 2h --monitor-interval 5s"
    conf = "--rdzv-conf join_timeout=1h,grace_period=2m --elastic_timeout 3m"

    read = config(f"--nnodes 2 {flags} {conf} train.py")

    assert (read.spec.grow_interval, read.shutdown_timeout) == (600, 60)
    assert (read.flags.hang_timeout, read.flags.rdzv_conf.join_timeout) == (7200, 3600)
    assert (read.spec.grace_period, read.spec.last_call_timeout) == (120, 180)


def test_a_flag_beats_its_variable():
    assert config("--nnodes 3 train.py", PET_NNODES="2").spec.max_nodes == 3


@pytest.mark.parametrize("flag", ["--nproc 2", "--nproc_per=2", "--nproc-per-node=2 --"])
def test_abbreviations_work_as_with_torchrun(flag):
    assert config(f"{flag} train.py").workers == 2


def test_everything_after_the_script_is_the_scripts():
    arguments = ["--n", "--nnodes", "-m", "--", "-h", "--r=1", ""]

    assert config(f"train.py {shlex.join(arguments)}").command.arguments == tuple(arguments)


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2,4,8", "2,4,8"),
        ("'8, 2 ,4,4'", "2,4,8"),
        ("2, 4, 8", "2,4,8"),
        ("3,2,4", "2:4"),
        ("2,2", "2:2"),
    ],
)
def test_nnodes_takes_a_list_however_it_is_typed(typed, size):
    assert str(config(f"--nnodes {typed} train.py").spec.size) == size


@pytest.mark.parametrize(("nnodes", "restarts"), [("1", 0), ("3:3", 0), ("2:4", 3), ("2,4", 3)])
def test_only_an_elastic_job_restarts_by_default(nnodes, restarts):
    assert config(f"--nnodes {nnodes} train.py").spec.max_restarts == restarts


def test_torchruns_timeouts_carry_over():
    conf = "join_timeout=9, keep_alive_interval=2,keep_alive_max_attempt=4,read_timeout=60"

    read = config(f"--nnodes 2 --rdzv-conf '{conf}' --grow-interval never train.py")

    assert (read.flags.rdzv_conf.join_timeout, read.spec.heartbeat_timeout) == (9, 8)
    assert read.spec.grow_interval == math.inf
    assert config("train.py", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="7").shutdown_timeout == 7


@pytest.mark.parametrize(
    ("flags", "endpoint"),
    [
        ("--rdzv-endpoint head", NetworkEndpoint("head", 29400)),
        ("--rdzv-endpoint [fd00::1]:5", NetworkEndpoint("fd00::1", 5)),
        ("--rdzv-endpoint ::1", NetworkEndpoint("::1", 29400, private=True)),
        ("--master-addr head --node-rank 1", NetworkEndpoint("head", 29500)),
        ("--master-addr head --node-rank 0", NetworkEndpoint("head", 29500, is_host=True)),
        ("--master-port 7", NetworkEndpoint("127.0.0.1", 7, private=True)),
    ],
)
def test_where_nodes_meet(flags, endpoint):
    assert config(f"--nnodes 2 {flags} train.py").rendezvous.endpoint == endpoint


def test_a_job_with_no_id_is_named_by_its_script_and_arguments(tmp_path):
    rendezvous = config("--nnodes 2 train.py a b").rendezvous

    assert isinstance(rendezvous.endpoint, MachineEndpoint)
    assert config(f"--nnodes 2 --nproc-per-node 3 {tmp_path}/train.py a b").rendezvous == rendezvous
    assert config("--nnodes 2 train.py 'a b'").rendezvous.endpoint != rendezvous.endpoint


@pytest.mark.parametrize("command", ["-m json.tool", "{}/train.py --config=run.yaml"])
def test_one_command_in_two_folders_is_two_jobs(tmp_path, monkeypatch, command):
    here = config(f"--nnodes 2 {command.format(tmp_path)}").rendezvous
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")

    assert config(f"--nnodes 2 {command.format(tmp_path)}").rendezvous.endpoint != here.endpoint


@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_torchruns_etcd_settings_carry_over(backend):
    flags = f"--rdzv-backend {backend} --rdzv-endpoint a,b:1,[::1]:2 --rdzv-id job"

    etcd = config(f"--nnodes 2 {flags} --rdzv-conf etcd_prefix=/x,protocol=https train.py")

    settings = etcd.rendezvous.endpoint
    assert settings.endpoints == (("a", 2379), ("b", 1), ("::1", 2))
    assert (settings.prefix, settings.tls) == ("/x", Tls())


@pytest.mark.parametrize(
    ("flags", "addresses"),
    [
        ("--rdzv-backend daemon", [("127.0.0.1", 29400)]),
        ("--rdzv-endpoint a,b:1", [("a", 29400), ("b", 1)]),
    ],
)
def test_a_list_of_endpoints_means_replicas_of_the_daemon(flags, addresses):
    rendezvous = config(f"--nnodes 2 --rdzv-id job {flags} train.py").rendezvous

    assert rendezvous.endpoint == DaemonEndpoint(tuple(addresses))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no script was given"),
        ("missing.py", "there is no script 'missing.py'"),
        (".", "'.' is a folder"),
        ("-m nothing.here", "there is no module named 'nothing.here'"),
        ("-m train.py", "for a file leave -m out"),
        ("--no-python train.py", "chmod +x"),
        ("-m --no-python train", "Give only one"),
        ("--nnode-s 2 train.py", "Did you mean --nnodes?"),
        ("--lr 0.1 train.py", "A flag for the script goes after the script"),
        ("-x train.py", "unknown flag -x"),
        ("--rdzv train.py", "could be --rdzv-endpoint or"),
        ("--nnodes", "--nnodes needs a value"),
        ("--nnodes train.py", "no script was given"),
        ("--standalone=1 train.py", "--standalone"),
        ("--nnodes 2-4 train.py", "must be a number or MIN:MAX"),
        ("--nnodes 0:2 train.py", "1 or more"),
        ("--nnodes 0,2 train.py", "1 or more"),
        ("--nnodes 2,4, train.py", "or a list of numbers, as in 2,4,8"),
        ("--nnodes 2,4:8 train.py", "or a list of numbers, as in 2,4,8"),
        ("--nnodes 1,3 --mesh tp=2 train.py", "--nnodes 1,3 with 1 worker each gives 1 or 3"),
        ("--nnodes ٢ train.py", "whole number"),
        ("--nnodes 99999999 train.py", "at most 8192"),
        ("--nproc-per-node 0 train.py", "--nproc-per-node"),
        ("--max-restarts -1 train.py", "--max-restarts must be a whole number"),
        ("--mesh tp=4,pp=2 --nnodes 2:3 --nproc-per-node 2 train.py", "Use --nnodes 4"),
        ("--mesh xp=2 train.py", "xp"),
        ("--grow-interval soon train.py", "number of seconds"),
        ("--shutdown-timeout nan train.py", "number of seconds"),
        ("--start-method vfork train.py", "forkserver or spawn"),
        ("--signals-to-handle SIGKILL train.py", "cannot handle SIGKILL"),
        ("--tee 4 train.py", "--tee must be 0, 1"),
        ("--local-ranks-filter a train.py", "--local-ranks-filter"),
        ("--local-addr a:80 train.py", "with no port"),
        ("--rdzv-endpoint http://a:1 train.py", "write it as HOST:PORT"),
        ("--rdzv-endpoint a:70000 train.py", "at most 65535"),
        ("--rdzv-endpoint a..b train.py", "not a host name"),
        ("--rdzv-conf jointimeout=1 train.py", "no key 'jointimeout'"),
        ("--rdzv-conf join_timeout train.py", "has no value"),
        ("--rdzv-conf heartbeat_timeout=0.1 train.py", "1 or more"),
        ("--rdzv-conf store_type=file train.py", "Give --rdzv-endpoint"),
        ("--rdzv-backend zookeeper train.py", "--rdzv-backend zookeeper is not supported. Use"),
        ("--standalone --nnodes 2 train.py", "no other node can find"),
        ("--standalone --nnodes 3 --local-nodes 2 train.py", "Raise --local-nodes"),
        ("--nproc-per-node= train.py", "'' is not a number of workers"),
        ("--nnodes 2 --node-rank 2 train.py", "It counts from 0"),
        ("--nproc-per-node 2 --local-ranks-filter 5 train.py", "local ranks here are 0 to 1"),
        ("--nnodes 2 --rdzv-backend etcd train.py", "name this one with --rdzv-id"),
        ("--nnodes 2 --rdzv-endpoint a,b train.py", "name this one with --rdzv-id"),
        ("--etcd-prefix /x train.py", "no effect without --rdzv-backend etcd"),
        ("--rdzv-backend etcd --etcd-user me train.py", "ELASTIC_ETCD_PASSWORD"),
        ("--rdzv-backend etcd --etcd-ca missing.pem train.py", "missing.pem"),
        ("--rdzv-conf protocol=ftp train.py", "http or https"),
        ("--health-command 'no-such-program -x' train.py", "not a program here"),
        ("--numa-binding node train.py", "--numa-binding is not supported. Bind"),
        ("--logs-specs mine train.py", "--logs-specs is not supported. Use --log-dir"),
        ("--event-log-handler console train.py", "Use --events"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(UsageError) as error:
        config(line)

    assert message in str(error.value)
