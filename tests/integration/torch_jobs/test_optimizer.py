"""`ShardedOptimizer`, and who reduces the gradients when there is none."""

from dataclasses import replace

import pytest
import torch

from elastic.checkpoint import load
from tests.integration.torch_jobs import cases
from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe, schedule

ELEMENTWISE = ["SGD", "Adam", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "ASGD"]

needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9 on")


@pytest.mark.parametrize("loop", ["ours", "own"])
@pytest.mark.parametrize("optimizer", ["plain", 1, 2])
@pytest.mark.parametrize("wrapper", ["parallelize", "ddp", "fsdp"])
def test_gradients_are_reduced_once_whoever_does_it(ranks_for, wrapper, optimizer, loop):
    # SGD, since Adam would hide a gradient that is twice too large.
    settings = {"kind": "SGD", "momentum": 0.9, "weight_decay": 0.1}
    expected = cases.regression(None, wrapper, optimizer, loop, **settings)
    for mesh in ("sharding=2", "dp=2,sharding=2"):
        call = f"cases.regression({mesh!r}, {wrapper!r}, {optimizer!r}, {loop!r}, **{settings})"
        for weights in ranks_for(mesh).ask(call):
            assert weights == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", [*ELEMENTWISE, "Rprop", "Adafactor"])
def test_each_of_torchs_optimizers_with_a_bare_model(ranks_for, kind):
    expected = cases.regression(None, None, 2, "ours", kind)
    call = f"cases.regression('sharding=4', None, 2, 'ours', {kind!r})"
    for weights in ranks_for("sharding=4").ask(call):
        assert weights == pytest.approx(expected, abs=1e-10)


@needs_muon
def test_ranks_that_own_nothing_train_save_and_load(ranks_for):
    first = ranks_for("sharding=4").ask("cases.one_matrix('sharding=4', 'saved')")
    second = ranks_for("sharding=2").ask("cases.one_matrix('sharding=2', 'saved')")

    assert [owned for _, owned in first] == [1, 0, 0, 0]
    for weights, _ in second:
        assert weights == pytest.approx(cases.one_matrix(None, None)[0], abs=1e-12)


@pytest.mark.long_except("sharding=2,tp=2-False")
@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("mesh", ["sharding=2,tp=2", "pp=2,sharding=2"])
@needs_muon
def test_muon_sees_whole_matrices_however_they_are_sharded(ranks_for, tmp_path, mesh, fsdp):
    # In float64, since Muon rounds to bfloat16, and float32's noise would flip some of those bits.
    recipe = Recipe("own", dtype="float64", optimizer="muon", steps=3)
    results = ranks_for(mesh).ask(f"on_mesh({mesh!r}, {recipe!r}, 'end', shard_parameters={fsdp})")
    assert_agrees(results, tmp_path / "end", recipe, 1e-9)


def test_master_weights_keep_small_updates_across_meshes_and_yield_to_the_script(
    ranks_for, tmp_path
):
    four = ranks_for("sharding=4")
    two = ranks_for("sharding=2")
    assert four.ask("cases.with_master_weights('sharding=4', 5, 'saved')")[0] == [[1], [4]]
    two.ask("cases.with_master_weights('sharding=2', 5, 'saved', shard_parameters=True)")

    assert two.ask("cases.with_master_weights('dp=2', 6, 'saved')")[0] == [[1 - 2**-8], [4]]
    master = load(tmp_path / "saved")["optimizer"]["state"]["weight"]["master_weight"]
    assert master.dtype == "float32" and set(master.flat) == {1 - 16 * 2**-12}


def test_one_ranks_infinite_gradient_makes_all_skip_the_step(ranks_for):
    found = ranks_for("pp=2,sharding=2").ask("cases.with_one_infinite_gradient('pp=2,sharding=2')")
    assert found == [[[False, True], [True, False]]] * 4


def test_stage_one_shards_the_state_and_stage_two_the_gradients_too(ranks_for):
    ranks = ranks_for("sharding=4")
    one, two = (ranks.ask(f"cases.held_elements('sharding=4', {stage})") for stage in (1, 2))

    assert sum(state for state, _ in one) == pytest.approx(1)
    assert all(state < 1.05 / 4 for state, _ in one + two)
    assert all(waiting >= 1 for _, waiting in one)
    # A layer's buckets wait for its first norm, whose gradient comes last. There are eight.
    assert all(waiting < 2 / 8 for _, waiting in two)


def test_its_own_state_dict_resumes_on_the_same_mesh(ranks_for):
    assert (
        ranks_for("sharding=2").ask("cases.through_its_own_state_dict('sharding=2')") == [True] * 2
    )


def test_a_plain_optimizer_in_one_process_opens_what_a_mesh_has_saved(ranks_for, tmp_path):
    recipe = Recipe(steps=2)
    ranks = ranks_for("pp=2,sharding=2")
    ranks.ask(f"on_mesh('pp=2,sharding=2', {recipe!r}, 'sharded')")
    model = recipe.model(seed=5)
    (optimizer,) = recipe.optimizers(model)
    state = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}

    load(tmp_path / "sharded", into=state)
    cases.elastic.checkpoint.save(state, tmp_path / "plain")

    longer = replace(recipe, steps=4)
    first = ranks.ask(f"on_mesh('sharding=2,tp=2', {longer!r}, 'end', 'plain')")[0]
    whole = ranks.ask(f"on_mesh('dp=4', {longer!r}, 'whole')")[0]
    joined = {key: whole[key][:2] + first[key] for key in first}
    assert_agrees([joined], tmp_path / "end", longer)
