"""The manual lists the stacks that are tested, and no others."""

import re

from tests.stacks.install import ROOT
from tests.stacks.table import STACKS


def test_the_manual_has_a_row_for_each_stack_with_its_versions():
    page = (ROOT / "docs/reference/versions.md").read_text()
    rows = dict(re.findall(r"^\| `([\w.-]+)` (\|.*)$", page, re.MULTILINE))

    assert rows.keys() == STACKS.keys()
    for name, stack in STACKS.items():
        pins = " ".join((*stack.conda, *stack.pip))
        pinned = re.findall(r"(?:python|torch|transformers|peft|accelerate)==?([\d.]+)", pins)
        listed = re.findall(r"\| ([\d.]+)", rows[name])
        # Without conda, Python is the distribution's.
        assert listed[0 if stack.conda else 1 :] == pinned
