"""A tensor that is read box by box, so that none has to fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from elastic.dtypes import BY_NUMPY, Array, DType, as_bytes
from elastic.sharding.box import Box, Piece, Shape
from elastic.sharding.layout import Layout, Shard
from elastic.sharding.planner import Copy

# Small enough to stay in the cache between being read, hashed and written.
SLAB_BYTES = 4 << 20


@dataclass(eq=False, slots=True)
class LazyTensor:
    """A tensor whose elements are read on demand. One object under two keys is a tied tensor."""

    dtype: DType
    shape: Shape
    # Fills an array of the box's shape and our dtype, with any strides. Threads may share it.
    read: Callable[[Box, Array], None]
    layout: Layout | None = None
    # The kind of tensor that it was saved from.
    framework: str = "numpy"
    is_buffer: bool = False

    @classmethod
    def of_array(cls, array: Array) -> "LazyTensor":
        """Wraps an array, without copying it."""
        whole = Box.whole(array.shape)

        def read(box: Box, out: Array) -> None:
            out[...] = array[box.slices_in(whole)]

        return cls(BY_NUMPY[array.dtype.newbyteorder("=")], array.shape, read)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    def array(self, box: Box | None = None) -> Array:
        """Reads a box, or the whole tensor, into a new array."""
        box = Box.whole(self.shape) if box is None else box
        out = np.empty(box.shape, self.dtype.numpy)
        if out.size:
            self.read(box, out)
        return out

    def window(self, window: Box) -> "LazyTensor":
        """Returns a box of it as a tensor of its own, with no layout."""

        def read(box: Box, out: Array) -> None:
            offsets = tuple(a + b for a, b in zip(window.offsets, box.offsets, strict=True))
            self.read(Box(offsets, box.shape), out)

        return LazyTensor(self.dtype, window.shape, read)

    def equals(self, other: "LazyTensor") -> bool:
        """Compares bit for bit, by reading both."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return all(bytes(a) == bytes(b) for a, b in zip(self.chunks(), other.chunks(), strict=True))

    def read_shard(self, shard: Shard, out: Array) -> None:
        """Reads a shard into `out`, which is contiguous and has the shard's shape."""
        if len(shard.pieces) == 1 and shard.pieces[0].box.shape == out.shape:
            self.read(shard.pieces[0].box, out)
            return
        for piece in shard.pieces:
            self.read(piece.box, view_of(out, piece))

    def chunks(self, shard: Shard | None = None) -> Iterator[memoryview]:
        """Yields the bytes of a shard, or of the whole, in order. Each is valid until the next."""
        shard = shard or Shard(self.shape, (Piece.packed(Box.whole(self.shape)),))
        local = Box.whole(shard.shape)
        slab_elements = SLAB_BYTES // self.dtype.size
        buffer = np.empty(min(local.size, slab_elements), self.dtype.numpy)
        start = 0
        for slab in local.slabs(slab_elements):
            stop = start + slab.size
            for piece in shard.pieces:
                for part in _within(piece, start, stop):
                    in_buffer = part._replace(offset=part.offset - start)
                    self.read(part.box, view_of(buffer, in_buffer))
            yield as_bytes(buffer[: slab.size])
            start = stop


def view_of(buffer: Array, piece: Piece) -> Array:
    """Returns the elements of a flat buffer that a piece describes, in the piece's shape."""
    size = buffer.itemsize
    strides = tuple(step * size for step in piece.strides)
    return np.ndarray(piece.box.shape, buffer.dtype, as_bytes(buffer), piece.offset * size, strides)


def run_copies(
    copies: Iterable[Copy], box: Box, out: Array, read: Callable[[int, Piece, Array], None]
) -> None:
    """Runs the planner's copies into `out`, which holds `box`. `read` reads a holder's piece."""
    for holder, piece, add in copies:
        target = out if piece.box == box else out[piece.box.slices_in(box)]
        if not add:
            read(holder, piece, target)
            continue
        term = np.empty_like(target, order="C")
        read(holder, piece, term)
        with np.errstate(all="ignore"):
            target += term


def _within(piece: Piece, start: int, stop: int) -> Iterator[Piece]:
    """Yields the parts of a piece that lie in a range of its buffer."""
    end = piece.offset + piece.span
    if end <= start or stop <= piece.offset:
        return
    if start <= piece.offset and end <= stop:
        yield piece
        return
    box = piece.box
    dim = next(dim for dim, length in enumerate(box.shape) if length > 1)
    step = piece.strides[dim]
    length = box.shape[dim]
    # The rows that hold its two ends may be cut. Those between them are whole.
    first, last = (min(max((at - piece.offset) // step, 0), length - 1) for at in (start, stop - 1))
    runs = [(first, 1)]
    if last > first:
        runs += [(first + 1, last - first - 1), (last, 1)]
    for row, count in runs:
        if count > 0:
            part = piece.narrow(box.along(dim, box.offsets[dim] + row, count))
            yield from _within(part, start, stop)
