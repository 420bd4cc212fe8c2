"""What a save costs each rank does not grow with ranks times tensors."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import elastic.checkpoint
from elastic.checkpoint.saving import SaveOperation
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.sync import AbsentError, StoreByteGather
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.thread_ranks import on_ranks, try_saving

TENSORS = 100


def state_of(rank, pair=None):
    """Each pair of ranks has the model on a mesh of its own, and its own place in a stream."""
    pair = pair or (rank - rank % 2, rank - rank % 2 + 1)
    layout = Layout(Grid(("tp",), (2,), pair), (Split(0, 0),))
    half = pair.index(rank)
    model = {f"w{n}": Sharded(np.full(1, n + half / 2), (2,), layout) for n in range(TENSORS)}
    return {"model": model, "stream": {"given": [7] * 500, "positions": {rank // 2: "somewhere"}}}


def save_counting(size, path):
    """Returns the bytes that a rank has received."""

    def save(ranks):
        received = []

        def all_gather(data, timeout):
            received.extend(gathered := ranks.all_gather(data, timeout))
            return gathered

        counted = SimpleNamespace(rank=ranks.rank, size=size, all_gather=all_gather)
        SaveOperation(state_of(ranks.rank), storage_path(path), counted).finish()
        return sum(map(len, received))

    return on_ranks(size, save)[-1]


def test_a_model_on_many_meshes_is_described_once_and_lies_in_few_files(tmp_path):
    few, many = (save_counting(size, tmp_path / str(size)) for size in (4, 72))

    # A table has some 10 kB, and the stream's list 1 kB.
    assert (many - few) / (72 - 4) < 800
    saved = elastic.checkpoint.load(tmp_path / "72")
    assert [list(array) for array in saved["model"].values()] == [
        [n, n + 0.5] for n in range(TENSORS)
    ]
    assert list(saved["stream"]["positions"]) == list(range(36))
    index = json.loads((tmp_path / "72/index.json").read_text())
    assert index["grids"][0]["ranks"] == [*range(0, 72, 2), *range(1, 72, 2)]
    assert len(index["files"]) == 2 * 32


def test_ranks_whose_tables_differ_only_in_their_meshes_are_still_named(tmp_path):
    overlapping = [state_of(0), state_of(1), state_of(2, (1, 2))]
    lacking = [state_of(0), state_of(1), state_of(2), {}]
    unequal = [state_of(rank) for rank in range(4)]
    unequal[3]["model"]["w5"].local[0] = -1

    for states, words in [
        (overlapping, "w0 differs between ranks 0 and 2: one mesh and another that overlaps it"),
        (lacking, "w0 is laid out over rank 3, whose state lacks it"),
        (unequal, "w5 differs between ranks 1 and 3"),
    ]:
        assert all(words in str(error) for error in try_saving(states, tmp_path / "refused"))


class Store:
    def __init__(self):
        self.values = {}
        self.lock = threading.Lock()
        self.served = 0
        self.checks = 0

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        with self.lock:
            self.served += len(self.values[key])
            return self.values[key]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = total = self.values.get(key, 0) + amount
            return total

    def check(self, keys):
        self.checks += 1
        return all(key in self.values for key in keys)

    def delete_key(self, key):
        return self.values.pop(key, None) is not None


def test_the_store_does_not_serve_what_all_ranks_say_to_each_of_them_in_full():
    store = Store()
    said = [b"the same long answer" * 10] * 39 + [b"another"]

    with ThreadPoolExecutor(40) as pool:
        heard = pool.map(
            lambda r: StoreByteGather(store, r, 40).all_gather(said[r], DEADLINE), range(40)
        )

    assert list(heard) == [said] * 40
    assert store.served < 3 * sum(map(len, said))


def test_finding_who_is_absent_does_not_ask_the_store_about_each_rank():
    store = Store()
    store.values = {f"elastic-checkpoint/1/1/{rank}": b"" for rank in {*range(8192)} - {77, 8191}}

    with pytest.raises(AbsentError) as caught:
        StoreByteGather(store, 0, 8192).all_gather(b"here", timeout=0)

    assert caught.value.ranks == [77, 8191]
    assert store.checks < 300
