"""Chooses the `DataSource` for the arguments of `job.steps`, and has the two simple kinds."""

import contextlib
import logging
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from elastic.errors import TrainingError, check_count
from elastic.formatting import listed
from elastic.runtime.backend import Collate, backend_plugins
from elastic.runtime.data.loaders.adapter import is_loader
from elastic.runtime.data.loaders.distributed import DistributedLoader
from elastic.runtime.data.loaders.iterator_watch import WATCH
from elastic.runtime.data.loaders.order import count_pass
from elastic.runtime.data.same_dataset import check_same_dataset, to_compare
from elastic.runtime.data.sampler import GlobalBatchSampler, WholeEpochs, ceil_div, seed_in_epoch
from elastic.runtime.data.source import DataSource, check_is_numbered
from elastic.runtime.data.streams.reading import StreamAssignment
from elastic.runtime.data.streams.shard import StreamConfig
from elastic.runtime.data.streams.sources import check_is_stream, is_stateful, source_of
from elastic.runtime.data.streams.stream import Stream
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step

log = logging.getLogger(__name__)

# How many samples of a stream are shuffled together, unless the script says. It may never change.
_SHUFFLE_WINDOW = 256


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The keyword arguments of `job.steps`, as the script has given them."""

    dataset: Any = None
    global_batch: int | None = None
    micro_batch: int | None = None
    seed: int = 0
    shuffle: bool | int = True
    collate: Collate | None = None
    loaders: int = 0
    shards: int | None = None
    pack: int | None = None

    @property
    def is_for_stream(self) -> bool:
        return self.shards is not None or self.pack is not None

    def batch_sizes(self) -> tuple[int, int]:
        """Returns the global batch and the micro-batch, which a dataset needs."""
        if self.global_batch is None or self.micro_batch is None:
            raise TrainingError(
                "job.steps needs global_batch=, the samples in a step, and micro_batch=, how many "
                "of them a rank runs at once."
            )
        check_count("global_batch", self.global_batch)
        check_count("micro_batch", self.micro_batch)
        check_count("seed", self.seed, least=0)
        return self.global_batch, self.micro_batch


def data_of(
    mesh: JobMesh,
    options: DataOptions,
    *,
    loader: object = None,
    epoch: int | None = None,
    is_one_pass: bool = False,
) -> DataSource:
    """Returns the data of a loop. `loader` is what the script has given in place of a total."""
    for plugin in backend_plugins():
        plugin.guard_libraries()
    WATCH.has_begun = True
    dataset = options.dataset
    # From an integration, such as that with Hugging Face's Trainer.
    if isinstance(dataset, DataSource):
        return dataset
    if loader is not None or is_loader(dataset):
        return _from_loader(mesh, options, loader=loader, epoch=epoch)
    check_count("loaders", options.loaders, least=0)
    if dataset is None:
        _check_needs_no_data(options)
        return _ScriptData(mesh)
    if _is_indexed(dataset) and not (options.is_for_stream and is_stateful(dataset)):
        return _from_indexed(mesh, options, epoch=epoch, is_one_pass=is_one_pass)
    return _from_stream(mesh, options, epoch=epoch)


class _ScriptStep(Step):
    """A step whose data the script loads. It notes whether the script has asked which batch."""

    was_asked = False

    @property
    def batch_index(self) -> int:
        self.was_asked = True
        return super().batch_index


class _ScriptData(DataSource):
    """No dataset: the script loads its own, so it alone can leave out the skipped batches."""

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        previous = None
        for index in loop.indices:
            if previous and not previous.was_asked and loop.follows_skip(index):
                raise TrainingError(
                    "--skip-batches would have no effect: job.steps has no dataset=, and the "
                    "script does not read step.batch_index. Load each step's data by that number."
                )
            step = _ScriptStep(index, self._mesh, loop, None)
            if not loop.is_left_out(index):
                previous = step
            yield step


class _IndexedData(DataSource):
    """A dataset that has a length and is indexed."""

    def __init__(self, mesh: JobMesh, sampler: GlobalBatchSampler, options: DataOptions) -> None:
        super().__init__(mesh)
        self._sampler = sampler
        self._options = options

    @property
    def length(self) -> int:
        return self._sampler.steps_in_epoch

    @property
    def fields(self) -> dict[str, Any]:
        sampler = self._sampler
        return {
            "length": sampler.length,
            "global_batch": sampler.global_batch,
            "micro_batch": sampler.micro_batch,
            # The script's, from which the sampler's may be derived.
            "seed": self._options.seed,
            "shuffle": sampler.shuffle,
        }

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        mesh = self._mesh
        sampler = self._sampler
        options = self._options
        requests = [[index] for index in to_compare(range(sampler.length))]
        check_same_dataset(
            mesh,
            options.dataset,
            source=options.dataset,
            requests=requests,
            has_workers=options.loaders > 0,
        )
        specs = (
            sampler.micro_batches(loop.batch_of(index), mesh.data_rank, mesh.data_size)
            for index in loop.indices
        )
        loaded = mesh.backend.load(options.dataset, options.collate, specs, options.loaders)
        with contextlib.closing(loaded):
            for index, batches in zip(loop.indices, loaded, strict=True):
                number = loop.batch_of(index)
                samples = partial(sampler.samples, number)
                local_batch = LocalBatch(batches, samples, sampler.count_micro_batches(number))
                yield Step(index, mesh, loop, local_batch)


def _check_needs_no_data(options: DataOptions) -> None:
    has_batch_size = options.global_batch is not None or options.micro_batch is not None
    if has_batch_size or options.is_for_stream:
        what = "a stream's shards= or pack=" if options.is_for_stream else "a batch size"
        raise TrainingError(f"{what} needs data. Give job.steps dataset= too.")


def _from_loader(
    mesh: JobMesh, options: DataOptions, *, loader: object, epoch: int | None
) -> DataSource:
    is_given = {
        "collate=": options.collate is not None,
        "shards=": options.shards is not None,
        "pack=": options.pack is not None,
        "loaders=": bool(options.loaders),
        "shuffle=": options.shuffle is not True and options.shuffle is not None,
        "dataset=": loader is not None and options.dataset is not None,
    }
    if loader is None:
        loader = options.dataset
    if not is_loader(loader):
        raise TrainingError(
            f"job.steps takes a number of steps or a DataLoader first, not a "
            f"{type(loader).__name__}. Give a dataset as dataset=."
        )
    if needless := [name for name in is_given if is_given[name]]:
        raise TrainingError(
            f"a DataLoader says itself how its data is loaded. Leave {listed(needless)} out of "
            "job.steps."
        )
    return DistributedLoader(
        mesh,
        mesh.backend.describe_loader(loader),
        global_batch=options.global_batch,
        micro_batch=options.micro_batch,
        seed=options.seed,
        epoch=epoch,
    )


def _from_indexed(
    mesh: JobMesh, options: DataOptions, *, epoch: int | None, is_one_pass: bool
) -> DataSource:
    dataset = options.dataset
    check_is_numbered(dataset)
    if options.is_for_stream:
        raise TrainingError(
            f"shards= and pack= are for a stream, and this {type(dataset).__name__} has a length "
            "and is indexed. Leave them out: it resumes on any number of ranks as it is."
        )
    if not len(dataset):
        raise TrainingError("the dataset is empty.")
    sizes = len(dataset), *options.batch_sizes()
    shuffle = bool(options.shuffle)
    sampler: GlobalBatchSampler
    if is_one_pass:
        first_epoch = count_pass(f"dataset/{len(dataset)}") if epoch is None else epoch
        sampler = WholeEpochs(*sizes, seed=options.seed, shuffle=shuffle, first_epoch=first_epoch)
    else:
        seed = seed_in_epoch(options.seed, epoch)
        sampler = GlobalBatchSampler(*sizes, seed=seed, shuffle=shuffle)
    log.debug("the dataset is indexed, and sampled by %s", sampler)
    return _IndexedData(mesh, sampler, options)


def _from_stream(mesh: JobMesh, options: DataOptions, *, epoch: int | None) -> DataSource:
    check_is_stream(options.dataset)
    global_batch, micro_batch = options.batch_sizes()
    shards = options.shards
    if shards is None:
        raise TrainingError(
            "a stream needs shards=, the number of parts in which it is read for the whole of the "
            f"job. With shards={ceil_div(global_batch, micro_batch)}, one for each micro-batch of "
            "a step, any number of ranks shares the work evenly."
        )
    check_count("shards", shards)
    if options.pack is not None:
        check_count("pack", options.pack)
    window = _SHUFFLE_WINDOW if options.shuffle is True else options.shuffle or 1
    check_count("shuffle", window)
    config = StreamConfig(
        source=source_of(options.dataset, shards),
        window=window,
        seed=options.seed,
        pack=options.pack,
        epoch=epoch,
    )
    assignment = StreamAssignment(
        shards=shards,
        global_batch=global_batch,
        micro_batch=micro_batch,
        seed=seed_in_epoch(options.seed, epoch),
        ranks=mesh.data_size,
    )
    log.debug("the dataset is a stream, and read by %s", assignment)
    return Stream(mesh, config, assignment, collate=options.collate, loaders=options.loaders)


def _is_indexed(dataset: Any) -> bool:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        return False
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(dataset).__mro__]
    # Paddle's has both methods, which only raise, and so does the one that torch's inherits.
    if ("paddle", "IterableDataset") in kinds:
        return False
    is_inherited = getattr(dataset.__getitem__, "__module__", None) == "torch.utils.data.dataset"
    return not (("torch", "IterableDataset") in kinds and is_inherited)
