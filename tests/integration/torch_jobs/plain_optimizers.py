"""torch's optimizers with their foreach and fused steps. With no mesh, in one plain process."""

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim import swa_utils

import elastic
from elastic.runtime.data.sampler import GlobalBatchSampler
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import job_on

SIZES = {"global_batch": 4, "micro_batch": 2}
STEPS = 4
OVERFLOW_STEP = 1


class LoggingAdamW(torch.optim.AdamW):
    """A script's subclass, which keeps a count in each group."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] = 0.01 / group["count"]
        return super().step(closure)


# A larger eps than their own, which would magnify the rounding of a gradient that is zero.
_SETTINGS = {
    "AdamW": {"eps": 1e-3},
    "LoggingAdamW": {"eps": 1e-3},
    "Adam": {"eps": 1e-3, "amsgrad": True, "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "RMSprop": {"eps": 1e-2, "centered": True, "momentum": 0.5},
    "Adamax": {"eps": 1e-3},
    "NAdam": {"eps": 1e-3},
    "RAdam": {"eps": 1e-3},
    "Adadelta": {},
    "ASGD": {"t0": 1},
    "Rprop": {"step_sizes": (1e-6, 1e-5)},
}
KINDS = tuple(_SETTINGS)
FUSED_KINDS = ("AdamW", "LoggingAdamW", "Adam", "SGD", "Adagrad")


class Model(models.Own):
    def forward(self, input_ids, attention_mask=None):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.words(input_ids) + self.places(places)
        for block in self.blocks:
            states = block(states)
        return self.head(states)


def _optimizer(model, kind, options):
    make = LoggingAdamW if kind == "LoggingAdamW" else getattr(torch.optim, kind)
    rate = 1e-5 if kind == "Rprop" else 0.01
    return make(model.parameters(), lr=rate, **_SETTINGS[kind], **options)


def _finish_step(model, optimizer, scaler, clips):
    if clips:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def _loss_in(step, scales):
    factor = torch.inf if scales and step == OVERFLOW_STEP else 1
    return lambda output, batch: models.ordinary_loss(output, batch) * factor


def in_one_process(kind, options, *, scales=False, clips=True):
    """Returns the final weights."""
    torch.manual_seed(0)
    model = Model(layers=2)
    optimizer = _optimizer(model, kind, options)
    scaler = torch.amp.GradScaler("cpu", 256, enabled=scales)
    data = models.Sentences()
    for step in range(STEPS):
        indices = GlobalBatchSampler(len(data), *SIZES.values()).samples(step)
        batches = [models.pad([data[index] for index in indices[at : at + 2]]) for at in (0, 2)]
        total = sum(map(models.tokens, batches))
        for batch in filter(models.tokens, batches):
            loss = _loss_in(step, scales)(model(batch["input_ids"]), batch)
            scaler.scale(loss * models.tokens(batch) / total).backward()
        _finish_step(model, optimizer, scaler, clips)
    return model.state_dict()


def on_mesh(
    mesh, kind, options, *, steps, scales=False, clips=True, fsdp=False, sharded=False, folder="at"
):
    """Trains the steps in that range, from the folder if it is not the first, and saves there."""
    job = job_on(mesh)
    torch.manual_seed(0)
    model = Model(layers=2)
    elastic.parallelize(
        model, job.mesh, plan=models.OWN_PLAN, shard_parameters=fsdp, check_plan=False
    )
    optimizer = _optimizer(model, kind, options)
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    scaler = torch.amp.GradScaler(job.device.type, 256, enabled=scales)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    if steps.start:
        elastic.checkpoint.load(f"{folder}-{steps.start}", into=state)
    for step in job.steps(steps.stop, dataset=models.Sentences(), collate=models.pad, **SIZES):
        if step.index in steps:
            loss_fn = _loss_in(step.index, scales)
            step.forward_backward(model, loss_fn, models.tokens, scaler=scaler)
            _finish_step(model, optimizer, scaler, clips)
    elastic.checkpoint.save(state, f"{folder}-{steps.stop}")


def averaged(mesh):
    """Returns the sum of an average's weights, which torch updates with one foreach call."""
    torch.manual_seed(0)
    model = Model(layers=1)
    if mesh:
        elastic.parallelize(model, job_on(mesh).mesh, plan=models.OWN_PLAN)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75))
    for _ in range(3):
        average.update_parameters(model)
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), 1.0)
    sums = (weight.detach().double().sum() for weight in average.parameters())
    return sum(float(each.full_tensor() if hasattr(each, "full_tensor") else each) for each in sums)


def added_across_shardings(mesh):
    """Adds a matrix that is sharded by columns to one that is sharded by rows."""
    job = job_on(mesh)
    model = elastic.parallelize(Model(layers=1), job.mesh, plan=models.OWN_PLAN)
    device_mesh = model.head.weight.device_mesh
    whole = torch.arange(16.0).view(4, 4)
    by_rows, by_columns = (distribute_tensor(whole, device_mesh, [Shard(dim)]) for dim in (0, 1))
    (total,) = torch._foreach_add([by_rows], [by_columns])
    return total.full_tensor().equal(2 * whole)
