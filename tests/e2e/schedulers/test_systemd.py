"""The daemon's unit. No systemd runs here."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.e2e.schedulers.hosts import first_process
from tests.support.cluster import DEADLINE
from tests.support.daemon import operate

NAME = "elastic-rendezvous.service"
UNIT = (Path(__file__).parents[3] / "deploy/systemd" / NAME).read_text()
INSTALLED = UNIT.replace("/opt/elastic/bin", str(Path(sys.executable).parent))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(cluster):
    def faults(text):
        command = ["systemd-analyze", "verify", cluster.write(NAME, text)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
        # It exits 0 on a key that it does not know, and also speaks of this machine's units.
        return [line for line in done.stderr.splitlines() if NAME in line]

    assert faults(INSTALLED) == []
    assert faults(INSTALLED.replace("DynamicUser", "DynamicUsers"))


@pytest.mark.root("a network of its own")
def test_the_units_command_serves_with_its_token_and_stops_cleanly(cluster, hosts):
    token = cluster.write("credentials/token", "secret")
    folders = {"STATE_DIRECTORY": "state", "CREDENTIALS_DIRECTORY": Path(token).parent}
    command = re.search(r"ExecStart=(.*)", INSTALLED.replace("\\\n", " "))[1]
    head = hosts.add("head")
    other = hosts.add("other")

    daemon = hosts.launch("head", *shlex.split(Template(command).substitute(folders)))

    daemon.wait_for("listening on")
    status = ("status", "--endpoint", head.address)
    operate(cluster, *status, "--token-file", token, machine=other)
    operate(cluster, *status, machine=other, code=3)
    first_process(daemon).terminate()
    assert daemon.wait() == 0 and (cluster.folder / "state/jobs.sqlite").exists()
