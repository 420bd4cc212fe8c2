"""A Paddle job on a stream, against plain Paddle on the files in turn."""

import re
from pathlib import Path

import paddle
import pytest

from tests.support.streaming import unshuffled, write_corpus

SIZES = {"shards": 3, "global_batch": 5, "micro_batch": 2, "pack": 8}
SCRIPT = f"""
    import os, signal, sys
    import paddle
    import elastic
    from tests.support.streaming import Lines

    class Feed(paddle.io.IterableDataset):
        pass

    job = elastic.init()
    paddle.seed(0)
    model = paddle.nn.Embedding(256, 4)
    optimizer = elastic.ShardedOptimizer(model, paddle.optimizer.SGD(1.0, model.parameters()))
    state = dict(model=model, optimizer=optimizer)
    data = {SIZES} | dict(dataset=Lines(sys.argv[1:]), shuffle=False, loaders=1)
    try:
        job.steps(1, **data | dict(dataset=Feed()))
    except elastic.TrainingError as error:
        print(error)
    for step in job.steps(8, state, **data):
        loss = step.forward_backward(model, lambda output, _: (output - 1).square().mean())
        optimizer.step()
        print(f"step {{step.index}} loss {{loss.item()}}")
        if (job.generation, job.rank, step.index) == (1, 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def losses_in_one_process(files):
    paddle.seed(0)
    model = paddle.nn.Embedding(256, 4)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    for step in unshuffled(files, 8, **SIZES):
        tokens = paddle.to_tensor([list(row) for rows in step for row in rows])
        loss = (model(tokens) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        yield loss.item()


def test_a_packed_stream_goes_on_exactly_after_a_kill(cluster):
    files = write_corpus(cluster.folder, [6, 11, 3, 8])
    flags = ("--nproc-per-node=2", "--mesh=sharding=2", "--max-restarts=1", "--snapshot-every=2")
    env = {"PYTHONPATH": str(Path(__file__).parents[3])}

    node = cluster.run(*flags, cluster.write("train.py", SCRIPT), *files, env=env)

    assert "from memory" in node.stderr and "this Feed lacks shard()" in node.stdout
    losses = list(losses_in_one_process(files))
    found = re.findall(r"step (\d+) loss (\S+)", node.stdout)
    assert {int(step) for step, _ in found} == set(range(8))
    for step, loss in found:
        assert float(loss) == pytest.approx(losses[int(step)], abs=1e-5)
