"""Each rank runs the operation on its own shards, and must get its shard of the whole result."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from elastic.sharding import spmd
from elastic.sharding.grid import Grid, LayoutError
from elastic.sharding.layout import Flat, Layout, Split
from elastic.sharding.spmd import Spec
from tests.unit.sharding.generated import local_of, random_layout

KINDS = ["split", "concat", "stack", "unstack", "transpose", "reshape", "slice", "cast"]
GRID = Grid(("a", "b"), (2, 3), tuple(range(6)))


def random_case(rng, kind):
    """A rule, the shapes of its inputs, and the same operation in NumPy."""
    shape = tuple(rng.choice([0, 1, 2, 3, 4, 4, 5, 6, 6, 12, 12]) for _ in range(rng.randint(1, 3)))
    dim = rng.randrange(-len(shape), len(shape))
    match kind:
        case "split" if rng.random() < 0.4:
            count = rng.choice([n for n in range(1, 5) if shape[dim] % n == 0])
            return spmd.Sections(count, dim), [shape], lambda x: np.split(x, count, dim)
        case "split":
            bounds = sorted(rng.randint(0, shape[dim]) for _ in range(rng.randint(0, 2)))
            lengths = np.diff([0, *bounds, shape[dim]]).tolist()
            if rng.random() < 0.5:
                lengths[rng.randrange(len(lengths))] = -1
            return spmd.Sections(tuple(lengths), dim), [shape], lambda x: np.split(x, bounds, dim)
        case "concat":
            shapes = [list(shape) for _ in range(rng.randint(1, 3))]
            for other in shapes[1:]:
                other[dim] = rng.choice([0, 1, 4, 5, 12])
            return spmd.Concat(dim), list(map(tuple, shapes)), lambda *x: [np.concatenate(x, dim)]
        case "stack":
            shape = shape[: rng.choice([0, 3, 3, 3])]
            dim = rng.randint(-len(shape) - 1, len(shape))
            return spmd.Stack(dim), [shape] * rng.randint(1, 3), lambda *x: [np.stack(x, dim)]
        case "unstack":
            shape = tuple(length or 2 for length in shape)
            return (
                spmd.Unstack(dim),
                [shape],
                lambda x: list(map(np.asarray, np.moveaxis(x, dim, 0))),
            )
        case "transpose":
            order = rng.sample(range(len(shape)), len(shape))
            dims = tuple(d - len(shape) * rng.randint(0, 1) for d in order)
            return spmd.Transpose(dims), [shape], lambda x: [x.transpose(dims)]
        case "reshape":
            new = random_factors(rng, math.prod(shape))
            if new and all(new) and rng.random() < 0.5:
                new[rng.randrange(len(new))] = -1
            return spmd.Reshape(tuple(new)), [shape], lambda x: [x.reshape(new)]
        case "slice":
            dims = tuple(rng.sample(range(-len(shape), 0), rng.randint(1, len(shape))))
            starts = tuple(rng.choice([0, 0, 1, -2]) for _ in dims)
            stops = tuple(rng.choice([99, 99, 3, -1]) for _ in dims)
            index = [slice(None)] * len(shape)
            for d, start, stop in zip(dims, starts, stops, strict=True):
                index[d] = slice(start, stop)
            return spmd.Slice(dims, starts, stops), [shape], lambda x: [x[tuple(index)]]
    return spmd.Cast(), [shape], lambda x: [x.astype(np.float16)]


def random_factors(rng, size):
    factors = []
    while size != 1 or rng.random() < 0.3:
        last = not size or len(factors) > 2
        factors.append(
            size if last else rng.choice([n for n in range(1, size + 1) if not size % n])
        )
        size = size // factors[-1] if size else 1
    return factors


def layouts_for(rng, shapes, dim):
    """Mostly on one grid, and often cut twice or by parts where the rule is most delicate."""
    layouts = []
    for shape in shapes:
        if shape and rng.random() < 0.4:
            dim = max(min(dim, len(shape) - 1), -len(shape)) % len(shape)
            thirds = (shape[dim] // 3, shape[dim] - shape[dim] // 3) * rng.randint(0, 1)
            cuts = (Split(0, dim, thirds), Split(1, dim))[: rng.randint(1, 2)]
            layouts.append(Layout(GRID, cuts, partial=(1,)[: 2 - len(cuts)]))
            continue
        layout = random_layout(rng, shape, 6)
        while layouts and layout.grid.shape != layouts[0].grid.shape and rng.random() < 0.9:
            layout = random_layout(rng, shape, 6)
        if layouts and layout.grid.shape == layouts[0].grid.shape:
            layout = replace(layout, grid=layouts[0].grid)
        layouts.append(layout)
    return layouts


def on_shards(rule, operation, shards, outputs, rank):
    """The operation as a rank runs it. Only lengths differ from the whole's."""
    shapes = [layout.shard(shape, rank).shape for shape, layout in outputs]
    if isinstance(rule, spmd.Cast):
        return operation(*shards)
    if outputs[0].layout.flat:
        return shards
    if isinstance(rule, spmd.Reshape):
        return [shards[0].reshape(shapes[0])]
    if isinstance(rule, spmd.Sections):
        return np.split(
            shards[0], np.cumsum([s[rule.dim] for s in shapes[:-1]], dtype=int), rule.dim
        )
    return operation(*shards)


def check_on_shards(rule, operation, inferred):
    wholes = [
        np.arange(math.prod(shape)).reshape(shape) + 5000 * number
        for number, (shape, _) in enumerate(inferred.inputs)
    ]
    expected = operation(*wholes)
    assert [spec.shape for spec in inferred.outputs] == [array.shape for array in expected]
    first = inferred.inputs[0].layout
    for shape, layout in (*inferred.inputs, *inferred.outputs):
        layout.check(shape)
        # All but a cast are linear, so terms may be kept apart if all tensors have the same ones.
        assert (layout.grid, layout.partial) == (first.grid, first.partial)
    assert not (first.partial and isinstance(rule, spmd.Cast))
    for rank in first.grid.ranks:
        shards = [
            local_of(whole, spec.layout, rank)
            for whole, spec in zip(wholes, inferred.inputs, strict=True)
        ]
        results = on_shards(rule, operation, shards, inferred.outputs, rank)
        for result, whole, spec in zip(results, expected, inferred.outputs, strict=True):
            wanted = local_of(whole, spec.layout, rank)
            assert result.shape == wanted.shape and (result == wanted).all(), (rule, inferred)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("kind", KINDS)
def test_shards_give_the_shards_of_the_whole_result(kind, direction):
    rng = random.Random(f"{kind} {direction}")
    still_cut = 0
    for _ in range(150):
        rule, shapes, operation = random_case(rng, kind)
        dim = getattr(rule, "dim", 0)
        if direction == "forward":
            inferred = rule.forward(*map(Spec, shapes, layouts_for(rng, shapes, dim)))
        else:
            inferred = rule.reverse(shapes, layouts_for(rng, rule.shapes(*shapes), dim))
        check_on_shards(rule, operation, inferred)
        # What a rule asks for, it takes as it is.
        assert rule.forward(*inferred.inputs).inputs == inferred.inputs
        still_cut += bool(inferred.outputs[0].layout.splits)
    # Replicating everything would be right too, and useless.
    assert still_cut > 25


def spec(shape, *cuts, **others):
    return Spec(shape, Layout(GRID, cuts, **others))


def test_a_fused_weight_splits_and_joins_with_no_communication():
    fused = spec((24, 5), Split(0, 0, (12, 6, 6)), Split(1, 0, (6, 3, 3)))
    pieces = tuple(spec((rows, 5), Split(0, 0), Split(1, 0)) for rows in (12, 6, 6))

    assert spmd.Sections((12, -1, 6), -2).forward(fused) == ((fused,), pieces)
    assert spmd.Concat(0).forward(*pieces) == (pieces, (fused,))
    wanted = [piece.layout for piece in pieces]
    assert spmd.Sections((12, 6, 6)).reverse([(24, 5)], wanted) == ((fused,), pieces)


def test_a_section_that_ends_inside_a_part_needs_the_dimension_whole():
    fused = spec((24, 5), Split(0, 0, (12, 6, 6)), Split(1, 1))
    assert spmd.Sections((10, 14)).forward(fused).inputs == (spec((24, 5), Split(1, 1)),)


def test_uneven_rows_flatten_to_shards_of_their_own_sizes():
    (flat,) = spmd.Reshape((-1,)).forward(spec((2, 4), Split(1, 0))).outputs
    assert flat == spec((8,), Split(1, 0, sizes=(4, 4, 0)))


def test_heads_stay_sharded_only_if_no_shard_ends_inside_one():
    heads = spmd.Reshape((4, 3, 5))
    assert heads.forward(spec((12, 5), Split(0, 0))).outputs == (spec((4, 3, 5), Split(0, 0)),)
    assert heads.forward(spec((12, 5), Split(1, 0))).inputs == (spec((12, 5)),)


def test_a_flat_range_outlives_only_what_keeps_the_order_of_elements():
    flat = spec((4, 6), flat=Flat(0, 3, 20))
    assert spmd.Reshape((2, 12)).forward(flat).inputs == (flat,)
    assert spmd.Cast().forward(flat).inputs == (flat,)
    assert spmd.Transpose((1, 0)).forward(flat).inputs == (spec((4, 6)),)


def test_terms_are_added_up_first_unless_every_input_has_them():
    terms = spec((4,), partial=(0,))
    whole = spec((4,))
    assert spmd.Concat().forward(terms, terms).outputs == (spec((8,), partial=(0,)),)
    assert spmd.Concat().forward(terms, whole).inputs == (whole, whole)


@pytest.mark.parametrize(
    ("rule", "shapes", "message"),
    [
        (spmd.Sections(3), [(4, 6)], r"dimension 0 of \[4, 6\] does not divide by 3"),
        (spmd.Sections(0), [(4,)], "does not divide by 0"),
        (spmd.Sections((1, 2)), [(4,)], "do not add up"),
        (spmd.Sections((-1, -1)), [(4,)], "do not add up"),
        (spmd.Sections((5, -1)), [(4,)], "do not add up"),
        (spmd.Sections(2, -3), [(4, 6)], "2-d tensor has no dimension -3"),
        (spmd.Concat(0), [(4, 6), (4, 5)], "differ outside dimension 0"),
        (spmd.Concat(1), [(4, 6), (4,)], "differ outside dimension 1"),
        (spmd.Concat(), [], "nothing to join"),
        (spmd.Stack(), [(4,), (5,)], "differ"),
        (spmd.Transpose((0, 0)), [(4, 6)], "not an order of 2 dimensions"),
        (spmd.Reshape((5, -1)), [(4, 6)], "cannot become"),
        (spmd.Reshape((0, -1)), [(0, 6)], "cannot become"),
        (spmd.Slice((0, -2), (0, 0), (1, 1)), [(4, 6)], "one start and one stop"),
    ],
)
def test_what_does_not_fit_is_refused(rule, shapes, message):
    with pytest.raises(LayoutError, match=message):
        rule.forward(*map(spec, shapes))
