import itertools
import random
import time

import numpy as np
import pytest

from elastic.mesh import AXES, Fit, Mesh, MeshError, MeshSpec, fit, tp_order

RANK_AXES = ("dp", "pp", "sharding", "sp", "tp")


def random_mesh(rng):
    sizes = {axis: rng.randint(1, 3) for axis in RANK_AXES}
    data_ranks = sizes["dp"] * sizes["sharding"]
    return Mesh(**sizes, ep=rng.choice([n for n in range(1, 10) if data_ranks % n == 0]))


def random_spec(rng):
    while True:
        sizes = {axis: rng.choice([1, 2, 2, 3, 4, 5]) for axis in rng.sample(AXES, 2)}
        if rng.random() < 0.3:
            sizes["dp"] = rng.randint(1, 12)
        if rng.random() < 0.3:
            sizes[rng.choice(AXES)] = "auto"
        try:
            return MeshSpec.parse(",".join(f"{axis}={size}" for axis, size in sizes.items()))
        except MeshError:
            continue


def refusal(function, *arguments):
    with pytest.raises(MeshError) as caught:
        function(*arguments)
    return str(caught.value)


# Ranks and groups


def test_groups_match_paddles_topology():
    mesh = MeshSpec.parse("mp=2,dp=2,pp=2").resolve(8)
    assert mesh.groups("mp") == ((0, 1), (2, 3), (4, 5), (6, 7))
    assert mesh.groups("pp") == ((0, 2), (1, 3), (4, 6), (5, 7))
    assert mesh.groups("dp") == ((0, 4), (1, 5), (2, 6), (3, 7))


@pytest.mark.parametrize("seed", range(30))
def test_coordinates_and_groups_match_a_reshaped_array_of_ranks(seed):
    mesh = random_mesh(random.Random(seed))
    ranks = np.arange(mesh.world_size).reshape([getattr(mesh, axis) for axis in RANK_AXES])
    rows = {
        axis: np.moveaxis(ranks, dim, -1).reshape(-1, ranks.shape[dim])
        for dim, axis in enumerate(RANK_AXES)
    }
    rows["ep"] = np.moveaxis(ranks, (0, 2), (-2, -1)).reshape(-1, mesh.ep)

    for axis in AXES:
        expected = sorted(map(tuple, rows[axis].tolist()))
        assert list(mesh.groups(axis)) == expected
        for group in expected:
            for coordinate, rank in enumerate(group):
                assert mesh.group(axis, rank) == group
                assert mesh.coordinates(rank)[axis] == coordinate


def test_an_ep_group_spans_dp_and_sharding_but_not_pp():
    mesh = Mesh(dp=2, pp=2, sharding=2, ep=4)
    assert mesh.groups("ep") == ((0, 1, 4, 5), (2, 3, 6, 7))


def test_a_mesh_has_a_full_form_and_a_short_one():
    assert str(Mesh(dp=2, tp=2)) == "dp=2,pp=1,sharding=1,sp=1,tp=2,ep=1"
    assert Mesh(dp=2, tp=2).describe() == "dp=2 tp=2"
    assert Mesh(sharding=4).describe() == "dp=1 sharding=4"


def test_a_mesh_refuses_what_it_does_not_have():
    mesh = Mesh(dp=4)
    assert refusal(mesh.coordinates, 4) == "mesh dp=4 has no rank 4. Its ranks are 0 to 3."
    assert "no rank -1" in refusal(mesh.group, "dp", -1)
    assert "no axis 'cp'" in refusal(mesh.groups, "cp")
    assert "1 or more" in refusal(lambda: Mesh(tp=0))
    assert "must divide 4" in refusal(lambda: Mesh(dp=4, ep=3))


# Specs


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("tp=1", "dp=auto"),
        ("tp=4,pp=2", "dp=auto,pp=2,tp=4"),
        (" MP = 2 , Sep=03, DP=AUTO ", "dp=auto,sp=3,tp=2"),
        ("sharding=auto", "dp=1,sharding=auto"),
        ("ep=auto", "dp=auto,ep=auto"),
        ("sharding=auto,ep=auto", "dp=1,sharding=auto,ep=auto"),
        ("dp=1", "dp=1"),
    ],
)
def test_a_spec_has_one_spelling(text, canonical):
    assert str(MeshSpec.parse(text)) == canonical
    assert MeshSpec.parse(canonical) == MeshSpec.parse(text)


def test_the_default_spec_is_dp_auto():
    assert MeshSpec() == MeshSpec.parse("dp=auto")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "an entry is empty"),
        ("dp=2,", "an entry is empty"),
        ("tp", "'tp' has no size"),
        ("cp=2", "there is no axis 'cp'. The axes are dp, pp, sharding"),
        ("dp=2,dp=2", "dp is given twice. Keep one."),
        ("tp=2,mp=2", "tp is given twice (mp means tp)"),
        ("tp=", "tp cannot be ''"),
        ("tp=0", "tp cannot be '0'"),
        ("tp=-2", "tp cannot be '-2'"),
        ("tp=1_0", "tp cannot be '1_0'"),
        ("tp=2 pp=2", "tp cannot be '2 pp=2'"),
        ("tp=\N{ARABIC-INDIC DIGIT TWO}", "a whole number"),
        ("tp=\N{SUPERSCRIPT TWO}", "a whole number"),
        pytest.param("tp=" + "9" * 5000, "a whole number", id="huge"),
        ("tp=auto,dp=auto", "dp and tp are auto"),
        ("dp=2,sharding=2,ep=3", "must divide 4"),
        ("tp=auto,ep=2", "must divide 1"),
    ],
)
def test_a_bad_spec_is_refused_with_its_reason(text, complaint):
    message = refusal(MeshSpec.parse, text)
    assert message.startswith(f"--mesh {text!r}: ")
    assert complaint in message


@pytest.mark.parametrize(
    ("text", "requirement"),
    [
        ("dp=auto", "any number of workers"),
        ("tp=4,pp=2", "a multiple of 8 workers"),
        ("sharding=2,tp=2,ep=6", "a multiple of 12 workers"),
        ("dp=2,tp=2,ep=2", "exactly 4 workers"),
        ("dp=1", "exactly 1 worker"),
    ],
)
def test_a_spec_says_what_it_needs(text, requirement):
    assert MeshSpec.parse(text).requirement() == requirement


@pytest.mark.parametrize("seed", range(10))
def test_resolve_finds_exactly_the_meshes_that_filling_in_auto_gives(seed):
    rng = random.Random(seed)
    for spec in (random_spec(rng) for _ in range(20)):
        assert MeshSpec.parse(str(spec)) == spec
        meshes = {}
        for auto in range(1, 101):
            sizes = {axis: getattr(spec, axis) or auto for axis in RANK_AXES}
            data_ranks = sizes["dp"] * sizes["sharding"]
            if data_ranks % (spec.ep or 1) == 0:
                mesh = Mesh(**sizes, ep=spec.ep or data_ranks)
                meshes[mesh.world_size] = mesh
        for world_size in range(-1, 101):
            assert spec.resolve(world_size) == meshes.get(world_size), (str(spec), world_size)
        for mesh in meshes.values():
            assert MeshSpec.parse(str(mesh)).resolve(mesh.world_size) == mesh


def test_a_spec_that_can_never_fit_says_what_why_and_what_next():
    assert refusal(MeshSpec.parse("tp=4,pp=2").check_fits, 2, 3, 2) == (
        "--mesh dp=auto,pp=2,tp=4 needs a multiple of 8 workers, but --nnodes 2:3 "
        "with 2 workers each gives 4 or 6. Use --nnodes 4, or a smaller mesh."
    )


@pytest.mark.parametrize(
    ("text", "sizes", "ending"),
    [
        ("tp=4", (5, 7, 1), "gives 5, 6 or 7. Use --nnodes 4 or 8, or another mesh."),
        ("dp=4", (3, 3, 2), "3 with 2 workers each gives 6. Use --nnodes 2, or another mesh."),
        ("dp=8", (1, 4, 3), "3, 6, 9 or 12. Use --nproc-per-node 2, 4 or 8, or another mesh."),
        ("dp=7", (2, 3, 2), "Use --nproc-per-node 1 with --nnodes 7, or a smaller mesh."),
        ("dp=4", (3, 10**20, 2), f"6, 8, ... {2 * 10**20}. Use --nnodes 2, or another mesh."),
    ],
)
def test_a_refusal_names_sizes_that_would_work(text, sizes, ending):
    assert refusal(MeshSpec.parse(text).check_fits, *sizes).endswith(ending)


def test_check_fits_refuses_only_when_no_node_count_resolves():
    rng = random.Random(0)
    for _ in range(1000):
        spec = random_spec(rng)
        per_node = rng.randint(1, 8)
        least = rng.randint(1, 6)
        most = least + rng.randint(0, 4)
        if any(spec.resolve(nodes * per_node) for nodes in range(least, most + 1)):
            spec.check_fits(least, most, per_node)
        else:
            assert spec.requirement() in refusal(spec.check_fits, least, most, per_node)


# Fitting nodes


def test_nodes_that_do_not_fit_are_left_as_spares():
    spec = MeshSpec.parse("tp=4")
    assert fit(spec, [2, 2, 2, 2, 2], 1, 8) == Fit(Mesh(dp=2, tp=4), (0, 1, 2, 3))
    assert fit(spec, [4, 3, 2, 2], 1, 8) == Fit(Mesh(dp=2, tp=4), (0, 2, 3))
    assert fit(spec, [2, 2, 2], 3, 8) is None
    assert fit(spec, [], 1, 8) is None


def test_incumbents_win_a_tie_against_another_mix():
    spec = MeshSpec.parse("dp=4")
    assert fit(spec, [2, 2, 1, 3], 1, 4).nodes == (0, 1)
    assert fit(spec, [1, 3, 2, 2], 1, 4).nodes == (0, 1)


def test_a_node_without_workers_is_refused():
    assert "a node has 0 workers" in refusal(fit, MeshSpec(), [2, 0], 1, 2)


def mixes(workers):
    """Every choice of nodes that takes the earliest of each size."""
    classes = [[i for i, size in enumerate(workers) if size == s] for s in set(workers)]
    for counts in itertools.product(*(range(len(nodes) + 1) for nodes in classes)):
        taken = (nodes[:count] for nodes, count in zip(classes, counts, strict=True))
        yield tuple(sorted(itertools.chain(*taken)))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("most_sizes", "most_nodes"), [(8, 8), (3, 24)])
def test_fit_agrees_with_brute_force(seed, most_sizes, most_nodes):
    rng = random.Random(seed)
    for _ in range(100):
        spec = random_spec(rng)
        sizes = rng.sample(range(1, 10), rng.randint(1, most_sizes))
        workers = rng.choices(sizes, k=rng.randint(1, most_nodes))
        least = rng.randint(1, len(workers))
        most = rng.randint(least, len(workers) + 1)
        totals = {nodes: sum(workers[i] for i in nodes) for nodes in mixes(workers)}
        scores = {
            nodes: (total, -len(nodes))
            for nodes, total in totals.items()
            if least <= len(nodes) <= most and spec.resolve(total)
        }

        found = fit(spec, workers, least, most)

        story = f"{spec} on {workers}, {least}:{most}"
        if not scores:
            assert found is None, story
            continue
        assert scores.get(found.nodes) == max(scores.values()), story
        assert found.mesh == spec.resolve(totals[found.nodes]), story
        first = tuple(range(len(found.nodes)))
        assert found.nodes == first or scores.get(first) != scores[found.nodes], story


@pytest.mark.parametrize(
    ("text", "sizes", "world_size", "seconds"),
    [
        ("tp=8,pp=3", [8], 32760, 0.02),
        ("tp=8,pp=3", [8, 4, 2], 19104, 0.1),
        ("tp=8,pp=16,sharding=64", [8, 7, 1], 16384, 1),
        ("dp=10001", [8, 7, 1], 10001, 1),
    ],
)
def test_fit_is_quick_on_4096_nodes(text, sizes, world_size, seconds):
    workers = [sizes[node % len(sizes)] for node in range(4096)]
    started = time.thread_time()
    found = fit(MeshSpec.parse(text), workers, 2, 4096)
    assert time.thread_time() - started < seconds
    assert found.mesh.world_size == world_size == sum(workers[node] for node in found.nodes)


def test_a_fit_under_a_ceiling_agrees_with_brute_force():
    rng = random.Random(0)
    for _ in range(500):
        spec = random_spec(rng)
        workers = [rng.randint(1, 4) for _ in range(rng.randint(1, 6))]
        least, most = sorted([rng.randint(1, 6), rng.randint(1, 6)])
        ceiling = rng.randint(0, 16)
        choices = (itertools.combinations(workers, count) for count in range(least, most + 1))
        sizes = {sum(chosen) for some in choices for chosen in some if sum(chosen) <= ceiling}

        found = fit(spec, workers, least, most, max_workers=ceiling)

        assert (found and found.mesh.world_size) == max(filter(spec.resolve, sizes), default=None)


def test_nodes_that_hold_whole_tp_groups_come_first():
    assert tp_order(Mesh(dp=4, tp=4), [1, 4, 3, 8]) == [1, 3, 0, 2]
    assert tp_order(Mesh(dp=16), [1, 4, 3, 8]) == [0, 1, 2, 3]


def test_survivors_keep_their_order_when_a_node_goes():
    rng = random.Random(0)
    for _ in range(200):
        mesh = Mesh(tp=rng.randint(1, 4))
        workers = [rng.randint(1, 8) for _ in range(8)]
        survivors = sorted(rng.sample(range(8), 5))
        after = tp_order(mesh, [workers[node] for node in survivors])
        before = tp_order(mesh, workers)
        assert [survivors[i] for i in after] == [node for node in before if node in survivors]
