"""Plans which rank puts which shard into a snapshot, and which nodes get a copy. Pure.

Each node keeps one copy of what its ranks hold, and ranks that hold the same share the work.
A shard that too few nodes, machines or zones hold is under-replicated, and one holder sends it on.
"""

import json
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple, Self

from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import Entries, TensorEntry
from elastic.checkpoint.state.values import Key
from elastic.net.address import AgentAddress
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout
from elastic.snapshot.client.failure_domains import FailureDomains
from elastic.snapshot.metadata import Location

_ALIGNMENT = 64
# For the sake of a zone, a node takes so many nodes' copies at most. With three it needs twice the
# usual memory, and each snapshot takes three times as long to arrive. A small state costs neither.
_MOST_COPIES = 3
_MOST_SMALL_COPIES = 32
_SMALL_STATE_BYTES = 10**9


class ShardHolders(NamedTuple):
    """Who holds one shard."""

    # The first replica comes first.
    ranks_by_node: dict[int, list[int]]
    # The node that sends it on, if it is under-replicated.
    sender: int | None


class Slots(NamedTuple):
    """Where one rank's shards lie in its part, counted from the end of the plan."""

    offsets: dict[Key, int]
    under_replicated_at: int
    end: int


class PlacementPlan:
    """The same on every rank, and at the head of every part. A node is an index into `peers`."""

    def __init__(
        self,
        table: Entries,
        *,
        value_groups: list[list[int]],
        nodes: list[int],
        peers: list[AgentAddress],
        locations: list[Location],
        leaving: list[int],
        replicas: int,
    ) -> None:
        self.entries = table
        # The ranks of a group have the same plain values.
        self.value_groups = value_groups
        # By rank.
        self.nodes = nodes
        self.peers = peers
        self._locations = locations
        # The nodes that are about to leave, so that what they hold does not count.
        self.leaving = leaving
        # How many of the others may be lost at once.
        self._replicas = replicas
        self._leaving_set = set(leaving)
        self._holders: dict[tuple[Grid, tuple[int, ...], int, bool], ShardHolders] = {}
        self._slots: dict[int, Slots] = {}
        # Those that take room.
        self.tensors = {
            key: entry
            for key, entry in table.items()
            if isinstance(entry, TensorEntry) and entry.tied is None and entry.nbytes
        }
        most_copies = _MOST_SMALL_COPIES if self.nbytes <= _SMALL_STATE_BYTES else _MOST_COPIES
        self.domains = FailureDomains(
            locations, leaving=leaving, replicas=replicas, most_copies=most_copies
        )

    @classmethod
    def from_bytes(cls, data: bytes | bytearray) -> Self:
        """Decodes `text`."""
        table, value_groups, nodes, peers, locations, leaving, replicas = json.loads(data)
        return cls(
            entries.from_json(table),
            value_groups=value_groups,
            nodes=nodes,
            peers=[AgentAddress(*peer) for peer in peers],
            locations=[Location(*location) for location in locations],
            leaving=leaving,
            replicas=replicas,
        )

    @cached_property
    def text(self) -> bytes:
        """The plan as JSON, padded so that the tensors after it are aligned."""
        table = entries.to_json(self.entries)
        fields = (
            table,
            self.value_groups,
            self.nodes,
            self.peers,
            self._locations,
            self.leaving,
            self._replicas,
        )
        text = json.dumps(fields, separators=(",", ":")).encode()
        return text.ljust(_aligned(len(text)))

    @property
    def nbytes(self) -> int:
        """The size of the whole state's tensors, each counted once."""
        return sum(entry.nbytes for entry in self.tensors.values())

    def with_entries(self, table: Entries) -> "PlacementPlan":
        return self._derive(table, self.leaving)

    def receivers(self, node: int) -> list[AgentAddress]:
        """Returns the agents that get that node's under-replicated shards."""
        return [self.peers[receiver] for receiver in self.domains.receivers(node)]

    def holders_of(self, entry: TensorEntry, rank: int) -> ShardHolders:
        """Returns who holds the same shard as that rank: the same object for each of them."""
        layout = layout_of(entry)
        key = layout.grid, layout.replica_axes, rank, entry.is_buffer
        if key not in self._holders:
            first_replica = layout.first_replica(rank)
            if first_replica == rank:
                self._holders[key] = self._find_holders(entry, rank)
            else:
                self._holders[key] = self.holders_of(entry, first_replica)
        return self._holders[key]

    def writer(self, key: Key, holders: ShardHolders, node: int) -> int:
        """Returns which of the node's holders of a shard puts it into its part."""
        ranks = holders.ranks_by_node[node]
        return ranks[self._turns[key] % len(ranks)]

    def slots(self, rank: int) -> Slots:
        """Returns the layout of that rank's part."""
        if rank not in self._slots:
            self._slots[rank] = self._lay_out(rank)
        return self._slots[rank]

    def sources(
        self, holders: ShardHolders, whole: Container[int], some: Container[int]
    ) -> list[int]:
        """Returns the nodes whose copy of a shard is left.

        The parts of the ranks in `whole` are left, and of those in `some` at least a copy.
        """
        nodes = []
        for node, ranks in holders.ranks_by_node.items():
            left = some if node == holders.sender else whole
            if all(rank in left for rank in ranks):
                nodes.append(node)
        return nodes

    def is_covered(self, whole: Container[int], some: Container[int]) -> bool:
        """Whether every plain value and every shard is left, given what `sources` is."""
        if not all(any(rank in some for rank in group) for group in self.value_groups):
            return False
        # Only the shards of ranks whose parts are not whole can be lost.
        others = [rank for rank in range(len(self.nodes)) if rank not in whole]
        return all(self.sources(holders, whole, some) for holders in self._distinct_holders(others))

    def is_under_replicated_without(self, leaving: list[int]) -> bool:
        """Whether anything would have to be sent, if those nodes were to leave."""
        plan = self._derive(self.entries, leaving)
        all_holders = plan._distinct_holders(range(len(self.nodes)))
        return any(holders.sender is not None for holders in all_holders)

    def _derive(self, table: Entries, leaving: list[int]) -> "PlacementPlan":
        return PlacementPlan(
            table,
            value_groups=self.value_groups,
            nodes=self.nodes,
            peers=self.peers,
            locations=self._locations,
            leaving=leaving,
            replicas=self._replicas,
        )

    def _find_holders(self, entry: TensorEntry, first_replica: int) -> ShardHolders:
        layout = layout_of(entry)
        grid = layout.grid
        first = grid.place(grid.coordinates(first_replica))
        ranks_by_node: dict[int, list[int]] = {}
        for step in layout.replica_steps:
            rank = grid.ranks[first + step]
            ranks_by_node.setdefault(self.nodes[rank], []).append(rank)
        nodes = list(ranks_by_node)
        if entry.is_buffer:
            # Buffers may differ, and the first replica's are the ones that count.
            nodes = nodes[:1]
        if self.domains.is_spread(nodes):
            return ShardHolders(ranks_by_node, sender=None)
        staying = [node for node in nodes if node not in self._leaving_set]
        return ShardHolders(ranks_by_node, sender=(staying or nodes)[0])

    def _lay_out(self, rank: int) -> Slots:
        node = self.nodes[rank]
        # Sizes in bytes: of the shards that stay on this node, and of those that it sends on.
        kept: dict[Key, int] = {}
        sent: dict[Key, int] = {}
        for key, entry in self.tensors.items():
            shard = layout_of(entry).shard(entry.shape, rank)
            if not (shard and shard.pieces):
                continue
            holders = self.holders_of(entry, rank)
            if self.writer(key, holders, node) == rank:
                sizes = sent if holders.sender == node else kept
                sizes[key] = _aligned(prod(shard.shape) * entry.dtype.size)
        offsets = {}
        end = 0
        for key, size in (kept | sent).items():
            offsets[key] = end
            end += size
        return Slots(offsets, under_replicated_at=sum(kept.values()), end=end)

    def _distinct_holders(self, ranks: Sequence[int]) -> Iterator[ShardHolders]:
        """Yields the holders of those ranks' shards, each only once."""
        # Many flat tensors lie on one grid, each on only a few of its ranks.
        examples = {}
        for entry in self.tensors.values():
            layout = layout_of(entry)
            examples[layout.grid, layout.replica_axes, entry.is_buffer] = entry
        for (grid, _, _), entry in examples.items():
            found = (self.holders_of(entry, rank) for rank in ranks if rank in grid)
            yield from {id(holders): holders for holders in found}.values()

    @cached_property
    def _turns(self) -> dict[Key, int]:
        """Numbers the tensors that the same ranks hold, largest first, to even out the bytes."""
        turns = {}
        taken = Counter[tuple[Grid, tuple[int, ...]]]()
        for key in sorted(self.tensors, key=lambda key: -self.tensors[key].nbytes):
            entry = self.tensors[key]
            if entry.is_buffer:
                turns[key] = 0
                continue
            layout = layout_of(entry)
            turns[key] = taken[layout.grid, layout.replica_axes]
            taken[layout.grid, layout.replica_axes] += 1
        return turns


def layout_of(entry: TensorEntry) -> Layout:
    """Returns the layout, which every entry has once the ranks' tables have been merged."""
    assert entry.layout is not None
    return entry.layout


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
