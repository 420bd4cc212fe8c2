"""The data of `job.steps`: each step with this rank's part of the global batch."""

import contextlib
import dataclasses
from collections.abc import Generator
from functools import partial
from typing import Any

from elastic.runtime.course import Course
from elastic.runtime.errors import TrainingError, check_count
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import Order
from elastic.runtime.step import Share, Step
from elastic.runtime.trainer import Collate


class Data:
    """As it is, none: the script loads its own."""

    def __init__(self, mesh: JobMesh) -> None:
        self._mesh = mesh

    @property
    def fields(self) -> dict[str, Any] | None:
        """What decides the samples of a step. Ranks compare it, and checkpoints hold it."""
        return None

    def kept_with(self, state: object) -> object:
        """The script's state, and whatever of the data's must be kept with it."""
        return state

    def steps(self, course: Course) -> Generator[Step, None, None]:
        """Called once the state has been restored."""
        yield from (Step(index, self._mesh, course, None) for index in course.indices)


class _Indexed(Data):
    def __init__(
        self, mesh: JobMesh, order: Order, dataset: Any, collate: Collate | None, loaders: int
    ) -> None:
        super().__init__(mesh)
        self._order, self._dataset, self._collate, self._loaders = order, dataset, collate, loaders

    @property
    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self._order)

    def steps(self, course: Course) -> Generator[Step, None, None]:
        mesh, order = self._mesh, self._order
        numbers = map(course.batch_of, course.indices)
        dealt = (order.dealt(number, mesh.data_rank, mesh.data_size) for number in numbers)
        loaded = mesh.trainer.load(self._dataset, self._collate, dealt, self._loaders)
        with contextlib.closing(loaded):
            for index, batches in zip(course.indices, loaded, strict=True):
                samples = partial(order.samples, course.batch_of(index))
                yield Step(index, mesh, course, Share(batches, samples))


def data_of(
    mesh: JobMesh,
    dataset: Any,
    global_batch: int | None,
    micro_batch: int | None,
    seed: int,
    shuffle: bool,
    collate: Collate | None,
    loaders: int,
) -> Data:
    check_count("loaders", loaders, least=0)
    order = _order_of(dataset, global_batch, micro_batch, seed, shuffle)
    return _Indexed(mesh, order, dataset, collate, loaders) if order else Data(mesh)


def _order_of(
    dataset: Any, global_batch: int | None, micro_batch: int | None, seed: int, shuffle: bool
) -> Order | None:
    if dataset is None:
        if global_batch is not None or micro_batch is not None:
            raise TrainingError("a batch size needs data. Give job.steps dataset= too.")
        return None
    if not _is_indexed(dataset):
        raise TrainingError(
            f"the dataset must have a length and be indexed, and a {type(dataset).__name__} is "
            "not. Pass the dataset itself, or leave dataset= out and load the data in the loop."
        )
    if not len(dataset):
        raise TrainingError("the dataset is empty.")
    if global_batch is None or micro_batch is None:
        raise TrainingError(
            "job.steps needs global_batch=, the samples in a step, and micro_batch=, how many of "
            "them a rank runs at once."
        )
    check_count("global_batch", global_batch)
    check_count("micro_batch", micro_batch)
    check_count("seed", seed, least=0)
    return Order(len(dataset), global_batch, micro_batch, seed, bool(shuffle))


def _is_indexed(dataset: Any) -> bool:
    # Paddle's has both methods, which only raise.
    is_stream = any(
        (kind.__module__.partition(".")[0], kind.__name__) == ("paddle", "IterableDataset")
        for kind in type(dataset).__mro__
    )
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream
