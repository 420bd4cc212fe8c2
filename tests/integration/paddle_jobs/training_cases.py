"""What each rank runs in the tests of training. With no mesh, each is plain Paddle."""

import copy
import gc
import os
import random
import sys
import warnings
import weakref
from collections import defaultdict
from unittest import mock

import numpy as np
import paddle
import psutil
from paddle import nn, optimizer
from paddle.amp.grad_scaler import OptimizerState
from paddle.distributed.fleet.utils import recompute

import elastic
from elastic.collectives.errors import CollectiveError
from elastic.frameworks.paddle.state.tensors import local_tensor
from elastic.runtime import job
from elastic.runtime.grad import buckets
from tests.support.cluster import DEADLINE

POINTS = np.random.default_rng(0).normal(size=(64, 4))


def job_on(mesh):
    """Starting ranks is dear, so these take one mesh after another."""
    if job._job:
        job._job.mesh.world.close()
        job._job = None
    # So that even these models have several.
    buckets.BUCKET_ELEMENTS = 300
    return elastic.init(mesh=mesh, framework="paddle", timeout=DEADLINE)


def flat(tensors):
    return np.concatenate([tensor.astype("float64").numpy().ravel() for tensor in tensors]).tolist()


def in_doubles(make, seed=0):
    paddle.seed(seed)
    paddle.set_default_dtype("float64")
    try:
        return make()
    finally:
        paddle.set_default_dtype("float32")


class Branching(nn.Layer):
    """Few samples take the side branch, and none takes the unused one."""

    def __init__(self, recomputes=False):
        super().__init__()
        self.first = nn.Linear(4, 40)
        self.side = nn.Linear(40, 40)
        self.unused = nn.Linear(4, 4)
        self.middle = nn.Linear(40, 40)
        self.last = nn.Linear(40, 1)
        self.recomputes = recomputes
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(1.0))

    def forward(self, points):
        hidden = self.first(points).tanh()
        if self.recomputes:
            hidden = recompute(self.middle, hidden, preserve_rng_state=False)
        else:
            hidden = self.middle(hidden)
        return self.gain * self.last(self.side(hidden) if (points[:, 0] > 1.2).any() else hidden)


def loss_of(output, points):
    return (output.sum(1) - points.sum(1)).square().mean()


def filtered(model):
    decays = {
        parameter.name for name, parameter in model.named_parameters() if name.endswith("weight")
    }
    return optimizer.AdamW(
        0.01,
        parameters=model.parameters(),
        weight_decay=0.5,
        apply_decay_param_fun=decays.__contains__,
    )


def filtered_by_identity(model):
    spared = {model.first.weight, model.last.bias}
    rule = {"exclude_from_weight_decay_fn": spared.__contains__}
    groups = [{"params": model.parameters()[:3]}, {"params": model.parameters()[3:]}]
    return optimizer.Lamb(0.1, 0.5, parameters=groups, **rule)


def grouped(model):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    groups = [
        {"params": matrices, "grad_clip": nn.ClipGradByGlobalNorm(0.5)},
        {"params": others, "weight_decay": 0.0, "learning_rate": 0.3, "beta1": 0.5},
    ]
    rate = optimizer.lr.LinearWarmup(optimizer.lr.CosineAnnealingDecay(0.02, 6), 2, 0.001, 0.02)
    return optimizer.AdamW(rate, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.1))


def clipped(clip):
    def make(model):
        model.first.bias.need_clip = False
        model.last.weight.optimize_attr["learning_rate"] = 0.5
        model.middle.weight.regularizer = paddle.regularizer.L1Decay(0.1)
        return optimizer.SGD(0.1, model.parameters(), grad_clip=clip)

    return make


def of_kind(kind, **settings):
    return lambda model: kind(0.01, parameters=model.parameters(), **settings)


KINDS = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSProp"]
OPTIMIZERS = {name: of_kind(getattr(optimizer, name)) for name in KINDS} | {
    # Adam would hide a gradient that is twice too large.
    "Momentum": of_kind(optimizer.Momentum, weight_decay=0.1),
    # Paddle's cannot step a scalar.
    "Rprop": lambda model: optimizer.Rprop(
        parameters=[parameter for parameter in model.parameters() if parameter.ndim]
    ),
    "ASGD": of_kind(optimizer.ASGD, batch_num=2),
    "Lamb": of_kind(
        optimizer.Lamb, exclude_from_weight_decay_fn=lambda parameter: parameter.ndim < 2
    ),
    "amsgrad": of_kind(optimizer.Adam, amsgrad=True, name="named"),
    "filtered": filtered,
    "by identity": filtered_by_identity,
    "grouped": grouped,
    "by global norm": clipped(nn.ClipGradByGlobalNorm(0.5)),
    "by value": clipped(nn.ClipGradByValue(0.01)),
}


def regression(mesh, kind, stage=2, wrapper=None, loop="ours", steps=range(4), **how):
    """Each step has two rounds of eight points. It loads and saves `how["path"]`, if given."""
    running = mesh and job_on(mesh)
    seed = running.rank if running else 0
    model = plain = in_doubles(lambda: Branching(how.get("recomputes")), seed)
    if running and wrapper == "parallelize":
        elastic.parallelize(model, running.mesh)
    elif running and wrapper == "DataParallel":
        model = paddle.DataParallel(model, find_unused_parameters=True)
    inner = chosen = OPTIMIZERS[kind](plain)
    state = {"model": model, "optimizer": inner}
    if how.get("loads") == "before wrapping":
        elastic.checkpoint.load(how["path"], into=state)
    if running and stage:
        state["optimizer"] = chosen = elastic.ShardedOptimizer(model, inner, stage=stage)
    if steps[0] and "loads" not in how:
        elastic.checkpoint.load(how["path"], into=state)

    sizes = {"global_batch": 8, "micro_batch": 2, "shuffle": False}
    ours = running and list(running.steps(8, dataset=POINTS, **sizes))
    for index in range(2 * steps[0], 2 * steps[-1] + 2):
        if running and loop == "ours":
            ours[index].forward_backward(model, loss_of)
        else:
            parts = paddle.to_tensor(POINTS[8 * index : 8 * index + 8]).split(4)
            parts = parts[running.rank :: running.world_size] if running else parts
            for part in parts:
                (loss_of(model(part), part) / len(parts)).backward()
        if index % 2:
            chosen.step()
            chosen.clear_grad(set_to_zero=False)
            getattr(inner._learning_rate, "step", lambda: None)()
    if "path" in how:
        elastic.checkpoint.save(state, how["path"])
    return flat(plain.parameters())


class Adapted(Branching):
    """As a LoRA model might, it saves only what trains. It also returns a detached result."""

    def state_dict(self, *given, **named):
        own = super().state_dict(*given, **named)
        return {name: tensor for name, tensor in own.items() if not tensor.stop_gradient}

    def forward(self, points):
        output = super().forward(points)
        twice = output * 2
        twice.stop_gradient = True
        return output, twice


def with_paddles_habits(mesh, loop):
    """`minimize`, `_learning_rate`, and a `DataParallel` that the optimizer was not shown."""
    running = mesh and job_on(mesh)
    plain = in_doubles(Adapted)
    plain.first.bias.stop_gradient = True
    model = plain
    chosen = optimizer.Momentum(parameters=plain.parameters())
    if running:
        outer = paddle.DataParallel(plain, find_unused_parameters=True)
        model = outer
        chosen = elastic.ShardedOptimizer(plain, chosen)
    chosen.set_lr_scheduler(optimizer.lr.StepDecay(0.01, 1, 0.5))
    for index in range(3):
        # Three micro-batches, so that one rank has a padding one.
        points = POINTS[6 * index : 6 * index + 6]
        if running and loop == "ours":
            (step,) = running.steps(1, dataset=points, global_batch=6, micro_batch=2, shuffle=False)
            loss = step.forward_backward(model, lambda output, batch: loss_of(output[0], batch))
        else:
            parts = paddle.to_tensor(points).split(3 if loop == "ours" else 2)
            parts = parts[running.rank :: 2] if running else parts
            for part in parts:
                loss = loss_of(model(part)[0], part) / len(parts)
                loss.backward()
        chosen.minimize(loss)
        chosen.clear_grad(set_to_zero=False)
        chosen._learning_rate.step()
    return flat(plain.parameters())


def with_norms(mesh, clip):
    """The weights after one step, and the norm. `ClipGradByNorm` has only float32 in Paddle."""
    running = mesh and job_on(mesh)
    paddle.seed(0)
    model = Branching()
    points = paddle.to_tensor(POINTS, "float32")
    own = {"by norm": nn.ClipGradByNorm(0.1), "max": None if mesh else nn.ClipGradByGlobalNorm(0.1)}
    chosen = optimizer.SGD(1.0, model.parameters(), grad_clip=own[clip])
    if running:
        chosen = elastic.ShardedOptimizer(
            model, chosen, max_grad_norm=0.1 if clip == "max" else None
        )
    loss_of(model(points), points).backward()
    norm = mesh or np.linalg.norm(
        flat(parameter.grad for parameter in model.parameters() if parameter.grad is not None)
    )
    chosen.step()
    return [*flat(model.parameters()), chosen.grad_norm if mesh else norm]


def with_a_large_gradient(mesh):
    job_on(mesh)
    paddle.seed(0)
    model = nn.Linear(2000, 2000, bias_attr=False)
    chosen = elastic.ShardedOptimizer(model, optimizer.SGD(parameters=[model.weight]))
    gradient = paddle.randn([2000, 2000])
    (model.weight * gradient).sum().backward()
    chosen.step()
    return chosen.grad_norm / np.linalg.norm(gradient.numpy().astype("float64"))


def one_matrix(mesh, path):
    """With more ranks than parameters."""
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.Linear(4, 4))
    lamb = optimizer.Lamb(optimizer.lr.StepDecay(0.1, 2), parameters=[model.weight])
    chosen = [lamb, optimizer.AdamW(parameters=[model.bias])]
    chosen = [elastic.ShardedOptimizer(model, chosen)] if running else chosen
    state = {"model": model, "optimizers": chosen}
    if running and os.path.exists(path):
        elastic.checkpoint.load(path, into=state)
    for _ in range(3 if running else 6):
        model(paddle.to_tensor(POINTS)).square().mean().backward()
        for one in chosen:
            one.step()
            one.clear_grad()
        lamb._learning_rate.step()
    if running:
        elastic.checkpoint.save(state, path)
    return flat(model.parameters()), len(lamb._parameter_list)


def sharded_in_two(mesh, kind, path=None, steps=4):
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 1)))
    if running:
        elastic.parallelize(model, running.mesh, plan={"0": "column", "2": "row"})
    clip = nn.ClipGradByGlobalNorm(0.5) if kind == "Lamb" else None
    chosen = getattr(optimizer, kind)(0.05, parameters=model.parameters(), grad_clip=clip)
    chosen = elastic.ShardedOptimizer(model, chosen) if running and kind == "Lamb" else chosen
    state = {"model": model, "optimizer": chosen}
    points = paddle.to_tensor(POINTS)
    if running and os.path.exists(path):
        elastic.checkpoint.load(path, into=state)
    for _ in range(steps):
        loss_of(model(points), points).backward()
        chosen.step()
        chosen.clear_grad()
    if running:
        elastic.checkpoint.save(state, path)
    return flat([model(points)])


class Narrow(nn.Layer):
    """A CPU can cast bfloat16, and little else."""

    def __init__(self):
        super().__init__()
        self.weight = paddle.nn.Parameter(paddle.ones([2, 20]).astype("bfloat16"))

    def forward(self):
        return self.weight.astype("float32").sum()


def with_master_weights(mesh, steps, path):
    """Each update is far too small for bfloat16 to hold."""
    job_on(mesh)
    model = Narrow()
    chosen = elastic.ShardedOptimizer(model, optimizer.SGD(2.0**-12, model.parameters()))
    state = {"model": model, "optimizer": chosen}
    if os.path.exists(path):
        elastic.checkpoint.load(path, into=state)
    for _ in range(steps):
        model().backward()
        chosen.step()
    elastic.checkpoint.save(state, path)
    trained = sorted(set(flat([model.weight])))
    model.weight.set_value(paddle.full([2, 20], 4.0).astype("bfloat16"))
    model().backward()
    chosen.step()
    return trained, sorted(set(flat([model.weight])))


class Products(nn.Layer):
    def __init__(self):
        super().__init__()
        ones = nn.initializer.Constant(1.0)
        self.busy, self.idle = (self.create_parameter([2, 4], None, None, 0, ones) for _ in "ab")

    def forward(self, points):
        output = points * self.busy * self.idle if self.is_first else points * self.busy
        self.computed = output.dtype
        return output.astype("float32")


def in_bfloat16(mesh, level, master_grad, is_sharded):
    """Two rounds, of which only the first uses `idle`. The gradients, and what they must be."""
    running = job_on(mesh)
    amp = sys.modules["paddle.amp.auto_cast"]
    model = Products()
    points = np.abs(POINTS[:16]).astype("float32")
    elastic.parallelize(model, running.mesh)
    chosen = optimizer.SGD(1.0, model.parameters())
    how = {"level": level, "dtype": "bfloat16"}
    # Paddle goes by the device's name.
    with mock.patch.object(amp, "_is_custom_device_bfloat16_supported", lambda: True):
        paddle.amp.decorate(model, chosen, master_grad=master_grad, **how)
        chosen = elastic.ShardedOptimizer(model, chosen) if is_sharded else chosen
        for step in running.steps(2, dataset=points, global_batch=8, micro_batch=2, shuffle=False):
            model.is_first = step.index == 0
            with paddle.amp.auto_cast(custom_white_list=["elementwise_mul"], **how):
                if master_grad:
                    own = points[8 * step.index + 2 * running.rank :][:2]
                    loss = model(paddle.to_tensor(own)).sum()
                else:
                    step.forward_backward(model, lambda output, _: output.sum())
            if master_grad:
                loss.backward()
    amp.amp_global_state().__init__()
    if is_sharded:
        chosen.step()
        found = [1 - weight for weight in flat(model.parameters())]
    else:
        found = flat(parameter.grad for parameter in model.parameters())
    first, second = points.reshape(2, 4, 8).mean(1)
    dtypes = (str(dtype).removeprefix("paddle.") for dtype in (model.computed, model.busy.dtype))
    return *dtypes, found, [*(first + second).tolist(), *first.tolist()]


def with_one_infinite_gradient(mesh):
    running = job_on(mesh)
    model = in_doubles(lambda: nn.Linear(4, 40))
    chosen = elastic.ShardedOptimizer(model, optimizer.AdamW(parameters=model.parameters()))
    changed = []
    for scale in (np.inf if running.rank == 1 else 1.0, 1.0):
        before = flat(model.parameters())
        (model(paddle.to_tensor(POINTS)).sum() * scale).backward()
        chosen.step()
        changed.append(flat(model.parameters()) != before)
    return changed


def moments_held(mesh):
    job_on(mesh)
    model = in_doubles(lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))))
    adam = optimizer.Adam(parameters=model.parameters())
    chosen = elastic.ShardedOptimizer(model, adam)
    model(paddle.ones([1, 16], "float64")).sum().backward()
    assert all(parameter._grad_ivar() is None for parameter in model.parameters())
    chosen.step()
    held = sum(moment.size for moment in adam._accumulators["moment1"].values())
    return held / len(flat(model.parameters()))


def through_its_own_state_dict(mesh):
    running = job_on(mesh)
    points = paddle.to_tensor(POINTS)

    def build():
        model = in_doubles(Branching)
        return model, elastic.ShardedOptimizer(model, grouped(model))

    def train(model, chosen):
        for _ in range(2):
            loss_of(model(points), points).backward()
            chosen.step()
            chosen.optimizers[0]._learning_rate.step()
        return flat(model.parameters())

    first = build()
    path = f"rank-{running.rank}.pdopt"
    train(*first)
    paddle.save(first[1].state_dict(), path)
    second = build()
    second[0].set_state_dict(first[0].state_dict())
    second[1].set_state_dict(paddle.load(path))
    return train(*first) == train(*second)


class Noisy:
    """Every generator that a dataset might use."""

    def __len__(self):
        return 20

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + paddle.rand([1]).item()
        return {"points": POINTS[index] + noise, "labels": paddle.to_tensor(POINTS[index].sum())}


class Dropping(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 9)
        self.last = nn.Linear(9, 1)
        self.norm = nn.BatchNorm1D(9)
        self.words = nn.Embedding(5, 9, sparse=True)
        self.register_buffer("calls", paddle.zeros([], "int64"))

    def forward(self, points, labels=None):
        self.calls += 1
        words = self.words((points[:, 0] > 1).astype("int64"))
        hidden = nn.functional.dropout(self.norm(self.first(points) + words), 0.5)
        return (self.last(hidden)[:, 0] - labels).square().mean(), hidden


def with_noise(mesh, loaders):
    """Three micro-batches, of which the last is short."""
    running = job_on(mesh)
    model = in_doubles(Dropping)
    chosen = optimizer.SGD(0.01, model.parameters())
    losses = []
    paddle.seed(7)
    sizes = {"global_batch": 8, "micro_batch": 3, "loaders": loaders}
    for step in running.steps(5, dataset=Noisy(), **sizes):
        losses.append(step.forward_backward(model).item())
        chosen.step()
        chosen.clear_grad()
    drawn = paddle.rand([1]).item()
    is_untouched = drawn == (paddle.seed(7) and paddle.rand([1]).item())
    return losses, is_untouched, model.calls.item(), bool(model.norm._mean.any())


def with_a_bad_loader(mesh, dies):
    def collate(samples):
        if dies:
            os._exit(1)
        raise KeyError("no such sample")

    sizes = {"global_batch": 4, "micro_batch": 2, "loaders": 2}
    try:
        list(job_on(mesh).steps(3, dataset=POINTS, collate=collate, **sizes))
    except (KeyError, RuntimeError) as error:
        return str(error), len(psutil.Process().children())


def with_sparse_rows(mesh):
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.Embedding(5, 2, sparse=bool(mesh)))
    chosen = optimizer.SGD(0.1, model.parameters())
    chosen = elastic.ShardedOptimizer(model, chosen) if running else chosen
    model(paddle.to_tensor([3, 1, 3])).square().sum().backward()
    chosen.step()
    return flat(model.parameters())


def transposed(mesh):
    """A weight is not contiguous from the start, and again after a step."""
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.Linear(4, 4))
    model.weight = nn.Parameter(paddle.to_tensor(POINTS[:4]).t())
    chosen = optimizer.SGD(0.1, model.parameters())
    chosen = elastic.ShardedOptimizer(model, chosen) if running else chosen
    seen = []
    for _ in range(2):
        points = paddle.to_tensor(POINTS)
        loss_of(model(points), points).backward()
        chosen.step()
        chosen.clear_grad()
        seen += flat(model.parameters())
        model.weight.data = paddle.to_tensor(POINTS[4:8]).t()
    return seen


def recurrent(mesh):
    """Paddle's LSTM has a buffer with no memory. One rank has only padding."""
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.LSTM(4, 3))
    points = POINTS[:6].reshape(2, 3, 4)
    if running:
        (step,) = running.steps(1, dataset=points, global_batch=2, micro_batch=2, shuffle=False)
        step.forward_backward(model, lambda output, _: output[0].square().mean())
    else:
        model(paddle.to_tensor(points))[0].square().mean().backward()
    return flat(parameter.grad for parameter in model.parameters())


def with_a_batch_of_no_weight(mesh):
    """Its loss is the mean of nothing."""
    running = mesh and job_on(mesh)
    model = in_doubles(lambda: nn.Linear(4, 1))
    points = np.abs(POINTS[:8]) * np.array([1, 1, -1, -1, 1, -1, 1, 1])[:, None]

    def mean(output, batch):
        return (output[:, 0] * (batch[:, 0] > 0).astype("float64")).sum() / weight(batch)

    def weight(batch):
        return (batch[:, 0] > 0).astype("float64").sum()

    if running:
        (step,) = running.steps(1, dataset=points, global_batch=8, micro_batch=2, shuffle=False)
        loss = step.forward_backward(model, mean, weight)
    else:
        whole = paddle.to_tensor(points)
        loss = mean(model(whole), whole)
        loss.backward()
    return flat([loss, model.weight.grad, model.bias.grad])


def is_freed(mesh):
    job_on(mesh)
    model = in_doubles(Branching)
    chosen = elastic.ShardedOptimizer(model, filtered(model))
    points = paddle.to_tensor(POINTS)
    loss_of(model(points), points).backward()
    chosen.step()
    assert flat(copy.deepcopy(model).parameters()) == flat(model.parameters())
    watched = weakref.ref(model), weakref.ref(chosen), weakref.ref(chosen.sharded_grads)
    del model, chosen
    gc.collect()
    return [reference() is None for reference in watched]


def as_a_subclass(mesh):
    class Counting(elastic.ShardedOptimizer):
        def step(self):
            super().step()
            return self.grad_norm

    job_on(mesh)
    model = nn.Linear(4, 1, bias_attr=False)
    chosen = Counting(model, optimizer.SGD(parameters=model.parameters()))
    model(paddle.ones([4])).backward()
    return chosen.step(), isinstance(chosen, Counting)


def with_a_failure_in_backward(mesh):
    """As when a rank dies while a bucket is on its way."""
    job_on(mesh)
    model = in_doubles(Branching)
    chosen = elastic.ShardedOptimizer(model, filtered(model))
    (step,) = elastic.init().steps(1, dataset=POINTS, global_batch=4, micro_batch=2)
    for bucket in chosen.sharded_grads.reducer.buckets:
        bucket.shard_group.abort("on purpose")
    try:
        step.forward_backward(model, loss_of)
    except CollectiveError as error:
        return str(error)


class _OwnClip(nn.ClipGradByGlobalNorm):
    pass


def scaler():
    """Paddle turns one off that is made on a CPU."""
    made = paddle.amp.GradScaler()
    made._enable = True
    made._optimizer_states = defaultdict(lambda: {"state": OptimizerState.INIT})
    return made


def saved_in_parts(kind):
    """With a plain optimizer."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    elastic.parallelize(model, job_on("tp=2").mesh, plan={"0": "column", "1": "row"})
    plain = kind(parameters=model.parameters())
    elastic.checkpoint.save({"model": model, "optimizer": plain}, "saved")


def rows_of_a_tensor(mesh):
    """As a replica that writes only those fetches them. It also returns whether from the CPU."""
    job_on(mesh)
    tensor = paddle.to_tensor(np.arange(8.0).reshape(4, 2))
    memory = local_tensor(tensor).memory
    return tensor.place.is_cpu_place(), [memory.read_rows(*at).tolist() for at in [(1, 3), (0, 0)]]


def of_another_process():
    model = nn.Linear(4, 4)
    adam = optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([4])).sum().backward()
    adam.step()
    return adam.state_dict()


def mistake(code):
    """What the user is told."""
    running = job_on("dp=2")
    model = in_doubles(Branching)
    (step,) = running.steps(1, dataset=POINTS, global_batch=4, micro_batch=2)
    adam = optimizer.Adam(parameters=model.parameters())
    names = {"job": running, "model": model, "step": step, "adam": adam}
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(code, globals() | names | {"Sharded": elastic.ShardedOptimizer})
    except (elastic.TrainingError, elastic.checkpoint.CheckpointError) as error:
        return str(error)
