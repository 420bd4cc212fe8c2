"""Presents one snapshot in the agents' memory as a state whose tensors are fetched on demand."""

import functools
import json
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import TensorEntry, Value
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor, run_copies, view_of
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.dtypes import Array, as_bytes
from elastic.sharding.box import Box, Piece
from elastic.sharding.planner import plan as plan_copies
from elastic.snapshot.client import frozen
from elastic.snapshot.client.parts import LocatedPart, PartStore
from elastic.snapshot.client.placement import ShardHolders, layout_of
from elastic.snapshot.metadata import SnapshotId

_T = TypeVar("_T")
# Pairs of an entry's number in the plan and its encoded value.
_Values = list[tuple[int, Any]]


class Snapshot:
    """A snapshot of which `store` has the plan. Reading raises `CheckpointError`."""

    def __init__(self, store: PartStore, snapshot_id: SnapshotId) -> None:
        self.id = snapshot_id
        self._store = store
        found = store.parts_of(snapshot_id)
        # Our own agent's come first, and then those that are no copies.
        found.sort(key=lambda source: (source.agent_id != store.own_id, source.part.is_copy))
        self._sources_by_rank: dict[int, list[LocatedPart]] = {}
        for source in found:
            self._sources_by_rank.setdefault(source.part.rank, []).append(source)
        originals = [source for source in found if not source.part.is_copy]
        # By rank, the agent that has its whole part.
        self._original_at = {source.part.rank: source.agent_id for source in originals}

        nearest = originals[0]
        if nearest.agent_id != store.own_id:
            nearest = self._any_of(originals)
        self.progress = nearest.part.progress
        self.plan = store.plan_in(nearest)
        self.world_size = len(self.plan.nodes)
        self.is_base = nearest.part.is_base
        self._base_id = None if self.is_base else nearest.part.base
        # The node that a shard is read from, by the `id` of its `ShardHolders`.
        self._chosen_nodes: dict[int, int] = {}
        # What `share` has brought: each value group's plain values, and generators by rank.
        self._shared_values: list[_Values] = []
        self._shared_generators: dict[int, bytes] = {}

    @property
    def is_whole(self) -> bool:
        """Whether some agent has each of its shards and values, and its frozen weights."""
        if self._base_id and not (self.base and self.base.is_whole):
            return False
        return self.plan.is_covered(self._original_at, self._sources_by_rank)

    @functools.cached_property
    def base(self) -> "Snapshot | None":
        """The snapshot of its frozen weights, if it has any and that is left."""
        if self._base_id and self._store.has_plan_of(self._base_id):
            return Snapshot(self._store, self._base_id)
        return None

    @property
    def frozen_keys(self) -> frozenset[Key]:
        return frozen.keys_in(self.plan.entries)

    def agent_of(self, rank: int) -> str | None:
        """Returns the id of the agent that has most of that rank's part."""
        if rank in self._original_at:
            return self._original_at[rank]
        sources = self._sources_by_rank.get(rank)
        return sources[0].agent_id if sources else None

    def has_whole_node(self, agent_id: str, ranks: list[int]) -> bool:
        """Whether those ranks are all of one node's, and that agent has their whole parts."""
        node = self.plan.nodes[ranks[0]]
        is_whole = all(self._original_at.get(rank) == agent_id for rank in ranks)
        return is_whole and len(ranks) == self._ranks_by_node[node]

    def agents_with_terms(self, entry: TensorEntry, rank: int) -> set[str]:
        """Returns agents that between them have each term of that rank's shard of a partial sum."""
        layout = layout_of(entry)
        axes = [layout.grid.names[axis] for axis in layout.partial]
        agents: set[str] = set()
        for holder in layout.grid.through(rank, axes).ranks:
            holders = self.plan.holders_of(entry, holder)
            node, *_ = self.plan.sources(holders, self._original_at, self._sources_by_rank)
            agents.update(filter(None, map(self.agent_of, holders.ranks_by_node[node])))
        return agents

    @functools.cached_property
    def entries(self) -> entries.Entries:
        """The plan's entries, with the plain values filled in."""
        table = dict(self.plan.entries)
        keys = list(self.plan.entries)
        groups = self._shared_values or [self._values_in(rank) for rank in self._value_ranks]
        # The first group's values count where several have one.
        for values in reversed(groups):
            for number, value in values:
                table[keys[number]] = Value(value)
        return table

    @functools.cached_property
    def tensors(self) -> dict[Key, LazyTensor]:
        found: dict[Key, LazyTensor] = {}
        for key, entry in self.plan.entries.items():
            if not isinstance(entry, TensorEntry):
                continue
            if entry.tied is not None:
                found[key] = found[entry.tied]
                continue
            read = functools.partial(self._read, key, entry)
            found[key] = LazyTensor(
                entry.dtype,
                entry.shape,
                read,
                layout=entry.layout,
                framework=entry.framework,
                is_buffer=entry.is_buffer,
            )
        return found

    @property
    def state(self) -> Any:
        """The state, nested as the script had it."""
        frozen_weights = self.base.state if self.base else {}
        return entries.nest(self.entries, lambda key, _: self.tensors[key], frozen_weights)

    @property
    def extra(self) -> dict[str, Any]:
        """What the runtime has kept beside the script's state."""
        return entries.nest_extra(self.entries, lambda key, _: self.tensors[key])

    def generators(self, rank: int) -> bytes | None:
        """Returns the state of that rank's random generators, if its part is left."""
        if rank in self._shared_generators:
            return self._shared_generators[rank]
        if rank not in self._sources_by_rank:
            return None
        source = self._sources_by_rank[rank][0]
        return bytes(self._store.read_bytes(source, source.part.generators_at, source.part.size))

    def share(self, sync: RankSync) -> None:
        """Has one rank read what all need, or all would call on one agent. Every rank calls it."""
        first_rank, *other_ranks = self._value_ranks
        lowest = min(self._sources_by_rank)

        def read_first() -> tuple[_Values, str] | None:
            if sync.rank != 0:
                return None
            # New ranks take their generators from these.
            generators = self.generators(lowest) if sync.size > self.world_size else None
            return self._values_in(first_rank), (generators or b"").hex()

        first_values, generators = sync.gather(read_first)[0]
        if generators:
            self._shared_generators[lowest] = bytes.fromhex(generators)
        known = {number for number, _ in first_values}

        def read_others() -> list[tuple[int, _Values]]:
            return [
                (group, [pair for pair in self._values_in(rank) if pair[0] not in known])
                for group, rank in enumerate(other_ranks)
                if rank % sync.size == sync.rank
            ]

        by_group: dict[int, _Values] = {}
        if other_ranks:
            for groups in sync.gather(read_others):
                by_group.update(groups)
        self._shared_values = [first_values, *(by_group[group] for group in sorted(by_group))]

    @functools.cached_property
    def _ranks_by_node(self) -> Counter[int]:
        return Counter(self.plan.nodes)

    @property
    def _value_ranks(self) -> list[int]:
        """For each value group, the rank whose values count."""
        return [
            next(rank for rank in group if rank in self._sources_by_rank)
            for group in self.plan.value_groups
        ]

    def _values_in(self, rank: int) -> _Values:
        source = self._sources_by_rank[rank][0]
        text = self._store.read_bytes(source, source.part.values_at, source.part.generators_at)
        values: _Values = json.loads(text)
        return values

    def _read(self, key: Key, entry: TensorEntry, box: Box, out: Array) -> None:
        def read_piece(holder: int, piece: Piece, target: Array) -> None:
            source, start = self._locate(key, entry, holder)
            itemsize = target.itemsize
            if target.flags.c_contiguous and piece.span == target.size:
                self._store.read(source, start + piece.offset * itemsize, as_bytes(target))
                return
            for slab in piece.box.slabs(SLAB_BYTES // itemsize, piece.strides):
                narrowed = piece.narrow(slab)
                span = np.empty(narrowed.span, target.dtype)
                self._store.read(source, start + narrowed.offset * itemsize, as_bytes(span))
                target[slab.slices_in(piece.box)] = view_of(span, narrowed._replace(offset=0))

        first_replicas = entries.as_written(layout_of(entry), 0)
        copies = plan_copies("", entry.shape, first_replicas, box)
        run_copies(copies, box, out, read_piece)

    def _locate(self, key: Key, entry: TensorEntry, holder: int) -> tuple[LocatedPart, int]:
        """Returns the nearest part that has that rank's shard, and the shard's offset in it."""
        holders = self.plan.holders_of(entry, holder)
        if id(holders) not in self._chosen_nodes:
            self._chosen_nodes[id(holders)] = self._choose_node(key, entry, holders)
        source = self._source_on(self._chosen_nodes[id(holders)], key, holders)
        return source, source.part.plan_size + self.plan.slots(source.part.rank).offsets[key]

    def _choose_node(self, key: Key, entry: TensorEntry, holders: ShardHolders) -> int:
        nodes = self.plan.sources(holders, self._original_at, self._sources_by_rank)
        if entry.is_buffer:
            # Buffers may differ, and the first replica's are the ones that count.
            return nodes[0]
        for node in nodes:
            if self._source_on(node, key, holders).agent_id == self._store.own_id:
                return node
        return self._any_of(nodes)

    def _source_on(self, node: int, key: Key, holders: ShardHolders) -> LocatedPart:
        """Returns the part that the node has put the shard in, or a copy that has the shard."""
        sources = self._sources_by_rank[self.plan.writer(key, holders, node)]
        is_in_copies = node == holders.sender
        return next(source for source in sources if is_in_copies or not source.part.is_copy)

    def _any_of(self, choices: Sequence[_T]) -> _T:
        """Picks by our agent's id, so that readers on different nodes spread over the choices."""
        # Not `hash`, so that a restore can be repeated as it was.
        return choices[zlib.crc32(self._store.own_id.encode()) % len(choices)]
