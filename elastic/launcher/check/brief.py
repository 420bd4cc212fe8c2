"""What a launcher tells the process that checks its node."""

import dataclasses
import json
from dataclasses import dataclass

from elastic.rendezvous.messages import JobSpec


@dataclass(frozen=True)
class Brief:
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
    def load(cls, text: str) -> "Brief":
        fields = json.loads(text)
        return cls(**fields | {"spec": JobSpec(**fields["spec"])})
