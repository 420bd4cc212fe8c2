"""Groups, random state, first weights and experts."""

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.torch_jobs import cases, models, ranks
from tests.integration.torch_jobs.training import Recipe, in_one_process


@pytest.mark.long_except("grpc")
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
def test_each_axis_and_combination_has_a_group(ranks_for, backend):
    found = ranks_for("pp=2,tp=2", backend).ask("cases.groups('pp=2,tp=2')")

    sums = {"tp": [0b1100] * 2, "pp": [0b0101] * 2, "pp+tp": [15, 15], "dp": [4, 4], "": [15, 15]}
    assert found[2] == [sums, 0b0101, 0, None]
    assert found[1][1:] == [0b1010, None, 3]


def test_dropout_and_augmentation_are_the_same_on_any_number_of_data_ranks(ranks_for):
    (two, untouched), _ = ranks_for("dp=2").ask("cases.with_dropout('dp=2')")
    four, also_untouched = ranks_for("dp=4").ask("cases.with_dropout('sharding=4', loaders=2)")[0]

    assert four == pytest.approx(two, abs=1e-12)
    assert untouched and also_untouched


def test_dropout_differs_over_tp_only_where_activations_are_sharded(ranks_for):
    one, other = ranks_for("tp=2").ask("cases.dropout_masks('tp=2')")

    assert one["outer"] == other["outer"]
    assert len({*one["inner"], *other["inner"], *one["outer"]}) == 9


@pytest.mark.parametrize("mesh", ["sp=2", "pp=2"])
def test_no_two_parts_of_a_sequence_or_stages_share_a_mask(ranks_for, mesh):
    masks = [
        mask
        for found in ranks_for(mesh).ask(f"cases.dropout_masks({mesh!r})")
        for mask in found["inner"]
    ]
    assert len(set(masks)) == len(masks) >= 3


def test_recomputed_activations_have_the_same_dropout(ranks_for):
    for plain, recomputed in ranks_for("tp=2").ask("cases.recomputed_gradients_agree('tp=2')"):
        assert recomputed == pytest.approx(plain, rel=1e-6)


def test_every_rank_counts_all_micro_batches_and_no_padding(ranks_for):
    assert ranks_for("dp=2").ask("cases.batches_counted('dp=2')") == [[3, True], [3, True]]
    assert ranks_for("dp=4").ask("cases.batches_counted('dp=4')")[3] == [3, True]


def test_a_stage_keeps_only_the_activations_that_1f1b_needs(ranks_for):
    first, last = ranks_for("pp=2").ask("cases.most_activations_alive('pp=2')")
    assert first <= 3 and last <= 2


@pytest.mark.parametrize("family", ["llama", "own"])
def test_weights_made_from_the_meta_device_do_not_depend_on_the_mesh(ranks_for, tmp_path, family):
    whole = ranks_for("dp=2").ask(f"cases.from_meta('dp=2', {family!r}, 'whole')")
    call = f"cases.from_meta('sharding=2,tp=2', {family!r}, 'sharded', shard_parameters=True)"
    sharded = ranks_for("dp=4").ask(call)
    staged = ranks_for("dp=4").ask(f"cases.from_meta('pp=2,tp=2', {family!r}, 'staged')")

    expected = load(tmp_path / "whole")["model"]
    built = Recipe(family).model().state_dict()
    for name in ("sharded", "staged"):
        np.testing.assert_equal(dict(load(tmp_path / name)["model"]), dict(expected))
    for name, values in expected.items():
        assert values.size < 500 or values.std() == pytest.approx(
            float(built[name].std()), rel=0.15
        )
    assert len({weight.tobytes() for weight in expected.values() if weight.ndim > 1}) >= 12
    assert all(
        share < 0.6 and loss == pytest.approx(whole[0][1], abs=1e-5)
        for share, loss in sharded + staged
    )


@pytest.mark.long_except("mixtral-sharding=2,tp=2,ep=2", "llama-pp=2,sharding=2")
@pytest.mark.parametrize(
    "family, mesh",
    [
        ("llama", "pp=2,sharding=2"),
        ("mixtral", "sharding=2,tp=2,ep=2"),
        ("qwen2_moe", "sharding=4,ep=2"),
    ],
)
def test_a_meta_model_takes_its_pieces_from_hugging_face_weights(ranks_for, tmp_path, family, mesh):
    model = Recipe(family).model()
    model.save_pretrained(tmp_path / "weights", max_shard_size="30KB")

    call = f"cases.from_meta({mesh!r}, {family!r}, 'end', weights='weights', shard_parameters=True)"
    found = ranks_for(mesh).ask(call)

    expected = {name: values.numpy() for name, values in model.state_dict().items()}
    np.testing.assert_equal(dict(load(tmp_path / "end")["model"]), expected)
    loss = in_one_process(Recipe(family, steps=1))["losses"][0]
    assert all(share < 0.35 and own == pytest.approx(loss, abs=1e-5) for share, own in found)


def test_called_directly_a_sharded_model_gives_whole_logits(ranks_for):
    for logits in ranks_for("sp=2,tp=2").ask("cases.logits_of('sp=2,tp=2')"):
        assert len(logits) == 7 * models.VOCABULARY
        assert logits == pytest.approx(cases.logits_of(None), abs=1e-5)


@pytest.mark.parametrize("mesh", ["dp=2", "dp=2,ep=2"])
def test_a_full_expert_turns_the_later_tokens_away(ranks_for, mesh):
    for capacity, outputs in {
        None: [1001, 1010, 1100, 1001],
        1: [1001, 1010, 100, 1],
        0.1: [1001, 10, 100, 0],
    }.items():
        assert (
            ranks_for(mesh).ask(f"cases.experts_with_capacity({mesh!r}, {capacity})")
            == [outputs] * 2
        )


@pytest.mark.parametrize(
    "mesh, model, options, message",
    [
        ("tp=4", "Recipe()", {}, "tp=4 does not divide the 2 key-value heads. Use tp=1 or 2."),
        ("pp=4", "Recipe()", {}, "the model has 2 layers. Use pp=2 or less."),
        (
            "sp=4",
            "Recipe(settings={'num_attention_heads': 2})",
            {},
            "2 attention heads. Use sp=1 or 2.",
        ),
        ("ep=4", "Recipe('mixtral', {'num_local_experts': 6})", {}, "Use ep=1, 2, 3 or 6."),
        ("ep=4", "Recipe()", {}, "ep=4 needs a module with the role experts"),
        ("tp=4", "Recipe('own')", {}, "give elastic.parallelize a plan"),
        ("tp=4", "Recipe('own')", {"plan": {"block.*": "layer"}}, "'block.*' matches no module"),
        ("tp=4", "Recipe('own')", {"plan": {"head": "colwise"}}, "role 'colwise'. Use embedding,"),
        ("tp=4", "Recipe('own')", {"plan": {"words": "column"}}, "needs a plain torch.nn.Linear"),
        ("tp=4", "Recipe('own')", {"plan": {"*.*.qkv": "column"}}, "the plan needs both roles"),
        (
            "tp=4",
            "Recipe()",
            {"plan": {"lm_head": "head"}},
            "lm_head.weight is tied to model.embed",
        ),
        ("dp=4", "Recipe()", {"weights": "absent"}, "absent does not exist"),
        (
            "dp=4",
            "Recipe('own', {'layers': 1 + int(os.environ['RANK']) // 3})",
            {},
            "ranks 0 and 3 have built different",
        ),
    ],
)
def test_what_does_not_fit_is_refused_on_every_rank(ranks_for, mesh, model, options, message):
    call = (
        f"cases.refusal(elastic.parallelize, {model}.model(), job_on({mesh!r}).mesh, **{options})"
    )
    assert all(message in refusal for refusal in ranks_for(mesh).ask(call))


def test_weights_of_another_model_are_refused(ranks_for, tmp_path):
    Recipe().model().save_pretrained(tmp_path / "weights")
    call = "cases.refusal(elastic.parallelize, {}.model(), job_on('tp=2').mesh, weights='weights')"
    for settings, message in [
        ({"num_hidden_layers": 3}, "weights lacks model.layers.2.self_attn.q_proj.weight"),
        ({"hidden_size": 64}, "has shape [61, 64] in the model and [61, 32] in weights"),
    ]:
        assert message in ranks_for("tp=2").ask(call.format(Recipe(settings=settings)))[0]


def test_a_model_that_is_not_sharded_or_only_a_stage_says_so(ranks_for):
    two = ranks_for("pp=2")
    two.run("staged = state_on('pp=2', Recipe())['model']")

    assert (
        "Use step.forward_backward" in two.ask("cases.refusal(staged, torch.ones(1, 2).long())")[0]
    )
    call = "cases.refusal(next(steps_of(Recipe())).forward_backward, Recipe().model())"
    assert "Pass it through elastic.parallelize" in two.ask(call)[0]


def test_a_path_from_the_batch_needs_nothing_of_an_earlier_stage(ranks_for):
    first, second = ranks_for("pp=2").ask("cases.with_a_path_around_the_layers('pp=2', depth=2)")

    assert first + second == pytest.approx(cases.with_a_path_around_the_layers(None, depth=2))


def test_a_path_around_the_layers_is_found_at_the_first_step(cluster):
    job = ranks.start(cluster, 2, "grpc")
    job.run("cases.with_a_path_around_the_layers('pp=2', depth=4)")
    assert job.node.wait() != 0
    assert "uses something from an earlier stage" in job.node.stderr
