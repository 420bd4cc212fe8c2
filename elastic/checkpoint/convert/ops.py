"""Operations on lazy tensors, which read only what the box that is asked for needs.

Each result has the layout that `elastic.sharding.spmd` derives. They raise `LayoutError` for
shapes that do not fit.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor
from elastic.dtypes import Array, DType
from elastic.sharding import spmd
from elastic.sharding.box import Box, Piece, Shape, boxes_of_range
from elastic.sharding.grid import LayoutError
from elastic.sharding.layout import Layout, Split

_Read = Callable[[Box, Array], None]

# What a transpose reads at once, and what all of them keep between reads.
_BAND_BYTES = 32 << 20
_KEPT_BYTES = 4 * _BAND_BYTES
# Rows that are turned into columns together, while they are in the cache.
_TILE = 64


def split(tensor: LazyTensor, sections: int | Shape, dim: int = 0) -> list[LazyTensor]:
    """Splits a dimension into that many equal sections, or sections of those lengths."""
    rule = spmd.Sections(sections, dim)
    lengths = [shape[dim] for shape in rule.shapes(tensor.shape)]
    dim = dim % len(tensor.shape)
    whole = Box.whole(tensor.shape)
    starts = itertools.accumulate([0, *lengths[:-1]])
    boxes = [whole.along(dim, start, length) for start, length in zip(starts, lengths, strict=True)]
    return _outputs(rule, [tensor], [tensor.window(box).read for box in boxes])


def concat(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Joins tensors along a dimension that they have."""
    rule = spmd.Concat(dim)
    (shape,) = rule.shapes(*(tensor.shape for tensor in tensors))
    dim %= len(shape)
    starts = [0, *itertools.accumulate(tensor.shape[dim] for tensor in tensors)]

    def read(box: Box, out: Array) -> None:
        start = box.offsets[dim]
        stop = box.offsets[dim] + box.shape[dim]
        for i in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            low = max(start, starts[i])
            high = min(stop, starts[i + 1])
            if low < high:
                target = out[box.along(dim, low, high - low).slices_in(box)]
                tensors[i].read(box.along(dim, low - starts[i], high - low), target)

    return _outputs(rule, tensors, [read])[0]


def stack(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    """Joins tensors along a new dimension."""
    rule = spmd.Stack(dim)
    (shape,) = rule.shapes(*(tensor.shape for tensor in tensors))
    dim %= len(shape)

    def read(box: Box, out: Array) -> None:
        inner = Box(*((*side[:dim], *side[dim + 1 :]) for side in box))
        for index in range(box.shape[dim]):
            tensors[box.offsets[dim] + index].read(inner, np.moveaxis(out, dim, 0)[index, ...])

    return _outputs(rule, tensors, [read])[0]


def unstack(tensor: LazyTensor, dim: int = 0) -> list[LazyTensor]:
    """Undoes `stack`."""
    dim = spmd.dim_of(dim, len(tensor.shape))

    def reader(index: int) -> _Read:
        def read(box: Box, out: Array) -> None:
            offsets, shape = box
            outer = Box((*offsets[:dim], index, *offsets[dim:]), (*shape[:dim], 1, *shape[dim:]))
            tensor.read(outer, np.expand_dims(out, dim))

        return read

    return _outputs(spmd.Unstack(dim), [tensor], list(map(reader, range(tensor.shape[dim]))))


def transpose(tensor: LazyTensor, dims: Shape) -> LazyTensor:
    """Permutes the dimensions."""
    rule = spmd.Transpose(dims)
    order = rule.order(len(tensor.shape))
    inverse = tuple(map(order.index, range(len(order))))

    def read(box: Box, out: Array) -> None:
        source = Box(*(tuple(side[dim] for dim in inverse) for side in box))
        target = out.transpose(inverse)
        # If the last dimension stays last, rows stay rows, and can be read directly.
        if not order or order[-1] == len(order) - 1:
            tensor.read(source, target)
            return
        for slab in source.slabs(_BAND_BYTES // tensor.dtype.size):
            found = np.moveaxis(_band_cache.read(tensor, slab), order[-1], 0)
            wanted = np.moveaxis(target[slab.slices_in(source)], order[-1], 0)
            step = max(_TILE, _TILE**3 * len(found) // found.size // 16)
            for row in range(0, len(found), step):
                wanted[row : row + step] = found[row : row + step]

    return _outputs(rule, [tensor], [read])[0]


def reshape(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    """Gives the same elements another shape."""
    rule = spmd.Reshape(shape)
    old_shape = tensor.shape
    (new_shape,) = rule.shapes(old_shape)
    # Runs of old and of new dimensions that have the same elements. Each is reshaped by itself.
    groups = list(spmd.regrouped(old_shape, new_shape)) if prod(old_shape) else []

    def read_contiguous(box: Box, out: Array) -> None:
        flat_groups = out.reshape([prod(_of(box.shape, new_dims)) for _, new_dims in groups])
        parts_by_group = []
        for old_dims, new_dims in groups:
            wanted = Box(_of(box.offsets, new_dims), _of(box.shape, new_dims))
            parts = _same_elements(_of(old_shape, old_dims), _of(new_shape, new_dims), wanted)
            parts_by_group.append(parts)
        for combination in itertools.product(*parts_by_group):
            offsets = tuple(offset for _, part in combination for offset in part.offsets)
            lengths = tuple(length for _, part in combination for length in part.shape)
            ranges = tuple(flat_range for flat_range, _ in combination)
            target = flat_groups[ranges] if ranges else flat_groups
            # Dividing dimensions never copies.
            tensor.read(Box(offsets, lengths), target.reshape(lengths))

    def read(box: Box, out: Array) -> None:
        if out.flags.c_contiguous and out.size:
            read_contiguous(box, out)
            return
        for slab in box.slabs(SLAB_BYTES // out.itemsize):
            staged = np.empty(slab.shape, out.dtype)
            read_contiguous(slab, staged)
            out[slab.slices_in(box)] = staged

    return _outputs(rule, [tensor], [read])[0]


def take(tensor: LazyTensor, dims: Shape, starts: Shape, stops: Shape) -> LazyTensor:
    """Slices each of `dims` from its start to its stop."""
    rule = spmd.Slice(dims, starts, stops)
    return _outputs(rule, [tensor], [tensor.window(rule.box(tensor.shape)).read])[0]


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """Converts the elements. Returns the tensor itself if it has that dtype."""
    if dtype is tensor.dtype:
        return tensor

    def read(box: Box, out: Array) -> None:
        for slab in box.slabs(SLAB_BYTES // max(dtype.size, tensor.dtype.size)):
            out[slab.slices_in(box)] = tensor.dtype.cast(tensor.array(slab), dtype)

    return replace(_outputs(spmd.Cast(), [tensor], [read])[0], dtype=dtype)


def fuse(tensors: Sequence[LazyTensor], dim: int = 0, groups: int = 1) -> LazyTensor:
    """Concatenates by groups: each tensor's first group, then each one's second, and so on."""
    if groups == 1:
        return concat(tensors, dim)
    (shape,) = spmd.Concat(dim).shapes(*(tensor.shape for tensor in tensors))
    dim %= len(shape)
    return reshape(concat([_grouped(tensor, dim, groups) for tensor in tensors], dim + 1), shape)


def unfuse(tensor: LazyTensor, lengths: Shape, dim: int = 0, groups: int = 1) -> list[LazyTensor]:
    """Undoes `fuse`. Pieces are sharded over the axis that the fused dimension was."""
    shapes = spmd.Sections(lengths, dim).shapes(tensor.shape)
    dim %= len(tensor.shape)
    lengths = tuple(shape[dim] for shape in shapes)
    if groups == 1:
        return split(_sharded_by_parts(tensor, dim, lengths), lengths, dim)
    if any(length % groups for length in lengths):
        raise LayoutError(f"lengths {list(lengths)} do not all divide into {groups} groups")
    pieces = split(_grouped(tensor, dim, groups), tuple(n // groups for n in lengths), dim + 1)
    return list(map(reshape, pieces, shapes))


def _grouped(tensor: LazyTensor, dim: int, groups: int) -> LazyTensor:
    shape = tensor.shape
    if shape[dim] % groups:
        raise LayoutError(f"dimension {dim} of {list(shape)} does not divide into {groups} groups")
    return reshape(tensor, (*shape[:dim], groups, shape[dim] // groups, *shape[dim + 1 :]))


def _sharded_by_parts(tensor: LazyTensor, dim: int, parts: Shape) -> LazyTensor:
    """Shards each part of `dim` by itself, so that the pieces of a split stay sharded.

    A lazy tensor takes any layout for free.
    """
    layout = tensor.layout
    if layout is None:
        return tensor
    first = next((each for each in layout.splits if each.dim == dim), None)
    if first is None or first.parts:
        return tensor
    others = [each for each in layout.splits if each.dim != dim]
    return replace(tensor, layout=Layout(layout.grid, (*others, Split(first.axis, dim, parts))))


def _outputs(
    rule: spmd.Rule, inputs: Sequence[LazyTensor], reads: Sequence[_Read]
) -> list[LazyTensor]:
    """Makes an operation's results, with the shapes and layouts that its rule gives them."""
    first = inputs[0]
    shapes = rule.shapes(*(tensor.shape for tensor in inputs))
    for tensor in inputs:
        if tensor.dtype is not first.dtype:
            raise LayoutError(f"one is {first.dtype} and another is {tensor.dtype}")
    layouts: list[Layout | None] = [None] * len(shapes)
    known = next((tensor.layout for tensor in inputs if tensor.layout), None)
    if known:
        specs = (spmd.Spec(tensor.shape, tensor.layout or Layout(known.grid)) for tensor in inputs)
        layouts = [layout for _, layout in rule.forward(*specs).outputs]
    return [
        replace(first, shape=shape, read=read, layout=layout)
        for shape, read, layout in zip(shapes, reads, layouts, strict=True)
    ]


def _of(shape: Shape, dims: range) -> Shape:
    return shape[dims.start : dims.stop]


def _same_elements(old: Shape, new: Shape, box: Box) -> Iterator[tuple[slice, Box]]:
    """Yields the boxes of the old shape that make up a box of the new, with their flat ranges."""
    # From this dimension on, the box is one unbroken run.
    last = max((dim for dim, length in enumerate(new) if box.shape[dim] < length), default=0)
    piece = Piece.packed(Box.whole(new)).narrow(box)
    run = prod(box.shape[last:])
    position = 0
    for index in itertools.product(*map(range, box.shape[:last])):
        start = piece.offset + sum(i * step for i, step in zip(index, piece.strides, strict=False))
        for found in boxes_of_range(old, start, start + run):
            yield slice(position, position + found.size), found
            position += found.size


class _BandCache:
    """Reads ahead for transposes: a few columns cost a pass over all rows, as many more would."""

    def __init__(self) -> None:
        self._kept: list[tuple[LazyTensor, Box, Array]] = []
        self._lock = threading.Lock()

    def read(self, tensor: LazyTensor, box: Box) -> Array:
        start = box.offsets[-1]
        width = box.shape[-1]
        with self._lock:
            for index, (source, band, array) in enumerate(self._kept):
                if source is tensor and band.intersect(box) == box:
                    # Once its last columns have been read, a band is of no more use.
                    if start + width == band.offsets[-1] + band.shape[-1]:
                        del self._kept[index]
                    return array[box.slices_in(band)]
        # A multiple of the width, so that the boxes that follow fit exactly.
        wider = width * (_BAND_BYTES // (box.size * tensor.dtype.size))
        band = box.along(len(box.shape) - 1, start, min(wider, tensor.shape[-1] - start))
        array = tensor.array(band)
        if band != box:
            with self._lock:
                self._kept.append((tensor, band, array))
                while sum(kept.nbytes for _, _, kept in self._kept) > _KEPT_BYTES:
                    del self._kept[0]
        return array[box.slices_in(band)]


# Shared, so that its memory is bounded however many tensors and threads there are.
_band_cache = _BandCache()
