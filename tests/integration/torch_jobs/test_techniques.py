"""Autocast, a gradient scaler, recomputation and torch.compile give what one process gives."""

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.torch_jobs import techniques

_ON_A_MESH = ("wrapper", "compile", "backend", "recompute")


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import techniques")
        first, *others = ranks.ask(f"techniques.{name}({mesh!r}, **{options})")
        assert all(other == first for other in others)
        return first

    return ask


@pytest.fixture
def assert_agrees(ask, tmp_path):
    def check(mesh, tolerance=1e-5, **options):
        plain = {key: value for key, value in options.items() if key not in _ON_A_MESH}
        expected, weights = techniques.trained(None, **plain)
        found = ask("trained", mesh, **options)
        assert found["scales"] == expected["scales"]
        assert found["losses"] == pytest.approx(expected["losses"], abs=tolerance)
        saved = load(tmp_path / "end")["model"]
        assert saved.keys() == weights.keys()
        for name, wanted in weights.items():
            close = {"rtol": 0, "atol": min(tolerance, 1e-3)}
            np.testing.assert_allclose(saved[name], wanted, **close, err_msg=name)
        return found

    return check


@pytest.mark.long_except("sharding=2,pp=2-None-sharded", "pp=2,tp=2-None-plain")
@pytest.mark.parametrize(
    "mesh, wrapper, optimizer",
    [
        ("dp=1", None, "sharded"),
        ("sharding=2,pp=2", None, "sharded"),
        ("sharding=2,tp=2", None, "unscaled first"),
        ("pp=2,tp=2", None, "plain"),
        ("pp=2", None, "fused"),
        ("dp=2", "ddp", "plain"),
    ],
)
def test_an_overflow_on_one_rank_makes_all_skip(assert_agrees, tmp_path, mesh, wrapper, optimizer):
    options = {"wrapper": wrapper, "optimizer": optimizer}

    found = assert_agrees(mesh, steps=6, scale=1024, overflows=True, **options)

    assert found["scales"] == [1024, 512, 512, 1024, 512, 512]
    assert load(tmp_path / "end")["scaler"]["scale"] == 512


@pytest.mark.long_except("sharding=2-fsdp-plain")
@pytest.mark.parametrize("optimizer", ["sharded", "plain"])
@pytest.mark.parametrize("mesh, wrapper", [("sharding=2", "fsdp"), ("pp=2,sp=2", None)])
def test_float16_finds_its_scale(ask, assert_agrees, mesh, wrapper, optimizer):
    options = {"dtype": "float16", "wrapper": wrapper, "optimizer": optimizer}

    assert assert_agrees(mesh, 3e-3, scale=256, **options)["scales"] == [256, 512, 512]
    assert ask("trained", mesh, scale=2**30, steps=2, **options)["scales"] == [2**29, 2**28]


def test_a_scale_under_which_only_the_norm_overflows_skips_nothing(ask):
    (plain, scaled), scales = ask("with_a_huge_scale", "sharding=2")

    assert scaled == pytest.approx(plain, rel=1e-6)
    assert scales == [2.0**80] * 3


def test_a_mistake_with_a_scaler_is_named(ask):
    unseen, of_another_kind = ask("mistakes", "sharding=2")

    assert "step.forward_backward as scaler=" in unseen
    assert "takes a torch.amp.GradScaler" in of_another_kind


@pytest.mark.long_except("pp=2,sharding=2-llama-1e-06")
@pytest.mark.parametrize(
    "mesh, family, tolerance",
    [
        # This one rounds as one process does.
        ("pp=2,sharding=2", "llama", 1e-6),
        ("sp=2,tp=2", "llama", 2e-2),
        ("sharding=2,ep=2", "mixtral", 2e-2),
        ("pp=2,tp=2", "own", 2e-2),
    ],
)
def test_bfloat16_autocast(assert_agrees, tmp_path, mesh, family, tolerance):
    options = {"family": family, "steps": 1 if tolerance < 1e-3 else 3, "wrapper": "fsdp"}

    assert_agrees(mesh, tolerance, dtype="bfloat16", recompute="plain", **options)

    _, in_float32 = techniques.trained(None, family, options["steps"])
    saved = load(tmp_path / "end")["model"]
    assert (
        max(abs(saved[name] - tensor.numpy()).max() for name, tensor in in_float32.items()) > 1e-5
    )


@pytest.mark.long_except("pp=2,tp=2-own-reentrant", "sharding=2,sp=2-llama-plain")
@pytest.mark.parametrize("recompute", ["reentrant", "plain", "wrapper"])
@pytest.mark.parametrize("family", ["own", "llama"])
@pytest.mark.parametrize("mesh", ["pp=2,tp=2", "sharding=2,sp=2", "pp=2,sharding=2", "pp=3"])
def test_recomputation_draws_the_same_dropout(ask, assert_agrees, mesh, family, recompute):
    if (family, mesh) == ("llama", "pp=3"):
        mesh = "dp=2"
    options = {"family": family, "wrapper": "fsdp", "steps": 2}

    without = assert_agrees(mesh, recompute=recompute, **options)
    kept = ask("trained", mesh, dropout=0.3, **options)
    recomputed = ask("trained", mesh, dropout=0.3, recompute=recompute, **options)

    assert recomputed["losses"] == pytest.approx(kept["losses"], abs=1e-6)
    assert kept["losses"] != pytest.approx(without["losses"], abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("recompute", ["reentrant", "plain"])
def test_recomputation_under_ddp_and_with_experts(assert_agrees, recompute):
    assert_agrees("dp=2", wrapper="ddp", optimizer="plain", recompute=recompute)
    assert_agrees("sharding=2,ep=2", family="own", recompute=recompute)


@pytest.mark.parametrize(
    "mesh, wrapper, family, compile",
    [
        ("sharding=2", None, "own", "before"),
        ("dp=2", "ddp", "llama", "after"),
        ("sharding=2", "fsdp", "llama", "after"),
        ("sharding=2", "fsdp", "llama", "layers"),
        ("tp=2", None, "llama", "before"),
        ("sp=2", None, "llama", "after"),
        ("pp=2", None, "llama", "after"),
        ("pp=2", None, "own", "layers"),
        ("ep=2", None, "own", "after"),
    ],
)
@pytest.mark.long
def test_a_compiled_model(assert_agrees, mesh, wrapper, family, compile):
    assert_agrees(mesh, family=family, wrapper=wrapper, compile=compile, steps=2)
