"""The data of `job.steps`: each step with this rank's part of the global batch."""

import contextlib
from collections.abc import Generator
from functools import partial
from typing import Any

from elastic.errors import TrainingError, check_count
from elastic.formatting import listed
from elastic.runtime.backend import Collate, backend_plugins
from elastic.runtime.data.loaders.adapter import is_loader
from elastic.runtime.data.loaders.distributed import DealtLoader
from elastic.runtime.data.loaders.iterator_watch import WATCH
from elastic.runtime.data.loaders.order import count_pass
from elastic.runtime.data.sampler import GlobalBatchSampler, WholeEpochs, seed_in_epoch
from elastic.runtime.data.source import DataSource, check_is_numbered
from elastic.runtime.data.streams.reading import StreamAssignment
from elastic.runtime.data.streams.shard import StreamConfig
from elastic.runtime.data.streams.sources import check_is_stream, has_state, source_of
from elastic.runtime.data.streams.stream import Stream
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step

# How many samples of a stream are shuffled together, unless the script says. It may never change.
_WINDOW = 256


class _OwnStep(Step):
    """A step whose data the script loads, which notes whether the script has asked which."""

    was_asked = False

    @property
    def batch_index(self) -> int:
        self.was_asked = True
        return super().batch_index


class _OwnData(DataSource):
    """No dataset: the script loads its own, so it alone can leave out the skipped batches."""

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        previous = None
        for index in loop.indices:
            if previous and not previous.was_asked and loop.follows_skip(index):
                raise TrainingError(
                    "--skip-batches would have no effect: job.steps has no dataset=, and the "
                    "script does not read step.batch_index. Load each step's data by that number."
                )
            step = _OwnStep(index, self._mesh, loop, None)
            if not loop.is_left_out(index):
                previous = step
            yield step


class _Indexed(DataSource):
    def __init__(
        self,
        mesh: JobMesh,
        order: GlobalBatchSampler,
        *,
        dataset: Any,
        collate: Collate | None,
        loaders: int,
        seed: int,
    ) -> None:
        """`seed` is the script's, from which the order's may be derived."""
        super().__init__(mesh)
        self._seed = seed
        self._order = order
        self._dataset = dataset
        self._collate = collate
        self._loaders = loaders

    @property
    def length(self) -> int:
        return -(-self._order.length // self._order.global_batch)

    @property
    def fields(self) -> dict[str, Any]:
        order = self._order
        return {
            "length": order.length,
            "global_batch": order.global_batch,
            "micro_batch": order.micro_batch,
            "seed": self._seed,
            "shuffle": order.shuffle,
        }

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        mesh = self._mesh
        order = self._order
        numbers = map(loop.batch_of, loop.indices)
        dealt = (order.dealt(number, mesh.data_rank, mesh.data_size) for number in numbers)
        loaded = mesh.backend.load(self._dataset, self._collate, dealt, self._loaders)
        with contextlib.closing(loaded):
            for index, batches in zip(loop.indices, loaded, strict=True):
                number = loop.batch_of(index)
                samples = partial(order.samples, number)
                share = LocalBatch(batches, samples, order.micro_batches_in(number))
                yield Step(index, mesh, loop, share)


def data_of(
    mesh: JobMesh,
    dataset: Any,
    *,
    global_batch: int | None,
    micro_batch: int | None,
    seed: int,
    shuffle: bool | int,
    collate: Collate | None,
    loaders: int,
    shards: int | None,
    pack: int | None,
    loader: Any = None,
    epoch: int | None = None,
    is_one_pass: bool = False,
) -> DataSource:
    """`loader` is what the script has given in place of a number of steps."""
    for plugin in backend_plugins():
        plugin.guard_libraries()
    WATCH.has_begun = True
    # From an integration, such as that with Hugging Face's Trainer.
    if isinstance(dataset, DataSource):
        return dataset
    if loader is not None or is_loader(dataset):
        others = {"collate": collate, "shards": shards, "pack": pack, "loaders": loaders or None}
        others["shuffle"] = None if shuffle is True else shuffle
        others["dataset"] = None if loader is None else dataset
        given = dataset if loader is None else loader
        _check_loader(given, [name for name, value in others.items() if value is not None])
        return DealtLoader(
            mesh,
            mesh.backend.describe_loader(given),
            global_batch=global_batch,
            micro_batch=micro_batch,
            seed=seed,
            epoch=epoch,
        )
    check_count("loaders", loaders, least=0)
    is_for_stream = shards is not None or pack is not None
    if dataset is None:
        if global_batch is not None or micro_batch is not None or is_for_stream:
            what = "a stream's shards= or pack=" if is_for_stream else "a batch size"
            raise TrainingError(f"{what} needs data. Give job.steps dataset= too.")
        return _OwnData(mesh)
    is_indexed = _is_indexed(dataset) and not (is_for_stream and has_state(dataset))
    if is_indexed:
        _check_indexed(dataset, is_for_stream)
    else:
        check_is_stream(dataset)
    if global_batch is None or micro_batch is None:
        raise TrainingError(
            "job.steps needs global_batch=, the samples in a step, and micro_batch=, how many of "
            "them a rank runs at once."
        )
    check_count("global_batch", global_batch)
    check_count("micro_batch", micro_batch)
    check_count("seed", seed, least=0)
    if is_indexed:
        sizes = len(dataset), global_batch, micro_batch
        order = GlobalBatchSampler(*sizes, seed=seed_in_epoch(seed, epoch), shuffle=bool(shuffle))
        if is_one_pass:
            first = count_pass(f"dataset/{len(dataset)}") if epoch is None else epoch
            order = WholeEpochs(*sizes, seed=seed, shuffle=bool(shuffle), first_epoch=first)
        return _Indexed(mesh, order, dataset=dataset, collate=collate, loaders=loaders, seed=seed)

    if shards is None:
        raise TrainingError(
            "a stream needs shards=, the number of parts in which it is read for the whole of the "
            f"job. With shards={-(-global_batch // micro_batch)}, one for each micro-batch of a "
            "step, any number of ranks shares the work evenly."
        )
    check_count("shards", shards)
    if pack is not None:
        check_count("pack", pack)
    window = _WINDOW if shuffle is True else shuffle or 1
    check_count("shuffle", window)
    recipe = StreamConfig(source_of(dataset, shards), window, seed, pack, epoch)
    dealing = StreamAssignment(
        shards, global_batch, micro_batch, seed_in_epoch(seed, epoch), mesh.data_size
    )
    return Stream(mesh, recipe, dealing, collate, loaders)


def _check_loader(loader: object, other_arguments: list[str]) -> None:
    if not is_loader(loader):
        raise TrainingError(
            f"job.steps takes a number of steps or a DataLoader first, not a "
            f"{type(loader).__name__}. Give a dataset as dataset=."
        )
    if other_arguments:
        names = listed([f"{name}=" for name in other_arguments])
        raise TrainingError(
            f"a DataLoader says itself how its data is loaded. Leave {names} out of job.steps."
        )


def _check_indexed(dataset: Any, is_for_stream: bool) -> None:
    check_is_numbered(dataset)
    if is_for_stream:
        raise TrainingError(
            f"shards= and pack= are for a stream, and this {type(dataset).__name__} has a length "
            "and is indexed. Leave them out: it resumes on any number of ranks as it is."
        )
    if not len(dataset):
        raise TrainingError("the dataset is empty.")


def _is_indexed(dataset: Any) -> bool:
    kinds = [(it.__module__.partition(".")[0], it.__name__) for it in type(dataset).__mro__]
    # Paddle's has both methods, which only raise, and so does the one that torch's inherits.
    getter = getattr(getattr(dataset, "__getitem__", None), "__module__", None)
    is_stream = ("paddle", "IterableDataset") in kinds or (
        ("torch", "IterableDataset") in kinds and getter == "torch.utils.data.dataset"
    )
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream
