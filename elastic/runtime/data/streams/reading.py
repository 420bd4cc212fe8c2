"""Assigns a stream's shards and micro-batches to the data ranks, and reads one rank's part.

A job resumes under a later release too, so a micro-batch's shard, size and seed may never change.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.data.streams import checks
from elastic.runtime.data.streams.shard import Cursor, StreamConfig


class ShardRead(NamedTuple):
    """One micro-batch: the next samples of one shard."""

    number: int
    shard: int
    size: int
    # The data rank that runs it. Nothing else here depends on how many there are.
    rank: int


@dataclass(frozen=True)
class StreamAssignment:
    """Says which shard each micro-batch comes from, and who reads and runs it."""

    shards: int
    global_batch: int
    micro_batch: int
    seed: int
    ranks: int

    def shards_of(self, rank: int) -> range:
        """Returns the shards that a data rank reads."""
        # Ranks that outnumber the shards read the same ones, and so send each other no data.
        return range(rank % self.shards, self.shards, self.ranks)

    def reads(self, batch: int) -> list[ShardRead]:
        """Returns a global batch's micro-batches. The shards' turns go on from batch to batch."""
        starts = range(0, self.global_batch, self.micro_batch)
        reads = []
        for number, start in enumerate(starts):
            shard = (batch * len(starts) + number) % self.shards
            readers = range(shard % self.ranks, self.ranks, self.shards)
            rank = readers[number // self.shards % len(readers)]
            size = min(self.micro_batch, self.global_batch - start)
            reads.append(ShardRead(number=number, shard=shard, size=size, rank=rank))
        return reads

    def seed_of(self, batch: int, number: int) -> int:
        """Returns the seed of a global batch's micro-batch."""
        return derive_seed(self.seed, "micro-batch", batch, number)


class StepSamples(NamedTuple):
    """What one reader has read for one step."""

    # By the number of the micro-batch.
    samples: dict[int, list[Any]]
    # After the step, of the shards that have moved.
    positions: dict[int, str]
    # The fingerprint of the stream's first sample, if this read has begun the stream.
    first_sample: str | None = None


def read_steps(
    config: StreamConfig,
    assignment: StreamAssignment,
    *,
    rank: int,
    positions: dict[int, str | None],
    batch_ranges: Iterable[range],
) -> Generator[StepSamples, None, None]:
    """Reads the shards in `positions`, step by step.

    A step reads a range of global batches, of which all but the last are skipped.
    """
    if not any(positions.values()):
        checks.check_resumes(config.source, min(positions))
    has_ranks_first_shard = min(positions) == assignment.shards_of(rank)[0]
    cursors: dict[int, Cursor] = {}
    try:
        for batches in batch_ranges:
            first_sample = None
            if batches.start == 0 and has_ranks_first_shard:
                first_sample = checks.fingerprint_first_sample(config.source)
                if rank == 0:
                    checks.check_shards_differ(config.source)
            samples = {}
            moved = set()
            for batch in batches:
                for read in assignment.reads(batch):
                    if read.shard not in positions:
                        continue
                    if read.shard not in cursors:
                        cursors[read.shard] = Cursor(config, read.shard, positions[read.shard])
                    taken = cursors[read.shard].take(read.size)
                    moved.add(read.shard)
                    if read.rank == rank and batch == batches[-1]:
                        samples[read.number] = taken
            after = {shard: cursors[shard].position for shard in moved}
            yield StepSamples(samples, after, first_sample)
    finally:
        for cursor in cursors.values():
            cursor.close()
