"""Training Paddle's recurrent layers. With no mesh, it is plain Paddle in one process."""

import numpy as np
import paddle
from paddle import nn

import elastic
from tests.integration.paddle_jobs.parallel.training import job_on

SEQUENCES = np.random.default_rng(0).normal(size=(24, 5, 3)).astype(np.float32)
STEPS = 4
GLOBAL_BATCH = 6
MICRO_BATCH = 2


class Recurrent(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.rnn = getattr(nn, kind)(3, 4, num_layers=2, direction="bidirect")

    def forward(self, states):
        return self.rnn(states)[0]


def build(kind, seed):
    paddle.seed(seed)
    return nn.Sequential(Recurrent(kind), nn.Linear(8, 1))


def loss_of(output, batch):
    return (output - 1).square().mean()


def adam(model):
    return paddle.optimizer.Adam(0.01, epsilon=1e-5, parameters=model.parameters())


def in_one_process(kind):
    model = build(kind, seed=0)
    optimizer = adam(model)
    for batch in paddle.to_tensor(SEQUENCES).split(STEPS):
        loss_of(model(batch), batch).backward()
        optimizer.step()
        optimizer.clear_grad()
    return {name: weight.numpy() for name, weight in model.state_dict().items()}


def train(mesh, kind, steps, is_sharded, save, load=None):
    """Runs the steps with those indices."""
    job = job_on(mesh)
    model = elastic.parallelize(build(kind, seed=job.rank), job.mesh, plan={"*": "layer"})
    optimizer = elastic.ShardedOptimizer(model, adam(model)) if is_sharded else adam(model)
    state = {"model": model, "optimizer": optimizer}
    if load:
        elastic.checkpoint.load(load, into=state)
    sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH}
    for step in job.steps(STEPS, dataset=SEQUENCES, shuffle=False, **sizes):
        if step.index in steps:
            step.forward_backward(model, loss_of)
            optimizer.step()
            optimizer.clear_grad()
            job.evaluate(model, SEQUENCES[:3], loss_of, micro_batch=2)
    elastic.checkpoint.save(state, save)
