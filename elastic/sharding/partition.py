"""Sharing out parameters: into buckets, a bucket over ranks, and layers over pipeline stages."""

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
        """The range of the buffer in which `rank` owns a parameter's elements."""
        low, high = self.bounds[rank : rank + 2]
        start = self.starts[index]
        return min(max(start, low), high), min(max(start + size, low), high)


def in_even_slices(sizes: Sequence[int], ranks: int, most: int) -> list[Bucket]:
    """Slices cut through parameters. A bucket holds `most` elements, or one larger parameter."""
    buckets = []
    for members in _runs(sizes, most):
        *starts, end = itertools.accumulate((_aligned(sizes[i]) for i in members), initial=0)
        step = max(_aligned(-(-end // ranks)), ALIGNMENT)
        bounds = tuple(rank * step for rank in range(ranks + 1))
        buckets.append(Bucket(dict(zip(members, starts, strict=True)), bounds))
    return buckets


def by_whole_parameters(sizes: Sequence[int], ranks: int, most: int) -> list[Bucket]:
    """The largest go first, each to the rank that has the least."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))

    buckets = []
    for members in _runs(sizes, most):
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
    """Each layer's stage. The dearest stage costs as little as it can, and the rest are even."""
    sums = list(itertools.accumulate(costs, initial=0))

    def cheapest(join: Callable[[float, int], float]) -> tuple[float, list[int]]:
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
    return cheapest(lambda before, cost: before + cost**2 if cost <= limit else math.inf)[1]


def _runs(sizes: Sequence[int], most: int) -> Iterator[range]:
    first = 0
    held = 0
    for index, size in enumerate(sizes):
        if index > first and held + size > most:
            yield range(first, index)
            first = index
            held = 0
        held += size
    if sizes:
        yield range(first, len(sizes))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
