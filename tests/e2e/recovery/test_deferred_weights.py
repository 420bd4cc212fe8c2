"""A restart neither draws nor reads the weights that it restores, and trains on as before."""

import json
import re
import sys

import pytest

TORCH = """
import json, os, signal, sys
import torch
from torch import nn
import elastic
from elastic.checkpoint.storage.safetensors import TensorFile

job = elastic.init()
how = sys.argv[1:]
made = []

class Layer(nn.Linear):
    def reset_parameters(self):
        if not self.weight.is_meta:
            made.append(self.name)
        super().reset_parameters()

def read(file, *arguments, plain=TensorFile.read):
    if "base" in str(file.file):
        made.append("base")
    plain(file, *arguments)

TensorFile.read = read

def build(name):
    with torch.device("meta"):
        model = nn.Sequential(Layer(8, 8), nn.Tanh(), Layer(8, 8))
        model[0].name = model[2].name = name
        if "lora" in how and name == "student":
            import peft
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0"]))
    weights = "base.safetensors" if "file" in how and name == "student" else None
    return elastic.parallelize(model, job.mesh, weights=weights)

def train(model, optimizer, first):
    data = {"dataset": torch.arange(128.0).view(16, 8).sin(), "global_batch": 4, "micro_batch": 2}
    for step in job.steps(4, {"model": model, "optimizer": optimizer}, **data):
        if (job.generation, first + step.index) == (1, int(os.environ["DIES_AT"])):
            os.kill(os.getpid(), signal.SIGKILL)
        loss = step.forward_backward(model, lambda out, x: (out - teacher(x)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            report = [job.generation, first + step.index, loss.item(), sorted(set(made))]
            print("step", json.dumps(report), flush=True)

torch.manual_seed(0)
teacher = build("teacher").requires_grad_(False)
models = [build("student"), *([build("later")] if "two loops" in how else [])]
for number, model in enumerate(models):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = elastic.ShardedOptimizer(model, torch.optim.AdamW(trained, 0.01, fused=True))
    train(model, optimizer, 4 * number)
"""
PADDLE = """
import copy, json, os, signal, sys
import numpy as np
import paddle
from paddle import matmul, nn
import elastic

job = elastic.init(backend=sys.argv[1])
made = []

class Logged(nn.initializer.Normal):
    def forward(self, parameter, block=None):
        made.append(self.name)
        return super().forward(parameter, block)

def build(name):
    initializer = Logged(std=0.3)
    initializer.name = name
    with paddle.LazyGuard():
        column = nn.Linear(8, 8, initializer, nn.initializer.Constant(0.1))
        layers = (column, nn.Tanh(), nn.Linear(8, 8, initializer))
    return elastic.parallelize(nn.Sequential(*layers), job.mesh, plan={"0": "column", "2": "row"})

paddle.seed(0)
teacher = build("teacher")
model = build("student")
adamw = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
optimizer = elastic.ShardedOptimizer(model, adamw)
first, second = teacher[0].weight, teacher[2].weight
early = [float(matmul(paddle.ones([1, 8]), first).sum()), float(copy.deepcopy(second).sum())]
if sys.argv[1] == "gloo":
    paddle.distributed.init_parallel_env()
    paddle.distributed.all_reduce(teacher[0].bias)
teacher[2].bias.set_value(paddle.full([8], 0.5))
early.append(float(paddle.rand([])))

def loss_fn(output, batch):
    with paddle.no_grad():
        wanted = teacher(batch)
    return (output - wanted).square().mean()

points = np.sin(np.arange(128, dtype="float32")).reshape(16, 8)
data = {"dataset": points, "global_batch": 4, "micro_batch": 2}
for step in job.steps(4, {"model": model, "optimizer": optimizer}, **data):
    if (job.generation, step.index) == (1, int(os.environ["DIES_AT"])):
        os.kill(os.getpid(), signal.SIGKILL)
    loss = step.forward_backward(model, loss_fn)
    optimizer.step()
    optimizer.clear_grad()
    assert type(paddle._C_ops.matmul) is type(len), "Paddle is still patched"
    if job.rank == 0:
        report = [job.generation, step.index, [float(loss), *early], sorted(set(made))]
        print("step", json.dumps(report), flush=True)
"""


def reports(node):
    return [json.loads(text) for text in re.findall(r"step (\[.*\])\n", node.stdout)]


def made_after_a_kill(cluster, source, mesh, *how, dies_at=3):
    """Returns whose weights the restart has made, once it has trained as an undisturbed run."""
    flags = "--nproc-per-node=2", f"--mesh={mesh}", "--max-restarts=1", "--snapshot-every=1"
    command = *flags, cluster.write("train.py", source), *how
    undisturbed = reports(cluster.run(*command, env={"DIES_AT": "-1"}))
    disturbed = reports(cluster.run(*command, env={"DIES_AT": str(dies_at)}))

    expected = {step: loss for _, step, loss, _ in undisturbed}
    assert {step: loss for _, step, loss, _ in disturbed} == expected
    generation, _, _, made = disturbed[-1]
    assert generation == 2
    return made


@pytest.mark.long
def test_only_a_model_outside_the_state_is_drawn_again(cluster):
    assert made_after_a_kill(cluster, TORCH, "sharding=2") == ["teacher"]


@pytest.mark.long
def test_frozen_weights_under_an_adapter_are_not_drawn_again(cluster):
    assert made_after_a_kill(cluster, TORCH, "dp=2", "lora") == ["teacher"]


@pytest.mark.long
@pytest.mark.parametrize("dies_at, made", [(3, ["later", "teacher"]), (7, ["teacher"])])
def test_a_later_loops_model_is_drawn_unless_it_has_trained(cluster, dies_at, made):
    assert made_after_a_kill(cluster, TORCH, "dp=2", "two loops", dies_at=dies_at) == made


@pytest.mark.long
@pytest.mark.parametrize("mesh, backend", [("tp=2", "grpc"), ("sharding=2", "gloo")])
def test_paddle_draws_only_what_is_not_restored(cluster, mesh, backend):
    assert made_after_a_kill(cluster, PADDLE, mesh, backend) == ["teacher"]


def test_a_run_that_resumes_from_a_checkpoint_reads_no_initial_weights(cluster):
    import torch
    from safetensors.torch import save_file

    layers = torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)
    save_file(torch.nn.Sequential(*layers).state_dict(), cluster.folder / "base.safetensors")
    script = cluster.write("train.py", TORCH)
    env = {"ELASTIC_CHECKPOINT_DIR": "saved", "ELASTIC_CHECKPOINT_EVERY": "1"}

    def run(dies_at, code):
        options = {"program": [sys.executable], "env": env | {"DIES_AT": dies_at}, "code": code}
        return reports(cluster.run(script, "file", **options))

    assert run("3", -9)[-1][-1] == ["base", "teacher"]
    assert run("-1", 0)[-1][-1] == ["teacher"]
