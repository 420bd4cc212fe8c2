"""Against Paddle's own rules, on the layouts that both have: even shards, with no parts."""

import math
import random

import pytest
from paddle.distributed import ProcessMesh
from paddle.distributed.auto_parallel.static.dist_attribute import DistTensorSpec, TensorDistAttr
from paddle.framework import core

from elastic.sharding import spmd
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from elastic.sharding.spmd import Spec

GRID = Grid(("a", "b"), (2, 3), tuple(range(6)))
MESH = ProcessMesh([[0, 1, 2], [3, 4, 5]])
CASES = 200


def theirs_of(shape, mapping):
    attributes = TensorDistAttr()
    attributes.process_mesh = MESH
    attributes.dims_mapping = mapping
    return DistTensorSpec(list(shape), attributes)


def ours_of(mapping):
    chains = enumerate(entry if isinstance(entry, list) else [entry] for entry in mapping)
    return Layout(GRID, tuple(Split(a, dim) for dim, axes in chains for a in axes if a >= 0))


def mapping_of(spec):
    cuts = spec.layout.splits
    return [entry_of([c.axis for c in cuts if c.dim == dim]) for dim in range(len(spec.shape))]


def entry_of(axes):
    """As in a `dims_mapping`, but a list if several axes cut the dimension."""
    return axes if len(axes) > 1 else next(iter(axes), -1)


def mappings_of(attributes):
    if isinstance(attributes, list | tuple):
        return [mapping for inner in attributes for mapping in mappings_of(inner)]
    return [list(map(entry_of, attributes.multi_dims_mapping))]


def random_shape(rng):
    return tuple(rng.choice([36, 72]) for _ in range(rng.randint(1, 4)))


def random_mapping(rng, shape):
    """An axis goes only to a dimension that it divides."""
    mapping = rng.sample([0, 1, *[-1] * len(shape)], len(shape))
    return [
        a if a >= 0 and n % GRID.shape[a] == 0 else -1 for a, n in zip(mapping, shape, strict=True)
    ]


def some_of(rng, mapping):
    return [rng.choice([axis, axis, -1]) for axis in mapping]


def both(name, rule, shapes, attributes, forward, given):
    """Ours, and the mappings of the inputs and outputs by us and by Paddle."""
    outputs = rule.shapes(*shapes)
    paddle_rule = core.get_phi_spmd_rule(name)
    blank = [[-1] * len(shape) for shape in shapes]
    inputs = list(map(theirs_of, shapes, given if forward else blank))
    inputs = inputs if name in ("concat", "stack") else inputs[0]
    if forward:
        ours = rule.forward(*map(Spec, shapes, map(ours_of, given)))
        theirs = paddle_rule.infer_forward(inputs, *attributes)
    else:
        ours = rule.reverse(shapes, list(map(ours_of, given)))
        wanted = list(map(theirs_of, outputs, given))
        theirs = paddle_rule.infer_backward(
            inputs, wanted if name.startswith("split") else wanted[0], *attributes
        )
    return ours, list(map(mapping_of, (*ours.inputs, *ours.outputs))), mappings_of(theirs)


def without(dims, mappings):
    return [[-1 if d in dims else axis for d, axis in enumerate(mapping)] for mapping in mappings]


def check_reverse_join(ours, theirs, wanted, dim):
    """Paddle hands the wanted output back as it came. We give the one that the inputs make."""
    assert ours[:-1] == theirs[:-1]
    assert theirs[-1:] == wanted and ours[-1:] == without({dim}, wanted)


directions = pytest.mark.parametrize("forward", [True, False], ids=["forward", "reverse"])


@directions
@pytest.mark.parametrize("name", ["split", "split_with_num"])
def test_split(name, forward):
    rng = random.Random(name)
    fused = 0
    for _ in range(CASES):
        shape = random_shape(rng)
        dim = rng.randrange(-len(shape), len(shape))
        sections = rng.choice([(6, -1), (12, 6, shape[dim] - 18)] if name == "split" else [2, 3])
        rule = spmd.Sections(sections, dim)
        mapping = random_mapping(rng, shape)
        given = [mapping] if forward else [some_of(rng, mapping) for _ in rule.shapes(shape)]
        attributes = [list(sections) if name == "split" else sections, dim]

        inferred, ours, theirs = both(name, rule, [shape], attributes, forward, given)

        # Paddle has no layout for a weight that is split part by part, so it gathers the dimension.
        assert without({dim % len(shape)}, ours) == theirs
        if ours != theirs:
            (cut,) = (c for c in inferred.inputs[0].layout.splits if c.dim == dim % len(shape))
            assert cut.parts == tuple(output.shape[dim] for output in inferred.outputs)
            fused += 1
    assert bool(fused) != forward


@directions
def test_concat(forward):
    rng = random.Random(1)
    fused = 0
    for _ in range(CASES):
        shapes = [random_shape(rng)] * rng.randint(2, 3)
        rank = len(shapes[0])
        mapping = random_mapping(rng, shapes[0])
        dim = rng.randrange(-rank, rank)
        given = [mapping] * len(shapes) if forward else [mapping]

        inferred, ours, theirs = both("concat", spmd.Concat(dim), shapes, [dim], forward, given)

        if not forward:
            check_reverse_join(ours, theirs, given, dim % rank)
        elif ours != theirs:
            # As for split. Paddle may move the axis to another dimension instead of gathering it.
            (cut,) = (c for c in inferred.outputs[0].layout.splits if c.dim == dim % rank)
            assert cut.parts == tuple(shape[dim] for shape in shapes)
            assert ours[:-1] == given and all(mapping[dim] == -1 for mapping in theirs)
            fused += 1
    assert bool(fused) == forward


@directions
def test_stack(forward):
    rng = random.Random(2)
    for _ in range(CASES):
        shapes = [random_shape(rng)] * 6
        rule = spmd.Stack(rng.randint(-len(shapes[0]) - 1, len(shapes[0])))
        mapping = random_mapping(rng, shapes[0] if forward else rule.shapes(*shapes)[0])
        given = [mapping] * (6 if forward else 1)
        _, ours, theirs = both("stack", rule, shapes, [rule.dim], forward, given)
        if forward:
            assert ours == theirs
        else:
            check_reverse_join(ours, theirs, given, rule.dim % len(mapping))


@directions
def test_transpose(forward):
    rng = random.Random(3)
    for _ in range(CASES):
        shape = random_shape(rng)
        dims = rng.sample(range(len(shape)), len(shape))
        rule = spmd.Transpose(tuple(dims))
        given = [random_mapping(rng, shape)]
        _, ours, theirs = both("transpose", rule, [shape], [dims], forward, given)
        assert ours == theirs


@directions
def test_reshape(forward):
    rng = random.Random(4)
    moved = 0
    for _ in range(CASES):
        factors = [rng.choice([1, 2, 3, 4, 6, 6]) for _ in range(rng.randint(2, 5))]
        old, new = (_multiplied(rng, factors) for _ in range(2))
        given = [random_mapping(rng, old if forward else new)]
        if rng.random() < 0.5:
            new[rng.randrange(len(new))] = -1
        rule = spmd.Reshape(tuple(new))
        _, ours, theirs = both("reshape", rule, [tuple(old)], [new], forward, given)
        if ours != theirs:
            # Of two dimensions that merge, we gather the inner. Paddle moves its axis to the outer.
            assert ours == [
                [e[0] if isinstance(e, list) else e for e in mapping] for mapping in theirs
            ]
            # Given that choice, we agree with what it makes of it.
            again = rule.forward(Spec(tuple(old), ours_of(theirs[0])))
            assert list(map(mapping_of, (*again.inputs, *again.outputs))) == theirs
            moved += 1
    assert 0 < moved < CASES // 10


def _multiplied(rng, factors):
    cuts = [at for at in range(1, len(factors)) if rng.random() < 0.6]
    return [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@directions
def test_slice(forward):
    rng = random.Random(5)
    kept = 0
    for _ in range(CASES):
        shape = random_shape(rng)
        dims = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
        starts = [rng.choice([0, 6]) for _ in dims]
        stops = [rng.choice([18, 99]) for _ in dims]
        rule = spmd.Slice(tuple(dims), tuple(starts), tuple(stops))
        attributes = [dims, starts, stops, [1] * len(dims), []]
        given = [random_mapping(rng, shape)]

        _, ours, theirs = both("slice", rule, [shape], attributes, forward, given)

        # Paddle gathers a dimension that is named even if all of it is taken. There is no need.
        cut = {d for d in dims if rule.shapes(shape)[0][d] < shape[d]}
        assert ours == without(cut, given * 2)
        assert theirs == without(dims, given * 2)
        kept += ours != theirs
    assert kept


@directions
def test_cast_is_as_their_operations_on_single_elements(forward):
    """Paddle's own `cast` cannot be had by name."""
    rng = random.Random(6)
    for _ in range(CASES):
        shape = random_shape(rng)
        _, ours, theirs = both(
            "relu", spmd.Cast(), [shape], [], forward, [random_mapping(rng, shape)]
        )
        assert ours == theirs
