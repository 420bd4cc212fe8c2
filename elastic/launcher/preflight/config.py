"""What a launcher tells the process that checks its node."""

import contextlib
import dataclasses
import json
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from elastic.descriptors import memfd_create
from elastic.rendezvous.protocol.messages import JobSpec

# MERGED
# The file in which a node's check leaves its launcher what to print, and signs of life.


class CheckOutcome(NamedTuple):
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


class ResultFile:
    """Each generation adds one, for each of `--local-nodes`."""

    def __init__(self) -> None:
        self._fd = memfd_create("elastic-check-outcomes")
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def touched(self) -> int:
        return os.fstat(self._fd).st_mtime_ns

    def best(self) -> CheckOutcome | None:
        found = []
        for line in os.pread(self._fd, os.fstat(self._fd).st_size, 0).splitlines():
            # It may be half written.
            with contextlib.suppress(ValueError):
                found.append(CheckOutcome(*json.loads(line)))
        return max(found, default=None)


@dataclass(frozen=True)
class CheckConfig:
    # The launcher's files: the one that names the nodes, and the one for this node's outcome.
    events: str
    outcomes: str
    # Of the real job.
    spec: JobSpec
    workers: int
    node_rank: int | None
    has_uneven_nodes: bool
    directory: str | None
    python: str
    script: str | None
    is_paddles: bool
    health_command: list[str]
    health_timeout: float
    # Why the real job would not start on this node.
    problem: str
    # Seconds for the nodes to come, and for any one test.
    wait: float
    patience: float

    @property
    def silence(self) -> float:
        """After this, a process that should give signs of life is taken to hang."""
        return 2 * self.connect_timeout

    @property
    def connect_timeout(self) -> float:
        return min(self.spec.heartbeat_timeout, 30.0)

    @property
    def gathering(self) -> float:
        """For every node's process to start, and to reach the first."""
        return 4 * self.connect_timeout

    @property
    def longest_task(self) -> float:
        return self.patience + self.health_timeout * bool(self.health_command)

    def dump(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def load(cls, text: str) -> "CheckConfig":
        fields = json.loads(text)
        return cls(**fields | {"spec": JobSpec(**fields["spec"])})
