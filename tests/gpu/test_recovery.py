"""State on the device comes back after a kill, at another size, and from a checkpoint."""

import json
import re
import signal

import pytest

from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe
from tests.support.cluster import PUPPET

EVERY_STEP = ("--snapshot-every", 1)
# Its arguments are the step before which it first waits for the test, and the generation that
# finishes. Those in between take their time.
TRAINING = f"""
    import contextlib, json, runpy, sys, time
    import torch
    import elastic
    from tests.integration.torch_jobs import models
    from tests.integration.torch_jobs.training import Recipe, state_on

    held_at, last_generation = map(int, sys.argv[1:])
    recipe = Recipe("own", dtype="float64")
    state = state_on("sharding=auto", recipe) | {{"losses": [], "norms": [], "last_steps": 0}}
    job = elastic.init()
    data = {{"global_batch": recipe.global_batch, "micro_batch": recipe.micro_batch}}
    for step in job.steps(1000, state, dataset=models.Sentences(), collate=models.pad, **data):
        if (job.generation, step.index) == (1, held_at):
            with contextlib.suppress(SystemExit):
                runpy.run_path({PUPPET!r})
        loss = step.forward_backward(state["model"], *recipe.loss)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["losses"].append(loss.item())
        state["norms"].append(state["optimizer"].grad_norm)
        if job.generation == last_generation:
            state["last_steps"] += 1
        elif step.index >= held_at:
            time.sleep(0.5)
        if state["last_steps"] == 3:
            break
    elastic.checkpoint.save({{"model": state["model"]}}, "end")
    with open(f"result-{{job.rank}}.json", "w") as file:
        json.dump({{"losses": state["losses"], "norms": state["norms"]}}, file)
"""
# A step is far shorter than the copy of its state, so a copy that nothing waits for is torn.
LARGE_STATE = """
    import os, signal, sys
    import torch
    import elastic

    job = elastic.init(backend="grpc", device=os.environ["TEST_DEVICE"])
    with job.device:
        model = torch.nn.ParameterList(torch.zeros(int(sys.argv[1])) for _ in range(8))
        model.register_buffer("passes", torch.zeros(int(sys.argv[1])))
        torch.manual_seed(0)
        draws = [torch.rand(4) for _ in range(15)]
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    torch.manual_seed(0)
    for step in job.steps(15, {"model": model, "optimizer": optimizer}):
        tensors = model.state_dict().values()
        ranges = {(tensor.min().item(), tensor.max().item()) for tensor in tensors}
        assert ranges == {(step.index, step.index)}, (step.index, ranges)
        assert torch.equal(torch.rand(4, device=job.device), draws[step.index])
        model.passes += 1
        for weight in model:
            weight.grad = torch.full_like(weight, -1)
        optimizer.step()
        optimizer.zero_grad()
        if step.index == 5 * job.generation:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def add_node(cluster, hardware, nnodes, *flags, backend, last_generation):
    """The first node has the first device, and each later one the second."""
    index = len(cluster.nodes)
    script = (cluster.write(f"train-{index}.py", TRAINING), 3, last_generation)
    env = hardware.node_environment(min(index, 1)) | {"TEST_BACKEND": backend}
    conf = "last_call_timeout=600"
    flags = (*flags, "--mesh=sharding=auto", f"--events=events-{index}")
    return cluster.add_node(nnodes, *flags, script=script, conf=conf, env=env)


def assert_as_one_process(cluster, hardware):
    results = [json.loads(file.read_text()) for file in cluster.folder.glob("result-*.json")]
    recipe = Recipe("own", dtype="float64", steps=len(results[0]["losses"]), device=hardware.kind)
    assert_agrees(results, cluster.folder / "end", recipe, tolerance=1e-7)


def resumptions(node):
    """Returns where each generation found its state, having checked that it did not start over."""
    found = re.findall(r"resuming at step (\d+), from (\S+)", node.stderr)
    assert all(int(step) > 0 for step, _ in found)
    return [source.rstrip(",.") for _, source in found]


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_worker_comes_back_from_memory(cluster, hardware, size):
    how = {"backend": hardware.backend("library", size), "last_generation": 2}
    flags = (*EVERY_STEP, "--max-restarts=1")
    nodes = [add_node(cluster, hardware, size, *flags, **how) for _ in range(size)]

    cluster.wait_for_generation(1, launcher=nodes[0]).workers[-1].process.kill()

    assert [node.wait() for node in nodes] == [0] * size
    assert {source for node in nodes for source in resumptions(node)} == {"memory"}
    assert_as_one_process(cluster, hardware)


@pytest.mark.parametrize("choice", ["grpc", "library"])
def test_two_nodes_become_one_and_then_two(cluster, hardware, choice):
    how = {"backend": hardware.backend(choice, 2), "last_generation": 3}
    first = add_node(cluster, hardware, "1:2", *EVERY_STEP, **how)
    first.wait_for_event("join", node=first.name)
    second = add_node(cluster, hardware, "1:2", *EVERY_STEP, **how)
    cluster.wait_for_generation(1, launcher=first)

    second.kill()
    first.wait_for("resuming at step")
    third = add_node(cluster, hardware, "1:2", *EVERY_STEP, **how)

    assert (first.wait(), third.wait()) == (0, 0)
    assert resumptions(first) == ["memory", "memory"]
    assert (cluster.folder / "result-1.json").exists()
    assert_as_one_process(cluster, hardware)


def test_a_stopped_job_goes_on_from_its_checkpoint(cluster, hardware):
    flags = ("--checkpoint-dir", "saved", "--mesh=sharding=auto")
    script = cluster.write("train.py", TRAINING)
    env = {"TEST_DEVICE": hardware.device_for(2), "TEST_BACKEND": "grpc"}
    first = cluster.launch(*flags, script, 3, 2, env=env)
    (worker,) = cluster.wait_for_generation(1, launcher=first).workers

    first.signal(signal.SIGTERM)
    worker.do("sys.exit()")
    assert first.wait() == 128 + signal.SIGTERM
    second = cluster.run(*flags, "--nproc-per-node=2", script, -1, 1, env=env)

    (source,) = resumptions(second)
    assert source != "memory"
    assert_as_one_process(cluster, hardware)


def test_a_snapshot_that_the_next_step_overtakes_is_whole(cluster, hardware):
    elements = 2**25 if hardware.is_real else 2**12
    script = cluster.write("train.py", LARGE_STATE)

    node = cluster.run(
        *EVERY_STEP, "--max-restarts=2", script, elements, env=hardware.node_environment(0)
    )

    assert resumptions(node) == ["memory", "memory"]
