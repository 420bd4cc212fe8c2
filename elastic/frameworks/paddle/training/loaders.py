"""A script's `paddle.io.DataLoader`."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

from paddle.io import DataLoader, DistributedBatchSampler, IterableDataset

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.training import batches
from elastic.runtime.backend import LoadedMicroBatch
from elastic.runtime.data.loaders.adapter import Loader, length_of
from elastic.runtime.data.loaders.iterators import guard_earlier_iterators, watch_iterators
from elastic.runtime.data.sampler import MicroBatch


class PaddleLoader(Loader):
    distributed_sampler = DistributedBatchSampler
    rank_attributes = ("nranks", "local_rank")

    def __init__(self, given: Any) -> None:
        sampler = given.batch_sampler
        if sampler is None:
            sampler = range(length_of(given.dataset) or 0)
        super().__init__(given, sampler)

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_lazy(self) -> bool:
        """A thread reads ahead, even with no workers."""
        return False

    def check_is_plain(self) -> None:
        kind = type(self.given)
        if kind.__iter__ is not DataLoader.__iter__:
            raise TrainingError(
                f"{kind.__name__} has an __iter__ of its own, which job.steps would leave out. "
                "Give it a paddle.io.DataLoader, and change the batches in collate_fn."
            )
        if any(
            getattr(sampler, "generator", None) for sampler in self.samplers if _is_paddles(sampler)
        ):
            raise TrainingError(
                "the loader's RandomSampler takes its indices from generator=, which cannot be "
                "wound back after a restart. Leave that out, or write a sampler that yields them."
            )

    def load(
        self, dataset: Any, steps: Iterable[list[MicroBatch]]
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        given = self.given
        return batches.load(
            dataset,
            given.collate_fn or (_compat.collate if self.is_batched else _as_it_is),
            steps,
            given.num_workers,
            steps_ahead=given.prefetch_factor,
            init_worker=partial(_begin_worker, given),
        )


def describe_loader(given: Any) -> Loader:
    if not isinstance(given, DataLoader):
        raise TrainingError(
            "the loader is not Paddle's, and elastic.init() has chosen Paddle. Give job.steps a "
            'paddle.io.DataLoader, or call elastic.init(framework="torch").'
        )
    return PaddleLoader(given)


def watch_loaders() -> None:
    guard_earlier_iterators(DataLoader)
    watch_iterators(DataLoader, PaddleLoader)


def _is_paddles(sampler: object) -> bool:
    return type(sampler).__module__.startswith("paddle.")


def _as_it_is(batch: Any) -> Any:
    return batch


def _begin_worker(given: Any, worker: int) -> None:
    _compat.set_worker_info(id=worker, num_workers=given.num_workers, dataset=given.dataset, seed=0)
    if given.worker_init_fn:
        given.worker_init_fn(worker)
