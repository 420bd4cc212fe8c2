"""`examples/pretrain.py` goes through kills, a join and a requeue, as one run in TensorBoard."""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.util.tensor_util import make_ndarray

from elastic.checkpoint import latest, load
from tests.support.daemon import operate

EXAMPLE = Path(__file__).parents[3] / "examples" / "pretrain.py"
# Each rank tells what it trains on. Rank 0 stops at a gate, before it has logged that step.
WATCH = """
    for batch, spec in step._local_batch.batches:
        if not spec.is_padding:
            print(f"saw {step.index} {batch['input_ids'].byte().numpy().tobytes().hex()}.")
    if job.rank == 0 and os.path.exists(gate := f"gate-{job.world_size}-{step.index}"):
        print(f"at {gate}, pid {os.getpid()}.")
        open(gate).read()
"""


@pytest.fixture
def script(cluster):
    own = {"HF_HOME": str(cluster.folder / "hf"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    cluster.environment |= own | {"CUDA_VISIBLE_DEVICES": ""}
    before, logging, after = EXAMPLE.read_text().partition("    if job.rank != 0:\n")
    assert logging
    return cluster.write("pretrain.py", before + WATCH + logging + after)


def gate(cluster, ranks, step):
    os.mkfifo(path := cluster.folder / f"gate-{ranks}-{step}")
    return path


def node_at(cluster, gate):
    def find():
        return next((node for node in cluster.nodes if f"at {gate.name}," in node.stdout), None)

    return cluster.wait_until(find, gate.name)


def samples(*nodes):
    """A replay that had other samples would add to its step's."""
    found = defaultdict(set)
    for step, tokens in re.findall(r"saw (\d+) (\w+)\.", "".join(node.stdout for node in nodes)):
        found[int(step)].add(tokens)
    return found


def curves(folder):
    """The only run that TensorBoard finds there."""
    reader = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    ((run, tags),) = reader.Runs().items()
    found = {}
    for tag in tags["tensors"]:
        events = reader.Tensors(run, tag)
        found[tag] = {event.step: make_ndarray(event.tensor_proto).item() for event in events}
        assert [event.step for event in events] == sorted(found[tag]), "a step is shown twice"
    return found


def replays(curves):
    return [step for step, is_replay in curves["replay"].items() if is_replay]


@pytest.mark.long
def test_the_step_in_which_rank_0_dies_is_shown_once_like_the_others(cluster, script):
    stop = gate(cluster, 2, 4)
    flags = ("--nproc-per-node=2", "--max-restarts=1", "--snapshot-every=3")
    node = cluster.launch(*flags, script, "--steps=6", "--evaluate-every=4")
    node_at(cluster, stop)
    (rank_0,) = [child for child in node.descendants() if f"pid {child.pid}." in node.stdout]
    stop.unlink()

    rank_0.kill()

    assert node.wait() == 0
    assert "resuming at step" in node.stderr and "slows restarts" not in node.stderr
    shown = curves(cluster.folder / "runs")
    assert list(shown["loss"]) == list(range(6)) and list(shown["held_out"]) == [3]
    assert 3 in replays(shown) and 5 not in replays(shown)
    assert [len(batches) for batches in samples(node).values()] == [6] * 6


def assert_ends_alike(cluster, nodes, undisturbed, tolerance):
    """Returns the curves of the disturbed run."""
    assert samples(*nodes) == samples(undisturbed) and len(samples(undisturbed)) == 30
    shown, expected = (curves(cluster.folder / name) for name in ("runs", "runs-undisturbed"))
    assert list(shown["loss"]) == list(range(30))
    for tag in ("loss", "held_out"):
        assert shown[tag] == pytest.approx(expected[tag], abs=tolerance, rel=0)
    assert expected["held_out"][29] < expected["held_out"][4] - 0.5
    found, wanted = (load(latest(cluster.folder / name)) for name in ("saved", "saved-undisturbed"))
    assert found["elastic.stream"] == wanted["elastic.stream"]
    for name, weights in wanted["model"].items():
        assert np.abs(found["model"][name] - weights).max() <= tolerance, name
    return shown


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_ends_as_if_undisturbed_after_a_lost_node_a_join_and_a_requeue(cluster, script):
    command = (script, "--steps=30", "--evaluate-every=5")
    flags = ("--mesh=sharding=auto", "--snapshot-every=4", "--shutdown-timeout=200")
    flags += ("--checkpoint-dir=saved", "--checkpoint-milestones=20")
    how = {"script": command, "conf": "last_call_timeout=600"}
    loss = gate(cluster, 3, 7)
    join = gate(cluster, 2, 11)
    preemption = gate(cluster, 4, 23)

    nodes = cluster.start(3, "2:3", *flags, **how)
    node_at(cluster, loss).kill()

    node_at(cluster, join)
    # Or the two would finish while the others warm up.
    operate(cluster, "resize", "job", "4", "--endpoint", cluster.endpoint)
    nodes += [cluster.add_node("2:3", *flags, **how) for _ in range(2)]
    join.write_text("")

    node_at(cluster, preemption)
    cluster.wait_until(lambda: latest(cluster.folder / "saved"), "a checkpoint", recheck=0.05)
    for node in nodes:
        node.kill()
    nodes.append(cluster.run("--rdzv-id=requeued", "--checkpoint-dir=saved", *command))

    env = {"ELASTIC_CHECKPOINT_DIR": "saved-undisturbed"}
    alone = cluster.run(*command, "--logs=runs-undisturbed", program=[sys.executable], env=env)
    assert "resuming at step 20, from" in nodes[-1].stderr
    shown = assert_ends_alike(cluster, nodes, alone, tolerance=1e-4)
    assert {4, 5, 6, 20} <= set(replays(shown)) <= {*range(8), *range(20, 24)}


@pytest.mark.long
@pytest.mark.timeout(900)
def test_in_bfloat16_a_spare_takes_over_from_rank_0_and_no_bit_changes(cluster, script):
    """On one mesh, since bfloat16 magnifies the rounding of sums in another order."""
    command = (script, "--steps=30", "--evaluate-every=5", "--bfloat16")
    mesh = "--mesh=sharding=2"
    loss = gate(cluster, 2, 7)
    flags = (mesh, "--snapshot-every=4", "--checkpoint-dir=saved")
    nodes = cluster.start(3, "2:2", *flags, script=command)
    lost = node_at(cluster, loss)
    loss.unlink()

    lost.kill()

    assert [node.wait() for node in nodes if node is not lost] == [0, 0]
    flags = (mesh, "--nproc-per-node=2", "--checkpoint-dir=saved-undisturbed")
    undisturbed = cluster.run(*flags, *command, "--logs=runs-undisturbed")
    assert 6 in replays(assert_ends_alike(cluster, nodes, undisturbed, tolerance=0))


@pytest.mark.long
def test_an_extended_run_ends_at_the_lowest_learning_rate(cluster, script):
    env = {"ELASTIC_CHECKPOINT_DIR": "saved"}

    for steps in (2, 4):
        cluster.run(script, f"--steps={steps}", program=[sys.executable], env=env)

    (group,) = load(latest(cluster.folder / "saved"))["optimizer"]["param_groups"]
    assert group["lr"] == pytest.approx(1e-4)
