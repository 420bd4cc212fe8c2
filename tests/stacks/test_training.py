"""`job.steps` with a sharded optimizer, through a lost node, on every torch that has it."""

import json
import sys

import pytest

from tests.support.cluster import PUPPET

pytestmark = pytest.mark.full_stack

# With two workers it stops before step 3, until the test kills one.
SCRIPT = f"""
    import json, runpy, sys
    import torch
    import elastic

    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1)
    model = torch.nn.Sequential(*layers).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    points = torch.randn(48, 4, dtype=torch.double)
    done = []

    def loss_fn(output, batch):
        return (output - batch[:, :1]).square().mean()

    if sys.argv[1] == "plain":
        for batch in points.split(8):
            loss_fn(model(batch), batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    else:
        job = elastic.init()
        optimizer = elastic.ShardedOptimizer(model, optimizer)
        state = {{"model": model, "optimizer": optimizer}}
        data = {{"dataset": points, "global_batch": 8, "micro_batch": 2, "shuffle": False}}
        for step in job.steps(6, state, **data):
            if step.index == 3 and job.world_size == 2:
                runpy.run_path({PUPPET!r})
            step.forward_backward(model, loss_fn)
            optimizer.step()
            done.append(step.index)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    print(json.dumps([done, weights]))
"""


def result_of(node):
    return json.loads(node.stdout.splitlines()[-1].removeprefix("[rank0]: "))


def test_sharded_state_comes_back_from_memory_on_fewer_nodes(cluster):
    script = cluster.write("train.py", SCRIPT)
    one_process = cluster.launch(script, "plain", program=[sys.executable])
    flags = ("--mesh", "sharding=auto", "--snapshot-every", 1)
    a, b = cluster.start(2, "1:2", *flags, script=[script, "job"], conf="last_call_timeout=600")
    cluster.wait_for_generation(1)

    b.kill()

    assert (a.wait(), one_process.wait()) == (0, 0)
    done, weights = result_of(a)
    assert done in ([2, 3, 4, 5], [3, 4, 5])
    assert weights == pytest.approx(result_of(one_process)[1], rel=1e-9)
