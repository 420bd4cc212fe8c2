"""Reading and changing gradients that no rank has whole, against the same lines in one process."""

import pytest

from tests.integration.torch_jobs import habits

STEPS_BY_NUMBERS = [name for name in habits.MISTAKES if name.startswith("step by")]


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, *arguments, **options):
        return ranks_for(mesh).ask(f"habits.{name}({mesh!r}, *{arguments}, **{options})")

    return ask


def same_as(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.torch_stack
@pytest.mark.long_except("sharding=2-True-False", "tp=2-False-False", "pp=2-False-False")
@pytest.mark.parametrize(
    ("mesh", "sharded", "fsdp"),
    [
        ("sharding=2", True, False),
        ("dp=2,sharding=2", True, False),
        ("pp=2,sharding=2", True, True),
        ("sharding=2,tp=2", True, False),
        ("sharding=2", False, True),
        ("sharding=2,tp=2", False, True),
        ("tp=2", False, False),
        ("pp=2", False, False),
        ("pp=2,tp=2", False, False),
    ],
)
def test_a_habit_gives_one_processs_norms_and_weights(ask, mesh, sharded, fsdp):
    names = list(habits.HABITS)
    expected = habits.with_each_habit(None, False, names)

    for found in ask("with_each_habit", mesh, sharded, names, shard_parameters=fsdp):
        for name in names:
            assert found[name] == same_as(expected[name]), name


@pytest.mark.parametrize(
    ("mesh", "sharded", "fsdp"),
    [("sharding=2", True, False), ("tp=2", False, False), ("sharding=2", False, True)],
)
def test_one_rank_can_read_a_norm_alone(ask, mesh, sharded, fsdp):
    first, second = ask("norms_on_rank_0", mesh, sharded, shard_parameters=fsdp)

    assert first == same_as(habits.norms_on_rank_0(None, False))
    assert second == []


def test_under_fsdp_alone_the_norm_has_full_tensor_as_torchs_does(ask):
    assert ask("norm_as_under_fsdp", "sharding=2") == [list(habits.norm_as_under_fsdp(None))] * 2


@pytest.mark.parametrize("stage", [1, 2])
def test_gradients_can_be_changed_between_a_scripts_own_passes(ask, stage):
    for found in ask("clipped_after_accumulating", "dp=2,sharding=2", stage):
        assert found == same_as(habits.clipped_after_accumulating(None, stage))


@pytest.mark.parametrize(
    ("mesh", "sharded", "name", "message"),
    [
        ("sharding=2", True, "index", "does not support getitem"),
        ("sharding=2", True, "clone", "does not support clone"),
        ("sharding=2", True, "numpy", "does not support numpy"),
        ("sharding=2", True, "add noise", "does not support add_"),
        ("sharding=2", True, "update by hand", "does not support sub_"),
        ("sharding=2", True, "signed sum", "sum without abs"),
        ("sharding=2", True, "norm of rows", "does not support norm"),
        ("sharding=2", True, "inner state", "only this rank's shard"),
        ("sharding=2", True, "earlier gradient", "an earlier gradient"),
        ("sharding=2", True, "stale copy", "after the gradient has changed"),
        ("sharding=2", True, "clip on rank 0", "in different ways"),
        ("pp=2", False, "sum over the stages", "the whole model's already"),
        ("pp=2", True, "sum items over the stages", "the whole model's already"),
        *(("pp=2", False, name, "into plain numbers") for name in STEPS_BY_NUMBERS),
        ("pp=2", True, "step by floats", "into plain numbers"),
        ("pp=2", True, "selection", "a selection of gradients"),
        ("pp=2", False, "selection", "a selection of gradients"),
        ("pp=2", True, "local total", "now scales the gradients"),
        ("pp=2", False, "local total", "now scales the gradients"),
    ],
)
def test_what_cannot_be_right_is_refused_before_the_step(ask, mesh, sharded, name, message):
    for error, is_untouched in ask("mistake", mesh, sharded, name):
        assert message in error
        assert is_untouched


@pytest.mark.parametrize(
    ("mesh", "sharded", "name"),
    [
        ("sharding=2", True, "largest on rank 0"),
        ("tp=2", False, "largest on rank 0"),
        ("pp=2", False, "total on rank 0"),
    ],
)
def test_a_read_that_needs_all_ranks_does_not_hang_on_one(ask, mesh, sharded, name):
    (first, _), (second, _) = ask("mistake", mesh, sharded, name)

    assert "if rank == 0" in first
    assert second is None


def test_a_stage_may_not_step_while_another_skips_for_a_nan(ask):
    skipped, error = ask("skipping_if_one_has_nan", "pp=2")

    assert skipped is None
    assert "another rank's is not finite" in error


@pytest.mark.torch_stack
@pytest.mark.parametrize("sharded", [False, True])
def test_a_stage_with_no_gradient_gets_the_whole_models_norm(ask, sharded):
    expected = habits.clipped_behind_a_frozen_stage(None, False)

    assert ask("clipped_behind_a_frozen_stage", "pp=2", sharded) == [same_as(expected)] * 2


def test_a_sum_that_would_be_empty_on_a_frozen_stage_is_refused(ask):
    _, error = ask("summed_behind_a_frozen_stage", "pp=2")

    assert "one rank has no gradient" in error


def test_a_whole_models_total_may_feed_an_update_by_hand(ask):
    assert ask("updated_by_hand", "pp=2") == [same_as(habits.updated_by_hand(None))] * 2


@pytest.mark.torch_stack
@pytest.mark.parametrize(
    ("mesh", "sharded", "fsdp"),
    [("sharding=2", True, False), ("tp=2", False, False), ("sharding=2", False, True)],
)
def test_a_hook_after_accumulation_may_mask_but_not_clamp_or_scale(ask, mesh, sharded, fsdp):
    def outcome(name):
        return ask("with_hooks_after_accumulation", mesh, sharded, name, shard_parameters=fsdp)

    expected = habits.with_hooks_after_accumulation(None, False, "mask")
    assert outcome("mask") == [same_as(expected)] * 2
    for error in outcome("clamp") + outcome("halve"):
        assert "register_post_accumulate_grad_hook" in error


def test_a_placeholder_has_no_storage_and_survives_copying_and_casting_the_model(ask):
    assert max(ask("placeholder_in_use", "sharding=2")) <= 8


@pytest.mark.torch_stack
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("where", "discards"), [("weight", True), ("loss", False)])
def test_training_goes_on_after_an_exception_in_backward(ask, sharded, where, discards):
    expected = habits.after_a_caught_exception(None, False, where, discards=discards)

    for found in ask("after_a_caught_exception", "sharding=2", sharded, where, discards=discards):
        assert found == same_as(expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_half_a_backward_pass_must_be_discarded(ask, sharded):
    for error in ask("after_a_caught_exception", "sharding=2", sharded, "weight", discards=False):
        assert "zero_grad()" in error


def test_a_weight_that_is_set_through_data_replaces_its_master(ask):
    assert ask("with_bfloat16_weights_set_through_data", "sharding=2") == [[4], [4]]


@pytest.mark.parametrize(
    ("mesh", "sharded"), [("dp=2", False), ("dp=2", True), ("sharding=2", True)]
)
def test_a_fused_step_pairs_the_right_elements_of_a_channels_last_weight(ask, mesh, sharded):
    for found in ask("channels_last_with_a_fused_step", mesh, sharded):
        assert found == same_as(habits.channels_last_with_a_fused_step(None, False))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("wrapper", [None, "DDP", "FSDP2"])
def test_a_hook_sees_one_processs_gradients_beside_a_wrapper(ask, wrapper, sharded):
    expected = habits.with_hooks_beside_a_wrapper(None, None, False)

    found = ask("with_hooks_beside_a_wrapper", "sharding=2", wrapper, sharded)

    assert found == [same_as(expected)] * 2


def test_a_sharded_optimizer_steps_clips_and_saves_a_parameter_outside_the_model(ask):
    ask("with_a_temperature", "sharding=2", 2, save="half")

    for found in ask("with_a_temperature", "pp=2", 2, load="half"):
        assert found == same_as(habits.with_a_temperature(None, 4))


@pytest.mark.parametrize("sharded", [False, True])
def test_sparse_adam_moves_only_the_rows_that_some_rank_has_used(ask, sharded):
    for found in ask("with_a_sparse_table", "sharding=2", sharded, 3):
        assert found == same_as(habits.with_a_sparse_table(None, False, 3))


@pytest.mark.parametrize(("mesh", "sharded"), [("dp=2", True), ("tp=2", False)])
def test_an_optimizer_may_look_across_parameters_where_a_rank_steps_all(ask, mesh, sharded):
    for found in ask("with_an_optimizer_that_clips", mesh, sharded):
        assert found == same_as(habits.with_an_optimizer_that_clips(None, False))


@pytest.mark.parametrize(("mesh", "sharded"), [("sharding=2", True), ("pp=2", False)])
def test_an_optimizer_that_looks_across_parameters_is_refused_elsewhere(ask, mesh, sharded):
    for error in ask("with_an_optimizer_that_clips", mesh, sharded):
        assert "ClipsInsideItsStep's update of one parameter depends on the others" in error


@pytest.mark.parametrize(("mesh", "sharded"), [("sharding=2", True), ("pp=2", False)])
def test_an_optimizer_that_cannot_be_tried_must_be_declared(ask, mesh, sharded):
    expected = habits.with_an_untried_optimizer(None, False, None)

    for error in ask("with_an_untried_optimizer", mesh, sharded, None):
        assert "could not show that CannotBeCopied updates each without the others" in error
    assert ask("with_an_untried_optimizer", mesh, sharded, False) == [same_as(expected)] * 2


def test_a_model_compiles_while_it_has_placeholders(ask):
    expected = habits.compiled_beside_gradients(None)
    assert ask("compiled_beside_gradients", "sharding=2") == [same_as(expected)] * 2


def test_a_sharded_model_is_copied_and_cast_with_its_gradients(ask):
    expected = habits.copied_and_cast_beside_gradients(None)
    assert ask("copied_and_cast_beside_gradients", "tp=2") == [pytest.approx(expected)] * 2
