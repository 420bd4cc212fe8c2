"""Accelerate's objects in `job.steps`. Each case is compared with plain torch in this process."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn

import elastic

STEPS = 6
GLOBAL_BATCH = 8
MAX_NORM = 0.5
torch.manual_seed(0)
INPUTS = torch.randn(STEPS * GLOBAL_BATCH, 4)
DATA = torch.utils.data.TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / STEPS)


def mean_squared_error(output, batch):
    return nn.functional.mse_loss(output, batch[1])


def in_plain_torch(accumulation=1, bfloat16=False):
    model, optimizer, scheduler = build()
    history = []
    for index in range(STEPS):
        total = 0.0
        for start in range(index * GLOBAL_BATCH, (index + 1) * GLOBAL_BATCH, 2):
            batch = DATA[start : start + 2]
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                output = model(batch[0])
            loss = mean_squared_error(output.float(), batch) * 2 / GLOBAL_BATCH
            loss.backward()
            total += loss.item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        if (index + 1) % accumulation == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        history += [total, float(norm), scheduler.get_last_lr()[0]]
    return history


def in_steps(prepares_scheduler, *, keeps_scheduler=True, scales=False, gathers=False, **settings):
    AcceleratorState._reset_state()
    accelerator = Accelerator(cpu=True, **settings)
    if scales:
        # As on a GPU with float16, where Accelerate makes it.
        accelerator.scaler = torch.amp.GradScaler("cpu")
    model, optimizer, scheduler = build()
    model, optimizer = accelerator.prepare(model, optimizer)
    if prepares_scheduler:
        scheduler = accelerator.prepare(scheduler)
    state = {"model": model, "optimizer": optimizer}
    if keeps_scheduler:
        state["scheduler"] = scheduler

    def loss_fn(output, batch):
        if gathers:
            accelerator.gather_for_metrics(output)
        return mean_squared_error(output, batch)

    history = []
    data = {"dataset": DATA, "global_batch": GLOBAL_BATCH, "micro_batch": 2, "shuffle": False}
    for step in elastic.init().steps(STEPS, state, **data):
        with accelerator.accumulate(model):
            loss = step.forward_backward(model, loss_fn, scaler=accelerator.scaler)
            if scales:
                accelerator.scaler.unscale_(optimizer.optimizer)
            norm = accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            if accelerator.sync_gradients:
                scheduler.step()
            optimizer.zero_grad()
        history += [float(loss), float(norm), scheduler.get_last_lr()[0]]
    return history


def refusal_of(**options):
    try:
        in_steps(**options)
    except elastic.TrainingError as error:
        return str(error)
    return "accepted"


results = {
    "bare_scheduler": (in_steps(False), in_plain_torch()),
    "unlinked_scheduler": (in_steps(True, step_scheduler_with_optimizer=False), in_plain_torch()),
    "accumulation": (in_steps(False, gradient_accumulation_steps=2), in_plain_torch(2)),
    "scaler": (in_steps(False, scales=True), in_plain_torch()),
    "bfloat16": (in_steps(False, mixed_precision="bf16"), in_plain_torch(bfloat16=True)),
    "scheduler_in_state": refusal_of(prepares_scheduler=True),
    "scheduler_apart": refusal_of(prepares_scheduler=True, keeps_scheduler=False),
    "gather": refusal_of(prepares_scheduler=False, gathers=True),
}
Path(f"{sys.argv[1]}-{elastic.init().rank}.json").write_text(json.dumps(results))
