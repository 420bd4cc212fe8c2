"""The loaders, and the little of torch that the cases use."""

import random

import numpy as np
import torch
from torch.utils import data

import elastic.frameworks.torch.parallel.parallelize
import elastic.frameworks.torch.preloaded
from tests.integration.loaders.points import Points, Reshuffled, Rotated, Unseeded

DataLoader = data.DataLoader
seed = torch.manual_seed
# The first optimizer imports much, which each launch would repeat.
torch.optim.SGD([torch.zeros(1)])
torch.set_num_threads(1)


def linear():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def two_layers(mesh, layers=2):
    nn = torch.nn
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)) for _ in range(layers)]
    model = nn.Sequential(nn.Sequential(*blocks), nn.Linear(3, 1)).double()
    plan = {"0.*": "layer", "0.*.0": "column", "0.*.2": "row", "1": "last"}
    model = elastic.parallelize(model, mesh, plan=plan)
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def subset_of(array, indices):
    return data.Subset(data.TensorDataset(torch.tensor(array)), indices)


def scheduler(optimizer, function):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, function)


def freeze(parameter):
    parameter.requires_grad_(False)


def zero(optimizer):
    optimizer.zero_grad()


def seeded(number=5):
    return torch.Generator().manual_seed(number)


def distributed(dataset, alone=False, batch_size=3):
    ranks = {"num_replicas": 1, "rank": 0} if alone else {}
    return DataLoader(
        dataset, batch_size, sampler=data.DistributedSampler(dataset, seed=3, **ranks)
    )


def set_epoch(loader, epoch):
    if hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)


def with_sampler(dataset, sampler):
    return DataLoader(dataset, 3, sampler=sampler)


def _check_worker(worker):
    assert isinstance(data.get_worker_info().dataset, Points)
    data.get_worker_info().dataset.is_open = True


def _with_workers(dataset, alone, **options):
    dataset.is_open = False
    options |= {"num_workers": 2, "worker_init_fn": _check_worker, "prefetch_factor": 1}
    return DataLoader(dataset, 3, shuffle=True, generator=seeded(), **options)


def _unbatched(dataset, alone):
    sampler = data.BatchSampler(data.RandomSampler(dataset, generator=seeded()), 3, False)
    return DataLoader(dataset, None, sampler=sampler)


class _Feed(data.IterableDataset):
    def __iter__(self):
        return iter(range(19))


class _Moving(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def _prepared(dataset):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(dataset, 3), num_processes=1, process_index=0)


# Those whose order in one plain process a seed decides.
SEEDED = {
    "distributed": distributed,
    "generator": lambda dataset, alone: DataLoader(dataset, 3, shuffle=True, generator=seeded()),
    "drop_last": lambda dataset, alone: DataLoader(dataset, 3, drop_last=True, pin_memory=True),
    "weighted": lambda dataset, alone: with_sampler(
        dataset, data.WeightedRandomSampler(range(1, 20), 19, generator=seeded())
    ),
    "workers": _with_workers,
    "persistent": lambda dataset, alone: _with_workers(dataset, alone, persistent_workers=True),
    "unbatched": _unbatched,
    "in_place": lambda dataset, alone: with_sampler(dataset, Reshuffled(random.Random(1))),
    "numpy": lambda dataset, alone: with_sampler(dataset, Reshuffled(np.random.default_rng(1))),
    "set_epoch": lambda dataset, alone: with_sampler(dataset, Rotated()),
}
SHUFFLED = {
    "shuffle": lambda dataset: DataLoader(dataset, 3, shuffle=True),
    "subset": lambda dataset: with_sampler(dataset, data.SubsetRandomSampler(range(19))),
    "random": lambda dataset: with_sampler(dataset, Reshuffled(random)),
    "np.random": lambda dataset: with_sampler(dataset, Reshuffled(np.random)),
}
REFUSED = {
    "iterable": lambda dataset: DataLoader(_Feed(), 3),
    "no length": lambda dataset: with_sampler(dataset, iter(range(19))),
    "unseeded": lambda dataset: with_sampler(dataset, Unseeded()),
    "subclass": lambda dataset: _Moving(dataset, 3),
    "accelerate": _prepared,
}
