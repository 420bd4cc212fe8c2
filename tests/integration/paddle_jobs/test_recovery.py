"""Paddle jobs go through kills and joins, and end where an undisturbed run does."""

import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import pytest

from elastic.runtime.data.sampler import GlobalBatchSampler
from tests.support.cluster import free_port
from tests.support.daemon import operate

EXAMPLES = Path(__file__).parents[3] / "examples"
STEPS = 24
# The example as it is, but that it waits for the test where a node is to go or come.
GATED = f"""
    import os, runpy, sys
    import paddle
    import elastic

    def gate(line):
        print(line, flush=True)
        if (os.environ["WORLD_SIZE"], line.split()[1]) in [("3", "7"), ("2", "13")]:
            open("gate").read()

    sys.path.insert(0, {str(EXAMPLES)!r})
    runpy.run_path({str(EXAMPLES / "paddle_llama.py")!r}, {{"print": gate}})
"""
SCRIPT = """
import os, signal, sys
import numpy as np
import paddle
from paddle import nn
import elastic

warm, kind = set(sys.modules), sys.argv[1]
if kind == "DataParallel":
    paddle.distributed.init_parallel_env()
job = elastic.init()

def build():
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1D(7), nn.Dropout(), nn.Linear(7, 1))
    if kind == "DataParallel":
        model = paddle.DataParallel(model)
    rate = paddle.optimizer.lr.StepDecay(0.01, 3, 0.5)
    optimizer = paddle.optimizer.AdamW(rate, parameters=model.parameters())
    if kind == "ours":
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    paddle.seed(1 + job.rank)
    return {"model": model, "optimizer": optimizer, "rate": rate, "seen": paddle.zeros([2])}

def train(step, model, optimizer, rate, seen):
    if kind == "ours":
        step.forward_backward(model, lambda output, _: output.square().mean())
    else:
        model(paddle.randn([4, 5])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    rate.step()
    seen.add_(paddle.ones([2]))

def ending(state):
    own = [p.tolist() for p in state["model"].parameters() if p.trainable or job.rank == 0]
    return own, state["seen"].tolist(), paddle.rand([3]).tolist()

points = np.sin(np.arange(160, dtype="float32")).reshape(32, 5)
data = {"dataset": points, "global_batch": 8, "micro_batch": 4} if kind == "ours" else {}
state = build()
for step in job.steps(9, state, **data):
    train(step, **state)
    if (job.generation, job.rank, step.index) == (1, 1, 5) and "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
disturbed, state = ending(state), build()
for step in job.steps(9, **data):
    train(step, **state)
print("same" if disturbed == ending(state) else (disturbed, ending(state)))
late = [name for name in sys.modules.keys() - warm if name.startswith("elastic")]
print(late + ["torch"] * ("torch" in sys.modules))
"""


@pytest.mark.parametrize("kind", ["DataParallel", "ours"])
@pytest.mark.long_except("ours")
def test_a_killed_worker_changes_no_bit_and_its_successor_starts_warm(cluster, kind):
    mesh = "sharding=2" if kind == "ours" else "dp=2"
    flags = ("--nproc-per-node", 2, "--mesh", mesh, "--max-restarts", 1, "--snapshot-every", 2)
    script = cluster.write("train.py", SCRIPT)

    node = cluster.run(*flags, script, kind, "kill", env={"PADDLE_DISTRI_BACKEND": "gloo"})

    assert "resuming at step 4, from memory" in node.stderr
    assert "slows restarts" not in node.stderr
    assert node.stdout.count(": same\n") == node.stdout.count(": []\n") == 2


@pytest.mark.long
def test_under_paddles_own_launcher_a_job_resumes_from_its_checkpoints(cluster):
    env = {"ELASTIC_CHECKPOINT_DIR": "saved", "ELASTIC_MESH": "sharding=2"}
    env |= {"PADDLE_DISTRI_BACKEND": "gloo", "POD_IP": "127.0.0.1"}
    script = cluster.write("train.py", SCRIPT)

    def launch():
        flags = ("--nproc_per_node=2", "--host=127.0.0.1", f"--master=127.0.0.1:{free_port()}")
        program = (sys.executable, "-m", "paddle.distributed.launch")
        return cluster.run(*flags, script, "ours", program=program, env=env).output

    first = launch()
    again = launch()

    assert first.count("same\n") == 1 and "nothing is left" not in first
    assert "nothing is left to train" in again and "same\n" in again


def in_plain_paddle():
    """The example's losses. Of ours, this uses only the order of the samples."""
    from paddle_llama_model import LlamaConfig, LlamaForCausalLM

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int64)
    passages = np.lib.stride_tricks.sliding_window_view(text, 33)[::32]
    paddle.seed(0)
    model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True))
    rate = paddle.optimizer.lr.CosineAnnealingDecay(1e-3, STEPS, eta_min=1e-4)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    adamw = paddle.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=clip)
    for step in range(STEPS):
        batch = passages[GlobalBatchSampler(len(passages), 24, 6).samples(step)]
        loss, _ = model(*map(paddle.to_tensor, (batch[:, :-1].copy(), batch[:, 1:].copy())))
        loss.backward()
        adamw.step()
        adamw.clear_grad()
        rate.step()
        yield loss.item()


@pytest.mark.long
def test_the_example_keeps_its_loss_curve_from_three_nodes_to_two_and_four(cluster, monkeypatch):
    os.mkfifo(gate := cluster.folder / "gate")
    script = (cluster.write("gated.py", GATED), f"--steps={STEPS}")
    flags = ("--mesh=sharding=auto", "--snapshot-every=1", "--shutdown-timeout=200")

    how = {"script": script, "conf": "last_call_timeout=600"}

    def steps():
        lines = "".join(node.stdout for node in cluster.nodes)
        return re.findall(r"step (\d+)  loss (\S+)  .*sharding=(\d)", lines)

    def wait_for(step, size):
        cluster.wait_until(
            lambda: (step, size) in [record[::2] for record in steps()], f"step {step}"
        )

    host, lost, kept = cluster.start(3, "2:3", *flags, **how)
    wait_for("7", "3")
    lost.kill()
    wait_for("13", "2")
    # Or the two would finish while the others warm up.
    operate(cluster, "resize", "job", "4", "--endpoint", cluster.endpoint)
    new = [cluster.add_node("2:3", *flags, **how) for _ in range(2)]
    gate.write_text("")

    assert [node.wait() for node in (host, kept, *new)] == [0] * 4
    monkeypatch.syspath_prepend(EXAMPLES)
    expected = list(in_plain_paddle())
    done = steps()
    assert {int(step) for step, *_ in done} == set(range(STEPS)) and len(done) <= STEPS + 2
    assert sum(size == "4" for *_, size in done) >= 5
    for step, loss, _ in done:
        assert float(loss) == pytest.approx(expected[int(step)], abs=1e-4)
    assert expected[-1] < expected[0] - 1
