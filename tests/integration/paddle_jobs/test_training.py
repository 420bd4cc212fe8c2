"""`job.steps`, `forward_backward` and `ShardedOptimizer`, against plain Paddle in one process."""

import pytest

from elastic.checkpoint import load
from elastic.mesh import MeshSpec
from tests.integration.paddle_jobs import forked_ranks
from tests.integration.paddle_jobs import training_cases as cases
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import paddle
    import elastic

    paddle.distributed.init_parallel_env()
    runpy.run_path({PUPPET!r})
"""
PRELUDE = "from tests.integration.paddle_jobs.training_cases import *"


def start(cluster, size):
    env = {"PADDLE_DISTRI_BACKEND": "gloo"}
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}", env=env)


def start_on_the_plugin(cluster):
    return forked_ranks.start(cluster, PRELUDE)


@pytest.fixture
def on(kept_jobs, tmp_path, monkeypatch):
    """Each rank's result of a case, whose first argument is the mesh."""
    monkeypatch.chdir(tmp_path)

    def run(mesh, case, *arguments, device=False, **options):
        size = MeshSpec.parse(mesh).smallest().world_size
        job = kept_jobs.get(start_on_the_plugin) if device else kept_jobs.get(start, size)
        job.run(f"os.chdir({str(tmp_path)!r})")
        given = (*[mesh] * (case is not cases.mistake), *arguments)
        job.run(f"report({case.__name__}(*{given!r}, **{options!r}))")
        job.node.cluster.wait_until(
            lambda: (
                all(worker.reports for worker in job.workers) or job.node.process.poll() is not None
            ),
            case.__name__,
        )
        assert job.node.process.poll() is None
        return [worker.next_report() for worker in job.workers]

    return run


def assert_all(results, expected, tolerance=1e-12):
    for result in results:
        assert result == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("wrapper", "stage", "loop"),
    [
        (wrapper, stage, loop)
        for wrapper in (None, "parallelize", "DataParallel")
        for stage in (0, 1, 2)
        for loop in ("ours", "own")
        # In those, nothing of ours is given the model.
        if stage or loop == "ours" or wrapper == "parallelize"
    ],
)
@pytest.mark.long_except("None-0-ours", "None-2-own", "parallelize-0-own", "DataParallel-1-ours")
def test_gradients_are_reduced_once_whoever_does_it(on, wrapper, stage, loop):
    results = on("dp=2,sharding=2", cases.regression, "Momentum", stage, wrapper, loop)
    assert_all(results, cases.regression(None, "Momentum"))


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.long_except("2")
def test_recomputation_changes_no_gradient(on, stage):
    results = on("sharding=2", cases.regression, "Momentum", stage, recomputes=True)
    assert_all(results, cases.regression(None, "Momentum"))


@pytest.mark.parametrize("kind", cases.OPTIMIZERS)
@pytest.mark.long_except("filtered", "grouped", "by global norm", "by identity")
def test_each_optimizer_goes_from_mesh_to_mesh_and_to_a_plain_one(on, kind):
    cases.regression(None, kind, steps=[0], path="saved")
    on("sharding=4", cases.regression, kind, steps=[1], path="saved")
    on("sharding=2", cases.regression, kind, 1, steps=[2], path="saved")
    weights = cases.regression(None, kind, steps=[3], path="saved")

    assert weights == pytest.approx(cases.regression(None, kind), abs=1e-10)


@pytest.mark.parametrize("kind", ["grouped", "Lamb"])
@pytest.mark.long_except("grouped")
def test_state_from_before_the_wrapping_is_sharded(on, kind):
    cases.regression(None, kind, steps=[0, 1], path="saved")
    how = {"steps": [2, 3], "path": "saved", "loads": "before wrapping"}
    assert_all(on("sharding=4", cases.regression, kind, **how), cases.regression(None, kind), 1e-10)


@pytest.mark.parametrize("loop", ["ours", "own"])
def test_a_script_keeps_paddles_habits(on, loop):
    results = on("sharding=2", cases.with_paddles_habits, loop)
    assert_all(results, cases.with_paddles_habits(None, loop))


@pytest.mark.parametrize("clip", ["max", "by norm"])
def test_norms_are_those_of_the_whole_mesh(on, clip):
    assert_all(on("dp=2,sharding=2", cases.with_norms, clip), cases.with_norms(None, clip), 1e-5)


def test_the_norm_of_millions_of_elements_is_exact(on):
    assert_all(on("sharding=2", cases.with_a_large_gradient), 1, 1e-6)


def test_ranks_that_own_nothing_train_save_and_load(on):
    first = on("sharding=4", cases.one_matrix, "saved")
    second = on("sharding=2", cases.one_matrix, "saved")

    assert [owned for _, owned in first] == [1, 0, 0, 0]
    assert_all([weights for weights, _ in second], cases.one_matrix(None, None)[0])


@pytest.mark.parametrize("kind", ["Lamb", "Adam"])
def test_a_sharded_parameter_is_whole_for_lamb_and_in_a_plain_optimizers_checkpoint(on, kind):
    on("sharding=2,tp=2", cases.sharded_in_two, kind, "saved", 2)
    assert_all(
        on("tp=4", cases.sharded_in_two, kind, "saved", 2), cases.sharded_in_two(None, kind), 1e-9
    )


def test_master_weights_keep_small_updates_across_meshes_and_yield_to_the_script(on):
    assert on("sharding=4", cases.with_master_weights, 5, "saved") == [[[1], [4]]] * 4
    on("sharding=2", cases.with_master_weights, 5, "saved")

    assert on("dp=2", cases.with_master_weights, 6, "saved") == [[[1 - 2**-8], [4]]] * 2
    master = load("saved")["optimizer"]["state"]["weight"]["master_weight"]
    assert master.dtype == "float32" and set(master.flat) == {1 - 16 * 2**-12}


def test_one_ranks_infinite_gradient_makes_all_skip_the_step(on):
    assert on("sharding=4", cases.with_one_infinite_gradient) == [[False, True]] * 4


def test_each_rank_holds_only_its_shard_of_the_moments(on):
    fractions = on("sharding=4", cases.moments_held)
    assert sum(fractions) == pytest.approx(1, abs=0.03) and max(fractions) < 0.3


def test_its_own_state_dict_resumes_on_the_same_mesh(on):
    assert on("sharding=2", cases.through_its_own_state_dict) == [True] * 2


def test_noise_and_dropout_are_the_same_on_any_mesh_and_padding_changes_no_buffer(on):
    two = on("dp=2", cases.with_noise, 0)
    four = on("dp=4", cases.with_noise, 2)

    assert_all([losses for losses, *_ in two + four], two[0][0])
    assert all(is_untouched for _, is_untouched, *_ in two + four)
    assert [calls for *_, calls, _ in two + four] == [10, 5, 5, 5, 5, 0]
    # The rank that runs only padding gets the merged statistics too.
    assert [has_mean for *_, has_mean in four] == [True, True, True, True]


@pytest.mark.parametrize(("dies", "why"), [(False, "no such sample"), (True, "process has died")])
def test_a_loaders_failure_is_raised_and_leaves_no_process(on, dies, why):
    for error, children in on("dp=2", cases.with_a_bad_loader, dies):
        assert why in error and children == 0


@pytest.mark.parametrize(
    "case",
    [cases.with_sparse_rows, cases.with_a_batch_of_no_weight, cases.transposed, cases.recurrent],
)
def test_odd_gradients(on, case):
    assert_all(on("sharding=2", case), case(None))


def test_a_model_can_be_copied_and_is_freed_when_let_go_of(on):
    assert on("sharding=2", cases.is_freed) == [[True] * 3] * 2


def test_a_users_subclass_works(on):
    assert on("sharding=2", cases.as_a_subclass) == [[2, True]] * 2


def test_a_collectives_error_comes_through_backward_as_itself(on):
    for error in on("sharding=2", cases.with_a_failure_in_backward):
        assert "on purpose" in error


@pytest.mark.parametrize(
    ("kind", "stage"), [("Momentum", 0), ("Momentum", 1), ("grouped", 2), ("Lamb", 2)]
)
@pytest.mark.long
def test_a_device_that_falls_back_on_the_cpus_kernels_trains_alike(on, kind, stage):
    results = on("dp=2,sharding=2", cases.regression, kind, stage, device=True)
    assert_all(results, cases.regression(None, kind), 1e-10)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(("level", "master_grad"), [("O1", False), ("O2", False), ("O2", True)])
@pytest.mark.long_except("O2-False-True")
def test_mixed_precision_on_a_device(on, level, master_grad, is_sharded):
    results = on("sharding=4", cases.in_bfloat16, level, master_grad, is_sharded, device=True)
    for computed, held, found, expected in results:
        assert (computed, held) == ("bfloat16", "bfloat16" if level == "O2" else "float32")
        assert found == pytest.approx(expected, abs=0.02) and min(map(abs, expected)) > 0.2


def test_some_rows_are_read_from_a_device(on):
    assert on("dp=4", cases.rows_of_a_tensor, device=True) == [[False, [[[2, 3], [4, 5]], []]]] * 4


MISTAKES = {
    "Sharded(adam, model)": "takes a torch.nn.Module or a paddle.nn.Layer",
    "Sharded(model, [])": "such as paddle.optimizer.AdamW",
    "Sharded(model, adam, stage=3)": "no stage 3 for Paddle",
    "Sharded(model, [adam, adam])": "gain is given to an optimizer twice",
    "Sharded(model, adam); Sharded(model, adam)": "wrap it once",
    "Sharded(model, adam); adam.step()": "Call step() of the ShardedOptimizer",
    "Sharded(model, adam); adam.minimize(model.gain)": "Adam has no gradients of its own",
    "Sharded(model, adam); elastic.checkpoint.save([model, adam], 'saved')": "Put that in the",
    "adam.set_state_dict(of_another_process()); Sharded(model, adam)": "numbered its layers",
    "Sharded(model.last, optimizer.SGD(0.1, model.last.parameters())); "
    "paddle.DataParallel(model)(paddle.to_tensor(POINTS))": "only a part of what DataParallel",
    "elastic.parallelize(model, job.mesh); "
    "paddle.DataParallel(model)(paddle.to_tensor(POINTS))": "does the work of DataParallel",
    "saved_in_parts(optimizer.Lamb)": "Lamb sees only this rank's part",
    "Sharded(model, optimizer.LBFGS(parameters=model.parameters()))": "LBFGS cannot",
    "adam._grad_clip = _OwnClip(1); Sharded(model, adam)": "_OwnClip would see only",
    "sharded = Sharded(model, adam); model.to(dtype='float32'); "
    "sharded.step()": "Cast or move the model",
    "scaler().step(Sharded(model, adam))": "GradScaler cannot see",
    "model.gain.trainable = False; sharded = Sharded(model, adam); "
    "model.gain.trainable = True; sharded.step()": "gain was frozen",
    "step.forward_backward(model)": "needs loss_fn",
    "step.forward_backward(model, lambda output, _: output)": "not shape [2, 1]",
    "with paddle.no_grad(): step.forward_backward(model, loss_of)": "outside paddle.no_grad",
    "with paddle.LazyGuard(): step.forward_backward(nn.Linear(4, 1), loss_of)": "no values yet",
    "job.steps(1, dataset=paddle.io.IterableDataset())": "must have a length and be indexed",
    "job.mesh.process_group('dp')": "Use job.mesh.group",
    "elastic.init(framework='torch')": "already chosen paddle",
    "job_on('tp=2'); Sharded(model, adam)": "needs the model sharded",
}


@pytest.mark.parametrize("code", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_names_its_fix(on, code):
    for error in on("dp=2", cases.mistake, code):
        assert MISTAKES[code] in error
