"""Scripts that were written for torchrun, on every torch that starts warm."""

import json
import sys

import pytest

from tests.support.cluster import PUPPET, free_port

pytestmark = pytest.mark.torch_stack

ON_CPU = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
# With two workers it stops before step 3, and then does as the test says.
DDP_SCRIPT = f"""
    import sys
    was_warm = "torch" in sys.modules
    import json, os, runpy, torch, torch.distributed as dist

    def train():
        dist.init_process_group()
        rank, world_size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = torch.randn(6, 8, 4, dtype=torch.double)
        first = 0
        if os.path.exists(sys.argv[1]):
            first, state = torch.load(sys.argv[1], weights_only=True)
            model.load_state_dict(state)
        for step in range(first, len(batches)):
            if step == 3 and world_size == 2:
                if rank == 0:
                    torch.save((step, model.state_dict()), sys.argv[1])
                runpy.run_path({PUPPET!r}, {{"was_warm": was_warm}})
            optimizer.zero_grad()
            model(batches[step, rank::world_size]).square().mean().backward()
            optimizer.step()

        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1)
        print(json.dumps({{
            "was_warm": was_warm,
            "first_step": first,
            "weights": model.module.weight[0].tolist(),
            "loaded": [batch.tolist() for batch in loader],
            "backends": [dist.get_backend_config(), dist.get_backend_config(dist.new_group())],
            "defaults": dist.Backend.default_device_backend_map,
        }}))
        dist.destroy_process_group()

    if __name__ == "__main__":
        train()
"""


def result_of(node):
    return json.loads(node.stdout.splitlines()[-1].removeprefix("[rank0]: "))


def test_ddp_is_warm_through_a_kill_and_gets_what_it_would_without_us(cluster):
    script = cluster.write("train.py", DDP_SCRIPT)
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    alone |= ON_CPU | {"MASTER_PORT": str(free_port())}
    one_process = cluster.launch(script, "alone.pt", program=[sys.executable], env=alone)
    how = {"script": [script, "job.pt"], "conf": "last_call_timeout=600", "env": ON_CPU}
    a, b = cluster.start(2, "1:2", "--max-restarts=0", **how)
    first = cluster.wait_for_generation(1)
    assert [worker.ask("was_warm") for worker in first.workers] == [True, True]
    assert first.variable("TORCHELASTIC_USE_AGENT_STORE") == "True"

    b.kill()

    assert (a.wait(), one_process.wait()) == (0, 0)
    expected = result_of(one_process)
    weights = pytest.approx(expected["weights"], rel=1e-12)
    assert result_of(a) == expected | {"was_warm": True, "first_step": 3, "weights": weights}


def test_a_script_that_imports_elastic_is_still_warm(cluster):
    script = """
        import sys
        was_warm = "torch._dynamo" in sys.modules
        import elastic, torch
        print(was_warm)
    """
    node = cluster.run(cluster.write("train.py", script), env=ON_CPU)

    assert node.stdout == "[rank0]: True\n"
    assert "left to each worker" not in node.stderr
