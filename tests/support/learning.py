"""Jobs of `learner.py`, and what their logs tell."""

import re
import sys
from pathlib import Path

import numpy as np
import psutil

import elastic

LEARNER = str(Path(__file__).with_name("learner.py"))
EVERY_STEP = ("--snapshot-every", 1)
FOLDER = ("--checkpoint-dir", "saved")
# A job that has too few nodes waits until it has the most.
TOGETHER = "last_call_timeout=600"


def learner(**hooks):
    return (LEARNER, *(f"{when}={code}" for when, code in hooks.items()))


def start(cluster, count, nnodes, *flags, conf=TOGETHER, **hooks):
    return cluster.start(count, nnodes, *flags, conf=conf, script=learner(**hooks))


def run_plain(cluster, code=0, env=None, **hooks):
    env = {"ELASTIC_CHECKPOINT_DIR": "saved", **(env or {})}
    return cluster.run(*learner(**hooks), program=[sys.executable], env=env, code=code)


def steps_done(cluster, generation=None):
    """In the order of the generations."""
    lines = "".join(node.stdout for node in cluster.nodes)
    done = sorted(
        (int(number), int(step))
        for number, step in re.findall(r"generation (\d+) did step (\d+)\n", lines)
    )
    return [step for number, step in done if generation in (None, number)]


def no_step_was_repeated(cluster):
    done = steps_done(cluster)
    return done == list(range(len(done)))


def train(cluster, generation, steps=4):
    """With `EVERY_STEP`, a snapshot of that generation is committed by then."""
    cluster.wait_until(
        lambda: len(steps_done(cluster, generation)) >= steps, f"steps of generation {generation}"
    )


def finish(cluster, *nodes):
    (cluster.folder / "finish").touch()
    assert [node.wait() for node in nodes] == [0] * len(nodes)


def checkpoints(folder):
    """And whatever else is there, but for the file that every job leaves."""
    return sorted(path.name for path in folder.iterdir() if path.name != "owner")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(checkpoint):
    for file in checkpoint.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-1])


def step_in(checkpoint):
    """Having checked that it is an ordinary checkpoint, of that step and no other."""
    state = elastic.checkpoint.load(checkpoint)
    assert state.keys() == {"weights", "moments", "lr"}
    step = state["lr"]["done"]
    pattern = np.arange(state["weights"].size).reshape(-1, 4)
    assert (state["moments"] == step * pattern).all() and (
        state["weights"] == -step * pattern
    ).all()
    return step


def snapshot_buffers(node):
    """The size of each."""
    files = Path(f"/proc/{node.pid}/fd").iterdir()
    found = [file.stat() for file in files if "elastic-snapshot" in str(file.resolve())]
    return sorted({status.st_ino: status.st_size for status in found}.values())


def snapshot_port(node):
    listening = (c for c in psutil.Process(node.pid).net_connections() if c.status == "LISTEN")
    (port,) = (connection.laddr.port for connection in listening)
    return port
