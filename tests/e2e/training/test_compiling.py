"""What torch.compile has built outlives a worker, and reaches a node that joins."""

import json
import re
import shutil

import filelock
import psutil
import pytest

from elastic.frameworks.torch.compile import cache

needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs g++")

SCRIPT = """
    import copy, json, os, sys
    import torch
    import elastic

    is_warm, built = "torch._inductor.compile_fx" in sys.modules, []
    sys.addaudithook(lambda event, given: event == "subprocess.Popen" and built.extend(
        word for word in given[1] if str(word).endswith(".main.cpp")
    ))
    job, points = elastic.init(), torch.arange(160.0).view(32, 5).sin()
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.GELU(), torch.nn.Linear(7, 1))
    model = torch.compile(elastic.parallelize(copy.deepcopy(plain), job.mesh))
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), 0.1))
    state = {"model": model, "optimizer": optimizer}

    def plain_loss(steps):
        # Of a copy, since the loop may change no model that is not in its state.
        reference = copy.deepcopy(plain)
        sgd = torch.optim.SGD(reference.parameters(), 0.1)
        for _ in range(steps):
            sgd.zero_grad()
            expected = reference(points).square().mean()
            expected.backward()
            sgd.step()
        return expected

    data = {"dataset": points, "global_batch": 32, "micro_batch": 8}
    for done, step in enumerate(job.steps(10**9, state, **data)):
        loss = step.forward_backward(model, lambda output, _: output.square().mean())
        optimizer.step()
        if done == 2:
            counts = torch._dynamo.utils.counters["aot_autograd"]
            hits, misses = counts["autograd_cache_hit"], counts["autograd_cache_miss"]
            is_right = abs(loss - plain_loss(step.index + 1)).item() < 1e-6
            found = [is_warm, is_right, hits, misses, bool(built)]
            print(f"generation {job.generation} pid {os.getpid()}", json.dumps(found))
"""


def report_of(node, generation):
    found = node.wait_for(rf"generation {generation} pid (\d+) (.*)\n")
    is_warm, is_right, hits, misses, has_built = json.loads(found[2])
    assert is_warm and is_right
    return int(found[1]), {"hits": hits, "misses": misses, "has_built": has_built}


@pytest.mark.long
@needs_a_compiler
def test_only_the_first_worker_of_a_job_compiles(cluster):
    script = [cluster.write("train.py", SCRIPT)]

    def add_node(name):
        own_disk = {"TORCHINDUCTOR_CACHE_DIR": str(cluster.folder / name)}
        flags = "--mesh=sharding=auto", "--max-restarts=1"
        return cluster.add_node("1:2", *flags, script=script, env=own_disk)

    first = add_node("first")
    assert report_of(first, 1)[1] == {"hits": 0, "misses": 1, "has_built": True}

    second = add_node("second")
    from_the_cache = {"hits": 1, "misses": 0, "has_built": False}
    assert report_of(first, 2)[1] == report_of(second, 2)[1] == from_the_cache

    psutil.Process(report_of(second, 2)[0]).kill()
    assert report_of(first, 3)[1] == report_of(second, 3)[1] == from_the_cache
    assert "slows restarts" not in first.stderr


KILLS_ITS_LINKER = """
    import os, signal, subprocess
    import torch

    run = subprocess.run

    def die_with_half_a_kernel(words, **options):
        done = run(words, **options)
        for word in filter(lambda text: text.endswith(".main.so"), map(str, words)):
            os.truncate(word, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        return done

    if os.environ["ELASTIC_GENERATION"] == "1":
        subprocess.run = die_with_half_a_kernel
    print("got", torch.compile(lambda x: x * 2 + 1)(torch.ones(1)).item())
"""


@pytest.mark.long
@needs_a_compiler
def test_a_kill_while_a_kernel_is_written_does_not_spoil_the_cache(cluster):
    script = cluster.write("train.py", KILLS_ITS_LINKER)

    node = cluster.run("--max-restarts=1", script, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})

    assert "SIGKILL" in node.stderr and "got 3.0" in node.stdout


def test_only_builds_that_have_died_are_discarded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for name in ("dead", "alive"):
        (tmp_path / f"ab/{name}.main_CxxBuild").mkdir(parents=True)
    for name in ("dead", "alive", "done"):
        (tmp_path / f"ab/{name}.main.so").touch()

    with filelock.FileLock(tmp_path / "locks/alive.lock"):
        cache.remove_unfinished_builds()

    left = sorted(path.name for path in (tmp_path / "ab").iterdir())
    assert left == ["alive.main.so", "alive.main_CxxBuild", "done.main.so"]


SLOW_TO_COMPILE = """
    import time
    import torch
    import elastic

    def backend(graph, inputs):
        time.sleep(5 * job.rank)
        return graph

    job = elastic.init()
    double = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
    for step in job.steps(5):
        double(torch.ones(1 + step.index // 2))
        if step.index == 3:
            time.sleep(3600 * job.rank)
        job.mesh.group().barrier()
"""


@pytest.mark.long
def test_compiling_again_in_a_later_step_is_no_hang(cluster):
    script = cluster.write("train.py", SLOW_TO_COMPILE)

    node = cluster.launch("--nproc-per-node=2", "--hang-timeout=2", script)

    assert node.wait() != 0
    assert re.search(r"rank 1 .* hung in step 3: no progress for \d(\.\d+)? s", node.stderr)
