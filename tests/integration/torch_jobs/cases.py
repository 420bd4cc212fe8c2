"""What each rank runs in the tests that are not a plain training."""

import copy
import os
import random
import weakref

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import elastic
from elastic.frameworks.torch.state.tensors import local_of
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import Recipe, job_on, state_on, steps_of


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except elastic.TrainingError as error:
        return str(error)


def flat(tensors):
    whole = (
        tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors
    )
    return torch.cat([tensor.detach().double().flatten() for tensor in whole]).tolist()


def groups(spec):
    mesh = job_on(spec).mesh
    sums = {}
    for axes in (("tp",), ("pp",), ("pp", "tp"), ("dp",), ()):
        ours = torch.tensor([2**mesh.rank])
        theirs = torch.tensor([2**mesh.rank])
        mesh.group(*axes).all_reduce(ours)
        dist.all_reduce(theirs, group=mesh.process_group(*axes))
        sums["+".join(axes)] = [int(ours), int(theirs)]
    along = torch.tensor([2**mesh.rank])
    dist.all_reduce(along, group=mesh.device_mesh["pp"].get_group())
    return sums, int(along), mesh.previous_stage, mesh.next_stage


class Branching(nn.Module):
    """Few samples take the side branch, and none takes the unused one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 40)
        self.side = nn.Linear(40, 40)
        self.unused = nn.Linear(4, 4)
        self.last = nn.Linear(40, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, points):
        hidden = self.first(points).tanh()
        return self.gain * self.last(self.side(hidden) if (points[:, 0] > 1.2).any() else hidden)


POINTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def regression(mesh, wrapper, optimizer, loop, kind="AdamW", **options):
    """Each step has two rounds of eight points. With no mesh, it is plain torch."""
    job = mesh and job_on(mesh)
    torch.manual_seed(job.rank if job and wrapper != "fsdp" else 0)
    model = Branching() if wrapper != "fsdp" else nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1))
    model = plain = model.double()
    if job and wrapper == "parallelize":
        elastic.parallelize(model, job.mesh)
    elif job and wrapper == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    elif job and wrapper == "fsdp":
        fully_shard(model)
    chosen = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **options)
    if job and optimizer != "plain":
        chosen = elastic.ShardedOptimizer(model, chosen, stage=optimizer)

    def loss_of(output, points):
        return (output[:, 0] - points.sum(1)).square().mean()

    sizes = {"global_batch": 8, "micro_batch": 2, "shuffle": False}
    steps = job and job.steps(8, dataset=POINTS, **sizes)
    for index, points in enumerate(POINTS.split(8)):
        if job and loop == "ours":
            next(steps).forward_backward(model, loss_of)
        else:
            own = points.split(2)[job.rank :: job.world_size] if job else points.split(2)
            for part in own:
                (loss_of(model(part), part) / len(own)).backward()
        if index % 2:
            chosen.step()
            model.zero_grad()
    return flat(plain.parameters())


def one_matrix(mesh, save):
    """With more ranks than parameters."""
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    model = nn.Linear(4, 4).double()
    optimizers = [torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias])]
    optimizers = [elastic.ShardedOptimizer(model, optimizers)] if job else optimizers
    state = {"model": model, "optimizers": optimizers}
    if job and os.path.exists(save):
        elastic.checkpoint.load(save, into=state)
    for _ in range(3 if job else 6):
        model(POINTS).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if job:
        elastic.checkpoint.save(state, save)
    muon = optimizers[0].optimizers[0] if job else optimizers[0]
    return flat(model.parameters()), len(muon.state)


def with_master_weights(mesh, steps, save, **options):
    """Each update is far too small for bfloat16 to hold."""
    job = job_on(mesh)
    model = nn.Linear(40, 2, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    elastic.parallelize(model, job.mesh, **options)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=2**-12))
    state = {"model": model, "optimizer": optimizer}
    if os.path.exists(save):
        elastic.checkpoint.load(save, into=state)
    for _ in range(steps):
        model(torch.ones(40, dtype=torch.bfloat16)).sum().backward()
        optimizer.step()
    elastic.checkpoint.save(state, save)
    before = set(flat(model.parameters()))
    with torch.no_grad():
        model.weight.fill_(4)
    model(torch.ones(40, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    return [*before], [*set(flat(model.parameters()))]


def with_one_infinite_gradient(mesh):
    recipe = Recipe(steps=2)
    model, optimizer, _ = state_on(mesh, recipe).values()
    found = []
    for step in steps_of(recipe):
        before = [local_of(parameter).clone() for parameter in model.parameters()]
        hooks = []
        if step.index == 0 and dist.get_rank() == dist.get_world_size() - 1:
            hooks.append(model.model.norm.weight.register_hook(lambda gradient: gradient / 0))
        step.forward_backward(model)
        optimizer.step()
        [hook.remove() for hook in hooks]
        kept = all(map(torch.equal, before, map(local_of, model.parameters())))
        found.append([bool(np.isfinite(optimizer.grad_norm)), kept])
    return found


def held_elements(mesh, stage):
    """The state's share of the whole, and the most of the gradients that ever waited."""
    recipe = Recipe(settings={"num_hidden_layers": 8}, steps=1)
    model, optimizer, _ = state_on(mesh, recipe, stage).values()
    total = sum(parameter.numel() for parameter in model.parameters())
    waiting = []

    def count(_):
        staged = [bucket.staged for bucket in optimizer.sharded_grads.reducer.buckets]
        gradients = [parameter.grad for parameter in model.parameters()]
        held = [tensor for tensor in (*staged, *gradients) if tensor is not None]
        waiting.append(sum(tensor.numel() for tensor in held))

    for parameter in model.parameters():
        parameter.register_hook(count)
    for step in steps_of(recipe):
        step.forward_backward(model)
        optimizer.step()
    state = sum(moments["exp_avg"].numel() for moments in optimizer.optimizers[0].state.values())
    return state / total, max(waiting) / total


def through_its_own_state_dict(mesh):
    recipe = Recipe(dtype="bfloat16", steps=4)
    found = []
    saved = None
    for resumes in (False, True):
        state = state_on(mesh, recipe)
        for name, value in saved.items() if resumes else ():
            state[name].load_state_dict(value)
        for step in list(steps_of(recipe))[2 * resumes :]:
            step.forward_backward(state["model"])
            state["optimizer"].step()
            state["scheduler"].step()
            if step.index == 1:
                saved = copy.deepcopy({name: part.state_dict() for name, part in state.items()})
        found.append(flat(state["model"].parameters()))
    return found[0] == found[1]


class Noisy(models.Sentences):
    def __getitem__(self, index):
        words, counts = super().__getitem__(index)
        noise = random.randrange(9) + np.random.randint(9) + torch.randint(9, ())
        return (words + noise) % models.VOCABULARY, counts


def with_dropout(mesh, loaders=0):
    recipe = Recipe("own", {"dropout": 0.3}, "float64")
    model, optimizer, _ = state_on(mesh, recipe).values()
    before = torch.get_rng_state()
    losses = []
    sizes = {"global_batch": 9, "micro_batch": 2, "loaders": loaders}
    for step in elastic.init().steps(3, dataset=Noisy(), collate=models.pad, **sizes):
        losses.append(step.forward_backward(model, *recipe.loss).item())
        optimizer.step()
    return losses, torch.equal(before, torch.get_rng_state())


def dropout_masks(mesh):
    """Of each layer: inside the tensor-parallel region, and after it."""
    recipe = Recipe("own", {"dropout": 0.5}, global_batch=2, steps=1)
    model = state_on(mesh, recipe)["model"]
    masks = {"inner": [], "outer": []}
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            seen = masks[name.rpartition(".")[2].removesuffix("_dropout")]
            module.register_forward_hook(
                lambda _, __, out, seen=seen: seen.append(str((out == 0).flatten()[:64].tolist()))
            )
    next(steps_of(recipe)).forward_backward(model, *recipe.loss)
    return masks


def recomputed_gradients_agree(mesh):
    norms = []
    for recomputes in (False, True):
        recipe = Recipe(settings={"attention_dropout": 0.5}, steps=1, recomputes=recomputes)
        model, optimizer, _ = state_on(mesh, recipe).values()
        next(steps_of(recipe)).forward_backward(model)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    return norms


def batches_counted(mesh):
    job = job_on(mesh)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double()
    for step in job.steps(1, dataset=POINTS, global_batch=12, micro_batch=4):
        step.forward_backward(model, lambda output, _: output.square().mean())
    return int(model[1].num_batches_tracked), bool(model[1].running_mean.any())


def most_activations_alive(mesh):
    recipe = Recipe(global_batch=8, micro_batch=1, steps=1)
    model = state_on(mesh, recipe)["model"]
    alive = []
    most = []

    def count(_, arguments, output):
        alive.append(weakref.ref(output.untyped_storage()))
        most.append(sum(reference() is not None for reference in alive))

    [layer for layer in model.model.layers if hasattr(layer, "mlp")][-1].register_forward_hook(
        count
    )
    next(steps_of(recipe)).forward_backward(model)
    return max(most)


def from_meta(mesh, family, save, **options):
    """Returns the share of the weights that this rank holds, and a loss."""
    job = job_on(mesh)
    recipe = Recipe(family, steps=1)
    with torch.device("meta"):
        model = recipe.model(seed=job.rank)
    whole = sum(parameter.numel() for parameter in model.parameters())
    elastic.parallelize(
        model, job.mesh, plan=models.OWN_PLAN if family == "own" else None, **options
    )
    elastic.checkpoint.save({"model": model}, save)
    held = sum(local_of(parameter).numel() for parameter in model.parameters())
    return held / whole, next(steps_of(recipe)).forward_backward(model, *recipe.loss).item()


def logits_of(mesh):
    model = state_on(mesh, Recipe())["model"] if mesh else Recipe().model()
    with torch.no_grad():
        return flat([model(torch.arange(7)[None]).logits])


def experts_with_capacity(mesh, capacity):
    """Each of four tokens wants expert 3 first, and then the expert of its own number."""
    job = job_on(mesh)
    model = nn.ModuleDict({"experts": models.Experts()})
    with torch.no_grad():
        model.experts.weight.copy_(torch.eye(32) * 10.0 ** torch.arange(4)[:, None, None])
    elastic.parallelize(model, job.mesh, plan={"experts": "experts"}, expert_capacity=capacity)
    chosen = torch.tensor([[3, 0], [3, 1], [3, 2], [3, 0]])
    return model.experts(torch.ones(4, 32), chosen, torch.ones(4, 2))[:, 0].tolist()


class Skipping(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

    def forward(self, points):
        for layer in self.layers:
            points = points + layer(points)
        return points


def with_a_path_around_the_layers(mesh, depth):
    """This rank's gradients. With no mesh, it is plain torch."""
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    model = Skipping(depth).double()
    if job:
        elastic.parallelize(model, job.mesh, plan={"layers.*": "layer"})
        steps = job.steps(1, dataset=POINTS[:2], global_batch=2, micro_batch=2)
        next(steps).forward_backward(model, lambda output, _: output.mean())
    else:
        model(POINTS[:2]).mean().backward()
    return flat(parameter.grad for parameter in model.parameters())
