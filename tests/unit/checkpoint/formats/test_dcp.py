"""Folders of `torch.distributed.checkpoint`, against torch itself."""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic.checkpoint import writer
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import indexed
from elastic.checkpoint.formats.torch import dcp
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.dtypes import BY_NAME
from elastic.sharding.box import Box
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.formats.dcp_ranks import COLUMNS, job, resume, state_of
from tests.unit.checkpoint.formats.foreign import (
    Trap,
    bits,
    flips,
    lazy,
    names,
    outcomes,
    random_tensor,
    read_bits,
    truncations,
    write,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WEIGHT = random_tensor(6, 4)
SMALL = {"model": {"a": WEIGHT, "b": random_tensor(6, 4, seed=1)}, "step": 3}
STATE = {
    "dtypes": {name: random_tensor(3, 5, dtype=name) for name in BY_NAME},
    "shapes": [random_tensor(), random_tensor(0, 3), {"a.b/c": WEIGHT, "n": 2}, [WEIGHT.T], []],
    "plain": [None, True, 2**70, float("nan"), "é", b"\xff", (1, {2: 3})],
    "tuple": (WEIGHT[1:], 0.5),
}


@pytest.fixture
def read():
    with ExitStack() as opened:
        yield lambda source: dcp.read(storage_path(source), opened)


@pytest.fixture
def folder(tmp_path):
    torch_dcp.save(SMALL, checkpoint_id=tmp_path / "small")
    return tmp_path / "small"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    command = [sys.executable, "-m", "tests.unit.checkpoint.formats.dcp_ranks", folder]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": Path(__file__).parents[4]}
    with ExitStack() as running:
        ranks = []
        for rank in "01":
            ranks.append(running.enter_context(subprocess.Popen([*command, rank], **options)))
            running.callback(ranks[-1].kill)
        assert [rank.wait(2 * DEADLINE) for rank in ranks] == [0, 0]
    return folder


def saved_by(two_ranks):
    return torch.load(two_ranks / "whole.pt") | {"columns": COLUMNS, "step": 7}


def edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_we_read_what_two_ranks_saved(two_ranks, read):
    state = read(two_ranks / "theirs")

    assert bits(state) == bits(saved_by(two_ranks))
    assert list(state["model"]) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert state["columns"].array(Box((1, 2), (3, 4))).tolist() == COLUMNS[1:4, 2:6].tolist()


def test_torch_resumes_from_ours_on_two_ranks_and_on_one(two_ranks):
    resume(*(fresh := job(3)), two_ranks / "ours")

    assert bits(state_of(*fresh)) == bits(torch.load(two_ranks / "whole.pt"))


def test_it_goes_through_our_format_to_an_optimizer_with_names(two_ranks, read, tmp_path):
    writer.write_checkpoint(
        read(two_ranks / "theirs"), storage_path(tmp_path / "ours"), world_size=3
    )
    with CheckpointReader(storage_path(tmp_path / "ours")) as reader:
        write(dcp, reader.state, tmp_path / "back")
    model, _ = job(3)

    resume(model, optimizer := torch.optim.AdamW(model.named_parameters()), tmp_path / "back")

    saved = saved_by(two_ranks)
    assert bits(state_of(model, optimizer)["optimizer"]["state"]) == bits(
        saved["optimizer"]["state"]
    )
    assert bits(read(tmp_path / "back")) == bits(saved)


def test_every_dtype_and_nesting_is_read(tmp_path):
    torch_dcp.save(STATE, checkpoint_id=tmp_path)

    assert read_bits(dcp, tmp_path) == bits(STATE)


def test_every_dtype_and_nesting_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp, "CHUNK_BYTES", 32)
    monkeypatch.setattr(indexed, "SHARD_BYTES", 500)

    assert write(dcp, lazy(STATE), tmp_path / "d") == []

    dcp_to_torch_save(tmp_path / "d", tmp_path / "d.pt")
    assert bits(torch.load(tmp_path / "d.pt")) == read_bits(dcp, tmp_path / "d") == bits(STATE)
    assert len(list(tmp_path.glob("d/*.distcp"))) > 1


def test_tied_tensors_are_written_once(tmp_path, read):
    written = []
    dcp.write(lazy({"a": WEIGHT, "b": WEIGHT}), storage_path(tmp_path / "d"), written.append)

    loaded = {"a": torch.zeros(6, 4), "b": torch.zeros(6, 4)}
    torch_dcp.load(loaded, checkpoint_id=tmp_path / "d")

    assert bits(loaded) == bits({"a": WEIGHT, "b": WEIGHT})
    assert sum(written) == WEIGHT.nbytes
    assert (state := read(tmp_path / "d"))["a"] is state["b"]


def test_optimizers_keep_their_numbers_and_their_empty_state(tmp_path, read):
    model, stepped = job(1)
    model(torch.rand(4, 6)).sum().backward()
    stepped.step()
    state = {"stepped": stepped.state_dict(), "fresh": job(1)[1].state_dict(), "in": [{}, {"a": 1}]}
    torch_dcp.save(state, checkpoint_id=tmp_path)

    assert bits(read(tmp_path)) == bits(state)


def test_empty_dicts_are_reported(tmp_path, read):
    state = {"a": {"b": {}, "c": [{}]}, "d": {"e": {}, "f": []}, "g": job(1)[1].state_dict()}

    assert write(dcp, state, tmp_path / "d") == [("a",), ("d", "e"), ("g", "state")]
    assert write(dcp, {}, tmp_path / "empty") == []

    assert read(tmp_path / "d") == {"d": {"f": []}, "g": state["g"]}
    assert read(tmp_path / "empty") == {}
    assert torch_dcp.FileSystemReader(tmp_path / "empty").read_metadata().state_dict_metadata == {}


@pytest.mark.parametrize(
    ("state", "why"), [({"a.b": 1, "a": {"b": 2}}, "a.b and a/b would both be"), ([1], "a dict")]
)
def test_a_state_that_it_cannot_hold_is_refused(tmp_path, state, why):
    with pytest.raises(CheckpointError, match=why):
        write(dcp, state, tmp_path / "d")


def test_a_state_that_was_not_flattened(tmp_path):
    state = {"a.b": WEIGHT, "whole": {"c": 1}}
    planner = torch_dcp.DefaultSavePlanner(flatten_state_dict=False)
    torch_dcp.save(state, checkpoint_id=tmp_path, planner=planner)

    assert read_bits(dcp, tmp_path) == bits(state)


def test_few_of_many_files_are_open_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp, "_MOST_OPEN_FILES", 4)
    writer = torch_dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    torch_dcp.save(STATE["dtypes"], storage_writer=writer)

    def count_open():
        return sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())

    with ExitStack() as opened:
        assert bits(dcp.read(storage_path(tmp_path), opened)) == bits(STATE["dtypes"])
        assert count_open() == 4
    assert count_open() == 0


def test_a_url_is_written_and_read(tmp_path):
    write(dcp, lazy(STATE), url := f"memory://{tmp_path.name}")

    assert dcp.matches(storage_path(url))
    assert read_bits(dcp, url) == bits(STATE)
    storage_path(url).remove()


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_missing_file_is_named(folder, read, name):
    (folder / name).unlink()

    assert dcp.matches(storage_path(folder))
    assert not dcp.matches(storage_path(folder.parent))
    with pytest.raises(DamagedError, match=f"{name} is missing"):
        read(folder)


def test_code_is_refused_and_not_run(folder, read, tmp_path):
    trap = Trap(tmp_path / "made")
    torch_dcp.save({"value": trap}, checkpoint_id=tmp_path / "in_a_value")
    edit(folder, lambda metadata: setattr(metadata, "planner_data", trap))

    for source, file in ((folder, ".metadata"), (tmp_path / "in_a_value", "__0_0.distcp")):
        with pytest.raises(CheckpointError, match=f"{file} asks for '_?io.open'"):
            read(source)
    assert not (tmp_path / "made").exists()


def place_of(metadata, name):
    return next(info for index, info in metadata.storage_data.items() if index.fqn == name)


def set_size(metadata, *shape, of_chunk=False):
    (tensor := metadata.state_dict_metadata["model.a"]).size = torch.Size(shape)
    if of_chunk:
        tensor.chunks[0].sizes = tensor.size


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda m: setattr(m, "version", "2.0.0"), ".metadata has version 2.0.0"),
        (lambda m: set_size(m, 7, 4), r".metadata.*no piece holds \[6:7, 0:4\] of model.a"),
        (lambda m: set_size(m, 5, 4), ".metadata.*lies outside"),
        (lambda m: set_size(m, 2**40, 4, of_chunk=True), "distcp.*lacks .0:1099511627776"),
        (lambda m: setattr(place_of(m, "model.b"), "offset", 2**50), "distcp.*declares"),
        (lambda m: setattr(place_of(m, "step"), "relative_path", "../x"), "outside its folder"),
        (lambda m: setattr(place_of(m, "step"), "transform_descriptors", ["z"]), "extension"),
        (lambda m: vars(place_of(m, "model.a")).update(vars(place_of(m, "model.b"))), "two things"),
        (lambda m: m.state_dict_metadata.pop("step"), "disagree about 'step'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_metadata_that_cannot_be_right_says_why(folder, read, change, why):
    edit(folder, change)

    with pytest.raises(CheckpointError, match=why):
        read(folder)


def test_a_save_without_collectives_says_so(folder, read):
    (folder / ".metadata").rename(folder / "__0.metadata")

    with pytest.raises(CheckpointError, match="use_collectives=False"):
        read(folder)


def test_damaged_data_gives_an_error_that_names_the_file_or_the_right_data(folder):
    data = (file := folder / "__0_0.distcp").read_bytes()

    cut = outcomes(dcp, folder, file, truncations(data, 50))
    flipped = outcomes(dcp, folder, file, flips(data, 600))

    assert all(names(outcome, file) for outcome in cut)
    assert [o for o in flipped if not names(o, file) and o != bits(SMALL)] == []


def test_damaged_metadata_gives_an_error_or_the_right_data(tmp_path):
    # Nested, since a name at the top is stored only once, and `.metadata` has no checksum.
    torch_dcp.save(state := {"job": SMALL}, checkpoint_id=tmp_path)
    edit(tmp_path, lambda metadata: setattr(metadata.storage_meta, "checkpoint_id", Path("x")))
    edit(tmp_path, lambda metadata: setattr(metadata.storage_meta, "save_id", "seeded"))
    data = (file := tmp_path / ".metadata").read_bytes()

    cut = outcomes(dcp, tmp_path, file, truncations(data, 50))
    flipped = outcomes(dcp, tmp_path, file, flips(data, 1000))

    assert all(names(outcome, file) for outcome in cut)
    assert [o for o in flipped if not names(o, tmp_path) and o != bits(state)] == []
