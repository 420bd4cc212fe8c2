"""`job.steps`: the training loop's steps, each with this rank's part of the global batch."""

import contextlib
from collections.abc import Generator
from typing import Any

from elastic.runtime.errors import TrainingError, check_count
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import Order
from elastic.runtime.trainer import Collate, Loaded, LossFunction, WeightFunction


class Step:
    def __init__(
        self, index: int, mesh: JobMesh, order: Order | None, batches: list[Loaded]
    ) -> None:
        self.index = index
        self._mesh, self._order, self._batches = mesh, order, batches

    @property
    def samples(self) -> list[int]:
        """The global batch, as indices into the dataset."""
        return self._need_order("samples").samples(self.index)

    def forward_backward(
        self, model: Any, loss_fn: LossFunction | None = None, weight: WeightFunction | None = None
    ) -> Any:
        """Adds the gradients of the global batch's mean loss, which it returns on every rank."""
        self._need_order("forward_backward")
        mesh = self._mesh
        return mesh.trainer.forward_backward(mesh, model, self._batches, loss_fn, weight)

    def _need_order(self, name: str) -> Order:
        if self._order is None:
            raise TrainingError(
                f"step.{name} needs data. Give job.steps dataset= and global_batch=."
            )
        return self._order


def order_of(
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


def steps_of(
    indices: range,
    mesh: JobMesh,
    order: Order | None,
    dataset: Any,
    collate: Collate | None,
    loaders: int,
) -> Generator[Step, None, None]:
    if order is None:
        yield from (Step(index, mesh, None, []) for index in indices)
        return
    dealt = (order.dealt(index, mesh.data_rank, mesh.data_size) for index in indices)
    with contextlib.closing(mesh.trainer.load(dataset, collate, dealt, loaders)) as loaded:
        for index, batches in zip(indices, loaded, strict=True):
            yield Step(index, mesh, order, batches)
