"""Mixed precision, recomputation and compilation. With no mesh, plain torch in one process."""

import copy
import pickle
from functools import partial

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import elastic
from elastic.runtime.data.sampler import GlobalBatchSampler
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.cases import POINTS, refusal
from tests.integration.torch_jobs.training import Recipe, job_on

SIZES = {"global_batch": 6, "micro_batch": 2}


class Recomputing(models.Own):
    """As most scripts do it: around each block, in the model's own `forward`."""

    reentrant = None

    def forward(self, input_ids, attention_mask=None):
        states = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        for block in self.blocks:
            if self.reentrant is None:
                states = block(states)
            else:
                states = checkpoint(block, states, use_reentrant=self.reentrant)
        return self.head(states)


def _built(family, dropout, recompute):
    torch.manual_seed(0)
    if family == "own":
        model = Recomputing(dropout)
        model.reentrant = {"reentrant": True, "plain": False}.get(recompute)
        return model
    model = Recipe(family, {"attention_dropout": dropout}).model()
    if recompute in ("reentrant", "plain"):
        model.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    return model


def _on_mesh(model, job, wrapper, recompute, compile, backend):
    if compile == "before":
        model = torch.compile(model, backend=backend)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=False)
    else:
        plan = models.OWN_PLAN if hasattr(model, "blocks") else None
        elastic.parallelize(model, job.mesh, plan=plan, shard_parameters=wrapper == "fsdp")
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    for number, layer in enumerate(layers):
        if recompute == "wrapper":
            layers[number] = checkpoint_wrapper(layer)
        if compile == "layers":
            layer.compile(backend=backend)
    return torch.compile(model, backend=backend) if compile == "after" else model


def _backward_in_one_process(model, batches, loss_fn, scaler, autocast):
    total = sum(map(models.tokens, batches))
    mean = 0
    for batch in filter(models.tokens, batches):
        with autocast():
            if loss_fn:
                loss = loss_fn(model(batch["input_ids"], batch["attention_mask"]), batch)
            else:
                loss = model(**batch, use_cache=False).loss
        scaler.scale(loss := loss * (models.tokens(batch) / total)).backward()
        mean += loss.item()
    return mean


def _overflow_in_some_steps(model, now):
    """In one element of one weight, which most ranks do not hold."""

    def spoil(gradient):
        if now[0] in (1, 4):
            gradient = gradient.clone()
            local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
            local.view(-1)[0] = torch.inf
        return gradient

    for name, parameter in model.named_parameters():
        if name.endswith("layers.1.mlp.down_proj.weight") and now[1]:
            parameter.register_hook(spoil)


def trained(
    mesh,
    family="llama",
    steps=3,
    *,
    optimizer="sharded",
    wrapper=None,
    dtype=None,
    scale=None,
    overflows=False,
    dropout=0.0,
    recompute=None,
    compile=None,
    backend="aot_eager",
):
    """The losses and the scales. On a mesh, the state is saved as `end`."""
    job = mesh and job_on(mesh)
    model = _built(family, dropout, recompute)
    if job:
        if compile:
            torch.compiler.reset()
        model = _on_mesh(model, job, wrapper, recompute, compile, backend)
    fused = {"fused": True} if optimizer == "fused" else {}
    chosen = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, **fused)
    if job and optimizer in ("sharded", "unscaled first"):
        chosen = elastic.ShardedOptimizer(model, chosen, max_grad_norm=1)
    scaler = torch.amp.GradScaler("cpu", scale or 1, growth_interval=2, enabled=bool(scale))
    autocast = partial(torch.autocast, "cpu", dtype and getattr(torch, dtype), enabled=bool(dtype))
    loss = (models.ordinary_loss, models.tokens) if family == "own" else (None,)
    data = models.Sentences()
    losses = []
    scales = []
    now = [0, overflows and (not job or job.rank == job.world_size - 1)]
    _overflow_in_some_steps(model, now)
    for step in (
        job.steps(steps, dataset=data, collate=models.pad, **SIZES) if job else range(steps)
    ):
        if job:
            with autocast():
                losses.append(step.forward_backward(model, *loss, scaler=scaler).item())
        else:
            samples = [
                data[index]
                for index in GlobalBatchSampler(len(data), *SIZES.values()).samples(step)
            ]
            batches = [models.pad(samples[at : at + 2]) for at in range(0, len(samples), 2)]
            losses.append(_backward_in_one_process(model, batches, loss[0], scaler, autocast))
        if optimizer == "unscaled first" or (not job and optimizer == "sharded"):
            scaler.unscale_(chosen)
            if not job:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(chosen)
        scaler.update()
        chosen.zero_grad()
        scales.append(scaler.get_scale())
        now[0] += 1
    if not job:
        return {"losses": losses, "scales": scales}, model.state_dict()
    elastic.checkpoint.save({"model": model, "scaler": scaler}, "end")
    return {"losses": losses, "scales": scales}


def squared(output, batch):
    return output.square().mean()


def with_a_huge_scale(mesh):
    """The norm, with no scaler and with one under which its square overflows."""
    job = job_on(mesh)
    model = nn.Linear(4, 4)
    norms = []
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0))
    for enabled in (False, True):
        scaler = torch.amp.GradScaler("cpu", 2.0**80, enabled=enabled)
        (step,) = job.steps(1, dataset=POINTS.float(), **SIZES)
        step.forward_backward(model, squared, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        norms.append(optimizer.grad_norm)
    copies = copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))
    return norms, [each.get_scale() for each in (scaler, *copies)]


def mistakes(mesh):
    job = job_on(mesh)
    model = nn.Linear(4, 4)
    scaler = torch.amp.GradScaler("cpu")
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))
    (step,) = job.steps(1, dataset=POINTS.float(), **SIZES)
    step.forward_backward(model, lambda *given: scaler.scale(squared(*given)))
    return refusal(scaler.step, optimizer), refusal(step.forward_backward, model, squared, scaler=2)
