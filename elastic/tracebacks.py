"""Finds the one line that says what went wrong, in what a failed worker has left."""

import re

from elastic.formatting import printable, shorten

HANG = "Hang"
_LONGEST_HEADLINE = 300

# A DataLoader quotes its worker's error, which is the one that matters, as the original.
_HEADER = re.compile(
    r"^(Original |  \+ Exception Group )?Traceback \(most recent call last\):\n", re.M
)
_FRAME = re.compile(r'^ +File "(.*)", line (\d+),? in (.*)', re.M)
_CPP_EXCEPTION = re.compile(r"terminate called after .* '(.*)'\n +what\(\): +(.*)")
_CRASH = re.compile(r"^Fatal Python error: .*", re.M)


def error_headline(report: str) -> str:
    """Returns the type and message of a traceback's last error, or else the report's last line."""
    if thrown := _CPP_EXCEPTION.search(report):
        return headline(f"{thrown[1]}: {thrown[2]}")
    if crash := _CRASH.search(report):
        return headline(crash[0])
    headers = list(_HEADER.finditer(report))
    # The start of a long traceback is cut off.
    first_frame = _FRAME.search(report)
    if headers:
        stack = report[headers[-1].end() :]
    elif first_frame:
        stack = report[first_frame.start() :]
    else:
        # An indented line continues the one before it.
        unindented = re.findall(r"^\S.*", report, re.M)
        return headline(unindented[-1] if unindented else report)

    # An exception group has a bar before each line.
    lines = [line.removeprefix("  | ") for line in stack.split("\n")]
    for index, line in enumerate(lines):
        if line and not line.startswith(" "):
            return headline("\n".join(lines[index:]))
    return ""


def hang_headline(summary: str, report: str) -> str:
    """Returns a summary such as `hung in step 3: ...` as an error, with the line that it was at."""
    text = HANG + summary.removeprefix("hung")
    own_stack = report.partition("\nAnother of its threads:")[0]
    frames = _FRAME.findall(own_stack)
    if frames:
        path, line, function = frames[-1]
        text += f", at {path.rpartition('/')[2]}:{line} in {function}"
    return headline(text)


def headline(message: str) -> str:
    """Returns a message's first line, with the second if the first only leads up to it."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    leads_up = bool(lines) and lines[0].endswith(":")
    text = " ".join(lines[:2] if leads_up else lines[:1])
    return shorten(printable(text), _LONGEST_HEADLINE)
