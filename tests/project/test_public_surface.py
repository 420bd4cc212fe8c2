"""What has been released keeps working, and nothing becomes public unseen."""

import pytest

from tests.project import public_surface
from tests.project.public_surface import PIN, PINS, broken, read_pins, undocumented, unpinned
from tests.support.daemon import Daemon

PINNED, INTERNAL = read_pins()


@pytest.fixture(scope="module")
def surface():
    return public_surface.read_surface()


def refuse(lines, advice):
    if lines := list(lines):
        pytest.fail("\n  ".join([advice, *lines]), pytrace=False)


def test_nothing_that_is_pinned_is_gone_or_has_changed(surface):
    refuse(broken(PINNED, surface), "Users rely on these. Keep the old form working:")


def test_what_is_new_is_pinned_or_marked_as_internal(surface):
    refuse(
        unpinned(PINNED, INTERNAL, surface),
        f"These are new. Document each and run `{PIN}`; or, if it is not for users, start its "
        f"name with an underscore or add `internal NAME` to {PINS.name}:",
    )


def test_the_manual_shows_all_that_is_pinned():
    refuse(undocumented(PINNED), "These are public, and no page shows them:")


def test_a_daemon_answers_at_each_pinned_route(cluster):
    daemon = Daemon(cluster)
    routes = [line.removeprefix("route ") for line in PINNED if line.startswith("route ")]

    assert routes and all(daemon.get(route) for route in routes)


@pytest.mark.parametrize(
    "today, complaint",
    [
        ("f(a, b=1, *, c=2)", None),
        ("f(a=0, b=1, d=3, *, c=2, e=4)", None),
        ("f(a, b=1, c=2)", None),
        ("g(a, b=1, *, c=2)", "is gone"),
        ("f", "no longer used in the same way"),
        ("f(a, b=1)", "c is gone"),
        ("f(a, d=3, b=1, *, c=2)", "b has moved"),
        ("f(a, *, b=1, c=2)", "b has moved"),
        ("f(a, b=5, *, c=2)", "the default of b has changed"),
        ("f(a, b, *, c=2)", "the default of b has changed"),
        ("f(a, b=1, *, c=2, d)", "d is new and has no default"),
    ],
)
def test_a_signature_may_only_grow(today, complaint):
    problems = list(broken(["f(a, b=1, *, c=2)"], [today]))

    assert [complaint in problem for problem in problems] == [True] * bool(complaint)


def test_a_new_flag_or_argument_is_noticed_and_the_flag_needs_a_page():
    new = ["elastic-run --frobnicate VALUE", "job.phase(name, timeout=None, quiet=False)"]

    assert unpinned(PINNED, INTERNAL, [*PINNED, *new]) == new
    assert undocumented(new) == new[:1]
