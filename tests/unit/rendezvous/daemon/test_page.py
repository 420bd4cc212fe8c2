"""The status page in headless Chromium, with the real server and made-up jobs."""

from collections import defaultdict
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from elastic.mesh import AXES, Mesh
from elastic.rendezvous.protocol.admin import Departure, GenerationView, NodeView, Overview
from tests.support.browser import chromium, text_faults
from tests.unit.rendezvous.daemon.made_up import SLOW, SPARE, STARTED, TRAINING, made_up_job
from tests.unit.rendezvous.daemon.test_web import serving


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def site():
    with serving() as site:
        yield site


@pytest.fixture
def page(browser, site):
    """Fails the test if the page logs an error, or asks anything of another origin."""
    page = browser.new_page()
    page.errors = []
    requests = []
    page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert page.errors == []
    assert [url for url in requests if not url.startswith(site.url)] == []


def show(page, site, *jobs):
    site.overview = Overview(jobs)
    page.goto(site.url)
    expect(page.locator("#link")).to_have_text("live")


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize(
    "mesh", [Mesh(dp=4, pp=2, sharding=3, sp=2, tp=2, ep=2), Mesh(dp=1, sharding=8, ep=4)], ids=str
)
def test_the_grid_agrees_with_the_mesh(page, site, mesh):
    show(page, site, made_up_job(mesh=mesh, workers=4))
    axes = [axis for axis in AXES if axis == "dp" or getattr(mesh, axis) > 1]

    def title(rank):
        return f"rank {rank}: " + " ".join(f"{a}={mesh.coordinates(rank)[a]}" for a in axes)

    titles = page.locator(".node").evaluate_all(
        "nodes => nodes.map(node => [...node.querySelectorAll('.rank')].map(rank => rank.title))"
    )
    assert titles == [[title(r + i) for i in range(4)] for r in range(0, mesh.world_size, 4)]

    for axis in axes:
        page.get_by_role("button", name=f"{axis}=").click()
        colours = page.locator(".rank").evaluate_all(
            "ranks => ranks.map(rank => getComputedStyle(rank).backgroundColor)"
        )
        groups = defaultdict(list)
        for rank, colour in enumerate(colours):
            groups[colour].append(rank)
        assert tuple(map(tuple, groups.values())) == mesh.groups(axis)

    page.locator(".rank").nth(5).hover()
    expect(page.locator(".readout")).to_have_text(title(5))
    expect(page.locator(".peer")).to_have_text([str(rank) for rank in mesh.group("ep", 5)])


def test_a_lost_node_and_its_replacement_show_without_a_reload(page, site):
    job = made_up_job(others=[SPARE])
    show(page, site, job)
    expect(page.locator(".other")).to_contain_text(["the job has its 2 nodes"])

    restarting = replace(job, state="restarting", reason="node-0 was lost", nodes=job.nodes[1:])
    site.overview = Overview((restarting,))

    expect(page.locator("summary")).to_contain_text("node-0 was lost")
    expect(page.locator(".node .name")).to_have_text(["no node", "node-1"])

    third = replace(job.generations[1], number=3, started=STARTED + 7290, reason="node-0 was lost")
    nodes = (replace(SPARE, state="member", reason="", first_rank=0), job.nodes[1])
    site.overview = Overview((replace(job, nodes=nodes, generations=(*job.generations, third)),))

    expect(page.locator(".node .name")).to_have_text(["extra", "node-1"])
    expect(page.locator(".other")).to_have_count(0)
    causes = ["node-0 was lost", "node-9 was lost", "the job started"]
    expect(page.locator(".cause")).to_have_text(causes)
    expect(page.locator(".lasted")).to_contain_text(["so far", "2 h 0 min", "1 min"])


def test_steps_and_a_slow_node_show(page, site):
    job = made_up_job(mesh=Mesh(dp=6))
    page.set_viewport_size({"width": 360, "height": 700})
    show(page, site, job)
    expect(page.locator(".figures")).to_be_hidden()

    site.overview = Overview((replace(job, training=TRAINING, nodes=(*job.nodes[:2], SLOW)),))

    figures = ["step 1,200", "step time 413 ms", "snapshot 4 s ago, at step 1,190", "goodput 97.3%"]
    expect(page.locator(".figures > span")).to_have_text(figures)
    expect(page.locator(".node[data-state=slow] .name")).to_have_text(["gpu7"])
    expect(page.locator(".other")).to_contain_text(["works 400 ms a step"])
    assert not overflows(page)


def test_a_change_of_another_job_leaves_the_reader_in_place(page, site):
    large = made_up_job("large", Mesh(dp=512), workers=8)
    small = made_up_job("small")
    show(page, site, large, small)
    page.get_by_role("heading", name="small").click()
    page.get_by_text("node-30", exact=True).select_text()
    page.evaluate("scrollTo(0, 200)")

    site.overview = Overview((large, replace(small, reason="news")))

    expect(page.get_by_text("news")).to_be_attached()
    assert page.evaluate("[getSelection().toString(), scrollY]") == ["node-30", 200]
    expect(page.locator(".job[open] h2")).to_have_text(["large"])


def test_hostile_names_stay_text_and_fit_a_narrow_window(page, site):
    text = "<img src=x onerror=alert(1)>" + "W" * 200
    nodes = (NodeView(text, text, 1, "leaving", text, 0), NodeView(text, text, 1, "spare", text))
    generations = (GenerationView(1, STARTED, 1, 1, text, text),)
    fields = {"run": text, "reason": text, "mesh_spec": text}
    page.set_viewport_size({"width": 360, "height": 700})

    show(page, site, made_up_job(text, nodes=nodes, generations=generations, **fields))

    expect(page.locator(".name")).to_have_text([text] * 4)
    expect(page.locator(".reason, .cause")).to_have_text([text] * 4)
    expect(page.locator("main img")).to_have_count(0)
    assert not overflows(page)


@pytest.mark.parametrize("width", [360, 600, 1000, 1280])
def test_words_and_long_names_are_whole_at_any_width(page, site, width):
    name = "llama_3_70b_instruct_sft_ablation_lr3e-4_warmup2000_seed1234"
    job = made_up_job(name, others=[SPARE, SLOW], training=TRAINING, error="OSError: no device")
    nodes = tuple(replace(node, name=f"{name}-{node.name}") for node in job.nodes)
    failed = replace(job.generations[0], ended=STARTED + 9, error=job.error, traceback="frames")
    gone = Departure("id", f"{name}-worker", STARTED, "lost", "connection closed")
    generations = (failed, job.generations[1])
    page.set_viewport_size({"width": width, "height": 700})

    show(page, site, replace(job, nodes=nodes, generations=generations, departures=(gone,)))

    expect(page.locator(".gone")).to_be_visible()
    assert text_faults(page) == []


def test_only_nodes_that_went_at_once_share_a_time(page, site):
    times = {"a": STARTED, "b": STARTED + 0.2, "c": STARTED + 7}
    gone = [Departure(name, name, at, "lost", "connection closed") for name, at in times.items()]

    show(page, site, replace(made_up_job(), departures=tuple(gone)))

    expect(page.locator(".gone .name")).to_have_text(["c", "a", "b"])
    assert len(set(page.locator(".gone time").all_inner_texts())) == 2


def test_a_generation_ends_where_an_outage_begins(page, site):
    job = made_up_job()
    first = replace(job.generations[0], ended=STARTED + 23, end_reason="node-9 was lost")
    second = replace(job.generations[1], started=STARTED + 23 + 240, reason="2 nodes joined")

    show(page, site, replace(job, generations=(first, second)))

    expect(page.locator(".lasted")).to_contain_text(["so far", "4 min", "23 s"])
    expect(page.locator(".after")).to_contain_text(["node-9 was lost"])
    expect(page.locator(".chart .outage")).to_have_count(1)


def test_an_open_traceback_stays_open_while_the_job_goes_on(page, site):
    job = made_up_job()
    failed = replace(job.generations[0], error="OSError", traceback="<i>frames</i>")
    job = replace(job, generations=(failed, job.generations[1]))
    show(page, site, job)
    page.locator(".failure summary").click()

    site.overview = Overview((replace(job, state="restarting", training=TRAINING),))

    expect(page.locator(".figures")).to_be_visible()
    expect(page.get_by_text("<i>frames</i>")).to_be_visible()


def test_the_page_says_when_the_daemon_is_away_or_a_standby(page, site):
    show(page, site, made_up_job())

    site.stop()

    expect(page.locator("#notice")).to_contain_text("unreachable")
    expect(page.locator(".rank")).to_have_count(4)

    site.overview = Overview((), standby="b:29400 leads")
    site.start()

    expect(page.locator("#notice")).to_contain_text("standby, and has no jobs: b:29400 leads")
    expect(page.locator(".job")).to_have_count(0)

    site.overview = Overview(())

    expect(page.locator("#empty")).to_contain_text("no jobs")
    expect(page.locator("#notice")).to_be_hidden()
    page.errors[:] = [error for error in page.errors if "net::ERR_CONNECTION" not in error]


def test_any_rank_of_a_huge_job_among_many_is_within_reach(page, site):
    huge = made_up_job("huge", Mesh(dp=512, pp=8, tp=8), workers=8)
    show(page, site, *(made_up_job(f"job-{i}") for i in range(199)), huge)
    expect(page.locator(".job")).to_have_count(200)

    page.get_by_placeholder("Filter jobs").fill("huge")
    page.locator("summary:visible").click()
    page.locator(".pages button").last.click()

    expect(page.locator(".rank").last).to_have_text("32767")
    assert page.locator("*").count() < 10_000

    page.get_by_placeholder("Find a node or rank").fill("20001")

    expect(page.locator(".node .name")).to_have_text(["node-2500"])


def test_the_page_works_behind_a_path_prefix(page, site):
    paths = []

    def proxy(route):
        paths.append(route.request.url.removeprefix(site.url))
        route.continue_(url=route.request.url.replace("/team/elastic/", "/"))

    page.route("**/*", proxy)
    page.goto(f"{site.url}team/elastic/")

    expect(page.locator(".rank")).to_have_count(4)
    assert all(path.startswith("team/elastic/") for path in paths)


def test_a_browser_gives_the_token_as_a_password(browser):
    credentials = {"username": "anyone", "password": "s3cret"}
    with serving(token="s3cret") as site, browser.new_page(http_credentials=credentials) as page:
        page.goto(site.url)

        expect(page.locator(".rank")).to_have_count(4)
        assert "s3cret" not in page.content()
