"""PaddleNLP's Unified Checkpoints."""

import json
import shutil
import struct
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from elastic.checkpoint import writer
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.paddle import pdparams, unified
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from tests.unit.checkpoint.formats import paddle_process
from tests.unit.checkpoint.formats.paddle_process import bits

DATA = Path(__file__).parent / "data" / "paddle"
INDEX = "optimizer.safetensors.index.json"
HEAD = "lm_head.weight"


def read(path):
    return paddle_process.read(unified, path)


def write(state, path):
    return paddle_process.write(unified, state, path)


def stored(folder, stem):
    """As the library reads one set of files."""
    files = json.loads((folder / f"{stem}.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in files.items()}


def edit(file, change):
    fields = json.loads(file.read_text())
    change(fields)
    file.write_text(json.dumps(fields))


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(DATA / "sharded", tmp_path / "sharded")


def test_what_paddlenlps_trainer_saved():
    state = read(DATA / "trained")
    moments = stored(DATA / "trained", "optimizer")

    assert bits(state["model"]) == bits(stored(DATA / "trained", "model"))
    group = {"params": list(state["model"]), "betas": (0.9, 0.95)}
    assert state["optimizer"]["param_groups"] == [group]
    for name in state["model"]:
        held = state["optimizer"]["state"][name]
        assert bits(held["exp_avg"]) == bits(moments[f"{name}/moment1_0"])
        assert bits(held["exp_avg_sq"]) == bits(moments[f"{name}/moment2_0"])
        assert held["step"] == 3
    assert state["paddle"]["optimizer"]["LR_Scheduler"]["last_epoch"] == 3


def test_bfloat16_and_master_weights_from_two_ranks():
    state = read(DATA / "sharded")

    assert len(state["model"]) == 12
    for name, weight in state["model"].items():
        held = state["optimizer"]["state"][name]
        is_norm = "norm" in name
        assert weight.dtype == (np.float32 if is_norm else ml_dtypes.bfloat16)
        assert ("master_weight" in held) is not is_norm
        wide = weight if is_norm else weight.astype(np.float32) * np.float32(1.0001)
        assert bits(held.get("master_weight", weight)) == bits(wide)
        assert bits((held["exp_avg"], held["exp_avg_sq"])) == bits((2 * wide, 4 * wide))


def test_with_no_model_weights_the_masters_stand_in():
    state = read(DATA / "masters_only")
    whole = read(DATA / "sharded")

    assert state["model"].keys() == whole["model"].keys()
    for name, weight in state["model"].items():
        master = whole["optimizer"]["state"][name].get("master_weight", whole["model"][name])
        assert bits(weight) == bits(master)
        assert bits(state["optimizer"]["state"][name]["master_weight"]) == bits(master)


@pytest.mark.parametrize("name", ["trained", "sharded", "masters_only"])
def test_a_trip_through_ours_gives_what_paddlenlp_wrote(tmp_path, name):
    source = DATA / name
    ours = storage_path(tmp_path / "ours")
    back = tmp_path / "back"
    counted = []
    with ExitStack() as opened:
        writer.write_checkpoint(unified.read(storage_path(source), opened), ours, world_size=3)

    with CheckpointReader(ours) as reader:
        assert unified.write(reader.state, storage_path(back), counted.append) == []

    for index in source.glob("*.index.json"):
        stem = index.name.partition(".")[0]
        assert bits(stored(back, stem)) == bits(stored(source, stem))
        before, after = (json.loads(file.read_text()) for file in (index, back / index.name))
        assert after.get("master_weights") == before.get("master_weights")
        # PaddleNLP reads only one file on one card, and only this format.
        (file,) = set(after["weight_map"].values())
        assert safe_open(back / file, "np").metadata() == {"format": "np"}
    sizes = (a.nbytes for file in back.glob("*.safetensors") for a in load_file(file).values())
    assert sum(counted) == sum(sizes)
    assert bits(read(back)) == bits(read(source))


def test_the_internal_names_of_paddlenlps_llama_are_guessed(tmp_path):
    paddle_process.write(pdparams, read(DATA / "trained"), tmp_path / "a.pdparams")

    names = paddle_process.read(pdparams, tmp_path / "a.pdparams")["paddle"]["names"]

    assert list(names.values()) == [
        "embedding_0.w_0",
        *(f"linear_{number}.w_0" for number in range(7)),
        *(f"create_parameter_{number}.w_0" for number in range(3)),
        "llama_lm_head_0.w_0",
    ]


def test_the_trainers_count_is_used_once_the_powers_have_underflowed(sharded):
    for file in sharded.glob("optimizer-*"):
        tensors = load_file(file)
        save_file(tensors | {k: 0 * v for k, v in tensors.items() if "pow_acc" in k}, file)
    (sharded / "trainer_state.json").write_text('{"global_step": 123456}')

    assert read(sharded)["optimizer"]["state"][HEAD]["step"] == 123456


def test_a_state_from_torch(tmp_path):
    weight = np.ones((2, 3), np.float32)
    held = {"exp_avg": 2 * weight, "exp_avg_sq": 3 * weight, "step": np.array(2, np.float32)}
    groups = [{"params": ["a"], "betas": (0.5, 0.25), "lr": 0.1}]
    optimizer = {"state": {"a": held | {"mine": weight}}, "param_groups": groups}
    model = {"a": weight, "tied": weight, "odd": np.ones(1, np.complex128)}

    left_out = write({"model": model, "optimizer": optimizer, "epoch": 1}, tmp_path / "out")

    assert left_out == [
        ("model", "odd"),
        ("optimizer", "state", "a", "mine"),
        ("optimizer", "param_groups", 0, "lr"),
        ("epoch",),
    ]
    assert bits(stored(tmp_path / "out", "model")) == bits({"a": weight, "tied": weight})
    assert bits(stored(tmp_path / "out", "optimizer")) == bits(
        {
            "a/moment1_0": 2 * weight,
            "a/moment2_0": 3 * weight,
            "a/beta1_pow_acc_0": np.float32([0.5**3]),
            "a/beta2_pow_acc_0": np.float32([0.25**3]),
        }
    )


def test_empty_state_dicts(tmp_path):
    state = {"model": {}, "optimizer": {"state": {}, "param_groups": [{"params": []}]}}

    assert write(state, tmp_path / "out") == []
    assert read(tmp_path / "out") == state


def test_a_model_alone_is_known_by_its_bfloat16(tmp_path):
    model = {"w": np.arange(4).astype(ml_dtypes.bfloat16)}

    write({"model": model}, tmp_path / "out")

    assert bits(read(tmp_path / "out")) == bits({"model": model})


@pytest.mark.parametrize(
    ("dtype", "metadata"),
    [("float32", {"format": "np"}), ("uint16", {"format": "pt"}), ("uint16", None)],
)
def test_hugging_faces_files_are_not_claimed(tmp_path, dtype, metadata):
    for name in ("model.safetensors", "optimizer.safetensors"):
        save_file({"w": np.ones(2, dtype)}, tmp_path / name, metadata)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "model.safetensors"}}))

    for path in (tmp_path, index, tmp_path / "model.safetensors"):
        assert not unified.matches(storage_path(path))


@pytest.mark.parametrize("kind", ["unmerged", "quantised"])
def test_a_save_that_only_paddlenlp_can_undo_is_refused(sharded, kind):
    shutil.copy(DATA / kind / INDEX, sharded)

    with pytest.raises(CheckpointError, match=rf"{INDEX} [\w ]+ {kind}") as refusal:
        read(sharded)

    alone = str(refusal.value).rpartition(" ")[2].removesuffix(".")
    assert bits(read(alone)) == bits({"model": read(DATA / "sharded")["model"]})


def test_an_unmerged_save_with_no_index_is_refused(tmp_path):
    (tmp_path / "optimizer.tp00.safetensors").touch()

    with pytest.raises(CheckpointError, match="unmerged"):
        read(tmp_path)


# The second rank had no weights to save, and no index names its empty file.
NEEDED = {file.name for file in (DATA / "sharded").iterdir()} - {"model-00002-of-00001.safetensors"}


@pytest.mark.parametrize("name", sorted(NEEDED))
def test_a_file_that_is_cut_or_missing_is_named(sharded, name):
    (sharded / name).write_bytes((sharded / name).read_bytes()[:-3])
    with pytest.raises(DamagedError, match=f"{name} is damaged"):
        read(sharded)

    (sharded / name).unlink()
    with pytest.raises(DamagedError, match=f"{name} is missing"):
        read(sharded)


def test_lost_master_weights_are_not_taken_for_a_skipped_model(sharded):
    for file in sharded.glob("master_weights*"):
        file.unlink()

    with pytest.raises(DamagedError, match=r"master_weights\.safetensors\.index\.json is missing"):
        read(sharded)


def test_a_huge_declared_size_is_named(sharded):
    file = sharded / "optimizer-00002-of-00002.safetensors"
    file.write_bytes(struct.pack("<Q", 1 << 60) + file.read_bytes()[8:])

    with pytest.raises(DamagedError, match=f"{file.name} is damaged: it declares"):
        read(sharded)


@pytest.mark.parametrize("stem", ["model", "optimizer", "master_weights"])
def test_an_index_cannot_name_a_file_outside_its_folder(sharded, stem):
    def point_away(fields):
        files = fields["weight_map"]
        files.update({name: f"../sharded/{file}" for name, file in files.items()})

    edit(sharded / f"{stem}.safetensors.index.json", point_away)

    with pytest.raises(DamagedError, match="outside its folder"):
        read(sharded)
