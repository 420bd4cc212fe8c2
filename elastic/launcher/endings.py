"""How a process of ours ended, in its own words."""

import re
from typing import NamedTuple

from elastic.phrases import describe_exit_code

_LONGEST_LINE = 300
_REPORTED_LINES = 30
# A library that aborts gives its reason just before the stack.
_LINES_BEFORE_CRASH = 3
_CRASH = "Fatal Python error"
_TRACEBACK = "Traceback (most recent call last)"
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


class Ending(NamedTuple):
    # Negative for a signal.
    code: int
    output: str

    def summary(self) -> str:
        """One line, such as `exited with code 1 (KeyError: 'x', at train.py:3)`."""
        how = describe_exit_code(self.code)
        cause = _cause_in(self.output)
        return f"{how} ({cause})" if cause else how

    def report(self) -> str:
        """How it ended, and then its traceback or its last lines."""
        before, crash, stack = self.output.partition(_CRASH)
        lines = before.strip().splitlines()[-_REPORTED_LINES:]
        if crash:
            stack = stack.partition("\nExtension modules:")[0].rstrip()
            lines = lines[-_LINES_BEFORE_CRASH:] + (crash + stack).splitlines()[:_REPORTED_LINES]
        indented = [f"  {line[:_LONGEST_LINE]}" for line in lines if line]
        return "\n".join([describe_exit_code(self.code), *indented])


def _cause_in(output: str) -> str:
    before, crash, stack = output.partition(_CRASH)
    cause = before.strip().rpartition("\n")[2].strip()[:_LONGEST_LINE]
    if crash:
        # This kind of stack has its innermost frame first.
        frames = _FRAME.findall(stack)[:1]
    else:
        frames = _FRAME.findall(before)[-1:] if _TRACEBACK in before else []
    places = [f"at {path}:{line}" for path, line in frames]
    return ", ".join(filter(None, [cause, *places]))
