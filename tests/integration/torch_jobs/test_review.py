"""Parameters outside the model, and models that change their own weights, against one process."""

import pytest
import torch

from elastic.frameworks.torch.review import operations
from tests.integration.torch_jobs import reviewed

# CI has the differential test for these kinds, and these in their turn.
pytestmark = pytest.mark.long


@pytest.fixture
def on(ranks_for):
    """Each rank's result of a script."""

    def run(mesh, script, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import reviewed")
        return ranks.ask(f"reviewed.{script.__name__}({mesh!r}, **{options})")

    return run


def assert_equal(found, expected):
    assert isinstance(found, dict), found
    for name, values in found.items():
        assert values == pytest.approx(expected[name], abs=1e-11), name


def assert_is_one_process(on, mesh, script, **options):
    expected = script(None, **options)
    results = on(mesh, script, **options)
    for found in results:
        assert_equal(found, expected)
    assert {name for found in results for name in found} == expected.keys()


def assert_refused(results, *words):
    for message in results:
        assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {"global_batch": 6}),
        ("dp=2", {"own_backward": True}),
        ("sharding=2", {"sharded": True}),
        ("sharding=2", {"sharded": True, "own_backward": True}),
        ("sharding=2", {"shard_parameters": True}),
        ("pp=2", {}),
        ("tp=2", {}),
        ("sp=2", {}),
        ("sp=2", {"own_backward": True}),
        pytest.param("dp=2,pp=2", {}, marks=pytest.mark.long),
    ],
)
def test_parameters_outside_the_model_train_as_in_one_process(on, mesh, options):
    assert_is_one_process(on, mesh, reviewed.everything_outside, **options)


@pytest.mark.parametrize(
    ("mesh", "script", "options"),
    [
        ("dp=2", reviewed.scaled, {}),
        ("tp=2", reviewed.made_in_the_loop, {}),
        ("sp=2", reviewed.made_in_the_loop, {}),
        ("pp=2", reviewed.made_in_the_loop, {}),
        ("dp=2", reviewed.made_in_the_loop, {"own_backward": True}),
        ("dp=2", reviewed.recomputed_criterion, {}),
        ("dp=2", reviewed.sparse_criterion, {}),
        ("dp=2", reviewed.criterion_under_ddp, {}),
        ("dp=2", reviewed.with_nothing_to_score, {}),
        ("dp=2", reviewed.updated_by_hand, {"reduces": True}),
        ("dp=2", reviewed.adversarial, {}),
    ],
)
def test_other_uses_of_an_outside_tensor(on, mesh, script, options):
    assert_is_one_process(on, mesh, script, **options)


@pytest.mark.parametrize("own_backward", [False, True])
def test_other_models_in_the_process_are_left_alone(on, own_backward):
    results = on("dp=2", reviewed.beside_other_models, own_backward=own_backward)

    for rank, (ours, others) in enumerate(results):
        expected, expected_others = reviewed.beside_other_models(None, rank)
        assert_equal(ours, expected)
        assert others == expected_others


@pytest.mark.parametrize("own_backward", [False, True])
def test_a_tensor_that_is_stepped_by_hand_is_refused(on, own_backward):
    results = on("dp=2", reviewed.updated_by_hand, own_backward=own_backward)
    assert_refused(results, "updated it differently", "give it to an optimizer")


@pytest.mark.parametrize(
    ("mesh", "kind", "message"),
    [
        ("dp=2", "one rank's optimizer", "cannot tell which of their tensors are its copies"),
        ("dp=2", "unseeded", "Seed all ranks alike"),
        ("tp=2", "between column and row", "the role headwise"),
    ],
)
def test_an_outside_parameter_that_cannot_be_right_is_refused(on, mesh, kind, message):
    assert_refused(on(mesh, reviewed.outside_mistake, kind=kind), message)


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {}),
        ("dp=2", {"own_backward": True}),
        ("dp=2", {"stream": True, "global_batch": 2}),
        ("sharding=2", {"sharded": True, "global_batch": 6}),
        ("pp=2", {}),
    ],
)
def test_max_norm_renormalises_the_rows_of_all_ranks(on, mesh, options):
    assert_is_one_process(on, mesh, reviewed.renormalised, **options)


def test_max_norm_renormalises_the_rows_of_an_evaluation(on):
    assert_is_one_process(on, "dp=2", reviewed.renormalised_by_evaluation)


@pytest.mark.parametrize("is_tied", [False, True])
def test_max_norm_on_a_table_that_is_also_used_whole_is_refused(on, is_tied):
    results = on("dp=2", reviewed.table_used_whole, is_tied=is_tied)
    assert_refused(results, "words.weight", "also used whole")


@pytest.mark.parametrize(
    ("mesh", "change", "options"),
    [
        *[("dp=2", change, {}) for change in ("clamp", "clamp data", "assign", "normalise")],
        ("sharding=2", "clamp data", {"sharded": True}),
        ("pp=2", "clamp data", {}),
        ("tp=2", "clamp data", {}),
        ("dp=2", "clamp data", {"own_backward": True}),
        ("tp=2", "clamp data", {"own_backward": True}),
    ],
)
def test_a_change_that_the_mesh_cannot_affect_is_kept(on, mesh, change, options):
    assert_is_one_process(on, mesh, reviewed.changing_itself, change=change, **options)


@pytest.mark.parametrize(
    ("mesh", "change", "options", "message"),
    [
        ("dp=2", "decay data", {"global_batch": 4}, "changes again in every forward pass"),
        ("dp=2", "decay", {"first_step": 4}, "changes again in every forward pass"),
        ("dp=2", "decay data", {"first_step": 4}, "changes again in every forward pass"),
        ("dp=2", "decay data", {"own_backward": True}, "changes again in every forward pass"),
        ("sharding=2", "clamp data", {"shard_parameters": True, "first_step": 4}, "temporary copy"),
        ("tp=2", "decay data", {"own_backward": True}, "changes again in every forward pass"),
        ("pp=2", "decay data", {}, "changes again in every forward pass"),
        ("dp=2", "average", {"first_step": 4}, "no longer the same on all ranks"),
        ("dp=2", "average", {"own_backward": True}, "no longer the same on all ranks"),
        ("sharding=2", "average", {"sharded": True}, "no longer the same on all ranks"),
        ("sharding=2", "clamp data", {"shard_parameters": True}, "only a temporary copy"),
        ("sharding=2", "clamp", {"shard_parameters": True, "first_step": 4}, "temporary copy"),
        ("tp=2", "assign", {}, "has no effect on a parameter that is sharded"),
    ],
)
def test_a_change_that_depends_on_the_mesh_is_refused(on, mesh, change, options, message):
    results = on(mesh, reviewed.changing_itself, change=change, **options)
    assert_refused(results, "blocks.0.up.weight", message)


def test_a_trusted_constraint_does_not_hide_a_later_change(on):
    assert_refused(on("dp=2", reviewed.decaying_behind_a_constraint), "head.weight changes again")


@pytest.mark.parametrize(
    ("mesh", "use", "options", "message"),
    [
        ("dp=2", "decay", {}, "they change head.bias"),
        ("dp=2", "decay", {"in_buffer": True, "own_backward": True}, "they change head.bias"),
        ("sharding=2", "decay", {"shard_parameters": True}, "only a temporary copy"),
        ("dp=2", "now and then", {}, "they change head.bias"),
        ("dp=2", "output", {"in_buffer": True}, "they give another output"),
        ("dp=2", "warm-up", {}, "the attribute head.calls"),
    ],
)
def test_a_count_of_calls_that_matters_later_is_refused_at_once(on, mesh, use, options, message):
    assert_refused(on(mesh, reviewed.counting_calls, use=use, **options), message)


@pytest.mark.parametrize(("mesh", "use"), [("dp=2", "index"), ("pp=2", "warm-up")])
def test_a_count_of_calls_that_the_mesh_cannot_affect_is_kept(on, mesh, use):
    assert_is_one_process(on, mesh, reviewed.counting_calls, use=use)


def test_a_script_may_bypass_the_models_call_unless_a_weight_changes(on):
    assert_is_one_process(on, "dp=2", reviewed.bypassing_the_call)
    results = on("dp=2", reviewed.bypassing_the_call, change=True)
    assert_refused(results, "head.weight changes", "Call model(...)")


def test_a_hook_on_terms_of_a_sparse_gradient_must_be_linear(on):
    assert_is_one_process(on, "sp=2", reviewed.with_a_hook_on_a_sparse_table, is_linear=True)
    results = on("sp=2", reviewed.with_a_hook_on_a_sparse_table, is_linear=False)
    assert_refused(results, "words.weight is not linear")


def test_a_constraint_that_settles_only_to_its_epsilon_is_kept(on):
    expected = reviewed.changing_itself(None, "normalise with an epsilon")

    for found in on("dp=2", reviewed.changing_itself, change="normalise with an epsilon"):
        assert found["head.weight"] == pytest.approx(expected["head.weight"], abs=1e-5)


def test_a_constraint_that_follows_the_weights_use_is_refused(on):
    assert_refused(on("dp=2", reviewed.clamped_after_use), "head.weight after it has used it")


def test_max_norm_under_fsdp_is_refused(on):
    results = on("sharding=2", reviewed.renormalised, shard_parameters=True)
    assert_refused(results, "words.weight", "only a temporary copy")


def test_a_weight_that_one_rank_has_changed_is_refused(on):
    results = on("dp=2", reviewed.changed_on_one_rank, factor=1.001)
    assert_refused(results, "head.bias", "no longer the same on all ranks")


def test_replicas_that_differ_by_rounding_are_made_equal(on):
    first, second = on("dp=2", reviewed.changed_on_one_rank, factor=1 + 1e-15)

    assert first == second
    assert_equal(first, reviewed.changed_on_one_rank(None, 1))


@pytest.mark.parametrize("own_backward", [False, True])
def test_a_buffer_that_feeds_the_next_forward_pass_is_refused(on, own_backward):
    results = on("dp=2", reviewed.with_buffers, kind="maximum", own_backward=own_backward)
    assert_refused(results, "the buffer head.0.maximum", "later outputs depend on it")


def test_a_buffer_that_is_read_only_later_is_refused_then(on):
    assert_refused(on("dp=2", reviewed.with_counter_read_later), "the buffer head.0.calls")
    results = on("dp=2", reviewed.with_counter_read_after_a_warm_up)
    assert_refused(results, "the buffer head.0.calls")


@pytest.mark.parametrize(
    ("mesh", "feeds"),
    [
        ("dp=2", "centre"),
        ("dp=2", "queue"),
        ("dp=2", "calls"),
        ("dp=2", "weight"),
        ("dp=2,pp=2", "centre"),
    ],
)
def test_a_loss_that_depends_on_its_earlier_calls_is_refused(on, mesh, feeds):
    results = on(mesh, reviewed.with_a_loss_that_keeps_state, feeds=feeds)
    assert_refused(results, "loss_fn changes", "between steps")


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {"global_batch": 2}),
        ("sharding=2", {"shard_parameters": True}),
        ("pp=2", {"feeds": "centre"}),
        ("dp=2,pp=2", {}),
    ],
)
def test_a_loss_may_keep_state_that_the_mesh_cannot_affect(on, mesh, options):
    assert_is_one_process(on, mesh, reviewed.with_a_loss_that_keeps_state, **options)


@pytest.mark.parametrize("kind", ["list", "number", "tensor"])
def test_a_loss_may_keep_a_list_or_a_maximum_only_if_it_does_not_read_it(on, kind):
    script = reviewed.with_a_loss_that_only_keeps
    # A maximum is found in the source already, before the first pass.
    cause = "loss_fn changes" if kind == "list" else "most covers only this rank's micro-batches"
    assert_refused(on("dp=2", script, kind=kind, global_batch=4), cause)
    assert_is_one_process(on, "dp=2", script, kind=kind, is_read=False)


@pytest.mark.parametrize("global_batch", [4, 8])
def test_a_criterion_that_changes_in_the_loop_over_step_batches_is_refused(on, global_batch):
    script = reviewed.with_a_criterion_in_its_own_loop
    results = on("dp=2", script, is_updated=True, global_batch=global_batch)
    assert_refused(results, "changes Centred.centre", "between steps")
    assert_is_one_process(on, "dp=2", script, is_updated=False, global_batch=global_batch)


def test_a_loss_may_have_its_own_generator_and_records_no_repeated_call(on):
    records = on("dp=2", reviewed.with_a_loss_that_keeps_state, feeds="noise", records=True)
    assert records == [[6, 6, 6]] * 2


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {}),
        ("dp=2", {"global_batch": 6, "twice": True}),
        ("dp=2", {"own_batches": True}),
        ("dp=2", {"own_batches": True, "global_batch": 6, "twice": True}),
        ("dp=2", {"own_batches": True, "global_batch": 2}),
        ("sharding=2", {"own_batches": True, "sharded": True}),
        ("dp=2", {"global_batch": 2}),
        ("sharding=2", {"shard_parameters": True}),
        ("sp=2", {}),
        ("dp=2,pp=2", {}),
        ("dp=2,tp=2", {}),
    ],
)
def test_spectral_norm_iterates_as_in_one_process(on, mesh, options):
    assert_is_one_process(on, mesh, reviewed.with_spectral_norms, **options)


def test_spectral_norm_on_a_scripts_own_data_iterates_as_under_ddp(on):
    first, second = on("dp=2", reviewed.with_spectral_norms, own_backward=True)
    assert isinstance(first, dict) and first == second


def test_spectral_norm_that_runs_again_in_backward_is_refused(on):
    assert_refused(on("dp=2", reviewed.with_spectral_norms, recomputes=True), "equally often")


def test_buffers_that_only_record_are_accepted_and_see_no_repeated_pass(on):
    assert_is_one_process(on, "dp=2", reviewed.with_buffers, kind="statistics")
    assert on("dp=2", reviewed.calls_of_counter, own_backward=True) == [6, 6]
    assert on("dp=2", reviewed.calls_of_counter) == [6, 6]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {}),
        ("dp=2", {"global_batch": 2}),
        ("dp=2", {"global_batch": 6, "recomputes": True}),
        ("dp=2", {"global_batch": 6, "own_batches": True}),
        ("sharding=2", {"shard_parameters": True}),
        ("pp=2", {"recomputes": True}),
        ("dp=2,pp=2", {"global_batch": 10}),
    ],
)
def test_running_statistics_are_those_of_one_process(on, mesh, options):
    assert_is_one_process(on, mesh, reviewed.with_batch_norms, **options)


@pytest.mark.parametrize(
    "options",
    [{"own_batches": False}, {"own_batches": True}, {"own_batches": True, "is_in_state": False}],
)
def test_ddp_does_not_overwrite_the_buffers_of_norms(on, options, kept_jobs):
    assert_is_one_process(on, "dp=2", reviewed.with_norms_under_ddp, **options)

    # Or the next case would resume from this one's snapshot, and train nothing.
    kept_jobs.end()


@pytest.mark.parametrize("how", ["break", "islice"])
def test_a_step_on_only_some_of_its_micro_batches_is_refused(on, how):
    assert_refused(on("dp=2", reviewed.leaving_the_batches_early, how=how), "left early")


def test_a_loop_over_the_micro_batches_may_begin_again(on):
    assert_is_one_process(on, "dp=2", reviewed.leaving_the_batches_early, how="again")


def test_statistics_that_no_backward_pass_would_merge_are_refused(on):
    assert on("dp=2", reviewed.with_forward_only_batches, is_training=False) == [0, 0]
    results = on("dp=2", reviewed.with_forward_only_batches, is_training=True)
    assert_refused(results, "running statistics", "eval mode")


def test_a_repeated_pass_leaves_nothing_in_the_scripts_list(on):
    assert_is_one_process(on, "dp=2", reviewed.with_collected_features)


@pytest.mark.parametrize("global_batch", [8, 6], ids=["repeated pass", "padding"])
def test_a_cache_stays_true_to_the_length_that_its_module_has_noted(on, global_batch):
    assert_is_one_process(on, "dp=2", reviewed.with_rebuilt_cache, global_batch=global_batch)


def test_under_ddp_one_rank_may_run_a_backward_pass_alone(on):
    assert_is_one_process(on, "dp=2", reviewed.saliency_on_one_rank)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [7, 4096])
def test_a_devices_checksum_sees_a_change_to_every_exponent(dtype, size):
    ones = torch.ones(size, dtype=dtype)
    sums = {int(operations.sum_of_bits(ones * factor)) for factor in (0, 0.5, 1, -1)}
    assert len(sums) == 4
