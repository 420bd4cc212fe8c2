"""What `status` prints."""

import json
from dataclasses import asdict, replace

from elastic.mesh import Mesh
from elastic.rendezvous.daemon.status import as_json, as_table
from elastic.rendezvous.protocol.admin import (
    Departure,
    GenerationView,
    NodeView,
    Overview,
    TrainingView,
)
from tests.unit.rendezvous.daemon.made_up import SLOW, SPARE, STARTED, TRAINING, made_up_job


def test_the_table_has_every_job_and_the_nodes_of_the_live_ones():
    waiting = made_up_job("new", state="waiting", reason="for nodes", nodes=(), generations=())
    failed = made_up_job("old", state="failed", reason="rank 1 exited")

    table = as_table(Overview((made_up_job(others=[SPARE]), waiting, failed)))

    assert table.splitlines() == [
        "JOB    STATE    GENERATION  NODES  SPARES  MESH          RESTARTS       REASON",
        "llama  running  2           2/1:2  1       dp=2,tp=2     1 (0/3 spent)",
        "new    waiting  -           0/1:2  0       dp=auto,tp=2  1 (0/3 spent)  for nodes",
        "old    failed   2           2/1:2  0       dp=2,tp=2     1 (0/3 spent)  rank 1 exited",
        "",
        "Nodes of llama:",
        "  NODE    STATE   RANKS  ADDRESS   REASON",
        "  node-0  member  0-1    10.0.0.0",
        "  node-1  member  2-3    10.0.0.1",
        "  extra   spare   -      10.0.1.1  the job has its 2 nodes",
    ]


def test_a_job_that_takes_steps_adds_their_columns():
    new = made_up_job("new", training=TrainingView(0, 0.0, 0.0), reason="why")
    jobs = made_up_job(training=TRAINING, others=[SLOW]), new, made_up_job("plain")

    table = as_table(Overview(jobs))

    assert [line[line.rfind("spent)") + 8 :] for line in table.splitlines()[1:4]] == [
        "1200  413 ms     4 s ago   97.3%",
        "0     -          -         0.0%     why",
        "-     -          -         -",
    ]
    assert table.splitlines()[0].endswith("STEP  STEP TIME  SNAPSHOT  GOODPUT  REASON")
    assert "gpu7    member  4-5    10.0.1.2  slow: it works 400 ms a step" in table


def test_runs_of_plain_members_are_summarised_around_the_others():
    job = made_up_job(mesh=Mesh(dp=100), workers=1)
    nodes = list(job.nodes)
    nodes[50] = replace(nodes[50], state="leaving", reason="drained")

    table = as_table(Overview((replace(job, nodes=tuple(nodes)),)))

    assert [" ".join(line.split()) for line in table.splitlines()[5:]] == [
        "node-0 member 0 10.0.0.0",
        "... 48 more nodes member 1-48",
        "node-49 member 49 10.0.0.49",
        "node-50 leaving 50 10.0.0.50 drained",
        "node-51 member 51 10.0.0.51",
        "... 47 more nodes member 52-98",
        "node-99 member 99 10.0.0.99",
    ]


def test_a_named_job_is_shown_alone_and_in_full_even_once_it_has_ended():
    jobs = (made_up_job(mesh=Mesh(dp=40), state="stopped"), made_up_job("other"))

    table = as_table(Overview(jobs), "llama")

    assert table.count(" member ") == 20
    assert table.splitlines()[-1].split(None, 5)[::5] == [
        "2",
        "20     40       dp=40  node-9 was lost",
    ]
    assert "other" not in table


def test_an_empty_table_says_why():
    assert "no jobs" in as_table(Overview(()))
    assert as_table(Overview((), "b:29400 leads")).endswith("has no jobs: b:29400 leads")
    assert as_table(Overview((made_up_job(),)), "lama") == "There is no job 'lama', only llama."


def test_no_name_can_move_the_cursor():
    text = "a\x1b[2J\r\n\x9b\u202e\x7f"
    generation = GenerationView(1, STARTED, 1, 1, text, text, STARTED, text, text, text)
    node = NodeView(text, text, 1, "spare", text)
    job = made_up_job(text, reason=text, error=text, nodes=(node,), generations=(generation,))
    overview = Overview((replace(job, departures=(Departure(text, text, STARTED, text, text),)),))

    for table in (
        as_table(overview),
        as_table(overview, text),
        as_table(overview, "absent"),
        as_table(Overview((), text)),
    ):
        assert r"a\x1b[2J\r\n\x9b\u202e\x7f" in table
        assert all(line.isprintable() for line in table.split("\n"))
    assert as_json(overview).isprintable()


def test_columns_line_up_after_wide_characters():
    table = as_table(Overview((made_up_job("模型"), made_up_job("abcde"))))

    assert "\n模型   running" in table
    assert "\nabcde  running" in table


def test_columns_line_up_after_a_long_name():
    table = as_table(Overview((made_up_job("n" * 60), made_up_job("short"))))

    header, long, short = table.splitlines()[:3]
    assert header.index("STATE") == long.index("running") == short.index("running") == 62


def test_the_json_has_a_version_and_every_field():
    job = made_up_job(others=[SPARE])

    document = json.loads(as_json(Overview((job,))))

    assert document == {"version": 1, "standby": "", "jobs": [json.loads(json.dumps(asdict(job)))]}
