"""Any state, from any layout to any other."""

import json
import math
import random
from collections import Counter, OrderedDict, namedtuple
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import elastic
from elastic import dtypes
from elastic.checkpoint import CheckpointError, MismatchError, load, save
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.writer import write_checkpoint
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split
from tests.unit.checkpoint.thread_ranks import (
    fingerprint,
    load_all,
    random_array,
    save_all,
    try_saving,
)
from tests.unit.sharding.generated import local_of, random_layout, random_shape

KEYS = [0, 1, -7, "0", "#0", "a.b", "a/b", "a", "a%2Fb", "", "%", "é\n", "\udc80", "__metadata__"]
KEYS += ["__checksums__", None, 2.5, b"k", (1, "x")]
VALUES = [None, True, 0, -(2**70), 0.1, -0.0, math.inf, -math.inf, math.nan, "", "nan", "\udc80"]
VALUES += [
    b"",
    b"\xff\0",
    1 - 2j,
    np.float32(0.1),
    np.int8(-1),
    np.float64(2),
    {1, "a"},
    (),
    [],
    {},
]
VALUES += [ml_dtypes.bfloat16(1.5), Counter({3: 1}), OrderedDict(b=1, a=2), [{"tuple": [1]}]]


@pytest.fixture
def tiny_blocks(monkeypatch):
    """So that small tensors meet every boundary that large ones do."""
    monkeypatch.setattr("elastic.checkpoint.storage.safetensors.BLOCK", 32)
    monkeypatch.setattr("elastic.checkpoint.storage.safetensors.SLAB_BYTES", 96)
    monkeypatch.setattr("elastic.checkpoint.state.lazy.SLAB_BYTES", 96)
    monkeypatch.setattr("elastic.checkpoint.save_plan.SPREAD_BYTES", 50)
    monkeypatch.setattr("os.fsync", lambda _: None)


def random_state(rng, depth=0):
    kind = (
        rng.choice(["tensor"] * 3 + ["value"] + ["dict", "list"] * (depth < 3)) if depth else "dict"
    )
    if kind == "tensor":
        return random_array(rng, random_shape(rng), rng.choice(list(dtypes.BY_NUMPY)))
    if kind == "value":
        return rng.choice(VALUES)
    if kind == "dict":
        return {key: random_state(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(0, 5))}
    return rng.choice([list, tuple])(random_state(rng, depth + 1) for _ in range(rng.randint(0, 3)))


def mapped(state, on_array, on_value):
    if isinstance(state, np.ndarray):
        return on_array(state)
    if any(state is value for value in VALUES):
        return on_value(state)
    if isinstance(state, dict):
        return {key: mapped(child, on_array, on_value) for key, child in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(mapped(item, on_array, on_value) for item in state)
    return state


def deal(state, seed, world, blank=False):
    """Each rank's view of a state whose tensors have random layouts."""

    def view(rank):
        rng = random.Random(seed)

        def shard(whole):
            keep = np.zeros_like if blank else np.array
            if rng.random() < 0.25:
                return keep(whole)
            layout = random_layout(rng, whole.shape, world, partial=False)
            local = local_of(whole, layout, rank) if rank in layout.grid else whole.reshape(-1)[:0]
            return Sharded(keep(local), whole.shape, layout)

        return mapped(state, shard, lambda value: None if blank else value)

    return [view(rank) for rank in range(world)]


@pytest.mark.parametrize("first", range(0, 300, 100))
@pytest.mark.long_except("0")
def test_any_state_on_any_mesh_opens_on_any_other(tmp_path, tiny_blocks, first):
    for seed in range(first, first + 100):
        rng = random.Random(seed)
        path = tmp_path / str(seed)
        state = {"root": random_state(rng)}
        before = rng.randint(1, 6)
        after = rng.randint(1, 6)

        save_all(deal(state, seed, before), path)
        load_all(path, loaded := deal(state, -seed, after, blank=True))

        assert fingerprint(load(path)) == fingerprint(state), seed
        assert fingerprint(loaded) == fingerprint(deal(state, -seed, after)), seed


def test_one_process_writes_the_very_files_that_the_ranks_would(tmp_path, tiny_blocks):
    for seed in range(100):
        rng = random.Random(seed)
        live = tmp_path / f"a{seed}"
        offline = tmp_path / f"b{seed}"
        state = random_state(rng)
        world = rng.randint(1, 6)
        save_all(deal(state, seed, world), live)

        with CheckpointReader(storage_path(live)) as reader:
            write_checkpoint(reader.state, storage_path(offline), world)

        written = [{f.name[:10]: f.read_bytes() for f in p.glob("rank*")} for p in (live, offline)]
        assert written[0] == written[1], seed
        assert fingerprint(load(offline)) == fingerprint(state)


def test_the_files_are_plain_safetensors_in_every_dtype(tmp_path):
    rng = random.Random(0)
    state = {name: random_array(rng, (3, 4), dtype.numpy) for name, dtype in dtypes.BY_NAME.items()}

    save(state, tmp_path / "c")

    (file,) = (tmp_path / "c").glob("*.safetensors")
    theirs = safetensors.torch.load_file(file)
    theirs["complex128"] = torch.view_as_complex(theirs["complex128"])
    for name, array in state.items():
        assert (theirs[name].dtype, theirs[name].shape) == (getattr(torch, name), (3, 4))
        assert bytes(theirs[name].view(torch.uint8).flatten().tolist()) == array.tobytes()


def test_the_checkpoint_of_format_1_opens():
    state = load(Path(__file__).parent / "data" / "format-1")

    assert fingerprint(state) == fingerprint(format_1_whole())


def format_1_whole():
    by_rank = elastic.checkpoint.state.values.ByRank({r: {"seed": np.full(2, r)} for r in range(4)})
    whole = np.arange(30, dtype=np.float32).reshape(5, 6)
    tensors = dict.fromkeys(["split", "fused", "flat", "stage", "plain", "tied"], whole)
    halves = whole.astype(ml_dtypes.bfloat16)
    return (
        tensors
        | {"partial": whole * 2, "keys": {0: halves, "a/b": (halves.T, 1)}, "rng": by_rank}
        | {"values": [math.nan, b"\xff", (1, None), np.float32(0.5), Counter({3: 1}), 1j, {2}]}
    )


def format_1_rank(rank):
    """What wrote it."""
    state = format_1_whole()
    grid = Grid(("dp", "tp"), (2, 2), (0, 1, 2, 3))
    whole = state["plain"]
    for name, layout in {
        "split": Layout(grid, (Split(1, 0), Split(0, 0))),
        "fused": Layout(grid, (Split(1, 1, parts=(2, 4)), Split(0, 0, sizes=(0, 5)))),
        "flat": Layout(grid, flat=Flat(0, 3, 20)),
        "stage": Layout(grid.at({0: 1}), (Split(1, 1),)),
        "partial": Layout(grid, partial=(1,)),
    }.items():
        del state[name]
        if rank in layout.grid:
            state[name] = Sharded(local_of(whole, layout, rank), whole.shape, layout)
    return state | {"rng": elastic.PerRank(state["rng"][rank])}


def test_ties_views_and_the_program_s_own_containers_survive(tmp_path):
    base = np.arange(12.0).reshape(3, 4)
    Pair = namedtuple("Pair", "a b")
    big_endian = base.astype(">f8")
    state = {
        "w": base,
        "tied": base[:],
        "t": base.T,
        "odd": big_endian,
        "log": [1],
        "p": Pair(1, 2),
    }
    save(state, tmp_path / "c")

    whole = load(tmp_path / "c")
    history = []
    transposed = np.zeros((3, 4)).T
    into = dict.fromkeys(state) | {"t": transposed, "log": history, "p": Pair(0, 0)}
    into["odd"] = np.zeros_like(big_endian)
    load(tmp_path / "c", into)

    assert whole["tied"] is whole["w"] and into["tied"] is into["w"]
    assert (transposed == base.T).all() and (into["odd"] == base).all()
    assert (history, into["p"].b) == ([1], 2)
    index = json.loads((tmp_path / "c" / "index.json").read_text())
    assert [entry["tied"] for entry in index["entries"] if "tied" in entry] == [["w"]]


def test_a_partial_sum_loads_as_its_total_and_back_without_changing_a_bit(tmp_path):
    layout = Layout(Grid.of_ranks(range(3)), partial=(0,))
    terms = [np.array([1.5, -0.0]), np.array([2.0, -0.0]), np.array([4.0, -0.0])]
    save_all([{"g": Sharded(term, (2,), layout)} for term in terms], tmp_path / "c")

    load_all(tmp_path / "c", [{"g": Sharded(term, (2,), layout)} for term in terms])

    total = fingerprint(np.array([7.5, -0.0]))
    assert fingerprint(load(tmp_path / "c")["g"]) == total
    assert fingerprint(terms[0] + terms[1] + terms[2]) == total


@pytest.mark.parametrize(
    "states",
    [
        [{}, {}, {}],
        [{}, {"w": np.ones(2), "deep": {"er": {}}}, {"deep": {}}],
        [{"w": np.ones((0, 3))}, {"w": np.ones((0, 3))}],
    ],
)
def test_empty_is_ordinary(tmp_path, states):
    before = fingerprint(states)

    save_all(states, tmp_path / "c")

    assert not any(load_all(tmp_path / "c", states))
    assert fingerprint(states) == before
    assert fingerprint(load(tmp_path / "c")) == fingerprint(states[1])


@pytest.mark.parametrize("shapes", [[(100, 8)] * 12, [(4000, 4000), (100, 8)]], ids=["many", "one"])
def test_replicated_data_is_written_once_and_by_all(tmp_path, shapes):
    state = [np.full(shape, number, np.float32) for number, shape in enumerate(shapes)]

    save_all([state] * 4, tmp_path / "c")

    sizes = [file.stat().st_size for file in (tmp_path / "c").glob("rank*")]
    assert sizes == pytest.approx([sum(array.nbytes for array in state) / 4] * 4, rel=0.05)
    assert fingerprint(load(tmp_path / "c")) == fingerprint(state)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"w": np.array([0.0, -0.0])}, "x/w differs between ranks 0 and 2. "),
        ({"w": np.zeros(3)}, "x/w differs between ranks 0 and 2: float64[2] and float64[3]"),
        ({"n": True}, "x/n differs between ranks 0 and 2: 1 and true"),
        ({"n": {}}, "x/n differs between ranks 0 and 2: 1 and a dict"),
        ({"n": object()}, "x/n is a builtins.object, which a checkpoint cannot hold"),
        ({"n": np.array(["text"])}, "x/n is a NumPy ndarray of dtype <U4"),
    ],
)
def test_what_cannot_be_saved_is_named_on_every_rank(tmp_path, odd, message):
    usual = {"first": np.ones(1), "w": np.zeros(2), "n": 1}

    errors = try_saving([{"x": usual}, {"x": usual}, {"x": usual | odd}], tmp_path / "c")

    assert all(isinstance(e, CheckpointError) and message in str(e) for e in errors), errors
    assert list(tmp_path.iterdir()) == []


def test_one_key_on_two_meshes_is_a_replica_only_if_it_is_equal(tmp_path):
    def states(last):
        meshes = [Layout(Grid.of_ranks(pair), (Split(0, 0),)) for pair in ([0, 1], [2, 3])]
        held = [1.0, 2.0, 1.0, last]
        return [{"w": Sharded(np.array([x]), (2,), meshes[r // 2])} for r, x in enumerate(held)]

    save_all(states(last=2.0), tmp_path / "c")
    errors = try_saving(states(last=9.0), tmp_path / "c")

    assert all("w differs between ranks 1 and 3" in str(error) for error in errors)
    assert load(tmp_path / "c")["w"].tolist() == [1, 2]


def test_a_shard_that_is_absent_or_misshapen_is_named(tmp_path):
    layout = Layout(Grid.of_ranks([0, 1]), (Split(0, 0),))
    good, bad = (Sharded(np.ones(length), (4,), layout) for length in (2, 3))

    assert "rank 1, whose state lacks it" in str(try_saving([{"w": good}, {}], tmp_path / "c")[0])
    error = try_saving([{"w": good}, {"w": bad}], tmp_path / "c")[0]
    assert "rank 1 should hold [2], but it holds [3]" in str(error)


def test_per_rank_values_return_to_their_ranks_or_need_a_merge(tmp_path):
    saved = [{"seen": elastic.PerRank({"ids": np.arange(r + 1), f"r{r}": r})} for r in range(3)]
    save_all(saved, tmp_path / "c")
    same = [{"seen": elastic.PerRank({})} for _ in range(3)]

    def merge(values, rank, world_size):
        return [len(value["ids"]) for value in values][rank::world_size]

    load_all(tmp_path / "c", same)
    load_all(tmp_path / "c", fewer := [{"seen": elastic.PerRank(None, merge)} for _ in range(2)])

    assert fingerprint([s["seen"].value for s in same]) == fingerprint(
        [s["seen"].value for s in saved]
    )
    assert [state["seen"].value for state in fewer] == [[1, 3], [2]]
    assert load(tmp_path / "c")["seen"][2]["r2"] == 2
    with pytest.raises(MismatchError, match=r"seen: saved as a value for each of 3 .* merge func"):
        load_all(tmp_path / "c", same[:2])


def test_a_mismatch_is_listed_on_every_rank_and_strict_false_goes_on(tmp_path, caplog):
    ones = {name: np.ones(2) for name in "abcde"}
    save({"m": ones, "extra": {"x": 1, "y": 2}, "step": 5}, tmp_path / "c")
    first = {"m": {"a": np.zeros(2), "new": np.zeros(1), "c": np.zeros(3)}, "step": 0}
    second = {"m": {"b": np.zeros(2), "d": np.zeros(2, np.float32)}}

    with pytest.raises(MismatchError) as refusal:
        load_all(tmp_path / "c", [first, second, {}])
    assert (first["step"], first["m"]["a"].sum()) == (0, 0)
    reports = load_all(tmp_path / "c", [first, second, {}], strict=False)

    assert reports == [refusal.value.mismatch] * 3
    assert (reports[0].missing, reports[0].unexpected) == (("m/new",), ("m/e", "extra"))
    assert reports[0].misshapen == (
        "m/c: saved as float64[2], here float64[3]",
        "m/d: saved as float64[2], here float32[2]; cast=True converts it",
    )
    assert str(reports[0]) in str(refusal.value) and str(reports[0]) in caplog.text
    assert (first["step"], first["m"]["a"].sum(), second["m"]["b"].sum()) == (5, 2, 2)
    assert second["m"]["d"].sum() == 0


def test_a_cast_happens_on_request_and_rounds_as_torch_does(tmp_path):
    weights = torch.randn(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    narrow = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]
    save([weights.clone() for _ in narrow], tmp_path / "c")

    load(tmp_path / "c", into := [torch.empty(5000, dtype=dtype) for dtype in narrow], cast=True)

    for got, dtype in zip(into, narrow, strict=True):
        assert torch.equal(got.view(torch.uint8), weights.to(dtype).view(torch.uint8))


def test_an_object_gets_the_keys_that_it_has_not_grown_yet(tmp_path):
    class Average:
        def __init__(self, **sums):
            self.sums = sums

        def state_dict(self):
            return {"sums": dict(self.sums)}

        def load_state_dict(self, state):
            self.sums = state["sums"]

    save({"ema": Average(w=torch.ones(2), n=3)}, tmp_path / "c")

    load(tmp_path / "c", {"ema": (fresh := Average())})

    assert torch.equal(fresh.sums["w"], torch.ones(2)) and fresh.sums["n"] == 3


def test_memory_that_is_shared_here_cannot_take_two_saved_values(tmp_path):
    save({"a": np.ones(2), "equal": np.ones(2), "other": np.full(2, 5.0)}, tmp_path / "c")

    report = load(tmp_path / "c", dict.fromkeys(["a", "equal", "other"], np.zeros(2)), strict=False)

    assert report.misshapen == (
        "other: saved as float64[2], here the same memory as a, whose saved values differ",
    )
    with pytest.raises(CheckpointError, match="a value in a tuple cannot be replaced"):
        load(tmp_path / "c", (np.zeros(2), 0))


def test_a_merged_per_rank_tensor_is_filled_in_place(tmp_path):
    save_all([[elastic.PerRank(np.full(2, rank + 1))] for rank in range(2)], tmp_path / "c")
    buffer = np.zeros(2, int)

    load(tmp_path / "c", [elastic.PerRank(buffer, lambda saved, *_: sum(saved))])

    assert buffer.tolist() == [3, 3]


def test_a_state_that_contains_itself_is_refused(tmp_path):
    state = {}
    state["self"] = state

    with pytest.raises(CheckpointError, match="contains itself"):
        save(state, tmp_path / "c")
