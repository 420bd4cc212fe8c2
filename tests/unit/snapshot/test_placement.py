"""Which rank keeps which shard, and which losses of nodes a snapshot survives."""

import itertools
from collections import Counter
from unittest import mock

import pytest

from elastic.checkpoint.state.entries import TensorEntry
from elastic.dtypes import BY_NAME
from elastic.net.address import AgentAddress
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from elastic.snapshot.client.placement import PlacementPlan

NODES = 4
WORKERS = 2
GRID = Grid(("dp", "sharding", "tp"), (2, 2, 2), tuple(range(8)))
LAYOUTS = {
    "everywhere": Layout(GRID),
    "on two nodes": Layout(GRID, (Split(1, 0),)),
    "on one node": Layout(GRID, (Split(0, 0), Split(1, 1))),
    "flat": Layout(GRID, (Split(0, 0),), Flat(1, 3, 32)),
    "one stage": Layout(Grid.of_ranks([6, 7])),
}


def plan_for(layouts, replicas, leaving=()):
    table = {
        (name,): TensorEntry(BY_NAME["int8"], (8, 8), LAYOUTS[name], "numpy") for name in layouts
    }
    peers = [AgentAddress(str(node), "", 0) for node in range(NODES)]
    nodes = [rank // WORKERS for rank in range(NODES * WORKERS)]
    plan = PlacementPlan(
        table,
        value_groups=[list(range(8))],
        nodes=nodes,
        peers=peers,
        leaving=list(leaving),
        replicas=replicas,
    )
    return PlacementPlan.from_bytes(plan.text)


def survives(plan, lost):
    whole = {rank for rank, node in enumerate(plan.nodes) if node not in lost}
    copied = {
        rank
        for rank, node in enumerate(plan.nodes)
        if any(int(peer.id) not in lost for peer in plan.receivers(node))
    }
    return plan.is_covered(whole, whole | copied)


@pytest.mark.parametrize("replicas", [0, 1, 2])
@pytest.mark.parametrize("leaving", [(), (3,)])
def test_as_many_nodes_may_be_lost_as_there_are_replicas_beside_those_that_leave(replicas, leaving):
    plan = plan_for(LAYOUTS, replicas, leaving)
    staying = set(range(NODES)) - set(leaving)

    def losses(count):
        return [{*lost, *leaving} for lost in itertools.combinations(staying, count)]

    assert all(survives(plan, lost) for lost in losses(replicas))
    assert not all(survives(plan, lost) for lost in losses(replicas + 1))


@pytest.mark.parametrize(
    ("layout", "replicas", "kept", "sent"),
    [("everywhere", 3, 4, 0), ("on two nodes", 1, 2, 0), ("on two nodes", 2, 2, 1)],
)
def test_only_what_too_few_nodes_hold_is_sent(layout, replicas, kept, sent):
    plan = plan_for([layout], replicas)
    shards = 8 // LAYOUTS[layout].replicas

    slots = [plan.slots(rank) for rank in range(8)]

    assert sum(len(part.offsets) for part in slots) == kept * shards
    assert sum(part.end > part.under_replicated_at for part in slots) == sent * shards


@pytest.mark.parametrize("leaving", [range(32, 64), range(0, 64, 2), range(8)])
def test_many_nodes_that_leave_at_once_send_to_all_that_stay_alike(leaving):
    peers = [AgentAddress(str(node), "", 0) for node in range(64)]
    plan = PlacementPlan(
        {}, value_groups=[], nodes=list(range(64)), peers=peers, leaving=list(leaving), replicas=1
    )

    receivers = [{int(peer.id) for peer in plan.receivers(node)} for node in leaving]

    assert all(len(some) == 2 and some.isdisjoint(leaving) for some in receivers)
    assert max(Counter(node for some in receivers for node in some).values()) <= 2


def test_whether_a_snapshot_is_whole_is_asked_only_of_the_shards_of_lost_ranks(monkeypatch):
    grid = Grid(("sharding", "tp"), (1024, 8), tuple(range(8192)))
    ranks = range(8192)
    layouts = [Layout(grid), Layout(grid, (Split(1, 0),), Flat(0, 0, 1))]
    table = {
        (n,): TensorEntry(BY_NAME["int8"], (8, 1024), layout, "")
        for n, layout in enumerate(layouts)
    }
    peers = [AgentAddress(str(node), "", 0) for node in range(1024)]
    plan = PlacementPlan(
        table,
        value_groups=[list(ranks)],
        nodes=[rank // 8 for rank in ranks],
        peers=peers,
        leaving=[],
        replicas=1,
    )
    asked = mock.Mock(wraps=plan.sources)
    monkeypatch.setattr(plan, "sources", asked)

    assert plan.is_covered(whole=ranks[8:], some=ranks)
    assert asked.call_count == 1 + 8
    assert not plan.is_covered(whole=ranks[8:], some=ranks[1:])
