"""Reading some of the shards for one data rank, batch after batch."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

from elastic.runtime.streams.cursor import Cursor, Recipe
from elastic.runtime.streams.dealing import Dealing
from elastic.runtime.streams.windows import check_resumes, check_shards_differ, opening_of


class Read(NamedTuple):
    """Of one global batch."""

    # By the number of the micro-batch.
    samples: dict[int, list[Any]]
    # After it, of the shards that have moved.
    positions: dict[int, str]
    # The fingerprint of the stream's first sample, if this read has begun the stream.
    opening: str | None = None


def read(
    recipe: Recipe,
    dealing: Dealing,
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
            samples, moved = {}, set()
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
