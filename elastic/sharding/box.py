"""Rectangular parts of a tensor, and where they lie in a buffer."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor: where it starts, and how long it is, in each dimension."""

    offsets: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        return cls((0,) * len(shape), shape)

    def __str__(self) -> str:
        ranges = ", ".join(f"{start}:{start + length}" for start, length in zip(*self, strict=True))
        return f"[{ranges}]"

    @property
    def size(self) -> int:
        return prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        """Returns the part that both have, or None if that is empty."""
        offsets = []
        shape = []
        for offset, length, other_offset, other_length in zip(*self, *other, strict=True):
            start = max(offset, other_offset)
            stop = min(offset + length, other_offset + other_length)
            if start >= stop:
                return None
            offsets.append(start)
            shape.append(stop - start)
        return Box(tuple(offsets), tuple(shape))

    def along(self, dim: int, offset: int, length: int) -> "Box":
        """Returns this box with another range in one dimension."""
        offsets = list(self.offsets)
        shape = list(self.shape)
        offsets[dim] = offset
        shape[dim] = length
        return Box(tuple(offsets), tuple(shape))

    def without(self, hole: "Box") -> Iterator["Box"]:
        """Yields the boxes that are left around a hole that lies inside."""
        rest = self
        sides = zip(*self, *hole, strict=True)
        for dim, (start, length, hole_start, hole_length) in enumerate(sides):
            stop = start + length
            hole_stop = hole_start + hole_length
            if hole_start > start:
                yield rest.along(dim, start, hole_start - start)
            if hole_stop < stop:
                yield rest.along(dim, hole_stop, stop - hole_stop)
            rest = rest.along(dim, hole_start, hole_length)

    def slices_in(self, outer: "Box") -> tuple[slice, ...]:
        """Returns this box's index into an array that holds `outer`."""
        return tuple(
            slice(start - origin, start - origin + length)
            for start, length, origin in zip(*self, outer.offsets, strict=True)
        )

    def slabs(self, max_elements: int, strides: Shape | None = None) -> Iterator["Box"]:
        """Yields parts in row-major order, each spanning at most `max_elements` of a buffer.

        `strides` are that buffer's. By default it holds just this box.
        """
        if not self.size:
            return
        strides = strides or strides_of(self.shape)
        if Piece(self, 0, strides).span <= max_elements:
            yield self
            return
        dim = next(dim for dim, length in enumerate(self.shape) if length > 1)
        start = self.offsets[dim]
        stop = self.offsets[dim] + self.shape[dim]
        rows = max(max_elements // strides[dim], 1)
        for row in range(start, stop, rows):
            yield from self.along(dim, row, min(rows, stop - row)).slabs(max_elements, strides)


class Piece(NamedTuple):
    """A box of the whole tensor, as it lies in one rank's buffer. Counts are in elements."""

    box: Box
    offset: int
    strides: Shape

    @classmethod
    def packed(cls, box: Box) -> "Piece":
        """Makes a piece that lies in row-major order, with no gaps."""
        return cls(box, 0, strides_of(box.shape))

    @property
    def span(self) -> int:
        """The number of elements from its first to its last, with the gaps."""
        sides = zip(self.box.shape, self.strides, strict=True)
        return 1 + sum((length - 1) * stride for length, stride in sides)

    def narrow(self, box: Box) -> "Piece":
        """Returns the part of this piece that holds a smaller box."""
        moves = zip(box.offsets, self.box.offsets, self.strides, strict=True)
        offset = self.offset + sum((start - origin) * stride for start, origin, stride in moves)
        return Piece(box, offset, self.strides)


def strides_of(shape: Shape) -> Shape:
    """Returns the row-major strides of a shape, in elements."""
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields a row-major range of elements as boxes, at most two for each dimension."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = (stop - start) // row
        if rows and not within:
            yield Box.whole(shape).along(0, index, rows)
            start += rows * row
            continue
        end = min(stop - index * row, row)
        for inner in boxes_of_range(shape[1:], within, end):
            yield Box((index, *inner.offsets), (1, *inner.shape))
        start = index * row + end
