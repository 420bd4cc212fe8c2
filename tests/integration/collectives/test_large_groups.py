"""What a group does differently when it has many members, with "many" lowered to a few."""

import numpy as np
import pytest

from elastic.checkpoint.sync import GroupByteGather
from elastic.collectives.errors import CallMismatchError, CollectiveTimeoutError, PeerLostError
from elastic.collectives.world import World
from elastic.mesh import Mesh
from tests.integration.collectives.threads import NODES, Ranks


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr("elastic.collectives.grpc.algorithms.MAX_LOOKED_UP", 2)
    monkeypatch.setattr("elastic.checkpoint.sync._FEW_RANKS", 2)


def test_the_ring_leaves_each_node_once_though_no_member_looks_up_all():
    def add_up(group):
        data = np.full(100_000, group.rank, np.int32)
        group.all_reduce(data)
        return set(data), group._links.ring, len(group._communicator.addresses)

    with Ranks(12, "mixed") as ranks:
        sums, rings, known = zip(*ranks.run(ranks.groups(), add_up), strict=True)

    assert all(found == {66} for found in sums)
    assert rings[0] == [0, 2, 4, 6, 8, 10, 1, 3, 5, 7, 9, 11]
    assert rings[9] == [9, 11, 0, 2, 4, 6, 8, 10, 1, 3, 5, 7]
    assert max(known) < 12


@pytest.mark.parametrize("transport", NODES)
def test_uneven_parts_are_gathered_in_few_steps_of_many_frames(transport, monkeypatch):
    monkeypatch.setattr("elastic.collectives.grpc.ring_links.FRAME_BYTES", 512)
    monkeypatch.setattr("elastic.collectives.grpc.ring_links._LOCAL_FRAME_BYTES", 256)
    monkeypatch.setattr("elastic.collectives.grpc.algorithms.GATHER_BYTES", 0)
    monkeypatch.setattr("elastic.collectives.grpc.rings.all_gather", None)
    wanted = [np.arange(length, dtype=np.int16) for length in (0, 6000, 1, 0, 256)]

    def gather(group):
        parts = [np.empty_like(part) for part in wanted]
        group.all_gather(parts, wanted[group.rank])
        return all(map(np.array_equal, parts, wanted))

    with Ranks(5, transport) as ranks:
        assert all(ranks.run(ranks.groups(), gather))


def test_ranks_with_the_same_bytes_need_no_all_gather():
    def gather_twice(group):
        payloads = [b"same" * 100, b"odd" * 100 * (group.rank == 3)]
        gathered = [GroupByteGather(group).all_gather(data, 0) for data in payloads]
        return gathered, [call.split()[2].partition("(")[0] for call in group.recent_calls()]

    with Ranks(5, "shared memory") as ranks:
        for gathered, calls in ranks.run(ranks.groups(), gather_twice):
            assert gathered == [[b"same" * 100] * 5, [b"", b"", b"", b"odd" * 100, b""]]
            assert calls == ["all_reduce", "all_reduce", "all_gather", "all_gather"]


def test_a_rank_that_differs_in_the_first_call_is_named():
    def call(group):
        group.all_reduce(np.zeros(2 if group.rank == 3 else 1))

    with Ranks(5, "shared memory") as ranks:
        errors = ranks.attempt(ranks.groups(), call)

    assert {(type(error), error.ranks) for error in errors} == {(CallMismatchError, (3,))}


@pytest.mark.parametrize("has_left", [False, True])
def test_a_rank_that_never_makes_the_first_call_is_named(has_left):
    with Ranks(5, "shared memory") as ranks:
        groups = ranks.groups(timeout=30 if has_left else 0.3)
        absent = groups.pop(3)
        if has_left:
            absent.close()
        errors = ranks.attempt(groups, lambda group: group.barrier())

    kind = PeerLostError if has_left else CollectiveTimeoutError
    assert {(type(error), error.ranks) for error in errors} == {(kind, (3,))}


def test_finding_the_members_of_a_group_takes_each_line_of_the_mesh_once(monkeypatch):
    lines = []
    group = Mesh.group
    monkeypatch.setattr(Mesh, "group", lambda *given: lines.append(given) or group(*given))
    world = World(None, 13, Mesh(dp=4, sharding=256, tp=8))

    assert world.ranks_along("dp", "sharding") == tuple(range(5, 8192, 8))
    assert len(lines) == 1 + 4 + 256 + 4
