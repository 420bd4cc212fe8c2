"""How a loop's iterator tells a `break` from the other ways of leaving it."""

import contextlib
import itertools
import subprocess
import sys

import pytest
from tqdm import tqdm

from elastic.runtime.loop.iterator import LoopIterator


def by_break(items):
    for item in items:
        if item == 1:
            break


def by_return(items):
    for item in items:
        if item == 1:
            return


def by_break_in_blocks(items):
    for item in items:
        try:
            with contextlib.nullcontext():
                if item == 1:
                    break
        finally:
            pass


def by_exception(items):
    for item in items:
        1 / (item - 1)


def by_exception_in_blocks(items):
    for item in items:
        try:
            with contextlib.nullcontext():
                1 / (item - 1)
        finally:
            pass


def by_exception_that_is_suppressed(items):
    with contextlib.suppress(ZeroDivisionError):
        for item in items:
            1 / (item - 1)


def by_exception_with_the_iterator_held(items):
    iterator = iter(items)
    for item in iterator:
        1 / (item - 1)


def by_exception_in_a_generator(items):
    sum(1 / (item - 1) for item in items)


def through_a_generator(items):
    for item in items:  # noqa: UP028
        yield item


WRAPPERS = {
    "bare": lambda items: items,
    "progress bar": lambda items: tqdm(items, leave=False),
    "hidden progress bar": lambda items: tqdm(items, disable=True),
    "islice": lambda items: itertools.islice(items, 100),
    "generator": through_a_generator,
}


def leaves_of(consume, wrap):
    leaves = []
    items = LoopIterator((number for number in range(3)), leaves.append)

    class Iterable:
        def __iter__(self):
            return iter(wrap(items))

    with contextlib.suppress(ZeroDivisionError):
        consume(Iterable())
    return leaves


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("consume", [by_break, by_return, by_break_in_blocks])
def test_a_break_is_noticed_at_once(consume, wrapper):
    assert leaves_of(consume, WRAPPERS[wrapper]) == [True]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "consume",
    [
        by_exception,
        by_exception_in_blocks,
        by_exception_that_is_suppressed,
        by_exception_with_the_iterator_held,
        by_exception_in_a_generator,
    ],
)
def test_an_exception_never_passes_for_a_break(consume, wrapper):
    assert leaves_of(consume, WRAPPERS[wrapper]) == [False]


def test_a_later_loop_goes_on_where_a_break_has_left():
    leaves = []
    items = LoopIterator((number for number in range(4)), leaves.append)

    by_break(items)

    assert list(items) == [2, 3]
    assert leaves == [True]


HELD_AT_EXIT = """
import sys
from elastic.runtime.loop.iterator import LoopIterator

def steps():
    try:
        yield 0
    finally:
        print(sys.is_finalizing())

held = LoopIterator(steps(), lambda is_break: None)
next(held)
"""


def test_one_that_is_held_at_exit_is_closed_while_its_modules_are_whole():
    ended = subprocess.run(
        [sys.executable, "-c", HELD_AT_EXIT], capture_output=True, text=True, timeout=60
    )

    assert (ended.stdout, ended.stderr) == ("False\n", "")
