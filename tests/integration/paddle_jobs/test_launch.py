"""Scripts that were written for `paddle.distributed.launch`, under `elastic-run`."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from elastic.launcher.workers import paddle_env
from elastic.launcher.workers.failure import MOST_FREE_RESTARTS
from elastic.rendezvous.protocol.messages import Generation, NodeAssignment, StoreAddress
from tests.support.cluster import PUPPET, read_events
from tests.support.daemon import wait_for_state

EXAMPLE = Path(__file__).parents[3] / "examples" / "paddle_ddp.py"
PADDLES_LAUNCHER = [sys.executable, "-m", "paddle.distributed.launch"]
SHOW_VARIABLES = """
    import json, os
    names = [n for n in os.environ if n.startswith(("PADDLE_", "FLAGS_selected", "POD_"))]
    # A copy of the others, which we make only if they do not fit.
    names = set(names) - {"PADDLE_BACKUP_ENV_PATH"}
    with open(f"{os.environ['INTO']}-{os.environ['PADDLE_TRAINER_ID']}", "w") as file:
        json.dump({name: os.environ[name] for name in names}, file)
"""


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--nproc_per_node 2", {}),
        ("--gpus 7,5", {"CUDA_VISIBLE_DEVICES": "5,6,7"}),
        ("--xpus 6,7", {"XPU_VISIBLE_DEVICES": "5,6,7"}),
    ],
    ids=["cpu", "gpu", "xpu"],
)
@pytest.mark.long_except("cpu")
def test_workers_get_what_paddles_own_launcher_gives(cluster, flags, env):
    script = cluster.write("show.py", SHOW_VARIABLES)
    command = ["--host=127.0.0.1", "--log_dir=logs", *flags.split(), script]
    # It would not say so beside a list of devices, which this build cannot use.
    env = env | ({"PADDLE_DISTRI_BACKEND": "gloo"} if env else {})

    cluster.run(*command, env=env | {"INTO": "ours"})
    cluster.run(*command, env=env | {"INTO": "theirs"}, program=PADDLES_LAUNCHER)

    def variables(name):
        text = re.sub(r":\d+", ":PORT", (cluster.folder / name).read_text())
        return json.loads(re.sub(r'"POD_NAME": "[^"]+"', '"POD_NAME": "any"', text))

    for rank in range(2):
        assert variables(f"ours-{rank}") == variables(f"theirs-{rank}")


def endpoints_of(generation):
    endpoints = generation.variable("PADDLE_TRAINER_ENDPOINTS").split(",")
    assert [w.environment["PADDLE_CURRENT_ENDPOINT"] for w in generation.workers] == endpoints
    for worker in generation.workers:
        for ours, paddles in (("RANK", "TRAINER_ID"), ("RANK", "GLOBAL_RANK")):
            assert worker.environment[f"PADDLE_{paddles}"] == worker.environment[ours]
    assert generation.variable("PADDLE_TRAINERS_NUM") == str(len(set(endpoints)))
    return [generation.variable("PADDLE_MASTER"), *endpoints]


def test_each_generation_gets_fresh_variables_and_ports_that_it_can_use(cluster):
    def add_node(host, workers):
        flags = ["--nnodes=1:2", "--uneven-nodes", "--elastic_timeout=0", "--job_id=a"]
        own = ["--host", host, "--nproc_per_node", workers]
        return cluster.launch("--master", cluster.endpoint, *flags, *own, PUPPET)

    add_node("127.0.0.1", 1)
    first = cluster.wait_for_generation(1)
    add_node("127.0.0.2", 2)
    second = cluster.wait_for_generation(2)

    master, *endpoints = endpoints_of(second)
    assert [endpoint.partition(":")[0] for endpoint in endpoints] == [
        "127.0.0.1",
        "127.0.0.2",
        "127.0.0.2",
    ]
    assert not {master, *endpoints} & set(endpoints_of(first))
    assert master == "{MASTER_ADDR}:{MASTER_PORT}".format(**second.workers[0].environment)
    assert [generation.variable("PADDLE_NNODES") for generation in (first, second)] == ["1", "2"]
    for worker in second.workers:
        worker.run("host, port = os.environ['PADDLE_CURRENT_ENDPOINT'].split(':')")
        worker.run("server = socket.create_server((host, int(port)))")


def test_a_list_of_endpoints_that_no_variable_holds_reaches_paddle_in_a_file(tmp_path, monkeypatch):
    from paddle.distributed import backup_env

    endpoints = [f"192.0.2.{rank % 250}:{30000 + rank}" for rank in range(8192)]
    generation = Generation(1, "", 1024, 8192, "", StoreAddress("192.0.2.0", 1, False), 0, "")

    variables = paddle_env.worker_variables(
        generation,
        NodeAssignment(0, 0, 0, 0, ""),
        local_rank=0,
        endpoints=endpoints,
        scratch=str(tmp_path),
    )

    monkeypatch.setattr(backup_env, "g_backup_envs", None)
    for name, value in variables.items():
        assert len(value) < 1000
        monkeypatch.setenv(name, value)
    assert backup_env.getenv_or_backup("PADDLE_TRAINER_ENDPOINTS").split(",") == endpoints


def test_nodes_meet_in_etcd_in_the_order_of_their_ranks(cluster, start_etcd):
    flags = ["--nnodes=2", f"--master=etcd://{start_etcd(1).endpoints}", "--job_id=a"]

    last, first = (cluster.launch(*flags, f"--rank={rank}", PUPPET) for rank in (1, 0))

    generation = cluster.wait_for_generation(1, "a")
    assert (generation.ranks_of(first), generation.ranks_of(last)) == ([0], [1])
    assert len(endpoints_of(generation)) == 3
    generation.finish()
    assert (first.wait(), last.wait()) == (0, 0)


def test_exit_code_101_restarts_every_worker_and_spends_no_restart(cluster):
    a, b = cluster.start(2, "2", "--max_restart=0")

    cluster.wait_for_generation(1).workers[1].do("sys.exit(101)")

    cluster.wait_for_generation(2).workers[0].do("sys.exit(100)")
    assert (a.wait(), b.wait()) == (1, 1)
    assert f"rank 1 on {b.name} asked for a restart" in a.stderr
    events = read_events(cluster.folder / "events-0.jsonl")
    assert [event["exit_code"] for event in events if event["event"] == "failure"] == [100]


def test_a_script_that_only_ever_asks_for_a_restart_fails(cluster):
    node = cluster.run(cluster.write("again.py", "print('ran'); raise SystemExit(101)"), code=1)

    assert node.stdout.count(": ran") == MOST_FREE_RESTARTS + 1
    assert "exited with code 101, and --max-restarts is 0" in node.stderr


@pytest.mark.long
def test_each_worker_has_paddles_log_file_across_restarts(cluster):
    script = """
        import os, sys
        life = os.environ["ELASTIC_GENERATION"]
        print("out", life), print("err", life, file=sys.stderr)
        sys.exit(life == "1")
    """
    command = ["--log_dir=logs", "--max_restart=1", cluster.write("train.py", script)]

    def lines_after(flag):
        cluster.run(flag, *command)
        return sorted((cluster.folder / "logs" / "workerlog.0").read_text().splitlines())

    assert lines_after("--job_id=a") == ["err 1", "err 2", "out 1", "out 2"]
    assert len(lines_after("--job_id=a")) == 8
    assert len(lines_after("--log_overwrite=true")) == 4


def test_data_parallel_survives_a_join_and_a_kill_with_the_losses_of_one_process(cluster):
    def losses(*nodes):
        found = re.findall(r"step (\d+)  loss (\S+)", "".join(node.stdout for node in nodes))
        return [(int(step), float(loss)) for step, loss in found]

    def wait_for_steps(generation, world):
        first.wait_for_event("generation", generation=generation)
        seen = len(first.stdout)
        enough = lambda: first.stdout[seen:].count(f"world {world}\n") > 2  # noqa: E731
        cluster.wait_until(enough, f"steps of generation {generation}")

    script = [EXAMPLE, "--log-every=1", "--save-every=2", "--steps=100000"]
    first = cluster.add_node("1:2", "--events=events.jsonl", script=script)
    wait_for_steps(1, world=1)
    # Or it would do many steps while the other node warms up, and all are done again below.
    (server,) = first.helper("reaper").children()
    (worker,) = server.children()
    worker.suspend()
    second = cluster.add_node("1:2", script=script)
    wait_for_state(first, "member", f"{second.name} joined")
    worker.resume()
    wait_for_steps(2, world=2)
    second.kill()
    wait_for_steps(3, world=1)
    first.signal(signal.SIGTERM)
    first.wait()

    steps = [step for step, _ in losses(first)]
    assert steps.count(1) == 1
    flags = [f"--steps={max(steps)}", "--log-every=1", "--checkpoint=alone"]
    alone = dict(losses(cluster.run(EXAMPLE, *flags, program=[sys.executable])))
    assert [loss for _, loss in losses(first)] == pytest.approx(
        [alone[step] for step in steps], abs=2e-4
    )
    assert "left to each worker" not in first.stderr
    assert "restart" not in first.stderr
