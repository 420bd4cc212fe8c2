"""Which shard a micro-batch comes from, and who reads and runs it. Pure.

A job resumes under a later release too, so a micro-batch's shard, size and seed may never change.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from elastic.runtime.order import derived


class Draw(NamedTuple):
    """One micro-batch: the next samples of one shard."""

    number: int
    shard: int
    size: int
    # The data rank that runs it. Nothing else here depends on how many there are.
    rank: int


@dataclass(frozen=True)
class Dealing:
    shards: int
    global_batch: int
    micro_batch: int
    seed: int
    ranks: int

    def shards_of(self, rank: int) -> range:
        """Ranks that outnumber the shards read the same ones, and so send each other no data."""
        return range(rank % self.shards, self.shards, self.ranks)

    def draws(self, batch: int) -> list[Draw]:
        """The shards take turns, which go on from one global batch to the next."""
        starts, draws = range(0, self.global_batch, self.micro_batch), []
        for number, start in enumerate(starts):
            shard = (batch * len(starts) + number) % self.shards
            readers = range(shard % self.ranks, self.ranks, self.shards)
            rank = readers[number // self.shards % len(readers)]
            size = min(self.micro_batch, self.global_batch - start)
            draws.append(Draw(number, shard, size, rank))
        return draws

    def seed_of(self, batch: int, number: int) -> int:
        return derived(self.seed, "micro-batch", batch, number)


def rounds_for(draws: list[Draw]) -> int:
    """How many micro-batches every rank runs, fillers included."""
    return max(Counter(draw.rank for draw in draws).values())
