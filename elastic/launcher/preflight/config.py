"""What a launcher tells the worker that checks its node, and what that worker tells it back."""

import dataclasses
import json
import os
import time
from dataclasses import dataclass
from typing import NamedTuple

from elastic.descriptors import memfd_create
from elastic.rendezvous.protocol.messages import JobSpec

_LONGEST_CONNECT = 30.0


class CheckOutcome(NamedTuple):
    """What a launcher may print. The order of the fields makes the best outcome the greatest."""

    # From the leader, which has heard from all that it could. Or else only this node's view.
    is_verdict: bool = False
    generation: int = 0
    has_all_rows: bool = False
    passed: bool = False
    text: str = ""

    def append_to(self, result_file: str) -> None:
        with open(result_file, "ab", buffering=0) as file:
            file.write(json.dumps(self).encode() + b"\n")


def keep_touching(result_file: str) -> None:
    """Shows the launcher that this process does not hang."""
    while True:
        os.utime(result_file)
        time.sleep(1)


class ResultFile:
    """The launcher's file, to which each generation adds an outcome for each local node."""

    def __init__(self) -> None:
        self._fd = memfd_create("elastic-check-outcomes")
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"

    def last_touched(self) -> int:
        return os.fstat(self._fd).st_mtime_ns

    def best(self) -> CheckOutcome | None:
        # The last line may be half written.
        lines = os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\n")[:-1]
        return max((CheckOutcome(*json.loads(line)) for line in lines), default=None)


@dataclass(frozen=True)
class CheckConfig:
    """The worker's argument."""

    # The launcher's files: the one that names the nodes, and the one for this node's outcome.
    events: str
    result_file: str
    # Of the real job.
    spec: JobSpec
    workers: int
    node_rank: int | None
    has_uneven_nodes: bool
    directory: str | None
    python: str
    script: str | None
    uses_paddle: bool
    health_command: list[str]
    health_timeout: float
    # Why the real job would not start on this node.
    problem: str
    # Seconds for the nodes to come, and for any one test.
    arrival_timeout: float
    task_timeout: float

    @property
    def silence_timeout(self) -> float:
        """The time after which a process that should give signs of life is taken to hang."""
        return 2 * self.connect_timeout

    @property
    def connect_timeout(self) -> float:
        return min(self.spec.heartbeat_timeout, _LONGEST_CONNECT)

    @property
    def join_timeout(self) -> float:
        """The time for every node's worker to start, and to reach the leader."""
        return 4 * self.connect_timeout

    @property
    def longest_task(self) -> float:
        return self.task_timeout + (self.health_timeout if self.health_command else 0)

    def dump(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def load(cls, text: str) -> "CheckConfig":
        fields = json.loads(text)
        return cls(**fields | {"spec": JobSpec(**fields["spec"])})
