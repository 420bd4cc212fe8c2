"""How a tensor is sharded over a grid of ranks. It is symbolic: pieces are computed on demand."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from elastic.sharding.box import Box, Piece, Shape, boxes_of_range, strides_of
from elastic.sharding.grid import Grid, LayoutError

# What a rank holds of one dimension: ranges of the whole tensor, in their local order.
_Ranges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Split:
    """Shards a dimension over a grid axis as `torch.chunk` does. The last shards may be empty."""

    axis: int
    dim: int
    # Of a fused weight. Each part is split by itself, and a rank holds its chunks end to end.
    parts: Shape = ()
    # Or else the length of each shard.
    sizes: Shape = ()
    # Of a fleet weight that may be fused. Without `parts`, the whole fits only this many shards.
    is_fused: bool = False
    # Once such a weight of unknown parts has been resharded: how many shards fleet had made of it.
    fleet_shards: int = 0

    def ranges_at(self, length: int, count: int, index: int) -> _Ranges:
        """Returns the ranges of a dimension that shard `index` of `count` holds."""
        if self.sizes:
            return [(self._bounds[index], self._bounds[index + 1])]
        return [
            (start + min(index * step, size), start + min((index + 1) * step, size))
            for start, size, step in self._parts_with_chunk_size(length, count)
        ]

    def holders(self, length: int, count: int, *, start: int, stop: int) -> Iterator[int]:
        """Yields the indices of the shards that overlap a range."""
        if self.sizes:
            lowest = bisect.bisect_right(self._bounds, start) - 1
            yield from range(lowest, bisect.bisect_left(self._bounds, stop))
            return
        for first, size, step in self._parts_with_chunk_size(length, count):
            low = max(start - first, 0)
            high = min(stop - first, size)
            if low < high:
                yield from range(low // step, (high - 1) // step + 1)

    def _parts_with_chunk_size(self, length: int, count: int) -> Iterator[tuple[int, int, int]]:
        start = 0
        for size in self.parts or (length,):
            yield start, size, -(-size // count)
            start += size

    @cached_property
    def _bounds(self) -> Shape:
        return (0, *itertools.accumulate(self.sizes))


@dataclass(frozen=True)
class Flat:
    """Shards a flat buffer, in which the tensor lies at `start`. Each rank has `step` elements."""

    axis: int
    start: int
    step: int


class Shard(NamedTuple):
    """What one rank holds: the shape of its buffer, and the pieces in it. None is empty."""

    shape: Shape
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Layout:
    """Each split applies to what the one before has left, and then `flat`.

    The grid's other axes hold replicas.
    """

    grid: Grid
    splits: tuple[Split, ...] = ()
    flat: Flat | None = None
    # The axes along which ranks hold the terms of a sum.
    partial: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        used = self._used_axes
        if len(set(used)) < len(used) or not set(used) <= set(range(len(self.grid.shape))):
            raise LayoutError("a layout can use each axis of its grid once")
        for split in self.splits:
            has_all_sizes = not split.sizes or len(split.sizes) == self.grid.shape[split.axis]
            lengths = (split.dim, *split.parts, *split.sizes)
            if not has_all_sizes or (split.parts and split.sizes) or min(lengths) < 0:
                raise LayoutError("a split has parts, or one size for each rank, and none below 0")
        if self.flat and (self.flat.start < 0 or self.flat.step < 1):
            raise LayoutError("a flat range starts at 0 or more, and has a step of 1 or more")

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        uses = [
            (split.axis, f"dim {split.dim}{' by parts' if len(split.parts) > 1 else ''}")
            for split in self.splits
        ]
        if self.flat:
            uses.append((self.flat.axis, "flat"))
        uses += [(axis, "partial") for axis in self.partial]
        grid = self.grid
        words = [
            f"{use} over {grid.names[axis]}={grid.shape[axis]}"
            for axis, use in uses
            if grid.shape[axis] > 1
        ]
        if words:
            return ", ".join(words)
        return "replicated" if self.replicas > 1 else "whole"

    def check(self, shape: Shape) -> None:
        """Raises unless the shards of a tensor of that shape cover it."""
        # Of each dimension: its longest shard so far, and whether all its shards are that long.
        lengths = list(shape)
        is_even = [True] * len(shape)
        for split in self.splits:
            if split.dim >= len(shape):
                raise LayoutError(f"shape {list(shape)} has no dimension {split.dim} to split")
            count = self.grid.shape[split.axis]
            length = lengths[split.dim]
            given = split.parts or split.sizes
            if given and not (is_even[split.dim] and sum(given) == length):
                raise LayoutError(f"{list(given)} do not add up to dimension {split.dim}")
            first = _length(split.ranges_at(length, count, 0))
            last = _length(split.ranges_at(length, count, count - 1))
            is_even[split.dim] &= first == last and len(set(split.sizes)) < 2
            lengths[split.dim] = max(split.sizes, default=first)
        flat = self.flat
        if flat and flat.start + prod(lengths) > flat.step * self.grid.shape[flat.axis]:
            raise LayoutError(f"shape {list(shape)} runs past the end of its flat buffer")

    def shard(self, shape: Shape, rank: int) -> Shard | None:
        """Returns what a rank holds, or None for a rank outside the grid."""
        return _shard_of(self, shape, rank) if rank in self.grid else None

    def shard_at(self, shape: Shape, coordinates: Sequence[int]) -> Shard:
        """Returns the shard at those coordinates of the grid."""
        held: list[_Ranges] = [[(0, length)] for length in shape]
        for split in self.splits:
            held[split.dim] = self._narrow(held[split.dim], split, coordinates[split.axis])
        local = tuple(map(_length, held))
        strides = strides_of(local)
        if self.flat is None:
            return Shard(local, tuple(_pieces(held, Box.whole(local), strides=strides, origin=0)))

        # The rank's range of the flat buffer, counted from the tensor's start and clipped to it.
        first = coordinates[self.flat.axis] * self.flat.step - self.flat.start
        start = min(max(first, 0), prod(local))
        stop = min(max(first + self.flat.step, 0), prod(local))
        pieces: list[Piece] = []
        for box in boxes_of_range(local, start, stop):
            pieces += _pieces(held, box, strides=strides, origin=start)
        return Shard((stop - start,), tuple(pieces))

    def overlapping(self, shape: Shape, box: Box) -> Iterator[Shape]:
        """Yields the coordinates of the shards that may overlap a box, without visiting the rest.

        They are 0 on the axes that shard nothing.
        """
        coordinates = [0] * len(self.grid.shape)
        wanted = [(start, start + length) for start, length in zip(*box, strict=True)]

        def descend(depth: int, held: list[_Ranges]) -> Iterator[Shape]:
            if depth < len(self.splits):
                split = self.splits[depth]
                ranges = held[split.dim]
                count = self.grid.shape[split.axis]
                length = _length(ranges)
                holders: set[int] = set()
                for start, stop in _to_local(ranges, *wanted[split.dim]):
                    holders.update(split.holders(length, count, start=start, stop=stop))
                for index in sorted(holders):
                    coordinates[split.axis] = index
                    narrowed = held.copy()
                    narrowed[split.dim] = self._narrow(ranges, split, index)
                    yield from descend(depth + 1, narrowed)
            elif self.flat is None:
                yield tuple(coordinates)
            else:
                for index in _flat_holders(self.flat, held, wanted):
                    coordinates[self.flat.axis] = index
                    yield tuple(coordinates)

        if box.size:
            yield from descend(0, [[(0, length)] for length in shape])

    @cached_property
    def replica_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.grid.shape)) if axis not in self._used_axes)

    @cached_property
    def replicas(self) -> int:
        return prod(self.grid.shape[axis] for axis in self.replica_axes)

    @cached_property
    def replica_steps(self) -> Shape:
        """The distances from a shard's place in the grid to each of its replicas."""
        return self._steps(self.replica_axes)

    @cached_property
    def term_steps(self) -> Shape:
        """The distances from a shard's place in the grid to each term of its partial sum."""
        return self._steps(sorted(self.partial))

    def replica_of(self, rank: int) -> int:
        """Returns which replica a rank belongs to, counting from 0."""
        coordinates = self.grid.coordinates(rank)
        number = 0
        for axis in self.replica_axes:
            number = number * self.grid.shape[axis] + coordinates[axis]
        return number

    def first_replica(self, rank: int) -> int:
        """Returns the first rank that holds the same shard."""
        grid = self.grid
        place = grid.place(grid.coordinates(rank))
        return grid.ranks[place - self.replica_steps[self.replica_of(rank)]]

    def holds_first_term(self, rank: int) -> bool:
        """Returns whether a rank has the first term of a partial sum, or there is no such sum."""
        coordinates = self.grid.coordinates(rank)
        return not any(coordinates[axis] for axis in self.partial)

    def only_replica(self, number: int) -> "Layout":
        """Returns this layout on the ranks of one replica."""
        coordinates = {}
        for axis in reversed(self.replica_axes):
            number, coordinates[axis] = divmod(number, self.grid.shape[axis])
        return replace(self, grid=self.grid.at(coordinates))

    def _steps(self, axes: Sequence[int]) -> Shape:
        grid = self.grid
        moves = [
            range(0, grid.shape[axis] * grid.strides[axis], grid.strides[axis]) for axis in axes
        ]
        return tuple(map(sum, itertools.product(*moves)))

    def _narrow(self, ranges: _Ranges, split: Split, index: int) -> _Ranges:
        kept = split.ranges_at(_length(ranges), self.grid.shape[split.axis], index)
        return [part for start, stop in kept for part, _ in _to_global(ranges, start, stop)]

    @cached_property
    def _used_axes(self) -> tuple[int, ...]:
        flat = [self.flat.axis] if self.flat else []
        return (*(split.axis for split in self.splits), *flat, *self.partial)

    @cached_property
    def _hash(self) -> int:
        return hash((self.grid, self.splits, self.flat, self.partial))


@lru_cache(maxsize=4096)
def _shard_of(layout: Layout, shape: Shape, rank: int) -> Shard:
    return layout.shard_at(shape, layout.grid.coordinates(rank))


def _length(ranges: _Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def _to_global(ranges: _Ranges, start: int, stop: int) -> Iterator[tuple[tuple[int, int], int]]:
    """Yields each global range that makes up a local one, with its local start."""
    offset = 0
    for first, last in ranges:
        low = max(start, offset)
        high = min(stop, offset + last - first)
        if low < high:
            yield (first + low - offset, first + high - offset), low
        offset += last - first


def _to_local(ranges: _Ranges, start: int, stop: int) -> _Ranges:
    """Returns the local ranges that hold a part of a global one."""
    found = []
    offset = 0
    for first, last in ranges:
        low = max(start, first)
        high = min(stop, last)
        if low < high:
            found.append((offset + low - first, offset + high - first))
        offset += last - first
    return found


def _flat_holders(flat: Flat, held: list[_Ranges], wanted: _Ranges) -> range:
    """Returns the coordinates on the flat axis between the first wanted element and the last."""
    first = flat.start
    last = flat.start
    strides = strides_of(tuple(map(_length, held)))
    for ranges, (start, stop), stride in zip(held, wanted, strides, strict=True):
        local = _to_local(ranges, start, stop)
        if not local:
            return range(0)
        first += local[0][0] * stride
        last += (local[-1][1] - 1) * stride
    return range(first // flat.step, last // flat.step + 1)


def _pieces(held: list[_Ranges], local: Box, *, strides: Shape, origin: int) -> Iterator[Piece]:
    """Yields the pieces that make up a box of a shard, whose buffer begins at element `origin`."""
    sides_by_dim = [
        _to_global(ranges, start, start + length)
        for ranges, start, length in zip(held, *local, strict=True)
    ]
    for sides in itertools.product(*sides_by_dim):
        offsets = tuple(start for (start, _), _ in sides)
        shape = tuple(stop - start for (start, stop), _ in sides)
        offset = sum(start * stride for (_, start), stride in zip(sides, strides, strict=True))
        yield Piece(Box(offsets, shape), offset - origin, strides)
