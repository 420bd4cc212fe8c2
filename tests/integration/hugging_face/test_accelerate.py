"""An Accelerate loop written with `job.steps` gives plain torch's result, or is refused."""

from pathlib import Path

import pytest

from tests.integration.hugging_face.outcomes import HERE, outcome, run_plain
from tests.support.cluster import Cluster

pytestmark = pytest.mark.full_stack
LOOPS = str(Path(__file__).with_name("accelerate_loops.py"))
RESUMING = """
    import sys
    import torch
    from accelerate import Accelerator
    import elastic

    total, kind = int(sys.argv[1]), sys.argv[2]
    accelerator = Accelerator(cpu=True)
    job = elastic.init()
    torch.manual_seed(0)
    data = list(torch.randn(32, 4))
    model = accelerator.prepare(torch.nn.Linear(4, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    if kind == "sharded":
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    optimizer = accelerator.prepare(optimizer)
    state = {"model": model, "optimizer": optimizer}
    for step in job.steps(total, state, dataset=data, global_batch=8, micro_batch=2):
        loss = step.forward_backward(model, lambda output, _: output.square().mean())
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"loss {loss}")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("loops"))
    try:
        cluster.run("--nproc-per-node", 3, LOOPS, "three", env=HERE)
    finally:
        cluster.close()
    return cluster


@pytest.mark.parametrize(
    "case", ["bare_scheduler", "unlinked_scheduler", "accumulation", "scaler", "bfloat16"]
)
def test_losses_norms_and_rates_are_those_of_plain_torch(ran, case):
    for rank in range(3):
        found, expected = outcome(ran, "three", rank)[case]

        assert found == pytest.approx(expected, rel=1e-2 if case == "bfloat16" else 1e-5)


@pytest.mark.parametrize("case", ["scheduler_in_state", "scheduler_apart"])
def test_a_scheduler_that_steps_once_for_each_worker_is_refused(ran, case):
    assert "takes 3 steps at a time" in outcome(ran, "three")[case]


def test_a_gather_among_the_micro_batches_is_refused(ran):
    assert "was called inside forward_backward" in outcome(ran, "three")["gather"]


@pytest.mark.long
def test_one_process_is_refused_nothing(cluster):
    run_plain(cluster, LOOPS, "alone")

    results = outcome(cluster, "alone")

    assert {results[case] for case in ("scheduler_in_state", "gather")} == {"accepted"}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["plain", "sharded"])
def test_a_prepared_optimizer_resumes_on_another_size(cluster, kind):
    script = cluster.write("train.py", RESUMING)
    flags = ("--mesh", "sharding=auto", "--checkpoint-dir", "saved")

    cluster.run("--nproc-per-node", 2, *flags, script, 3, kind, env=HERE)
    resumed = cluster.run("--nproc-per-node", 3, *flags, script, 6, kind, env=HERE)
    straight = run_plain(cluster, script, 6, "plain")

    found, expected = (float(node.stdout.split()[-1]) for node in (resumed, straight))
    assert "resuming at step 3" in resumed.stderr
    assert found == pytest.approx(expected, rel=1e-5)
