"""Steps, goodput and slow nodes, as the log and the status show them."""

import json
import re
import sqlite3
import time
from contextlib import closing

import pytest

from tests.e2e.launcher.test_hangs import STEPPER
from tests.support.cluster import DEADLINE, read_events
from tests.support.daemon import Daemon, jobs_in, operate

FOR_EVER = "before=total = 10**9"

SLOW_DDP = """
    import os, sys, time
    import torch
    import elastic

    job = elastic.init(backend=sys.argv[1])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in job.steps(10**9):
        time.sleep(0.2 if job.rank == 1 else 0.04)
        model(torch.ones(2, 4)).sum().backward()
"""

HANGS_IN_A_PHASE = """
    import time
    import torch
    import elastic

    job = elastic.init()
    for step in job.steps(20, {"weight": torch.zeros(4)}):
        if step.index == 10 + job.generation:
            with job.phase("evaluation", timeout=1 if job.generation == 1 else None):
                time.sleep(3600)
"""


def past(step):
    return lambda job: job["training"] and job["training"]["step"] > step


def saved(daemon):
    with closing(sqlite3.connect(daemon.data_dir / "jobs.sqlite")) as database:
        ((text,),) = database.execute("SELECT record FROM jobs").fetchall()
    return json.loads(text)


@pytest.mark.long
def test_a_slow_node_is_named_and_steps_are_saved_only_every_ten_seconds(cluster):
    daemon = Daemon(cluster)
    script = STEPPER, FOR_EVER, "early=time.sleep(0.3 if rank == 1 else 0.05)"
    flags = "--rdzv-backend=daemon", "--hang-timeout=off"
    nodes = cluster.start(2, 2, *flags, script=script)
    daemon.wait_for_job("job", past(0))
    before = saved(daemon)

    for node in nodes:
        node.wait_for_event("straggler", node=nodes[1].name)

    job = daemon.jobs()["job"]
    assert [node["slow"] for node in job["nodes"]] == [False, True]
    # It is the slow node's, though a rank that wakes late shifts some of it out of the window.
    assert job["training"]["step_time"] > 0.2 and 0 < job["training"]["goodput"] < 1
    after = saved(daemon)
    assert after["record"] == before["record"]
    assert after == before or after["updated"] > before["updated"] + 9.9
    table = daemon.operate("status").stdout
    assert re.search(rf"GOODPUT.*\n.*\d%\n(.*\n)*.*{nodes[1].name} .* slow: it works", table)
    assert 'elastic_job_slow_nodes{elastic_job="job"} 1' in daemon.get("/metrics")
    cluster.write("finish", "")
    assert [node.wait() for node in nodes] == [0, 0]
    for node in nodes:
        assert re.search(
            rf"{nodes[1].name} is slower than the other nodes: it works .*s a step", node.stderr
        )
    events = read_events(cluster.folder / "events-1.jsonl")
    assert [event["node"] for event in events if event["event"] == "straggler"] == [nodes[1].name]
    assert daemon.jobs()["job"]["training"]["step"] >= job["training"]["step"]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["grpc", "gloo"])
def test_a_slow_node_is_named_under_ddp(cluster, backend):
    script = cluster.write("train.py", SLOW_DDP), backend

    fast, slow = cluster.start(2, 2, script=script)

    assert fast.wait_for_event("straggler")["node"] == slow.name


@pytest.mark.long
def test_a_hung_job_resumes_from_its_snapshot_whose_age_shows(cluster):
    daemon = Daemon(cluster)
    script = [cluster.write("train.py", HANGS_IN_A_PHASE)]
    node = daemon.add_node("job", "1:2", "--snapshot-every=5", "--events=events", script=script)

    node.wait_for_event("failure", hung=True, generation=1)
    node.wait_for_event("resume", source="memory", generation=2)
    daemon.wait_for_job("job", past(11))
    job = daemon.wait_for_job("job", lambda job: (job["training"]["snapshot_age"] or 0) > 1)

    assert 0 < job["training"]["snapshot_step"] <= job["training"]["step"] == 12
    assert job["restarts_spent"] == 1
    assert "hung in phase 'evaluation' of step 11" in node.stderr


def test_repeated_steps_are_no_goodput_even_for_a_new_coordinator(cluster):
    # The first generation takes steps 0 to 29, and the second takes 10 to 19 again.
    script = (
        STEPPER,
        "before=first, total, times = 10 * (generation - 1), 10**9, []",
        "early=times.append(time.time()); time.sleep(0.05); index == 40 - 10 * generation and "
        "(print('took', generation, times[-1] - times[0]), sleep_for_ever())",
    )
    flags = "--shutdown-timeout=1", "--hang-timeout=off"
    host, other = cluster.start(2, "1:2", *flags, script=script, conf="last_call_timeout=60")
    first = float(other.wait_for(r"took 1 (\S+)\n")[1])
    events = read_events(cluster.folder / "events-1.jsonl")
    (began,) = [event["time"] for event in events if event["event"] == "generation"]

    host.kill()

    second = float(other.wait_for(r"took 2 (\S+)\n")[1])
    before, goodput, after = goodput_at_step(cluster, 20)
    # All of the second, and some of the first, but not all of that.
    assert goodput * (after - began) > second + 0.1 * first
    assert goodput * (before - began) < second + 0.7 * first


def goodput_at_step(cluster, step):
    """And two times between which it was worked out."""
    deadline = time.time() + DEADLINE
    while (before := time.time()) < deadline:
        status = operate(cluster, "status", "--json", "--endpoint", cluster.endpoint)
        if (found := jobs_in(status)["job"]["training"])["step"] == step:
            return before, found["goodput"], time.time()
    raise AssertionError(f"the status never showed step {step}")
