"""A node that keeps failing while the others do not."""

import shlex
import sys

import pytest

from tests.support.cluster import PUPPET, wait_until_gone
from tests.support.daemon import Daemon, is_undisturbed, states

RESTARTS = "--max-restarts=9"
EVENTS = "--events=events.jsonl"


def start_pair(cluster, *flags, conf="", min_nodes=1):
    daemon = Daemon(cluster)
    nodes, _ = daemon.start_job("job", "2", 2, RESTARTS, EVENTS, *flags, conf=conf)
    daemon.operate("resize", "job", f"{min_nodes}:2")
    return daemon, *nodes


def fail(cluster, generation, node):
    """Returns the next generation."""
    cluster.wait_for_generation(generation).on(node)[0].do("sys.exit(3)")
    return cluster.wait_for_generation(generation + 1)


def reason(job, node):
    return next(each["reason"] for each in job["nodes"] if each["name"] == node.name)


def test_it_is_set_aside_for_failures_in_a_row_and_taken_back_if_the_job_needs_it(cluster):
    daemon, good, bad = start_pair(cluster)

    for generation, culprit in enumerate([bad, good, bad], start=1):
        assert len(fail(cluster, generation, culprit).workers) == 2
    without = fail(cluster, 4, bad)

    assert without.on(good) == without.workers
    why = "it failed 2 times in a row while no other node did; last, rank"
    event = good.wait_for_event("set_aside", node=bad.name)
    assert event["reason"].startswith(f"{bad.name} is set aside: {why}")
    daemon.node.kill()
    daemon.start()
    daemon.wait_for_job("job", lambda job: len(job["nodes"]) == 2)
    (row,) = [line for line in daemon.operate("status").stdout.splitlines() if bad.name in line]
    assert "set-aside" in row and why in row
    assert is_undisturbed(cluster, without)

    good.kill()
    assert cluster.wait_for_generation(6).ranks_of(bad) == [0]


@pytest.mark.long
def test_it_stays_a_member_while_the_minimum_needs_it(cluster):
    daemon, _, bad = start_pair(cluster, conf="set_aside_after=1", min_nodes=2)

    assert fail(cluster, 1, bad).on(bad)
    assert set(states(daemon.jobs()["job"]).values()) == {"member"}
    assert "set aside" not in bad.output


@pytest.mark.long
def test_it_returns_after_its_cool_down_and_says_so(cluster):
    # Generation 2 has to start within it.
    daemon, _, bad = start_pair(cluster, conf="set_aside_after=1,cool_down=4")

    assert not fail(cluster, 1, bad).on(bad)

    assert cluster.wait_for_generation(3).on(bad)
    bad.wait_for("is no longer set aside")
    assert daemon.jobs()["job"]["restarts_spent"] == 1


@pytest.mark.long
def test_it_returns_only_once_its_health_command_passes(cluster):
    # The command is a puppet too, of a generation of its own for each run.
    check = cluster.write(
        "check.py",
        f"""
        import os, runpy
        with open("runs", "a") as runs:
            runs.write("x")
        number = str(100 + os.path.getsize("runs"))
        os.environ.update(ELASTIC_GENERATION=number, WORLD_SIZE="1", RANK="0")
        runpy.run_path({PUPPET!r})
        """,
    )
    command = f"--health-command={shlex.join([sys.executable, check])}"
    conf = "set_aside_after=1,cool_down=0,health_timeout=3"
    daemon, good, bad = start_pair(cluster, command, conf=conf)
    fail(cluster, 1, bad)

    (failing,) = cluster.wait_for_generation(101).workers
    failing.do("print('noise\\n' * 100_000 + 'GPU 3 has fallen off the bus'); sys.exit(9)")
    words = "its health command exited with code 9 (GPU 3 has fallen off the bus)"
    daemon.wait_for_job("job", lambda job: reason(job, bad).endswith(words))

    # A node that is known to be ill is not used even when the job has no other.
    good.kill()
    (hanging,) = cluster.wait_for_generation(102).workers
    hanging.run("subprocess.Popen(['sleep', '600'])")
    processes = [hanging.process, *hanging.process.children()]
    job = daemon.wait_for_job("job", lambda job: "did not end in 3 s" in reason(job, bad))
    assert (job["state"], len(job["generations"])) == ("waiting", 2)
    wait_until_gone(processes)

    cluster.wait_for_generation(103).finish()
    assert cluster.wait_for_generation(3).ranks_of(bad) == [0]
    assert words in bad.output
