"""A `--checkpoint-dir` that is out of order for a while, and checkpoints that fail on their way."""

import re
import sys

import pytest

from tests.support.cluster import ELASTIC_RUN
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    finish,
    learner,
    run_plain,
    step_in,
    steps_done,
    train,
)

# Unlike a folder's mode, this stops root too: nothing in it can be read, listed or written.
BREAKS = "(os.rename('saved', 'away'), Path('saved').touch())"
# The agent's answer after the snapshot of step 500 says that its copy has failed.
FAILS_ONE_COPY = """
from elastic.snapshot.client.agent import AgentClient
def status(agent, status=AgentClient.status, **fields):
    answer = status(agent, **fields)
    return answer._replace(replication_failed=True) if index == 500 else answer
AgentClient.status = status
"""


def mend(cluster):
    (cluster.folder / "saved").unlink()
    # A retry may have made a new one by now.
    (cluster.folder / "saved").mkdir(exist_ok=True)


def wait_for(cluster, pattern):
    folder = cluster.folder / "saved"
    return cluster.wait_until(lambda: sorted(folder.glob(pattern)), pattern, recheck=0.02)


def test_a_job_restarts_from_memory_under_its_own_name_and_then_writes_what_it_owes(cluster):
    early = f"""
if at(None, 4): {BREAKS}; step.save(keep=True)
if at(None, 8) or job.generation == 2: die()
"""
    (cluster.folder / "saved").mkdir()
    (cluster.folder / "saved" / "run-id").write_text("before-the-requeue\n")
    script = learner(before="print('run', job.run_id)", early=early)

    node = cluster.launch(*FOLDER, *EVERY_STEP, "--max-restarts", 2, *script)

    train(cluster, 3)
    assert re.findall(r"run (.*)", node.stdout) == ["before-the-requeue"] * 3
    assert len(re.findall(r"resuming at step \d+, from memory", node.stderr)) == 2
    node.wait_for("no checkpoint of step")
    mend(cluster)
    (mark,) = wait_for(cluster, "step-*/KEEP")
    assert step_in(mark.parent) >= 5
    finish(cluster, node)


def test_a_wrong_folder_is_refused_at_the_first_start(cluster):
    (cluster.folder / "saved").touch()

    node = cluster.run(*FOLDER, "--max-restarts", 2, *learner(), code=1)

    assert "cannot create" in node.stderr and steps_done(cluster) == []


def test_a_periodic_checkpoint_whose_copy_fails_is_made_up_for(cluster):
    # From the failure on, steps are so slow that the next is not due for minutes.
    script = learner(settings=FAILS_ONE_COPY, early="step_time = 0.2 * (index > 500)")

    node = cluster.launch(*FOLDER, *EVERY_STEP, "--checkpoint-every", 500, *script)

    (first,) = wait_for(cluster, "step-*")
    assert 500 < step_in(first) < 1000
    finish(cluster, node)


@pytest.mark.long
def test_a_save_request_outlives_the_node_that_was_serving_it(cluster):
    # Its checkpoint writer says that it has begun, and waits as long as the node lives.
    stall = """
        import os, sys
        if "elastic.snapshot.persist.writer" in sys.orig_argv:
            open("saved/stalled", "w").close()
            os._exit(len(sys.stdin.read()))
    """
    cluster.write("stalling/sitecustomize.py", stall)
    killed = cluster.launch(*FOLDER, *learner(), env={"PYTHONPATH": "stalling"})
    train(cluster, 1)
    request = cluster.folder / "saved" / "SAVE"
    request.touch()
    wait_for(cluster, "stalled")
    killed.kill()

    requeued = cluster.launch(*FOLDER, *learner())

    cluster.wait_until(lambda: not request.exists(), "the request to be served", recheck=0.02)
    (checkpoint,) = request.parent.glob("step-*")
    assert step_in(checkpoint) > 0
    finish(cluster, requeued)


@pytest.mark.parametrize(
    "program",
    [sys.executable, pytest.param(ELASTIC_RUN, marks=pytest.mark.long)],
    ids=["plain", "launcher"],
)
def test_the_last_checkpoint_outwaits_an_outage(cluster, program):
    late = f"""if index == 2:
        import threading
        {BREAKS}
        threading.Timer(seconds, os.remove, ['saved']).start()"""
    # A launcher takes a while to get to it.
    seconds = 3 if program == ELASTIC_RUN else 0.5
    script = learner(settings=f"total = 3; seconds = {seconds}", late=late)

    cluster.run(*script, program=[program], env={"ELASTIC_CHECKPOINT_DIR": "saved"})

    assert step_in(cluster.folder / "saved" / "step-000003-gen-1") == 3


def test_the_last_checkpoint_stands_in_for_a_milestone_that_there_was_no_time_to_retry(cluster):
    early = f"""
if index == 2: {BREAKS}; step.save(keep=True)
if index == 3: os.remove('saved'); os.rename('away', 'saved')
"""

    node = run_plain(cluster, settings="step_time = 0; total = 4", early=early)

    assert "no checkpoint of step 3" in node.stderr
    (mark,) = (cluster.folder / "saved").glob("step-*/KEEP")
    assert step_in(mark.parent) == 4
