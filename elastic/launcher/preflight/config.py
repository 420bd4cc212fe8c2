"""What a launcher tells the worker that checks its node, and what that worker tells it back."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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


def best_outcome(result_file: str) -> CheckOutcome | None:
    """Picks from the outcomes, of which each generation adds one for each local node."""
    return max((CheckOutcome(*fields) for fields in read_json_lines(result_file)), default=None)


def read_json_lines(path: str) -> list[Any]:
    """Reads a file to which others append, so that its last line may be half written."""
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]]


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
