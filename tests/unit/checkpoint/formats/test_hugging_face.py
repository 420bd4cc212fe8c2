"""Safetensors files and folders, against `safetensors` and `transformers`."""

import json
import struct
from contextlib import ExitStack

import pytest
import safetensors.torch
import torch
import transformers

from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.formats import hugging_face, indexed
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.dtypes import BY_SAFETENSORS
from tests.unit.checkpoint.formats.foreign import (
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

INDEX = "model.safetensors.index.json"
WEIGHT = random_tensor(6, 4)
SMALL = {"a.weight": WEIGHT, "b.weight": random_tensor(6, 4, seed=1)}
TENSORS = {dtype.name: random_tensor(3, 5, dtype=dtype.name) for dtype in BY_SAFETENSORS.values()}
TENSORS |= {"0-d": random_tensor(), "empty/é": random_tensor(0, 3)}


@pytest.fixture
def read():
    with ExitStack() as opened:
        yield lambda source: hugging_face.read(storage_path(source), opened)["model"]


@pytest.fixture
def sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "SHARD_BYTES", 100)
    write(hugging_face, lazy(SMALL), tmp_path / "sharded")
    return tmp_path / "sharded"


def llama(tied):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config).to(torch.bfloat16)


def reopened(model, folder):
    model.config.save_pretrained(folder)
    again, report = type(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    assert not any(report.values())
    assert bits(again.state_dict()) == bits(model.state_dict())
    return again


def test_one_file_both_ways(tmp_path):
    safetensors.torch.save_file(TENSORS, theirs := tmp_path / "theirs.safetensors")
    write(hugging_face, lazy(TENSORS), ours := tmp_path / "ours.safetensors")

    assert read_bits(hugging_face, theirs) == bits({"model": TENSORS})
    assert bits(safetensors.torch.load_file(ours)) == bits(TENSORS)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard_bytes", [600, 10**9])
def test_a_folder_both_ways(tmp_path, read, monkeypatch, tied, shard_bytes):
    monkeypatch.setattr(indexed, "SHARD_BYTES", shard_bytes)
    (model := llama(tied)).save_pretrained(
        theirs := tmp_path / "theirs", max_shard_size=shard_bytes
    )

    tensors = read(theirs)
    ours = tmp_path / "ours"
    assert write(hugging_face, {"model": tensors}, ours) == []

    assert bits(tensors) == bits(model.state_dict())
    for found in (tensors, read(ours)):
        assert (found["lm_head.weight"] is found["model.embed_tokens.weight"]) == tied
    assert (ours / INDEX).exists() == (theirs / INDEX).exists() == (shard_bytes == 600)
    stored = [name for f in ours.glob("*.safetensors") for name in safetensors.torch.load_file(f)]
    assert ("lm_head.weight" in stored) != tied
    again = reopened(model, ours)
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == tied


def test_no_head_is_invented_for_a_model_without_one(tmp_path, read):
    (base := llama(tied=True).model).save_pretrained(tmp_path)
    renamed = {f"model.{name}": tensor for name, tensor in base.state_dict().items()}
    safetensors.torch.save_file(renamed, tmp_path / "model.safetensors")

    assert read(tmp_path).keys() == renamed.keys()


def test_a_tie_that_transformers_does_not_know_loses_no_values(tmp_path, read):
    mlp = (model := llama(tied=False)).model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight

    write(hugging_face, lazy(model.state_dict(keep_vars=True)), tmp_path / "m")

    reopened(model, tmp_path / "m")
    tensors = read(tmp_path / "m")
    prefix = "model.layers.0.mlp"
    assert tensors[f"{prefix}.up_proj.weight"] is tensors[f"{prefix}.gate_proj.weight"]


def test_ties_in_one_file_follow_save_model(tmp_path, read):
    def pair():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(model := pair(), theirs := tmp_path / "theirs.safetensors")
    write(hugging_face, read(theirs), ours := tmp_path / "ours.safetensors")
    safetensors.torch.load_model(fresh := pair(), ours)

    assert bits(fresh.state_dict()) == bits(read(ours)) == bits(model.state_dict())
    assert (tensors := read(ours))["0.weight"] is tensors["1.weight"]


def test_a_recorded_tie_never_hides_other_values(tmp_path, read):
    metadata = {"tied_weights": json.dumps({"b.weight": "a.weight"})}
    safetensors.torch.save_file(SMALL, file := tmp_path / "edited.safetensors", metadata)

    assert bits(read(file)) == bits(SMALL)


def test_what_it_cannot_hold_is_reported(tmp_path, read):
    odd = {"wide": random_tensor(2, dtype="complex128"), 3: WEIGHT, "extra": {"a": 1}}
    state = {"model": {"module": SMALL | odd, "epoch": 2}, "optimizer": {"state": {}}}

    left_out = write(hugging_face, lazy(state), tmp_path / "m")

    inner = [("model", "module", name) for name in odd]
    assert left_out == [("optimizer",), ("model", "epoch"), *inner]
    assert bits(read(tmp_path / "m")) == bits(SMALL)


def test_an_empty_model_is_ordinary(tmp_path, read):
    assert write(hugging_face, {"model": {}}, tmp_path / "m") == []

    assert (
        read(tmp_path / "m") == safetensors.torch.load_file(tmp_path / "m/model.safetensors") == {}
    )


def test_sources_are_known_by_name_or_first_bytes(tmp_path, sharded):
    (adapter := tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(SMALL, adapter / "adapter_model.safetensors")
    safetensors.torch.save_file(SMALL, tmp_path / "weights")
    (tmp_path / "notes").write_text("{}")

    for source in (adapter, sharded, sharded / INDEX, tmp_path / "weights"):
        assert hugging_face.matches(storage_path(source))
        assert read_bits(hugging_face, source) == bits({"model": SMALL})
    assert not any(
        hugging_face.matches(storage_path(tmp_path / name)) for name in ("", "notes", "absent")
    )


def test_a_url_is_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "SHARD_BYTES", 100)
    write(hugging_face, lazy(TENSORS), url := f"memory://{tmp_path.name}")

    assert hugging_face.matches(storage_path(url))
    assert read_bits(hugging_face, url) == bits({"model": TENSORS})
    storage_path(url).remove()


@pytest.mark.parametrize("name", [INDEX, "model-00002-of-00002.safetensors"])
def test_a_missing_file_is_named(sharded, read, name):
    (sharded / name).unlink()

    assert hugging_face.matches(storage_path(sharded))
    with pytest.raises(DamagedError, match=f"{name} is missing"):
        read(sharded)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "..", ""])
def test_an_index_cannot_leave_its_folder(sharded, read, tmp_path, name):
    safetensors.torch.save_file(SMALL, tmp_path / "outside.safetensors")
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a.weight": name.format(tmp_path)}}))

    with pytest.raises(DamagedError, match=f"{INDEX}.*outside its folder"):
        read(sharded)


def test_a_huge_declared_size_is_named(tmp_path, read):
    header = {"w": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}}
    text = json.dumps(header).encode()
    for length in (len(text), 2**60):
        (file := tmp_path / "huge.safetensors").write_bytes(struct.pack("<Q", length) + text)
        with pytest.raises(DamagedError, match=r"huge.safetensors is damaged: it declares"):
            read(file)


def test_damage_gives_an_error_that_names_a_file_or_the_right_data(sharded):
    shard = sharded / "model-00001-of-00002.safetensors"
    index = sharded / INDEX
    for file in (shard, index):
        # Safetensors has no checksums, so the bits of a tensor are left alone.
        data = file.read_bytes().rstrip(b"\n")
        head = len(data) - WEIGHT.nbytes * (file == shard)

        cut = outcomes(hugging_face, sharded, file, truncations(data, 50))
        flipped = outcomes(hugging_face, sharded, file, flips(data, 300, stop=head))

        assert all(names(outcome, file) for outcome in cut)
        assert [o for o in flipped if not names(o, sharded) and o != bits({"model": SMALL})] == []
