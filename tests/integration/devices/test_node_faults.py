"""A node has no device, a broken one, or another back end than the job: real launchers."""

import os
import re
import signal
import socket
import sys

import pytest

from tests.integration.paddle_jobs import plugin
from tests.support import strict_device
from tests.support.cluster import read_events
from tests.support.learning import (
    EVERY_STEP,
    TOGETHER,
    finish,
    no_step_was_repeated,
    steps_done,
    train,
)

# Its state counts the steps, so it shows any that was lost or repeated.
COUNTING = """
    import os, time
    import {framework}
    import elastic

    job = elastic.init(backend=os.environ.get("BACKEND", "grpc"))
    state = {{"count": {framework}.zeros([1]).to(job.device)}}
    for step in job.steps(10**9, state):
        assert state["count"].item() == step.index
        state["count"] += 1
        if job.rank == 0:
            print(f"generation {{job.generation}} did step {{step.index}}")
        time.sleep(0.05)
        if os.path.exists("finish"):
            os._exit(0)
"""
# As a torchrun script does it: any device will do.
PLAIN = """
    import os, time
    import torch

    torch.ones(1, device=torch.accelerator.current_accelerator(check_available=True))
    print("started generation", os.environ["ELASTIC_GENERATION"])
    while not os.path.exists("finish"):
        time.sleep(0.05)
"""
TRAINER = """
    import torch, elastic
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(torch.nn.Linear(1, 1), TrainingArguments("out"), train_dataset=[{}] * 8)
    elastic.attach(trainer, global_batch=8)
"""
NO_RESTARTS = "--max-restarts=0"


def with_gpu(cluster, variables):
    """Adds an `nvidia-smi` that lists one GPU, as it does for many a broken CUDA."""
    program = cluster.folder / "bin" / "nvidia-smi"
    if not program.exists():
        cluster.write(program, "#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-aa11)'\n")
        program.chmod(0o755)
    return variables | {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def add(cluster, script, *flags, env, conf="", nnodes="1:2"):
    events = f"--events=events-{len(cluster.nodes)}.jsonl"
    flags = (NO_RESTARTS, *EVERY_STEP, events, *flags)
    return cluster.add_node(nnodes, *flags, conf=conf, script=[script], env=env)


def set_aside(node):
    return [
        event["node"] for event in read_events(node.events_file) if event["event"] == "set_aside"
    ]


@pytest.mark.parametrize(
    ("framework", "newcomer", "named"),
    [
        ("torch", {"BACKEND": "gloo"}, "rank 0 on .* has the back end gloo, but rank 1 .* grpc"),
        ("paddle", {"BACKEND": "gloo"}, "rank 0 on .* has the back end gloo, but rank 1 .* grpc"),
        ("strict", {"STRICT_DEVICE_FAULT": "missing"}, "should have a device, since rank 1 on"),
        ("strict", {"STRICT_DEVICE_FAULT": "allocation"}, "strict:0 .* busy or unavailable"),
    ],
    ids=["torch", "paddle", "missing", "allocation"],
)
@pytest.mark.long_except("torch")
def test_a_newcomer_that_would_be_rank_0_is_set_aside_and_no_step_is_lost(
    cluster, framework, newcomer, named
):
    env = strict_device.environment() if framework == "strict" else {}
    script = cluster.write(
        "train.py", COUNTING.format(framework=framework.replace("strict", "torch"))
    )
    a = add(cluster, script, "--node-rank=1", env=env)
    train(cluster, 1)

    b = add(cluster, script, "--node-rank=0", env=env | newcomer, conf="cool_down=0")

    assert re.search(named, a.wait_for_event("set_aside", node=b.name)["reason"])
    train(cluster, 3)
    if framework == "strict":
        b.wait_for("stays set aside: .*strict|stays set aside: .*finds none")
    finish(cluster, a, b)
    assert set_aside(a) == [b.name]
    assert no_step_was_repeated(cluster)


@pytest.mark.long
def test_upgraded_nodes_wait_for_the_last_checkpoint_of_a_job_below_its_minimum(cluster):
    script = cluster.write("train.py", COUNTING.format(framework="torch"))
    slow = "import sys, time\nif 'elastic.snapshot.persist' in str(sys.orig_argv): time.sleep(10)"
    cluster.write("site/sitecustomize.py", slow)
    flags = ("--checkpoint-dir=saved", "--shutdown-timeout=120")
    old = {"PYTHONPATH": f"{cluster.folder}/site"}
    a = add(cluster, script, *flags, env=old, nnodes="2:4")
    a.wait_for_event("join")
    b = add(cluster, script, *flags, env=old, nnodes="2:4")
    train(cluster, 1)
    new = [add(cluster, script, *flags, env={"BACKEND": "gloo"}, nnodes="2:4") for _ in range(2)]
    for node in new:
        a.wait_for_event("set_aside", node=node.name)
    last = max(event.get("generation", 0) for event in read_events(a.events_file))
    cluster.wait_until(lambda: steps_done(cluster, last) or steps_done(cluster, last + 1), "steps")

    b.signal(signal.SIGTERM)
    a.wait_for("(?s)is leaving.*waiting for nodes")
    a.signal(signal.SIGTERM)

    cluster.wait_until(lambda: any("did step" in node.stdout for node in new), "a new node's step")
    assert no_step_was_repeated(cluster)


@pytest.mark.long
def test_a_node_returns_once_its_device_works(cluster):
    script = cluster.write("train.py", COUNTING.format(framework="torch"))
    repair = "import os\nif os.path.exists('repaired'): os.environ['STRICT_DEVICE_FAULT'] = ''"
    cluster.write("site/sitecustomize.py", repair)
    broken = strict_device.environment(fault="allocation")
    broken["PYTHONPATH"] += f":{cluster.folder}/site"
    a = add(cluster, script, env=strict_device.environment())
    train(cluster, 1)
    b = add(cluster, script, env=broken, conf="cool_down=0")
    b.wait_for("stays set aside")

    (cluster.folder / "repaired").touch()

    assert a.wait_for_event("generation", generation=4)["world_size"] == 2
    train(cluster, 4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "named"), [("missing", "--nproc-per-node gpu"), ("allocation", "busy or unavailable")]
)
def test_a_plain_script_goes_on_without_the_broken_node(cluster, fault, named):
    script = cluster.write("train.py", PLAIN)
    envs = [with_gpu(cluster, strict_device.environment(fault=fault)) for fault in ("", fault)]
    a = add(cluster, script, "--nproc-per-node=gpu", env=envs[0], conf=TOGETHER)
    a.wait_for_event("join")
    b = add(cluster, script, "--nproc-per-node=gpu", env=envs[1], conf=TOGETHER)

    assert named in a.wait_for_event("set_aside", node=b.name)["reason"]
    a.wait_for("started generation 2")
    finish(cluster, a, b)
    assert set_aside(a) == [b.name]


@pytest.mark.parametrize(
    "text",
    [PLAIN, "import torch, elastic; elastic.init()", "import paddle, elastic; elastic.init()"],
    ids=["plain", "torch", "paddle"],
)
@pytest.mark.long_except("plain")
def test_a_cpu_build_does_not_train_in_place_of_the_gpus(cluster, text):
    script = cluster.write("train.py", text)

    node = cluster.run("--nproc-per-node=gpu", script, env=with_gpu(cluster, {}), code=1)

    assert f"the job failed: {socket.gethostname()} should have a device" in node.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("text", "variables", "code"),
    [
        ("import torch, elastic; elastic.init()", {}, 0),
        ("import torch, elastic; elastic.init()", {"SLURM_GPUS_ON_NODE": "1"}, 1),
        ("import torch, elastic; elastic.init(device='strict')", {}, 1),
        ("import torch, elastic; elastic.init(device='cpu')", {"SLURM_GPUS_ON_NODE": "1"}, 0),
        (TRAINER, {"SLURM_GPUS_ON_NODE": "1"}, 1),
    ],
    ids=["laptop", "slurm", "asked for", "declined", "trainer"],
)
def test_a_build_that_finds_no_device_takes_the_cpu_unless_one_is_due(
    cluster, text, variables, code
):
    env = strict_device.environment(fault="missing") | variables

    program = cluster.run(cluster.write("t.py", text), program=[sys.executable], env=env, code=code)

    assert ("should have a device" in program.stderr) == bool(code)


@pytest.mark.long
def test_a_paddle_node_without_the_plug_in_is_set_aside(cluster):
    script = cluster.write("train.py", COUNTING.format(framework="paddle"))
    a = add(cluster, script, "--nproc-per-node=1", env={}, conf=TOGETHER)
    a.wait_for_event("join")
    b = add(cluster, script, "--nproc-per-node=1", env=plugin.build(cluster.folder), conf=TOGETHER)

    assert "should have a device" in b.wait_for_event("set_aside", node=a.name)["reason"]
    assert b.wait_for_event("generation", generation=2)["nodes"][0]["name"] == b.name


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "of_script", "of_init", "code"),
    [
        ("forkserver", "gloo", "grpc", 1),
        ("forkserver", "grpc", "gloo", 1),
        ("forkserver", "gloo", "gloo", 0),
        ("forkserver", "grpc", "grpc", 0),
        ("spawn", "gloo", "grpc", 1),
    ],
)
def test_ranks_meet_whether_or_not_the_script_has_made_their_group(
    cluster, method, of_script, of_init, code
):
    text = f"""
        import os, torch, elastic

        if os.environ["RANK"] == "0":
            torch.distributed.init_process_group({of_script!r})
        elastic.init(backend="auto" if os.environ["RANK"] == "0" else {of_init!r})
        torch.distributed.barrier()
    """
    flags = ("--nproc-per-node=2", f"--start-method={method}")

    node = cluster.run(*flags, cluster.write("train.py", text), code=code)

    assert (f"has the back end {of_init}, but" in node.stderr) == bool(code)
