"""On a device: optimizers with its defaults, and weights whose initialization is deferred."""

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.torch_jobs import plain_optimizers
from tests.integration.torch_jobs.plain_optimizers import KINDS, STEPS

FUSED = {"fused": True}
CAPTURABLE = {"capturable": True}


@pytest.fixture
def ask(ranks_for):
    def ask(mesh, call):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import deferred_weights, plain_optimizers")
        return ranks.ask(call)

    return ask


@pytest.fixture
def assert_agrees(ask, tmp_path):
    """Trains half of the steps on one mesh, and the rest from a checkpoint on the next."""

    def check(meshes, kind, options, *, scales=False, **setup):
        setup["scales"] = scales
        for mesh, steps in zip(meshes, (range(2), range(2, STEPS)), strict=True):
            call = f"on_mesh({mesh!r}, {kind!r}, {options}, steps={steps}, **{setup})"
            ask(mesh, f"plain_optimizers.{call}")
        saved = load(tmp_path / f"at-{STEPS}")["model"]
        for name, wanted in plain_optimizers.in_one_process(kind, {}, scales=scales).items():
            np.testing.assert_allclose(saved[name], wanted, rtol=0, atol=3e-6, err_msg=name)

    return check


@pytest.mark.long_except("LoggingAdamW")
@pytest.mark.parametrize("kind", KINDS)
def test_each_optimizer_with_the_devices_defaults(assert_agrees, kind):
    assert_agrees(["tp=2", "ep=2"], kind, {})


@pytest.mark.long
@pytest.mark.parametrize("options", [FUSED, CAPTURABLE], ids=["fused", "capturable"])
@pytest.mark.parametrize(
    "meshes, setup",
    [
        (["tp=2", "pp=2"], {}),
        (["sp=2", "dp=2"], {}),
        (["sharding=2", "sharding=2"], {"fsdp": True}),
        (["sharding=2", "tp=2"], {"sharded": True}),
    ],
    ids=["tp-pp", "sp-dp", "fsdp", "sharded"],
)
def test_a_step_count_on_the_device_comes_back_on_another_mesh(
    assert_agrees, meshes, setup, options
):
    assert_agrees(meshes, "AdamW", options, scales=True, **setup)


@pytest.mark.long_except("evaluate")
@pytest.mark.parametrize("use", ["evaluate", "copy", "initialize a head", "save", "step"])
def test_a_use_of_deferred_weights_sees_the_initial_values(ask, use):
    def after_use(defers):
        return ask("tp=2", f"deferred_weights.after_use('tp=2', {use!r}, {defers})")

    assert after_use(True) == after_use(False)


@pytest.mark.long_except("False")
@pytest.mark.parametrize("fsdp", [False, True])
def test_what_is_loaded_is_never_drawn(ask, fsdp):
    call = f"deferred_weights.loaded('sharding=2', sharded=True, shard_parameters={fsdp})"

    assert ask("sharding=2", call) == [[[], True, True, []]] * 2
