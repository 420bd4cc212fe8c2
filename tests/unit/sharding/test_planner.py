import math
import random
from collections import Counter

import numpy as np
import pytest

from elastic.checkpoint.state.lazy import view_of
from elastic.mesh import Mesh
from elastic.sharding.box import Box, Piece
from elastic.sharding.grid import Grid, LayoutError
from elastic.sharding.layout import Flat, Layout, Split
from elastic.sharding.planner import GapError, plan
from tests.unit.sharding.generated import local_of, random_layout, random_shape

PAIR = Grid.of_ranks([0, 1])


def numbered(shape):
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def fetch(source, shape, held, target, rank):
    shard = target.shard(shape, rank)
    out = np.zeros(shard.shape, int)
    reads = 0
    for wanted in shard.pieces:
        for copy in plan("w", shape, source, wanted.box, rank):
            place = view_of(out, wanted.narrow(copy.piece.box))
            place[...] = view_of(held[copy.holder], copy.piece) + place * copy.add
            reads += copy.piece.box.size
    return out, reads


@pytest.mark.parametrize("listed", [False, True], ids=["symbolic", "listed"])
def test_any_layout_gives_any_other_reading_each_element_once(listed):
    for seed in range(1500):
        rng = random.Random(seed)
        shape = random_shape(rng)
        layout = random_layout(rng, shape, rng.randint(1, 12), partial=not listed)
        target = random_layout(rng, shape, rng.randint(1, 8))
        layout.check(shape)
        whole = numbered(shape)
        terms = len(layout.term_steps)
        held = {rank: local_of(whole, layout, rank) for rank in layout.grid.ranks}
        pieces = [(rank, piece) for rank in held for piece in layout.shard(shape, rank).pieces]

        for rank in target.grid.ranks:
            out, reads = fetch(pieces if listed else layout, shape, held, target, rank)

            expected = local_of(whole, target, rank)
            assert out.shape == expected.shape, seed
            assert (out == expected * terms).all(), seed
            assert reads == out.size * terms, seed


def test_a_rank_reads_its_own_replica_and_others_take_turns():
    grid = Grid.of_mesh(Mesh(dp=4, tp=2))
    layout = Layout(grid, (Split(4, 0),))
    row = Box((0,), (1,))

    assert [plan("w", (2,), layout, row, rank)[0].holder for rank in (0, 2, 4, 6)] == [0, 2, 4, 6]
    for stride in (1, 4, 8):
        readers = range(8, 8 + 400 * stride, stride)
        loads = Counter(plan("w", (2,), layout, row, rank)[0].holder for rank in readers)
        assert sorted(loads) == [0, 2, 4, 6]
        assert max(loads.values()) < 130


def test_a_lost_rank_is_made_up_for_by_a_replica_and_else_the_gap_is_named():
    layout = Layout(Grid.of_mesh(Mesh(dp=2, tp=2)), (Split(4, 1),))
    whole = Box.whole((4, 6))

    assert [copy.holder for copy in plan("w", (4, 6), layout, whole, present={1, 2})] == [2, 1]
    with pytest.raises(GapError, match=r"no piece holds \[0:4, 3:6\] of model/w"):
        plan("model/w", (4, 6), layout, whole, present={0, 2})


def test_listed_pieces_may_overlap_and_their_gap_is_named():
    pieces = [(0, Piece.packed(Box((0,), (6,)))), (1, Piece.packed(Box((4,), (4,))))]

    copies = plan("w", (10,), pieces, Box((0,), (8,)))

    assert [(copy.holder, str(copy.piece.box)) for copy in copies] == [(0, "[0:6]"), (1, "[6:8]")]
    with pytest.raises(GapError, match=r"\[8:10\] of w"):
        plan("w", (10,), pieces, Box.whole((10,)))


@pytest.mark.parametrize("cut", [{"splits": (Split(0, 0),)}, {"flat": Flat(0, 0, 64)}])
def test_planning_visits_only_the_shards_that_it_needs(cut):
    layout = Layout(Grid.of_ranks(range(1024)), **cut)

    assert list(layout.overlapping((4096, 16), Box((2002, 0), (4, 16)))) == [(500,), (501,)]


def test_slabs_tile_a_box_in_order_and_within_their_budget():
    for seed in range(300):
        rng = random.Random(seed)
        whole = numbered(random_shape(rng))
        most = rng.randint(1, 40)
        box = Box.whole(whole.shape)

        slabs = [whole[slab.slices_in(box)].reshape(-1) for slab in box.slabs(most)]

        assert [n for slab in slabs for n in slab] == list(whole.flat)
        assert all(slab.size <= most for slab in slabs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Grid(("a",), (2,), (0, 0)),
        lambda: Grid(("a",), (3,), (0, 1)),
        lambda: Layout(PAIR, (Split(0, 0), Split(0, 1))),
        lambda: Layout(PAIR, (Split(1, 0),)),
        lambda: Layout(PAIR, (Split(0, 0, sizes=(4,)),)),
        lambda: Layout(PAIR, (Split(0, 2),)).check((4, 4)),
        lambda: Layout(PAIR, (Split(0, 0, parts=(1, 2)),)).check((4, 4)),
        lambda: Layout(PAIR, flat=Flat(0, 1, 8)).check((4, 4)),
    ],
)
def test_a_layout_that_cannot_be_is_refused(make):
    with pytest.raises(LayoutError):
        make()
