"""`job.evaluate` and a gradient scaler give what one process gives."""

import pytest

from tests.integration.paddle_jobs.parallel import techniques


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, *arguments):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.paddle_jobs.parallel import techniques")
        return ranks.ask(f"techniques.{name}({mesh!r}, *{arguments})")

    return ask


@pytest.mark.parametrize("mesh", ["sharding=2,ep=2", "dp=2,pp=2", "sp=2,tp=2"])
def test_each_sample_counts_once_on_any_mesh(ask, mesh):
    first, *others = ask("scores", mesh)

    assert all(other == first for other in others)
    for found, expected in zip(first, techniques.scores(None), strict=True):
        assert found == pytest.approx(expected, abs=1e-5)


def test_evaluation_has_the_merged_statistics_and_disturbs_nothing(ask):
    first, second = found = ask("trained_with_statistics", "sharding=2", True)

    assert found == ask("trained_with_statistics", "sharding=2", False)
    assert first[2] == second[2] == pytest.approx(first[1], abs=1e-6)
    assert first[1] == second[1]


@pytest.mark.parametrize(
    "mesh, optimizer",
    [("sharding=2,pp=2", "sharded"), ("tp=2", "unscaled first"), ("pp=2", "plain")],
)
def test_an_overflow_on_one_rank_makes_all_skip(ask, mesh, optimizer):
    expected, expected_scales = techniques.scaled(None, optimizer)

    for losses, scales in ask("scaled", mesh, optimizer):
        assert scales == expected_scales == [1024, 512, 512, 1024, 512, 512, 512]
        assert losses == pytest.approx(expected, abs=1e-4)


KILLED = """
    import os, signal
    from unittest import mock
    import numpy as np
    import paddle
    from paddle import nn
    import elastic

    job, points = elastic.init(), np.sin(np.arange(160, dtype="float32")).reshape(32, 5)
    # Paddle turns a scaler off on a CPU, and after any `auto_cast` but float16's.
    mock.patch("paddle.amp.grad_scaler._dygraph_tracer").start()
    mock.patch("paddle.amp.grad_scaler.amp_global_state").start()().amp_dtype = "float16"

    def train(is_kept):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Linear(7, 1))
        adamw = paddle.optimizer.AdamW(parameters=model.parameters())
        optimizer = elastic.ShardedOptimizer(model, adamw)
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024, incr_every_n_steps=3)
        state = {"model": model, "optimizer": optimizer, "scaler": scaler, "seen": []}

        def loss(output, batch):
            if (job.generation, job.rank, step.index, len(batch)) == (1, 1, 7, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            overflows = (job.rank, step.index, len(batch)) == (1, 1, 4)
            return output.square().mean() * (1e38 if overflows else 1)

        data = {"dataset": points, "global_batch": 8, "micro_batch": 4}
        for step in job.steps(9, state if is_kept else None, **data):
            step.forward_backward(model, loss, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
            score = job.evaluate(model, points[:11], loss, micro_batch=3)
            state["seen"].append([int(scaler.state_dict()["scale"][0]), score])
        return state["seen"]

    disturbed, undisturbed = train(True), train(False)
    print("same" if disturbed == undisturbed else (disturbed, undisturbed))
    print([scale for scale, _ in disturbed])
"""


@pytest.mark.long
def test_a_kill_in_an_evaluation_changes_no_score_and_no_scale(cluster):
    flags = ("--nproc-per-node=2", "--mesh=sharding=2", "--max-restarts=1", "--snapshot-every=2")

    node = cluster.run(*flags, cluster.write("t.py", KILLED))

    assert "resuming at step 6, from memory" in node.stderr
    assert node.stdout.count(": same\n") == 2
    assert node.stdout.count("[1024, 512, 512, 512, 1024, 1024, 1024, 2048, 2048]") == 2
