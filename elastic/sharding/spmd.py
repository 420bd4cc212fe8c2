"""What an operation does to layouts.

A rule says what the inputs must become, and what the outputs then are, so that each rank can
work on its own shards with no communication. `forward` starts from the inputs' layouts, and
`reverse` from those that are wanted of the outputs.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from elastic.sharding.box import Box, Shape
from elastic.sharding.grid import LayoutError
from elastic.sharding.layout import Layout, Split


class Spec(NamedTuple):
    shape: Shape
    layout: Layout


class Inferred(NamedTuple):
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


class Rule:
    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """Of the outputs. Raises `LayoutError` if the operation cannot take such inputs."""
        raise NotImplementedError

    def forward(self, *inputs: Spec) -> Inferred:
        shapes = self.shapes(*(shape for shape, _ in inputs))
        for shape, layout in inputs:
            layout.check(shape)
        return self._forward(inputs, shapes)

    def reverse(self, inputs: Sequence[Shape], outputs: Sequence[Layout]) -> Inferred:
        shapes = self.shapes(*inputs)
        if len(shapes) != len(outputs):
            raise LayoutError(f"{len(shapes)} outputs cannot have {len(outputs)} layouts")
        for shape, layout in zip(shapes, outputs, strict=True):
            layout.check(shape)
        backward = self._inverse(inputs)._forward(list(map(Spec, shapes, outputs)), inputs)
        return Inferred(backward.outputs, backward.inputs)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        raise NotImplementedError

    def _inverse(self, inputs: Sequence[Shape]) -> "Rule":
        """The rule that leads back from the outputs."""
        return self


@dataclass(frozen=True)
class Sections(Rule):
    """Split, into a number of equal sections or by lengths, of which one may be -1.

    The dimension stays sharded only if it is cut by parts, and sections end where parts do.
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
        lengths = tuple(length - sum(sections) - 1 if n == -1 else n for n in sections)
        if sections.count(-1) > 1 or min(lengths, default=-1) < 0 or sum(lengths) != length:
            raise LayoutError(f"{list(sections)} do not add up to dimension {dim} of {list(shape)}")
        return tuple(_with(shape, dim, n) for n in lengths)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        if len(shapes) == 1:
            return Inferred(tuple(inputs), tuple(inputs))
        dim = dim_of(self.dim, len(shape))
        lengths = [section[dim] for section in shapes]
        chain: list[Split] = []
        chains: list[list[Split]] = [[] for _ in shapes]
        for cut in _chain(layout, dim):
            if cut.sizes or (dealt := _dealt(cut.parts or (sum(lengths),), lengths)) is None:
                break
            chain.append(cut)
            for own, parts in zip(chains, dealt, strict=True):
                own.append(_by_parts(cut.axis, dim, parts))
            count = layout.grid.shape[cut.axis]
            if any(part % count for parts in dealt for part in parts):
                break
            lengths = [length // count for length in lengths]
        outputs = (_rechained(layout, dim, own) for own in chains)
        needed = Spec(shape, _rechained(layout, dim, chain))
        return Inferred((needed,), tuple(map(Spec, shapes, outputs)))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Concat(self.dim)


@dataclass(frozen=True)
class Concat(Rule):
    """Inputs that are sharded along the dimension give a fused output, which is cut by parts."""

    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        dim = dim_of(self.dim, len(_first(inputs)))
        if odd := [
            s for s in inputs if len(s) <= dim or _with(s, dim, 0) != _with(inputs[0], dim, 0)
        ]:
            raise LayoutError(
                f"shapes {list(inputs[0])} and {list(odd[0])} differ outside dimension {dim}"
            )
        return (_with(inputs[0], dim, sum(shape[dim] for shape in inputs)),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        if len(inputs) == 1:
            return Inferred(tuple(inputs), tuple(inputs))
        dim = dim_of(self.dim, len(shapes[0]))
        layout = _merged([layout for _, layout in inputs])
        lengths = [shape[dim] for shape, _ in inputs]
        given = [_chain(it, dim) if it.grid == layout.grid else [] for _, it in inputs]
        chain: list[Split] = []
        chains: list[list[Split]] = [[] for _ in inputs]
        for level, axis in enumerate(cut.axis for cut in _chain(layout, dim)):
            parts: list[int] = []
            for had, own, length in zip(given, chains, lengths, strict=True):
                agrees = had[:level] == own and len(had) > level and had[level].axis == axis
                own.append(Split(axis, dim, had[level].parts if agrees else ()))
                parts += own[-1].parts or (length,)
            chain.append(_by_parts(axis, dim, parts))
            count = layout.grid.shape[axis]
            if any(part % count for part in parts):
                break
            lengths = [length // count for length in lengths]
        needed = (
            Spec(shape, _rechained(layout, dim, own))
            for (shape, _), own in zip(inputs, chains, strict=True)
        )
        return Inferred(tuple(needed), (Spec(shapes[0], _rechained(layout, dim, chain)),))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Sections(tuple(shape[self.dim] for shape in inputs), self.dim)


@dataclass(frozen=True)
class Stack(Rule):
    """The new dimension is never sharded."""

    dim: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = _first(inputs)
        dim = dim_of(self.dim, len(shape) + 1)
        if odd := [other for other in inputs if other != shape]:
            raise LayoutError(f"shapes {list(shape)} and {list(odd[0])} differ")
        return ((*shape[:dim], len(inputs), *shape[dim:]),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        dim = dim_of(self.dim, len(shapes[0]))
        layout = _merged([layout for _, layout in inputs])
        output = Spec(shapes[0], _moved(layout, lambda d: d + (d >= dim)))
        return Inferred(tuple(Spec(shape, layout) for shape, _ in inputs), (output,))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Unstack(self.dim)


@dataclass(frozen=True)
class Unstack(Rule):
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
        layout = _rechained(layout, dim, [])
        output = Spec(shapes[0], _moved(layout, lambda d: d - (d > dim)))
        return Inferred((Spec(shape, layout),), (output,) * len(shapes))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Stack(self.dim)


@dataclass(frozen=True)
class Transpose(Rule):
    # The input's dimension for each of the output's.
    dims: Shape

    def order(self, rank: int) -> Shape:
        order = tuple(dim + rank * (dim < 0) for dim in self.dims)
        if sorted(order) != list(range(rank)):
            raise LayoutError(f"{list(self.dims)} is not an order of {rank} dimensions")
        return order

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        return (tuple(shape[dim] for dim in self.order(len(shape))),)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((shape, layout),) = inputs
        order = self.order(len(shape))
        if list(order) != sorted(order):
            layout = replace(layout, flat=None)
        return Inferred((Spec(shape, layout),), (Spec(shapes[0], _moved(layout, order.index)),))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        order = self.order(len(inputs[0]))
        return Transpose(tuple(map(order.index, range(len(order)))))


@dataclass(frozen=True)
class Reshape(Rule):
    """Of dimensions that are merged or divided, only the outermost stays sharded."""

    # One length may be -1.
    shape: Shape

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (old,) = inputs
        known = prod(length for length in self.shape if length != -1)
        new = tuple(prod(old) // known if n == -1 and known else n for n in self.shape)
        if self.shape.count(-1) > 1 or min(new, default=0) < 0 or prod(new) != prod(old):
            raise LayoutError(f"shape {list(old)} cannot become {list(self.shape)}")
        return (new,)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        ((old, layout),) = inputs
        (new,) = shapes
        if old == new:
            return Inferred(tuple(inputs), tuple(inputs))
        after: dict[Split, Split] = {}
        for before_dims, after_dims in regrouped(old, new) if prod(old) else ():
            source = next((dim for dim in before_dims if old[dim] > 1), None)
            if source is not None:
                target = next(dim for dim in after_dims if new[dim] > 1)
                after.update(_rescaled(layout, source, old[source], target, new[target]))
        kept = tuple(cut for cut in layout.splits if cut in after)
        # A flat range counts the elements of a shard, in an order that no reshape changes.
        layout = layout if kept == layout.splits else replace(layout, splits=kept, flat=None)
        output = replace(layout, splits=tuple(after[cut] for cut in kept))
        return Inferred((Spec(old, layout),), (Spec(new, output),))

    def _inverse(self, inputs: Sequence[Shape]) -> Rule:
        return Reshape(inputs[0])


@dataclass(frozen=True)
class Slice(Rule):
    """Bounds are as in Python. A dimension stays sharded only if all of it is taken."""

    dims: Shape
    starts: Shape
    stops: Shape

    def box(self, shape: Shape) -> Box:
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
                layout = _rechained(layout, dim, [])
        return Inferred((Spec(shape, layout),), (Spec(shapes[0], layout),))


@dataclass(frozen=True)
class Cast(Rule):
    """A sum must be finished first, since rounding its terms is not rounding it."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        (shape,) = inputs
        return (shape,)

    def _forward(self, inputs: Sequence[Spec], shapes: Sequence[Shape]) -> Inferred:
        summed = (Spec(shapes[0], replace(inputs[0].layout, partial=())),)
        return Inferred(summed, summed)


def dim_of(dim: int, rank: int) -> int:
    """A negative one counts from the end."""
    if not -rank <= dim < rank:
        raise LayoutError(f"a {rank}-d tensor has no dimension {dim}")
    return dim % rank


def regrouped(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of dimensions that hold the same elements in both. Neither is empty."""
    start = end = (0, 0)
    while end != (len(old), len(new)):
        i = min(end[0] + 1, len(old))
        j = min(end[1] + 1, len(new))
        while (ours := prod(old[:i])) != (theirs := prod(new[:j])):
            i, j = (i + 1, j) if ours < theirs else (i, j + 1)
        start = end
        end = (i, j)
        yield range(start[0], i), range(start[1], j)


def _first(inputs: Sequence[Shape]) -> Shape:
    if not inputs:
        raise LayoutError("there is nothing to join")
    return inputs[0]


def _with(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _chain(layout: Layout, dim: int) -> list[Split]:
    """The cuts of one dimension, in their order."""
    return [cut for cut in layout.splits if cut.dim == dim]


def _rechained(layout: Layout, dim: int, chain: Sequence[Split]) -> Layout:
    """With `chain` in place of that dimension's cuts, whose axes it shares, and no flat range."""
    by_axis = {cut.axis: cut for cut in chain}
    cuts = (by_axis.get(cut.axis) if cut.dim == dim else cut for cut in layout.splits)
    return replace(layout, splits=tuple(filter(None, cuts)), flat=None)


def _moved(layout: Layout, move: Callable[[int], int]) -> Layout:
    return replace(layout, splits=tuple(replace(cut, dim=move(cut.dim)) for cut in layout.splits))


def _by_parts(axis: int, dim: int, parts: Sequence[int]) -> Split:
    filled = tuple(filter(None, parts))
    return Split(axis, dim, filled if len(filled) > 1 else ())


def _dealt(parts: Shape, lengths: Sequence[int]) -> list[Shape] | None:
    """The parts that make up each section. None if one lies across two."""
    ends = sorted({0, *itertools.accumulate(parts)})
    bounds = [0, *itertools.accumulate(lengths)]
    if not set(bounds) <= set(ends):
        return None
    return [
        tuple(b - a for a, b in itertools.pairwise(ends) if start <= a and b <= stop)
        for start, stop in itertools.pairwise(bounds)
    ]


def _merged(layouts: Sequence[Layout]) -> Layout:
    """One for them all, on the first one's grid. The first to cut a dimension decides how."""
    grid = layouts[0].grid
    near = [layout for layout in layouts if layout.grid == grid]
    # A whole tensor cannot stand in for a term: every rank would add it.
    partial = tuple(a for a in layouts[0].partial if all(a in it.partial for it in near))
    partial = partial if len(near) == len(layouts) else ()
    cuts = list(layouts[0].splits)
    for layout in near[1:]:
        dims = {cut.dim for cut in cuts}
        axes = {cut.axis for cut in cuts}
        for cut in layout.splits:
            if cut.axis in axes:
                dims.add(cut.dim)
            elif cut.dim not in dims:
                cuts.append(cut)
    return Layout(grid, tuple(cuts), partial=partial)


def _rescaled(
    layout: Layout, source: int, before: int, target: int, after: int
) -> Iterator[tuple[Split, Split]]:
    """A dimension's cuts, as those of another that spans the same elements, while there are any."""
    if before == after:
        yield from ((cut, replace(cut, dim=target)) for cut in _chain(layout, source))
        return
    for cut in _chain(layout, source):
        count = layout.grid.shape[cut.axis]
        shares = [cut.share(before, count, index) for index in range(count)]
        if any(end * after % before for share in shares for ends in share for end in ends):
            return
        scaled = [[(a * after // before, b * after // before) for a, b in s] for s in shares]
        lengths = tuple(sum(b - a for a, b in share) for share in scaled)
        new = Split(cut.axis, target, tuple(part * after // before for part in cut.parts))
        if [new.share(after, count, index) for index in range(count)] != scaled:
            if cut.parts:
                return
            new = Split(cut.axis, target, sizes=lengths)
        yield cut, new
        if len(set(lengths)) > 1:
            return
        before = before // count
        after = lengths[0]
