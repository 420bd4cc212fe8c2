"""`elastic-rendezvous report` on real jobs, held against what their workers did."""

import contextlib
import re
import signal

import psutil
import pytest
from playwright.sync_api import expect

from elastic.report.events import read_events
from elastic.report.goodput import Phase, TimeBreakdown, Use
from elastic.report.history import History
from tests.support.browser import browser_page
from tests.support.daemon import Daemon, operate
from tests.support.learning import FOLDER, TOGETHER, finish, learner, start, steps_done, train

MARKUP = "</script><img src=x onerror=alert(1)> &amp;"
# The ranks meet before each fault, so that all have finished the same steps.
FAULTS = f"""
began = time.time()
if at(None, 13) or at(None, 27, generation=2):
    job.mesh.group().barrier()
    if at(1, 13):
        raise ValueError({MARKUP!r})
    print("generation", job.generation, "hangs")
    time.sleep(3600)
"""
DIARY = "if rank == 0: print('diary', job.generation, index, began, time.time())"
STORY = {"settings": "step_time = 0.03", "early": FAULTS, "late": DIARY}


def accounts_of(*paths):
    ((name, events),) = read_events([str(path) for path in paths]).by_job.items()
    return TimeBreakdown(History(name, events.values()))


def diary(cluster):
    """The generation, index, start and end of each step, in order."""
    lines = re.findall(r"diary (.*)\n", "".join(node.stdout for node in cluster.nodes))
    return sorted(tuple(map(float, line.split())) for line in lines)


def test_a_crash_a_killed_node_and_a_join(cluster):
    flags = "--snapshot-every=5", *FOLDER
    a, b, c = start(cluster, 3, "2:3", *flags, **STORY)
    for node in (a, b, c):
        node.wait_for("generation 2 hangs")
    c.kill()
    train(cluster, 3)
    late = "--events=events-3.jsonl", *flags
    d = cluster.add_node("2:3", *late, conf=TOGETHER, script=learner(**STORY))
    train(cluster, 4, 12)
    finish(cluster, a, b, d)
    files = sorted(cluster.folder.glob("events-*"))
    steps = diary(cluster)

    breakdown = accounts_of(*files)

    assert [each.is_failure for each in breakdown.interruptions] == [True, True, False]
    # Any node that stayed knows it all, and this one's times are those of the diary's rank.
    for number, interruption in enumerate(accounts_of(files[0]).interruptions, 1):
        last = [step for step in steps if step[0] == number][-1]
        first = next(step for step in steps if step[0] == number + 1)
        assert interruption.steps_lost == last[1] + 1 - first[1]
        assert interruption.seconds == pytest.approx(first[3] - last[3], abs=0.15)
        assert interruption.phases.keys() == set(Phase) - {Phase.REFORMING, Phase.RESUMING}
    kept = {index: end - began for _, index, began, end in steps}
    assert breakdown.steps_lost == len(steps) - len(kept) > 0
    # A step that the script breaks out of has not finished.
    assert breakdown.step == len(kept) - 1
    assert breakdown.uses[Use.KEPT] == pytest.approx(sum(kept.values()), rel=0.25)

    told = operate(cluster, "report", *files, "--output", "report.html").stderr

    lost = breakdown.steps_lost
    goodput = f"{breakdown.goodput:.1%}"
    summary = f"job: finished, 4 generations, 2 failures, {lost} steps lost, goodput {goodput}\n"
    assert told == summary
    with browser_page() as page:
        troubles = []
        fetched = []
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url := (cluster.folder / "report.html").as_uri())

        expect(page.locator("[data-figure=Goodput]")).to_contain_text(goodput)
        expect(page.locator("svg .name")).to_have_text([node.name for node in (a, b, c, d)])
        expect(page.locator("svg .generation")).to_have_count(4)
        crash, loss, join = page.locator(".interruptions > li").all()
        expect(crash).to_contain_text(f"rank 1 on {b.name}")
        expect(crash.locator("summary")).to_have_text(f"ValueError: {MARKUP}")
        expect(loss).to_contain_text(f"{c.name} was lost")
        expect(join).to_contain_text(f"{d.name} joined")
        assert page.locator("img").count() == 0

        page.locator("svg .mark.lost").hover()
        expect(page.locator("#tip")).to_contain_text(f"{c.name} was lost")
        page.locator(".top .pause").nth(1).click()
        expect(page.locator(":target")).to_contain_text(f"{c.name} was lost")
        page.locator(".top .generation").last.hover()
        page.mouse.down()
        page.mouse.move(1250, 300)
        page.mouse.up()
        expect(page.locator("svg .generation")).to_have_count(1)
        page.get_by_text("Show all").click()
        expect(page.locator("svg .generation")).to_have_count(4)
        assert (troubles, fetched) == ([], [url])


@pytest.mark.long
def test_a_hang_a_frozen_node_and_a_lost_coordinator_in_one_shared_file(cluster):
    flags = "--events=events.jsonl", "--snapshot-every=5", "--hang-timeout=2"
    script = learner(**STORY | {"early": "began = time.time(); at(1, 13) and hang()"})
    conf = f"{TOGETHER},heartbeat_timeout=4"
    nodes = []
    for rank in range(4):
        ranked = "--rdzv-backend=c10d", f"--node-rank={rank}"
        nodes.append(cluster.add_node("2:4", *flags, *ranked, conf=conf, script=script))
        nodes[0].wait_for_event("join", node=nodes[0].name)
    host, a, b, frozen = nodes
    train(cluster, 2, 12)
    for process in (*frozen.descendants(), psutil.Process(frozen.pid)):
        process.suspend()
    train(cluster, 3, 12)
    below = frozen.descendants()
    frozen.kill()
    for process in below:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    host.kill()
    train(cluster, 4, 12)
    finish(cluster, a, b)

    breakdown = accounts_of(cluster.folder / "events.jsonl")

    hang, freeze, loss = breakdown.interruptions
    assert hang.is_failure and freeze.is_failure and loss.is_failure
    assert f"rank 1 on {a.name}" in hang.cause and hang.phases[Phase.NOTICING] > 1.5
    assert frozen.name in freeze.cause and freeze.phases[Phase.NOTICING] > 2
    assert host.name in loss.cause
    # A kill may come between a step's end in the script, and in the loop.
    done = steps_done(cluster)
    assert breakdown.steps_lost == pytest.approx(len(done) - len(set(done)), abs=2)
    operate(cluster, "report", "events.jsonl", "-o", "report.html")


@pytest.mark.long
def test_a_job_that_is_stopped_launched_again_and_fails(cluster):
    daemon = Daemon(cluster)
    flags = "--events=events.jsonl", *FOLDER
    nodes = [daemon.add_node("job", 2, *flags, script=learner()) for _ in range(2)]
    train(cluster, 1, 10)
    for node in nodes:
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [143, 143]
    done = len(steps_done(cluster))
    crash = learner(early=f"if index == {done + 5}: job.mesh.group().barrier(); 1 / (rank - 1)")
    nodes = [daemon.add_node("job", 2, *flags, script=crash) for _ in range(2)]
    assert [node.wait() for node in nodes] == [1, 1]

    breakdown = accounts_of(cluster.folder / "events.jsonl")

    stop, failure = breakdown.interruptions
    assert (stop.is_failure, stop.steps_lost) == (False, 0)
    assert "is leaving (SIGTERM)" in stop.cause and stop.away == breakdown.uses[Use.AWAY] > 0
    assert failure.is_failure and failure.successor is None
    assert breakdown.step == done + 5
    told = operate(cluster, "report", "events.jsonl", "-o", "report.html").stderr
    assert told.startswith("job: failed, 2 generations, 1 failure, 0 steps lost")
    assert "ZeroDivisionError" in (cluster.folder / "report.html").read_text()


@pytest.mark.long
def test_a_script_with_its_own_loop_has_recoveries_but_no_goodput(cluster):
    script = "import os, sys; sys.exit(os.environ['ELASTIC_GENERATION'] == '1')"
    cluster.run("--max-restarts=1", "--events=events.jsonl", cluster.write("train.py", script))

    told = operate(cluster, "report", "events.jsonl", "-o", "report.html").stderr

    assert told.endswith(": finished, 2 generations, 1 failure\n")
    assert "They need a script that uses job.steps" in (cluster.folder / "report.html").read_text()
