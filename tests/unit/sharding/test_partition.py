import itertools
import random

import pytest

from elastic.mesh import Mesh
from elastic.sharding import partition
from elastic.sharding.grid import Grid


def cases():
    for seed in range(300):
        rng = random.Random(seed)
        sizes = [rng.choice([0, 1, 7, 64, rng.randrange(5000)]) for _ in range(rng.randrange(12))]
        yield sizes, rng.randint(1, 9), rng.choice([1, 500, 10**6])


@pytest.mark.parametrize("make_buckets", [partition.in_even_slices, partition.by_whole_parameters])
def test_every_element_has_one_place_and_one_owner(make_buckets):
    for sizes, ranks, most in cases():
        buckets = make_buckets(sizes, ranks, most)
        assert sorted(i for bucket in buckets for i in bucket.starts) == list(range(len(sizes)))
        for bucket in buckets:
            assert len(bucket.starts) == 1 or sum(sizes[i] for i in bucket.starts) <= most
            places = []
            for index, start in bucket.starts.items():
                owned = [range(*bucket.owned(index, sizes[index], rank)) for rank in range(ranks)]
                assert [*itertools.chain(*owned)] == [*range(start, start + sizes[index])]
                assert start % partition.ALIGNMENT == 0
                places += itertools.chain(*owned)
                if make_buckets is partition.by_whole_parameters:
                    assert sum(map(bool, owned)) == bool(sizes[index])
            assert len(set(places)) == len(places)


def test_whole_parameters_are_balanced_over_all_the_buckets():
    for sizes, ranks, most in cases():
        loads = [0] * ranks
        for bucket in partition.by_whole_parameters(sizes, ranks, most):
            for index, rank in itertools.product(bucket.starts, range(ranks)):
                loads[rank] += len(range(*bucket.owned(index, sizes[index], rank)))
        assert max(loads) - min(loads) <= max(sizes, default=0)


def test_the_costliest_stage_is_as_cheap_as_any_partition_makes_it():
    for seed in range(200):
        rng = random.Random(seed)
        costs = [rng.choice([0, 5, 5, rng.randrange(40)]) for _ in range(rng.randint(1, 8))]
        count = rng.randint(1, len(costs))
        stages = partition.into_stages(costs, count)

        assert stages == sorted(stages) and set(stages) == set(range(count))
        best = min(
            max(sum(costs[a:b]) for a, b in itertools.pairwise((0, *cuts, len(costs))))
            for cuts in itertools.combinations(range(1, len(costs)), count - 1)
        )
        pairs = list(zip(costs, stages, strict=True))
        assert max(sum(c for c, s in pairs if s == stage) for stage in range(count)) == best


def test_a_costly_last_layer_leaves_the_others_even():
    assert partition.into_stages([1] * 6 + [9], 4) == [0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    "dp, sharding, ep", [(2, 2, 2), (2, 2, 4), (3, 2, 3), (1, 6, 3), (6, 4, 6)]
)
def test_a_grid_of_experts_has_the_meshs_ep_groups(dp, sharding, ep):
    mesh = Mesh(dp=dp, pp=2, sharding=sharding, tp=2, ep=ep)
    for rank in range(mesh.world_size):
        grid = Grid.of_stages(mesh, (mesh.coordinates(rank)["pp"],), of_experts=True)
        assert grid.through(rank, ["ep"]).ranks == mesh.group("ep", rank)
        assert grid.through(rank, ["tp"]).ranks == mesh.group("tp", rank)
