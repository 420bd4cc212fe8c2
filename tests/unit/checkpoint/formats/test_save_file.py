"""Files of `torch.save`, against torch itself."""

import json
import random
import zipfile
from collections import Counter, OrderedDict
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from elastic.checkpoint import load, writer
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle import file_range
from elastic.checkpoint.formats.torch import archive, save_file
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.dtypes import BY_NAME
from elastic.sharding.box import Box
from tests.unit.checkpoint.formats.foreign import (
    Trap,
    as_array,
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

WEIGHT = random_tensor(6, 4)
SMALL = {"model": {"a": WEIGHT, "b": random_tensor(6, 4, seed=1)}, "step": 3}
STATE = {
    "dtypes": OrderedDict((name, random_tensor(3, 5, dtype=name)) for name in BY_NAME),
    "shapes": [random_tensor(), random_tensor(0, 3), (WEIGHT, {"tied": WEIGHT})],
    "plain": [None, True, -(2**31), 2**31, 2**70, -0.0, float("inf"), 1j, "é", b"\xff\0", {1, 2}],
    7: {"a.b/c": {}, (1, 2): [], "milestones": Counter([3, 3, 8])},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.pt"


@pytest.fixture
def read():
    with ExitStack() as opened:
        yield lambda source: save_file.read(storage_path(source), opened)


def repack(file, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file) as old:
        records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(file, "w", compression) as new:
        for name, data in (records | changes).items():
            if data is not None:
                new.writestr(f"state/{name}", data)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_we_read_what_torch_saves(file, read, options):
    torch.save(STATE, file, **options)

    state = read(file)

    assert bits(state) == bits(STATE)
    assert list(state["dtypes"]) == list(BY_NAME)
    assert state["shapes"][2][0] is state["shapes"][2][1]["tied"]


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_we_write(file, mmap):
    written = []
    assert save_file.write(lazy(STATE), storage_path(file), written.append) == []

    state = torch.load(file, weights_only=True, mmap=mmap)

    assert bits(state) == bits(STATE)
    assert (type(state["dtypes"]), type(state[7]["milestones"])) == (OrderedDict, Counter)
    assert state["shapes"][2][0].data_ptr() == state["shapes"][2][1]["tied"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state["dtypes"].values())
    assert sum(written) == sum(15 * dtype.size for dtype in BY_NAME.values()) + 4 + WEIGHT.nbytes


@pytest.mark.parametrize(("slab", "gap"), [(4 << 20, 32 << 10), (64, 32 << 10), (256, 16)])
def test_any_box_of_any_view_is_read(file, read, monkeypatch, slab, gap):
    monkeypatch.setattr(file_range, "SLAB_BYTES", slab)
    monkeypatch.setattr(file_range, "_WIDE_GAP", gap)
    base = random_tensor(6, 8, 10)
    waves = torch.randn(4, 3, dtype=torch.complex64)
    views = [
        base,
        base.permute(2, 0, 1),
        base[1:5:2, 3, 2::3],
        base[2, 3, 4],
        base[1, :, :1].expand(3, 8, 5),
        base.flatten()[7:60].unfold(0, 9, 2),
        base[3].T,
        random_tensor(5, 7, dtype="float8_e5m2")[1:].T,
        waves.conj(),
        waves.conj().imag,
    ]
    torch.save(views[:-2], file)
    torch.save(views[-2], conjugate := file.with_name("conjugate.pt"))
    torch.save(views[-1], negative := file.with_name("negative.pt"))
    tensors = [*read(file), read(conjugate), read(negative)]
    rng = random.Random(0)

    assert len(set(tensors)) == len(views)
    for view, tensor in zip(views, tensors, strict=True):
        whole = as_array(view)
        assert b"".join(map(bytes, tensor.chunks())) == whole.tobytes()
        for _ in range(20):
            ends = [sorted(rng.sample(range(n + 1), 2)) for n in whole.shape]
            box = Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends))
            tensor.read(box, out := np.empty(box.shape, whole.dtype, order=rng.choice("CF")))
            assert out.tobytes() == whole[box.slices_in(Box.whole(whole.shape))].tobytes()


def test_parameters_and_torchs_own_values(file, read):
    tagged = torch.nn.Parameter(WEIGHT)
    marked = WEIGHT[1:].clone()
    tagged.note = marked.note = "dropped"
    tensors = [torch.nn.Parameter(WEIGHT), tagged, marked]
    others = [WEIGHT.shape, torch.bfloat16, torch.device("cuda", 1), np.float32(2)]
    torch.save([tensors, others, as_array(WEIGHT)], file)

    expected = [tensors, [(6, 4), "torch.bfloat16", "cuda:1", np.float32(2)], WEIGHT]
    assert bits(read(file)) == bits(expected)


def stepped(parameters):
    optimizer = torch.optim.AdamW(parameters, lr=0.1)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return optimizer


def test_an_optimizer_is_keyed_by_names_only_if_it_has_them(file, read):
    model = torch.nn.Linear(3, 2)
    named = stepped(model.named_parameters())
    numbered = stepped(model.parameters())
    torch.save({"named": named.state_dict(), "numbered": numbered.state_dict()}, file)

    state = read(file)

    assert bits(state["numbered"]) == bits(numbered.state_dict())
    assert state["named"]["param_groups"][0]["params"] == ["weight", "bias"]
    assert bits(state["named"]["state"]) == bits(
        {n: named.state[p] for n, p in model.named_parameters()}
    )

    write(save_file, state, again := file.with_name("again.pt"))
    fresh = torch.optim.AdamW(model.named_parameters())
    fresh.load_state_dict(torch.load(again, weights_only=True)["named"])
    assert bits(fresh.state_dict()) == bits(named.state_dict())


def test_a_torch_file_becomes_a_checkpoint_that_a_fresh_optimizer_loads(file, read, tmp_path):
    optimizer = stepped((model := torch.nn.Linear(3, 2)).named_parameters())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    writer.write_checkpoint(read(file), storage_path(tmp_path / "ours"))

    fresh = torch.optim.AdamW((other := torch.nn.Linear(3, 2)).named_parameters())
    load(tmp_path / "ours", {"model": other, "optimizer": fresh})

    assert bits(other.state_dict()) == bits(model.state_dict())
    assert bits(fresh.state_dict()) == bits(optimizer.state_dict())


def test_folders_of_older_transformers(tmp_path):
    model = SMALL["model"]
    folder = storage_path(tmp_path)
    assert not save_file.matches(folder)
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(model, 1)}
    for name, file in files.items():
        torch.save({name: model[name]}, tmp_path / file)
    assert save_file.matches(folder)
    with pytest.raises(DamagedError, match=r"pytorch_model.bin.index.json is missing"):
        read_bits(save_file, tmp_path)

    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert read_bits(save_file, tmp_path) == bits(model)

    (tmp_path / files["b"]).unlink()
    with pytest.raises(DamagedError, match=f"{files['b']} is missing"):
        read_bits(save_file, tmp_path)

    torch.save(model, tmp_path / "pytorch_model.bin")
    assert read_bits(save_file, tmp_path) == bits(model)


def test_it_is_known_by_its_name_or_its_first_bytes(tmp_path):
    torch.save(SMALL, tmp_path / "new.ckpt")
    torch.save(SMALL, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    for name in ("empty.pth", "empty.txt"):
        (tmp_path / name).touch()

    found = {file.name for file in tmp_path.iterdir() if save_file.matches(storage_path(file))}

    assert found == {"new.ckpt", "old.ckpt", "empty.pth"}


def test_a_url_is_written_and_read(tmp_path):
    write(save_file, lazy(STATE), url := f"memory://{tmp_path.name}.pt")

    assert read_bits(save_file, url) == bits(STATE)
    storage_path(url).remove()


def test_zip64_both_ways(file, monkeypatch):
    monkeypatch.setattr(archive, "_ZIP64_FROM", 50)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 50)
    write(save_file, lazy(SMALL), file)

    assert b"PK\x06\x06" in file.read_bytes()
    assert bits(state := torch.load(file, weights_only=True, mmap=True)) == bits(SMALL)
    assert state["model"]["b"].data_ptr() % 64 == 0
    assert read_bits(save_file, file) == bits(SMALL)


@pytest.mark.long
def test_a_tensor_of_over_four_gigabytes_both_ways(file, read):
    rows = np.broadcast_to(np.arange(4100, dtype=np.int16)[:, None], (4100, 1 << 19))
    write(save_file, {"large": LazyTensor.of_array(rows), "after": lazy(WEIGHT)}, file)

    state = torch.load(file, weights_only=True, mmap=True)
    assert state["large"][:, -1].tolist() == list(range(4100))
    torch.save(state, again := file.with_name("again.pt"))

    assert bits(read(again)["after"]) == bits(WEIGHT)
    assert read(again)["large"].array(Box((4099, 5), (1, 2))).tolist() == [[4099, 4099]]


def test_a_file_saved_without_checksums_is_read(file):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(SMALL, file)
    finally:
        torch.serialization.set_crc32_options(True)

    assert read_bits(save_file, file) == bits(SMALL)


def test_a_flipped_bit_is_named_even_outside_the_box_that_is_read(file, read):
    torch.save(SMALL, file)
    at = (data := file.read_bytes()).index(as_array(WEIGHT).tobytes())
    file.write_bytes(next(flips(data, 1, at + 80, at + 96)))

    with pytest.raises(DamagedError, match=r"state.pt.*checksum of 'state/data/0'"):
        read(file)["model"]["a"].array(Box((0, 0), (1, 4)))


@pytest.mark.parametrize("is_zip", [True, False])
def test_code_is_refused_and_not_run(file, read, tmp_path, is_zip):
    torch.save({"w": Trap(tmp_path / "made")}, file, _use_new_zipfile_serialization=is_zip)

    with pytest.raises(CheckpointError, match=r"state.pt asks for '_?io.open'"):
        read(file)

    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (torch.nn.Linear(1, 1), "asks for 'torch.nn.modules.linear.Linear'"),
        (torch.eye(2).to_sparse(), "asks for 'torch._utils._rebuild_sparse_tensor'"),
        (torch.empty(2, device="meta"), "asks for 'torch._utils._rebuild_meta_tensor"),
        (torch.zeros(1).expand(2**50), r"declares the shape \[1125899906842624\] in 4 bytes"),
        ({"raw": WEIGHT.untyped_storage()}, "has something at raw"),
    ],
    ids=["module", "sparse", "meta", "huge", "storage"],
)
def test_what_is_not_a_state_is_refused(file, read, value, why):
    torch.save(value, file)

    with pytest.raises(CheckpointError, match=f"state.pt.*{why}"):
        read(file)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"version": b"11\n"}, "version 11"),
        ({".format_version": b"3"}, "version 3"),
        ({"byteorder": b"big"}, "big-endian"),
        ({"constants.pkl": b"."}, "TorchScript"),
        ({"data.pkl": None}, "no data.pkl"),
        ({"data/1": None}, "lacks the 96 bytes"),
        ({"data/1": b"short"}, "lacks the 96 bytes"),
    ],
    ids=str,
)
def test_an_archive_that_we_cannot_read_says_why(file, read, changes, why):
    torch.save(SMALL, file)
    repack(file, changes)

    with pytest.raises(CheckpointError, match=f"state.pt.*{why}"):
        read(file)


def test_a_recompressed_archive_says_so(file, read):
    torch.save(SMALL, file)
    repack(file, {}, zipfile.ZIP_DEFLATED)

    with pytest.raises(CheckpointError, match=r"state.pt.*compressed"):
        read(file)


def test_a_view_cannot_reach_past_its_storage(file, read):
    torch.save(WEIGHT, file)
    with zipfile.ZipFile(file) as old:
        repack(file, {"data.pkl": old.read("state/data.pkl").replace(b"K\x06K\x04", b"K\x07K\x04")})

    with pytest.raises(DamagedError, match=r"state.pt.*shape \[7, 4\] in 96 bytes"):
        read(file)


def test_damage_gives_an_error_that_names_the_file_or_the_right_data(file):
    torch.save(SMALL, file)
    data = file.read_bytes()
    right = bits(SMALL)

    cut = outcomes(save_file, file, file, truncations(data, 100))
    flipped = outcomes(save_file, file, file, flips(data, 1500))

    assert all(names(outcome, file) for outcome in cut)
    assert [o for o in flipped if not names(o, file) and o != right] == []


def test_damage_to_the_old_format_gives_no_other_error(file):
    torch.save(SMALL, file, _use_new_zipfile_serialization=False)
    data = file.read_bytes()

    cut = outcomes(save_file, file, file, truncations(data, 100))
    flipped = outcomes(save_file, file, file, flips(data, 500))

    assert all(names(outcome, file) for outcome in cut)
    # It has no checksums.
    assert all(names(o, file) for o in flipped if isinstance(o, Exception))
