"""Notices that a machine is about to be reclaimed. The clouds are a stand-in on loopback."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import elastic
from elastic.launcher.platform.preemption import time_left
from tests.support.cluster import DEADLINE, PUPPET
from tests.support.learning import (
    FOLDER,
    finish,
    learner,
    no_step_was_repeated,
    start,
    step_in,
    steps_done,
    train,
)

NOW = datetime(2037, 1, 5, 8, 20, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("notice", "left"),
    [
        ("", math.inf),
        ("1\n", math.inf),
        ("25s\n", 25),
        ("0s", 2),
        ("it took 5s to ask", math.inf),
        ('{"time": "2037-01-05T08:22:00Z"}', 120),
        ("2037-01-05T09:21:00.5+01:00", 60.5),
        ("Mon, 05 Jan 2037 08:20:30 GMT, or 2037-01-05T08:22:00Z", 30),
        ("2037-01-05T08:19:59Z warning: ends at 2037-01-05T08:22:00Z", 120),
        ("bash: warning: setlocale: LC_ALL: cannot change locale\n25s", 25),
        ("2037-01-05 08:22:00+00:00", 120),
        ("2037-01-05 09:22:00 +0100", 120),
        ("2037-01-05T09:22:00,5+01:00", 120.5),
        ("2037-01-05T08:22Z", 120),
        ("2037-01-05 08:22:00 UTC", 120),
        ("Mon, 05 Jan 2037 09:22:00 +0100", 120),
        ("Mon Jan  5 08:22:00 UTC 2037", 120),
        ("2037-01-05 08:22:00", math.inf),
        ("2037-01-05T08:20:00Z", math.inf),
        ("2037-13-45T08:22:00Z 99 Foo 2037 08:20:30 GMT", math.inf),
    ],
)
def test_the_time_that_a_notice_leaves(notice, left):
    assert time_left(notice, NOW) == left


@pytest.mark.long_except("file")
@pytest.mark.parametrize(
    "flag", ["--notice-file=notice", "--notice-command=cat notice"], ids=["file", "command"]
)
def test_a_node_with_a_notice_hands_over_and_the_job_goes_on(cluster, flag):
    flags = (*FOLDER, "--snapshot-every=1000000", "--max-restarts=0")
    (stays,) = start(cluster, 1, "1:2", *flags)
    spot = cluster.add_node("1:2", *flags, flag, conf="last_call_timeout=600", script=learner())
    train(cluster, 1)

    os.rename(cluster.write("draft", "25s"), cluster.folder / "notice")

    assert spot.wait() == 143
    step = stays.wait_for_event("resume", source="memory")["step"]
    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) == step
    train(cluster, 2)
    finish(cluster, stays)
    assert no_step_was_repeated(cluster)
    assert re.search(r"is leaving \(a notice .*; within 25 s\)", stays.stderr)
    assert "may be missed" not in spot.stderr


def test_workers_that_do_not_stop_are_killed_at_the_notices_deadline(cluster):
    node = cluster.launch("--notice-command=cat notice", "--shutdown-timeout=3600", PUPPET)
    (worker,) = cluster.wait_for_generation(1).workers
    worker.run("signal.signal(signal.SIGTERM, lambda number, _: report(number))")

    os.rename(cluster.write("draft", "2s"), cluster.folder / "notice")

    assert worker.next_report() == signal.SIGTERM
    assert node.wait() == 143


@pytest.mark.long
def test_a_script_that_lingers_after_its_hand_over_is_killed_at_the_notices_deadline(cluster):
    script = learner(before="import atexit; atexit.register(hang)")
    node = cluster.launch("--notice-file=notice", "--shutdown-timeout=3600", *FOLDER, *script)
    train(cluster, 1)

    os.rename(cluster.write("draft", "5s"), cluster.folder / "notice")

    assert node.wait() == 143 and "hanging" in node.stdout
    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) == len(steps_done(cluster))


@pytest.mark.long
def test_a_notice_cuts_short_a_stop_that_has_begun(cluster):
    flags = "--notice-file=notice", "--shutdown-timeout=3600", "--nproc-per-node=2"
    node = cluster.launch(*flags, "--max-restarts=1", PUPPET)
    failing, slow = cluster.wait_for_generation(1).workers
    slow.run("signal.signal(signal.SIGTERM, lambda number, _: report(number))")
    failing.do("sys.exit(1)")
    assert slow.next_report() == signal.SIGTERM

    os.rename(cluster.write("draft", "2s"), cluster.folder / "notice")

    assert node.wait() == 143


def test_a_node_that_starts_with_a_notice_leaves_at_once(cluster):
    cluster.write("notice", "")

    node = cluster.add_node("2", "--notice-file=notice")

    assert node.wait() == 143
    assert f"a notice in {cluster.folder}/notice; within 30 s" in node.stderr


@pytest.mark.long_except("exit 255")
@pytest.mark.parametrize("end", ["exit 7", "exit 255", "ulimit -c 0; kill -SEGV $$"])
def test_a_broken_command_is_named_and_the_job_goes_on(cluster, end):
    node = cluster.launch(f"--notice-command=sh -c 'echo no route >&2; {end}'", PUPPET)

    how = "exited with code " + end[5:] if end.startswith("exit") else "was killed by SIGSEGV"
    node.wait_for(rf"--notice-command {how} \(no route\), so a notice may be missed")

    cluster.wait_for_generation(1).finish()
    assert node.wait() == 0


def test_a_restart_is_not_taken_for_a_notice(cluster):
    command = "sh -c 'trap \"exit 0\" TERM; touch asking; sleep 600 & wait'"
    node = cluster.launch(
        f"--notice-command={command}", "--nproc-per-node=2", "--max-restarts=1", PUPPET
    )
    failing, slow = cluster.wait_for_generation(1).workers
    slow.run("signal.signal(signal.SIGTERM, lambda *_: subprocess.run(['sleep', '.2']) and exit())")
    cluster.wait_until((cluster.folder / "asking").exists, "the command", recheck=0.02)

    failing.do("sys.exit(1)")

    cluster.wait_for_generation(2).finish()
    assert node.wait() == 0 and "notice" not in node.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--notice-file=.", "is a folder"),
        ("--notice-command=no-such-program", "--notice-command names 'no-such-program'"),
        ("--notice-command=sh -c '", "Check its quotes"),
    ],
)
def test_a_bad_flag_is_named(cluster, flag, message):
    assert message in cluster.run(flag, PUPPET, code=2).stderr


def answers(is_reclaimed):
    """By method and path: the header that it demands, and the body."""
    events = [("Freeze", "vm_1", "08:20:05"), ("Preempt", "vm_11", "08:20:10")]
    events += [("Preempt", "vm_1", "08:20:30")] * is_reclaimed
    scheduled = [
        {"EventType": kind, "Resources": [name], "NotBefore": f"Mon, 05 Jan 2037 {time} GMT"}
        for kind, name, time in events
    ]
    action = json.dumps({"action": "terminate", "time": "2037-01-05T08:22:00Z"})
    return {
        "PUT /latest/api/token": ("X-aws-ec2-metadata-token-ttl-seconds: 60", "abc"),
        "GET /latest/meta-data/spot/instance-action": (
            "X-aws-ec2-metadata-token: abc",
            action if is_reclaimed else None,
        ),
        "GET /computeMetadata/v1/instance/preempted": (
            "Metadata-Flavor: Google",
            str(is_reclaimed).upper(),
        ),
        "GET /metadata/instance/compute/name": ("Metadata: true", "vm_1"),
        "GET /metadata/scheduledevents": (
            "Metadata: true",
            json.dumps({"DocumentIncarnation": 2, "Events": scheduled}, indent=1),
        ),
    }


class Metadata(BaseHTTPRequestHandler):
    def do_GET(self):
        request = f"{self.command} {self.path.partition('?')[0]}"
        header, body = answers(self.server.is_reclaimed)[request]
        if header not in str(self.headers) or body is None:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(body.encode())

    do_PUT = do_GET


@pytest.mark.skipif(not shutil.which("curl") and not os.getenv("CI"), reason="needs curl")
@pytest.mark.parametrize(("cloud", "left"), [("AWS", 120), ("Google Cloud", 25), ("Azure", 30)])
def test_the_recipes_of_the_docs(cloud, left):
    page = (Path(__file__).parents[3] / "docs/guides/spot.md").read_text()
    recipe = re.search(rf"(?s)### {cloud}\n.*?```sh\n(.*?)```", page)[1]

    def ask(is_reclaimed):
        server.is_reclaimed = is_reclaimed
        return subprocess.run(["sh", "-c", script], capture_output=True, timeout=DEADLINE)

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        script, changes = re.subn(r"http://[^/]+", f"http://127.0.0.1:{server.server_port}", recipe)
        # So that nothing but the stand-in is ever asked.
        assert changes == 1 and not re.search(r"169\.254|\.internal|https:", script)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            before = ask(False)
            after = ask(True)
        finally:
            server.shutdown()

    assert (before.returncode, after.returncode) == (1, 0)
    assert time_left(after.stdout.decode(), NOW) == left
