"""`job.evaluate`: one forward pass over a dataset, in which each sample counts once."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

from elastic.errors import TrainingError, check_count
from elastic.formatting import listed
from elastic.runtime.backend import Collate, Evaluator, LossFunction, WeightFunction
from elastic.runtime.data import same_dataset
from elastic.runtime.data.batches import host_seeded
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch, ceil_div, derive_seed
from elastic.runtime.data.source import check_is_numbered
from elastic.runtime.data.streams.hugging_face import is_split_by_node
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.runtime.passes import micro_batch_weight
from elastic.runtime.review.operations import gather

# Of a stream, ranks read so many rounds and then compare, which drains a pipeline.
_ROUNDS_AT_ONCE = 16
# How many results may stay on the device before they are read, which is a wait.
_MAX_UNREAD = 1024
_SEED = derive_seed(0, "evaluation")

# A key of the dict that `loss_fn` returns, or None for a lone number.
_Metric = str | None


def evaluate(
    mesh: JobMesh,
    model: Any,
    dataset: Any,
    *,
    loss_fn: LossFunction | None,
    weight: WeightFunction | None,
    micro_batch: int,
    collate: Collate | None,
    loaders: int,
) -> float | dict[str, float]:
    """Returns the weighted mean of `loss_fn` over the dataset, on every rank."""
    check_count("micro_batch", micro_batch)
    check_count("loaders", loaders, least=0)
    is_indexed = _check_dataset(dataset, loaders)
    evaluator = mesh.backend.evaluator(mesh, model, loss_fn)
    reader = _DatasetReader(mesh, evaluator, micro_batch=micro_batch, collate=collate)
    means = _Means(mesh, evaluator)
    # Before the time limit begins, since a rank may come late from work of its own.
    reader.check_same_count(len(dataset) if is_indexed else 0)
    batches = reader.read_indexed(dataset, loaders) if is_indexed else reader.read_stream(dataset)
    with (
        progress_reporter().evaluating() as note_progress,
        # So that a stream which shuffles itself does so alike on every rank.
        host_seeded(_SEED),
        evaluator.evaluating(_SEED),
        contextlib.closing(batches),
    ):
        for loaded in batches:
            batch_weight = micro_batch_weight(loaded, weight or evaluator.weight)
            measured = evaluator.measure(loaded, counts=batch_weight > 0)
            if measured is not None:
                means.add(measured[0], batch_weight)
            note_progress()
        if not reader.samples:
            hint = "" if is_indexed else " A generator can be read only once, so make a new one."
            raise TrainingError(f"the dataset is empty.{hint}")
        return means.all_reduce()


class _DatasetReader:
    """Gives micro-batches to the data ranks in turn, padded so that all run equally many."""

    def __init__(
        self, mesh: JobMesh, evaluator: Evaluator, *, micro_batch: int, collate: Collate | None
    ) -> None:
        self._mesh = mesh
        self._evaluator = evaluator
        self._micro_batch = micro_batch
        self._collate = collate
        # How many have been read, by all ranks.
        self.samples = 0

    def read_indexed(self, dataset: Any, loaders: int) -> Generator[LoadedMicroBatch, None, None]:
        # Of a stream, the first window stands for the rest.
        if len(dataset) and not self.samples:
            self._check_same_samples(dataset, loaders)
        specs = self._rounds(len(dataset), earlier_batches=self.samples // self._micro_batch)
        self.samples += len(dataset)
        rounds = self._mesh.backend.load(dataset, self._collate, specs, loaders)
        with contextlib.closing(rounds):
            yield from itertools.chain.from_iterable(rounds)

    def read_stream(self, dataset: Iterable[Any]) -> Generator[LoadedMicroBatch, None, None]:
        stream = iter(dataset)
        window_size = _ROUNDS_AT_ONCE * self._mesh.data_size * self._micro_batch
        while True:
            window = list(itertools.islice(stream, window_size))
            self.check_same_count(self.samples + len(window))
            yield from self.read_indexed(window, loaders=0)
            if len(window) < window_size:
                return

    def check_same_count(self, samples: int) -> None:
        """Refuses a dataset of which the ranks have different numbers of samples."""
        least, most = self._extremes(samples)
        if most != least:
            raise TrainingError(
                f"job.evaluate has found {least} samples on one rank and {most} on another. "
                "Give every rank the whole dataset, which is shared out here."
            )

    def _check_same_samples(self, dataset: Any, loaders: int) -> None:
        """Refuses equally long shares of a dataset, on every rank."""
        requests = [[index] for index in same_dataset.to_compare(range(len(dataset)))]
        problem = same_dataset.find_difference(
            self._mesh, dataset, source=dataset, requests=requests, has_workers=loaders > 0
        )
        _, any_differs = self._extremes(int(problem is not None))
        if any_differs:
            same_dataset.forget(dataset)
            raise TrainingError(
                "job.evaluate has found other samples on one rank than on another. "
                f"{same_dataset.FIX}"
            )

    def _extremes(self, own: int) -> tuple[int, int]:
        """Returns the least and the most of the ranks' numbers."""
        negated_least, most = self._mesh.reduce_on_host([-own, own], op="max")
        return -int(negated_least), int(most)

    def _rounds(self, length: int, earlier_batches: int) -> Iterator[list[MicroBatch]]:
        size = self._micro_batch
        total = ceil_div(length, size)
        for first in range(0, total, self._mesh.data_size):
            is_padding = first + self._mesh.data_rank >= total
            number = first if is_padding else first + self._mesh.data_rank
            samples = list(range(number * size, min(length, (number + 1) * size)))
            yield [MicroBatch(samples, derive_seed(_SEED, earlier_batches + number), is_padding)]


class _Means:
    """Weighted sums. Ranks that share a micro-batch all add it and its weight, which cancels."""

    def __init__(self, mesh: JobMesh, evaluator: Evaluator) -> None:
        self._mesh = mesh
        self._evaluator = evaluator
        self._sums: dict[_Metric, float] = {}
        # Each with its weight.
        self._unread: list[tuple[_Metric, Callable[[], float], float]] = []
        self._weight = 0.0

    def add(self, result: Any, weight: float) -> None:
        values = _metrics_in(result)
        if not self._sums:
            self._sums = dict.fromkeys(values, 0.0)
        if values.keys() != self._sums.keys():
            raise _metrics_differ(self._sums)
        # A mean over nothing is NaN, even times zero.
        if weight:
            for name, value in values.items():
                self._unread.append((name, self._start_reading(value), weight))
            self._weight += weight
        if len(self._unread) >= _MAX_UNREAD:
            self._read()

    def _start_reading(self, value: Any) -> Callable[[], float]:
        if isinstance(value, int | float):
            return lambda: float(value)
        return self._evaluator.start_reading(value)

    def _read(self) -> None:
        for name, read, weight in self._unread:
            self._sums[name] += read() * weight
        self._unread = []

    def all_reduce(self) -> float | dict[str, float]:
        """Returns the means over all ranks."""
        self._read()
        # The last rank's, since earlier pipeline stages have seen no result.
        names: list[_Metric] = gather(self._mesh, list(self._sums))[-1]
        has_other_names = bool(self._sums) and self._sums.keys() != set(names)
        terms = [self._sums.get(name, 0.0) for name in names]
        terms += [self._weight, float(has_other_names)]
        *sums, weight, ranks_with_other_names = self._mesh.reduce_on_host(terms)
        if ranks_with_other_names:
            raise _metrics_differ(names)
        if not weight:
            raise TrainingError(
                "nothing in the dataset has any weight, so there is no mean. Check its labels, "
                "and weight(batch)."
            )
        if names == [None]:
            return sums[0] / weight
        return {str(name): total / weight for name, total in zip(names, sums, strict=True)}


def _metrics_in(result: Any) -> dict[_Metric, Any]:
    if not isinstance(result, Mapping):
        return {None: _one_number(result, None)}
    if not (result and all(isinstance(name, str) for name in result)):
        raise TrainingError(f"loss_fn gave a dict with the keys {list(result)}. Use names.")
    return {name: _one_number(value, name) for name, value in result.items()}


def _one_number(value: Any, name: _Metric) -> Any:
    """Returns the value, if it is a number or a tensor of one."""
    if isinstance(value, int | float):
        return value
    shape = getattr(value, "shape", None)
    if shape is not None and all(length == 1 for length in shape):
        return value
    what = type(value).__name__ if shape is None else f"shape {list(shape)}"
    where = f" for {name!r}" if name else ""
    raise TrainingError(
        f"loss_fn gave {what}{where}. For job.evaluate it returns one number, the micro-batch's "
        "mean, or a dict of such numbers."
    )


def _metrics_differ(names: Iterable[_Metric]) -> TrainingError:
    given = listed([name or "a lone number" for name in names])
    return TrainingError(
        f"loss_fn gave {given} for one micro-batch, and not for another. Give the same each time."
    )


def _check_dataset(dataset: Any, loaders: int) -> bool:
    """Refuses what cannot be evaluated. Returns whether the dataset is indexed, or a stream."""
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
