"""Divides parameters into buckets, a bucket among ranks, and layers among pipeline stages."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# In elements. Some kernels refuse a weight that starts at an odd address.
ALIGNMENT = 16


class Bucket(NamedTuple):
    """Parameters side by side in one flat buffer."""

    # Where each starts, by its index in the sizes that were given.
    starts: dict[int, int]
    # Rank r owns from bounds[r] to bounds[r + 1], which may be nothing.
    bounds: tuple[int, ...]

    def owned(self, index: int, size: int, rank: int) -> tuple[int, int]:
        """Returns the range of the buffer in which `rank` owns a parameter's elements."""
        low, high = self.bounds[rank : rank + 2]
        start = self.starts[index]
        return min(max(start, low), high), min(max(start + size, low), high)


def in_even_slices(sizes: Sequence[int], ranks: int, bucket_size: int) -> list[Bucket]:
    """Gives each rank an equal slice of each bucket, cutting through parameters.

    A bucket holds up to `bucket_size` elements, or one larger parameter.
    """
    buckets = []
    for members in _bucket_members(sizes, bucket_size):
        lengths = [_aligned(sizes[index]) for index in members]
        *starts, end = itertools.accumulate(lengths, initial=0)
        step = max(_aligned(-(-end // ranks)), ALIGNMENT)
        bounds = tuple(rank * step for rank in range(ranks + 1))
        buckets.append(Bucket(dict(zip(members, starts, strict=True)), bounds))
    return buckets


def by_whole_parameters(sizes: Sequence[int], ranks: int, bucket_size: int) -> list[Bucket]:
    """Gives each parameter to one rank, so that all ranks own about as many elements."""
    # The largest go first, each to the rank that has the least.
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owner = loads[0]
        owners[index] = owner
        heapq.heapreplace(loads, (load + sizes[index], owner))

    buckets = []
    for members in _bucket_members(sizes, bucket_size):
        starts = {}
        lengths = [0] * ranks
        end = 0
        for index in sorted(members, key=owners.__getitem__):
            starts[index] = end
            end += _aligned(sizes[index])
            lengths[owners[index]] += _aligned(sizes[index])
        buckets.append(Bucket(starts, tuple(itertools.accumulate(lengths, initial=0))))
    return buckets


def into_stages(costs: Sequence[int], stages: int) -> list[int]:
    """Returns each layer's stage. The costliest stage is as cheap as can be, and the rest even."""
    sums = list(itertools.accumulate(costs, initial=0))

    def cheapest(join: Callable[[float, int], float]) -> tuple[float, list[int]]:
        # For the first `end` layers on the stages so far: the least cost, and each layer's stage.
        best: dict[int, tuple[float, list[int]]] = {0: (0, [])}
        for stage in range(stages):
            best = {
                end: min(
                    (join(cost, sums[end] - sums[start]), owners + [stage] * (end - start))
                    for start, (cost, owners) in best.items()
                    if start < end
                )
                for end in range(stage + 1, len(costs) + 1)
            }
        return best[len(costs)]

    limit, _ = cheapest(max)
    _, stage_of_layer = cheapest(lambda total, cost: total + cost**2 if cost <= limit else math.inf)
    return stage_of_layer


def _bucket_members(sizes: Sequence[int], bucket_size: int) -> Iterator[range]:
    first = 0
    held = 0
    for index, size in enumerate(sizes):
        if index > first and held + size > bucket_size:
            yield range(first, index)
            first = index
            held = 0
        held += size
    if sizes:
        yield range(first, len(sizes))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
