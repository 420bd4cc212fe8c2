"""Reading some of the shards for one data rank, batch after batch."""

from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.data.streams.shard import (
    Cursor,
    StreamConfig,
    check_resumes,
    check_shards_differ,
    opening_of,
)

# MERGED
# Which shard a micro-batch comes from, and who reads and runs it. Pure.
#
# A job resumes under a later release too, so a micro-batch's shard, size and seed may never change.


class ShardRead(NamedTuple):
    """One micro-batch: the next samples of one shard."""

    number: int
    shard: int
    size: int
    # The data rank that runs it. Nothing else here depends on how many there are.
    rank: int


@dataclass(frozen=True)
class StreamAssignment:
    shards: int
    global_batch: int
    micro_batch: int
    seed: int
    ranks: int

    def shards_of(self, rank: int) -> range:
        """Ranks that outnumber the shards read the same ones, and so send each other no data."""
        return range(rank % self.shards, self.shards, self.ranks)

    def draws(self, batch: int) -> list[ShardRead]:
        """The shards take turns, which go on from one global batch to the next."""
        starts = range(0, self.global_batch, self.micro_batch)
        draws = []
        for number, start in enumerate(starts):
            shard = (batch * len(starts) + number) % self.shards
            readers = range(shard % self.ranks, self.ranks, self.shards)
            rank = readers[number // self.shards % len(readers)]
            size = min(self.micro_batch, self.global_batch - start)
            draws.append(ShardRead(number, shard, size, rank))
        return draws

    def seed_of(self, batch: int, number: int) -> int:
        return derive_seed(self.seed, "micro-batch", batch, number)


def rounds_for(draws: list[ShardRead]) -> int:
    """How many micro-batches every rank runs, fillers included."""
    return max(Counter(draw.rank for draw in draws).values())


class Read(NamedTuple):
    """Of one global batch."""

    # By the number of the micro-batch.
    samples: dict[int, list[Any]]
    # After it, of the shards that have moved.
    positions: dict[int, str]
    # The fingerprint of the stream's first sample, if this read has begun the stream.
    opening: str | None = None


def read(
    recipe: StreamConfig,
    dealing: StreamAssignment,
    rank: int,
    positions: dict[int, str | None],
    stretches: Iterable[range],
) -> Generator[Read, None, None]:
    """Of each stretch of global batches, only the last is trained on."""
    if not any(positions.values()):
        check_resumes(recipe.source, min(positions))
    cursors: dict[int, Cursor] = {}
    try:
        for stretch in stretches:
            opening = None
            if stretch.start == 0 and min(positions) == dealing.shards_of(rank)[0]:
                opening = opening_of(recipe.source)
                if rank == 0:
                    check_shards_differ(recipe.source)
            samples = {}
            moved = set()
            for batch in stretch:
                for number, shard, size, runner in dealing.draws(batch):
                    if shard not in positions:
                        continue
                    if shard not in cursors:
                        cursors[shard] = Cursor(recipe, shard, positions[shard])
                    taken = cursors[shard].take(size)
                    moved.add(shard)
                    if runner == rank and batch == stretch[-1]:
                        samples[number] = taken
            yield Read(samples, {shard: cursors[shard].position for shard in moved}, opening)
    finally:
        for cursor in cursors.values():
            cursor.close()
