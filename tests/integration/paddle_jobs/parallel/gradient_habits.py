"""What scripts do with gradients and optimizers. With no mesh, each runs as plain Paddle."""

import math
import threading

import numpy as np
import paddle
from paddle import amax, nn, optimizer
from paddle.linalg import norm
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_

import elastic
from tests.integration.paddle_jobs.parallel.training import job_on

STEPS = 4
BATCH = 4
# Each row is looked up in one step only, and only the first step takes the branch.
WORDS = np.arange(STEPS * BATCH)
PLAN = {"words": "embedding", "blocks.*": "layer", "blocks.*.up": "column", "blocks.*.down": "row"}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 6)
        self.down = nn.Linear(6, 4)

    def forward(self, hidden):
        return self.down(self.up(hidden).tanh())


class Model(nn.Layer):
    def __init__(self, sparse, has_branch):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), 4, sparse=sparse)
        self.blocks = nn.LayerList([Block(), Block()])
        self.branch = nn.Linear(4, 4) if has_branch else None

    def forward(self, words):
        hidden = self.words(words)
        for block in self.blocks:
            hidden = block(hidden)
        return self.branch(hidden) if self.branch and words[0] < BATCH else hidden


class OwnStep(optimizer.SGD):
    @paddle.no_grad()
    def step(self):
        used = [parameter for parameter in self._parameter_list if parameter.grad is not None]
        for parameter, update in zip(used, self.updates(used), strict=True):
            parameter.subtract_(0.125 * update)


class Squashed(OwnStep):
    def updates(self, used):
        return [parameter.grad.tanh() for parameter in used]


class Layerwise(OwnStep):
    def updates(self, used):
        return [parameter.grad / (parameter.grad.norm() + 1) for parameter in used]


class Normalised(OwnStep):
    def updates(self, used):
        total = sum(parameter.grad.square().sum() for parameter in used).sqrt()
        return [parameter.grad / total for parameter in used]


class NormalisedLater(Normalised):
    steps = 0

    def updates(self, used):
        self.steps += 1
        return super().updates(used) if self.steps > 1000 else [each.grad for each in used]


class CannotBeCopied(Squashed):
    def __init__(self, parameters, elementwise=None):
        super().__init__(parameters=parameters)
        self.lock = threading.Lock()
        self.elementwise = elementwise


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def halve(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad * 0.5


def by_imported_names(model):
    norms = [norm(gradient) for gradient in gradients(model)]
    squares = [norm(paddle.tanh(gradient)) ** 2 for gradient in gradients(model)]
    largest = [amax(gradient) for gradient in gradients(model)]
    return sum(norms) + sum(squares) + paddle.stack(largest).max()


def by_hypot(model):
    return math.hypot(*(gradient.norm().item() for gradient in gradients(model)))


@paddle.no_grad()
def update_by_hand(model, how, total):
    """Returns the total. It leaves no gradient for the optimizer."""
    for parameter in model.parameters():
        update = parameter.grad * (0.125 / total)
        if how == "in place":
            parameter.subtract_(update)
        else:
            parameter.set_value(parameter - update)
    model.clear_gradients(False)
    return total


def sum_over_the_stages(model, all_reduce):
    all_reduce(clip_grad_norm_(model.parameters(), 1.0) ** 2)


def loss_of(output, _):
    return (output - 1).square().mean()


def train(
    mesh,
    make="optimizer.Momentum(0.125, parameters=parameters)",
    *,
    before_step="None",
    clear="stepped.clear_grad()",
    sharded=False,
    sparse=False,
    has_branch=False,
    saves=False,
    frozen=(),
):
    """Returns the losses and the values of `before_step`, or the message of a refusal."""
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    try:
        model = Model(sparse, has_branch)
    finally:
        paddle.set_default_dtype("float32")
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = name.startswith(frozen)
    job = mesh and job_on(mesh)
    if job:
        is_cut = job.mesh.tp * job.mesh.pp > 1
        elastic.parallelize(model, job.mesh, plan=PLAN if is_cut else None)
    names = globals() | {"model": model, "parameters": model.parameters(), "job": job}
    names |= {"clip_grad_norm_": clip_grad_norm_, "clip_grad_value_": clip_grad_value_}
    inner = eval(make, names)
    seen = []
    try:
        stepped = elastic.ShardedOptimizer(model, inner) if job and sharded else inner
        names |= {"inner": inner, "stepped": stepped}
        for loss in _passes(job, model):
            seen += [float(loss), float(eval(before_step, names) or 0)]
            stepped.step()
            eval(clear, names)
        if job and saves:
            elastic.checkpoint.save({"model": model, "optimizer": stepped}, "saved")
    except elastic.TrainingError as error:
        return str(error)
    return seen


def _passes(job, model):
    """Two epochs, so that the losses show what became of each row and of the branch."""
    if job:
        sizes = {"global_batch": BATCH, "micro_batch": 2, "shuffle": False}
        for step in job.steps(2 * STEPS, dataset=WORDS, **sizes):
            yield step.forward_backward(model, loss_of)
        return
    for words in np.tile(WORDS, 2).reshape(-1, BATCH):
        loss = loss_of(model(paddle.to_tensor(words)), None)
        loss.backward()
        yield loss


def after_setting_a_weight(mesh, how):
    """Returns a bfloat16 weight after a step, that way of setting it, and a step of rate 0."""
    model = nn.Layer()
    model.weight = model.create_parameter([2, 2], dtype="bfloat16")
    job_on(mesh)
    sharded = elastic.ShardedOptimizer(model, optimizer.SGD(0.01, model.parameters()))
    value = paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]]).astype("bfloat16")
    for is_first in (True, False):
        model.weight.astype("float32").sum().backward()
        sharded.step()
        sharded.clear_grad()
        if is_first:
            sharded.set_lr(0.0)
            with paddle.no_grad():
                exec(how, globals() | {"model": model, "weight": model.weight, "value": value})
    return model.weight.astype("float32").flatten().tolist()


def with_a_temperature(mesh, restarts):
    """Returns a parameter outside the model, which goes through a checkpoint if it `restarts`."""
    job = mesh and job_on(mesh)

    def build():
        paddle.seed(0)
        model = nn.Linear(2, 2)
        temperature = paddle.create_parameter([1], "float32")
        adam = optimizer.Adam(0.125, parameters=[*model.parameters(), temperature])
        stepped = elastic.ShardedOptimizer(model, adam) if job else adam
        return {"model": model, "temperature": temperature, "optimizer": stepped}

    state = build()
    for index in range(4):
        if restarts and index == 2:
            elastic.checkpoint.save(state, "saved")
            state = build()
            elastic.checkpoint.load("saved", into=state)
        loss_of(state["model"](paddle.ones([2])) * state["temperature"], None).backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
    return state["temperature"].item()
