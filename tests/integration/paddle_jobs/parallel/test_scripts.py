"""A script that uses a sharded model in an unusual way gets one process's losses, or a refusal."""

import pytest

from tests.integration.paddle_jobs.parallel import scripts

# CI has the differential test for these kinds, and these in their turn.
pytestmark = pytest.mark.long

RIGHT = [
    ("tp=2", ("gradient_hooks", "after")),
    ("tp=2,ep=2", ("gradient_hooks", "after")),
    ("pp=2", ("gradient_hooks", "before")),
    ("sp=2", ("gradient_hooks", "after")),
    ("tp=2", ("clamping_hooks",)),
    ("tp=2", ("weight_norm",)),
    ("tp=2", ("recurrent_layer",)),
    ("tp=2", ("always_random", True)),
    ("tp=2", ("wrapped_forwards", True)),
    ("tp=2", ("gradient_penalty",)),
    ("sp=2", ("gradient_penalty",)),
    ("ep=2", ("gradient_penalty",)),
    ("tp=2", ("batch_statistics",)),
    ("pp=2", ("statistics_outside_the_layers",)),
    ("tp=2,ep=2", ("balancing_loss",)),
    ("pp=2", ("norm_before_recomputed_layers",)),
]
REFUSED = [
    ("tp=2", ("gradient_hooks", "before"), "Register it after elastic.parallelize"),
    ("sp=2", ("gradient_hooks", "before"), "Register it after elastic.parallelize"),
    ("ep=2", ("clamping_hooks",), "experts.weight is not linear"),
    ("sp=2", ("clamping_hooks",), "experts.weight is not linear"),
    ("pp=2,tp=2", ("with_role", "up", "column"), "likely needs the role column:2"),
    ("tp=2", ("with_role", "gain", None), "give blocks.0.attention.gain the role headwise"),
    ("tp=2", ("always_random", False), "give blocks.0.attention.gain the role headwise"),
    ("tp=2", ("wrapped_forwards", False), "give blocks.0.attention.gain the role headwise"),
    ("tp=2", ("failing_unsharded",), "pass check_plan=False"),
    ("sp=2", ("late_balancing_loss",), "which this rank computes from only its own tokens"),
    ("tp=2", ("second_use_of_the_logits",), "the model gives another result"),
    ("sp=2", ("batch_statistics",), "blocks.1.after gives another result"),
    ("sp=2", ("balancing_loss",), "which this rank computes from only its own tokens"),
    ("pp=2", ("balancing_loss",), "of the last stage's layers only"),
]


@pytest.fixture
def outcome(ranks_for):
    def ask(mesh, script):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.paddle_jobs.parallel import scripts")
        return ranks.ask(f"scripts.outcome({mesh!r}, *{script})")

    return ask


@pytest.mark.parametrize("mesh, script", RIGHT, ids=str)
def test_it_gives_one_processs_losses(outcome, mesh, script):
    expected = scripts.outcome(None, *script)

    for found in outcome(mesh, script):
        assert found == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("mesh, script, message", REFUSED, ids=str)
def test_it_is_refused_on_every_rank(outcome, mesh, script, message):
    first, *others = outcome(mesh, script)

    assert message in first
    assert all(other == first for other in others)
