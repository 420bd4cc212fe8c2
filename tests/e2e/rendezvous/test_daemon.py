"""One daemon with a --data-dir, and real launchers."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.support.browser import browser_page
from tests.support.cluster import DEADLINE, free_port
from tests.support.daemon import (
    Daemon,
    add_node,
    is_undisturbed,
    jobs_in,
    operate,
    states,
    wait_for_state,
)

FORMAT_1 = (Path(__file__).parents[2] / "data/data_dir_format_1.sql").read_text()
HOSTILE = "<img src=x onerror=alert(1)> \"'; DROP TABLE jobs;-- ../模型\x1b[2J\n"


def write_records(cluster, script):
    path = cluster.folder / "records" / "jobs.sqlite"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_jobs_with_odd_names_do_not_touch_each_other(cluster):
    daemon = Daemon(cluster)
    # The last is not UTF-8.
    names = ["a", "a/b", "A", HOSTILE, "caf\udce9"]
    nodes = {name: daemon.add_node(name, "1:2") for name in names}
    first = {name: cluster.wait_for_generation(1, name) for name in names}

    first["a/b"].workers[0].do("sys.exit(1)")
    second = cluster.wait_for_generation(2, "a/b")
    for name in ("a", "caf\udce9"):
        daemon.operate("stop", name)
        assert nodes[name].wait() == 128 + signal.SIGTERM

    assert all(is_undisturbed(cluster, g) for g in (second, first["A"], first[HOSTILE]))
    jobs = jobs_in(daemon.operate("status", "--json"))
    assert {name: (job["state"], job["restart_count"]) for name, job in jobs.items()} == {
        "a": ("stopped", 0),
        "a/b": ("running", 1),
        "A": ("running", 0),
        HOSTILE: ("running", 0),
        "caf\\udce9": ("stopped", 0),
    }
    assert "\x1b" not in daemon.node.output + daemon.operate("status").stdout
    assert {path.stem for path in daemon.data_dir.iterdir()} == {"jobs", "lock"}


def test_every_job_outlives_a_killed_daemon(cluster):
    daemon = Daemon(cluster)
    (done,), finished = daemon.start_job("done", "1:2", 1)
    finished.finish()
    assert done.wait() == 0
    # With plain c10d, on the daemon's own machine: it must leave the port free.
    add_node(cluster, "c10d", "1:2", "--rdzv-backend=c10d")
    (lost, _), first = daemon.start_job("pair", "2", 2, "--max-restarts=2")
    first.workers[0].do("sys.exit(1)")
    running = [cluster.wait_for_generation(2, "pair"), cluster.wait_for_generation(1, "c10d")]
    daemon.operate("resize", "pair", "1:3")
    before = daemon.jobs()

    daemon.node.kill()
    lost.wait_for("cannot reach the coordinator")
    daemon.start()

    daemon.wait_for_members("pair", 2)
    daemon.wait_for_members("c10d", 1)
    assert daemon.jobs() == before
    assert all(is_undisturbed(cluster, generation) for generation in running)
    lost.kill()
    assert cluster.wait_for_generation(3, "pair").variable("WORLD_SIZE") == "1"
    assert daemon.jobs()["pair"]["restarts_spent"] == 1


@pytest.mark.long
def test_a_node_that_dies_while_the_daemon_is_away_is_missed_by_name(cluster):
    daemon = Daemon(cluster)
    (lost, _), _ = daemon.start_job("job", "2", 2, conf="heartbeat_timeout=2")
    daemon.operate("resize", "job", "1:2")

    daemon.node.kill()
    lost.kill()
    daemon.start()

    assert cluster.wait_for_generation(2).variable("WORLD_SIZE") == "1"
    cause = daemon.jobs()["job"]["generations"][-1]["reason"]
    assert cause == f"{lost.name} was lost (it did not reconnect)"


def test_sigterm_ends_the_daemon_and_no_job(cluster):
    daemon = Daemon(cluster)
    (node,), first = daemon.start_job("job", "1:2", 1)
    with grpc.insecure_channel(daemon.endpoint, [("grpc.enable_http_proxy", 0)]) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        news = health.Watch(health_pb2.HealthCheckRequest(), timeout=DEADLINE)
        assert next(news).status == health_pb2.HealthCheckResponse.SERVING

        daemon.node.signal(signal.SIGTERM)

        assert next(news).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert daemon.node.wait() == 0
    assert "stopped; running jobs go on" in daemon.node.stderr.splitlines()[-1]
    daemon.start()
    daemon.wait_for_members("job", 1)
    assert is_undisturbed(cluster, first)
    first.finish()
    assert node.wait() == 0


@pytest.mark.long
def test_a_second_daemon_gets_neither_the_folder_nor_the_ports(cluster):
    daemon = Daemon(cluster)

    def rejection(folder, *flags):
        words = ["serve", "--data-dir", folder, "--listen", free_port(), *flags]
        return operate(cluster, *words, code=2).stderr

    assert "another daemon is using" in rejection(daemon.data_dir)
    assert "in use. Give another --listen" in rejection("other", "--listen", daemon.port)
    assert "in use. Give another --http" in rejection("other", "--http", daemon.http_port)
    assert "cannot use --data-dir" in rejection(cluster.write("file", ""))
    assert daemon.jobs() == {}


def test_records_of_format_1_always_open(cluster):
    write_records(cluster, FORMAT_1)

    jobs = Daemon(cluster, "--keep-finished=inf").jobs()

    llama = jobs["llama"]
    assert (llama["state"], jobs["old"]["state"]) == ("running", "stopped")
    assert (llama["max_nodes"], llama["restarts_spent"], llama["restart_count"]) == (3, 1, 1)
    assert [(node["name"], node["first_rank"], node["state"]) for node in llama["nodes"]] == [
        ("gpu1-15005", 0, "missing"),
        ("gpu2-15006", 4, "missing"),
    ]
    assert llama["generations"][1]["reason"] == "rank 0 on gpu1-15005 exited with code 1"


def test_a_job_that_ended_long_ago_is_forgotten_for_good(cluster):
    path = write_records(cluster, FORMAT_1)
    daemon = Daemon(cluster)

    with closing(sqlite3.connect(path)) as database:
        names = lambda: database.execute("SELECT name FROM jobs").fetchall()  # noqa: E731
        cluster.wait_until(lambda: names() == [("llama",)], "the old job to go", recheck=0.05)
    assert list(daemon.jobs()) == ["llama"]


DAMAGE = {
    "newer file": (f"{FORMAT_1} PRAGMA user_version = 2", "has format 2.*Upgrade"),
    "newer job": (FORMAT_1.replace('"format":1', '"format":2'), "'llama'.*has format 2.*Upgrade"),
    "cut record": (f"{FORMAT_1} UPDATE jobs SET record = substr(record, 1, 99)", "not a record"),
    "no record": (f"{FORMAT_1} UPDATE jobs SET record = NULL", "not a record"),
    "bad members": (FORMAT_1.replace('",4]', '","four"]'), "not a record"),
    "another program's": ("CREATE TABLE invoices (total)", "no such table.*Move it away"),
    "cut file": (FORMAT_1, "malformed.*Move it away"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.long_except("newer file", "newer job", "cut file")
def test_records_that_cannot_be_read_are_refused_and_left_alone(cluster, damage):
    script, message = DAMAGE[damage]
    path = write_records(cluster, script)
    if damage == "cut file":
        path.write_bytes(path.read_bytes()[:5000])
    before = path.read_bytes()

    refused = operate(cluster, "serve", "--listen", free_port(), "--data-dir", path.parent, code=2)

    refused.wait_for(message)
    assert path.read_bytes() == before


def test_the_page_and_the_metrics_follow_real_jobs(cluster):
    daemon = Daemon(cluster)
    flags = ["--nproc-per-node=2", "--mesh=dp=auto,tp=2"]
    conf = "set_aside_after=1"
    (bad, good), first = daemon.start_job(HOSTILE, "2", 2, *flags, "--max-restarts=1", conf=conf)
    waiting = daemon.add_node("other", "2")
    wait_for_state(waiting, "waiting")

    with browser_page() as page:
        errors = []
        requests = []
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(daemon.url)
        job = page.locator(".job").first

        def expect_ranks(generation, node):
            cells = job.locator(".node", has_text=node.name).locator(".rank")
            expect(cells).to_have_text([str(rank) for rank in generation.ranks_of(node)])

        expect_ranks(first, bad)
        expect_ranks(first, good)
        assert job.locator("h2").text_content() == HOSTILE
        expect(page.locator("summary").last).to_contain_text("1 of the 2 needed are here")

        spare = daemon.add_node(HOSTILE, "2", *flags, "--max-restarts=1", conf=conf)
        expect(job.locator(".other")).to_contain_text([f"spare{spare.name}the job has its 2"])

        culprit = first.on(bad)[0]
        culprit.do("sys.exit(7)")
        expect_ranks(cluster.wait_for_generation(2), spare)
        cause = f"rank {culprit.rank} on {bad.name} exited with code 7"
        expect(job.locator(".cause")).to_have_text([cause, "2 nodes joined"])
        expect(job.locator(".other")).to_contain_text([f"set-aside{bad.name}it failed once"])
        expect(page.locator("main img")).to_have_count(0)
    assert errors == []
    assert [url for url in requests if not url.startswith(daemon.url)] == []

    samples = {
        (sample.name, sample.labels.get("state")): sample.value
        for family in text_string_to_metric_families(daemon.get("/metrics"))
        for sample in family.samples
        if sample.labels.get("elastic_job") == HOSTILE
    }
    assert samples["elastic_job_generation", None] == 2
    assert samples["elastic_job_world_size", None] == 4
    assert samples["elastic_job_nodes", "set-aside"] == 1
    assert states(daemon.jobs()[HOSTILE])[bad.name] == "set-aside"
    daemon.wait_for_job("other", lambda job: states(job) == {waiting.name: "waiting"})
