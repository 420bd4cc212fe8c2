"""What an operation does to layouts.

A rule says what the inputs must become, and what the outputs then are, so that each rank can
work on its own shards with no communication. `forward` starts from the inputs' layouts, and
`reverse` from those that are wanted of the outputs.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from elastic.sharding.box import Box, Shape
from elastic.sharding.grid import LayoutError
from elastic.sharding.layout import Layout, Split


class Spec(NamedTuple):
    """A tensor's whole shape, and how it is sharded."""

    shape: Shape
    layout: Layout


class Inferred(NamedTuple):
    """The layouts that an operation needs of its inputs, and gives its outputs."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


class Rule(ABC):
    """The sharding rule of one operation."""

    @abstractmethod
    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Returns the outputs' shapes. Raises `LayoutError` for inputs that do not fit."""

    def forward(self, *inputs: Spec) -> Inferred:
        """Infers all layouts from those that the inputs have."""
        shapes = self.shapes(*(shape for shape, _ in inputs))
        for shape, layout in inputs:
            layout.check(shape)
        return self._forward(inputs, shapes)

    def reverse(self, inputs: Sequence[Shape], outputs: Sequence[Layout]) -> Inferred:
        """Infers all layouts from those that are wanted of the outputs."""
        shapes = self.shapes(*inputs)
        if len(shapes) != len(outputs):
            raise LayoutError(f"{len(shapes)} outputs cannot have {len(outputs)} layouts")
        for shape, layout in zip(shapes, outputs, strict=True):
            layout.check(shape)
        backward = self._inverse(inputs)._forward(list(map(Spec, shapes, outputs)), inputs)
        return Inferred(backward.outputs, backward.inputs)

    @abstractmethod
    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        """Does as `forward`, for checked inputs and the outputs' shapes."""

    def _inverse(self, inputs: Sequence[Shape]) -> "Rule":
        """Returns the rule that leads back from the outputs."""
        return self


@dataclass(frozen=True)
class Sections(Rule):
    """Splits a tensor into a number of equal sections, or by lengths, of which one may be -1.

    The dimension stays sharded only if it is split by parts, and sections end where parts do.
    """

    sections: int | Shape
    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        dim = dim_of(self.dim, len(shape))
        length = shape[dim]
        sections = self.sections
        if isinstance(sections, int):
            if sections < 1 or length % sections:
                raise LayoutError(f"dimension {dim} of {list(shape)} does not divide by {sections}")
            sections = (length // sections,) * sections
        rest = length - sum(section for section in sections if section != -1)
        lengths = tuple(rest if section == -1 else section for section in sections)
        if sections.count(-1) > 1 or min(lengths, default=-1) < 0 or sum(lengths) != length:
            raise LayoutError(f"{list(sections)} do not add up to dimension {dim} of {list(shape)}")
        return tuple(_with_length(shape, dim, section) for section in lengths)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        if len(shapes) == 1:
            return Inferred(tuple(inputs), tuple(inputs))
        dim = dim_of(self.dim, len(shape))
        lengths = [section[dim] for section in shapes]
        input_splits: list[Split] = []
        output_splits: list[list[Split]] = [[] for _ in shapes]
        for split in _splits_of(layout, dim):
            parts_by_section = _parts_by_section(split.parts or (sum(lengths),), lengths)
            if split.sizes or parts_by_section is None:
                break
            input_splits.append(split)
            for splits, parts in zip(output_splits, parts_by_section, strict=True):
                splits.append(_split_by_parts(split.axis, dim, parts))
            count = layout.grid.shape[split.axis]
            # After an uneven split, the next one would see other lengths on each rank.
            if any(part % count for parts in parts_by_section for part in parts):
                break
            lengths = [length // count for length in lengths]
        needed = Spec(shape, _with_splits(layout, dim, input_splits))
        outputs = (_with_splits(layout, dim, splits) for splits in output_splits)
        return Inferred((needed,), tuple(map(Spec, shapes, outputs)))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Concat(self.dim)


@dataclass(frozen=True)
class Concat(Rule):
    """Concatenates. Inputs sharded along the dimension give a fused output, split by parts."""

    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        dim = dim_of(self.dim, len(_first(inputs)))
        first = inputs[0]
        for shape in inputs:
            if len(shape) <= dim or _with_length(shape, dim, first[dim]) != first:
                raise LayoutError(
                    f"shapes {list(first)} and {list(shape)} differ outside dimension {dim}"
                )
        return (_with_length(inputs[0], dim, sum(shape[dim] for shape in inputs)),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        if len(inputs) == 1:
            return Inferred(tuple(inputs), tuple(inputs))
        dim = dim_of(self.dim, len(shapes[0]))
        layout = _merged([layout for _, layout in inputs])
        lengths = [shape[dim] for shape, _ in inputs]
        given_splits = [
            _splits_of(spec.layout, dim) if spec.layout.grid == layout.grid else []
            for spec in inputs
        ]
        input_splits: list[list[Split]] = [[] for _ in inputs]
        output_splits: list[Split] = []
        for level, split in enumerate(_splits_of(layout, dim)):
            axis = split.axis
            parts: list[int] = []
            for given, splits, length in zip(given_splits, input_splits, lengths, strict=True):
                # An input keeps its own parts for as long as it is sharded as it needs to be.
                agrees = given[:level] == splits and len(given) > level
                own_parts = given[level].parts if agrees and given[level].axis == axis else ()
                splits.append(Split(axis, dim, own_parts))
                parts += own_parts or (length,)
            output_splits.append(_split_by_parts(axis, dim, parts))
            count = layout.grid.shape[axis]
            if any(part % count for part in parts):
                break
            lengths = [length // count for length in lengths]
        needed = tuple(
            Spec(spec.shape, _with_splits(layout, dim, splits))
            for spec, splits in zip(inputs, input_splits, strict=True)
        )
        output = Spec(shapes[0], _with_splits(layout, dim, output_splits))
        return Inferred(needed, (output,))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Sections(tuple(shape[self.dim] for shape in inputs), self.dim)


@dataclass(frozen=True)
class Stack(Rule):
    """Stacks along a new dimension, which is never sharded."""

    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = _first(inputs)
        dim = dim_of(self.dim, len(shape) + 1)
        for other in inputs:
            if other != shape:
                raise LayoutError(f"shapes {list(shape)} and {list(other)} differ")
        return ((*shape[:dim], len(inputs), *shape[dim:]),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        dim = dim_of(self.dim, len(shapes[0]))
        layout = _merged([layout for _, layout in inputs])
        moved = _with_dims_moved(layout, lambda old: old + 1 if old >= dim else old)
        output = Spec(shapes[0], moved)
        return Inferred(tuple(Spec(shape, layout) for shape, _ in inputs), (output,))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Unstack(self.dim)


@dataclass(frozen=True)
class Unstack(Rule):
    """Takes apart a dimension, which cannot stay sharded."""

    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        dim = dim_of(self.dim, len(shape))
        if not shape[dim]:
            raise LayoutError(f"dimension {dim} of {list(shape)} is empty")
        return ((*shape[:dim], *shape[dim + 1 :]),) * shape[dim]

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        dim = dim_of(self.dim, len(shape))
        layout = _with_splits(layout, dim, [])
        moved = _with_dims_moved(layout, lambda old: old - 1 if old > dim else old)
        output = Spec(shapes[0], moved)
        return Inferred((Spec(shape, layout),), (output,) * len(shapes))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Stack(self.dim)


@dataclass(frozen=True)
class Transpose(Rule):
    """Permutes the dimensions, and their splits with them."""

    # The input's dimension for each of the output's.
    dims: Shape

    def order(self, ndim: int) -> Shape:
        """Returns `dims` with none negative. Raises unless they are a permutation."""
        order = tuple(dim + ndim if dim < 0 else dim for dim in self.dims)
        if sorted(order) != list(range(ndim)):
            raise LayoutError(f"{list(self.dims)} is not an order of {ndim} dimensions")
        return order

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        return (tuple(shape[dim] for dim in self.order(len(shape))),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        order = self.order(len(shape))
        if list(order) != sorted(order):
            layout = replace(layout, flat=None)
        return Inferred(
            (Spec(shape, layout),), (Spec(shapes[0], _with_dims_moved(layout, order.index)),)
        )

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        order = self.order(len(inputs[0]))
        return Transpose(tuple(map(order.index, range(len(order)))))


@dataclass(frozen=True)
class Reshape(Rule):
    """Reshapes. Of dimensions that are merged or divided, only the outermost stays sharded."""

    # One length may be -1.
    shape: Shape

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (old,) = inputs
        known = prod(length for length in self.shape if length != -1)
        inferred = prod(old) // known if known else -1
        new = tuple(inferred if length == -1 else length for length in self.shape)
        if self.shape.count(-1) > 1 or min(new, default=0) < 0 or prod(new) != prod(old):
            raise LayoutError(f"shape {list(old)} cannot become {list(self.shape)}")
        return (new,)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((old, layout),) = inputs
        (new,) = shapes
        if old == new:
            return Inferred(tuple(inputs), tuple(inputs))
        new_splits: dict[Split, Split] = {}
        groups = regrouped(old, new) if prod(old) else ()
        for old_dims, new_dims in groups:
            source = next((dim for dim in old_dims if old[dim] > 1), None)
            if source is not None:
                target = next(dim for dim in new_dims if new[dim] > 1)
                rescaled = _rescaled(
                    layout, source=source, target=target, before=old[source], after=new[target]
                )
                new_splits.update(rescaled)
        kept = tuple(split for split in layout.splits if split in new_splits)
        # A flat range counts the elements of a shard, in an order that no reshape changes.
        if kept != layout.splits:
            layout = replace(layout, splits=kept, flat=None)
        output = replace(layout, splits=tuple(new_splits[split] for split in kept))
        return Inferred((Spec(old, layout),), (Spec(new, output),))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Reshape(inputs[0])


@dataclass(frozen=True)
class Slice(Rule):
    """Slices, with bounds as in Python. A dimension stays sharded only if all of it is taken."""

    dims: Shape
    starts: Shape
    stops: Shape

    def box(self, shape: Shape) -> Box:
        """Returns the part that it takes of a tensor."""
        dims = [dim_of(dim, len(shape)) for dim in self.dims]
        if not len(set(dims)) == len(dims) == len(self.starts) == len(self.stops):
            raise LayoutError("a slice needs one start and one stop for each of its dimensions")
        box = Box.whole(shape)
        for dim, start, stop in zip(dims, self.starts, self.stops, strict=True):
            taken = range(shape[dim])[start:stop]
            box = box.along(dim, taken.start, len(taken))
        return box

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        return (self.box(shape).shape,)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        for dim, (before, after) in enumerate(zip(shape, shapes[0], strict=True)):
            if before != after:
                layout = _with_splits(layout, dim, [])
        return Inferred((Spec(shape, layout),), (Spec(shapes[0], layout),))


@dataclass(frozen=True)
class Cast(Rule):
    """Changes the dtype. A partial sum is finished first, or its terms would each be rounded."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        return (shape,)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        summed = (Spec(shapes[0], replace(inputs[0].layout, partial=())),)
        return Inferred(summed, summed)


def dim_of(dim: int, ndim: int) -> int:
    """Checks a dimension, and resolves a negative one."""
    if not -ndim <= dim < ndim:
        raise LayoutError(f"a {ndim}-d tensor has no dimension {dim}")
    return dim % ndim


def regrouped(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """Pairs the shortest runs of dimensions that hold the same elements. No length may be 0."""
    old_start = 0
    new_start = 0
    while old_start < len(old) or new_start < len(new):
        old_stop = min(old_start + 1, len(old))
        new_stop = min(new_start + 1, len(new))
        while prod(old[:old_stop]) != prod(new[:new_stop]):
            if prod(old[:old_stop]) < prod(new[:new_stop]):
                old_stop += 1
            else:
                new_stop += 1
        yield range(old_start, old_stop), range(new_start, new_stop)
        old_start = old_stop
        new_start = new_stop


def _first(inputs: Sequence[Shape]) -> Shape:
    if not inputs:
        raise LayoutError("there is nothing to join")
    return inputs[0]


def _with_length(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _splits_of(layout: Layout, dim: int) -> list[Split]:
    """Returns the splits of one dimension, in their order."""
    return [split for split in layout.splits if split.dim == dim]


def _with_splits(layout: Layout, dim: int, replacements: Sequence[Split]) -> Layout:
    """Replaces a dimension's splits by others over the same axes, and drops the flat range."""
    by_axis = {split.axis: split for split in replacements}
    splits = (by_axis.get(split.axis) if split.dim == dim else split for split in layout.splits)
    return replace(layout, splits=tuple(filter(None, splits)), flat=None)


def _with_dims_moved(layout: Layout, move: Callable[[int], int]) -> Layout:
    return replace(
        layout, splits=tuple(replace(split, dim=move(split.dim)) for split in layout.splits)
    )


def _split_by_parts(axis: int, dim: int, parts: Sequence[int]) -> Split:
    filled = tuple(filter(None, parts))
    return Split(axis, dim, filled if len(filled) > 1 else ())


def _parts_by_section(parts: Shape, lengths: Sequence[int]) -> list[Shape] | None:
    """Returns the parts that make up each section, or None if one lies across two."""
    ends = sorted({0, *itertools.accumulate(parts)})
    bounds = [0, *itertools.accumulate(lengths)]
    if not set(bounds) <= set(ends):
        return None
    return [
        tuple(high - low for low, high in itertools.pairwise(ends) if start <= low and high <= stop)
        for start, stop in itertools.pairwise(bounds)
    ]


def _merged(layouts: Sequence[Layout]) -> Layout:
    """Returns one layout for all, on the first one's grid. The first to split a dimension wins."""
    grid = layouts[0].grid
    on_grid = [layout for layout in layouts if layout.grid == grid]
    # A whole tensor cannot stand in for a term: every rank would add it.
    partial = tuple(
        axis
        for axis in layouts[0].partial
        if all(layout.grid == grid and axis in layout.partial for layout in layouts)
    )
    splits = list(layouts[0].splits)
    for layout in on_grid[1:]:
        dims = {split.dim for split in splits}
        axes = {split.axis for split in splits}
        for split in layout.splits:
            if split.axis in axes:
                dims.add(split.dim)
            elif split.dim not in dims:
                splits.append(split)
    return Layout(grid, tuple(splits), partial=partial)


def _rescaled(
    layout: Layout, *, source: int, target: int, before: int, after: int
) -> Iterator[tuple[Split, Split]]:
    """Pairs the splits of dimension `source` with equivalent ones of `target`, while any exist.

    The two span the same elements, and have the lengths `before` and `after`.
    """
    if before == after:
        yield from ((split, replace(split, dim=target)) for split in _splits_of(layout, source))
        return
    for split in _splits_of(layout, source):
        count = layout.grid.shape[split.axis]
        shards = [split.ranges_at(before, count, index) for index in range(count)]
        if any(end * after % before for shard in shards for ends in shard for end in ends):
            return
        scaled = [
            [(start * after // before, stop * after // before) for start, stop in shard]
            for shard in shards
        ]
        lengths = tuple(sum(stop - start for start, stop in shard) for shard in scaled)
        new = Split(split.axis, target, tuple(part * after // before for part in split.parts))
        if [new.ranges_at(after, count, index) for index in range(count)] != scaled:
            if split.parts:
                return
            new = Split(split.axis, target, sizes=lengths)
        yield split, new
        if len(set(lengths)) > 1:
            return
        before = before // count
        after = lengths[0]
