"""How a tensor is cut over a grid of ranks. It stays symbolic: pieces are worked out on demand."""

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
    """Cuts a dimension over a grid axis as `torch.chunk` does, so the last shards may be empty."""

    axis: int
    dim: int
    # Of a fused weight. Each part is cut by itself, and a rank holds its shares end to end.
    parts: Shape = ()
    # Or else the length of each shard.
    sizes: Shape = ()

    def share(self, length: int, count: int, index: int) -> _Ranges:
        if self.sizes:
            return [(self._bounds[index], self._bounds[index + 1])]
        return [
            (start + min(index * step, size), start + min((index + 1) * step, size))
            for start, size, step in self._chunked(length, count)
        ]

    def holders(self, length: int, count: int, start: int, stop: int) -> Iterator[int]:
        """The coordinates whose share meets that range."""
        if self.sizes:
            yield from range(
                bisect.bisect_right(self._bounds, start) - 1, bisect.bisect_left(self._bounds, stop)
            )
            return
        for first, size, step in self._chunked(length, count):
            low = max(start - first, 0)
            high = min(stop - first, size)
            if low < high:
                yield from range(low // step, (high - 1) // step + 1)

    def _chunked(self, length: int, count: int) -> Iterator[tuple[int, int, int]]:
        start = 0
        for size in self.parts or (length,):
            yield start, size, -(-size // count)
            start += size

    @cached_property
    def _bounds(self) -> Shape:
        return (0, *itertools.accumulate(self.sizes))


@dataclass(frozen=True)
class Flat:
    """The flattened tensor lies at `start` in a buffer, of which each rank has `step` elements."""

    axis: int
    start: int
    step: int


class Shard(NamedTuple):
    """What one rank holds: the shape of its buffer, and the pieces in it. None is empty."""

    shape: Shape
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Layout:
    """Each cut applies to what the one before has left. Other axes hold replicas."""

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
            counted = not split.sizes or len(split.sizes) == self.grid.shape[split.axis]
            lengths = (split.dim, *split.parts, *split.sizes)
            if not counted or (split.parts and split.sizes) or min(lengths) < 0:
                raise LayoutError("a split has parts, or one size for each rank, and none below 0")
        if self.flat and (self.flat.start < 0 or self.flat.step < 1):
            raise LayoutError("a flat range starts at 0 or more, and has a step of 1 or more")

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        def over(axis: int) -> str:
            return f"{self.grid.names[axis]}={self.grid.shape[axis]}"

        cuts = [(s.axis, f"dim {s.dim}" + " by parts" * bool(s.parts)) for s in self.splits]
        cuts += [(self.flat.axis, "flat")] if self.flat else []
        cuts += [(axis, "partial") for axis in self.partial]
        words = [f"{how} over {over(axis)}" for axis, how in cuts if self.grid.shape[axis] > 1]
        return ", ".join(words) or ("replicated" if self.replicas > 1 else "whole")

    def check(self, shape: Shape) -> None:
        """Raises unless the shards of a tensor of that shape cover it."""
        lengths = list(shape)
        even = [True] * len(shape)
        for split in self.splits:
            if split.dim >= len(shape):
                raise LayoutError(f"shape {list(shape)} has no dimension {split.dim} to split")
            count = self.grid.shape[split.axis]
            length = lengths[split.dim]
            given = split.parts or split.sizes
            if given and not (even[split.dim] and sum(given) == length):
                raise LayoutError(f"{list(given)} do not add up to dimension {split.dim}")
            first, last = (_length(split.share(length, count, at)) for at in (0, count - 1))
            even[split.dim] &= first == last and len(set(split.sizes)) < 2
            lengths[split.dim] = max(split.sizes, default=first)
        flat = self.flat
        if flat and flat.start + prod(lengths) > flat.step * self.grid.shape[flat.axis]:
            raise LayoutError(f"shape {list(shape)} runs past the end of its flat buffer")

    def shard(self, shape: Shape, rank: int) -> Shard | None:
        """None for a rank outside the grid."""
        return _shard_of(self, shape, rank) if rank in self.grid else None

    def shard_at(self, shape: Shape, at: Sequence[int]) -> Shard:
        held: list[_Ranges] = [[(0, length)] for length in shape]
        for split in self.splits:
            held[split.dim] = self._narrow(held[split.dim], split, at[split.axis])
        local = tuple(map(_length, held))
        strides = strides_of(local)
        if self.flat is None:
            return Shard(local, tuple(_pieces(held, Box.whole(local), strides, 0)))
        start = at[self.flat.axis] * self.flat.step - self.flat.start
        start, stop = (min(max(end, 0), prod(local)) for end in (start, start + self.flat.step))
        boxes = boxes_of_range(local, start, stop)
        pieces = (piece for box in boxes for piece in _pieces(held, box, strides, start))
        return Shard((stop - start,), tuple(pieces))

    def meeting(self, shape: Shape, box: Box) -> Iterator[Shape]:
        """The coordinates of shards that may meet a box, without visiting the rest.

        They are 0 on the axes that cut nothing.
        """
        at = [0] * len(self.grid.shape)
        wanted = [(start, start + length) for start, length in zip(*box, strict=True)]

        def descend(depth: int, held: list[_Ranges]) -> Iterator[Shape]:
            if depth < len(self.splits):
                split = self.splits[depth]
                ranges = held[split.dim]
                count = self.grid.shape[split.axis]
                length = _length(ranges)
                local = _to_local(ranges, *wanted[split.dim])
                found = {i for part in local for i in split.holders(length, count, *part)}
                for at[split.axis] in sorted(found):
                    narrowed = held.copy()
                    narrowed[split.dim] = self._narrow(ranges, split, at[split.axis])
                    yield from descend(depth + 1, narrowed)
            elif self.flat is None:
                yield tuple(at)
            elif all(parts := [_to_local(r, *w) for r, w in zip(held, wanted, strict=True)]):
                steps = list(zip(parts, strides_of(tuple(map(_length, held))), strict=True))
                first = self.flat.start + sum(part[0][0] * step for part, step in steps)
                last = self.flat.start + sum((part[-1][1] - 1) * step for part, step in steps)
                for index in range(first // self.flat.step, last // self.flat.step + 1):
                    at[self.flat.axis] = index
                    yield tuple(at)

        return descend(0, [[(0, length)] for length in shape]) if box.size else iter(())

    @cached_property
    def replica_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.grid.shape)) if axis not in self._used_axes)

    @cached_property
    def replicas(self) -> int:
        return prod(self.grid.shape[axis] for axis in self.replica_axes)

    @cached_property
    def replica_steps(self) -> Shape:
        """From a shard's place in the grid to each of its replicas."""
        return self._steps(self.replica_axes)

    @cached_property
    def term_steps(self) -> Shape:
        return self._steps(sorted(self.partial))

    def replica_of(self, rank: int) -> int:
        at = self.grid.coordinates(rank)
        number = 0
        for axis in self.replica_axes:
            number = number * self.grid.shape[axis] + at[axis]
        return number

    def first_replica(self, rank: int) -> int:
        """The first rank that holds the same shard."""
        grid = self.grid
        return grid.ranks[
            grid.place(grid.coordinates(rank)) - self.replica_steps[self.replica_of(rank)]
        ]

    def holds_first_term(self, rank: int) -> bool:
        at = self.grid.coordinates(rank)
        return not any(at[axis] for axis in self.partial)

    def only_replica(self, number: int) -> "Layout":
        coordinates = {}
        for axis in reversed(self.replica_axes):
            number, coordinates[axis] = divmod(number, self.grid.shape[axis])
        return replace(self, grid=self.grid.at(coordinates))

    def _steps(self, axes: Sequence[int]) -> Shape:
        grid = self.grid
        moves = [range(0, grid.shape[a] * grid.strides[a], grid.strides[a]) for a in axes]
        return tuple(map(sum, itertools.product(*moves)))

    def _narrow(self, ranges: _Ranges, split: Split, index: int) -> _Ranges:
        share = split.share(_length(ranges), self.grid.shape[split.axis], index)
        return [part for start, stop in share for part, _ in _to_global(ranges, start, stop)]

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
    """Each global range that makes up a local one, and its local start."""
    at = 0
    for first, last in ranges:
        low = max(start, at)
        high = min(stop, at + last - first)
        if low < high:
            yield (first + low - at, first + high - at), low
        at += last - first


def _to_local(ranges: _Ranges, start: int, stop: int) -> _Ranges:
    found = []
    at = 0
    for first, last in ranges:
        low = max(start, first)
        high = min(stop, last)
        if low < high:
            found.append((at + low - first, at + high - first))
        at += last - first
    return found


def _pieces(held: list[_Ranges], local: Box, strides: Shape, origin: int) -> Iterator[Piece]:
    each = [_to_global(r, at, at + n) for r, at, n in zip(held, *local, strict=True)]
    for sides in itertools.product(*each):
        box = Box(tuple(s[0][0] for s in sides), tuple(s[0][1] - s[0][0] for s in sides))
        offset = sum(at * step for (_, at), step in zip(sides, strides, strict=True))
        yield Piece(box, offset - origin, strides)
