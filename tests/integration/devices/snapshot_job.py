"""Trains on the accelerator through a kill, and then again undisturbed, with a habit in the loop.

It prints what the snapshots and the restore have asked of the strict device, as JSON.
"""

import json
import os
import signal
import sys

import torch

import elastic
from tests.support import strict_device

STEPS = 9
KILLED_AT = 6
job = elastic.init(backend="grpc")
habit = sys.argv[1]


def build():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(5, 64), torch.nn.BatchNorm1d(64), torch.nn.Dropout()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
    if habit == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "3"]))
    if habit == "bfloat16":
        model = model.bfloat16()
    model = elastic.parallelize(model.to(job.device), job.mesh)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, fused=habit == "fused" or None)
    if job.mesh.sharding > 1:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    return {"model": model, "optimizer": optimizer, "seen": torch.zeros(3, device=job.device)}


@torch.no_grad()
def before_forward(step, model, seen):
    seen += step.index
    for index, weight in enumerate(model.parameters()):
        if habit == "decay" or (habit == "turns" and index == step.index):
            weight.mul_(0.99)
        elif habit == "decay_data":
            weight.data.mul_(0.99)
        elif habit == "swap":
            kept = weight.clone()
            weight.zero_()
            weight.copy_(kept)
        elif habit == "nan" and step.index == 4:
            weight.data.view(-1)[-1] = torch.nan


def train(step, model, optimizer, seen):
    before_forward(step, model, seen)
    step.forward_backward(model, lambda output, _: output.float().square().mean())
    if habit == "accumulate" and step.index % 4 != 3:
        return
    optimizer.step()
    optimizer.zero_grad(set_to_none=habit != "zeroed")


def ending(state):
    tensors = [*state["model"].parameters(), state["seen"]]
    if job.rank == 0:
        tensors += state["model"].buffers()
    return [getattr(tensor, "_local_tensor", tensor).tolist() for tensor in tensors]


def demands(record):
    """Only those of snapshots and restores, whatever they have called."""
    folders = ("/elastic/runtime/recovery/", "/elastic/checkpoint/", "/elastic/snapshot/")
    entries = [
        entry
        for entry in record.entries
        if any(folder in frame.filename for frame in entry.stack for folder in folders)
    ]
    own = strict_device.Record(record.thread, entries)
    return {
        "waits": [repr(wait) for wait in own.waits_from("elastic")],
        "registered": sum(entry.what == "register" for entry in entries),
        **{
            f"{kind} {what}": own.bytes(kind, what)
            for kind in ("to_host", "to_device")
            for what in ("pinned", "pageable")
        },
    }


samples = torch.arange(160.0).view(32, 5).sin()
data = {"dataset": samples.bfloat16() if habit == "bfloat16" else samples}
data |= {"global_batch": 8, "micro_batch": 4}
state = build()
steps = job.steps(STEPS, state, **data)
report = {"generation": job.generation, "rank": job.rank, "between": {}}
while True:
    with strict_device.recording() as record:
        step = next(steps, None)
    if step is None:
        break
    report["between"][step.index] = demands(record)
    train(step, **state)
    if (job.generation, job.rank, step.index) == (1, job.world_size - 1, KILLED_AT):
        print(json.dumps(report), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

disturbed = ending(state)
state = build()
for step in job.steps(STEPS, **data):
    train(step, **state)
print(json.dumps(report | {"is_same": disturbed == ending(state)}))
