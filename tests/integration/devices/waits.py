"""Steps on the strict device, with their waits recorded. Each function runs on every rank."""

import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

import elastic
from elastic.frameworks.hugging_face.training.snapshot import WeightsCopy
from elastic.runtime.data.sampler import GlobalBatchSampler
from tests.integration.hugging_face import tuning
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import Recipe, job_on
from tests.support import strict_device

# The first three steps have more checks.
STEADY_STEP = 3
_LOADING = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
# Five micro-batches, so two data ranks need padding.
SIZES = {"global_batch": 9, "micro_batch": 2}


def summary(record):
    pins = [entry for entry in record.entries if entry.kind == "pin"]
    return {
        "waits": [repr(wait) for wait in record.waits_from("elastic")],
        "pinned": record.bytes("to_device", "pinned"),
        "pins_beside_training": any(pin.thread != record.thread for pin in pins),
    }


def steps_of(job, data, count):
    if data == "loader":
        loader = DataLoader(models.Sentences(), SIZES["micro_batch"], collate_fn=models.pad)
        return job.steps(count, dataset=loader, global_batch=10)
    return job.steps(count, dataset=models.Sentences(), collate=models.pad, **SIZES)


def own_loss(model, batch):
    """With no NaN for a micro-batch that has nothing to predict."""
    return model(batch["input_ids"]).logits.square().mean()


def steady_step(
    mesh, *, sharded, passes="managed", data="dataset", scaled=False, clips=False, **options
):
    job = job_on(mesh)
    recipe = Recipe("mixtral" if "ep" in mesh else "llama")
    model = elastic.parallelize(recipe.model(), job.mesh, **options)
    optimizer = torch.optim.AdamW(model.parameters())
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer, stage=sharded, max_grad_norm=0.1)
    scaler = torch.amp.GradScaler("strict", enabled=scaled)

    def train(step):
        if passes == "managed":
            step.forward_backward(model, scaler=scaler if scaled else None)
        else:
            for batch in step.batches:
                own_loss(model, batch).backward()
        scaler.unscale_(optimizer)
        if clips or not sharded:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    with contextlib.closing(steps_of(job, data, STEADY_STEP + 2)) as steps:
        for _ in range(STEADY_STEP):
            train(next(steps))
        with strict_device.recording() as record:
            train(next(steps))
    return summary(record)


def _small_model(feature, device, job=None):
    """Returns a model, a temperature, their loss, and a function that updates them."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4) if feature == "batch norm" else nn.Identity()
    model = nn.Sequential(nn.Linear(2, 4), norm, nn.Linear(4, 1))
    temperature = nn.Parameter(torch.ones((), device=device), feature == "outside parameter")
    if job:
        model = elastic.parallelize(model, job.mesh)
    groups = [[*model.parameters()]]
    if temperature.requires_grad:
        groups[0].append(temperature)
    if feature in ("two optimizers", "clipping"):
        groups = [model[0].parameters(), model[2].parameters()]
    optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
    if job and feature != "outside parameter":
        optimizers = [elastic.ShardedOptimizer(model, own) for own in optimizers]

    def loss_of(output, _=None):
        return (output * temperature - 1).square().mean()

    def update():
        total = nn.utils.clip_grad_norm_(model.parameters(), 0.1) if feature == "clipping" else None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return total

    return model, temperature, loss_of, update


def step_with(feature, passes):
    """Returns a steady step's waits, and how far five steps end from those of one process."""
    job = job_on("sharding=2")
    data = torch.arange(16.0).view(8, 2).sin()
    model, temperature, loss_of, update = _small_model(feature, job.device, job)
    sizes = {"global_batch": 8, "micro_batch": 2, "shuffle": False}

    def train(step):
        if passes == "managed":
            step.forward_backward(model, loss_of)
        else:
            for batch in step.batches:
                (loss_of(model(batch)) / len(step.batches)).backward()
        return update()

    with contextlib.closing(job.steps(STEADY_STEP + 3, dataset=data, **sizes)) as steps:
        for _ in range(STEADY_STEP + 1):
            train(next(steps))
        with strict_device.recording() as record:
            total = train(next(steps))
    found = [*model.state_dict().values(), temperature, total]

    model, temperature, loss_of, update = _small_model(feature, "cpu")
    for _ in range(STEADY_STEP + 2):
        for batch in data.split(2):
            (loss_of(model(batch)) / 4).backward()
        total = update()
    expected = [*model.state_dict().values(), temperature, total]
    pairs = [pair for pair in zip(found, expected, strict=True) if pair[0] is not None]
    assert all(own.device == job.device for own, _ in pairs)
    return summary(record) | {"error": max((a.cpu() - b).abs().max().item() for a, b in pairs)}


def norms_between_micro_batches(mesh, sharded):
    """Returns a norm after each round of micro-batches and after clipping, and one process's."""
    job = job_on(mesh)
    model = elastic.parallelize(Recipe().model(), job.mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    data = models.Sentences()
    found = []
    for step in job.steps(1, dataset=data, collate=models.pad, global_batch=8, micro_batch=2):
        for batch in step.batches:
            own_loss(model, batch).backward()
            if job.rank == 0:
                found.append(model.lm_head.weight.grad.norm().item())
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        found.append(model.lm_head.weight.grad.norm().item())
        optimizer.step()
    plain = Recipe().model()
    samples = GlobalBatchSampler(len(data), 8, 2).samples(0)
    expected = []
    for start in range(0, 8, 2):
        own_loss(plain, models.pad([data[i] for i in samples[start : start + 2]])).backward()
        expected.append(plain.lm_head.weight.grad.norm().item())
    nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    ranks = job.mesh.data_size
    return found, [*expected[ranks - 1 :: ranks], plain.lm_head.weight.grad.norm().item()]


def refusal_of_a_change_in_an_early_micro_batch():
    job = job_on("dp=2")
    model = elastic.parallelize(nn.Linear(2, 2), job.mesh)
    is_changing = False

    def change(*_):
        if is_changing:
            model.weight.data.mul_(0.5)

    model.register_forward_hook(change)
    try:
        for step in job.steps(
            STEADY_STEP + 1, dataset=torch.ones(8, 2), global_batch=4, micro_batch=1
        ):
            for number, batch in enumerate(step.batches):
                is_changing = (step.index, number, job.rank) == (STEADY_STEP, 0, 1)
                model(batch).sum().backward()
    except elastic.TrainingError as error:
        return step.index, str(error)
    return None


def evaluation(mesh):
    job = job_on(mesh)
    data = models.Sentences()
    plain = Recipe().model()
    whole = models.pad([data[index] for index in range(len(data))])
    model = elastic.parallelize(Recipe().model(), job.mesh)
    # A pipeline checks its first pass.
    job.evaluate(model, [data[1]], micro_batch=1, collate=models.pad)
    with strict_device.recording() as record:
        loss = job.evaluate(model, data, micro_batch=4, collate=models.pad)
    return summary(record) | {"loss": loss, "expected": plain(**whole).loss.item()}


def batches_from_loaders():
    job = job_on("dp=1")

    def collate(samples):
        return {"values": torch.stack(samples), "places": torch.arange(3).expand(2, 3)}

    found = []
    with strict_device.recording() as record:
        sizes = {"global_batch": 2, "micro_batch": 2, "shuffle": False}
        for step in job.steps(2, dataset=torch.arange(4), collate=collate, loaders=1, **sizes):
            found += [batch["values"].tolist() for batch in step.batches]
    return summary(record) | {"batches": found}


def batches_from_one_pinned_buffer():
    job = job_on("dp=1")
    buffer = torch.zeros(1).pin_memory()
    sizes = {"global_batch": 1, "micro_batch": 1, "shuffle": False}
    steps = job.steps(3, dataset=range(3), collate=lambda own: buffer.fill_(own[0]), **sizes)
    return torch.cat([batch for step in steps for batch in step.batches]).tolist()


def scale_changed_before_unscaling():
    """Returns the norms that an optimizer finds as a scaler's scale doubles, with own passes."""
    job = job_on("dp=1")
    model = elastic.parallelize(nn.Linear(1, 1, bias=False), job.mesh)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))
    scaler = torch.amp.GradScaler("strict", growth_interval=1)
    norms = []
    for step in job.steps(2, dataset=torch.ones(2, 1), global_batch=1, micro_batch=1):
        if step.index == 0:
            step.forward_backward(model, lambda output, _: output.sum(), scaler=scaler)
        else:
            scaler.scale(model(step.batches[0]).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        norms.append(optimizer.grad_norm)
    return norms


def gradient_beside_a_loss_of_nothing():
    """The second micro-batch weighs nothing, and its loss, NaN, uses the bias directly."""
    job = job_on("dp=1")
    model = elastic.parallelize(nn.Linear(1, 1), job.mesh)
    data = torch.tensor([[1.0], [0.0]])
    for step in job.steps(1, dataset=data, global_batch=2, micro_batch=1):
        with strict_device.recording() as record:
            step.forward_backward(model, lambda _, batch: model.bias.sum() / batch.sum(), torch.sum)
    return summary(record) | {"gradient": model.bias.grad.item()}


def weights_kept_for_a_trainer():
    """Returns the bytes that went to the host, and whether the weights came back."""
    model = nn.Linear(2, 2, device="strict")
    before = model.weight.clone()
    weights = WeightsCopy(model)
    with strict_device.recording() as record:
        weights.take()
        model.reset_parameters()
        weights.restore()
    return record.bytes("to_host"), torch.equal(model.weight, before)


def refusal_of_a_changed_buffer():
    """Returns a Trainer's refusal, and the checkpoints that it has written by then."""

    def change(module, _):
        if hasattr(module, "saved"):
            module.saved.add_(1)

    hook = nn.modules.module.register_module_forward_pre_hook(change)
    with hook, pytest.raises(elastic.TrainingError) as caught:
        trained("refused", save_strategy="steps", save_steps=1)
    return str(caught.value), [path.name for path in Path("refused").glob("checkpoint-*")]


class Recorder(TrainerCallback):
    """Records from the end of one steady step to the end of the next."""

    record = None
    prefetch_factors = None
    recording = contextlib.ExitStack()

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            gc.collect()
            iterators = [own for own in gc.get_objects() if type(own) is _LOADING]
            Recorder.prefetch_factors = [iterator._prefetch_factor for iterator in iterators]
            Recorder.record = self.recording.enter_context(strict_device.recording())
        if state.global_step == 3:
            self.recording.close()


def trained(name, *, pins=True, **settings):
    """Accelerate knows no such device, but runs a "CPU" job on the one that it is given."""
    job = elastic.init()
    model = tuning.llama()
    model.register_buffer("saved", torch.ones(3))
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(job.device)
    use_cpu = job.world_size > 1
    trainer = tuning.trainer_of(model, name, True, use_cpu=use_cpu, max_steps=6, **settings)
    trainer.args.dataloader_pin_memory = pins
    trainer.add_callback(Recorder)
    trainer.train()
    tuning.write_outcome(trainer, name)
    return summary(Recorder.record) | {
        "device": model.device.type,
        "prefetch_factors": Recorder.prefetch_factors,
    }
