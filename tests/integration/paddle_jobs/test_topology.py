"""Our mesh against Paddle's `CommunicateTopology`, built as `fleet.init` builds it."""

import random

import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.base.topology import CommunicateTopology

from elastic.errors import TrainingError
from elastic.frameworks.paddle.fleet import hybrid_configs
from elastic.mesh import Mesh

# Paddle's name in a strategy, its name in a topology, and ours.
AXES = {
    "dp": ("data", "dp"),
    "pp": ("pipe", "pp"),
    "sharding": ("sharding", "sharding"),
    "sep": ("sep", "sp"),
    "cp": ("context", None),
    "mp": ("model", "tp"),
}


def topology_of(configs):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = configs
    order = strategy.hybrid_parallel_order
    degrees = strategy.hybrid_configs
    return CommunicateTopology([AXES[a][0] for a in order], [degrees[f"{a}_degree"] for a in order])


def test_every_rank_has_paddles_coordinates_and_groups():
    rng = random.Random(0)
    for _ in range(40):
        sizes = [rng.randint(1, 3) for _ in range(5)]
        mesh = Mesh(*sizes, ep=rng.choice([1, sizes[0], sizes[0] * sizes[2]]))

        topology = topology_of(hybrid_configs(mesh))

        assert topology.world_size() == mesh.world_size
        for theirs, ours in filter(all, AXES.values()):
            assert list(map(list, mesh.groups(ours))) == topology.get_comm_list(theirs)
            for rank in range(mesh.world_size):
                assert mesh.coordinates(rank)[ours] == getattr(topology.get_coord(rank), theirs)


def test_our_order_is_paddles_default():
    assert hybrid_configs(Mesh())["order"] == fleet.DistributedStrategy().hybrid_parallel_order


def test_a_process_alone_has_a_mesh_of_one(monkeypatch):
    monkeypatch.delenv("ELASTIC_MESH", raising=False)
    assert topology_of(hybrid_configs()).world_size() == 1

    monkeypatch.setenv("ELASTIC_MESH", "tp=2")
    with pytest.raises(TrainingError, match="a multiple of 2 workers, and this job has 1 worker"):
        hybrid_configs()
