"""A stream as the data of `job.steps`."""

import contextlib
import copy
from collections import Counter
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.backend import Collate
from elastic.runtime.barrier import broadcast_text
from elastic.runtime.data.prefetch import prefetch
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.data.source import DataSource
from elastic.runtime.data.streams.positions import Positions, WithPositions
from elastic.runtime.data.streams.reading import (
    ShardRead,
    StepSamples,
    StreamAssignment,
    read_steps,
)
from elastic.runtime.data.streams.shard import Cursor, StreamConfig
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step

# A loader reads a whole window at once, and these cover for it meanwhile.
_STEPS_AHEAD = 8


class Stream(DataSource):
    """Reads this rank's shards, and keeps their positions beside the script's state."""

    def __init__(
        self,
        mesh: JobMesh,
        config: StreamConfig,
        assignment: StreamAssignment,
        *,
        collate: Collate | None,
        loaders: int,
    ) -> None:
        super().__init__(mesh)
        self._config = config
        self._assignment = assignment
        self._collate = collate
        self._loaders = loaders
        self._positions = Positions()
        # The samples that this rank runs, with no weight, when it has fewer than another.
        self._padding: list[Any] = []

    @property
    def fields(self) -> dict[str, Any]:
        return {
            "shards": self._assignment.shards,
            "global_batch": self._assignment.global_batch,
            "micro_batch": self._assignment.micro_batch,
            "seed": self._config.seed,
            "shuffle": self._config.window,
            "pack": self._config.pack,
        }

    def kept_with(self, state: object) -> object:
        if state is None:
            return None
        if not isinstance(state, dict):
            raise TrainingError(
                f"a stream's positions are kept beside the state, which must then be a dict, not "
                f'a {type(state).__name__}. Give one such as {{"model": model}}.'
            )
        return WithPositions(state, self._positions)

    def steps(self, loop: LoopContext) -> Generator[Step, None, None]:
        mesh = self._mesh
        positions = self._positions
        positions.keep_only(self._assignment.shards_of(mesh.data_rank), self._assignment.shards)
        if positions.batch == 0:
            self._config.source.check_start()
        readers = self._make_readers(loop)
        if self._loaders:
            results = prefetch(readers, mesh.backend.prepare_loader, depth=_STEPS_AHEAD)
        else:
            results = readers[0]
        batch_ranges = _batch_ranges(loop, positions.batch)
        with contextlib.closing(results):
            for index, batches in zip(loop.indices, batch_ranges, strict=True):
                parts = [next(results) for _ in readers]
                if batches.start == 0:
                    self._check_same_on_all_ranks(parts[0].first_sample)
                yield Step(index, mesh, loop, self._advance(batches, parts))

    def _make_readers(self, loop: LoopContext) -> list[Generator[StepSamples, None, None]]:
        """Divides this rank's shards among its loaders. Each gets a copy of their positions."""
        shards = list(self._positions.of_shard.items())
        count = min(self._loaders or 1, len(shards))
        return [
            read_steps(
                self._config,
                self._assignment,
                rank=self._mesh.data_rank,
                positions=dict(shards[reader::count]),
                batch_ranges=_batch_ranges(loop, self._positions.batch),
            )
            for reader in range(count)
        ]

    def _check_same_on_all_ranks(self, first_sample: str | None) -> None:
        """Refuses files in other orders, of which some would be read twice, and others never."""
        mesh = self._mesh
        if broadcast_text(mesh, str(first_sample), "begun its stream") != str(first_sample):
            raise TrainingError(
                f"{self._config.source.name} begins with another sample on rank {mesh.rank} than "
                "on rank 0. Give every rank the whole stream, with its files in one order: sort "
                "them, and shuffle them with a fixed seed."
            )

    def _advance(self, batches: range, parts: list[StepSamples]) -> LocalBatch:
        """Moves the positions past a step, and returns this rank's part of it.

        They move before the step runs, since the state is next saved when it is done.
        """
        positions = self._positions
        samples: dict[int, list[Any]] = {}
        for part in parts:
            samples |= part.samples
            positions.of_shard |= part.positions
        for batch in batches:
            reads = self._assignment.reads(batch)
            starts = []
            for read in reads:
                starts.append(positions.given[read.shard])
                positions.given[read.shard] += read.size
        positions.batch = batches.stop
        # From here on, `reads` and `starts` are of the last batch, which is the one trained on.
        rounds = max(Counter(read.rank for read in reads).values())
        loaded = self._load(batches[-1], samples, rounds)
        return LocalBatch(loaded, partial(_sample_names, reads, starts), len(reads))

    def _load(
        self, batch: int, samples: dict[int, list[Any]], rounds: int
    ) -> list[LoadedMicroBatch]:
        """Collates this rank's micro-batches, padded to the `rounds` that every rank runs."""
        dataset: list[Any] = []
        specs: list[MicroBatch] = []

        def add(number: int, added: list[Any], *, is_padding: bool) -> None:
            indices = list(range(len(dataset), len(dataset) + len(added)))
            specs.append(MicroBatch(indices, self._assignment.seed_of(batch, number), is_padding))
            dataset.extend(added)

        for number in sorted(samples):
            add(number, samples[number], is_padding=False)
        # Copies, since collate may change what it is given.
        if len(specs) < rounds and not self._padding:
            self._padding = copy.deepcopy(samples[min(samples)] if samples else self._look_ahead())
        while len(specs) < rounds:
            add(0, copy.deepcopy(self._padding), is_padding=True)
        (loaded,) = self._mesh.backend.load(dataset, self._collate, [specs], loaders=0)
        return loaded

    def _look_ahead(self) -> list[Any]:
        """Returns samples for a rank that has none of its own to repeat. No shard moves."""
        shard, position = next(iter(self._positions.of_shard.items()))
        with contextlib.closing(Cursor(self._config, shard, position)) as cursor:
            return cursor.take(min(self._assignment.micro_batch, self._assignment.global_batch))


def _batch_ranges(loop: LoopContext, next_batch: int) -> Iterator[range]:
    """Yields, for each step, the global batches that it reads. All but the last are skipped."""
    for trained in map(loop.batch_of, loop.indices):
        yield range(next_batch, trained + 1)
        next_batch = trained + 1


def _sample_names(reads: list[ShardRead], starts: list[int]) -> list[tuple[int, int]]:
    """Returns each sample of a global batch as its shard, and its number in that shard."""
    return [
        (read.shard, start + offset)
        for read, start in zip(reads, starts, strict=True)
        for offset in range(read.size)
    ]
