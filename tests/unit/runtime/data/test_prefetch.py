"""The processes that run generators ahead of a worker."""

import multiprocessing
import os

import pytest

from elastic.runtime.data.prefetch import prefetch, try_in_child


def nothing():
    pass


def failing(error):
    yield "first"
    raise error


class NeedsTwoArguments(Exception):
    def __init__(self, sample, reason):
        super().__init__(f"{sample}: {reason}")


def test_items_come_in_turn_until_a_generator_ends_and_no_process_is_left():
    before = multiprocessing.active_children()
    generators = [iter(range(first, 7, 3)) for first in range(3)]

    assert list(prefetch(generators, nothing, depth=2)) == list(range(7))
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize(
    "error, keeps_type, raised",
    [
        (KeyError("no such sample"), True, KeyError),
        (KeyError("no such sample"), False, RuntimeError),
        (NeedsTwoArguments(3, "no such sample"), True, RuntimeError),
    ],
)
def test_an_error_comes_after_the_earlier_items_with_its_traceback(error, keeps_type, raised):
    items = prefetch([failing(error)], nothing, depth=2, keeps_error_type=keeps_type)

    assert next(items) == "first"
    with pytest.raises(raised, match=r"(?s)in failing.*no such sample"):
        next(items)


def test_a_trial_runs_in_another_process_and_may_fail():
    assert try_in_child(os.getpid, nothing) not in (None, os.getpid())
    assert try_in_child(lambda: 1 / 0, nothing) is None
