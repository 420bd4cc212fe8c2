"""Which rank keeps which shard, and which losses of nodes a snapshot survives."""

import itertools
import math
import random
from collections import Counter
from unittest import mock

import pytest

from elastic.checkpoint.state.entries import TensorEntry
from elastic.dtypes import BY_NAME
from elastic.net.address import AgentAddress
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.metadata import Location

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
        locations=[Location()] * NODES,
        leaving=list(leaving),
        replicas=replicas,
    )
    return PlacementPlan.from_bytes(plan.text)


def plan_on(locations, *, replicas=1, leaving=(), table=None):
    """With one rank on each node."""
    nodes = list(range(len(locations)))
    plan = PlacementPlan(
        table or {},
        value_groups=[nodes],
        nodes=nodes,
        peers=[AgentAddress(str(node), "", 0) for node in nodes],
        locations=locations,
        leaving=list(leaving),
        replicas=replicas,
    )
    return PlacementPlan.from_bytes(plan.text)


def random_locations(draw):
    """Up to three zones, of up to three machines with up to three nodes each, in any order."""
    locations = [
        Location(f"{zone}{machine}", zone)
        for zone in draw.choice([[""], "a", "ab", "abc", ["a", "b", ""]])
        for machine in range(draw.randint(1, 3))
        for _ in range(draw.randint(1, 3))
    ]
    if draw.random() < 0.5:
        draw.shuffle(locations)
    return locations


def random_table(draw, size):
    """Tensors that all ranks hold, or one, or the data-parallel ones of either order of axes."""
    inner = draw.choice([factor for factor in range(1, size + 1) if size % factor == 0])
    grid = Grid(("outer", "inner"), (size // inner, inner), tuple(range(size)))
    splits = [(), (Split(0, 0),), (Split(1, 0),), (Split(0, 0), Split(1, 1))]
    layouts = [Layout(grid, split) for split in splits]
    layouts.append(Layout(Grid.of_ranks(sorted(draw.sample(range(size), draw.randint(1, size))))))
    return {
        (number,): TensorEntry(
            BY_NAME["int8"], (32, 32), layout, "numpy", is_buffer=draw.random() < 0.2
        )
        for number, layout in enumerate(draw.sample(layouts, draw.randint(1, 3)))
    }


def nodes_by(field, locations, among):
    groups = {}
    for node in among:
        groups.setdefault(getattr(locations[node], field), set()).add(node)
    return list(groups.values())


def copies_taken(plan):
    senders = range(len(plan.peers))
    return Counter(int(peer.id) for node in senders for peer in plan.receivers(node))


def is_left(plan, lost):
    """Looks for each shard in the parts and copies that are left, without `is_covered`."""
    left = set()
    wanted = set()
    for node in range(len(plan.peers)):
        slots = plan.slots(node)
        has_copy = any(int(peer.id) not in lost for peer in plan.receivers(node))
        for key, offset in slots.offsets.items():
            entry = plan.tensors[key]
            first_replica = entry.layout.first_replica(node)
            if entry.is_buffer and node != first_replica:
                continue
            wanted.add((key, first_replica))
            if node not in lost or (has_copy and offset >= slots.under_replicated_at):
                left.add((key, first_replica))
    return left == wanted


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
    plan = plan_on([Location()] * 64, leaving=leaving)

    receivers = [{int(peer.id) for peer in plan.receivers(node)} for node in leaving]

    assert all(len(some) == 2 and some.isdisjoint(leaving) for some in receivers)
    assert max(Counter(node for some in receivers for node in some).values()) <= 2


@pytest.mark.parametrize("replicas", [1, 2])
def test_any_zone_or_as_many_machines_or_nodes_as_there_are_replicas_may_be_lost(replicas):
    for seed in range(100):
        draw = random.Random(seed)
        locations = random_locations(draw)
        nodes = range(len(locations))
        leaving = sorted(draw.sample(nodes, draw.choice([0, draw.randrange(len(nodes))])))
        staying = [node for node in nodes if node not in leaving]
        table = random_table(draw, len(nodes))

        plan = plan_on(locations, replicas=replicas, leaving=leaving, table=table)

        for domains, most in [
            (nodes_by("zone", locations, staying), 1),
            (nodes_by("machine", locations, staying), replicas),
            ([{node} for node in staying], replicas),
        ]:
            for some in itertools.combinations(domains, min(most, len(domains) - 1)):
                lost = set(leaving).union(*some)
                assert is_left(plan, lost) and survives(plan, lost), (seed, lost)


def test_no_node_takes_more_copies_than_the_largest_zone_or_machine_forces_on_it():
    for seed in range(1000):
        locations = random_locations(random.Random(seed))
        nodes = range(len(locations))
        zones = nodes_by("zone", locations, nodes)
        domains = zones if len(zones) > 1 else nodes_by("machine", locations, nodes)
        inside = max(map(len, domains))
        outside = len(nodes) - inside

        taken = copies_taken(plan_on(locations))

        assert max(taken.values(), default=1) == math.ceil(inside / (outside or inside)), seed


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("zones", [1, 2, 3, 5])
def test_on_equal_machines_and_zones_every_node_takes_as_many_copies_as_it_sends(replicas, zones):
    locations = [Location(str(node // 4), str(node // 16)) for node in range(16 * zones)]
    random.Random(0).shuffle(locations)

    taken = copies_taken(plan_on(locations, replicas=replicas))

    assert taken == dict.fromkeys(range(len(locations)), replicas)


@pytest.mark.parametrize("machines", ["aaaaa", "abcde"])
def test_on_one_machine_or_one_for_each_node_the_copies_go_to_the_next_nodes(machines):
    plan = plan_on([Location(machine) for machine in machines], replicas=2)

    receivers = [[int(peer.id) for peer in plan.receivers(node)] for node in range(5)]

    assert receivers == [[1, 2], [2, 3], [3, 4], [4, 0], [0, 1]]


def test_replicas_send_nothing_unless_they_share_a_machine_or_a_zone():
    # Ranks 0 and 1 hold one shard, and ranks 2 and 3 the other.
    layout = Layout(Grid(("tp", "dp"), (2, 2), (0, 1, 2, 3)), (Split(0, 0),))
    table = {("weight",): TensorEntry(BY_NAME["int8"], (8, 8), layout, "numpy")}

    def senders(machines, zones):
        plan = plan_on(list(map(Location, machines, zones)), table=table)
        return [rank for rank in range(4) if not plan.slots(rank).under_replicated_at]

    assert senders("abab", "xxxx") == senders("abcd", "xyxy") == []
    assert senders("aabb", "xxxx") == senders("abcd", "xxyy") == [0, 2]


def test_a_launcher_that_was_not_told_its_zone_is_in_that_of_its_machine():
    plan = plan_on([Location("a", "x"), Location("a"), Location("b", "x"), Location("b", "x")])

    assert [int(plan.receivers(node)[0].id) for node in range(4)] == [2, 3, 0, 1]


def test_a_few_nodes_in_other_zones_are_not_sent_all_of_a_large_state():
    zones = "a" * 28 + "bbcc"
    locations = [Location(str(node), zone) for node, zone in enumerate(zones)]
    layout = Layout(Grid.of_ranks(range(32)), (Split(0, 0),))

    def plan_of(nbytes):
        entry = TensorEntry(BY_NAME["int8"], (nbytes,), layout, "numpy")
        return plan_on(locations, table={("weight",): entry})

    small = plan_of(10**6)
    large = plan_of(10**11)

    assert small.domains.oversized_zone is None and is_left(small, range(28))
    assert large.domains.oversized_zone == "a" and set(copies_taken(large).values()) == {1}
    assert all(is_left(large, lost) for lost in [{28, 29}, {30, 31}, *({n} for n in range(28))])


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
        locations=[Location(str(node)) for node in range(1024)],
        leaving=[],
        replicas=1,
    )
    asked = mock.Mock(wraps=plan.sources)
    monkeypatch.setattr(plan, "sources", asked)

    assert plan.is_covered(whole=ranks[8:], some=ranks)
    assert asked.call_count == 1 + 8
    assert not plan.is_covered(whole=ranks[8:], some=ranks[1:])
