"""Other models, losses and loops than the examples', evaluation, and mistakes."""

import collections

import numpy as np
import pytest
import torch

from elastic.checkpoint import load
from elastic.frameworks.torch.training.batches import on_device
from tests.integration.torch_jobs import uses
from tests.integration.torch_jobs.training import Recipe


@pytest.mark.parametrize(
    "kind, mesh, options",
    [
        ("classifier", "pp=2,tp=2", {}),
        ("classifier", "sp=2", {}),
        ("subclass", "tp=2", {}),
        ("low rank", "dp=2", {}),
        ("low rank", "pp=2,sharding=2", {"shard_parameters": True}),
        ("around", "pp=2,tp=2", {}),
        ("in place", "sp=2,tp=2", {}),
        ("packed", "sp=2", {}),
        ("packed", "dp=2", {"ddp": True}),
    ],
)
def test_a_model_keeps_its_own_loss(ranks_for, kind, mesh, options):
    expected = uses.loss_and_norm(None, kind)
    for found in ranks_for(mesh).ask(f"uses.loss_and_norm({mesh!r}, {kind!r}, **{options})"):
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.long
def test_columns_and_rows_compile(ranks_for):
    for found in ranks_for("tp=2").ask("uses.compiled_gradients('tp=2')"):
        assert found == pytest.approx(uses.compiled_gradients(None), abs=1e-12)


def test_sharded_parameters_lose_no_gradient_under_autocast(ranks_for):
    ranks = ranks_for("sharding=2")
    whole = ranks.ask("uses.norm_under_autocast('sharding=2')")
    sharded = ranks.ask("uses.norm_under_autocast('sharding=2', shard_parameters=True)")
    assert sharded == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_sequential_that_works_in_place(ranks_for, autocasts):
    call = f"uses.norms_of_a_sequential({{!r}}, {autocasts}, **{{}})".format
    ranks = ranks_for("dp=2")
    whole = ranks.ask(call("dp=2", {}))[0]
    for found in ranks.ask(call("sharding=2", {"shard_parameters": True})):
        assert found == pytest.approx(whole, rel=1e-5)
    for found in ranks.ask(call("pp=2", {"plan": {"*": "layer"}})):
        assert found == pytest.approx(whole, rel=1e-5)


def test_gradients_are_averaged_whichever_part_of_the_model_is_called(ranks_for):
    for found in ranks_for("dp=2").ask("uses.gradients_through_a_part('dp=2')"):
        assert found == pytest.approx(uses.gradients_through_a_part(None), abs=1e-12)


@pytest.mark.parametrize("mesh", ["sharding=2", "dp=2"])
def test_two_models_in_one_backward_pass_keep_their_gradients_apart(ranks_for, mesh):
    for found in ranks_for(mesh).ask(f"uses.two_models({mesh!r})"):
        assert found == pytest.approx(uses.two_models(None), abs=1e-12)


@pytest.mark.parametrize("family, mesh", [("llama", "pp=2,tp=2"), ("mixtral", "pp=2,sp=2")])
def test_a_pipeline_evaluates_and_generates(ranks_for, family, mesh):
    expected, _ = uses.evaluated(None, family)
    for found, with_cache in ranks_for(mesh).ask(f"uses.evaluated({mesh!r}, {family!r})"):
        assert found == pytest.approx(expected, abs=1e-5)
        assert "Pass use_cache=False" in with_cache


def test_a_micro_batch_of_no_weight_adds_nothing_to_any_kind_of_output(ranks_for):
    found = ranks_for("dp=2").ask("uses.gradient_with_nothing_to_score('dp=2')")
    assert found == pytest.approx([1, 1])


def test_a_batch_of_any_class_goes_to_the_device():
    batch = uses.Scores([collections.UserDict(words=torch.ones(2), text="kept")])

    (moved,) = on_device(batch, torch.device("meta")).values

    assert moved["words"].is_meta and moved["text"] == "kept"
    assert not batch.values[0]["words"].is_meta


def test_on_the_meta_device_a_parent_sets_its_children_and_nothing_stays_unset(ranks_for):
    ranks = ranks_for("sharding=2")

    assert ranks.ask("uses.initialised('sharding=2')") == [[[[7], [0], [0, 1, 2]], False]] * 2
    for flaw, message in {"buffer": "mask is on the meta", "attribute": "Make it a buffer"}.items():
        assert all(
            message in error for error in ranks.ask(f"uses.initialised('sharding=2', {flaw!r})")
        )


@pytest.mark.parametrize(
    "kind, prefix", [("classifier", "model."), ("headless", ""), ("around", "inner.model.")]
)
def test_a_language_models_weights_fit_under_another_head(ranks_for, tmp_path, kind, prefix):
    model = Recipe().model(seed=3)
    model.save_pretrained(tmp_path / "weights")

    ranks_for("tp=2").ask(f"uses.with_weights('tp=2', {kind!r}, 'cut')")

    found = load(tmp_path / "cut")["model"]
    for name, values in model.model.state_dict().items():
        np.testing.assert_equal(found[prefix + name], values.numpy())
    assert kind != "classifier" or 0.05 < found["score.weight"].std() < 0.2


@pytest.mark.parametrize(
    "mesh, kind, message",
    [
        ("dp=2", "wrapped layer", "model.layers.1 is inside CheckpointWrapper"),
        ("sp=2", "wrapped experts", "the routers' loss needs the transformers model itself"),
        ("tp=2", "low rank", "LowRank, and the role column needs a plain torch.nn.Linear"),
        ("dp=2", "classifier", "Put labels in the batch"),
        ("tp=2", "old transformers", "needs transformers 4.57 or later, and 4.46.3 is installed"),
        ("pp=2", "save", "only this rank's part"),
        ("tp=2", "save", "only this rank's part"),
        ("dp=2", "inner step", "Call step() of the ShardedOptimizer"),
        ("pp=2", "other stage", ".mlp is on another pipeline stage"),
    ],
)
def test_a_mistake_is_named(ranks_for, mesh, kind, message):
    assert all(
        message in error for error in ranks_for(mesh).ask(f"uses.mistake({mesh!r}, {kind!r})")
    )
