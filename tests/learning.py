"""Jobs of `learner.py`, and what their logs tell."""

import re
from pathlib import Path

LEARNER = str(Path(__file__).with_name("learner.py"))
# A job that has too few nodes waits until it has the most.
TOGETHER = "last_call_timeout=600"


def learner(**hooks):
    return (LEARNER, *(f"{when}={code}" for when, code in hooks.items()))


def start(cluster, count, nnodes, *flags, **hooks):
    return cluster.start(count, nnodes, *flags, conf=TOGETHER, script=learner(**hooks))


def steps_done(cluster, generation=None):
    """In the order of the generations."""
    lines = "".join(node.stdout for node in cluster.nodes)
    done = sorted(
        (int(number), int(step))
        for number, step in re.findall(r"generation (\d+) did step (\d+)\n", lines)
    )
    return [step for number, step in done if generation in (None, number)]


def train(cluster, generation, steps=4):
    """With `--snapshot-every 1`, a snapshot of that generation is committed by then."""
    cluster.wait_until(
        lambda: len(steps_done(cluster, generation)) >= steps, f"steps of generation {generation}"
    )


def finish(cluster, *nodes):
    (cluster.folder / "finish").touch()
    assert [node.wait() for node in nodes] == [0] * len(nodes)


def checkpoints(folder):
    return sorted(path.name for path in folder.iterdir())
