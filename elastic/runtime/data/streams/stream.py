"""A stream as the data of `job.steps`."""

import contextlib
import copy
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.backend import Collate, LoadedMicroBatch
from elastic.runtime.data import prefetch as loaders
from elastic.runtime.data.sampler import MicroBatch
from elastic.runtime.data.source import DataSource
from elastic.runtime.data.streams import reading
from elastic.runtime.data.streams.positions import Positions, WithPositions
from elastic.runtime.data.streams.reading import ShardRead, StreamAssignment, rounds_for
from elastic.runtime.data.streams.shard import Cursor, StreamConfig
from elastic.runtime.first_rank import text_of_rank_0
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step import LocalBatch, LoopContext, Step


class Stream(DataSource):
    def __init__(
        self,
        mesh: JobMesh,
        recipe: StreamConfig,
        dealing: StreamAssignment,
        collate: Collate | None,
        loaders: int,
    ) -> None:
        super().__init__(mesh)
        self._recipe = recipe
        self._dealing = dealing
        self._collate = collate
        self._loaders = loaders
        self._positions = Positions()
        self._filler: list[Any] = []

    @property
    def fields(self) -> dict[str, Any]:
        dealing = self._dealing
        return {
            "shards": dealing.shards,
            "global_batch": dealing.global_batch,
            "micro_batch": dealing.micro_batch,
            "seed": self._recipe.seed,
            "shuffle": self._recipe.window,
            "pack": self._recipe.pack,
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
        dealing = self._dealing
        positions = self._positions
        positions.keep_only(dealing.shards_of(mesh.data_rank), dealing.shards)
        if positions.batch == 0:
            self._recipe.source.check_start()
        stretches = partial(_stretches, loop, positions.batch)
        # Each has its own copy of the positions, and of what is to be read.
        own = list(positions.of_shard.items())
        count = self._loaders or 1
        readers = [
            reading.read(self._recipe, dealing, mesh.data_rank, dict(some), stretches())
            for turn in range(count)
            if (some := own[turn::count])
        ]
        with contextlib.ExitStack() as stack:
            reads: Iterator[list[reading.Read]]
            if self._loaders:
                ahead = loaders.ahead(readers, mesh.backend.prepare_loader)
                reads = stack.enter_context(contextlib.closing(ahead))
            else:
                reads = ([it] for it in stack.enter_context(contextlib.closing(readers[0])))
            for index, stretch in zip(loop.indices, stretches(), strict=True):
                of_step = next(reads)
                if stretch.start == 0:
                    self._check_same_on_all_ranks(of_step[0].opening)
                yield Step(index, mesh, loop, self._share_of(stretch, of_step))

    def _check_same_on_all_ranks(self, opening: str | None) -> None:
        """Ranks that list the files in other orders would read some twice, and others never."""
        mesh = self._mesh
        if text_of_rank_0(mesh, str(opening), "begun its stream") != str(opening):
            raise TrainingError(
                f"{self._recipe.source.name} begins with another sample on rank {mesh.rank} than "
                "on rank 0. Give every rank the whole stream, with its files in one order: sort "
                "them, and shuffle them with a fixed seed."
            )

    def _share_of(self, stretch: range, reads: list[reading.Read]) -> LocalBatch:
        """The state is next kept when this step is done, so the positions move past it now."""
        positions = self._positions
        samples = dict[int, list[Any]]()
        for read in reads:
            samples |= read.samples
            positions.of_shard |= read.positions
        for batch in stretch:
            draws = self._dealing.draws(batch)
            starts = []
            for draw in draws:
                starts.append(positions.given[draw.shard])
                positions.given[draw.shard] += draw.size
        positions.batch = stretch.stop
        loaded = self._load(stretch[-1], samples, rounds_for(draws))
        return LocalBatch(loaded, partial(_names_of, draws, starts), len(draws))

    def _load(
        self, batch: int, samples: dict[int, list[Any]], rounds: int
    ) -> list[LoadedMicroBatch]:
        turns = [(number, samples[number], False) for number in sorted(samples)]
        if len(turns) < rounds and not self._filler:
            self._filler = copy.deepcopy(turns[0][1] if turns else self._look_ahead())
        # Copies, since collate may change what it is given.
        turns += [(0, copy.deepcopy(self._filler), True) for _ in range(rounds - len(turns))]
        dataset: list[Any] = []
        dealt = []
        for number, some, is_padding in turns:
            indices = list(range(len(dataset), len(dataset) + len(some)))
            dealt.append(MicroBatch(indices, self._dealing.seed_of(batch, number), is_padding))
            dataset += some
        (loaded,) = self._mesh.backend.load(dataset, self._collate, [dealt], 0)
        return loaded

    def _look_ahead(self) -> list[Any]:
        """For a rank that has no micro-batch of its own to repeat. No shard moves."""
        shard, position = next(iter(self._positions.of_shard.items()))
        with contextlib.closing(Cursor(self._recipe, shard, position)) as cursor:
            return cursor.take(min(self._dealing.micro_batch, self._dealing.global_batch))


def _stretches(loop: LoopContext, batch: int) -> Iterator[range]:
    """For each step, the global batches that it reads. All but the last are skipped."""
    for wanted in map(loop.batch_of, loop.indices):
        yield range(batch, wanted + 1)
        batch = wanted + 1


def _names_of(draws: list[ShardRead], starts: list[int]) -> list[tuple[int, int]]:
    pairs = zip(draws, starts, strict=True)
    return [(draw.shard, start + at) for draw, start in pairs for at in range(draw.size)]
