"""The state of optimizers that Paddle itself has spread, to and from one process."""

import textwrap

import numpy as np
import paddle
import pytest
from paddle import nn

from elastic.checkpoint import load, save

TRAINING = """
    def train(state):
        for _ in range(2):
            # Fleet's parallel layers cannot run on a CPU, and this needs only each rank's part.
            sum((3 * weight + 1).sin().sum() for weight in state["model"].parameters()).backward()
            state["optimizer"].step()
            state["optimizer"].clear_grad()
"""
SCRIPT = f"""
    import sys
    import paddle
    import paddle.distributed as dist
    from paddle import nn
    from paddle.distributed import fleet
    import elastic
    {TRAINING}
    kind, strategy = sys.argv[1], fleet.DistributedStrategy()
    if kind == "auto":
        dist.init_parallel_env()
    else:
        strategy.hybrid_configs = {{"dp_degree": 1, f"{{kind}}_degree": 2}}
        fleet.init(is_collective=True, strategy=strategy)
    first, last = nn.Linear(4, 6), nn.Linear(6, 2)
    if kind == "mp":
        first = fleet.meta_parallel.ColumnParallelLinear(4, 6, has_bias=True, gather_output=False)
        last = fleet.meta_parallel.RowParallelLinear(6, 2, input_is_parallel=True)
    model = nn.Sequential(first, nn.Tanh(), last)
    if kind == "auto":
        mesh = dist.ProcessMesh([0, 1], dim_names=["tp"])
        first.weight = dist.shard_tensor(first.weight, mesh, [dist.Shard(1)])
        first.bias = dist.shard_tensor(first.bias, mesh, [dist.Shard(0)])
        last.weight = dist.shard_tensor(last.weight, mesh, [dist.Shard(0)])
    optimizer = paddle.optimizer.AdamW(0.05, parameters=model.parameters())
    if kind == "auto":
        optimizer = dist.shard_optimizer(optimizer)
    else:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    state = {{"model": model, "optimizer": optimizer}}
    elastic.checkpoint.load("saved", into=state)
    train(state)
    elastic.checkpoint.save(state, "saved")
"""


def in_one_process(seed):
    paddle.seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    return {
        "model": model,
        "optimizer": paddle.optimizer.AdamW(0.05, parameters=model.parameters()),
    }


@pytest.mark.long
@pytest.mark.parametrize("kind", ["mp", "sharding", "auto"])
def test_training_goes_from_one_process_to_paddles_parallelism_and_back(cluster, kind):
    exec(textwrap.dedent(TRAINING), shared := {"paddle": paddle})
    train = shared["train"]
    path = cluster.folder / "saved"
    train(unbroken := in_one_process(0))
    save(unbroken, path)

    cluster.run("--nproc-per-node=2", cluster.write("train.py", SCRIPT), kind)

    load(path, into=(resumed := in_one_process(1)))
    train(resumed), train(unbroken), train(unbroken)
    for name, expected in unbroken["model"].state_dict().items():
        np.testing.assert_allclose(resumed["model"].state_dict()[name], expected, atol=1e-5)
