"""Adapts a script's `torch.utils.data.DataLoader`."""

import sys
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from elastic.errors import TrainingError
from elastic.frameworks.torch.state.rng import wrap
from elastic.frameworks.torch.training import batches
from elastic.runtime.data.loaders.adapter import LoaderAdapter
from elastic.runtime.data.loaders.iterators import guard_earlier_iterators, watch_iterators
from elastic.runtime.data.loaders.lengths import watch_lengths
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.recovery import sigterm
from elastic.runtime.recovery.state import rng


class TorchLoader(LoaderAdapter):
    """Implements `LoaderAdapter` for torch's `DataLoader`."""

    distributed_sampler = DistributedSampler
    rank_attributes = ("num_replicas", "rank")

    def __init__(self, original: Any) -> None:
        batch_sampler = original.batch_sampler
        super().__init__(original, original.sampler if batch_sampler is None else batch_sampler)

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_lazy(self) -> bool:
        return not self.original.num_workers

    def check_is_plain(self) -> None:
        kind = type(self.original)
        if kind.__iter__ is not DataLoader.__iter__:
            raise TrainingError(
                f"{kind.__name__} has an __iter__ of its own, which job.steps would leave out. "
                "Give it a torch.utils.data.DataLoader, and change the batches in collate_fn."
            )

    def start_sampler(self, is_first_pass: bool) -> Iterator[Any]:
        original = self.original
        indices = iter(self.index_sampler)
        if is_first_pass or not original.persistent_workers:
            # The workers' seed.
            torch.empty((), dtype=torch.int64).random_(generator=original.generator)
            if original.num_workers:
                indices = iter(self.index_sampler)
        return indices

    def wrap_generator(self, value: object) -> rng.Generator | None:
        return wrap(value) if isinstance(value, torch.Generator) else super().wrap_generator(value)

    def load(
        self, dataset: Any, steps: Iterable[list[MicroBatch]]
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        original = self.original
        return batches.load(
            dataset,
            original.collate_fn,
            steps,
            original.num_workers,
            pin_memory=original.pin_memory,
            prefetch_factor=original.prefetch_factor,
            timeout=original.timeout,
            multiprocessing_context=original.multiprocessing_context,
            worker_init_fn=partial(_init_worker, self.dataset, original.worker_init_fn),
        )


class AccelerateLoader(TorchLoader):
    """Adapts what `accelerator.prepare` makes of a `DataLoader`."""

    @property
    def is_lazy(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        return int(self.original.iteration)

    def set_epoch(self, epoch: int) -> None:
        self.original.set_epoch(epoch)

    def check_is_plain(self) -> None:
        raise TrainingError(
            "this loader has been through accelerator.prepare, which ties it to one number of "
            "workers. Leave it out of prepare: job.steps deals out its batches."
        )


def describe_loader(original: Any) -> LoaderAdapter:
    """Implements `Backend.describe_loader`."""
    if type(original).__module__.startswith("accelerate."):
        return AccelerateLoader(original)
    if not isinstance(original, DataLoader):
        raise TrainingError(
            "the loader is not torch's, and elastic.init() has chosen torch. Give job.steps a "
            'torch.utils.data.DataLoader, or call elastic.init(framework="paddle").'
        )
    return TorchLoader(original)


def watch_loaders() -> None:
    """Watches the iterators that the script makes of its loaders from now on."""
    guard_earlier_iterators(DataLoader)
    watch_lengths(DataLoader)
    watch_iterators(DataLoader, TorchLoader)
    if accelerate := sys.modules.get("accelerate.data_loader"):
        # It reads one batch ahead of the script, so its own batches are the ones to count.
        watch_iterators(accelerate.DataLoaderShard, AccelerateLoader)


def _init_worker(dataset: Any, worker_init_fn: Any, worker: int) -> None:
    sigterm.ignore_unless_from_parent()
    # A script's function looks for its own dataset there.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if worker_init_fn:
        worker_init_fn(worker)
