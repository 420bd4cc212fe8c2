"""Which iterators a restart would rewind."""

import contextlib
import gzip
import runpy

import pytest

from elastic import TrainingError
from elastic.runtime.loop.analysis.unsaved_iterators import UnsavedIterators

SCRIPT = """
import csv, gzip, itertools, json, random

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

def from_file():
    with open(path) as file:
        for line in file:
            yield json.loads(line)

def forever():
    while True:
        for row in rows:
            yield [row]

class Reader:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 4

    def state_dict(self):
        return vars(self)

class Records:
    def __init__(self, file):
        self.file = file

    def __getitem__(self, index):
        self.file.seek(4 * index)
        return self.file.read(4)

def opened(opener, *mode):
    return files.enter_context(opener(path + ".gz" * (opener is gzip.open), *mode))

batches = {iterator}
for {header}:
    {body}
"""


def run(folder, iterator, body="next(batches)", header="index in steps(state)"):
    """Returns how many steps have ended."""
    ended = []

    def steps(state):
        unsaved = UnsavedIterators(state)
        for index in range(6):
            yield index
            unsaved.end_step()
            ended.append(index)

    path = folder / "train.py"
    path.write_text(SCRIPT.format(iterator=iterator, body=body, header=header))
    lines = "".join(f"{number**3}\n" for number in range(100)).encode()
    (folder / "rows").write_bytes(lines)
    (folder / "rows.gz").write_bytes(gzip.compress(lines))
    with contextlib.ExitStack() as files:
        runpy.run_path(str(path), {"steps": steps, "files": files, "path": str(folder / "rows")})
    return len(ended)


@pytest.mark.parametrize(
    "iterator",
    [
        "in_order()",
        "delegating()",
        "forever()",
        "from_file()",
        "iter(rows)",
        "(2 * row for row in rows)",
        "iter(dict.fromkeys(rows))",
        "map(str, zip(rows, rows))",
        "enumerate(range(100))",
        "itertools.cycle(rows[:2])",
        "map(str, itertools.count())",
        "itertools.chain(rows, rows)",
        "Reader()",
        "opened(open)",
        "opened(open, 'rb')",
        "opened(gzip.open, 'rt')",
        "csv.reader(opened(open))",
    ],
)
def test_one_that_would_begin_again_is_refused(tmp_path, iterator):
    with pytest.raises(TrainingError, match="the iterator batches"):
        run(tmp_path, iterator)


@pytest.mark.parametrize(
    ("iterator", "body"),
    [
        ("iter(rows)", "index % 2 and next(batches)"),
        ("opened(open)", "batches.readline()"),
        ("opened(open)", "batches.readline() or batches.seek(0)"),
        ("{'train': iter(rows)}", "next(batches['train'])"),
    ],
)
def test_so_is_one_that_is_read_in_another_way(tmp_path, iterator, body):
    with pytest.raises(TrainingError, match="the iterator batches"):
        run(tmp_path, iterator, body)


@pytest.mark.parametrize("data", ["rows", "in_order()", "opened(open)", "range(100)"])
def test_so_is_one_that_is_zipped_with_the_steps(tmp_path, data):
    with pytest.raises(TrainingError, match=r"the iterator zip\("):
        run(tmp_path, "None", "pass", header=f"index, batch in zip(steps(state), {data})")


@pytest.mark.parametrize(
    ("iterator", "body"),
    [
        ("at_random()", "next(batches)"),
        ("from_state()", "next(batches)"),
        ("in_order()", "pass"),
        ("itertools.cycle(rows[:1])", "next(batches)"),
        ("state.setdefault('reader', Reader())", "next(batches)"),
        ("opened(open); next(batches)", "pass"),
        ("opened(open, 'rb')", "batches.seek(4 * index); batches.read(4)"),
        ("opened(open)", "batches.seek(0); batches.read()"),
        ("Records(opened(open, 'rb'))", "batches[index]"),
        ("{'train': Records(opened(open, 'rb'))}", "batches['train'][index]"),
        ("opened(open, 'w+')", "batches.write('loss')"),
        ("in_order()", "while state['position'] <= index: next(batches); state['position'] += 1"),
    ],
)
def test_one_that_is_unused_or_finds_its_place_is_allowed(tmp_path, iterator, body):
    assert run(tmp_path, iterator, body) == 6
