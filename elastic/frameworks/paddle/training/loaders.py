"""Adapts a script's `paddle.io.DataLoader`."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

from paddle.io import DataLoader, DistributedBatchSampler, IterableDataset

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.training import batches
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.data.loaders.iterators import guard_earlier_iterators, watch_iterators
from elastic.runtime.data.loaders.lengths import watch_lengths
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch


class PaddleLoader(LoaderAdapter):
    """Implements `LoaderAdapter` for Paddle's `DataLoader`."""

    distributed_sampler = DistributedBatchSampler
    rank_attributes = ("nranks", "local_rank")

    def __init__(self, original: Any) -> None:
        sampler = original.batch_sampler
        if sampler is None:
            sampler = range(length_of(original.dataset) or 0)
        super().__init__(original, sampler)

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_lazy(self) -> bool:
        # A thread reads ahead, even with no workers.
        return False

    def check_is_plain(self) -> None:
        kind = type(self.original)
        if kind.__iter__ is not DataLoader.__iter__:
            raise TrainingError(
                f"{kind.__name__} has an __iter__ of its own, which job.steps would leave out. "
                "Give it a paddle.io.DataLoader, and change the batches in collate_fn."
            )
        own_samplers = filter(_is_paddles, self.samplers)
        if any(getattr(sampler, "generator", None) for sampler in own_samplers):
            raise TrainingError(
                "the loader's RandomSampler takes its indices from generator=, which cannot be "
                "wound back after a restart. Leave that out, or write a sampler that yields them."
            )

    def load(
        self, dataset: Any, steps: Iterable[list[MicroBatch]]
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        original = self.original
        return batches.load(
            dataset,
            original.collate_fn or (_compat.collate if self.is_batched else _identity),
            steps,
            original.num_workers,
            steps_ahead=original.prefetch_factor,
            init_worker=partial(_init_worker, original),
        )


def describe_loader(original: Any) -> LoaderAdapter:
    """Implements `Backend.describe_loader`."""
    if not isinstance(original, DataLoader):
        raise TrainingError(
            "the loader is not Paddle's, and elastic.init() has chosen Paddle. Give job.steps a "
            'paddle.io.DataLoader, or call elastic.init(framework="torch").'
        )
    return PaddleLoader(original)


def watch_loaders() -> None:
    """Watches the iterators that the script makes of its loaders from now on."""
    guard_earlier_iterators(DataLoader)
    watch_lengths(DataLoader)
    watch_iterators(DataLoader, PaddleLoader)


def _is_paddles(sampler: object) -> bool:
    return type(sampler).__module__.startswith("paddle.")


def _identity(batch: Any) -> Any:
    return batch


def _init_worker(original: Any, worker: int) -> None:
    _compat.set_worker_info(
        id=worker, num_workers=original.num_workers, dataset=original.dataset, seed=0
    )
    if original.worker_init_fn:
        original.worker_init_fn(worker)
