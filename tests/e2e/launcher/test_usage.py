"""Flags and variables do what they do for torchrun, and mistakes get one clear message."""

import concurrent.futures
import contextlib
import json
import re
import socket
import sys
import threading
from pathlib import Path

import grpc
import pytest

from tests.support.cluster import PUPPET, free_port

TORCHRUN = [str(Path(sys.executable).with_name("torchrun"))]


def one_line(node):
    (line,) = [line for line in node.stderr.splitlines() if not line.startswith("[elastic]")]
    assert line.startswith("elastic-run: ")
    return line


def test_workers_get_the_variables_that_torchrun_gives(cluster):
    script = """
        import json, os, sys
        with open(os.environ["OUT"] + os.environ["RANK"], "w") as file:
            json.dump([sys.argv[1:], dict(os.environ)], file)
    """
    command = ["--nproc_per_node=2", "--max-restarts=5", "--role=r", "--rdzv-id=j"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={cluster.endpoint}"]
    command += ["--local-addr=127.0.0.1", "--virtual-local-rank"]
    command += [cluster.write("train.py", script), "--gpu=${local_rank}"]
    gpus = {"CUDA_VISIBLE_DEVICES": "5,3"}

    cluster.run(*command, program=TORCHRUN, env=gpus | {"OUT": "theirs"})
    cluster.run(*command, env=gpus | {"OUT": "ours"})

    differ = {"OUT", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
    for rank in (0, 1):
        (their_arguments, theirs), (our_arguments, ours) = (
            json.loads((cluster.folder / f"{whose}{rank}").read_text())
            for whose in ("theirs", "ours")
        )
        assert our_arguments == their_arguments == [f"--gpu={rank}"]
        assert {name for name, value in theirs.items() if ours.get(name) != value} == differ
        # Paddle's have its own launcher for their oracle.
        assert {name for name in ours.keys() - theirs.keys() if name[:7] != "PADDLE_"} == {
            "ELASTIC_AGENT",
            "ELASTIC_GENERATION",
            "ELASTIC_LAUNCHER",
            "ELASTIC_MESH",
            "ELASTIC_NODE_ADDRESS",
            "ELASTIC_PROGRESS",
            "ELASTIC_SCRATCH",
            "ELASTIC_SECURITY",
            "ELASTIC_DEFAULT_TOKEN_PATH",
            "PYTHONFAULTHANDLER",
        }
        assert differ <= ours.keys()


def test_each_role_counts_its_own_ranks(cluster):
    for rank, role in enumerate(["trainer", "reader", "trainer"]):
        cluster.add_node("3", f"--role={role}", f"--node-rank={rank}")

    workers = cluster.wait_for_generation(1).workers

    names = ("ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    assert [" ".join(worker.environment[name] for name in names) for worker in workers] == [
        "trainer 0 2 0 3",
        "reader 0 1 1 3",
        "trainer 1 2 2 3",
    ]


def test_pet_variables_are_enough_as_under_kubeflow(cluster):
    pet = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "localhost"}
    pet |= {"PET_MASTER_PORT": str(free_port()), "RANK": "7", "WORLD_SIZE": "9"}
    b, a = (cluster.launch(PUPPET, env=pet | {"PET_NODE_RANK": rank}) for rank in "10")

    first = cluster.wait_for_generation(1)

    assert [first.ranks_of(a), first.ranks_of(b)] == [[0, 1], [2, 3]]


def test_any_program_runs_with_no_python_and_its_arguments_stay_text(cluster):
    words = ["$(touch x)", "a b", "--nnodes", "\udcff"]

    node = cluster.run("--no-python", "sh", "-c", 'printf "%s|" $RANK "$@"', "sh", *words)

    assert node.stdout == "[rank0]: 0|$(touch x)|a b|--nnodes|�|\n"


def test_a_single_node_may_have_its_store_on_master_port(cluster):
    port = free_port()
    cluster.launch(f"--master-port={port}", PUPPET)

    assert cluster.wait_for_generation(1).variable("MASTER_PORT") == str(port)


def test_help_imports_nothing_heavy(cluster):
    node = cluster.run("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported = {line.split("|")[-1].strip() for line in node.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"grpc", "asyncio", "numpy", "psutil", "torch"}
    assert "--nproc-per-node" in node.stdout


def test_elastic_log_shows_the_decisions_of_the_agent_and_its_helpers(cluster):
    command = ("--local-nodes=1", "--no-python", "true")

    logged = cluster.run(*command, env={"ELASTIC_LOG": "debug"})

    loggers = set(re.findall(r" DEBUG elastic\.launcher\.([\w.]+)\[\d+\]: ", logged.stderr))
    assert loggers >= {"local_nodes", "agent", "workers.group", "process.reaper"}
    assert "DEBUG" not in cluster.run(*command).stderr


def test_a_bad_elastic_log_exits_2_with_one_line(cluster):
    node = cluster.run(PUPPET, env={"ELASTIC_LOG": "loud"}, code=2)

    assert one_line(node).endswith("cannot be 'loud'. Use one of debug, info, warning, error.")


def test_bad_flags_exit_2_with_one_line(cluster):
    node = cluster.run("--nnodes=4:2", PUPPET, code=2)

    assert node.output == "elastic-run: --nnodes 4:2 has MIN above MAX. Write it as 2:4.\n"


@pytest.mark.parametrize("flag", ["--log-dir", "--events"])
def test_a_log_that_cannot_be_written_is_refused_before_anything_runs(cluster, flag):
    node = cluster.run(flag, f"{PUPPET}/inside-a-file", PUPPET, code=2)

    assert f"cannot write {'to ' * (flag == '--log-dir')}{flag}" in one_line(node)


@pytest.mark.parametrize(
    ("flag", "mine", "theirs"),
    [
        ("--nnodes=2:4", "--nnodes 2:4", "--nnodes 2:3"),
        ("--mesh=sharding=auto", "--mesh dp=1,sharding=auto", "--mesh dp=auto"),
        ("--max-restarts=9", "--max-restarts 9", "--max-restarts 3"),
    ],
)
def test_a_node_that_disagrees_is_refused_and_the_job_goes_on(cluster, flag, mine, theirs):
    nodes = cluster.start(2, "2:3")
    first = cluster.wait_for_generation(1)

    odd = cluster.add_node("2:3", flag)

    assert odd.wait() == 2
    assert f"this node has {mine}, but job job was started with {theirs}." in one_line(odd)
    first.finish()
    assert [node.wait() for node in nodes] == [0, 0]


def test_a_node_rank_given_twice_is_refused(cluster):
    first = cluster.add_node("2", "--node-rank=0", "--events=events")
    first.wait_for_event("join", node=first.name)

    second = cluster.add_node("2", "--node-rank=0")

    assert second.wait() == 2
    assert f"--node-rank 0 is taken by {first.name}" in one_line(second)


@contextlib.contextmanager
def other_server(kind, port):
    if kind == "grpc":
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        yield
        server.stop(None).wait()
        return

    def answer_in_http():
        with contextlib.suppress(OSError):
            while True:
                with holder.accept()[0] as connection, contextlib.suppress(ConnectionError):
                    connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.socket() as holder:
        holder.bind(("127.0.0.1", port))
        if kind != "bound":
            holder.listen()
        if kind == "http":
            threading.Thread(target=answer_in_http, daemon=True).start()
        yield
        with contextlib.suppress(OSError):
            holder.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("kind", ["silent", "http", "grpc", "bound"])
@pytest.mark.long_except("http", "grpc", "bound")
def test_a_port_that_another_program_holds_is_named(cluster, kind):
    with other_server(kind, int(cluster.endpoint.split(":")[1])):
        node = cluster.add_node("2", conf="heartbeat_timeout=2")
        assert node.wait() == 2

    assert f"cannot use {cluster.endpoint} as the rendezvous endpoint" in one_line(node)


def test_an_endpoint_where_nobody_listens_is_named(cluster):
    node = cluster.add_node("2", conf="is_host=0,join_timeout=3")

    assert node.wait() == 3
    problem = f"cannot reach the coordinator at {cluster.endpoint}: connection refused"
    assert problem in one_line(node)
    assert node.stderr.startswith(f"[elastic] {problem}; waiting for up to 3 s\n")


def test_a_set_proxy_is_not_used(cluster):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url) | {"no_proxy": None}
        cluster.start(2, "2", env=env)

        assert cluster.wait_for_generation(1).variable("http_proxy") == url
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
