"""The loaders, and the little of Paddle that the cases use."""

import os
import random

import paddle
from paddle import io

import elastic.frameworks.paddle.parallel.parallelize
import elastic.frameworks.paddle.preloaded
from tests.integration.loaders.points import Points, Reshuffled, Unseeded

seed = paddle.seed


def DataLoader(dataset, batch_size, **options):
    return io.DataLoader(dataset, batch_size=batch_size, **options)


def linear():
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    model = paddle.nn.Linear(3, 1)
    return model, paddle.optimizer.Momentum(0.05, 0.5, model.parameters())


def two_layers(mesh, layers=2):
    nn = paddle.nn
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    blocks = [nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)) for _ in range(layers)]
    model = nn.Sequential(nn.Sequential(*blocks), nn.Linear(3, 1))
    plan = {"0.*": "layer", "0.*.0": "column", "0.*.2": "row", "1": "last"}
    model = elastic.parallelize(model, mesh, plan=plan)
    return model, paddle.optimizer.Momentum(0.05, 0.5, model.parameters())


class Experts(paddle.nn.LayerList):
    def forward(self, states, chosen, weights):
        shares = [
            (weights * (chosen == n).astype(weights.dtype)).sum(1, keepdim=True)
            for n in range(len(self))
        ]
        return sum(expert(states) * share for expert, share in zip(self, shares, strict=True))


class Mixture(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.router = paddle.nn.Linear(3, 4)
        self.experts = Experts([paddle.nn.Linear(3, 3) for _ in range(4)])
        self.head = paddle.nn.Linear(3, 1)

    def forward(self, states):
        weights, chosen = paddle.nn.functional.softmax(self.router(states)).topk(2)
        return self.head(self.experts(states, chosen, weights))


def listed_experts(mesh):
    paddle.seed(0)
    paddle.set_default_dtype("float64")
    model = elastic.parallelize(Mixture(), mesh, plan={"experts": "experts"})
    return model, paddle.optimizer.SGD(0.05, model.parameters())


def subset_of(array, indices):
    return io.Subset(io.TensorDataset([paddle.to_tensor(array)]), indices)


def scheduler(optimizer, function):
    made = paddle.optimizer.lr.LambdaDecay(optimizer.get_lr(), function)
    optimizer.set_lr_scheduler(made)
    return made


def freeze(parameter):
    parameter.stop_gradient = True


def zero(optimizer):
    optimizer.clear_grad()


def distributed(dataset, alone=False, batch_size=3):
    size, rank = (1, 0) if alone else (int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]))
    sampler = io.DistributedBatchSampler(dataset, batch_size, size, rank, shuffle=True)
    return io.DataLoader(dataset, batch_sampler=sampler)


def set_epoch(loader, epoch):
    if hasattr(loader.batch_sampler, "set_epoch"):
        loader.batch_sampler.set_epoch(epoch)


def with_sampler(dataset, sampler, **options):
    batches = io.BatchSampler(sampler=sampler, batch_size=3)
    return io.DataLoader(dataset, batch_sampler=batches, **options)


def _check_worker(worker):
    assert isinstance(io.get_worker_info().dataset, Points) and worker in (0, 1)
    io.get_worker_info().dataset.is_open = True


def _with_workers(dataset, alone):
    if alone:
        return DataLoader(dataset, 3)
    dataset.is_open = False
    return DataLoader(dataset, 3, num_workers=2, worker_init_fn=_check_worker)


class _Feed(io.IterableDataset):
    pass


SEEDED = {
    "distributed": distributed,
    "workers": _with_workers,
    "in_place": lambda dataset, alone: with_sampler(dataset, Reshuffled(random.Random(1))),
}
SHUFFLED = {
    "shuffle": lambda dataset: DataLoader(dataset, 3, shuffle=True),
    "subset": lambda dataset: with_sampler(dataset, io.SubsetRandomSampler(range(19))),
}
REFUSED = {
    "iterable": lambda dataset: DataLoader(_Feed(), 3),
    "unseeded": lambda dataset: with_sampler(dataset, Unseeded()),
}
