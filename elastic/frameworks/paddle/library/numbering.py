"""A number for each of Paddle's groups, and a turn in which to make it.

Paddle keeps a process's communicators in a table with no lock, and making one waits for all its
members. So every process makes them one at a time, and in the order of their numbers.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from elastic.collectives.library.kit import Meeting

# Above any that Paddle gives to a script's own groups.
_FIRST = 1 << 20

_unmade: list[Meeting] = []


@contextlib.contextmanager
def turn(meeting: Meeting, job_store: Any) -> Iterator[int]:
    """The last member to come draws the number, so one that lacks a member will get a later one."""
    _unmade.append(meeting)
    try:
        if meeting.store.add("ready", 1) == len(meeting.ranks):
            meeting.store.set("number", str(_FIRST + job_store.add("elastic/groups", 1)))
        meeting.poll(lambda: meeting.store.check(["number"]))
        number = int(meeting.store.get("number"))
        meeting.poll(lambda: all(_earliest(other) >= number for other in list(_unmade)))
        yield number
    finally:
        _unmade.remove(meeting)


def _earliest(meeting: Meeting) -> float:
    """The least number that it can have, of those drawn so far."""
    if meeting.has_ended() or meeting.store.add("ready", 0) < len(meeting.ranks):
        return math.inf
    return int(meeting.store.get("number")) if meeting.store.check(["number"]) else 0
