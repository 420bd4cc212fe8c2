"""Replicas read a checkpoint from storage once. Ranks are threads, with sockets of their own."""

import os
import tracemalloc

import numpy as np
import pytest

from elastic.checkpoint import DamagedError, save, shared_reads
from elastic.checkpoint.loading import load_state
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.sync import RankSync
from elastic.collectives.grpc.group import GrpcGroup, Process
from elastic.collectives.grpc.settings import Settings
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.thread_ranks import fingerprint, flip_a_bit, on_ranks

MIB = 1 << 20
GRID = Grid(("dp", "tp"), (2, 2), (0, 1, 2, 3))


class Store(dict):
    set = dict.__setitem__

    def check(self, keys):
        return all(key in self for key in keys)

    def get(self, key):
        return self[key].encode()


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(shared_reads, "SLAB_BYTES", MIB // 4)
    monkeypatch.setattr(shared_reads, "WINDOW_BYTES", MIB)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """On what passes for a network filesystem."""
    monkeypatch.setattr("elastic.mounts.is_disk", lambda _: False)
    return tmp_path / "c"


def load_on_ranks(path, states, job_of=lambda rank: "job", **options):
    """Returns each rank's result or exception."""
    store = Store()
    folder = storage_path(path)
    processes = [
        Process(Settings(job=job_of(rank), node="node", spans_nodes=False))
        for rank in range(len(states))
    ]

    def load(ranks):
        def make_group(members, index):
            process = processes[ranks.rank]
            return GrpcGroup("load", members, index, store, DEADLINE, process=process)

        with CheckpointReader(folder) as reader:
            return load_state(
                RankSync(ranks, "load", DEADLINE),
                str(path),
                lambda: (reader.state, None),
                states[ranks.rank],
                folder=folder,
                make_group=make_group,
                **options,
            )

    try:
        return on_ranks(len(states), load)
    finally:
        for process in processes:
            process.close()


def blank(state):
    return {key: np.zeros_like(value) for key, value in state.items()}


def test_storage_serves_each_byte_once_whichever_ranks_hold_it(path, monkeypatch):
    rng = np.random.default_rng(0)
    whole = {name: rng.random((1024, 256)) for name in ("all", "rows", "first two", "last", "cast")}
    whole |= {"odd": np.arange(7, dtype=np.int8), "scalar": np.array(3.0), "none": np.ones((0, 2))}
    save(whole, path)

    def state_of(rank, values):
        halves = np.split(values["rows"], 2)
        state = dict(values)
        state["rows"] = Sharded(halves[rank % 2].copy(), (1024, 256), Layout(GRID, (Split(1, 0),)))
        state["cast"] = values["cast"].astype(np.float32)
        if rank >= 2:
            del state["first two"]
        if rank != 3:
            del state["last"]
        return dict(reversed(state.items())) if rank == 1 else state

    states = [state_of(rank, blank(whole)) for rank in range(4)]
    served = []
    preadv = os.preadv

    def counted(*arguments):
        count = preadv(*arguments)
        served.append(count)
        return count

    monkeypatch.setattr(os, "preadv", counted)

    assert not any(load_on_ranks(path, states, cast=True))

    assert fingerprint(states) == fingerprint([state_of(rank, whole) for rank in range(4)])
    assert 10 * MIB <= sum(served) < 10.2 * MIB


def test_memory_holds_two_windows_however_large_the_state(path):
    whole = {"w": np.arange(2 * MIB, dtype=np.float64)}
    save(whole, path)
    states = [blank(whole), blank(whole)]

    tracemalloc.start()
    try:
        assert not any(load_on_ranks(path, states))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert fingerprint(states) == fingerprint([whole, whole])
    assert peak < 8 * MIB


def test_damage_that_one_replica_finds_is_raised_on_all(path):
    whole = {"w": np.ones(MIB // 2)}
    save(whole, path)
    flip_a_bit(next(path.glob("rank-*")), 2 * MIB)

    errors = load_on_ranks(path, [blank(whole) for _ in range(5)])

    assert all(
        isinstance(error, DamagedError) and "checksum of w" in str(error) for error in errors
    )


def test_replicas_that_cannot_connect_read_for_themselves(path):
    whole = {"w": np.ones(MIB // 2)}
    save(whole, path)
    states = [blank(whole) for _ in range(3)]

    assert not any(load_on_ranks(path, states, job_of=str))

    assert fingerprint(states) == fingerprint([whole] * 3)
