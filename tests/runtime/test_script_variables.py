"""Which of a loop's variables a script is told to keep in its state."""

import runpy
import textwrap

import pytest

from elastic.runtime.script_variables import describe_unkept_variables

PRELUDE = """
import time

class Scheduler:
    state_dict = step = lambda self: None

scheduler = Scheduler()
state = {"best": 9.0}
"""


def advice_on(body, folder):
    found = []

    def steps(state):
        found.extend(describe_unkept_variables(state))
        yield from range(2)

    script = folder / "train.py"
    script.write_text(PRELUDE + textwrap.dedent(body))
    runpy.run_path(str(script), {"steps": steps})
    return " ".join(found)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("best = 9.0\nfor n in steps(state):\n if n < best: best = n", "carries best from"),
        ("best = 9.0\nfor n in steps(state):\n best = min(best, n)", "carries best from"),
        ("def f():\n bad = 0\n for n in steps(state):\n  bad += 1\nf()", "carries bad from"),
        ("k = 1\nfor n in steps(state):\n if n == 1: k = 2\n print(k)", "carries k from"),
        (
            "for n in steps([scheduler]):\n if n: scheduler = Scheduler()\n scheduler.step()",
            "carries scheduler from",
        ),
        ("for n in steps(state):\n scheduler.step()", "carries scheduler from"),
        ("for n in steps(\n state\n):\n loss = n\nprint(loss)", "sets loss for the code after"),
    ],
)
def test_what_a_restart_would_lose_is_named(tmp_path, body, advice):
    assert advice in advice_on(body, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "for n in steps(state):\n state['best'] = min(state['best'], n)",
        "total = 0\nfor n in steps(state):\n total = 0\n total += n",
        "k = 1\nfor n in steps(state):\n if n: k = 2\n else: k = 3\n print(k)",
        "k = 1\nfor n in steps(state):\n for m in range(2):\n  k = m\n print(k)",
        "last = time.time()\nfor n in steps(state):\n print(last)\n last = time.time()",
        "for n in steps({'all': [scheduler]}):\n scheduler.step()",
        "for n in steps(state):\n loss = n\nloss = 3\nprint(loss)",
        "for n in steps(state):\n k = n\nprint([k for k in range(2)])",
        "loss = None\nfor n in steps(state):\n loss = n\nprint(loss)",
    ],
)
def test_a_script_that_loses_nothing_hears_nothing(tmp_path, body):
    assert advice_on(body, tmp_path) == ""
