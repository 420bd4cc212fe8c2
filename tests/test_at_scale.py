"""What one rank of a large job receives, opens and asks, as `benchmarks/at_scale.py` counts it."""

import pytest

from tests.test_benchmarks import run_benchmark

UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def amounts(cell):
    sides = (side.replace(",", "").partition(" ") for side in cell.split(" / "))
    return [float(number) * UNITS.get(unit, 1) for number, _, unit in sides]


@pytest.mark.parametrize(
    ("mesh", "nodes"),
    [
        ("stage-2", 256),
        *(
            pytest.param(mesh, 1024, marks=pytest.mark.long)
            for mesh in ("pipeline", "stage-2", "stage-3", "replicas")
        ),
    ],
)
def test_no_cost_of_a_rank_grows_with_nodes_times_tensors_or_nodes_squared(cluster, mesh, nodes):
    rows = run_benchmark(cluster, "at_scale.py", f"--meshes {mesh} --nodes {nodes}")
    found = {title: cells for title, *cells in rows}

    def amount(title, column=0):
        return amounts(found[title][column])[0]

    # The model's table alone has 100 kB, and a node's inventory has 32 labels.
    assert amount("What it receives to agree on a plan") < 1e6 + 3000 * nodes
    assert amount("Inventories that a rank receives") < 4000 * nodes
    assert amount("A checkpoint: its leader's messages") < 15_000 * nodes
    assert amount("Restoring: other agents that a rank calls") <= 8
    assert amount("Loading: files that a rank opens") <= 150
    assert amount("Slices of buckets in a backward pass") < 100_000
    assert amount("The first call", column=2) <= 60
    for call in ("A meeting", "A round in which all agree", "A round in which they differ"):
        assert amount(call, column=1) <= 40
