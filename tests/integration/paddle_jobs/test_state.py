"""Paddle's layers, optimizers and schedulers in a checkpoint, against an unbroken run."""

import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn, optimizer
from paddle.optimizer import lr
from paddle.utils import unique_name

from elastic.checkpoint import CheckpointError, MismatchError, load, save
from elastic.runtime.recovery.state.rng import RngState
from tests.integration.paddle_jobs.training_cases import POINTS, Narrow, flat


def convert(*arguments):
    program = Path(sys.executable).with_name("elastic-ckpt")
    subprocess.run([program, "convert", *arguments], check=True)


def network(seed):
    """Each gets other internal names, as it would in a process that had made other layers."""
    paddle.seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Linear(4, 4), nn.Linear(4, 1))


def state_of(seed, kind=optimizer.AdamW, rate=0.01, **settings):
    model = network(seed)
    return {"model": model, "optimizer": kind(rate, parameters=model.parameters(), **settings)}


def train(state, steps=3):
    for _ in range(steps):
        state["model"](paddle.to_tensor(POINTS, "float32")).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        rate = state["optimizer"]._learning_rate
        if isinstance(rate, lr.LRScheduler):
            rate.step(*[1.0] * isinstance(rate, lr.ReduceOnPlateau))
    return flat(state["model"].parameters())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("steps_taken", [0, 1])
@pytest.mark.parametrize("steps_saved", [0, 2])
@pytest.mark.parametrize("use_multi_tensor", [False, True])
def test_training_goes_on_bit_for_bit(path, steps_saved, steps_taken, use_multi_tensor):
    first, second = (state_of(n, optimizer.Adam, use_multi_tensor=use_multi_tensor) for n in (0, 1))
    train(first, steps_saved)
    first["optimizer"].set_lr(0.003)
    save(first, path)
    train(second, steps_taken)

    load(path, into=second)

    assert train(second) == train(first)


def test_the_keys_are_structured_names_and_the_moments_are_named_as_torchs(path):
    train(state := state_of(0))
    save(state, path)

    saved = load(path)["optimizer"]
    native = state["optimizer"].state_dict()[f"{state['model'][2].weight.name}_moment2_0"]
    assert saved["param_groups"][0]["params"] == list(state["model"].state_dict())
    assert (saved["state"]["2.weight"]["exp_avg_sq"] == native.numpy()).all()


def test_moments_follow_the_names_when_two_layers_have_swapped_their_numbers(path):
    with unique_name.guard():
        first = state_of(0)
    with unique_name.guard():
        late = nn.Linear(4, 4)
        early = nn.Linear(4, 4)
        model = nn.Sequential(early, nn.BatchNorm1D(4), late, nn.Linear(4, 1))
    second = {"model": model, "optimizer": optimizer.AdamW(parameters=model.parameters())}
    assert early.weight.name == first["model"][2].weight.name
    train(first)
    save(first, path)

    load(path, into=second)

    assert train(second) == train(first)


SCHEDULES = {
    "warm-up": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.02, 6), 2, 0.0, 0.02),
    "plateau": lambda: lr.ReduceOnPlateau(0.02, patience=1),
    "lambda": lambda: lr.LambdaDecay(0.02, lambda step: 0.8**step),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.02, 2, 2),
}


@pytest.mark.parametrize("is_in_state", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduler_is_kept_with_its_optimizer_or_by_itself(path, schedule, is_in_state):
    first, second = (state_of(seed, rate=SCHEDULES[schedule]()) for seed in (0, 1))
    train(first)
    one, other = (state["optimizer"]._learning_rate for state in (first, second))
    save({"scheduler": one} if is_in_state else first, path)

    load(path, into={"scheduler": other} if is_in_state else second)

    for _ in range(5):
        assert other() == one()
        train(first, 1), train(second, 1)


def test_what_paddle_has_loaded_and_not_yet_used_is_saved(path):
    with unique_name.guard():
        train(first := state_of(0))
    with unique_name.guard():
        second = state_of(1)
    for key, part in second.items():
        part.set_state_dict(first[key].state_dict())
    save(second, path)

    load(path, into=(third := state_of(2)))

    assert train(second) == train(third) == train(first)


def test_paddle_resumes_from_the_converted_checkpoint(path, tmp_path):
    with unique_name.guard():
        train(first := state_of(0, rate=SCHEDULES["warm-up"]()))
    save(first, path)
    files = [str(tmp_path / f"model.{ending}") for ending in ("pdparams", "pdopt")]

    convert(path, files[0], "--to=paddle")

    with unique_name.guard():
        second = state_of(1, rate=SCHEDULES["warm-up"]())
        for part, file in zip(second.values(), files, strict=True):
            part.set_state_dict(paddle.load(file))
        assert train(second) == train(first)


def test_paddles_own_files_load_once_converted(path, tmp_path):
    train(first := state_of(0))
    paddle.save(first["model"].state_dict(), str(tmp_path / "m.pdparams"))
    paddle.save(first["optimizer"].state_dict(), str(tmp_path / "m.pdopt"))
    convert(tmp_path / "m.pdparams", path, "--to=elastic")

    load(path, into=(second := state_of(1)) | {"paddle": None})

    assert train(second) == train(first)


def test_another_kind_of_optimizer_is_refused_and_nothing_changes(path):
    train(first := state_of(0, optimizer.Momentum))
    save(first, path)
    second = state_of(1)
    untouched = state_of(1)

    with pytest.raises(MismatchError, match=r"0\.weight/exp_avg\n(.|\n)*0\.weight/momentum_buffer"):
        load(path, into=second)

    assert second["optimizer"].state_dict() == {}
    assert train(second) == train(untouched)


def test_without_strict_a_new_head_starts_afresh_and_the_rest_is_loaded(path):
    train(first := state_of(0))
    save(first, path)
    model = network(1)
    model[3] = nn.Linear(4, 2)
    second = {"model": model, "optimizer": optimizer.AdamW(parameters=model.parameters())}

    mismatch = load(path, into=second, strict=False)

    assert {key.split("/")[-2] for key in mismatch.misshapen if "exp" in key} == {
        "3.weight",
        "3.bias",
    }
    moments = second["optimizer"]._accumulators["moment1"]
    assert model[3].weight.name not in moments and moments[model[0].weight.name].any()
    assert np.isfinite(train(second)).all()


def test_an_optimizer_with_its_own_state_dict_goes_through_that(path):
    class Counting(optimizer.SGD):
        count = 0

        def state_dict(self):
            return {"count": self.count}

        def set_state_dict(self, state):
            self.count = state["count"]

    first = state_of(0, Counting)
    second = state_of(1, Counting)
    first["optimizer"].count = 7
    save(first, path)

    load(path, into=second)

    assert second["optimizer"].count == 7


def test_an_optimizer_whose_moments_would_be_lost_is_refused(path):
    state = state_of(0)
    state["optimizer"] = paddle.incubate.LookAhead(state["optimizer"])
    with pytest.raises(CheckpointError, match="Put its inner_optimizer in the state"):
        save(state, path)


def test_an_optimizer_needs_its_model_beside_it(path):
    with pytest.raises(CheckpointError, match=r"shape \[4, 4\] has no name"):
        save({"optimizer": state_of(0)["optimizer"]}, path)


def test_wrappers_leave_no_trace_in_the_keys_and_ties_stay(path):
    def build(seed, wrap):
        inner = network(seed)
        inner[2].weight = inner[0].weight
        return wrap(nn.LayerDict({"part": wrap(inner)}))

    with warnings.catch_warnings(action="ignore"):
        first = build(0, paddle.DataParallel)
        second = build(1, lambda unchanged: unchanged)
    save(first, path)

    load(path, into=second)

    assert flat(second.parameters()) == flat(first.parameters())
    assert (saved := load(path))["part.2.weight"] is saved["part.0.weight"]


@pytest.mark.parametrize("was_saved", [True, False])
def test_paddles_own_master_weights(path, was_saved):
    """Paddle cannot step bfloat16 on a CPU, so its state is made without a step."""

    def build(multi_precision):
        model = Narrow()
        adam = optimizer.AdamW(parameters=model.parameters(), multi_precision=multi_precision)
        return {"model": model, "optimizer": adam}

    first = build(was_saved)
    second = build(True)
    weight = first["model"].weight
    block = paddle.base.default_main_program().global_block()
    weight.set_value(paddle.full([2, 20], 3.0).astype("bfloat16"))
    with warnings.catch_warnings(action="ignore"):
        first["optimizer"]._create_accumulators(block, [weight])
    for tensor in first["optimizer"]._master_weights.values():
        tensor.set_value(paddle.full([2, 20], 3 + 2**-12))
    save(first, path)

    load(path, into=second)

    native = second["optimizer"].state_dict()
    (master,) = native["master_weights"].values()
    assert set(flat([master])) == {3 + 2**-12 * was_saved}
    assert f"{second['model'].weight.name}_fp32_master_0_moment1_0" in native


def test_a_snapshot_has_paddles_generator_and_unpickles_nothing(monkeypatch):
    monkeypatch.delattr(pickle, "loads")
    generators = RngState("cpu")
    paddle.rand([3])
    kept = generators.dump()
    drawn = paddle.rand([3]).tolist()

    generators.load(kept)

    assert paddle.rand([3]).tolist() == drawn
