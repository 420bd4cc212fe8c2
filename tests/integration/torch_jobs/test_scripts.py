"""A script that uses a sharded model in an unusual way gets one process's losses, or a refusal."""

import pytest

from tests.integration.torch_jobs import ranks as rank_jobs
from tests.integration.torch_jobs import scripts

SHARDED = {"shard_parameters": True}


@pytest.fixture
def ranks_with_scripts(ranks_for):
    def find(mesh):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import scripts")
        return ranks

    return find


@pytest.fixture
def outcome(ranks_with_scripts):
    def ask(mesh, script, options):
        return ranks_with_scripts(mesh).ask(f"scripts.outcome({mesh!r}, *{script}, **{options})")

    return ask


def case(mesh, name, *arguments, options=None, says=None):
    # Four ranks take several times as long as two.
    is_long = "," in mesh and name not in ("module_hooks", "with_role", "post_accumulate_hooks")
    marks = [pytest.mark.long] if is_long else []
    label = "-".join(map(str, [name, *arguments, mesh, *(options or ())]))
    expected = () if says is None else (says,)
    return pytest.param(mesh, (name, *arguments), options or {}, *expected, id=label, marks=marks)


RIGHT = [
    *(
        case(mesh, "gradient_hooks", when, options=options)
        for when in ("before", "after")
        for mesh, options in [
            ("tp=2", {}),
            ("ep=2", {}),
            ("sharding=2", SHARDED),
            ("sharding=2,tp=2,ep=2", SHARDED),
            ("pp=2,sp=2", {}),
        ]
    ),
    case("tp=2", "normalising_hooks"),
    case("sp=2", "normalising_hooks", "experts"),
    case("pp=2", "normalising_hooks"),
    case("pp=2", "hook_on_a_tie", "halves"),
    case("tp=2", "post_accumulate_hooks"),
    case("sharding=2,tp=2", "post_accumulate_hooks", options=SHARDED),
    case("sharding=2,tp=2", "attribute_read_in_forward", options=SHARDED),
    case("tp=2", "computed_weights"),
    case("sharding=2,tp=2", "computed_weights", options=SHARDED),
    case("sharding=2", "pruned_embedding", options=SHARDED),
    case("sharding=2,tp=2", "tie", False, options=SHARDED),
    case("pp=2", "early_optimizer"),
    case("pp=2,tp=2", "module_hooks"),
    case("sharding=2,sp=2", "module_hooks", options=SHARDED),
    *(case(mesh, "gradient_penalty") for mesh in ("tp=2", "sp=2", "ep=2")),
    case("sharding=2,sp=2", "gradient_penalty", False, options=SHARDED),
    case("tp=2", "missing_headwise", "frozen"),
    case("tp=2", "batch_statistics"),
    case("pp=2", "statistics_outside_the_layers"),
    case("tp=2", "balancing_loss"),
    case("tp=2", "late_balancing_loss", False),
    case("tp=2", "always_random", True),
    *(case(mesh, "wrapped_forwards", True) for mesh in ("tp=2", "ep=2")),
    case("tp=2", "failing_unsharded", options={"check_plan": False}),
    case("tp=2", "counters"),
    case("pp=2", "notes_between_layers", False),
    case("pp=2", "notes_between_layers", False, True),
    case("tp=2,sp=2", "adapters"),
    case("tp=2", "layers_that_are_open"),
    case("tp=2", "shape_read_from_a_weight"),
    case("tp=2", "evaluated_encoder_layer"),
    case("tp=2", "checkpointed_whole"),
    case("sharding=2", "branches", False, options=SHARDED),
]
# These models compute their norms and their softmax in float32.
RIGHT_IN_TRANSFORMERS = [
    case("sp=2", "recorded", "hidden_states", 1),
    case("pp=2", "recorded", "hidden_states", 2),
    case("sp=2,tp=2", "recorded", "attentions", 0),
    case("sp=2,tp=2", "recorded", "router_logits", 0),
    case("tp=2", "other_family", "gpt2"),
    case("tp=2", "other_family", "gemma2"),
]
HEADWISE = "so give blocks.0.gain the role headwise"
REFUSED = [
    case("ep=2", "normalising_hooks", says="experts.weight is not linear"),
    case("sp=2", "normalising_hooks", says="experts.weight is not linear"),
    case("pp=2", "hook_on_a_tie", "clamps", says="several stages use it"),
    case("tp=2", "pruned_embedding", says="words computes its weight"),
    case("tp=2", "tie", True, says="two parameters on the same memory"),
    case("tp=2", "early_optimizer", says="Make the optimizer, and any other list"),
    case("sharding=2", "early_optimizer", options=SHARDED, says="has replaced words.weight"),
    case("sp=2", "gradient_hooks", "after", options={"expert_capacity": 1}, says="rank's tokens"),
    case("tp=2", "with_role", "blocks.*.up", "column", says="likely needs the role column:2"),
    case("pp=2,tp=2", "with_role", "blocks.*.up", "column", says="blocks.0.down gives another"),
    case("tp=2", "with_role", "blocks.*.router", "headwise", says="take the role headwise from"),
    case("sharding=2,tp=2", "missing_headwise", "trained", options=SHARDED, says=HEADWISE),
    *(
        case("tp=2", "missing_headwise", kind, says=HEADWISE)
        for kind in ("behind zeros", "behind dropout", "thawed")
    ),
    case("pp=2,tp=2", "hook_across_features", says="blocks.1.down gives another result"),
    case("tp=2", "fixed_size", says="blocks.1.gain runs unsharded, but raises RuntimeError"),
    case("tp=2", "changed_llama", says="model.layers.1.mlp.down_proj gives another result"),
    case("tp=2", "hook_on_sharded_logits", says="the model gives another result"),
    case("sp=2", "batch_statistics", says="blocks.1.after gives another result"),
    case("ep=2", "experts_that_normalise", says="blocks.0.experts gives another result"),
    case("sp=2", "balancing_loss", says=".balance, which this rank computes from only its own"),
    case("pp=2", "balancing_loss", says="of the last stage's layers only"),
    case("sp=2", "late_balancing_loss", False, says="which this rank computes from only its own"),
    case("pp=2", "late_balancing_loss", False, says="of the last stage's layers only"),
    case("sp=2", "late_balancing_loss", True, says="It left none there when the plan was"),
    case("pp=2", "late_balancing_loss", True, says="It left none there when the plan was"),
    case("pp=2", "notes_between_layers", True, says="blocks.1 reads a tensor that a layer of"),
    case("pp=2", "notes_between_layers", True, True, says="blocks.1 reads a tensor that a layer"),
    case("tp=2", "always_random", False, says=HEADWISE),
    case("tp=2", "wrapped_forwards", False, says=HEADWISE),
    case("tp=2", "failing_unsharded", says="pass check_plan=False"),
    case("tp=2", "captured_features", says="the loss uses the tensor in <lambda>.seen"),
    case("sharding=2", "gradient_penalty", options=SHARDED, says="create_graph=True cannot go"),
    case("sharding=2", "branches", True, options=SHARDED, says="runs 0.left while another runs"),
]


@pytest.mark.parametrize("mesh, script, options", RIGHT + RIGHT_IN_TRANSFORMERS)
def test_it_gives_one_processs_losses(outcome, mesh, script, options):
    expected = scripts.outcome(None, *script)
    tolerance = 1e-4 if script[0] in ("recorded", "other_family") else 1e-10

    for found in outcome(mesh, script, options):
        assert found == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("mesh, script, options, message", REFUSED)
def test_it_is_refused_on_every_rank(outcome, mesh, script, options, message):
    first, *others = outcome(mesh, script, options)

    assert message in first
    assert all(other == first for other in others)


@pytest.mark.long
def test_a_hook_that_only_rank_0_has_makes_nobody_wait_for_good(outcome):
    for found in outcome("tp=2", ("hook_on_rank_0",), {}):
        assert found == pytest.approx(scripts.outcome(None, "hook_on_rank_0"), rel=1e-10)


@pytest.mark.parametrize(
    "mesh, use",
    [
        ("tp=2", "backward"),
        ("tp=2", "inference"),
        ("pp=2,tp=2", "evaluate"),
        ("pp=2,tp=2", "inference"),
    ],
)
def test_a_wrong_plan_is_refused_however_the_model_is_first_called(ranks_with_scripts, mesh, use):
    ranks = ranks_with_scripts(mesh)

    for found in ranks.ask(f"scripts.first_use({mesh!r}, {use!r})"):
        assert "likely needs the role column:2" in found


@pytest.mark.long
def test_a_gradient_penalty_ends_a_pipeline_with_a_refusal(cluster):
    job = rank_jobs.start(cluster, 2, "grpc")
    job.run("from tests.integration.torch_jobs import scripts")

    job.run("sys.exit(scripts.outcome('pp=2', 'gradient_penalty'))")

    assert job.node.wait() != 0
    assert "the model runs its layers twice" in job.node.stderr


@pytest.mark.long_except("sp=2,tp=2-qwen3-bfloat16")
@pytest.mark.parametrize(
    "mesh, family, technique",
    [
        ("sp=2,tp=2", "qwen3", "bfloat16"),
        ("tp=2", "llama", "lora"),
        ("pp=2,sp=2", "qwen2_moe", "autocast"),
        ("sharding=2,tp=2,ep=2", "mixtral", "bfloat16"),
        ("pp=2,ep=2", "qwen3_moe", "recomputation"),
        ("pp=2,tp=2", "mistral", "dropout"),
        ("sharding=2,sp=2", "llama", "recomputation"),
        ("tp=2", "llama", "compile"),
        ("pp=2", "llama", "compile"),
    ],
)
def test_a_right_plan_is_checked_whole_and_passes(ranks_with_scripts, mesh, family, technique):
    ranks = ranks_with_scripts(mesh)
    arguments = f"{mesh!r}, {family!r}, {technique!r}, shard_parameters={'sharding' in mesh}"

    for warnings in ranks.ask(f"scripts.warnings_of_a_right_plan({arguments})"):
        assert warnings == []


def test_hooks_outlive_the_meta_device(ranks_with_scripts):
    ranks = ranks_with_scripts("dp=2")

    assert ranks.ask("scripts.gradient_on_the_meta_device('dp=2')") == [[[0, 0, 0, 1], [True]]] * 2


def test_an_earlier_stages_hidden_states_keep_their_places_and_refuse_to_be_used(
    ranks_with_scripts,
):
    ranks = ranks_with_scripts("pp=2")

    for length, refusals in ranks.ask("scripts.use_of_an_earlier_stages_hidden_states('pp=2')"):
        assert length == 3
        assert all("of the last stage's layers only" in refusal for refusal in refusals)


@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_ranks_that_share_a_model_cannot_call_it_on_different_inputs(ranks_with_scripts, mesh):
    for on_equal, on_own in ranks_with_scripts(mesh).ask(f"scripts.call_on_own_inputs({mesh!r})"):
        assert on_equal is None
        assert "Divide the data by job.mesh.data_rank" in on_own


def test_a_rank_whose_text_has_ended_still_serves_its_experts(ranks_with_scripts):
    found = ranks_with_scripts("ep=2").ask("scripts.generated('ep=2')")

    assert found == [scripts.generated(None, rank) for rank in range(2)]


@pytest.mark.parametrize("how", ["nn.init", "a row of data", "replacement", "cast"])
def test_a_change_to_a_transformers_model_on_the_meta_device_is_refused(ranks_with_scripts, how):
    for found in ranks_with_scripts("dp=2").ask(
        f"scripts.changed_after_post_init('dp=2', {how!r})"
    ):
        assert found is None if how == "cast" else "up_proj.weight is on the meta device" in found


@pytest.mark.parametrize("how", scripts.INITIALISATIONS)
def test_first_weights_that_the_meta_device_would_lose_are_refused(ranks_with_scripts, how):
    for found in ranks_with_scripts("dp=2").ask(f"scripts.initialised_in_init('dp=2', {how!r})"):
        if how == "cast":
            assert found == [[3, 3], [3, 3]]
        else:
            assert "1.weight is on the meta device, and what the model's __init__" in found
