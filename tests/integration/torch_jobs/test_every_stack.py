"""What has differed between releases of torch and transformers, briefly, on two ranks."""

import pytest

from tests.integration.torch_jobs import uses
from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe

pytestmark = pytest.mark.full_stack


def train(ranks_for, folder, mesh, recipe, **options):
    results = ranks_for(mesh).ask(f"on_mesh({mesh!r}, {recipe!r}, 'end', **{options})")
    assert_agrees(results, folder / "end", recipe)


@pytest.mark.parametrize("mesh", ["dp=2", "sharding=2", "tp=2", "sp=2", "pp=2"])
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe"])
def test_each_axis(ranks_for, tmp_path, family, mesh):
    train(ranks_for, tmp_path, mesh, Recipe(family, steps=2))


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("mesh", ["tp=2", "sp=2"])
def test_the_other_plans(ranks_for, tmp_path, family, mesh):
    train(ranks_for, tmp_path, mesh, Recipe(family, steps=1))


@pytest.mark.parametrize(
    "mesh, options",
    [
        ("dp=2,ep=2", {}),
        ("sharding=2", {"shard_parameters": True}),
        ("sharding=2", {"shard_parameters": True, "plan": {"model.layers.*": "layer"}}),
    ],
    ids=["ep", "fsdp", "fsdp with a plan of layers"],
)
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_idle_experts(ranks_for, tmp_path, family, mesh, options):
    """In each step some have no token on one rank, or on any. 4.57 does not step the latter."""
    count = "num_local_experts" if family == "mixtral" else "num_experts"
    recipe = Recipe(family, {count: 12, "num_experts_per_tok": 1}, global_batch=4, steps=2)

    train(ranks_for, tmp_path, mesh, recipe, **options)


def test_a_stage_that_ends_early_leaves_no_recorder_of_hidden_states_behind(ranks_for):
    assert ranks_for("pp=2").ask("uses.layers_left_wrapped('pp=2')") == [0, 0]


def test_an_adapter_that_is_cut_is_not_saved_in_part(ranks_for):
    for message in ranks_for("pp=2").ask("uses.mistake('pp=2', 'save adapter')"):
        assert "only this rank's part" in message


def test_clipping_never_sees_only_this_ranks_experts(ranks_for):
    norms = ranks_for("dp=2").ask("uses.norm_of_plain_clipping('dp=2,ep=2')")
    assert norms == pytest.approx([uses.norm_of_plain_clipping(None)] * 2, rel=1e-5)


def test_a_checkpoint_goes_from_one_mesh_to_another(ranks_for, tmp_path):
    ranks = ranks_for("dp=2")
    losses = []
    norms = []
    saved = None

    for steps, mesh in enumerate(["dp=2,ep=2", "tp=2", "sharding=2", "pp=2"], 1):
        recipe = Recipe("mixtral", steps=steps)
        result = ranks.ask(f"on_mesh({mesh!r}, {recipe!r}, '{steps}', {saved!r})")[0]
        losses += result["losses"]
        norms += result["norms"]
        saved = str(steps)

    assert_agrees([{"losses": losses, "norms": norms}], tmp_path / saved, recipe)
