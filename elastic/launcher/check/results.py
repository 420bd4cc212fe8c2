"""What the tests have given, before anything is made of it."""

from dataclasses import dataclass, field

from elastic.launcher.check.survey import Facts

# Of a device's memory. With less free, something else is running there.
BUSY = 0.5


@dataclass
class NodeResults:
    name: str
    # Why it did not take part, or not to the end.
    absence: str = ""
    facts: Facts | None = None
    clock: float = 0.0
    # By the rank that it dialled: why that failed, or nothing.
    dialled: dict[int, str] = field(default_factory=dict)
    has_folder: bool = False
    folder_trouble: str = ""
    free_space: int | None = None
    # The ranks whose files it found in the folder.
    seen: list[int] = field(default_factory=list)
    # How the all-reduce among its own workers failed.
    own_trouble: str = ""
    # Its best with any partner, which is 0 if all failed; and by partner, how those failed.
    speed: float | None = None
    pair_troubles: dict[int, str] = field(default_factory=dict)

    @property
    def has_busy_device(self) -> bool:
        fullest = self.facts.fullest_device if self.facts else None
        return bool(fullest and fullest[1] < BUSY)


@dataclass
class Results:
    # By rank.
    nodes: list[NodeResults]
    # By name: how those went that had begun the check.
    lost: dict[str, str] = field(default_factory=dict)
    newest_checkpoint: int = 0
    backend: str = "grpc"
    # Of the last all-reduce, on all the nodes that had passed.
    whole: list[int] = field(default_factory=list)
    whole_ranks: int = 0
    whole_speed: float = 0.0
    whole_trouble: str = ""

    def surveyed(self) -> dict[int, Facts]:
        return {rank: node.facts for rank, node in enumerate(self.nodes) if node.facts}

    def broken_links(self) -> dict[tuple[int, int], str]:
        return {link: error for link, error in self.links().items() if error}

    def links(self) -> dict[tuple[int, int], str]:
        """Among the nodes that stayed, since no other can reach one that has gone."""
        return {
            (rank, peer): error
            for rank, node in enumerate(self.nodes)
            for peer, error in node.dialled.items()
            if not (node.absence or self.nodes[peer].absence)
        }
