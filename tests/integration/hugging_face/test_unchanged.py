"""Scripts that know nothing of us start warm, and resume from their own checkpoints."""

import re
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("unchanged")
# Each takes from a tenth of a second to several seconds.
SLOW = {
    *("torch", "torch._dynamo", "transformers", "transformers.modeling_utils"),
    *("transformers.trainer", "accelerate", "peft", "datasets", "lightning", "torchmetrics"),
    *("pandas", "scipy", "sklearn", "sympy", "tensorboard", "matplotlib"),
}


def steps_of(node, generation):
    found = re.findall(rf"generation {generation} of (\d+) did step (\d+)", node.stdout)
    return [(int(size), int(step)) for size, step in found]


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning"])
@pytest.mark.long
def test_it_rides_out_a_join_and_a_kill_with_warm_restarts(cluster, library):
    def add_node():
        script = (SCRIPTS / f"with_{library}.py",)
        # Without it, an older Trainer cannot load its own checkpoint on several CPU workers.
        env = {"ACCELERATE_TORCH_DEVICE": "cpu"} if library == "trainer" else {}
        return cluster.add_node("1:2", "--shutdown-timeout", 2, script=script, env=env)

    first = add_node()
    first.wait_for("generation 1 is held")
    second = add_node()
    for node in (first, second):
        node.wait_for("generation 2 is held")
    second.kill()

    assert first.wait() == 0
    assert steps_of(first, 1) == [(1, 1), (1, 2), (1, 3)]
    assert steps_of(first, 2) == steps_of(second, 2) == [(2, 4), (2, 5), (2, 6)]
    assert steps_of(first, 3) == [(1, step) for step in range(7, 13)]
    late = re.findall("imported late: (.*)", first.stdout + second.stdout)
    assert [SLOW.intersection(names.split()) for names in late] == [set()] * 4
    assert "slows restarts" not in first.stderr
    if library == "lightning":
        assert [node.stdout.count("speaks for rank 0") for node in (first, second)] == [3, 0]
