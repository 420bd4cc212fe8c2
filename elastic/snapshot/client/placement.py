"""Which rank puts what into a snapshot, and who gets a copy. Pure.

Each node keeps one copy of what its ranks hold, and those that hold the same share the work.
What too few nodes hold is scarce, and one of them sends it to its next neighbours.
"""

import bisect
import json
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.state.values import Key
from elastic.net.rpc import AgentAddress
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

_ALIGNMENT = 64


class ShardHolders(NamedTuple):
    """Of one shard."""

    # The ranks that hold it, by node. The first replica comes first.
    holders: dict[int, list[int]]
    # The node that sends it on, if it is scarce.
    sender: int | None


class Slots(NamedTuple):
    """Where one rank's shards lie in its part, counted from the end of the plan."""

    offsets: dict[Key, int]
    scarce_at: int
    end: int


class PlacementPlan:
    def __init__(
        self,
        table: Entries,
        teams: list[list[int]],
        nodes: list[int],
        peers: list[AgentAddress],
        leaving: list[int],
        replicas: int,
    ) -> None:
        """A team's ranks have the same plain values. `nodes` gives each rank's index in `peers`."""
        self.entries = table
        self.teams = teams
        self.nodes = nodes
        self.peers = peers
        self.leaving = leaving
        self._replicas = replicas
        self._leaving = {node: number for number, node in enumerate(leaving)}
        self._staying = [node for node in range(len(peers)) if node not in self._leaving]
        self._custodies: dict[tuple[Grid, tuple[int, ...], int, bool], ShardHolders] = {}
        self._slots: dict[int, Slots] = {}
        self.tensors = {
            key: entry
            for key, entry in table.items()
            if isinstance(entry, TensorEntry) and entry.tied is None and entry.nbytes
        }

    @classmethod
    def from_bytes(cls, data: bytes | bytearray) -> Self:
        table, teams, nodes, peers, *rest = json.loads(data)
        return cls(
            entries.from_json(table), teams, nodes, [AgentAddress(*it) for it in peers], *rest
        )

    def with_entries(self, table: Entries) -> "PlacementPlan":
        return PlacementPlan(
            table, self.teams, self.nodes, self.peers, self.leaving, self._replicas
        )

    @cached_property
    def text(self) -> bytes:
        fields = self.teams, self.nodes, self.peers, self.leaving, self._replicas
        text = json.dumps([entries.to_json(self.entries), *fields], separators=(",", ":")).encode()
        return text + b" " * (-len(text) % _ALIGNMENT)

    @property
    def nbytes(self) -> int:
        """Of the whole state's tensors, each counted once."""
        return sum(record.nbytes for record in self.tensors.values())

    def receivers(self, node: int) -> list[AgentAddress]:
        staying = self._staying
        if node in self._leaving:
            # By turns, or a run of nodes that leave would all send to the one after it.
            count = min(self._replicas + 1, len(staying))
            first = bisect.bisect(staying, self.leaving[0]) + self._leaving[node] * count
        else:
            count = min(self._replicas, len(staying) - 1)
            first = bisect.bisect(staying, node)
        return [self.peers[staying[at % len(staying)]] for at in range(first, first + count)]

    def custody(self, record: TensorEntry, rank: int) -> ShardHolders:
        """Of the shard that this rank holds."""
        layout = layout_of(record)
        key = layout.grid, layout.replica_axes, rank, record.is_buffer
        if key not in self._custodies and (lowest := layout.first_replica(rank)) != rank:
            self._custodies[key] = self.custody(record, lowest)
        elif key not in self._custodies:
            grid = layout.grid
            holders = dict[int, list[int]]()
            first = grid.place(grid.coordinates(rank))
            for holder in (grid.ranks[first + step] for step in layout.replica_steps):
                holders.setdefault(self.nodes[holder], []).append(holder)
            # Buffers may differ, and the first replica's are the ones that count.
            nodes = list(holders)[:1] if record.is_buffer else list(holders)
            staying = [node for node in nodes if node not in self._leaving]
            is_scarce = len(staying) < min(self._replicas + 1, len(self._staying))
            self._custodies[key] = ShardHolders(
                holders, (staying or nodes)[0] if is_scarce else None
            )
        return self._custodies[key]

    def writer(self, key: Key, custody: ShardHolders, node: int) -> int:
        ranks = custody.holders[node]
        return ranks[self._turns[key] % len(ranks)]

    def slots(self, rank: int) -> Slots:
        if rank not in self._slots:
            node = self.nodes[rank]
            sizes = (dict[Key, int](), dict[Key, int]())
            for key, record in self.tensors.items():
                shard = layout_of(record).shard(record.shape, rank)
                if shard and shard.pieces:
                    custody = self.custody(record, rank)
                    if self.writer(key, custody, node) == rank:
                        sizes[custody.sender == node][key] = prod(shard.shape) * record.dtype.size
            offsets = {}
            ends = [0]
            for some in sizes:
                ends.append(ends[-1])
                for key, size in some.items():
                    offsets[key] = ends[-1]
                    ends[-1] += size + -size % _ALIGNMENT
            self._slots[rank] = Slots(offsets, *ends[1:])
        return self._slots[rank]

    def sources(
        self, custody: ShardHolders, whole: Container[int], some: Container[int]
    ) -> list[int]:
        """The nodes whose copy of a shard is left, given the ranks whose parts are."""
        return [
            node
            for node, ranks in custody.holders.items()
            if all(rank in (some if node == custody.sender else whole) for rank in ranks)
        ]

    def is_covered(self, whole: Container[int], some: Container[int]) -> bool:
        has: Callable[[int], bool] = some.__contains__
        # Only the shards of ranks whose parts are not whole can be lost.
        others = [rank for rank in range(len(self.nodes)) if rank not in whole]
        return all(any(map(has, team)) for team in self.teams) and all(
            self.sources(custody, whole, some) for custody in self._custodies_of(others)
        )

    def is_scarce_without(self, leaving: list[int]) -> bool:
        """Whether anything would have to be sent, if those nodes were to leave."""
        plan = PlacementPlan(
            self.entries, self.teams, self.nodes, self.peers, leaving, self._replicas
        )
        return any(it.sender is not None for it in plan._custodies_of(range(len(self.nodes))))

    def _custodies_of(self, ranks: Sequence[int]) -> Iterator[ShardHolders]:
        """Each only once."""
        # Many flat tensors lie on one grid, each on only a few of its ranks.
        kinds = {
            (layout.grid, layout.replica_axes, record.is_buffer): record
            for record in self.tensors.values()
            if (layout := layout_of(record))
        }
        for (grid, *_), record in kinds.items():
            found = (self.custody(record, rank) for rank in ranks if rank in grid)
            yield from {id(custody): custody for custody in found}.values()

    @cached_property
    def _turns(self) -> dict[Key, int]:
        """Largest first, so that taking turns evens out the bytes."""
        turns = {}
        taken = Counter[tuple[Grid, tuple[int, ...]]]()
        for key, record in sorted(self.tensors.items(), key=lambda item: -item[1].nbytes):
            team = layout_of(record).grid, layout_of(record).replica_axes
            turns[key] = 0 if record.is_buffer else taken[team]
            taken[team] += not record.is_buffer
        return turns


def layout_of(record: TensorEntry) -> Layout:
    assert record.layout is not None
    return record.layout
