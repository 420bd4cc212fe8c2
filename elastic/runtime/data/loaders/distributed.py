"""A script's `DataLoader` as the data of `job.steps`."""

import contextlib
import itertools
from collections.abc import Generator
from functools import partial
from typing import Any

from elastic.errors import TrainingError, check_count
from elastic.runtime.data.loaders.adapter import LoaderAdapter, length_of
from elastic.runtime.data.loaders.lengths import check_length_was_not_used
from elastic.runtime.data.loaders.order import PassSampler, count_pass
from elastic.runtime.data.same_dataset import check_same_dataset, to_compare
from elastic.runtime.data.sampler import ceil_div, derive_seed, round_robin
from elastic.runtime.data.source import DataSource
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step


class DistributedLoader(DataSource):
    """Divides a loader's batches among the data ranks, as the micro-batches of its steps.

    Each pass over the loader begins with a new step.
    """

    def __init__(
        self,
        mesh: JobMesh,
        loader: LoaderAdapter,
        *,
        global_batch: int | None,
        micro_batch: int | None,
        seed: int,
        epoch: int | None,
    ) -> None:
        super().__init__(mesh)
        loader.check_is_plain()
        check_count("seed", seed, least=0)
        self._loader = loader
        self._seed = seed
        self._batches = _count_batches(loader)
        self._global_batch, self._micro_batch = _batch_sizes(loader, global_batch, micro_batch)
        self._batches_in_step = self._global_batch // self._micro_batch
        check_length_was_not_used(loader, batches=self._batches, steps=self.length)
        self._epoch = count_pass(loader.name) if epoch is None else epoch

    @property
    def length(self) -> int:
        return ceil_div(self._batches, self._batches_in_step)

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "length": length_of(self._loader.dataset),
            "len(loader)": self._batches,
            "global_batch": self._global_batch,
            "micro_batch": self._micro_batch,
            "seed": self._seed,
        }

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        sampler = PassSampler(
            self._mesh,
            self._loader,
            batches=self._batches,
            seed=self._seed,
            settings=repr(self.fields),
        )
        first_pass = self._epoch * ceil_div(loop.indices.stop, self.length)

        def pass_of(index: int) -> int:
            return first_pass + loop.batch_of(index) // self.length

        # One pass at a time, so that no worker's prefetching decides when the next is drawn.
        for number, grouped in itertools.groupby(loop.indices, pass_of):
            indices = list(grouped)
            is_resumed = indices[0] > 0 and pass_of(indices[0] - 1) == number
            batches = sampler.draw(number, is_resumed=is_resumed)
            yield from self._steps_of_pass(loop, indices, number=number, batches=batches)

    def _steps_of_pass(
        self, loop: LoopContext, indices: list[int], *, number: int, batches: list[Any]
    ) -> Generator[Step, None, None]:
        mesh = self._mesh
        dataset = self._loader.dataset
        if not self._loader.is_batched:
            dataset = _Unbatched(dataset)
            batches = [
                index if isinstance(index, list) else _OneIndex([index]) for index in batches
            ]
        if indices[0] == loop.indices[0]:
            requests = [
                batch[:1] if self._loader.is_batched else batch for batch in to_compare(batches)
            ]
            check_same_dataset(
                mesh,
                self._loader.dataset,
                source=dataset,
                requests=requests,
                has_workers=self._loader.original.num_workers > 0,
            )

        def batches_of(index: int) -> list[list[Any]]:
            start = loop.batch_of(index) % self.length * self._batches_in_step
            return batches[start : start + self._batches_in_step]

        def seed_of(index: int) -> int:
            return derive_seed(self._seed, "pass", number, loop.batch_of(index))

        specs = (
            round_robin(
                batches_of(index), seed_of(index), rank=mesh.data_rank, ranks=mesh.data_size
            )
            for index in indices
        )
        with contextlib.closing(self._loader.load(dataset, specs)) as loaded:
            for index, own in zip(indices, loaded, strict=True):
                of_step = batches_of(index)
                local_batch = LocalBatch(own, partial(_joined, of_step), len(of_step))
                yield Step(index, mesh, loop, local_batch)


class _OneIndex(list[Any]):
    """Stands for its only item, as the index of a dataset whose items are batches."""


class _Unbatched:
    """The dataset of a loader with `batch_size=None`, which gets the sampler's items whole."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitems__(self, indices: list[Any]) -> Any:
        return self._dataset[indices[0] if isinstance(indices, _OneIndex) else indices]


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [index for batch in batches for index in batch]


def _count_batches(loader: LoaderAdapter) -> int:
    """Returns how many batches one process gets in a pass, or refuses the loader."""
    if loader.is_iterable:
        raise TrainingError(
            f"the loader's {type(loader.dataset).__name__} is an IterableDataset, which a "
            "DataLoader cannot resume. Give job.steps the stream itself, as dataset= with "
            "shards=, or give the loader a dataset that is indexed."
        )
    with loader.in_one_process():
        batches = length_of(loader.index_sampler)
    if batches is None:
        raise TrainingError(
            f"the loader's {type(loader.samplers[-1]).__name__} has no length, so a pass over it "
            "has no end to count from. Give it __len__, and have it stop after that many."
        )
    if not batches:
        raise TrainingError(
            "the loader gives no batch. Give it more samples, a smaller batch_size or "
            "drop_last=False."
        )
    return batches


def _batch_sizes(
    loader: LoaderAdapter, global_batch: int | None, micro_batch: int | None
) -> tuple[int, int]:
    """Returns the global batch and the micro-batch."""
    size = loader.batch_size
    if micro_batch is not None:
        check_count("micro_batch", micro_batch)
        if size not in (None, micro_batch):
            raise TrainingError(
                f"micro_batch is {micro_batch}, and the loader's batch size is {size}. Leave "
                "micro_batch= out: the loader's batches are the micro-batches."
            )
    size = size or micro_batch
    if global_batch is None:
        return size or 1, size or 1
    check_count("global_batch", global_batch)
    if size is None:
        raise TrainingError(
            f"the loader's {type(loader.index_sampler).__name__} has no batch_size, so "
            "global_batch does not say how many of its batches make a step. Give micro_batch= "
            "too, as the usual size of one."
        )
    if global_batch % size:
        raise TrainingError(
            f"global_batch is {global_batch}, which is no multiple of the loader's batch size, "
            f"{size}. Use one such as {ceil_div(global_batch, size) * size}."
        )
    return global_batch, size
