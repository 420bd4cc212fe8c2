"""What scripts do with gradients. With no mesh, each is plain torch in one process."""

import copy
import math
import threading
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import elastic
from elastic.runtime import barrier
from tests.integration.torch_jobs.cases import flat, refusal
from tests.integration.torch_jobs.training import job_on

POINTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
PLAN = {"0.0": "column:2", "0.2": "row", "*": "layer"}


class Halves(nn.Module):
    def forward(self, both):
        first, second = both.chunk(2, -1)
        return first * second.tanh()


class Training:
    def __init__(self, mesh, sharded=False, kind=torch.optim.SGD, dtype=torch.float64, **options):
        self.job = job_on(mesh) if mesh else None
        self.rank = self.job.rank if mesh else 0
        torch.manual_seed(0)
        first = nn.Sequential(nn.Linear(4, 12), Halves(), nn.Linear(6, 4))
        self.model = nn.Sequential(first, nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))).to(dtype)
        self.points = POINTS.to(dtype)
        if mesh:
            elastic.parallelize(self.model, self.job.mesh, plan=PLAN, **options)
        self.inner = kind(self.model.parameters(), lr=0.1, momentum=0.5)
        self.optimizer = self.inner
        if mesh and sharded:
            self.optimizer = elastic.ShardedOptimizer(self.model, self.inner)

    def loss(self, output, _=None):
        return (output - 3).square().mean()

    def passes(self, steps=3):
        """Yields after each step's forward and backward passes."""
        if not self.job:
            for points in self.points.split(8)[:steps]:
                self.loss(self.model(points)).backward()
                yield
            return
        sizes = {"global_batch": 8, "micro_batch": 2, "shuffle": False}
        for step in self.job.steps(steps, dataset=self.points, **sizes):
            step.forward_backward(self.model, self.loss)
            yield

    def own_backward(self, points):
        mesh = self.job.mesh if self.job else None
        own = points[mesh.data_rank :: mesh.data_size] if mesh else points
        self.loss(self.model(own)).backward()

    def weights(self):
        state = self.job.full_state_dict(self.model) if self.job else self.model.state_dict()
        return flat(state.values())

    @property
    def gradients(self):
        return [parameter.grad for parameter in self.model.parameters()]


def _assign(run, change):
    for parameter in run.model.parameters():
        parameter.grad = change(parameter.grad)
    return clip_grad_norm_(run.model.parameters(), 0.5)


def _assign_data(run):
    for gradient in run.gradients:
        gradient.data = gradient.data.clamp(-0.1, 0.1)


def _clip_by_hand(run):
    total = torch.zeros((), dtype=torch.float64)
    for gradient in run.gradients:
        total += gradient.detach().square().sum()
    for gradient in run.gradients:
        gradient.div_(total.sqrt().clamp(min=1))
    return total


def _clamp_and_clip(run):
    clip_grad_value_(run.model.parameters(), 0.3)
    return clip_grad_norm_(run.model.parameters(), 0.5)


def _after_the_step(run):
    run.optimizer.step()
    norm = clip_grad_norm_(run.model.parameters(), math.inf)
    run.inner.zero_grad()
    return norm


def _log_each_norm(run):
    norms = [gradient.norm() for gradient in run.gradients]
    print(*(f"{norm:.3f}" for norm in norms), run.gradients[0].norm().item())
    run.optimizer.step()
    print([norm.item() for norm in norms], [float(gradient.norm()) for gradient in run.gradients])
    run.inner.zero_grad()


def _normalise_each(run):
    for gradient, norm in [(gradient, gradient.norm()) for gradient in run.gradients]:
        gradient.div_(norm + 1e-3)


HABITS = {
    "log each norm": _log_each_norm,
    "normalise each": _normalise_each,
    "clip": lambda run: clip_grad_norm_(run.model.parameters(), 0.5),
    "clip with foreach": lambda run: clip_grad_norm_(run.model.parameters(), 0.5, foreach=True),
    "clip the groups": lambda run: clip_grad_norm_(run.optimizer.param_groups[0]["params"], 0.5),
    "clip by order 3": lambda run: clip_grad_norm_(run.model.parameters(), 0.5, 3),
    "clip by the largest": lambda run: clip_grad_norm_(run.model.parameters(), 0.1, math.inf),
    "clip by hand": _clip_by_hand,
    "clamp and clip": _clamp_and_clip,
    "add up items": lambda run: sum(grad.data.norm(2).item() ** 2 for grad in run.gradients),
    "stack maxima": lambda run: torch.stack([grad.abs().max() for grad in run.gradients]).max(),
    "look for NaN": lambda run: any(grad.isnan().any() for grad in run.gradients),
    "assign a quotient": lambda run: _assign(run, lambda grad: grad / 4),
    "assign a clamp": lambda run: _assign(run, lambda grad: grad.clamp(max=-0.1)),
    "assign zeros": lambda run: _assign(run, torch.zeros_like),
    "assign data": _assign_data,
    "norm after the step": _after_the_step,
}


def with_each_habit(mesh, sharded, names, **options):
    """By habit, what it returns in each step, and then the weights."""
    found = {}
    for name in names:
        run = Training(mesh, sharded, **options)
        found[name] = []
        for _ in run.passes(steps=2):
            found[name].append(float(HABITS[name](run) or 0))
            run.optimizer.step()
            run.model.zero_grad()
        found[name] += run.weights()
    return found


def norms_on_rank_0(mesh, sharded, **options):
    """Before and after clipping, and after a backward pass of the script's own."""
    run = Training(mesh, sharded, **options)
    weight = run.model[0][0].weight
    norms = []
    for _ in run.passes(steps=1):
        norms += [weight.grad.norm().item()] if run.rank == 0 else []
        clip_grad_norm_(run.model.parameters(), 0.5)
        norms += [weight.grad.detach().norm().item()] if run.rank == 0 else []
        run.optimizer.step()
        run.optimizer.zero_grad()
    run.own_backward(run.points)
    norms += [weight.grad.norm().item()] if run.rank == 0 else []
    return norms


def norm_as_under_fsdp(mesh):
    run = Training(mesh, shard_parameters=True)
    for _ in run.passes(steps=1):
        norm = clip_grad_norm_(run.model.parameters(), 0.5)
    return f"{norm.full_tensor() if mesh else norm:.8f}", f"{norm:.8f}"


def clipped_after_accumulating(mesh, stage):
    run = Training(mesh)
    if mesh:
        run.optimizer = elastic.ShardedOptimizer(run.model, run.inner, stage=stage)
    norms = []
    for _ in range(2):
        for points in run.points.split(8):
            run.own_backward(points)
            run.model[1][0].weight.grad.mul_(0.5)
            run.model[1][1].bias.grad = None
        norms.append(clip_grad_norm_(run.model.parameters(), 0.5).item())
        run.optimizer.step()
        run.optimizer.zero_grad()
    return norms + run.weights()


def _scale_by_a_local_total(run):
    norm = math.hypot(*(gradient.norm() for gradient in run.gradients))
    run.gradients[0].div_(norm)


def _clip_on_rank_0(run):
    if run.rank == 0:
        clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()


def _use_an_earlier_gradient(run):
    earlier = run.gradients[0]
    run.own_backward(run.points)
    earlier.zero_()


def _use_a_stale_copy(run):
    doubled = run.gradients[0] * 2
    run.gradients[0].zero_()
    doubled.norm()


def _sum_over_the_stages(run):
    squares = torch.nn.utils.get_total_norm(run.gradients) ** 2
    torch.distributed.all_reduce(squares, group=run.job.mesh.process_group("pp"))


def _sum_items_over_the_stages(run):
    squares = sum(gradient.norm().item() ** 2 for gradient in run.gradients)
    run.job.mesh.group("pp").all_reduce(torch.tensor([squares]))


def _step_by(total_of):
    def step_unless_large(run):
        clip_grad_norm_(run.model.parameters(), 1e3)
        if total_of([gradient.norm() for gradient in run.gradients]) < 1e3:
            run.optimizer.step()

    return step_unless_large


def _update_by_hypot(update):
    @torch.no_grad()
    def step(run):
        norm = math.hypot(*(gradient.norm().item() for gradient in run.gradients))
        for parameter in run.model.parameters():
            update(parameter, 0.1 / norm)

    return step


def _subtract(parameter, rate):
    parameter -= rate * parameter.grad


def _assign_difference(parameter, rate):
    parameter.data = parameter.data - rate * parameter.grad


def _add_with_alpha(parameter, rate):
    parameter.data.add_(parameter.grad, alpha=-rate)


@torch.no_grad()
def _update_by_hand(run):
    norm = sum(gradient.norm().item() ** 2 for gradient in run.gradients) ** 0.5
    for parameter in run.model.parameters():
        _subtract(parameter, 0.1 / norm)
    print([gradient.norm().item() for gradient in run.gradients])


def updated_by_hand(mesh):
    run = Training(mesh)
    for _ in run.passes():
        _update_by_hand(run)
        run.model.zero_grad()
    return run.weights()


MISTAKES = {
    "step by subtracting": _update_by_hypot(_subtract),
    "step by assigning": _update_by_hypot(_assign_difference),
    "step by alpha": _update_by_hypot(_add_with_alpha),
    "sum over the stages": _sum_over_the_stages,
    "sum items over the stages": _sum_items_over_the_stages,
    "step by floats": _step_by(lambda norms: np.sqrt(sum(float(norm) ** 2 for norm in norms))),
    "step by hypot": _step_by(lambda norms: math.hypot(*(norm.item() for norm in norms))),
    "step by a list": _step_by(lambda norms: sum(torch.stack(norms).tolist())),
    "step by a new tensor": _step_by(lambda norms: torch.tensor(norms).norm()),
    "step by the largest": _step_by(max),
    "step by a selection": _step_by(lambda norms: sum(norm.item() for norm in norms[1:])),
    "index": lambda run: run.gradients[0][0],
    "clone": lambda run: run.gradients[0].clone(),
    "numpy": lambda run: run.gradients[0].numpy(),
    "add noise": lambda run: run.gradients[0].add_(torch.ones(12, 4)),
    "update by hand": lambda run: run.model[0][0].weight.data.sub_(run.gradients[0]),
    "signed sum": lambda run: run.gradients[0].sum(),
    "norm of rows": lambda run: run.gradients[0].norm(dim=1),
    "inner state": lambda run: run.inner.state_dict(),
    "earlier gradient": _use_an_earlier_gradient,
    "stale copy": _use_a_stale_copy,
    "clip on rank 0": _clip_on_rank_0,
    "largest on rank 0": lambda run: run.rank or run.gradients[0].abs().max(),
    "total on rank 0": lambda run: run.rank or clip_grad_norm_(run.model.parameters(), math.inf),
    "selection": lambda run: clip_grad_norm_(list(run.model.parameters())[:2], 0.5),  # per rank
    "local total": _scale_by_a_local_total,
}


def mistake(mesh, sharded, name):
    """The message, and whether the weights are as they were."""
    run = Training(mesh, sharded)
    before = run.weights()
    for _ in run.passes(steps=1):
        with mock.patch.object(barrier, "DEADLINE_SECONDS", 0.2):
            message = refusal(MISTAKES[name], run)
    return message, run.weights() == before


def skipping_if_one_has_nan(mesh):
    """Only the first stage has one. Returns the refusal."""
    run = Training(mesh)
    if run.rank == 0:
        run.model[0][0].bias.register_hook(lambda gradient: gradient * math.nan)
    for _ in run.passes(steps=1):
        if not any(gradient.isnan().any() for gradient in run.gradients):
            return refusal(run.optimizer.step)
    return None


def clipped_behind_a_frozen_stage(mesh, sharded):
    run = Training(mesh, sharded)
    if run.rank == 0:
        run.model[0].requires_grad_(False)
    norms = []
    for _ in run.passes():
        norms.append(clip_grad_norm_(run.model.parameters(), 0.5).item())
        norms.append(clip_grad_norm_(run.model.parameters(), 0.1, math.inf).item())
        run.optimizer.step()
        run.optimizer.zero_grad()
    return norms


def summed_behind_a_frozen_stage(mesh):
    run = Training(mesh)
    if run.rank == 0:
        run.model[0].requires_grad_(False)
    for _ in run.passes(steps=1):
        message = refusal(sum, (own.norm() ** 2 for own in run.gradients if own is not None))
    return message


def _mask_biases(parameter):
    if parameter.grad is not None:
        parameter.grad.mul_(0 if parameter.ndim == 1 else 1)


AFTER_ACCUMULATION = {
    "mask": _mask_biases,
    "clamp": lambda parameter: parameter.grad.data.clamp_(-100, 100),
    "halve": lambda parameter: setattr(parameter, "grad", parameter.grad / 2),
}


def with_hooks_after_accumulation(mesh, sharded, name, **options):
    """They come after the first step. Returns the weights, or the refusal."""
    run = Training(mesh, sharded, **options)

    def hook(parameter):
        AFTER_ACCUMULATION[name](parameter)

    def train():
        for index, _ in enumerate(run.passes()):
            run.optimizer.step()
            run.optimizer.zero_grad()
            for parameter in run.model.parameters() if index == 0 else ():
                parameter.register_post_accumulate_grad_hook(hook)

    return refusal(train) or run.weights()


def placeholder_in_use(mesh):
    """The most bytes of storage that one has, after what scripts do with a model in passing."""
    run = Training(mesh, sharded=True)
    for _ in run.passes(steps=1):
        assert copy.deepcopy(run.model)[0][0].weight.grad is None
        run.model.double().cpu().share_memory()
        assert run.gradients[0].shape == (12, 4) and "0.0.weight" in f"{run.gradients[0]}"
    return max(gradient.untyped_storage().nbytes() for gradient in run.gradients)


def after_a_caught_exception(mesh, sharded, where, *, discards):
    """A pass fails between two that do not. Returns the weights, or the refusal."""
    run = Training(mesh, sharded)

    def fail(_):
        raise OverflowError

    def train():
        run.own_backward(run.points[:8])
        loss = run.loss(run.model(run.points[8:]))
        hook = (loss if where == "loss" else run.model[0][0].weight).register_hook(fail)
        try:
            loss.backward()
        except OverflowError:
            if discards:
                run.model.zero_grad()
        hook.remove()
        run.own_backward(run.points[8:16])
        run.optimizer.step()

    return refusal(train) or run.weights()


def with_bfloat16_weights_set_through_data(mesh):
    run = Training(mesh, sharded=True, dtype=torch.bfloat16)
    for _ in run.passes(steps=2):
        for gradient in run.gradients:
            gradient.zero_()
        run.optimizer.step()
        stepped = set(run.weights())
        for parameter in run.model.parameters():
            parameter.data.fill_(4)
    return sorted(stepped)


def channels_last_with_a_fused_step(mesh, sharded):
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    model = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    if job:
        elastic.parallelize(model, job.mesh)
        optimizer = elastic.ShardedOptimizer(model, optimizer) if sharded else optimizer
    for images in POINTS.view(2, 8, 2, 2, 2):
        model(images[job.rank :: job.world_size] if job else images).sin().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model.parameters())


def with_hooks_beside_a_wrapper(mesh, wrapper, sharded):
    """Two steps of three micro-batches add up, so that on two ranks each has a padding one."""
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)).double()
    if wrapper == "FSDP2":
        fully_shard(model[0], mesh=job.mesh.device_mesh["sharding"])
        fully_shard(model, mesh=job.mesh.device_mesh["sharding"])
    wrapped = DistributedDataParallel(model) if wrapper == "DDP" else model
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.3, 0.3) + 0.01)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if sharded:
        optimizer = elastic.ShardedOptimizer(wrapped, optimizer)

    def loss_of(output, _=None):
        return (output - 1).square().mean()

    if job:
        for step in job.steps(2, dataset=POINTS, global_batch=6, micro_batch=2, shuffle=False):
            step.forward_backward(wrapped, loss_of)
    else:
        for points in POINTS[:12].split(2):
            (loss_of(model(points)) / 3).backward()
    optimizer.step()
    return flat(model.parameters())


def with_a_temperature(mesh, steps, save=None, load=None):
    """One ShardedOptimizer has the model's parameters, and one that only the loss knows."""
    run = Training(mesh)
    temperature = nn.Parameter(torch.ones(2, dtype=torch.float64))
    run.loss = lambda output, _=None: (output * temperature - 3).square().mean()
    everything = [*run.model.parameters(), temperature]
    optimizer = torch.optim.Adam(everything, 0.1)
    if mesh:
        optimizer = elastic.ShardedOptimizer(run.model, optimizer, max_grad_norm=0.5)
    state = {"model": run.model, "temperature": temperature, "optimizer": optimizer}
    if load:
        elastic.checkpoint.load(load, into=state)
    for _ in range(steps):
        for _ in run.passes(steps=1):
            if not mesh:
                clip_grad_norm_(everything, 0.5)
            optimizer.step()
            optimizer.zero_grad()
    if save:
        elastic.checkpoint.save(state, save)
    return run.weights() + temperature.tolist()


def with_a_sparse_table(mesh, sharded, steps):
    """On a mesh, each step goes through a checkpoint and new objects."""
    job = mesh and job_on(mesh)
    for index in range(steps):
        if job or not index:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1)).double()
            if job:
                elastic.parallelize(model, job.mesh)
            lazy = torch.optim.SparseAdam(model[0].parameters(), 0.1)
            optimizers = [lazy, torch.optim.Adam(model[1].parameters(), 0.1)]
            if sharded:
                optimizers = [elastic.ShardedOptimizer(model, optimizers)]
            state = {"model": model, "optimizers": optimizers}
        if job and index:
            elastic.checkpoint.load(f"{sharded}-{index - 1}", into=state)
        rows = torch.arange(4) + 2 * index
        model(rows[job.rank :: job.world_size] if job else rows).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if job:
            elastic.checkpoint.save(state, f"{sharded}-{index}")
    return flat(model.parameters())


class ClipsInsideItsStep(torch.optim.SGD):
    def step(self):
        clip_grad_norm_(self.param_groups[0]["params"], 0.5)
        super().step()


def with_an_optimizer_that_clips(mesh, sharded):
    def train():
        runs.append(Training(mesh, sharded, ClipsInsideItsStep))
        for _ in runs[0].passes():
            runs[0].optimizer.step()
            runs[0].optimizer.zero_grad()

    runs = []
    return refusal(train) or runs[0].weights()


class CannotBeCopied(torch.optim.SGD):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lock = threading.Lock()


def with_an_untried_optimizer(mesh, sharded, elementwise):
    run = Training(mesh, kind=CannotBeCopied)

    def train():
        if sharded:
            run.optimizer = elastic.ShardedOptimizer(run.model, run.inner, elementwise=elementwise)
        else:
            run.inner.elementwise = elementwise
        for _ in run.passes():
            run.optimizer.step()
            run.optimizer.zero_grad()

    return refusal(train) or run.weights()


def compiled_beside_gradients(mesh):
    """The compiler looks at each parameter's `grad`, which still has the last step's."""
    run = Training(mesh, sharded=True)
    for _ in run.passes(steps=1):
        run.optimizer.step()
    compiled = torch.compile(run.model, backend="eager") if mesh else run.model
    with torch.no_grad():
        return flat([compiled(POINTS)])


def copied_and_cast_beside_gradients(mesh):
    run = Training(mesh)
    for _ in run.passes(steps=1):
        run.optimizer.step()
    copied = copy.deepcopy(run.model)
    run.model.float()
    return flat([*copied.parameters(), *run.gradients])
