"""What an operator learns of a real job's past: in the JSON, from `status`, and in a browser."""

import json
import signal
import sqlite3
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.cluster import DEADLINE
from tests.support.daemon import Daemon, jobs_in, wait_for_state
from tests.support.learning import learner, train


@pytest.fixture
def page(cluster):
    """Closed before the cluster is, which allows no process to be left."""
    with browser_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def restart(daemon):
    daemon.node.kill()
    daemon.start()


def wait_until_abandoned(daemon):
    return daemon.wait_for_job("job", lambda job: job["state"] == "abandoned")


def has_saved_figures(daemon):
    with closing(sqlite3.connect(daemon.data_dir / "jobs.sqlite")) as database:
        (record,) = database.execute("SELECT record FROM jobs").fetchone()
    return "totals" in json.loads(record)


def gone(job):
    return {each["node"]: (each["state"], each["reason"]) for each in job["departures"]}


def test_a_failed_job_shows_its_error_as_text_with_the_traceback(cluster, page):
    daemon = Daemon(cluster)
    scripts = {
        "markup": "raise ValueError('<b>x</b>')",
        "ours": "import elastic; raise elastic.TrainingError('Use a <b>batch</b>.\\nOr two.')",
        "wordy": "raise KeyError('k' * 50_000)",
    }
    nodes = [
        daemon.add_node(name, "1:2", "--max-restarts=1", script=[cluster.write(f"{name}.py", code)])
        for name, code in scripts.items()
    ]
    assert [node.wait() for node in nodes] == [1, 1, 1]
    restart(daemon)

    jobs = jobs_in(daemon.operate("status", "--json"))
    assert jobs == daemon.jobs()
    assert jobs["markup"]["error"] == "ValueError: <b>x</b>"
    assert jobs["ours"]["error"] == "TrainingError: Use a <b>batch</b>."
    assert jobs["ours"]["generations"][-1]["traceback"].endswith("\nOr two.")
    assert jobs["wordy"]["error"].startswith("KeyError: 'kkk")
    assert "code 1 (ValueError: <b>x</b>)" in daemon.operate("status").stdout
    assert 'markup.py", line 1' in daemon.operate("status", "markup").stdout

    page.goto(daemon.url)
    panel = page.locator(".job", has_text="markup")
    expect(panel.locator(".row .error")).to_have_text("ValueError: <b>x</b>")
    panel.locator("h2").click()
    expect(panel.locator("pre")).to_be_visible()
    expect(panel.locator("pre")).to_contain_text('markup.py", line 1')
    expect(panel.locator(".failure summary")).to_contain_text(["in generations 1, 2"])
    expect(page.locator("b", has_text="x")).to_have_count(0)


def test_every_node_that_goes_is_named_with_the_reason(cluster, page):
    daemon = Daemon(cluster)
    (a, b, c), _ = daemon.start_job("job", "2:3", 3, conf="last_call_timeout=600")
    spare, leaver = (daemon.add_node("job", "2:3", conf="last_call_timeout=600") for _ in range(2))
    wait_for_state(spare, "spare")
    wait_for_state(leaver, "spare")
    page.goto(daemon.url)
    reason = page.locator(".row .reason")
    lost = ("lost", "connection closed")

    spare.kill()
    leaver.signal(signal.SIGTERM)
    leaver.wait()

    job = daemon.wait_for_job("job", lambda job: len(job["nodes"]) == 3 and len(gone(job)) == 2)
    assert gone(job) == {spare.name: lost, leaver.name: ("left", "SIGTERM")}
    assert (job["state"], job["reason"]) == ("running", "")
    expect(page.locator(".gone", has_text=spare.name)).to_contain_text("connection closed")
    assert f"{spare.name} lost" in " ".join(daemon.operate("status").stdout.split())

    a.signal(signal.SIGKILL)
    b.signal(signal.SIGKILL)

    job = daemon.wait_for_job("job", lambda job: job["state"] == "waiting" and len(gone(job)) == 4)
    for text in (job["reason"], daemon.operate("status").stdout):
        assert a.name in text and b.name in text and "were lost (connection closed)" in text
    expect(reason).to_have_text(job["reason"])
    assert "1 of the 2 needed" in job["reason"] and spare.name not in job["reason"]

    c.kill()
    wait_until_abandoned(daemon)
    restart(daemon)

    job = wait_until_abandoned(daemon)
    assert [gone(job)[node.name] for node in (a, b, c, spare)] == [lost] * 4
    assert len(job["departures"]) == 5
    expect(reason).to_contain_text(f"and {c.name} were lost")
    assert c.name in daemon.operate("status").stdout


def test_the_last_figures_stay_and_a_relaunch_follows_an_outage(cluster, page):
    daemon = Daemon(cluster)
    node = daemon.add_node("job", "1:2", script=learner())
    train(cluster, 1)
    seen = daemon.wait_for_job("job", lambda job: job["training"] and job["training"]["step"])

    node.kill()

    last = wait_until_abandoned(daemon)
    noticed = time.time()
    assert last["training"]["step"] >= seen["training"]["step"]
    for _ in range(2):
        restart(daemon)
        assert wait_until_abandoned(daemon) == last
    goodput = f"{last['training']['goodput']:.1%}"
    assert goodput in daemon.operate("status").stdout
    page.goto(daemon.url)
    expect(page.locator(".figures")).to_contain_text(f"step {last['training']['step']:,}")

    daemon.add_node("job", "1:2", script=learner())

    job = daemon.wait_for_job("job", lambda job: len(job["generations"]) == 2)
    first, second = job["generations"]
    assert first["started"] < first["ended"] < noticed < second["started"]
    loss = f"{node.name} was lost (connection closed)"
    rows = daemon.operate("status", "job").stdout.splitlines()[-3:]
    assert [row.split()[0] for row in rows] == ["1", "outage", "2"] and loss in rows[1]
    expect(page.locator(".generations li")).to_contain_text(["so far", loss, "1 node joined"])
    times = [second["started"] - first["ended"], first["ended"] - first["started"]]
    expect(page.locator(".lasted")).to_contain_text(["so far", *(f"{int(t)} s" for t in times)])


@pytest.mark.parametrize("how", ["SIGTERM", "SIGKILL"])
@pytest.mark.long_except("SIGTERM")
def test_the_figures_outlive_nodes_that_go_while_the_daemon_is_away(cluster, how):
    daemon = Daemon(cluster)
    node = daemon.add_node("job", "1:2", script=learner(), conf="heartbeat_timeout=3")
    seen = daemon.wait_for_job("job", lambda job: job["training"] and job["training"]["step"])
    if how == "SIGKILL":
        cluster.wait_until(lambda: has_saved_figures(daemon), "a save", recheck=0.2)

    daemon.node.signal(signal.Signals[how])
    daemon.node.wait()
    away = time.time()
    node.kill()
    daemon.start()

    before = daemon.jobs()["job"]["training"]
    job = daemon.wait_for_job("job", lambda job: job["departures"])
    assert job["training"] == before and before["step"] >= seen["training"]["step"]
    assert job["generations"][0]["ended"] < away
    assert f"{node.name} was lost (it did not reconnect)" in job["reason"]


def test_another_token_is_told_from_a_daemon_that_is_away(cluster):
    cluster.environment["ELASTIC_TOKEN"] = "the first token"
    daemon = Daemon(cluster)
    with browser_page(http_credentials={"username": "", "password": "the first token"}) as page:
        page.goto(daemon.url)
        expect(page.locator("#link")).to_have_text("live")

        daemon.node.kill()

        expect(page.locator("#notice")).to_contain_text("The daemon is unreachable")

        cluster.environment["ELASTIC_TOKEN"] = "the second token"
        with page.expect_response(
            lambda response: response.status == 401, timeout=DEADLINE * 1000
        ) as refusal:
            daemon.start()

        expect(page.locator("#notice")).to_contain_text("The token was refused")
        # A browser with a window would hold the request behind its dialog for a password.
        assert "Basic" not in refusal.value.headers["www-authenticate"]
    old = {"ELASTIC_TOKEN": "the first token"}
    assert "the token was refused" in daemon.operate("status", code=3, env=old).stderr
    answer = daemon.get("/status.json", 401, Authorization="Bearer the first token")
    assert answer.startswith("The token was refused")
