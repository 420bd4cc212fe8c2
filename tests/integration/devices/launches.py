"""Trains on `sccl`, and returns what this rank has launched. It runs on the ranks."""

import contextlib
import itertools
import os
import threading
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import elastic
from elastic.frameworks.torch.distributed import vendor
from elastic.runtime import job
from elastic.runtime.grad import buckets
from elastic.runtime.recovery.context import AGENT_VARIABLE
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import Recipe
from tests.support import strict_device
from tests.support.cluster import DEADLINE
from tests.support.strict_device import sccl

_jobs = itertools.count()
_stores = []


def fresh_job(mesh, backend="sccl", device_id=None):
    """Starting ranks is dear, so these forget all their communicators and take the next mesh."""
    _stores.append(dist.distributed_c10d._get_default_store())
    rank, size = dist.get_rank(), dist.get_world_size()
    if job._job:
        job._job.mesh.world.close()
        job._job = None
    dist.destroy_process_group()
    vendor.shared_groups.clear()
    sccl.events.clear()
    store = dist.PrefixStore(f"launches-{next(_jobs)}", _stores[0])
    timeout = DEADLINE / 2
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    dist.group.WORLD.bound_device_id = device_id
    # So that even these models have several.
    buckets.BUCKET_ELEMENTS = 1000
    return elastic.init(mesh=mesh, timeout=timeout)


class SyncBatchNorm(nn.Module):
    """Meets the other ranks in backward, as torch's does, whose kernels the device lacks."""

    def forward(self, states):
        if states.requires_grad:
            states.register_hook(lambda _: dist.all_reduce(torch.ones(1, device="strict")))
        return states


def _model(*, is_tied, lacks_gradient, synchronizes):
    model = Recipe("own", {"layers": 4}).model()
    # Backward reaches it first. With a gradient for each parameter, buckets are sent early.
    del model.unused
    model.head.offset = nn.Parameter(torch.zeros(32))
    if not lacks_gradient:
        model.head.register_forward_pre_hook(lambda head, inputs: inputs[0] + head.offset)
    if is_tied:
        model.head.weight = model.words.weight
    if synchronizes:
        for block in model.blocks:
            block.norm = nn.Sequential(block.norm, SyncBatchNorm())
    return model


@contextlib.contextmanager
def _counting_staged():
    """Yields a list of the share of sharded buckets that are held whole, after each gradient."""
    shares = []
    add = buckets.Reducer.add

    def counted(reducer, index, gradient):
        add(reducer, index, gradient)
        if sharded := [bucket for bucket in reducer.buckets if bucket.shard_group]:
            shares.append(sum(bucket.staged is not None for bucket in sharded) / len(sharded))

    with mock.patch.object(buckets.Reducer, "add", counted):
        yield shares


# Without its agent, a job does not resume from the snapshots of the one before it.
@mock.patch.dict(os.environ, {AGENT_VARIABLE: ""})
def train(mesh, stage=None, *, how="parallelize", odd_rank=None, is_tied=False, **options):
    """`stage` None is a plain optimizer. `odd_rank` alone leaves one parameter out."""
    running = fresh_job(mesh, options.pop("backend", "sccl"))
    skips_layers = options.pop("skips_layers", False)
    model = _model(
        is_tied=is_tied,
        lacks_gradient=running.rank == odd_rank,
        synchronizes=options.pop("synchronizes", False),
    )
    if how == "parallelize":
        model = elastic.parallelize(model, running.mesh, plan=models.OWN_PLAN, **options)
    else:
        model = model.to(running.device)
    if skips_layers and running.mesh.data_rank:
        for block in model.blocks[1:3]:
            block.register_forward_hook(lambda _, inputs, __: inputs[0])
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    if stage:
        optimizer = elastic.ShardedOptimizer(model, optimizer, stage=stage, max_grad_norm=1)

    data = models.Sentences()
    loss = (models.ordinary_loss, models.tokens)
    starts = []
    records = []
    # Five micro-batches, so some ranks have a filler.
    sizes = {"global_batch": 9, "micro_batch": 2}
    state = {"model": model, "optimizer": optimizer}
    for step in running.steps(2, state, dataset=data, collate=models.pad, **sizes):
        starts.append(len(sccl.events))
        with strict_device.recording() as record, _counting_staged() as staged:
            step.forward_backward(model, *loss)
            optimizer.step()
        optimizer.zero_grad()
        records.append(record)
    running.evaluate(model, [data[i] for i in range(7)], *loss, micro_batch=2, collate=models.pad)
    folders = ["collectives", "frameworks/torch/distributed", "runtime/parallel/pipeline.py"]
    folders += ["frameworks/torch/parallel/comm.py", "frameworks/torch/parallel/fsdp.py"]
    return {
        "events": sccl.events,
        "before_steps": starts[0],
        "most_staged": max(staged, default=0),
        "waits": [
            repr(w) for folder in folders for w in records[-1].waits_from(f"elastic/{folder}")
        ],
    }


@mock.patch.dict(os.environ, {AGENT_VARIABLE: ""})
def attached_trainer(mesh):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    starts = []

    class Marker(TrainerCallback):
        def on_step_begin(self, *_, **__):
            starts.append(len(sccl.events))

    # Accelerate knows no such device, but runs a job for the CPU on the one that it is given.
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(fresh_job(mesh).device)
    trainer = Trainer(
        models.language_model("llama"),
        TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no"),
        train_dataset=[{"input_ids": [1, 2, n], "labels": [1, 2, n]} for n in range(40)],
    )
    elastic.attach(trainer, global_batch=16)
    trainer.add_callback(Marker)
    trainer.train()
    return {"events": sccl.events, "before_steps": starts[0]}


@mock.patch.dict(os.environ, {AGENT_VARIABLE: ""})
def bound_devices(mesh):
    """Returns those of the default group and of a new one, where the script has bound the first."""
    running = fresh_job(mesh, device_id=torch.device("strict", 0))
    alone = running.mesh.process_group("tp")
    return [str(group.bound_device_id) for group in (dist.group.WORLD, alone)]


def abort(mesh):
    """Rank 0 aborts from another thread, while it waits for the others in a collective."""
    train(mesh, stage=2)
    running = elastic.init()
    own = dist.new_group()
    dist.all_reduce(torch.ones(1, device="strict"), group=own)
    running.mesh.host_group().barrier()
    if running.rank:
        return None
    aborting = threading.Timer(0.1, running.mesh.abort, ["enough"])
    aborting.start()
    errors = []
    for group in (running.mesh.group(), running.mesh.group("tp"), running.mesh.host_group()):
        try:
            group.barrier()
        except RuntimeError as error:
            errors.append(str(error))
    aborting.join()
    running.mesh.world.close()
    return {"events": sccl.events, "errors": errors}
