"""A training script that tells the test each moment that it comes to, and waits to be let on."""

import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed.fsdp

import elastic

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.integration.torch_jobs import models

test = socket.socket(socket.AF_UNIX)
test.connect(os.environ["PUPPET_MASTER"])
answers = test.makefile()


def tell(value):
    test.sendall(json.dumps(value).encode() + b"\n")


def at(moment, **facts):
    tell({"moment": moment, **facts})
    return json.loads(answers.readline())


class Counter:
    """A snapshot asks for its state before it copies, and a restore hands it back at the end."""

    steps = 0

    def state_dict(self):
        at("snapshot" if self.steps else "restore")
        return {"steps": self.steps}

    def load_state_dict(self, state):
        at("restore")
        self.steps = state["steps"]


def weight(batch):
    seen.append(str(batch["input_ids"].tolist()))
    return models.tokens(batch)


tell({"pid": os.getpid(), "argv": sys.argv, "environment": dict(os.environ)})
at("start")
job = elastic.init()
torch.manual_seed(0)
model = models.Own(dropout=0.1, layers=2).double()
elastic.parallelize(model, job.mesh, plan=models.OWN_PLAN, shard_parameters="fsdp" in sys.argv)
adamw = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=1.0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)
counter = Counter()
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "counter": counter}

data = {"dataset": models.Sentences(), "collate": models.pad}
for step in job.steps(10**6, state, global_batch=5, micro_batch=2, **data):
    if at("step", step=step.index, counted=counter.steps) == "finish":
        break
    seen = []
    loss = step.forward_backward(model, models.ordinary_loss, weight)
    at("backward", step=step.index, loss=loss.item(), seen=seen, data_rank=job.mesh.data_rank)
    optimizer.step()
    scheduler.step()
    counter.steps += 1
with job.phase("saving the result", timeout=120):
    elastic.checkpoint.save({"model": model, "optimizer": optimizer}, sys.argv[1])
