"""A loop that the script still holds when it exits."""

import subprocess
import sys

SCRIPT = """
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


def test_it_is_closed_while_its_modules_are_whole():
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60
    )

    assert (ended.stdout, ended.stderr) == ("False\n", "")
