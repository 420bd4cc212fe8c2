"""The report's reading and sums, on files that no short job would write."""

import json
import random
from pathlib import Path

import pytest
from playwright.sync_api import expect

from elastic.report import render
from elastic.report.events import read_events
from elastic.report.goodput import Phase, TimeBreakdown, Use
from elastic.report.history import History
from elastic.report.timeline import timeline
from tests.support.browser import browser_page, text_faults
from tests.support.daemon import operate

RELEASED = Path(__file__).parents[2] / "data/events-0.1.jsonl"
EPOCH = 1_800_000_000
MOMENTS = ("time", "entered", "first_began", "first_finished", "last_finished")


def event(time, kind, **fields):
    head = {"version": 1, "time": EPOCH + time, "event": kind, "job": "job", "skew": 0}
    return head | {"id": f"{kind}/{time}/{fields.get('node')}"} | fields


def generation(time, number, nodes, restarts=None, **fields):
    fields |= {"generation": number, "restart_count": number - 1 if restarts is None else restarts}
    fields |= {"world_size": len(nodes), "mesh": "dp=auto", "nodes": [{"name": n} for n in nodes]}
    return event(time, "generation", reason="why", **fields)


def progress(began, number, first, stop, final=True):
    """Of steps that take a second each, after a second of restoring."""
    end = began + stop - first
    moments = [EPOCH + time for time in (end, began - 1, began, began + 1, end)]
    fields = {"first_step": first, "step": stop, "steps": stop - first, "final": final}
    fields |= {"generation": number, "step_seconds": stop - first}
    return event(end, "progress", **fields) | dict(zip(MOMENTS, moments, strict=True))


# Steps 0 to 50, 10 s until a node is missed, and steps 40 to 100.
STORY = [
    *(event(0, "join", node=node, reason="joined") for node in ("a-1", "b-1")),
    generation(0, 1, ["a-1", "b-1"]),
    progress(5, 1, 0, 50),
    event(65, "leave", node="b-1", reason="b-1 was lost (no heartbeat)"),
    generation(70, 2, ["a-1"], stopping=2, forming=3),
    event(75, "resume", generation=2, step=40, source="memory"),
    progress(75, 2, 40, 100),
    event(140, "end", outcome="finished"),
]


def write(path, events):
    path.write_text("".join(json.dumps(line) + "\n" for line in events))
    return str(path)


def read(*paths):
    ((name, events),) = read_events(paths).by_job.items()
    history = History(name, events.values())
    return history, TimeBreakdown(history)


def ahead(events, seconds, **changes):
    return [
        line | {name: line[name] + seconds for name in MOMENTS if name in line} | changes
        for line in events
    ]


def test_every_second_has_one_use(tmp_path):
    _, breakdown = read(write(tmp_path / "events", STORY))

    (loss,) = breakdown.interruptions
    assert list(loss.phases.values()) == [10, 2, 3, 4, 1, 1]
    assert (loss.steps_lost, loss.seconds_lost, loss.is_failure) == (10, 10, True)
    uses = {Use.STARTING: 5, Use.KEPT: 100, Use.LOST: 10, Use.RECOVERING: 20, Use.ENDING: 5}
    assert {use: spent for use, spent in breakdown.uses.items() if spent} == uses
    assert breakdown.goodput == 100 / 140


@pytest.mark.parametrize("skew", [3600, None])
@pytest.mark.parametrize("order", [1, -1])
def test_files_from_nodes_whose_clocks_differ_tell_one_story(tmp_path, skew, order):
    first = write(tmp_path / "first", ahead(STORY[:6], 0, skew=skew and 0))
    second = write(tmp_path / "second", ahead(STORY[4:], 3600, skew=skew))

    history, breakdown = read(*[first, second][::order])

    assert [each.number for each in history.generations] == [1, 2]
    assert (breakdown.goodput, breakdown.steps_lost) == (100 / 140, 10)


def test_a_killed_job_is_known_to_have_reached_the_step_that_it_resumes_at(tmp_path):
    events = [
        generation(0, 1, ["a-1"]),
        progress(5, 1, 0, 50, final=False),
        generation(1000, 2, ["a-2"], restarts=0),
        event(1005, "resume", generation=2, step=80, source="saved/step-000080-gen-1"),
        progress(1005, 2, 80, 100),
    ]

    _, breakdown = read(write(tmp_path / "events", events))

    assert (breakdown.uses[Use.KEPT], breakdown.uses[Use.AWAY], breakdown.total) == (100, 915, 110)
    assert [each.is_failure for each in breakdown.interruptions] == [True]


def test_the_released_versions_events_give_all_but_the_steps(tmp_path):
    lines = render.write([str(RELEASED)], str(tmp_path / "page"))

    assert lines == ["job: finished, 4 generations, 2 failures"]
    text = (tmp_path / "page").read_text()
    assert "An earlier version" in text and "ValueError: a bad batch" in text
    for interruption in read(str(RELEASED))[1].interruptions:
        assert interruption.phases[Phase.RESUMING] > 0 and interruption.steps_lost is None


def eventful_job(a, b):
    """A crash and one more during the restart (21 s), a join (3 s), and a hang (31 s)."""
    header = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n'
    cuda = f"{header}RuntimeError: CUDA error: launch failure\nCompile with TORCH_USE_CUDA_DSA."
    stack = 'Its stack (most recent call last):\n  File "/work/train.py", line 7 in load'
    crash = {"node": a, "reason": f"rank 0 on {a} exited with code 1"}
    hang = {"node": a, "reason": f"rank 0 on {a} hung in step 30: no progress for 25 s"}
    return [
        generation(0, 1, [a]),
        progress(5, 1, 0, 10),
        event(15, "failure", generation=1, traceback=cuda, **crash),
        generation(16, 2, [a], stopping=1, forming=0),
        event(25, "failure", generation=2, traceback=f"{header}OSError: busy", **crash),
        generation(26, 3, [a], stopping=1, forming=0),
        progress(35, 3, 10, 20),
        generation(46, 4, [a, b], stopping=1, forming=0),
        progress(47, 4, 20, 30),
        event(82, "failure", generation=4, traceback=stack, hung=True, **hang),
        generation(83, 5, [a, b], stopping=1, forming=0),
        progress(87, 5, 30, 40),
        event(98, "end", outcome="finished"),
    ]


def test_a_browser_shows_each_outage_once_with_its_errors_and_in_whole_words(tmp_path):
    name = "llama_3_70b_instruct_sft_ablation_lr3e-4_warmup2000_seed1234"
    nodes = [f"{name.replace('_', '-')}-{number}" for number in (1, 2)]
    events = [line | {"job": name} for line in eventful_job(*nodes)]
    render.write([write(tmp_path / "events", events)], str(tmp_path / "page.html"))

    for width in (360, 1280):
        with browser_page(viewport={"width": width, "height": 4000}) as page:
            page.goto((tmp_path / "page.html").as_uri())

            expect(page.locator("[data-figure='Median recovery'] dd").first).to_have_text("26 s")
            expect(page.locator(".took")).to_have_text(["21 s", "3 s", "31 s"])
            headlines = [
                "RuntimeError: CUDA error: launch failure",
                "OSError: busy",
                "Hang in step 30: no progress for 25 s, at train.py:7 in load",
            ]
            expect(page.locator("summary")).to_have_text(headlines)
            assert "".join(page.locator("svg .name").all_text_contents()) == "".join(nodes)
            assert text_faults(page) == []
            page.locator(".top .pause").nth(1).click()
            expect(page.locator(":target")).to_contain_text("OSError: busy")


def test_restarts_that_never_train_are_no_recovery(tmp_path):
    events = [*eventful_job("a-1", "b-1")[:5], event(26, "end", outcome="failed")]

    (outage,) = read(write(tmp_path / "events", events))[1].outages

    assert len(outage.interruptions) == 2 and not outage.has_recovered


def test_torn_lines_are_left_out_and_later_kinds_are_passed_over(tmp_path):
    lines = [json.dumps(line) for line in [*STORY[:-1], event(136, "of the future"), STORY[-1]]]
    (path := tmp_path / "events").write_text("\n".join([lines[0][:30], *lines])[:-9])

    assert render.write([str(path)], str(tmp_path / "page")) == [
        f"Left out of {path}, as cut short or damaged: lines 1 and 11.",
        "job: no end yet, 2 generations, 1 failure, 10 steps lost, goodput 74.1%",
    ]


def test_users_text_stays_text_and_jobs_stay_apart(tmp_path):
    text = "</script><x-y a='\"\udcff\x1b"
    texts = ("job", "node", "reason", "mesh", "source", "outcome", "traceback", "path")
    failure = event(56, "failure", generation=1, node="", reason="", traceback="")
    events = [*STORY, failure, event(50, "checkpoint", step=40, path="")]
    other = [line | {name: text for name in texts if name in line} for line in events]

    lines = render.write([write(tmp_path / "events", STORY + other)], str(tmp_path / "page"))

    assert len(lines) == 2
    html = (tmp_path / "page").read_text()
    assert "&lt;x-y" in html and "<x-y" not in html and "\x1b" not in html
    assert html.count("</script>") == 3


def test_no_mangled_file_gives_a_traceback_or_negative_time(tmp_path):
    chance = random.Random(0)
    odd = [None, 0, -1, 3, 1e10, 1e300, float("nan"), EPOCH + 60, "", [], [{}], True]
    for _ in range(300):
        events = [dict(line) for line in chance.sample(STORY, chance.randint(1, len(STORY)))]
        for line in chance.choices(events, k=3):
            names = [name for name in line if name not in ("version", "job")]
            line[chance.choice(names)] = chance.choice(odd)
        path = write(tmp_path / "events", [STORY[0], *events])

        render.write([path], str(tmp_path / "page"))

        assert min(read(path)[1].uses.values(), default=0) >= -1e-6, events


def test_of_a_thousand_nodes_only_those_that_failed_have_a_row(tmp_path):
    nodes = [f"gpu{number}-1" for number in range(1024)]
    events = [
        generation(0, 1, nodes),
        event(9, "leave", node=nodes[7], reason=f"{nodes[7]} was lost (no heartbeat)"),
        generation(10, 2, nodes[:7] + nodes[8:]),
    ]

    rows = timeline(*read(write(tmp_path / "events", events)))["rows"]

    assert [row["name"] for row in rows] == ["1023 nodes", "gpu7-1"]


@pytest.mark.parametrize(
    ("content", "output", "words"),
    [
        (None, "page", "cannot read events: No such file"),
        (b"", "page", "has no event yet"),
        (b"\xff\x00[rank0]: loss\n", "page", "holds no events: line 1"),
        (b'{"version": 2}', "page", "Upgrade elastic-run"),
        (json.dumps(STORY[0]).encode(), "no/page", "cannot write no/page"),
        (json.dumps(STORY[0]).encode(), "./events", "would overwrite the events"),
    ],
    ids=["missing", "empty", "a log", "newer", "unwritable", "itself"],
)
@pytest.mark.long_except("a log", "itself")
def test_bad_input_is_refused(cluster, content, output, words):
    if content is not None:
        (cluster.folder / "events").write_bytes(content)

    assert words in operate(cluster, "report", "events", "--output", output, code=2).stderr

    left = [path.read_bytes() for path in cluster.folder.iterdir()]
    assert left == ([] if content is None else [content])
