"""An evaluation may take any time while it moves. A hang or a kill in it is got over."""

import pytest

SCRIPT = """
    import time
    import torch
    import elastic

    job = elastic.init()
    model = torch.nn.Linear(1, 1)

    def slow(output, batch):
        time.sleep(0.5)
        return 1

    def stuck(output, batch):
        time.sleep(3600 * job.rank)
        return 1

    for step in job.steps(2):
        if step.index == 1:
            # Longer than the limit of a step, and than that of a micro-batch.
            print("mean", job.evaluate(model, torch.ones(60, 1), slow, micro_batch=1))
    job.evaluate(model, torch.ones(4, 1), stuck, micro_batch=1)
"""


@pytest.mark.long
def test_a_long_evaluation_is_no_hang_and_one_that_stops_is(cluster):
    node = cluster.launch("--nproc-per-node=2", "--hang-timeout=1", cluster.write("t.py", SCRIPT))

    assert node.wait() != 0
    assert node.stdout.count("mean 1.0") == 2
    assert "first failure: rank 1 " in node.stderr
    assert "hung in job.evaluate: no progress" in node.stderr and " in stuck" in node.stderr


KILLED = """
    import os, signal
    import torch
    import elastic

    job, points = elastic.init(), torch.arange(160.0).view(32, 5).sin()

    def squared(output, batch):
        return output.square().mean()

    def train(is_kept):
        torch.manual_seed(0)
        layers = torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.Linear(7, 1)
        model = elastic.parallelize(torch.nn.Sequential(*layers), job.mesh)
        optimizer = elastic.ShardedOptimizer(model, torch.optim.AdamW(model.parameters()))
        # Too much for float16 at first.
        scaler = torch.amp.GradScaler("cpu", 2.0**19, growth_interval=3)
        state = {"model": model, "optimizer": optimizer, "scaler": scaler, "seen": []}

        def fatal(output, batch):
            if (job.generation, job.rank, step.index, len(batch)) == (1, 1, 7, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            return squared(output, batch)

        data = {"dataset": points, "global_batch": 8, "micro_batch": 4}
        for step in job.steps(12, state if is_kept else None, **data):
            with torch.autocast("cpu", torch.float16):
                step.forward_backward(model, squared, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            score = job.evaluate(model, points[:11], fatal, micro_batch=3)
            state["seen"].append([scaler.get_scale(), score])
        return state["seen"]

    disturbed, undisturbed = train(True), train(False)
    print("same" if disturbed == undisturbed else (disturbed, undisturbed))
    scales = [scale for scale, _ in disturbed]
    print("has fallen and risen:", scales != sorted(scales) != scales[::-1])
"""


@pytest.mark.long
def test_a_kill_in_an_evaluation_changes_no_score_and_no_scale(cluster):
    flags = ("--nproc-per-node=2", "--mesh=sharding=2", "--max-restarts=1", "--snapshot-every=2")

    node = cluster.run(*flags, cluster.write("t.py", KILLED))

    assert "resuming at step 6, from memory" in node.stderr
    assert node.stdout.count(": same\n") == node.stdout.count("has fallen and risen: True") == 2
