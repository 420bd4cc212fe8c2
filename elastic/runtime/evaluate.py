"""`job.evaluate`: one forward pass over a dataset, in which each sample counts once."""

import contextlib
import itertools
import json
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from elastic.errors import TrainingError, check_count
from elastic.formatting import listed
from elastic.runtime.backend import (
    Collate,
    Evaluator,
    LoadedMicroBatch,
    LossFunction,
    WeightFunction,
)
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import MicroBatch, derive_seed
from elastic.runtime.data.source import check_is_numbered
from elastic.runtime.data.streams.sources import is_split_by_node
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import micro_batch_weight
from elastic.runtime.monitor.heartbeat import progress_reporter

# Of a stream, ranks read so many rounds and then compare, which drains a pipeline.
_ROUNDS_AT_ONCE = 16
_SEED = derive_seed(0, "evaluation")


def evaluate(
    mesh: JobMesh,
    model: Any,
    dataset: Any,
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    micro_batch: int,
    collate: Collate | None,
    loaders: int,
) -> float | dict[str, float]:
    check_count("micro_batch", micro_batch)
    check_count("loaders", loaders, least=0)
    is_indexed = _is_indexed(dataset, loaders)
    evaluator = mesh.backend.evaluator(mesh, model, loss_fn)
    dealer = _Dealer(mesh, evaluator, micro_batch, collate)
    means = _Means(mesh, evaluator)
    # Before the watch begins, since a rank may come late from work of its own.
    dealer.check_alike(len(dataset) if is_indexed else 0)
    loaded = dealer.indexed(dataset, loaders) if is_indexed else dealer.streamed(dataset)
    with (
        progress_reporter().evaluating() as progress,
        # So that a stream which shuffles itself does so alike on every rank.
        host_seeded(_SEED),
        evaluator.in_force(_SEED),
        contextlib.closing(loaded),
    ):
        for one in loaded:
            own = micro_batch_weight(one, weight or evaluator.weight)
            if (found := evaluator.measure(one, counts=own > 0)) is not None:
                means.add(found[0], own)
            progress()
        if not dealer.samples:
            hint = "" if is_indexed else " A generator can be read only once, so make a new one."
            raise TrainingError(f"the dataset is empty.{hint}")
        return means.of_all_ranks()


class _Dealer:
    """Micro-batches go to the data ranks in turn, and all of those run equally many."""

    def __init__(
        self, mesh: JobMesh, evaluator: Evaluator, size: int, collate: Collate | None
    ) -> None:
        self._mesh = mesh
        self._evaluator = evaluator
        self._size = size
        self._collate = collate
        self.samples = 0

    def indexed(self, dataset: Any, loaders: int) -> Generator[LoadedMicroBatch, None, None]:
        dealt = self._dealt(len(dataset), self.samples // self._size)
        self.samples += len(dataset)
        rounds = self._mesh.backend.load(dataset, self._collate, dealt, loaders)
        with contextlib.closing(rounds):
            yield from itertools.chain.from_iterable(rounds)

    def streamed(self, dataset: Iterable[Any]) -> Generator[LoadedMicroBatch, None, None]:
        stream = iter(dataset)
        most = _ROUNDS_AT_ONCE * self._mesh.data_size * self._size
        while True:
            window = list(itertools.islice(stream, most))
            self.check_alike(self.samples + len(window))
            yield from self.indexed(window, loaders=0)
            if len(window) < most:
                return

    def check_alike(self, samples: int) -> None:
        if self._mesh.sizes.world_size > 1:
            self._mesh.group().all_reduce(
                ends := self._evaluator.doubles([samples, -samples]), "max"
            )
            if (most := int(ends[0])) != (least := -int(ends[1])):
                raise TrainingError(
                    f"job.evaluate has found {least} samples on one rank and {most} on another. "
                    "Give every rank the whole dataset, which is shared out here."
                )

    def _dealt(self, length: int, earlier: int) -> Iterator[list[MicroBatch]]:
        size = self._size
        total = -(-length // self._size)
        for first in range(0, total, self._mesh.data_size):
            is_padding = first + self._mesh.data_rank >= total
            number = first if is_padding else first + self._mesh.data_rank
            samples = list(range(number * size, min(length, (number + 1) * size)))
            yield [MicroBatch(samples, derive_seed(_SEED, earlier + number), is_padding)]


class _Means:
    """Ranks that share a micro-batch all add it, and its weight too, which leaves the mean."""

    def __init__(self, mesh: JobMesh, evaluator: Evaluator) -> None:
        self._mesh = mesh
        self._doubles = evaluator.doubles
        # A lone number has no name.
        self._sums: dict[str | None, float] = {}
        self._weight = 0.0

    def add(self, result: Any, weight: float) -> None:
        values = _numbers_in(result)
        self._sums = self._sums or dict.fromkeys(values, 0.0)
        if values.keys() != self._sums.keys():
            raise _other_names(self._sums)
        # A mean over nothing is NaN, even times zero.
        for name, value in values.items() if weight else ():
            self._sums[name] += value * weight
        self._weight += weight

    def of_all_ranks(self) -> float | dict[str, float]:
        names = self._names_of_last_rank()
        is_odd = bool(self._sums) and self._sums.keys() != set(names)
        found = [*(self._sums.get(name, 0.0) for name in names), self._weight, float(is_odd)]
        if self._mesh.sizes.world_size > 1:
            self._mesh.group().all_reduce(totals := self._doubles(found))
            found = totals.tolist()
        *sums, weight, odd_ranks = found
        if odd_ranks:
            raise _other_names(names)
        if not weight:
            raise TrainingError(
                "nothing in the dataset has any weight, so there is no mean. Check its labels, "
                "and weight(batch)."
            )
        means = {name: it / weight for name, it in zip(names, sums, strict=True)}
        return means.get(None, means)  # type: ignore[arg-type]

    def _names_of_last_rank(self) -> list[str | None]:
        """It is on the last pipeline stage, and the others have seen no result."""
        if not (last := self._mesh.sizes.world_size - 1):
            return list(self._sums)
        group = self._mesh.group()
        text = json.dumps(list(self._sums)).encode()
        group.broadcast(length := self._doubles([len(text)]), last)
        size = int(length[0])
        group.broadcast(codes := self._doubles(list(text.ljust(size)[:size])), last)
        names: list[str | None] = json.loads(bytes(map(int, codes.tolist())))
        return names


def _numbers_in(result: Any) -> dict[str | None, float]:
    is_named = isinstance(result, Mapping)
    if is_named and not (result and all(isinstance(name, str) for name in result)):
        raise TrainingError(f"loss_fn gave a dict with the keys {list(result)}. Use names.")
    named = result if is_named else {None: result}
    return {name: _number(value, name) for name, value in named.items()}


def _number(value: Any, name: str | None) -> float:
    if isinstance(value, int | float):
        return float(value)
    shape = getattr(value, "shape", None)
    if shape is not None and all(length == 1 for length in shape):
        return float(value.item())
    what = type(value).__name__ if shape is None else f"shape {list(shape)}"
    raise TrainingError(
        f"loss_fn gave {what}{f' for {name!r}' if name else ''}. For job.evaluate it returns one "
        "number, the micro-batch's mean, or a dict of such numbers."
    )


def _other_names(names: Iterable[str | None]) -> TrainingError:
    given = listed([name or "a lone number" for name in names])
    return TrainingError(
        f"loss_fn gave {given} for one micro-batch, and not for another. Give the same each time."
    )


def _is_indexed(dataset: Any, loaders: int) -> bool:
    kinds = {kind.__name__ for kind in type(dataset).__mro__}
    if "DataLoader" in kinds:
        raise TrainingError("job.evaluate makes the batches itself. Give it the loader's dataset.")
    # torch's and Paddle's streams have a `__getitem__`, which only raises.
    is_stream = "IterableDataset" in kinds
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream:
        check_is_numbered(dataset)
        return True
    if not isinstance(dataset, Iterable):
        raise TrainingError(
            f"job.evaluate takes the model, and then a dataset that is indexed or iterable. A "
            f"{type(dataset).__name__} is neither."
        )
    # Equally long parts would pass the count, and each rank would measure only a share of its own.
    if is_stream and is_split_by_node(dataset):
        raise TrainingError(
            "split_dataset_by_node() gives each rank other samples. Give job.evaluate the whole "
            "stream, which is shared out here."
        )
    if loaders:
        raise TrainingError("loaders= needs a dataset that has a length and is indexed.")
    return False
