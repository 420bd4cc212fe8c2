"""Real PyTorch jobs."""

import re
import socket
import sys
from pathlib import Path

import pytest
import torch

from tests.support.cluster import PUPPET, free_port

EXAMPLES = Path(__file__).parents[3] / "examples"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
GROUP = f"""
    import runpy, torch, torch.distributed as dist
    from torch.distributed.elastic.multiprocessing.errors import record
    dist.init_process_group("gloo")
    record(runpy.run_path)({PUPPET!r}, {{"torch": torch, "dist": dist}})
"""


def losses(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) +loss (\S+)", text)}


def forks_of(node):
    """Its workers, and the store if it has it."""
    warm = [p for p in node.descendants() if "forkserver/entry.py" in " ".join(p.cmdline())]
    return [process for process in warm if process.parent() in warm]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.long
def test_the_example_follows_one_process_training_through_a_kill_and_a_join(cluster, size):
    def command(name, steps):
        return [EXAMPLES / "ddp.py", f"--checkpoint={name}", f"--steps={steps}", "--save-every=5"]

    def add_node():
        flags = [f"--nnodes={size - 1}:{size}", "--max-restarts=0", "--shutdown-timeout=0"]
        flags += ["--rdzv-conf=last_call_timeout=600"]
        return cluster.launch(*flags, *command(cluster.folder / "job.pt", 10**6), env=ONE_THREAD)

    def wait_for_steps(pattern):
        cluster.wait_until(lambda: any(re.search(pattern, n.stdout) for n in nodes), pattern)

    nodes = [add_node() for _ in range(size)]
    wait_for_steps(f"step 20 .* world {size}")
    (lost := next(node for node in nodes if node.stdout)).kill()
    wait_for_steps(f"world {size - 1}")
    # The oracle would have to repeat every step that they make while the newcomer warms up.
    for process in forks_of(next(node for node in nodes if node is not lost)):
        process.suspend()
    nodes.append(add_node())
    wait_for_steps(f"world {size - 1}\n.*world {size}")
    for node in nodes:
        node.kill()
        node.wait()

    elastic = losses("".join(node.stdout for node in nodes))
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    alone |= ONE_THREAD | {"MASTER_PORT": str(free_port())}
    oracle = cluster.run(*command("alone.pt", max(elastic)), program=[sys.executable], env=alone)
    assert elastic == pytest.approx(losses(oracle.stdout), abs=5e-3)
    assert elastic[max(elastic)] < elastic[10] - 0.5


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.long_except("forkserver")
def test_a_crash_that_breaks_the_other_ranks_is_reported_as_their_cause(cluster, method):
    script = cluster.write("train.py", GROUP)
    node = cluster.launch("--nproc-per-node=2", f"--start-method={method}", script)
    first = cluster.wait_for_generation(1)
    assert first.variable("TORCHELASTIC_USE_AGENT_STORE") == str(method == "forkserver")

    first.workers[0].do("dist.all_reduce(torch.ones(1))")
    # Its connections close well before its own error is seen.
    first.workers[1].do(
        "try: raise MemoryError('the cause')\nfinally: dist.destroy_process_group()"
    )

    assert node.wait() == 1
    report = node.stderr.partition("first failure: ")[2]
    assert report.startswith("rank 1 ")
    assert "MemoryError: the cause" in report
    assert "by peer" not in report


@pytest.mark.long
def test_each_generation_has_a_new_store_which_outlives_rank_0(cluster):
    node = cluster.launch("--nproc-per-node=2", "--max-restarts=2", cluster.write("t.py", GROUP))
    store = "dist.distributed_c10d._get_default_store()"
    first = cluster.wait_for_generation(1)
    first.workers[0].do(f"{store}.set('old', 'x'); sys.exit(1)")

    second = cluster.wait_for_generation(2)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(first.variable("MASTER_PORT"))))
    second.workers[0].do(f"{store}.set('new', 'x'); sys.exit(0)")
    second.workers[0].wait_for_exit()
    assert second.workers[1].ask(f"[{store}.get('new').decode(), {store}.check(['old'])]") == [
        "x",
        False,
    ]

    survivor = second.workers[1].process
    (server,) = [
        process
        for process in survivor.parent().children()
        if process != survivor and process.status() != "zombie"
    ]
    server.kill()
    cluster.wait_for_generation(3).finish()
    assert node.wait() == 0
    assert "The store that this node serves" in node.stderr


@pytest.mark.long
def test_the_demo_goes_from_three_nodes_to_two_and_four_on_one_loss_curve(cluster):
    demo = cluster.launch(EXAMPLES / "demo.py", program=[sys.executable])
    assert demo.process.wait(280) == demo.wait() == 0

    table = re.findall(r"^ +\d +(\d) +(\d+)-(\d+) +(\d+)", demo.stdout, re.MULTILINE)
    assert [nodes for nodes, *_ in table][-3:] == ["3", "2", "4"]
    assert table[-1][2:] == ("499", "0")
    assert float(re.search(r"run's loss: (\S+)", demo.stdout)[1]) < 1e-4
    assert (cluster.folder / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_classifier_writes_its_undisturbed_best_weights_through_the_loss_of_a_node(cluster):
    script = [EXAMPLES / "classifier.py", "--epochs=12", "--samples=200"]
    cluster.run(*script, "--output=plain.pt", program=[sys.executable], env=ONE_THREAD)
    start = {"conf": "last_call_timeout=600", "script": script, "env": ONE_THREAD}
    first, second = cluster.start(2, "1:2", **start)

    first.wait_for("epoch 1 ")
    second.kill()

    assert first.wait() == 0 and "world 1" in first.stdout
    found, expected = (torch.load(cluster.folder / name) for name in ("best.pt", "plain.pt"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
