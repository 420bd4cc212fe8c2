"""Trains on the plug-in through a kill, and prints what each step has asked of it."""

import json
import os
import signal

import numpy as np
import paddle
from paddle import nn

import elastic
from tests.integration.paddle_jobs import plugin

STEPS = 8
POINTS = np.random.default_rng(0).normal(size=(8 * STEPS, 4)).astype("float32")
PLAN = {"first": "column", "last": "row"}


class Model(nn.Layer):
    """With a frozen weight, and buffers of awkward kinds."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.last = nn.Linear(8, 1)
        self.frozen = self.create_parameter([2 * 4096 + 3])
        self.frozen.stop_gradient = True
        self.register_buffer("mask", paddle.ones([3], "bool"))
        self.register_buffer("halves", paddle.full([3], 1.5).astype("bfloat16"))
        self.register_buffer("empty", paddle.zeros([0]))
        generator = np.random.default_rng(1)
        for parameter in self.parameters():
            parameter.set_value(generator.normal(size=parameter.shape).astype("float32"))

    def forward(self, points):
        return self.last(self.first(points).tanh()) + self.frozen.mean()


def loss_of(output, points):
    return (output - points.sum(1, keepdim=True)).square().mean()


def after_step(index, model):
    """Changes that the optimizer does not make, and that a restore must bring back too."""
    if index == 2:
        model.frozen.set_value(model.frozen.numpy() + 1)
        model.halves.set_value(paddle.full([3], 2.5).astype("bfloat16"))


def optimizer_of(model):
    return paddle.optimizer.AdamW(0.05, parameters=model.parameters(), epsilon=1e-4)


def train_plainly():
    model = Model()
    optimizer = optimizer_of(model)
    for index in range(STEPS):
        points = paddle.to_tensor(POINTS[8 * index : 8 * index + 8])
        loss_of(model(points), points).backward()
        optimizer.step()
        optimizer.clear_grad()
        after_step(index, model)
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def train():
    job = elastic.init()
    model = elastic.parallelize(Model(), job.mesh, plan=PLAN)
    optimizer = elastic.ShardedOptimizer(model, optimizer_of(model))
    state = {"model": model, "optimizer": optimizer}
    data = {"dataset": POINTS, "global_batch": 8, "micro_batch": 2, "shuffle": False}
    with plugin.recording() as entries:
        for step in job.steps(STEPS, state, **data):
            report("before", step.index, entries)
            step.forward_backward(model, loss_of)
            optimizer.step()
            optimizer.clear_grad()
            report("during", step.index, entries)
            after_step(step.index, model)
            if (job.generation, job.rank, step.index) == (1, 0, 6):
                os.kill(os.getpid(), signal.SIGKILL)
    elastic.checkpoint.save({"model": model}, "end")


def report(when, index, entries):
    ours = [entry for entry in entries if entry.where and entry.is_on_main_thread]
    entries.clear()
    print(json.dumps([when, index, ours]), flush=True)


if __name__ == "__main__":
    train()
