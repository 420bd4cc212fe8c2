"""The file in which a node's check leaves its launcher what to print, and signs of life."""

import contextlib
import json
import os
import time
from typing import NamedTuple

from elastic.descriptors import memfd_create


class Outcome(NamedTuple):
    # From the first node, which has heard from all that it could. Or else only this node's view.
    is_verdict: bool
    generation: int
    has_all_rows: bool
    passed: bool
    text: str

    def leave_in(self, path: str) -> None:
        with open(path, "ab", buffering=0) as file:
            file.write(json.dumps(self).encode() + b"\n")


def keep_touching(path: str) -> None:
    while True:
        os.utime(path)
        time.sleep(1)


class Outcomes:
    """Each generation adds one, for each of `--local-nodes`."""

    def __init__(self) -> None:
        self._fd = memfd_create("elastic-check-outcomes")
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def touched(self) -> int:
        return os.fstat(self._fd).st_mtime_ns

    def best(self) -> Outcome | None:
        found = []
        for line in os.pread(self._fd, os.fstat(self._fd).st_size, 0).splitlines():
            # It may be half written.
            with contextlib.suppress(ValueError):
                found.append(Outcome(*json.loads(line)))
        return max(found, default=None)
