"""Small scripts that use a sharded model in unusual ways. With no mesh, each is plain Paddle."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

import elastic
from tests.integration.paddle_jobs.parallel import models
from tests.integration.paddle_jobs.parallel.training import job_on

POINTS = np.random.default_rng(0).normal(size=(12, 5, 6))
GLOBAL_BATCH = 4
MICRO_BATCH = 2
PLAN = {
    "blocks.*": "layer",
    "blocks.*.attention": "attention",
    "blocks.*.attention.up": "column:2",
    "blocks.*.attention.gain": "headwise",
    "blocks.*.attention.down": "row",
    "blocks.*.experts": "experts",
    "head": "head",
}


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([4, 6, 6])

    def forward(self, states, chosen, weights):
        count = self.weight.shape[0]
        is_chosen = (chosen[..., None] == paddle.arange(count)).astype(weights.dtype)
        shares = (is_chosen * weights[..., None]).sum(1).t()
        return (paddle.matmul(states[None], self.weight) * shares[..., None]).sum(0)


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 16)
        self.gain = nn.Linear(2, 2)
        self.down = nn.Linear(8, 6)

    def forward(self, states):
        halves = self.up(states).chunk(2, -1)
        keys, values = (half.reshape([0, 0, -1, 2]).transpose([0, 2, 1, 3]) for half in halves)
        odds = paddle.matmul(self.gain(keys), keys, transpose_y=True).tanh()
        return self.down(paddle.matmul(odds, values).transpose([0, 2, 1, 3]).reshape([0, 0, -1]))


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.after = nn.Identity()
        self.router = nn.Linear(6, 4)
        self.experts = Experts()

    def forward(self, states, balances):
        states = self.after(states + self.attention(states) / 4)
        rows = states.reshape([-1, 6])
        odds = functional.sigmoid(self.router(rows))
        balances.append(odds.mean(0).square().sum())
        # Not by `topk`, which has no second derivative.
        chosen = odds.detach().argsort(-1)[:, 2:]
        is_chosen = (chosen[..., None] == paddle.arange(4)).astype(odds.dtype)
        weights = (is_chosen * odds[:, None]).sum(-1)
        return states + self.experts(rows, chosen, weights).reshape(states.shape)


class Net(nn.Layer):
    def __init__(self, balances=False):
        super().__init__()
        self.blocks = nn.LayerList([Block(), Block()])
        self.head = nn.Linear(6, 3)
        self.adds_balances = balances

    def forward(self, states):
        balances = []
        for block in self.blocks:
            states = block(states, balances)
        return self.head(states) + (sum(balances) if self.adds_balances else 0)


def squared(output, batch):
    return output.square().mean()


@dataclass
class Script:
    model: nn.Layer = field(default_factory=Net)
    plan: dict = field(default_factory=PLAN.copy)
    loss_fn: Callable = squared
    data: object = field(default_factory=POINTS.copy)
    # Called after parallelize.
    after: Callable = lambda: None
    # What is reported beside the losses.
    report: Callable = list


def outcome(mesh, name, *arguments):
    """The losses of three steps and the script's report, or the text of its refusal."""
    job = mesh and job_on(mesh)
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    try:
        script = globals()[name](*arguments)
        return [*(_on_mesh(script, job) if job else _plain(script)), *script.report()]
    except elastic.TrainingError as error:
        return str(error)
    finally:
        paddle.set_default_dtype("float32")


def _plain(script):
    optimizer = paddle.optimizer.SGD(2**-6, script.model.parameters())
    script.after()
    for batch in paddle.to_tensor(script.data).split(3):
        total = 0
        for part in batch.split(2):
            loss = script.loss_fn(script.model(part), part) / 2
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.clear_grad()
        yield total


def _on_mesh(script, job):
    elastic.parallelize(script.model, job.mesh, plan=script.plan)
    optimizer = paddle.optimizer.SGD(2**-6, script.model.parameters())
    script.after()
    sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH}
    for step in job.steps(3, dataset=script.data, shuffle=False, **sizes):
        loss = step.forward_backward(script.model, script.loss_fn)
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


def _by_place(gradient):
    return gradient * paddle.arange(gradient.size, dtype="float64").reshape(gradient.shape).cos()


def gradient_hooks(when):
    def register():
        for parameter in script.model.parameters():
            parameter.register_hook(_by_place)
            parameter.register_hook(paddle.zeros_like).remove()

    script = Script()
    if when == "before":
        register()
    else:
        script.after = register
    return script


def clamping_hooks():
    def register():
        for parameter in script.model.parameters():
            parameter.register_hook(lambda gradient: gradient.clip(-(2**-7), 2**-7))

    script = Script(after=register)
    return script


def weight_norm():
    script = Script()
    nn.utils.weight_norm(script.model.blocks[0].attention.up)
    nn.utils.weight_norm(script.model.blocks[1].attention.down)
    return script


def gradient_penalty():
    def penalised(scores, points):
        points = points.detach().clone()
        points.stop_gradient = False
        (slope,) = paddle.grad(script.model(points).sum(), points, create_graph=True)
        return scores.mean() + (slope.square().mean(-1) - 1).square().mean() / 100

    script = Script(loss_fn=penalised)
    return script


def with_role(pattern, role):
    """None takes the role away."""
    plan = PLAN | {f"blocks.*.attention.{pattern}": role}
    return Script(plan={name: role for name, role in plan.items() if role})


def always_random(has_headwise):
    """Noise and dropout that eval mode does not turn off. Only the check's trials draw any."""

    def disturb(down, given):
        if down.bias is biases[down]:
            return None
        return functional.dropout(given[0], 0.5, training=True) + paddle.randn(given[0].shape)

    script = Script() if has_headwise else with_role("gain", None)
    biases = {block.attention.down: block.attention.down.bias for block in script.model.blocks}
    for down in biases:
        down.register_forward_pre_hook(disturb)
    return script


def wrapped_forwards(has_headwise):
    def wrap():
        for block in script.model.blocks:
            for layer in (block.attention.up, block.attention.down):
                layer.forward = lambda states, inner=layer.forward: inner(states) * 0.5

    script = Script() if has_headwise else with_role("gain", None)
    script.after = wrap
    return script


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(6, 6)

    def forward(self, states):
        return self.gru(states)[0]


def recurrent_layer():
    script = Script()
    script.model.blocks[0].after = Recurrent()
    return script


def failing_unsharded():
    def insist(up, _, output):
        assert up.bias is bias, "a copy"

    script = Script()
    bias = script.model.blocks[0].attention.up.bias
    script.model.blocks[0].attention.up.register_forward_post_hook(insist)
    return script


class TokenNorm(nn.BatchNorm1D):
    def forward(self, states):
        return super().forward(states.flatten(0, 1)).reshape(states.shape)


def batch_statistics():
    script = Script()
    seen = []
    norm = script.model.blocks[1].after = TokenNorm(6)
    norm.register_forward_post_hook(lambda *_: seen.append(1))
    script.report = lambda: [len(seen), *norm.state_dict()["_mean"].tolist()]
    return script


def statistics_outside_the_layers():
    script = Script()
    norm = script.model.norm = TokenNorm(3)
    forward = script.model.forward
    script.model.forward = lambda states: norm(forward(states))
    script.report = lambda: norm.state_dict()["_mean"].tolist()
    return script


class Penalised(models.Own):
    """The role loss promises that only the criterion reads the logits."""

    def forward(self, input_ids, labels):
        loss, logits = super().forward(input_ids, labels)
        return loss + logits.logsumexp(-1).square().mean()


def second_use_of_the_logits():
    words = np.arange(60).reshape(12, 5)
    data = [{"input_ids": row, "labels": row} for row in words]
    return Script(Penalised(layers=1), models.OWN_PLAN, None, data=data)


def balancing_loss():
    return Script(Net(balances=True))


def late_balancing_loss():
    def switch_on(output, batch):
        script.model.adds_balances = True
        return squared(output, batch)

    script = Script(loss_fn=switch_on)
    return script


class Recomputing(nn.Layer):
    """Every stage has the norm, and on later ones it runs on the NaN of the words' stand-in."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 6)
        self.norm = nn.LayerNorm(6)
        self.blocks = nn.LayerList([nn.Linear(6, 6) for _ in range(4)])

    def forward(self, words):
        states = self.norm(self.words(words))
        for block in self.blocks:
            states = recompute(block, states, use_reentrant=True)
        return states


def norm_before_recomputed_layers():
    words = np.random.default_rng(0).integers(11, size=(12, 5))
    return Script(Recomputing(), {"words": "embedding", "blocks.*": "layer"}, data=words)
