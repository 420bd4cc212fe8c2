"""torch models of the user's own end with an undisturbed run's weights."""

import re
import sys
from pathlib import Path

import pytest

TORCHRUN = str(Path(sys.executable).with_name("torchrun"))
SCRIPT = """
import os, signal, sys
import torch
from torch.distributed.fsdp import fully_shard
import elastic

warm = set(sys.modules)
job, kind = elastic.init(), sys.argv[1]

def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Dropout()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(7, 1))
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        fully_shard(model, mesh=job.mesh.device_mesh["dp"])
    else:
        model = elastic.parallelize(model, job.mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    if kind == "ours":
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    torch.manual_seed(1 + job.rank)
    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2, enabled=kind == "ddp"),
    }

def train(step, model, optimizer, schedule, scaler):
    if kind == "ours":
        step.forward_backward(model, lambda output, _: output.square().mean())
    else:
        scaler.scale(model(torch.randn(4, 5)).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    schedule.step()

def ending(state):
    parameters = state["model"].parameters()
    weights = [getattr(weight, "_local_tensor", weight).tolist() for weight in parameters]
    buffers = [buffer.tolist() for buffer in state["model"].buffers() if job.rank == 0]
    return weights, buffers, state["scaler"].get_scale(), torch.rand(3).tolist()

data = {"dataset": torch.arange(160.0).view(32, 5).sin(), "global_batch": 8, "micro_batch": 4}
data = data if kind == "ours" else {}
state = build()
for step in job.steps(9, state, **data):
    train(step, **state)
    if (job.generation, job.rank, step.index) == (1, 1, 5):
        os.kill(os.getpid(), signal.SIGKILL)
disturbed, state = ending(state), build()
for step in job.steps(9, **data):
    train(step, **state)
print("same" if disturbed == ending(state) else (disturbed, ending(state)))
print([name for name in sys.modules.keys() - warm if name.startswith(("elastic", "torch.dist"))])
"""


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "ours"])
@pytest.mark.long_except("ddp", "fsdp2")
def test_a_killed_worker_changes_no_bit_and_its_successor_starts_warm(cluster, kind):
    mesh = "sharding=2" if kind == "ours" else "dp=2"
    flags = ("--nproc-per-node", 2, "--mesh", mesh, "--max-restarts", 1, "--snapshot-every", 2)

    node = cluster.run(*flags, cluster.write("train.py", SCRIPT), kind)

    assert "resuming at step 4, from memory" in node.stderr
    assert "slows restarts" not in node.stderr
    assert node.stdout.count(": same\n") == node.stdout.count(": []\n") == 2


@pytest.mark.long
def test_under_torchrun_sigterm_to_workers_and_loaders_leaves_a_checkpoint(cluster):
    script = """
        import os, psutil, torch, elastic
        job, state = elastic.init(), {"done": 0}
        data = {"dataset": torch.ones(8), "global_batch": 2, "micro_batch": 1, "loaders": 1}
        for step in job.steps(20, state, **data):
            state["done"] += 1
            if step.index == 3:
                (loader,) = psutil.Process().children()
                os.system(f"kill {os.getpid()} {loader.pid}")
        print(f"done {state['done']}")
    """
    command = (
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        cluster.write("train.py", script),
    )
    how = {"program": [TORCHRUN], "env": {"ELASTIC_CHECKPOINT_DIR": "saved"}}

    stopped = cluster.run(*command, **how, code=1)
    again = cluster.run(*command, **how)

    assert "done" not in stopped.stdout and "DataLoader" not in stopped.stderr
    assert re.search("resuming at step [4-9], from", again.stderr)
    assert again.stdout.count("done 20") == 2
