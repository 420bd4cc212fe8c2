"""The three commands, on any Python and with no framework."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import elastic
from tests.support.cluster import PUPPET
from tests.support.daemon import Daemon, jobs_in

pytestmark = pytest.mark.any_stack

COMMANDS = {
    name: [str(Path(sys.executable).with_name(name))]
    for name in ("elastic-run", "elastic-ckpt", "elastic-rendezvous")
}
PLAIN_SCRIPT = f"""
    import sys
    was_warm = "numpy" in sys.modules
    import numpy, runpy
    runpy.run_path({PUPPET!r}, {{"was_warm": was_warm}})
"""


def test_a_plain_script_is_warm_through_a_kill_and_a_join(cluster):
    how = {"script": [cluster.write("train.py", PLAIN_SCRIPT)], "conf": "last_call_timeout=600"}
    # Whatever this Python has deprecated, the launcher must not use.
    how["env"] = {"PYTHONWARNINGS": "error"}
    a, b = cluster.start(2, "1:2", **how)
    cluster.wait_for_generation(1)

    b.kill()
    assert cluster.wait_for_generation(2).ranks_of(a) == [0]
    c = cluster.add_node("1:2", **how)

    third = cluster.wait_for_generation(3)
    assert [worker.ask("was_warm") for worker in third.workers] == [True, True]
    third.finish()
    assert (a.wait(), c.wait()) == (0, 0)
    launchers_lines = [line for line in (a.stderr + c.stderr).splitlines() if line[:5] != "[rank"]
    assert [line for line in launchers_lines if "Warning" in line] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_version_names_the_stack_and_imports_none_of_it(cluster, command):
    installed = {found.name.lower(): found.version for found in metadata.distributions()}
    expected = [f"elastic-run {installed['elastic-run']}", f"Python {platform.python_version()}"]
    for name in ("paddlepaddle", "torch", "transformers"):
        if name in installed:
            expected.append(f"{name} {installed[name]}")
        cluster.write(f"broken/{name.replace('paddlepaddle', 'paddle')}.py", "raise SystemExit(9)")

    done = cluster.run("--version", program=COMMANDS[command], env={"PYTHONPATH": "broken"})

    assert done.stdout.splitlines() == expected


def test_elastic_ckpt_reads_a_checkpoint(cluster):
    elastic.checkpoint.save({"weight": np.ones((3, 2))}, cluster.folder / "saved", alone=True)

    listing = cluster.run("inspect", "saved", program=COMMANDS["elastic-ckpt"])

    assert "weight" in listing.stdout


def test_the_daemon_serves_its_page_and_its_metrics(cluster):
    daemon = Daemon(cluster)

    assert jobs_in(daemon.operate("status", "--json")) == {}
    assert "<html" in daemon.get("/")
    assert "# TYPE" in daemon.get("/metrics")
