"""Batches are pinned and copied beside the training, and a step waits for the device only once."""

import pytest

from tests.integration.devices import ranks
from tests.integration.hugging_face.outcomes import assert_same, outcome, run_plain

BACKEND = "sccl"
PLAIN_TRAINER = """
    import tuning

    trainer = tuning.trainer_of(tuning.llama(), "plain", attach=False, max_steps=6)
    trainer.train()
    tuning.write_outcome(trainer, "plain")
"""


@pytest.fixture
def ask(ranks_for):
    def ask(mesh, call):
        job = ranks_for(mesh, BACKEND)
        job.run("from tests.integration.devices import waits")
        return job.ask(f"waits.{call}")

    return ask


def assert_waits(results, most=1):
    for result in results:
        assert len(result["waits"]) <= most, "\n".join(result["waits"])


# How the step is written. `sharded` is ShardedOptimizer's stage, or 0 for a plain optimizer.
LOOPS = {
    "plain": {"sharded": 0},
    "sharded": {"sharded": 2},
    "plain with a scaler": {"sharded": 0, "scaled": True},
    "sharded with a scaler": {"sharded": 2, "scaled": True},
    "own loader": {"sharded": 2, "data": "loader"},
    "own passes": {"sharded": 0, "passes": "own"},
    "own passes at stage 1": {"sharded": 1, "passes": "own"},
    "own passes at stage 2": {"sharded": 2, "passes": "own"},
}


@pytest.mark.long_except(
    *("dp=1-sharded with a scaler", "dp=1-own passes at stage 2", "dp=2-plain"),
    *("sharding=2-own passes at stage 1", "tp=2-own passes"),
)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("mesh", ["dp=1", "dp=2", "sharding=2", "tp=2"])
def test_a_step_of_five_micro_batches_waits_once(ask, mesh, loop):
    results = ask(mesh, f"steady_step({mesh!r}, **{LOOPS[loop]})")

    assert_waits(results)
    assert all(result["pinned"] for result in results)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mesh", "options"), [("sp=2", {}), ("pp=2", {}), ("sharding=2", {"shard_parameters": True})]
)
def test_so_it_does_on_the_other_axes(ask, mesh, options):
    assert_waits(ask(mesh, f"steady_step({mesh!r}, sharded=2, **{options})"))


@pytest.mark.long_except("managed-clipping", "managed-batch norm")
@pytest.mark.parametrize(
    "feature", ["batch norm", "two optimizers", "clipping", "outside parameter"]
)
@pytest.mark.parametrize("passes", ["managed", "own"])
def test_so_it_does_with_other_features_and_trains_as_one_process(ask, passes, feature):
    results = ask("sharding=2", f"step_with({feature!r}, {passes!r})")

    # Only the end of `step.batches` shows that the script will run no more norms.
    assert_waits(results, most=2 if (passes, feature) == ("own", "batch norm") else 1)
    assert all(result["error"] < 1e-4 for result in results), results


@pytest.mark.long
@pytest.mark.parametrize(("sharded", "most"), [(0, 2), (2, 1)])
def test_clipping_in_a_pipeline_adds_a_wait_only_for_a_plain_optimizer(ask, sharded, most):
    assert_waits(ask("pp=2", f"steady_step('pp=2', sharded={sharded}, clips=True)"), most=most)


@pytest.mark.long
def test_each_layer_of_experts_adds_a_wait_for_the_sizes_of_its_all_to_all(ask):
    layers = 2
    micro_batches = 3

    results = ask("ep=2", "steady_step('ep=2', sharded=2)")

    assert_waits(results, most=1 + layers * micro_batches)


@pytest.mark.long_except("sharding=2-True")
@pytest.mark.parametrize(("mesh", "sharded"), [("sharding=2", True), ("tp=2", False)])
def test_one_rank_can_still_read_a_norm_between_micro_batches(ask, mesh, sharded):
    (found, expected), _ = ask(mesh, f"norms_between_micro_batches({mesh!r}, {sharded})")

    assert found == pytest.approx(expected, rel=1e-4)


def test_a_change_in_an_early_micro_batch_is_refused_in_the_same_step(ask):
    for step, message in ask("dp=2", "refusal_of_a_change_in_an_early_micro_batch()"):
        assert step == 3
        assert "weight" in message


@pytest.mark.long_except("dp=1")
@pytest.mark.parametrize("mesh", ["dp=1", "dp=2", "pp=2"])
def test_an_evaluation_waits_once(ask, mesh):
    results = ask(mesh, f"evaluation({mesh!r})")

    assert_waits(results)
    assert results[0]["loss"] == pytest.approx(results[0]["expected"], rel=1e-5)


def test_loaders_pin_beside_the_training_even_an_expanded_tensor(ask):
    (result,) = ask("dp=1", "batches_from_loaders()")

    assert result["batches"] == [[0, 1], [2, 3]]
    assert result["pins_beside_training"] and not result["waits"]


def test_a_collate_function_may_fill_one_pinned_buffer_again_and_again(ask):
    assert ask("dp=1", "batches_from_one_pinned_buffer()") == [[0, 1, 2]]


def test_gradients_are_unscaled_by_the_scale_of_their_own_step(ask):
    assert ask("dp=1", "scale_changed_before_unscaling()") == [[1, 1]]


def test_a_loss_of_nothing_adds_no_gradient_and_no_wait(ask):
    (result,) = ask("dp=1", "gradient_beside_a_loss_of_nothing()")

    assert result["gradient"] == 1
    assert not result["waits"]


def test_a_trainer_keeps_weights_without_copying_them_to_the_host(ask):
    assert ask("dp=1", "weights_kept_for_a_trainer()") == [[0, True]]


def start_for_trainer(cluster, size):
    """A job of its own, since it would resume from the snapshots of any earlier test."""
    job = ranks.start(cluster, size, BACKEND)
    job.run("from tests.integration.devices import waits")
    return job


@pytest.mark.long
def test_an_attached_trainer_waits_once_and_trains_as_a_plain_one_on_the_cpu(cluster):
    run_plain(cluster, cluster.write("plain.py", PLAIN_TRAINER))

    job = start_for_trainer(cluster, 2)

    results = job.ask("waits.trained('attached')")

    assert_waits(results)
    assert all(result["device"] == "strict" and result["pinned"] for result in results)
    assert_same(outcome(cluster, "attached"), outcome(cluster, "plain"))
    for message, checkpoints in job.ask("waits.refusal_of_a_changed_buffer()"):
        assert "changes the buffer saved" in message
        assert not checkpoints


@pytest.mark.long
def test_a_trainers_loader_pins_and_reads_ahead_as_it_is_told(cluster):
    job = start_for_trainer(cluster, 1)
    loading = "dataloader_num_workers=1, dataloader_prefetch_factor=3"

    for pins in (True, False):
        (result,) = job.ask(f"waits.trained('attached', pins={pins}, {loading})")

        assert bool(result["pinned"]) == pins
        assert result["prefetch_factors"] == [3]
