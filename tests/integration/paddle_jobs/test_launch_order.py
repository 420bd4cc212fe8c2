"""Paddle launches in one order, from one thread, on communicators that were made beforehand."""

import pytest

from tests.integration.paddle_jobs import forked_ranks
from tests.support.launch_order import assert_one_order

PRELUDE = """
    from pathlib import Path
    from unittest import mock
    import numpy as np
    import paddle
    import elastic
    from elastic.frameworks.paddle.distributed import device_ops
    from elastic.runtime import job
    from elastic.runtime.grad import buckets

    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layers = paddle.nn.LayerList(paddle.nn.Linear(4, 4) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    def train(mesh, stage, plan):
        if job._job:
            job._job.mesh.world.close()
            job._job = None
        log = Path(f"{mesh}-{os.environ['RANK']}.log").absolute()
        os.environ["HOST_DEVICE_LOG"] = str(log)
        buckets.BUCKET_ELEMENTS = 20
        running = elastic.init(mesh=mesh)
        model = elastic.parallelize(Model(), running.mesh, plan=plan)
        optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
        if stage:
            optimizer = elastic.ShardedOptimizer(model, optimizer, stage=stage)
        points = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
        starts = []
        for step in running.steps(2, dataset=points, global_batch=10, micro_batch=2):
            starts.append(len(log.read_text().splitlines()))
            with mock.patch.object(device_ops, "poll_device", side_effect=SystemExit("a wait")):
                step.forward_backward(model, lambda y, x: (y - x).square().mean())
                optimizer.step()
            optimizer.clear_grad()
        return [line.split() for line in log.read_text().splitlines()], starts[0]
"""
LAYERS = {"layers.*": "layer"}
SPLIT = {"layers.0": "column", "layers.1": "row"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("mesh", "stage", "plan", "sizes"),
    [
        ("dp=4", None, {}, "4 4"),
        ("dp=2,sharding=2", 2, {}, "2 2 2 4"),
        ("sharding=2,tp=2", 1, SPLIT, "2 2 2 2 4"),
        ("dp=2,pp=2", None, LAYERS, "2 2 2 4"),
        ("pp=4", None, LAYERS, "2 4"),
    ],
)
def test_each_mesh(kept_jobs, tmp_path, mesh, stage, plan, sizes):
    """`sizes` are those of rank 0's communicators. The host waits for none of a step's calls."""
    job = kept_jobs.get(forked_ranks.start, PRELUDE)
    job.run(f"os.chdir({str(tmp_path)!r})")

    results = job.ask(f"train({mesh!r}, {stage}, {plan})")

    launches = [[line for line in lines if line[0] == "launch"] for lines, _ in results]
    assert_one_order([[(name, call) for _, name, _, call, _ in own] for own in launches])
    assert {thread for own in launches for *_, thread in own} == {"MainThread"}
    for lines, before_steps in results:
        assert {kind for kind, *_ in lines[before_steps:]} == {"launch"}
    connected = [size for kind, _, size, *_ in results[0][0] if kind == "connect"]
    assert " ".join(sorted(connected)) == sizes
