"""`.pdparams` and `.pdopt` files, against Paddle itself."""

import json
import os
import pickle
import struct
import tracemalloc
from contextlib import ExitStack

import ml_dtypes
import numpy as np
import pytest
import torch

from elastic import dtypes
from elastic.checkpoint import writer
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.paddle import pdparams, unified
from elastic.checkpoint.formats.paddle.beta_powers import MANY_STEPS, power_after, read_powers
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.sharding.box import Box
from tests.unit.checkpoint.formats import paddle_process
from tests.unit.checkpoint.formats.paddle_process import TOKENS, Paddle, bits, mapped

FLOAT32 = dtypes.BY_NAME["float32"]
LINEAR = ("fc.weight", "head.weight")
MIXED = {"dtype": "bfloat16", "multi_precision": True}


@pytest.fixture(scope="module")
def paddle():
    with Paddle() as paddle:
        yield paddle


def read(path):
    return paddle_process.read(pdparams, path)


def write(state, path):
    return paddle_process.write(pdparams, state, path)


def through_ours(source, destination):
    ours = storage_path(destination.parent / "ours")
    with ExitStack() as opened:
        writer.write_checkpoint(pdparams.read(storage_path(source), opened), ours, world_size=2)
    with CheckpointReader(ours) as reader:
        return pdparams.write(reader.state, storage_path(destination), lambda _: None)


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"scheduled": True, "protocol": 2},
        {"tied": True, "layers_before": 3, "protocol": 3},
        {"dtype": "float64", "beta1": 0.8, "beta2": 0.95},
        {"amsgrad": True, "name": "my_adam"},
        {"beta1": 0.912345, "beta2": 0.987654},
        {"kind": "Momentum"},
        {"kind": "Adamax"},
        {"kind": "Adadelta"},
        {"kind": "RAdam"},
        {"kind": "SGD"},
    ],
    ids=str,
)
def test_paddle_resumes_from_its_files_after_a_trip_through_ours(paddle, tmp_path, how):
    paddle.train(3, save=tmp_path / "a", **how)

    assert through_ours(tmp_path / "a.pdparams", tmp_path / "b.pdparams") == []

    for ending in ("pdparams", "pdopt"):
        before, after = (paddle.load(tmp_path / f"{stem}.{ending}") for stem in "ab")
        # Whether there is a table of names depends only on how Paddle chose to pickle it.
        for saved in (before, after) if ending == "pdopt" else ():
            saved.pop("StructuredToParameterName@@", None)
        assert bits(after) == bits(before)
    assert bits(paddle.train(2, load=tmp_path / "b", **how)) == bits(paddle.train(5, **how))


def test_the_state_has_structured_names_and_torchs_words(paddle, tmp_path):
    saved = paddle.train(3, save=tmp_path / "a", beta2=0.95, tied=True, scheduled=True)

    state = read(tmp_path / "a.pdparams")

    assert bits(state["model"]) == bits(saved["model"])
    assert state["model"]["again.weight"] is state["model"]["embed.weight"]
    names = [name for name in saved["model"] if name != "again.weight"]
    assert state["optimizer"]["param_groups"] == [{"params": names, "betas": (0.9, 0.95)}]
    held = state["optimizer"]["state"]["head.bias"]
    assert bits(held["exp_avg"]) == bits(saved["opt"]["linear_1.b_0_moment1_0"])
    assert bits(held["exp_avg_sq"]) == bits(saved["opt"]["linear_1.b_0_moment2_0"])
    assert bits(held["step"]) == bits(np.array(3, np.float32))
    assert state["paddle"]["optimizer"] == {"LR_Scheduler": {"last_epoch": 3, "last_lr": 0.00125}}
    assert bits(read(tmp_path / "a.pdopt")) == bits(state)


def test_bfloat16_weights_keep_their_float32_masters(paddle, tmp_path):
    saved = paddle.train(0, save=tmp_path / "a", **MIXED)

    state = read(tmp_path / "a.pdparams")
    through_ours(tmp_path / "a.pdparams", tmp_path / "b.pdparams")

    weight = state["model"]["fc.weight"]
    held = state["optimizer"]["state"]
    assert bits(weight) == bits(saved["model"]["fc.weight"].view(ml_dtypes.bfloat16))
    master = saved["opt"]["master_weights"]["linear_0.w_0"]
    assert bits(held["fc.weight"]["master_weight"]) == bits(master)
    assert "master_weight" not in held["norm.weight"]
    assert bits(paddle.load(tmp_path / "b.pdopt")) == bits(paddle.load(tmp_path / "a.pdopt"))
    assert bits(paddle.train(0, load=tmp_path / "b", **MIXED)) == bits(saved)


@pytest.mark.parametrize("how", [{}, MIXED], ids=str)
def test_paddle_resumes_after_a_trip_through_the_unified_checkpoint(paddle, tmp_path, how):
    steps = 0 if how else 2
    how = how | {"scheduled": True}
    paddle.train(steps, save=tmp_path / "a", **how)

    paddle_process.write(unified, read(tmp_path / "a.pdparams"), tmp_path / "unified")
    write(paddle_process.read(unified, tmp_path / "unified"), tmp_path / "b.pdparams")

    resumed = paddle.train(steps, load=tmp_path / "b", **how)
    assert bits(resumed) == bits(paddle.train(2 * steps, **how))


def test_a_model_and_its_optimizer_in_one_file(paddle, tmp_path):
    paddle.train(3, save=tmp_path / "a", together=True, scheduled=True)

    assert read(tmp_path / "a.pdparams")["opt"]["state"]["fc.bias"]["step"] == 3
    assert through_ours(tmp_path / "a.pdparams", tmp_path / "b.pdparams") == [("epoch",)]

    resumed = paddle.train(1, load=tmp_path / "b", scheduled=True)
    assert bits(resumed) == bits(paddle.train(4, scheduled=True))


class Torch:
    """The network of `paddle_process`."""

    def __init__(self, state=None):
        torch.manual_seed(0)
        nn = torch.nn
        layers = {"embed": nn.Embedding(5, 4), "fc": nn.Linear(4, 6), "norm": nn.LayerNorm(6)}
        self.model = nn.ModuleDict(layers | {"head": nn.Linear(6, 4)})
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01, (0.8, 0.95))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        if state:
            state = mapped(transposed(state), np.ndarray, torch.tensor)
            self.model.load_state_dict(state["model"])
            for name, parameter in self.model.named_parameters():
                self.optimizer.state[parameter] = state["optimizer"]["state"][name]

    def train(self, steps, scheduled=False):
        for _ in range(steps):
            output = torch.nn.Sequential(*self.model.values())(torch.tensor(TOKENS))
            (output - 1).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if scheduled:
                self.scheduler.step()
        held = {name: self.optimizer.state[p] for name, p in self.model.named_parameters()}
        group = self.optimizer.param_groups[0] | {"params": list(held)}
        state = {
            "model": self.model.state_dict(),
            "optimizer": {"state": held, "param_groups": [group]},
        }
        state |= {"schedule": self.scheduler.state_dict()} if scheduled else {}
        return transposed(mapped(state, torch.Tensor, lambda tensor: tensor.numpy().copy()))


def transposed(state):
    """What a rules file does."""
    for name in LINEAR:
        state["model"][name] = state["model"][name].T
        for key in ("exp_avg", "exp_avg_sq"):
            state["optimizer"]["state"][name][key] = state["optimizer"]["state"][name][key].T
    return state


def assert_close(one, other):
    assert one.keys() == other.keys()
    for name in one:
        # A step count that is out by one moves a weight by about 1e-4.
        np.testing.assert_allclose(one[name], other[name], rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("scheduled", [False, True])
def test_paddle_takes_the_step_that_torch_would_have(paddle, tmp_path, scheduled):
    run = Torch()

    left_out = write(run.train(3, scheduled), tmp_path / "a.pdparams")
    resumed = paddle.train(1, load=tmp_path / "a", beta1=0.8, beta2=0.95, scheduled=scheduled)

    assert_close(resumed["model"], run.train(1)["model"])
    assert ("optimizer", "param_groups", 0, "lr") in left_out
    assert not [key for key in left_out if key[:2] == ("optimizer", "state") or key[0] == "model"]


def test_torch_takes_paddles_next_steps_and_hands_back(paddle, tmp_path):
    betas = {"beta1": 0.8, "beta2": 0.95}
    paddle.train(3, save=tmp_path / "a", **betas)

    state = Torch(read(tmp_path / "a.pdparams")).train(2)

    assert_close(state["model"], paddle.train(5, **betas)["model"])
    # torch has carried Paddle's powers along, and they are now two steps behind.
    assert "beta1_pow_acc" in state["optimizer"]["state"]["fc.bias"]
    write(state, tmp_path / "b.pdparams")
    resumed = paddle.train(1, load=tmp_path / "b", **betas)
    whole = paddle.train(6, **betas)
    assert_close(resumed["model"], whole["model"])
    power = "linear_0.w_0_beta2_pow_acc_0"
    assert bits(resumed["opt"][power]) == bits(whole["opt"][power])


def test_a_wrong_guess_of_names_is_put_right_as_the_warning_says(paddle, tmp_path, caplog):
    run = Torch()
    how = {"beta1": 0.8, "beta2": 0.95, "layers_before": 2}
    write(run.train(3), tmp_path / "a.pdparams")

    assert "tensor.name = saved[key].name" in caplog.text
    with pytest.raises(RuntimeError, match="should in state dict"):
        paddle.train(1, load=tmp_path / "a", **how)
    resumed = paddle.train(1, load=tmp_path / "a", take_names=True, **how)
    assert_close(resumed["model"], run.train(1)["model"])


def test_the_names_of_the_usual_layers_are_guessed(paddle, tmp_path):
    model, names = paddle.convolutional()

    write(model, tmp_path / "a.pdparams")

    assert paddle.load(tmp_path / "a.pdparams")["StructuredToParameterName@@"] == names


@pytest.mark.parametrize(
    "betas", [(0.9, 0.999), (0.9, 0.95), (0.965, 0.997), (0.99, 0.9), (0, 0.99)]
)
def test_the_steps_are_found_while_either_power_lasts(betas):
    powers = np.float32(betas)
    for steps in range(90_000):
        if powers.max() < np.finfo(np.float32).tiny:
            break
        if steps < 50 or steps % 997 == 0:
            assert read_powers(*map(float, powers), FLOAT32).steps == steps
            assert [power_after(steps, beta, FLOAT32) for beta in betas] == list(powers)
        powers = powers * np.float32(betas)


def test_powers_that_have_underflowed_stand_for_many_steps(paddle, tmp_path, caplog):
    how = {"beta1": 0.1, "beta2": 0.2}
    saved = paddle.train(60, save=tmp_path / "a", **how)

    state = read(tmp_path / "a.pdparams")
    write(state, tmp_path / "b.pdparams")

    assert state["optimizer"]["state"]["fc.bias"]["step"] == MANY_STEPS
    assert "a.pdopt has run too long" in caplog.text
    assert bits(paddle.train(0, load=tmp_path / "b", **how)) == bits(saved)


def test_no_step_is_invented_for_betas_that_cannot_be_told(paddle, tmp_path, caplog):
    paddle.train(3, save=tmp_path / "a", beta1=0.912345, beta2=0.987654)

    assert "step" not in read(tmp_path / "a.pdparams")["optimizer"]["state"]["fc.bias"]
    assert "a.pdopt has no step count" in caplog.text


def test_the_dtype_table_has_paddles_names(paddle):
    found = paddle.describe_dtypes(list(dtypes.BY_NAME))

    for name, dtype in dtypes.BY_NAME.items():
        if dtype.paddle:
            assert found[dtype.paddle] == (f"paddle.{name}", dtype.size)
        else:
            assert name not in found or found[name][0] != f"paddle.{name}"


def test_each_dtype_and_shape_is_kept_or_reported(paddle, tmp_path):
    values = np.arange(6).reshape(2, 3)
    model = {name: values.astype(dtype.numpy) for name, dtype in dtypes.BY_NAME.items()}
    shapes = {"scalar": np.array(1.5), "empty": np.ones((0, 3)), "big": np.arange(3e3)}

    left_out = write({"model": model | shapes | {"note": "x"}}, tmp_path / "a.pdparams")

    lost = {name for name in model if name.startswith("float8")} | {"uint16", "uint32", "uint64"}
    assert set(left_out) == {("model", name) for name in lost | {"note"}}
    kept = {name: array for name, array in (model | shapes).items() if name not in lost}
    loaded = paddle.load(tmp_path / "a.pdparams")
    for name, array in kept.items():
        _, dtype, found = loaded[name]
        assert (dtype, *bits(found)[1:]) == (f"paddle.{array.dtype.name}", *bits(array)[1:])
    paddle.save({name: loaded[name][2] for name in kept}, tmp_path / "b.pdparams")
    assert bits(read(tmp_path / "b.pdparams")["model"]) == bits(kept)


def test_empty_state_dicts(paddle, tmp_path):
    paddle.save({}, tmp_path / "a.pdparams")
    paddle.save({}, tmp_path / "a.pdopt")

    state = read(tmp_path / "a.pdparams")

    assert state == {"model": {}, "optimizer": {"state": {}, "param_groups": [{"params": []}]}}
    assert write(state, tmp_path / "b.pdparams") == write({}, tmp_path / "c.pdparams") == []
    for name in ("b.pdparams", "b.pdopt", "c.pdparams"):
        assert paddle.load(tmp_path / name) == {"StructuredToParameterName@@": {}}
    assert not (tmp_path / "c.pdopt").exists()


def test_an_optimizer_that_has_not_stepped(paddle, tmp_path):
    saved = paddle.train(0, save=tmp_path / "a", scheduled=True)

    optimizer = read(tmp_path / "a.pdparams")["optimizer"]
    through_ours(tmp_path / "a.pdparams", tmp_path / "b.pdparams")

    assert optimizer == {"state": {}, "param_groups": [{"params": list(saved["model"])}]}
    resumed = paddle.train(2, load=tmp_path / "b", scheduled=True)
    assert bits(resumed) == bits(paddle.train(2, scheduled=True))


@pytest.mark.parametrize("how", [{}, {"dense": True}, {"protocol": 2}], ids=str)
def test_nested_state_has_tensors_and_not_tuples(paddle, tmp_path, how):
    state = {"ema": {"w": np.ones((2, 2)), "none": {}}, "list": [np.arange(3), ("name", 2)], "n": 1}
    paddle.save(state, tmp_path / "a.pdparams", **how)

    found = read(tmp_path / "a.pdparams")

    found.pop("paddle", None)
    assert bits(found) == bits(state)


def test_a_pdparams_that_is_safetensors_inside(paddle, tmp_path):
    model = {"w": np.arange(6, dtype=np.float32)}
    paddle.save(model, tmp_path / "a.pdparams", safetensors=True)

    assert bits(read(tmp_path / "a.pdparams")) == bits({"model": model})


def test_a_big_parameter_that_paddle_has_sliced(paddle, tmp_path):
    big = np.arange(7 * 11 * 130, dtype=np.uint16).reshape(7, 11, 130)
    paddle.save_in_slices({"big": big, "small": np.ones(2)}, tmp_path / "a.pdparams", 6000)
    assert b"big@@.3" in (tmp_path / "a.pdparams").read_bytes()

    with ExitStack() as opened:
        model = pdparams.read(storage_path(tmp_path / "a.pdparams"), opened)["model"]

        assert model.keys() == {"big", "small"}
        assert bits(model["big"].array()) == bits(big.view(ml_dtypes.bfloat16))
        part = model["big"].array(Box((1, 2, 3), (5, 8, 9)))
        assert part.tobytes() == big[1:6, 2:10, 3:12].tobytes()


def test_a_large_tensor_is_never_whole_in_memory(tmp_path):
    tensor = LazyTensor(FLOAT32, (4096, 4096), lambda box, out: out.fill(box.offsets[0]))
    counted = []
    tracemalloc.start()
    try:
        pdparams.write({"w": tensor}, storage_path(tmp_path / "a.pdparams"), counted.append)
        with ExitStack() as opened:
            found = pdparams.read(storage_path(tmp_path / "a.pdparams"), opened)["model"]["w"]
            assert all(
                bytes(a) == bytes(b) for a, b in zip(found.chunks(), tensor.chunks(), strict=True)
            )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert sum(counted) == tensor.nbytes
    assert peak < tensor.nbytes / 2


def test_paddlenlps_folder(paddle, tmp_path):
    paddle.train(2, save=tmp_path / "a", scheduled=True)
    state = read(tmp_path / "a.pdparams")
    folder = tmp_path / "checkpoint-2"
    folder.mkdir()

    write(state, folder / "model_state.pdparams")

    assert sorted(os.listdir(folder)) == [
        "model_state.pdparams",
        "optimizer.pdopt",
        "scheduler.pdparams",
    ]
    assert paddle.load(folder / "scheduler.pdparams")["last_epoch"] == 2
    assert not unified.matches(storage_path(folder))
    assert bits(read(folder)) == bits(read(folder / "optimizer.pdopt")) == bits(state)
    (folder / "model_state.tp01.pdparams").touch()
    with pytest.raises(CheckpointError, match=r"single ranks \(model_state.tp01.pdparams\)"):
        read(folder)


def test_shards_that_an_index_lists(paddle, tmp_path):
    model = {"a": np.ones(2), "b": np.zeros(3)}
    for name, array in model.items():
        paddle.save({name: array}, tmp_path / f"{name}.pdparams")
    index = tmp_path / "model_state.pdparams.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "a.pdparams", "b": "b.pdparams"}}))

    assert bits(read(tmp_path)["model"]) == bits(model)
    (tmp_path / "b.pdparams").unlink()
    with pytest.raises(DamagedError, match=r"b\.pdparams is missing"):
        read(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": f"../{tmp_path.name}/a.pdparams"}}))
    with pytest.raises(DamagedError, match="outside its folder"):
        read(tmp_path)


def test_an_optimizer_with_no_model_keeps_the_internal_names(paddle, tmp_path, caplog):
    paddle.train(0, save=tmp_path / "a", **MIXED)
    (tmp_path / "a.pdparams").unlink()

    held = read(tmp_path / "a.pdopt")["optimizer"]["state"]

    assert held["linear_0.w_0"].keys() > {"exp_avg", "exp_avg_sq", "step", "master_weight"}
    assert "they keep those names" in caplog.text


def test_two_optimizers_in_one_file_keep_their_own_schedulers(paddle, tmp_path):
    saved = {"g": {"LR_Scheduler": {"last_epoch": 1}}, "d": {"LR_Scheduler": {"last_epoch": 2}}}
    paddle.save({"model": {"w": np.ones(1)}} | saved, tmp_path / "a.pdparams")

    state = read(tmp_path / "a.pdparams")

    assert [state[key]["LR_Scheduler"]["last_epoch"] for key in "gd"] == [1, 2]


def test_what_paddle_may_not_resume_from_is_said(tmp_path, caplog):
    weight = np.ones(2, ml_dtypes.bfloat16)
    held = {"w": {"exp_avg": weight, "exp_avg_sq": weight, "step": 1}}
    optimizer = {"state": held, "param_groups": [{"params": ["w"]}]}

    write({"model": {"w": weight}, "optimizer": optimizer}, tmp_path / "a.pdparams")

    assert "the moments are bfloat16" in caplog.text
    assert "no betas for w" in caplog.text


def test_two_optimizers_are_refused(tmp_path):
    optimizer = {"state": {}, "param_groups": []}

    with pytest.raises(CheckpointError, match="one optimizer, not g and d"):
        write({"model": {}, "g": optimizer, "d": optimizer}, tmp_path / "a.pdparams")


def test_an_old_pdopt_is_not_left_beside_a_new_model(tmp_path):
    (tmp_path / "a.pdopt").touch()

    with pytest.raises(CheckpointError, match=r"a\.pdopt exists"):
        write({}, tmp_path / "a.pdparams")


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("ending", ["pdparams", "pdopt"])
def test_a_pickle_never_runs_code(tmp_path, ending):
    proof = tmp_path / "ran"
    code = f"open({str(proof)!r}, 'w')"
    for call in (
        Call(os.mkdir, (str(proof),)),
        Call(eval, (code, {"data": 1})),
        Call(eval, (code,)),
    ):
        (tmp_path / f"a.{ending}").write_bytes(pickle.dumps({"w": call}))

        with pytest.raises(CheckpointError, match=rf"a\.{ending}"):
            read(tmp_path / f"a.{ending}")
        assert not proof.exists()


@pytest.mark.parametrize("ending", ["pdparams", "pdopt"])
def test_a_file_that_is_cut_or_altered_is_named(paddle, tmp_path, ending):
    paddle.train(0, save=tmp_path / "a", **MIXED)
    whole = (file := tmp_path / f"a.{ending}").read_bytes()

    for length in range(0, len(whole), len(whole) // 40):
        file.write_bytes(whole[:length])
        with pytest.raises(DamagedError, match=file.name):
            read(tmp_path / "a.pdparams")
    # A pickle has no checksum, so a flipped bit may pass. It must not give a traceback.
    for at in range(0, len(whole), len(whole) // 150):
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            read(tmp_path / "a.pdparams")
        except CheckpointError as error:
            assert f"{tmp_path}/a.pd" in str(error)


def test_a_huge_declared_size_is_named(tmp_path):
    write({"w": np.ones(5, np.uint8)}, file := tmp_path / "a.pdparams")
    sizes = [pickle.BINBYTES8 + struct.pack("<Q", size) for size in (5, 1 << 60)]
    file.write_bytes(file.read_bytes().replace(*sizes))

    with pytest.raises(DamagedError, match=r"a\.pdparams is damaged: .* declares 1,152,"):
        read(file)
    record = {"w": {"OriginShape": (1 << 40,), "slices": ["w@@.0"]}}
    file.write_bytes(pickle.dumps({"w@@.0": np.ones(2), "UnpackBigParamInfor@@": record}))
    with pytest.raises(DamagedError, match=r"a\.pdparams is damaged: .* do not make up its shape"):
        read(file)
