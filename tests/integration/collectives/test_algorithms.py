"""Every algorithm against NumPy, in worlds of 1 to 5, on each transport."""

import functools
import random

import numpy as np
import pytest

from elastic import dtypes
from elastic.collectives.group import Message
from tests.integration.collectives.threads import NODES, Ranks

UFUNCS = {"sum": np.add, "avg": np.add, "product": np.multiply, "min": np.minimum}
UFUNCS |= {"max": np.maximum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
CALLS = ["all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter"]
CALLS += ["all_to_all", "exchange"]


@pytest.fixture
def small_frames(monkeypatch):
    """So that short arrays take every path, in many frames."""
    for name, size in {
        "ring_links.FRAME_BYTES": 512,
        "ring_links._LOCAL_FRAME_BYTES": 256,
        "p2p.FRAME_BYTES": 512,
        "transport.shm._INLINE_BYTES": 64,
        "algorithms.GATHER_BYTES": 96,
        "algorithms.TREE_BYTES": 128,
        "algorithms.PART_BYTES": 16,
    }.items():
        monkeypatch.setattr(f"elastic.collectives.grpc.{name}", size)


def ops_for(dtype):
    if dtype.numpy.kind == "c":
        return ["sum", "avg", "product"]
    return [
        "sum",
        "product",
        "min",
        "max",
        *(["avg"] if dtype.is_floating else ["and", "or", "xor"]),
    ]


def reduced(arrays, op, dtype):
    """Exact in any order, since the values are small powers of two."""
    wide = np.float32 if dtype.is_floating and dtype.size < 4 else dtype.numpy
    total = functools.reduce(UFUNCS[op], [array.astype(wide) for array in arrays])
    return (total / len(arrays) if op == "avg" else total).astype(dtype.numpy)


def random_call(seed, group):
    """Makes one call, and returns what it has given and what it should have."""
    rng = random.Random(seed)
    size = group.size
    rank = group.rank
    name = rng.choice(CALLS)
    dtype = rng.choice(list(dtypes.BY_NAME.values()))
    root = rng.randrange(size)
    op = rng.choice(ops_for(dtype))
    scale = rng.choice([1, 4, 30, 700])
    blocking = rng.random() < 0.7
    lengths = [[rng.choice([0, rng.randint(1, scale)]) for _ in range(size)] for _ in range(size)]
    step = random.Random(seed + rank).choice([1, 1, 2])

    def data(owner, length, part=0):
        values = np.random.default_rng([seed, owner, part]).choice([1, 2, 4], length)
        held = np.empty(length * step, dtype.numpy)[::step]
        held[:] = (values % 4 if dtype.name == "bool" else values).astype(dtype.numpy)
        return held

    def blank(length):
        return data(99, length)

    everyone = range(size)
    length = rng.randint(0, scale)
    row = lengths[0]
    if name in ("all_reduce", "reduce"):
        got = [data(rank, length)]
        expected = [reduced([data(r, length) for r in everyone], op, dtype)]
        if name == "reduce" and rank != root:
            expected = [data(rank, length)]
        arguments = (got[0], op) if name == "all_reduce" else (got[0], root, op)
    elif name == "reduce_scatter":
        got = [blank(row[rank])]
        expected = [reduced([data(r, row[rank], rank) for r in everyone], op, dtype)]
        arguments = got[0], [data(rank, row[r], r) for r in everyone], op
    elif name == "broadcast":
        got = [data(rank, length)]
        expected = [data(root, length)]
        arguments = got[0], root
    elif name in ("all_gather", "gather"):
        holders = everyone if name == "all_gather" or rank == root else []
        got = [blank(row[r]) for r in holders]
        expected = [data(r, row[r]) for r in holders]
        own = data(rank, row[rank])
        arguments = (got, own, root) if name == "gather" else (got, own)
    elif name == "scatter":
        got = [blank(row[rank])]
        expected = [data(root, row[rank], rank)]
        arguments = got[0], [data(rank, row[r], r) for r in everyone], root
    else:
        got = [blank(lengths[r][rank]) for r in everyone]
        expected = [data(r, lengths[r][rank], rank) for r in everyone]
        arguments = got, [data(rank, lengths[rank][r], r) for r in everyone]
    if name == "exchange":
        receives, sends = ([Message(t, r, seed) for r, t in enumerate(side)] for side in arguments)
        works = group.exchange(sends, receives, blocking=blocking)
    else:
        works = [getattr(group, name)(*arguments, blocking=blocking)]
    return works, got, expected, (seed, name, dtype.name, op)


@pytest.mark.parametrize("transport", NODES)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.long_except(
    "1-mixed",
    "2-shared memory",
    "2-grpc",
    "3-grpc",
    "4-mixed",
    "4-shared memory",
    "5-shared memory",
    "5-mixed",
)
def test_any_call_gives_what_numpy_does(small_frames, transport, size):
    def run_rank(group):
        calls = [random_call(1000 * size + number, group) for number in range(150)]
        for works, got, expected, what in calls:
            for work in works:
                work.result()
            assert [a.tobytes() for a in got] == [a.tobytes() for a in expected], what

    with Ranks(size, transport) as ranks:
        ranks.run(ranks.groups(), run_rank)


@pytest.mark.parametrize("transport", NODES)
@pytest.mark.parametrize("length", [3, 9_000, 1_500_001], ids=["gathered", "tree", "ring"])
def test_a_sum_has_the_same_bits_on_every_rank_and_run(transport, length):
    terms = np.random.default_rng(0).standard_normal((5, length), np.float32)

    def total(group):
        data = terms[group.rank].copy()
        group.all_reduce(data)
        return data

    with Ranks(5, transport) as ranks:
        totals = [data for _ in range(2) for data in ranks.run(ranks.groups(), total)]

    assert len({data.tobytes() for data in totals}) == 1
    np.testing.assert_allclose(totals[0], terms.sum(0, np.float64), atol=1e-5)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("length", [1, 30, 500])
def test_narrow_floats_are_rounded_once(small_frames, name, length):
    dtype = dtypes.BY_NAME[name].numpy
    big = {"bfloat16": 256, "float16": 2048}[name]

    def totals(group):
        # Added to the large one alone, each 1 would be lost.
        own = np.where(np.arange(length) % 5 == group.rank, big, 1).astype(dtype)
        part = np.empty_like(own)
        group.reduce_scatter(part, [own] * 5)
        at_root = own.copy()
        group.reduce(at_root, 0)
        group.all_reduce(own)
        return {*own.tolist(), *part.tolist(), *(at_root.tolist() if group.rank == 0 else [])}

    with Ranks(5, "shared memory") as ranks:
        assert ranks.run(ranks.groups(), totals) == [{big + 4}] * 5


@pytest.mark.parametrize("transport", NODES)
def test_groups_that_overlap_work_at_once(transport):
    def repeat(group):
        for _ in range(20):
            data = np.full(100_000, float(group.ranks[group.rank]))
            group.all_reduce(data)
            assert (data == sum(group.ranks)).all()

    with Ranks(3, transport) as ranks:
        memberships = [[0, 1], [2, 1], [0, 2], [0, 1, 2]]
        ranks.run([group for some in memberships for group in ranks.groups("g", some)], repeat)


def test_a_rank_connects_only_to_the_peers_that_it_uses():
    with Ranks(8, "shared memory") as ranks:
        groups = ranks.groups()
        assert not any(process.peers._peers for process in ranks.processes)

        ranks.run(groups, lambda group: group.all_reduce(np.ones(100_000)))

        assert [len(process.peers._peers) for process in ranks.processes] == [2] * 8


@pytest.mark.parametrize("transport", ["shared memory", "grpc"])
def test_tags_may_be_taken_in_any_order_and_from_anyone(transport):
    with Ranks(3, transport) as ranks:
        a, b, c = ranks.groups()
        sends = [
            b.send(np.full(600_000, n), 0, tag, blocking=False) for n, tag in enumerate([1, 2, 1])
        ]
        c.send(np.full(1, 7), 0, tag=3)
        c.close()

        got = []
        for peer, tag, length in [
            (1, 2, 600_000),
            (None, 3, 1),
            (1, 1, 600_000),
            (None, 1, 600_000),
        ]:
            data = np.empty(length, int)
            sender = a.receive(data, peer, tag).result()
            got.append((sender, *set(data.tolist())))

        assert got == [(1, 1), (2, 7), (1, 0), (1, 2)]
        assert all(send.result() == 0 for send in sends)


@pytest.mark.long
@pytest.mark.parametrize("transport", ["shared memory", "grpc"])
def test_buffers_over_2_gib(transport):
    def run_rank(group):
        data = np.full(2**31 + 4099, 1 + group.rank, np.uint8)
        data[-1] = 10
        group.all_reduce(data)
        assert (data[:-1].min(), data[:-1].max(), data[-1]) == (3, 3, 20)
        data[-1] = group.rank
        if group.rank == 0:
            group.send(data, 1)
        else:
            group.receive(data, 0)
        assert data[-1] == 0

    with Ranks(2, transport) as ranks:
        ranks.run(ranks.groups(), run_rank)
