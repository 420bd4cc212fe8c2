"""torch's foreach and fused steps, the default on a GPU, give one process's weights on any mesh."""

import itertools

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.torch_jobs import plain_optimizers
from tests.integration.torch_jobs.plain_optimizers import FUSED_KINDS, KINDS, STEPS

AXES = ("dp", "sharding", "tp", "sp", "pp", "ep")
PAIRS = [",".join(f"{axis}=2" for axis in pair) for pair in itertools.combinations(AXES, 2)]
MESHES = [f"{axis}=2" for axis in AXES] + PAIRS
FOREACH = {"foreach": True}
FUSED = {"fused": True}


@pytest.fixture
def ask(ranks_for):
    def ask(mesh, call):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import plain_optimizers")
        return ranks.ask(f"plain_optimizers.{call}")

    return ask


@pytest.fixture
def assert_agrees(ask, tmp_path):
    """Trains half of the steps on one mesh, and the rest from a checkpoint on the next."""

    def check(meshes, kind, options, *, scales=False, clips=True, **setup):
        script = {"scales": scales, "clips": clips}
        for mesh, steps in zip(meshes, (range(2), range(2, STEPS)), strict=True):
            ask(mesh, f"on_mesh({mesh!r}, {kind!r}, {options}, steps={steps}, **{script | setup})")
        saved = load(tmp_path / f"at-{STEPS}")["model"]
        for name, wanted in plain_optimizers.in_one_process(kind, options, **script).items():
            np.testing.assert_allclose(saved[name], wanted, rtol=0, atol=3e-6, err_msg=name)

    return check


@pytest.mark.long_except("LoggingAdamW", "Rprop")
@pytest.mark.parametrize("kind", KINDS)
def test_each_optimizer_with_foreach(assert_agrees, kind):
    assert_agrees(["tp=2", "ep=2"], kind, FOREACH)


@pytest.mark.long_except("SGD-False")
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_fused_step_unscales_and_skips_an_overflow(assert_agrees, kind, clips):
    assert_agrees(["tp=2", "ep=2"], kind, FUSED, scales=True, clips=clips)


@pytest.mark.long
@pytest.mark.parametrize("options", [FOREACH, FUSED], ids=["foreach", "fused"])
@pytest.mark.parametrize(
    "mesh, fsdp",
    [(mesh, False) for mesh in MESHES] + [(mesh, True) for mesh in MESHES if "sharding" in mesh],
)
def test_adamw_on_each_axis_and_each_pair(assert_agrees, mesh, fsdp, options):
    assert_agrees([mesh, mesh], "AdamW", options, scales=True, fsdp=fsdp)


@pytest.mark.long
@pytest.mark.parametrize("options", [FOREACH, FUSED], ids=["foreach", "fused"])
def test_under_the_sharded_optimizer_through_a_resize(assert_agrees, options):
    assert_agrees(["sharding=2,tp=2", "sharding=2"], "AdamW", options, scales=True, sharded=True)


def test_an_average_of_a_sharded_model(ask):
    expected = plain_optimizers.averaged(None)

    assert ask("tp=2", "averaged('tp=2')") == [pytest.approx(expected)] * 2


def test_tensors_that_are_sharded_differently_are_left_to_torch(ask):
    assert ask("tp=2", "added_across_shardings('tp=2')") == [True, True]
