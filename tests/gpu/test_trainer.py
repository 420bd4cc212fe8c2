"""An attached `Trainer` in bfloat16, through a kill, against a plain one on the same device."""

import re
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.integration.hugging_face.outcomes import HERE, outcome
from tests.support.cluster import Cluster

SCRIPT = str(Path(__file__).with_name("fine_tune.py"))
EVERY_STEP = ("--snapshot-every", 1)


@pytest.fixture(scope="module")
def plain(hardware, tmp_path_factory):
    """The outcome of a plain Trainer, and the weights that it began with."""
    if hardware.kind != "cpu" and not hardware.is_real:
        pytest.skip("Accelerate does not know this device")
    cluster = Cluster(tmp_path_factory.mktemp("plain"))
    try:
        env = HERE | hardware.node_environment(0)
        cluster.run(SCRIPT, "plain", program=[sys.executable], env=env)
    finally:
        cluster.close()
    return outcome(cluster, "plain"), outcome(cluster, "initial")["weights"]


def add_node(cluster, hardware, nnodes, *flags, backend):
    index = len(cluster.nodes)
    env = HERE | hardware.node_environment(index) | {"TEST_BACKEND": backend}
    how = {"script": (SCRIPT, "attached"), "conf": "last_call_timeout=600", "env": env}
    return cluster.add_node(nnodes, *EVERY_STEP, f"--events=events-{index}", *flags, **how)


def flat(weights):
    return np.concatenate([np.ravel(weights[name]) for name in sorted(weights)])


def assert_as_plain(cluster, hardware, plain):
    expected, initial = plain
    found = outcome(cluster, "attached")
    node = cluster.nodes[0]
    assert set(re.findall("computed (.+)", node.stdout)) == {f"torch.bfloat16 on {hardware.kind}"}
    assert re.search("resuming at step [12], from memory", node.stderr)
    # bfloat16 has three digits, and a device's kernels add in no fixed order.
    for key in ("loss", "eval_loss"):
        values = [entry[key] for entry in found["logs"] if key in entry]
        wanted = [entry[key] for entry in expected["logs"] if key in entry]
        assert wanted and values == pytest.approx(wanted, rel=5e-3)
    error = np.linalg.norm(flat(found["weights"]) - flat(expected["weights"]))
    movement = np.linalg.norm(flat(expected["weights"]) - flat(initial))
    assert error < 0.03 * movement


def test_one_worker_is_killed(cluster, hardware, plain):
    backend = hardware.backend("library", 1)
    node = add_node(cluster, hardware, 1, "--max-restarts=1", backend=backend)
    node.wait_for("generation 1 is held")

    psutil.Process(int(re.search(r"worker (\d+)", node.stdout)[1])).kill()

    assert node.wait() == 0
    assert_as_plain(cluster, hardware, plain)


@pytest.mark.parametrize("choice", ["grpc", "library"])
def test_one_of_two_nodes_is_killed(cluster, hardware, plain, choice):
    backend = hardware.backend(choice, 2)
    first = add_node(cluster, hardware, "1:2", backend=backend)
    first.wait_for_event("join", node=first.name)
    second = add_node(cluster, hardware, "1:2", backend=backend)
    for node in (first, second):
        node.wait_for("generation 1 is held")

    second.kill()

    assert first.wait() == 0
    assert_as_plain(cluster, hardware, plain)
