"""Operations on lazy tensors. Each reads only what a box needs, and raises `LayoutError`."""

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

_BAND_BYTES = 32 << 20
_KEPT_BYTES = 4 * _BAND_BYTES
# Rows that are turned into columns together, while they are in the cache.
_TILE = 64


def split(tensor: LazyTensor, sections: int | Shape, dim: int = 0) -> list[LazyTensor]:
    rule = spmd.Sections(sections, dim)
    lengths = [shape[dim] for shape in rule.shapes(tensor.shape)]
    dim = dim % len(tensor.shape)
    whole = Box.whole(tensor.shape)
    places = zip(itertools.accumulate([0, *lengths]), lengths, strict=False)
    return _outputs(rule, [tensor], [_window(tensor, whole.along(dim, *at)) for at in places])


def concat(tensors: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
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
    rule = spmd.Stack(dim)
    (shape,) = rule.shapes(*(tensor.shape for tensor in tensors))
    dim %= len(shape)

    def read(box: Box, out: Array) -> None:
        inner = Box(*((*side[:dim], *side[dim + 1 :]) for side in box))
        for index in range(box.shape[dim]):
            tensors[box.offsets[dim] + index].read(inner, np.moveaxis(out, dim, 0)[index, ...])

    return _outputs(rule, tensors, [read])[0]


def unstack(tensor: LazyTensor, dim: int = 0) -> list[LazyTensor]:
    dim = spmd.dim_of(dim, len(tensor.shape))

    def reader(index: int) -> _Read:
        def read(box: Box, out: Array) -> None:
            offsets, shape = box
            outer = Box((*offsets[:dim], index, *offsets[dim:]), (*shape[:dim], 1, *shape[dim:]))
            tensor.read(outer, np.expand_dims(out, dim))

        return read

    return _outputs(spmd.Unstack(dim), [tensor], list(map(reader, range(tensor.shape[dim]))))


def transpose(tensor: LazyTensor, dims: Shape) -> LazyTensor:
    rule = spmd.Transpose(dims)
    order = rule.order(len(tensor.shape))
    back = tuple(map(order.index, range(len(order))))

    def read(box: Box, out: Array) -> None:
        source = Box(*(tuple(side[dim] for dim in back) for side in box))
        target = out.transpose(back)
        if not order or order[-1] == len(order) - 1:
            tensor.read(source, target)
            return
        for slab in source.slabs(_BAND_BYTES // tensor.dtype.size):
            found = np.moveaxis(_bands.read(tensor, slab), order[-1], 0)
            wanted = np.moveaxis(target[slab.slices_in(source)], order[-1], 0)
            step = max(_TILE, _TILE**3 * len(found) // found.size // 16)
            for at in range(0, len(found), step):
                wanted[at : at + step] = found[at : at + step]

    return _outputs(rule, [tensor], [read])[0]


def reshape(tensor: LazyTensor, shape: Shape) -> LazyTensor:
    rule = spmd.Reshape(shape)
    old = tensor.shape
    (new,) = rule.shapes(tensor.shape)
    groups = list(spmd.regrouped(old, new)) if prod(old) else []

    def fill(box: Box, out: Array) -> None:
        grouped = out.reshape([prod(_of(box.shape, dims)) for _, dims in groups])
        each = [
            _same_elements(_of(old, was), _of(new, now), Box(*(_of(side, now) for side in box)))
            for was, now in groups
        ]
        for found in itertools.product(*each):
            source = Box(*(sum((part[side] for _, part in found), ()) for side in (0, 1)))
            part = grouped[tuple(at for at, _ in found)] if found else grouped
            # Dividing dimensions never copies.
            tensor.read(source, part.reshape(source.shape))

    def read(box: Box, out: Array) -> None:
        if out.flags.c_contiguous and out.size:
            fill(box, out)
            return
        for slab in box.slabs(SLAB_BYTES // out.itemsize):
            fill(slab, packed := np.empty(slab.shape, out.dtype))
            out[slab.slices_in(box)] = packed

    return _outputs(rule, [tensor], [read])[0]


def take(tensor: LazyTensor, dims: Shape, starts: Shape, stops: Shape) -> LazyTensor:
    """A slice."""
    rule = spmd.Slice(dims, starts, stops)
    return _outputs(rule, [tensor], [_window(tensor, rule.box(tensor.shape))])[0]


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    if dtype is tensor.dtype:
        return tensor

    def read(box: Box, out: Array) -> None:
        for slab in box.slabs(SLAB_BYTES // max(dtype.size, tensor.dtype.size)):
            out[slab.slices_in(box)] = tensor.dtype.cast(tensor.array(slab), dtype)

    return replace(_outputs(spmd.Cast(), [tensor], [read])[0], dtype=dtype)


def fuse(tensors: Sequence[LazyTensor], dim: int = 0, groups: int = 1) -> LazyTensor:
    """With groups, interleaved: each tensor's first group, then each one's second, and so on."""
    if groups == 1:
        return concat(tensors, dim)
    (shape,) = spmd.Concat(dim).shapes(*(tensor.shape for tensor in tensors))
    dim %= len(shape)
    return reshape(concat([_grouped(tensor, dim, groups) for tensor in tensors], dim + 1), shape)


def unfuse(tensor: LazyTensor, lengths: Shape, dim: int = 0, groups: int = 1) -> list[LazyTensor]:
    """Undoes `fuse`. Pieces are cut over the axis that the fused dimension was."""
    shapes = spmd.Sections(lengths, dim).shapes(tensor.shape)
    dim %= len(tensor.shape)
    lengths = tuple(shape[dim] for shape in shapes)
    if groups == 1:
        return split(_cut_by_parts(tensor, dim, lengths), lengths, dim)
    if any(length % groups for length in lengths):
        raise LayoutError(f"lengths {list(lengths)} do not all divide into {groups} groups")
    pieces = split(_grouped(tensor, dim, groups), tuple(n // groups for n in lengths), dim + 1)
    return list(map(reshape, pieces, shapes))


def _grouped(tensor: LazyTensor, dim: int, groups: int) -> LazyTensor:
    shape = tensor.shape
    if shape[dim] % groups:
        raise LayoutError(f"dimension {dim} of {list(shape)} does not divide into {groups} groups")
    return reshape(tensor, (*shape[:dim], groups, shape[dim] // groups, *shape[dim + 1 :]))


def _cut_by_parts(tensor: LazyTensor, dim: int, parts: Shape) -> LazyTensor:
    """A lazy tensor takes any layout for free, so a split need not cost it its plan."""
    layout = tensor.layout
    first = next((cut for cut in layout.splits if cut.dim == dim), None) if layout else None
    if layout is None or first is None or first.parts:
        return tensor
    cuts = (*(cut for cut in layout.splits if cut.dim != dim), Split(first.axis, dim, parts))
    return replace(tensor, layout=Layout(layout.grid, cuts))


def _outputs(
    rule: spmd.Rule, inputs: Sequence[LazyTensor], reads: Sequence[_Read]
) -> list[LazyTensor]:
    first = inputs[0]
    shapes = rule.shapes(*(tensor.shape for tensor in inputs))
    if odd := next((tensor for tensor in inputs if tensor.dtype is not first.dtype), None):
        raise LayoutError(f"one is {first.dtype} and another is {odd.dtype}")
    layouts: list[Layout | None] = [None] * len(shapes)
    if given := next((tensor.layout for tensor in inputs if tensor.layout), None):
        specs = (spmd.Spec(it.shape, it.layout or Layout(given.grid)) for it in inputs)
        layouts = [layout for _, layout in rule.forward(*specs).outputs]
    return [
        replace(first, shape=shape, read=read, layout=layout)
        for shape, read, layout in zip(shapes, reads, layouts, strict=True)
    ]


def _window(tensor: LazyTensor, window: Box) -> _Read:
    def read(box: Box, out: Array) -> None:
        offsets = tuple(a + b for a, b in zip(window.offsets, box.offsets, strict=True))
        tensor.read(Box(offsets, box.shape), out)

    return read


def _of(shape: Shape, dims: range) -> Shape:
    return shape[dims.start : dims.stop]


def _same_elements(old: Shape, new: Shape, box: Box) -> Iterator[tuple[slice, Box]]:
    """Boxes of the old shape that make up a box of the new, each with its range of that box."""
    # From this dimension on, the box is one unbroken run.
    last = max((dim for dim, length in enumerate(new) if box.shape[dim] < length), default=0)
    piece = Piece.packed(Box.whole(new)).narrow(box)
    run = prod(box.shape[last:])
    at = 0
    for index in itertools.product(*map(range, box.shape[:last])):
        start = piece.offset + sum(i * step for i, step in zip(index, piece.strides, strict=False))
        for found in boxes_of_range(old, start, start + run):
            yield slice(at, at := at + found.size), found


class _Bands:
    """Reading a few columns costs a pass over all rows, so the columns after them are kept."""

    def __init__(self) -> None:
        self._kept: list[tuple[LazyTensor, Box, Array]] = []
        self._lock = threading.Lock()

    def read(self, tensor: LazyTensor, box: Box) -> Array:
        start = box.offsets[-1]
        width = box.shape[-1]
        with self._lock:
            for index, (source, band, array) in enumerate(self._kept):
                if source is tensor and band.intersect(box) == box:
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
_bands = _Bands()
