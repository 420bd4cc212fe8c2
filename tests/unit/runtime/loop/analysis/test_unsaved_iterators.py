"""Which iterators a restart would rewind."""

import runpy

import pytest

from elastic import TrainingError
from elastic.runtime.loop.analysis.unsaved_iterators import UnsavedIterators

SCRIPT = """
import itertools, random

rows = list(range(100))
state = {{"position": 0}}

def in_order():
    for start in range(0, 100, 4):
        yield rows[start : start + 4]

def delegating():
    yield from in_order()

def at_random():
    random.seed(0)
    for _ in itertools.count():
        start = random.randrange(96)
        yield rows[start : start + 4]

def from_state():
    for start in range(state["position"], 100):
        state["position"] = start + 1
        yield rows[start]

batches = {iterator}
for index in steps(state):
    {body}
"""


def run(folder, iterator, body="next(batches)"):
    """Returns how many steps have ended."""
    ended = []

    def steps(state):
        unsaved = UnsavedIterators(state)
        for index in range(6):
            yield index
            unsaved.end_step()
            ended.append(index)

    path = folder / "train.py"
    path.write_text(SCRIPT.format(iterator=iterator, body=body))
    runpy.run_path(str(path), {"steps": steps})
    return len(ended)


@pytest.mark.parametrize(
    "iterator", ["in_order()", "delegating()", "iter(rows)", "(2 * row for row in rows)"]
)
def test_one_that_would_begin_again_is_refused(tmp_path, iterator):
    with pytest.raises(TrainingError, match="the iterator batches"):
        run(tmp_path, iterator)


@pytest.mark.parametrize(
    ("iterator", "body"),
    [
        ("at_random()", "next(batches)"),
        ("from_state()", "next(batches)"),
        ("in_order()", "pass"),
        ("in_order()", "while state['position'] <= index: next(batches); state['position'] += 1"),
    ],
)
def test_one_that_is_unused_or_finds_its_place_is_allowed(tmp_path, iterator, body):
    assert run(tmp_path, iterator, body) == 6
