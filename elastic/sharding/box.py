"""Rectangular parts of a tensor, and where they lie in a buffer."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    offsets: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    def __str__(self) -> str:
        return f"[{', '.join(f'{o}:{o + n}' for o, n in zip(*self, strict=True))}]"

    @property
    def size(self) -> int:
        return prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        offsets = []
        shape = []
        for a, n, b, m in zip(*self, *other, strict=True):
            start = max(a, b)
            stop = min(a + n, b + m)
            if start >= stop:
                return None
            offsets.append(start)
            shape.append(stop - start)
        return Box(tuple(offsets), tuple(shape))

    def along(self, dim: int, offset: int, length: int) -> "Box":
        """The same, but for one dimension."""
        offsets = list(self.offsets)
        shape = list(self.shape)
        offsets[dim] = offset
        shape[dim] = length
        return Box(tuple(offsets), tuple(shape))

    def without(self, hole: "Box") -> Iterator["Box"]:
        """What is left around a hole that lies inside."""
        rest = self
        for dim, (start, length, at, width) in enumerate(zip(*self, *hole, strict=True)):
            if at > start:
                yield rest.along(dim, start, at - start)
            if at + width < start + length:
                yield rest.along(dim, at + width, start + length - at - width)
            rest = rest.along(dim, at, width)

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """Its place in an array that holds `outer`."""
        places = zip(*self, outer.offsets, strict=True)
        return tuple(slice(at - origin, at - origin + n) for at, n, origin in places)

    def slabs(self, most: int, strides: Shape | None = None) -> Iterator["Box"]:
        """Parts in row-major order, each within `most` elements of a buffer with those strides."""
        if not self.size:
            return
        strides = strides or strides_of(self.shape)
        if Piece(self, 0, strides).span <= most:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        start = self.offsets[dim]
        stop = self.offsets[dim] + self.shape[dim]
        rows = max(most // strides[dim], 1)
        for at in range(start, stop, rows):
            yield from self.along(dim, at, min(rows, stop - at)).slabs(most, strides)


class Piece(NamedTuple):
    """A box of the whole tensor, as it lies in one rank's buffer. Counts are in elements."""

    box: Box
    offset: int
    strides: Shape

    @classmethod
    def packed(cls, box: Box, offset: int = 0) -> "Piece":
        return cls(box, offset, strides_of(box.shape))

    @property
    def span(self) -> int:
        """From its first element to its last, with the gaps."""
        return 1 + sum((n - 1) * step for n, step in zip(self.box.shape, self.strides, strict=True))

    def narrow(self, box: Box) -> "Piece":
        moves = zip(box.offsets, self.box.offsets, self.strides, strict=True)
        offset = self.offset + sum((at - origin) * step for at, origin, step in moves)
        return Piece(box, offset, self.strides)


def strides_of(shape: Shape) -> Shape:
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The elements from `start` to `stop` in row-major order: at most two boxes a dimension."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield Box.whole(shape).along(0, index, rows)
            start += rows * row
            continue
        end = min(stop - index * row, row)
        for inner in boxes_of_range(shape[1:], within, end):
            yield Box((index, *inner.offsets), (1, *inner.shape))
        start = index * row + end
