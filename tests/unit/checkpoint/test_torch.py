"""Modules and optimizers in one process."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from elastic import dtypes
from elastic.checkpoint import CheckpointError, MismatchError, load, save

OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.1, amsgrad=True),
    "Adam with a tensor lr": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.1)),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
    "Adagrad": torch.optim.Adagrad,
    "NAdam": torch.optim.NAdam,
    "LBFGS": lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=3),
}


class Net(nn.Module):
    def __init__(self, seed=0, width=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 4)
        # Named as DDP's own attribute is.
        self.module = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 4))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.randn(2))

    def forward(self):
        return self.head(self.module(self.embed(torch.arange(7)))).square().mean()


def train(state, steps):
    def closure():
        state["optimizer"].zero_grad()
        (loss := state["model"]()).backward()
        return loss

    for _ in range(steps):
        state["optimizer"].step(closure)
        if "scheduler" in state:
            state["scheduler"].step()
    return state


def training(seed=0, make=OPTIMIZERS["AdamW"], **shape):
    model = Net(seed, **shape)
    return {"model": model, "optimizer": make(model.parameters())}


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_fresh_process_goes_on_as_if_it_had_never_stopped(tmp_path, kind, steps):
    first, second = (training(seed, OPTIMIZERS[kind]) for seed in (0, 1))
    for state in (first, second):
        state["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [2, 4])
    save(train(first, steps), tmp_path / "c")

    assert not load(tmp_path / "c", into=second)

    assert_same(train(first, 3)["model"], train(second, 3)["model"])
    assert second["model"].head.weight is second["model"].embed.weight


def test_moments_go_by_name_and_none_is_invented(tmp_path):
    first = train(training(), 2)
    second = training(1, lambda p: OPTIMIZERS["AdamW"](list(p)[::-1]))
    second["model"].unused.grad = torch.ones(2)
    second["optimizer"].step()
    save(first, tmp_path / "c")

    load(tmp_path / "c", into=second)

    assert second["model"].unused not in second["optimizer"].state
    assert_same(train(first, 2)["model"], train(second, 2)["model"])
    saved = load(tmp_path / "c")["optimizer"]
    assert "unused" in saved["param_groups"][0]["params"] and "unused" not in saved["state"]
    assert saved["state"]["module.0.weight"]["exp_avg"].shape == (4, 4)


def test_keys_are_the_same_under_wrappers(tmp_path):
    plain = train(training(), 1)
    wrapped = training(1)
    model = wrapped["model"]
    model.module[0] = checkpoint_wrapper(torch.compile(model.module[0]))
    model.module = torch.compile(checkpoint_wrapper(model.module))
    wrapped["model"] = torch.compile(nn.DataParallel(model))
    save(plain, tmp_path / "plain")

    load(tmp_path / "plain", into=wrapped)
    save(wrapped, tmp_path / "wrapped")

    one = load(tmp_path / "plain")
    other = load(tmp_path / "wrapped")
    assert list(other["model"]) == list(plain["model"].state_dict())
    torch.testing.assert_close(other["model"], one["model"], rtol=0, atol=0)
    torch.testing.assert_close(other["optimizer"]["state"], one["optimizer"]["state"])


def test_fp32_state_beside_bfloat16_parameters_stays_fp32(tmp_path):
    first = train(training(), 1)
    second = training(1)
    for state in (first, second):
        state["model"].bfloat16()
    master = torch.randn(7, 4)
    first["optimizer"].state[first["model"].embed.weight]["master_weight"] = master
    save(first, tmp_path / "c")

    load(tmp_path / "c", into=second)

    loaded = second["optimizer"].state[second["model"].embed.weight]
    assert torch.equal(loaded["master_weight"], master) and loaded["exp_avg"].dtype == torch.float32


def test_a_cast_to_bfloat16_must_be_asked_for_and_then_trains(tmp_path):
    save(train(training(), 1), tmp_path / "c")
    narrow = training(1)
    narrow["model"].bfloat16()

    with pytest.raises(MismatchError, match="cast=True"):
        load(tmp_path / "c", into=narrow)
    load(tmp_path / "c", into=narrow, cast=True)

    assert train(narrow, 1)["optimizer"].state[narrow["model"].embed.weight]["step"] == 2


def test_strict_false_leaves_a_resized_layer_and_its_moments_alone(tmp_path):
    save(first := train(training(), 1), tmp_path / "c")
    wider = training(1, width=5)
    before = copy.deepcopy(wider["model"].module[0])

    report = load(tmp_path / "c", into=wider, strict=False)

    assert "model/module.0.bias: saved as float32[4], here float32[5]" in report.misshapen
    assert_same(wider["model"].module[0], before)
    assert_same(wider["model"].embed, first["model"].embed)
    steps = train(wider, 1)["optimizer"].state
    assert [
        steps[p]["step"] for p in (wider["model"].embed.weight, wider["model"].module[0].bias)
    ] == [2, 1]


def test_two_modules_with_like_names_share_an_optimizer(tmp_path):
    def pair(seed):
        torch.manual_seed(seed)
        a = nn.Linear(2, 2)
        b = nn.Linear(2, 2)
        return {"a": a, "b": b, "optimizer": torch.optim.Adam([*a.parameters(), *b.parameters()])}

    first = pair(0)
    second = pair(1)
    first["b"](first["a"](torch.ones(2))).sum().backward()
    first["optimizer"].step()
    save(first, tmp_path / "c")

    load(tmp_path / "c", into=second)

    assert list(load(tmp_path / "c")["optimizer"]["state"]) == [
        "a/weight",
        "a/bias",
        "b/weight",
        "b/bias",
    ]
    torch.testing.assert_close(*(s["optimizer"].state_dict()["state"] for s in (first, second)))


def test_extra_state_reaches_the_module(tmp_path):
    class Counting(nn.Module):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    first = Counting()
    second = Counting()
    first.seen = {"tokens": 5, "scale": torch.ones(1)}
    save(first, tmp_path / "c")

    load(tmp_path / "c", into=second)

    assert second.seen == first.seen


def test_a_module_that_loads_in_its_own_way_gets_to(tmp_path):
    class Caching(nn.Linear):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.cache = self.weight.sum().item()

    save(first := Caching(2, 2), tmp_path / "c")

    load(tmp_path / "c", into=(second := Caching(2, 2)))

    assert second.cache == first.weight.sum().item()


def test_an_optimizers_odd_corners_load_as_with_torch(tmp_path):
    def grouped(kind, rates):
        model = nn.Linear(2, 2)
        groups = [
            {"params": [p], "lr": lr} for p, lr in zip(model.parameters(), rates, strict=True)
        ]
        return {"model": model, "optimizer": kind(groups)}

    first = grouped(torch.optim.Adam, [0.25, 0.5])
    first["optimizer"].state["k"] = torch.tensor([5])
    save(first, tmp_path / "c")

    load(tmp_path / "c", into=(second := grouped(torch.optim.AdamW, [torch.tensor(1.0)] * 2)))

    groups = second["optimizer"].param_groups
    assert [(g["lr"].item(), g["decoupled_weight_decay"]) for g in groups] == [(0.25, 1), (0.5, 1)]
    assert second["optimizer"].state["k"].tolist() == [5]
    first["optimizer"].register_state_dict_post_hook(lambda _, state: state | {"added": 1})
    save(first, tmp_path / "c")
    assert load(tmp_path / "c")["optimizer"]["added"] == 1


def test_views_and_every_dtype_come_back(tmp_path):
    base = torch.randn(3, 4, dtype=torch.complex64)
    state = {"t": base.T, "slice": base[1:, ::2], "conj": base.conj(), "wide": base[0].expand(2, 4)}
    state |= {"0-d": base[1, 1], "none": torch.ones(0, 2), "none too": torch.ones(0, 2)}
    state |= {name: torch.tensor([1.0, 2.0]).to(getattr(torch, name)) for name in dtypes.BY_NAME}
    save(state, tmp_path / "c")

    into = {
        name: torch.empty(t.shape[::-1], dtype=t.dtype).permute([*range(t.ndim)][::-1])
        for name, t in state.items()
    }
    made = dict.fromkeys(state)
    load(tmp_path / "c", into)
    load(tmp_path / "c", made)

    for name, tensor in state.items():
        for got in (into[name], made[name]):
            assert (got.dtype, got.shape, got.tolist()) == (
                tensor.dtype,
                tensor.shape,
                tensor.tolist(),
            )
    assert made["none"] is not made["none too"]


def test_what_cannot_work_is_named(tmp_path):
    save(state := train(training(), 1), tmp_path / "c")

    for call, message in [
        (lambda: save([state["optimizer"]], tmp_path / "d"), "has no name. Put it or its module"),
        (
            lambda: save({"s": torch.eye(2).to_sparse()}, tmp_path / "d"),
            "s is a tensor of .*sparse",
        ),
        (lambda: load(tmp_path / "c", training(1, OPTIMIZERS["SGD"])), "so it was no SGD"),
        (lambda: load(tmp_path / "c", {"model": Net().to("meta")}), "call to_empty first"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_state_on_a_gpu(tmp_path):
    first, second = ({"m": nn.Linear(3, 3).cuda()} for _ in range(2))
    for state in (first, second):
        state["o"] = torch.optim.AdamW(state["m"].parameters(), fused=True)
    first["m"].weight.sum().backward()
    first["o"].step()
    save(first, tmp_path / "c", background=True).result()

    load(tmp_path / "c", into=second)

    assert_same(first["m"], second["m"])
    torch.testing.assert_close(*(s["o"].state_dict()["state"] for s in (first, second)))


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator().manual_seed, lambda rng: torch.randn(3, generator=rng).tolist()),
        (np.random.default_rng, lambda rng: rng.normal()),
        (np.random.RandomState, lambda rng: rng.normal()),
        (random.Random, lambda rng: rng.gauss()),
    ],
)
def test_a_random_generator_goes_on_where_it_was_saved(tmp_path, make, draw):
    draw(saved := make(1))
    save({"generator": saved}, tmp_path / "saved")
    expected = [draw(saved), draw(saved)]

    load(tmp_path / "saved", {"generator": (fresh := make(2))})

    assert [draw(fresh), draw(fresh)] == expected
