"""Evaluation, random state, the schedule, first weights, experts and refusals."""

import numpy as np
import paddle
import pytest

from elastic.checkpoint import load
from tests.integration.paddle_jobs.parallel import cases, models, ranks
from tests.integration.paddle_jobs.parallel.training import Recipe


@pytest.mark.parametrize("mesh", ["tp=2,sp=2", "pp=2,tp=2", "dp=2,pp=2,ep=2"])
def test_called_directly_a_sharded_model_gives_every_rank_its_whole_output(ranks_for, mesh):
    recipe = Recipe(settings={"num_experts": 4})
    expected = cases.evaluated(None, recipe)

    assert len(expected) == 1 + 7 * models.VOCABULARY
    for found in ranks_for(mesh).ask(f"cases.evaluated({mesh!r}, {recipe!r})"):
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["dp=2,tp=2,ep=2", "tp=2,sp=2"])
def test_the_scripts_own_loop_and_a_checkpoint_of_a_copy(ranks_for, tmp_path, mesh):
    ranks_for(mesh).ask(f"cases.with_its_own_loop({mesh!r}, 'copy')")

    found = load(tmp_path / "copy")["model"]
    for name, expected in cases.with_its_own_loop(None, None).items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-9, err_msg=name)


def test_the_role_loss_keeps_the_logits_sharded(ranks_for):
    found = ranks_for("tp=2,sp=2").ask("cases.widths_of_logits('tp=2,sp=2', 'own')")

    length = found[0][0]
    first = length - length // 2
    second = length // 2
    assert [result[1:] for result in found] == [
        [first, 31],
        [first, 30],
        [second, 31],
        [second, 30],
    ]


def test_dropout_differs_over_tp_only_where_activations_are_sharded(ranks_for):
    found = ranks_for("tp=4").ask("cases.dropout_masks('tp=4')")

    assert all(result["outer"] == found[0]["outer"] for result in found)
    assert (
        len({mask for result in found for mask in result["inner"] + result["outer"]}) == 4 * 3 + 3
    )


def test_no_two_parts_of_a_sequence_or_stages_share_a_mask(ranks_for):
    found = ranks_for("pp=2,sp=2").ask("cases.dropout_masks('pp=2,sp=2')")
    assert (
        len({mask for result in found for mask in result["inner"] + result["outer"]}) == 2 * 2 * 3
    )


@pytest.mark.long
def test_recomputed_activations_have_the_same_dropout(ranks_for):
    call = "[cases.norm_with_dropout('tp=4', flag) for flag in (None, True, False)]"
    plain, *recomputed = ranks_for("tp=4").ask(call)[0]
    assert recomputed == pytest.approx([plain] * 2, rel=1e-5)


def test_a_stage_is_only_as_far_ahead_as_1f1b_needs(ranks_for):
    found = ranks_for("pp=4").ask("cases.order_of_passes('pp=4')")
    assert found == ["FFFFBFBBBB", "FFFBFBFBBB", "FFBFBFBFBB", "FBFBFBFBFB"]


@pytest.mark.long
@pytest.mark.parametrize("family", ["llama", "own"])
def test_lazy_weights_do_not_depend_on_the_mesh(ranks_for, tmp_path, family):
    recipe = Recipe(family, {"num_experts": 4} if family == "llama" else {})
    shares = {
        mesh: ranks_for(mesh).ask(f"cases.built_lazily({mesh!r}, {recipe!r}, {mesh!r})")
        for mesh in ("dp=4", "pp=2,tp=2", "dp=2,tp=2,ep=2")
    }

    expected = dict(load(tmp_path / "dp=4")["model"])
    built = recipe.model().state_dict()
    assert shares.pop("dp=4") == [1] * 4
    for mesh, held in shares.items():
        np.testing.assert_equal(dict(load(tmp_path / mesh)["model"]), expected)
        assert max(held) < 0.55
    matrices = {name: array for name, array in expected.items() if array.size > 500}
    assert len({matrix.tobytes() for matrix in matrices.values()}) == len(matrices) > 10
    for name, values in matrices.items():
        assert values.std() == pytest.approx(built[name].numpy().std(), rel=0.15)


def test_a_lazy_model_takes_its_pieces_from_paddles_own_file(ranks_for, tmp_path):
    settings = {"num_experts": 4, "tie_word_embeddings": True}
    mesh = "dp=2,tp=2,ep=2"
    saved = Recipe(settings=settings).model(seed=5).state_dict()
    paddle.save(saved, str(tmp_path / "model.pdparams"))

    recipe = Recipe(settings=settings, dtype="float64")
    ranks_for(mesh).ask(
        f"cases.built_lazily({mesh!r}, {recipe!r}, 'sharded', weights='model.pdparams')"
    )

    found = dict(load(tmp_path / "sharded")["model"])
    np.testing.assert_equal(found, {name: tensor.numpy() for name, tensor in saved.items()})
    assert {array.dtype.name for array in found.values()} == {"float64"}


def test_weights_of_another_model_are_refused(ranks_for, tmp_path):
    paddle.save(Recipe().model().state_dict(), str(tmp_path / "a.pdparams"))
    call = "cases.refusal(state_on, 'dp=2,tp=2', {!r}, weights='a.pdparams')"
    for settings, message in [
        ({"num_hidden_layers": 3}, "a.pdparams lacks llama.layers.2.self_attn.q_proj.weight"),
        ({"hidden_size": 64}, "has shape [61, 64] in the model and [61, 32] in a.pdparams"),
    ]:
        assert message in ranks_for("dp=4").ask(call.format(Recipe(settings=settings)))[0]


@pytest.mark.parametrize("mesh", ["dp=4", "dp=4,ep=2"])
def test_a_full_expert_turns_the_later_tokens_away(ranks_for, mesh):
    for capacity, outputs in {
        None: [1001, 1010, 1100, 1001],
        1: [1001, 1010, 100, 1],
        0.1: [1001, 10, 100, 0],
    }.items():
        found = ranks_for(mesh).ask(f"cases.experts_with_capacity({mesh!r}, {capacity})")
        assert found == [outputs] * 4


def test_a_rank_that_gets_no_tokens_still_hands_gradients_on(ranks_for):
    expected, _ = ranks_for("dp=4").ask("cases.experts_that_nobody_chose('dp=4')")[0]
    found = ranks_for("dp=4").ask("cases.experts_that_nobody_chose('dp=4,ep=4')")

    assert any(expected)
    assert [gradient for gradient, _ in found] == [pytest.approx(expected, abs=1e-6)] * 4
    assert [used for _, used in found] == [["0"], [], [], []]


LLAMA = "models.llama()"
OWN = "models.Own()"
MIXTURE = "models.llama(num_experts=4)"
FIRST = "llama.layers.0"
ATTENDS = {"blocks.*": "layer", "blocks.*.attention": "attention"}


def changed(model, name, value):
    return f"cases.changed({model}, {name!r}, {value})"


REFUSED = [
    ("tp=4", LLAMA, {}, "tp=4 does not divide the 2 key-value heads. Use tp=1 or 2."),
    ("pp=4", LLAMA, {}, "the model has 2 layers. Use pp=2 or less."),
    ("sp=4", "models.llama(num_attention_heads=2)", {}, "2 attention heads. Use sp=1 or 2."),
    ("ep=4", "models.llama(num_experts=6)", {}, "Use ep=1, 2, 3 or 6."),
    ("ep=4", LLAMA, {}, "ep=4 needs a module with the role experts"),
    ("tp=4", OWN, {}, "Only models with the names of PaddleNLP's LLaMA need none."),
    ("tp=4", OWN, {"plan": {"block.*": "layer"}}, "'block.*' matches no module"),
    ("tp=4", OWN, {"plan": {"head": "router"}}, "role 'router'. Use embedding,"),
    ("tp=4", OWN, {"plan": {"words": "column"}}, "needs a plain paddle.nn.Linear"),
    ("tp=4", OWN, {"plan": {"*.*.*.qkv": "column"}}, "the plan needs both roles"),
    ("tp=4", OWN, {"plan": {"norm": "head"}}, "it must have one matrix"),
    ("sp=4", OWN, {"plan": ATTENDS}, "its projections need the roles column and row"),
    ("ep=4", OWN, {"plan": {"blocks": "experts"}}, "needs a forward(states, chosen, weights)"),
    ("ep=4", OWN, {"plan": {"blocks.0": "experts"}}, "must be a LayerList of them, or hold"),
    ("sp=4", "models.Own(repeats=2)", {"plan": models.OWN_PLAN}, "serves as several layers"),
    ("dp=4", LLAMA, {"weights": "absent"}, "absent does not exist"),
    ("dp=4", LLAMA, {"shard_parameters": True}, "shard_parameters is for PyTorch only"),
    ("dp=4", LLAMA, {"expert_capacity": 1}, "expert_capacity needs a model with experts"),
    ("dp=4", MIXTURE, {"expert_capacity": "2"}, "expert_capacity cannot be '2'"),
    ("dp=4", "state_on('dp=4', Recipe())['model']", {}, "on the mesh already"),
    ("dp=4", changed(OWN, "gain.is_distributed", True), {}, "gain is distributed already"),
    ("dp=4", "models.Own(1 + int(os.environ['RANK']) // 3)", {}, "ranks 0 and 3 have built"),
    (
        "tp=4",
        "models.llama(tie_word_embeddings=True)",
        {"plan": {"lm_head": "head"}},
        "lm_head.weight is tied to llama.embed_tokens.weight",
    ),
    (
        "dp=2,tp=2",
        changed(LLAMA, f"{FIRST}.self_attn.q_norm", "paddle.nn.LayerNorm(32)"),
        {},
        "give elastic.parallelize a plan",
    ),
    (
        "sp=4",
        changed(OWN, "blocks.1.attention.num_heads", 2),
        {"plan": models.OWN_PLAN},
        "sp=4 does not divide the heads of blocks.1.attention. Use sp=1 or 2.",
    ),
    (
        "tp=4",
        changed(OWN, "criterion.label_smoothing", 0.1),
        {"plan": models.OWN_PLAN},
        "with no setting but ignore_index",
    ),
    (
        "ep=4",
        changed(
            f"(it := {MIXTURE})", f"{FIRST}.mlp.experts.1", "it.llama.layers[0].mlp.experts[0]"
        ),
        {},
        "shares a parameter with an expert of another rank",
    ),
]


@pytest.mark.parametrize(
    "mesh, model, options, message", REFUSED, ids=[case[3] for case in REFUSED]
)
def test_what_does_not_fit_is_refused_on_every_rank(ranks_for, mesh, model, options, message):
    call = f"cases.refusal(elastic.parallelize, {model}, job_on({mesh!r}).mesh, **{options})"
    for refusal in ranks_for(mesh).ask(call):
        assert message in refusal


def test_a_stage_says_what_it_cannot_do(ranks_for):
    job = ranks_for("dp=4")
    job.run("staged = state_on('dp=2,pp=2', Recipe())['model']")
    job.run("words = paddle.to_tensor(cases.WORDS)")

    assert "under paddle.no_grad()" in job.ask("cases.refusal(staged, words)")[0]
    assert "only the whole model" in job.ask("cases.refusal(staged.llama, words)", [1])[0]
    assert job.ask("hasattr(staged.lm_head, 'weight')") == [False, True] * 2


def test_a_sequence_shorter_than_sp_is_refused(ranks_for):
    call = "cases.refusal(state_on('sp=4', Recipe())['model'], paddle.to_tensor([[1, 2, 3]]))"
    assert all("Pad the sequences to 4 or more" in error for error in ranks_for("sp=4").ask(call))


@pytest.mark.long
def test_a_path_around_the_layers_is_found_at_the_first_step(cluster):
    job = ranks.start(cluster, 2, "grpc")
    job.run("cases.with_a_path_around_the_layers('pp=2')")
    assert job.node.wait() != 0
    assert "uses something from an earlier stage" in job.node.stderr
