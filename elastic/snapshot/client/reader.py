"""One snapshot in the agents' memory, as a state whose tensors are fetched on demand."""

import functools
import json
from collections import Counter
from typing import TYPE_CHECKING, Any, TypeVar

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
from elastic.snapshot.client.placement import ShardHolders, layout_of
from elastic.snapshot.metadata import PartMetadata, SnapshotId

if TYPE_CHECKING:
    from elastic.snapshot.client.catalog import SnapshotCatalog

_T = TypeVar("_T")


class Snapshot:
    def __init__(self, memory: "SnapshotCatalog", name: SnapshotId) -> None:
        self.name = name
        self._memory = memory
        # By rank, the agents that have its part or a copy. Ours comes first, then the whole one.
        self._parts: dict[int, list[tuple[str, PartMetadata]]] = {}
        found = [
            (agent, label)
            for agent, inventory in memory.inventories.items()
            for label in inventory.parts
            if label.snapshot == name
        ]
        found.sort(key=lambda it: (it[0] != memory.own, it[1].is_copy))
        for agent, label in found:
            self._parts.setdefault(label.rank, []).append((agent, label))
        self._whole = {label.rank: agent for agent, label in found if not label.is_copy}
        wholes = [part for part in found if not part[1].is_copy]
        first = wholes[0] if wholes[0][0] == memory.own else self._any_of(wholes)
        self.progress = first[1].progress
        self.plan = memory.plan_in(*first)
        self.world_size = len(self.plan.nodes)
        self.is_base = first[1].is_base
        self._base_name = None if self.is_base else first[1].base
        self._sources: dict[int, int] = {}
        # What `share` has brought: each team's plain values, and generators by rank.
        self._values: list[Any] = []
        self._generators: dict[int, bytes] = {}

    @property
    def is_covered(self) -> bool:
        if self._base_name and not (self.base and self.base.is_covered):
            return False
        return self.plan.is_covered(self._whole, self._parts)

    @functools.cached_property
    def base(self) -> "Snapshot | None":
        """That of its frozen weights."""
        labels = (label for it in self._memory.inventories.values() for label in it.parts)
        is_here = any(label.snapshot == self._base_name and not label.is_copy for label in labels)
        return Snapshot(self._memory, self._base_name) if self._base_name and is_here else None

    @property
    def frozen_keys(self) -> frozenset[Key]:
        return frozen.keys_in(self.plan.entries)

    def agent_of(self, rank: int) -> str | None:
        """The one that has most of that rank's part."""
        return self._whole.get(rank) or next((it for it, _ in self._parts.get(rank, ())), None)

    def is_self_sufficient(self, agent: str, ranks: list[int]) -> bool:
        """Whether that agent's own parts have all that goes into the files of those ranks."""
        nodes = self.plan.nodes
        return (
            all(self._whole.get(rank) == agent for rank in ranks)
            and len(ranks) == self._ranks_on[nodes[ranks[0]]]
            and not self._has_terms
        )

    @functools.cached_property
    def entries(self) -> entries.Entries:
        table = dict(self.plan.entries)
        keys = list(self.plan.entries)
        for pairs in reversed(self._values or list(map(self._values_in, self._speakers))):
            table.update((keys[number], Value(value)) for number, value in pairs)
        return table

    def share(self, agreement: RankSync) -> None:
        """What all ranks need is read by one, or all would call on one agent. All call it."""
        first, *others = self._speakers
        rank = agreement.rank
        size = agreement.size
        lowest = min(self._parts)

        def read_first() -> object:
            # New ranks take theirs from these.
            generators = self.generators(lowest) if size > self.world_size else None
            return self._values_in(first), generators and generators.hex()

        pairs, generators = agreement.gather(lambda: read_first() if rank == 0 else None)[0]
        known = dict(pairs)

        def read_others() -> object:
            return [
                (team, [pair for pair in self._values_in(speaker) if pair[0] not in known])
                for team, speaker in enumerate(others)
                if speaker % size == rank
            ]

        rest = dict(it for some in agreement.gather(read_others) for it in some) if others else {}
        self._values = [pairs, *(rest[team] for team in range(len(others)))]
        if generators:
            self._generators[lowest] = bytes.fromhex(generators)

    @functools.cached_property
    def tensors(self) -> dict[Key, LazyTensor]:
        found: dict[Key, LazyTensor] = {}
        for key, it in self.plan.entries.items():
            if isinstance(it, TensorEntry):
                read = functools.partial(self._read, key, it)
                own = LazyTensor(it.dtype, it.shape, read, it.layout, it.framework, it.is_buffer)
                found[key] = own if it.tied is None else found[it.tied]
        return found

    @property
    def state(self) -> Any:
        return entries.nest(
            self.entries, lambda key, _: self.tensors[key], self.base.state if self.base else {}
        )

    @property
    def extra(self) -> dict[str, Any]:
        return entries.nest_extra(self.entries, lambda key, _: self.tensors[key])

    def generators(self, rank: int) -> bytes | None:
        if rank in self._generators:
            return self._generators[rank]
        for agent, label in self._parts.get(rank, ()):
            return bytes(self._memory.bytes_of(agent, label, label.generators_at, label.size))
        return None

    @functools.cached_property
    def _ranks_on(self) -> Counter[int]:
        return Counter(self.plan.nodes)

    @functools.cached_property
    def _has_terms(self) -> bool:
        return any(layout_of(record).partial for record in self.plan.tensors.values())

    @property
    def _speakers(self) -> list[int]:
        """For each team, the rank whose values count."""
        return [next(rank for rank in team if rank in self._parts) for team in self.plan.teams]

    def _values_in(self, rank: int) -> Any:
        """Pairs of an entry's number and its value."""
        agent, label = self._parts[rank][0]
        return json.loads(self._memory.bytes_of(agent, label, label.values_at, label.generators_at))

    def _read(self, key: Key, record: TensorEntry, box: Box, out: Array) -> None:
        def read(holder: int, piece: Piece, target: Array) -> None:
            agent, label, start = self._locate(key, record, holder)
            size = target.itemsize
            if target.flags.c_contiguous and piece.span == target.size:
                self._memory.read(agent, label, start + piece.offset * size, as_bytes(target))
                return
            for slab in piece.box.slabs(SLAB_BYTES // size, piece.strides):
                part = piece.narrow(slab)
                span = np.empty(part.span, target.dtype)
                self._memory.read(agent, label, start + part.offset * size, as_bytes(span))
                target[slab.slices_in(piece.box)] = view_of(span, part._replace(offset=0))

        firsts = entries.as_written(layout_of(record), 0)
        run_copies(plan_copies("", record.shape, firsts, [box]), box, out, read)

    def _locate(self, key: Key, record: TensorEntry, holder: int) -> tuple[str, PartMetadata, int]:
        """The nearest copy of that rank's shard."""
        plan = self.plan
        custody = self.plan.custody(record, holder)
        if (node := self._sources.get(id(custody))) is None:
            nodes = plan.sources(custody, self._whole, self._parts)[
                : 1 if record.is_buffer else None
            ]
            own = self._memory.own
            near = (it for it in nodes if self._part_on(it, key, custody)[0] == own)
            node = self._sources[id(custody)] = next(near, self._any_of(nodes))
        agent, label = self._part_on(node, key, custody)
        return agent, label, label.plan_size + plan.slots(label.rank).offsets[key]

    def _part_on(self, node: int, key: Key, custody: ShardHolders) -> tuple[str, PartMetadata]:
        """The one that node has put the shard in, or a copy of it."""
        parts = self._parts[self.plan.writer(key, custody, node)]
        return next(it for it in parts if node == custody.sender or not it[1].is_copy)

    def _any_of(self, copies: list[_T]) -> _T:
        """So that readers on different nodes spread over them."""
        return copies[hash(self._memory.own) % len(copies)]
