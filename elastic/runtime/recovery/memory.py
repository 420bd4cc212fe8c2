"""What the agents hold, read as states whose tensors are fetched on demand."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from elastic.checkpoint import entries
from elastic.checkpoint.entries import Record, Value
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.lazy import SLAB_BYTES, LazyTensor, carry_out, view_of
from elastic.checkpoint.values import Key
from elastic.dtypes import Array, as_bytes
from elastic.rendezvous.security import Security
from elastic.runtime.recovery import frozen
from elastic.runtime.recovery.line import Line, dial_agent, dial_peer, trouble_with
from elastic.runtime.recovery.parts import NONE, Contact, Inventory, Label, Name
from elastic.runtime.recovery.plan import Plan, layout_of
from elastic.sharding.box import Box, Piece
from elastic.sharding.planner import plan as plan_copies

# A round trip costs more than this many bytes do, and small reads mostly follow one another.
_READ_AHEAD = 256 << 10
_MOST_CALLS_AT_ONCE = 64


class _GoneError(Exception):
    pass


class _Shelf:
    """One agent's. A part that has been opened stays there until this is closed."""

    def __init__(self, line: Line) -> None:
        self._line, self._lock = line, threading.Lock()
        # None where the agent is another node's.
        self._files: dict[tuple[Name, int], int | None] = {}
        self._ahead: dict[tuple[Name, int], tuple[int, memoryview]] = {}

    def open(self, label: Label) -> int | None:
        with self._lock:
            if (part := (label.name, label.rank)) not in self._files:
                if not self._line.ask("open", name=label.name, rank=label.rank)["is_here"]:
                    raise _GoneError
                self._files[part] = self._line.receive_file() if self._line.is_local else None
            return self._files[part]

    def read(self, label: Label, offset: int, out: memoryview) -> None:
        if (fd := self.open(label)) is not None:
            while out:
                got = os.preadv(fd, [out], offset - label.origin)
                offset, out = offset + got, out[got:]
        elif len(out) >= _READ_AHEAD:
            self._fetch(label, offset, out)
        else:
            start, data = self._ahead.get((label.name, label.rank), (0, memoryview(b"")))
            if not start <= offset <= start + len(data) - len(out):
                start, data = offset, memoryview(bytearray(min(_READ_AHEAD, label.size - offset)))
                self._fetch(label, offset, data)
                self._ahead[label.name, label.rank] = start, data
            out[:] = data[offset - start :][: len(out)]

    def close(self) -> None:
        self._line.close()
        for fd in self._files.values():
            if fd is not None:
                os.close(fd)

    def _fetch(self, label: Label, offset: int, out: memoryview) -> None:
        with self._lock:
            start = offset - label.origin
            self._line.ask("read", name=label.name, rank=label.rank, start=start, size=len(out))
            self._line.read_into(out)


class Memory:
    def __init__(self, agent: str, own: str, security: Security, known: list[Inventory]) -> None:
        """`agent` names the socket of this node's agent, whose id is `own`."""
        self.inventories = {inventory.contact.id: inventory for inventory in known}
        self.own = own
        # What has failed to be read, as `_key_of` begins, and why.
        self.trouble: dict[str, str] = {}
        self._agent, self._security = agent, security
        self._shelves: dict[str, _Shelf] = {}
        self._dialling = threading.Lock()
        self._plans: dict[Name, Plan] = {}

    @property
    def committed(self) -> tuple[Name, int]:
        """And its step."""
        known = ((it.committed, it.committed_step) for it in self.inventories.values())
        return max(known, default=(NONE, 0))

    @property
    def names(self) -> list[Name]:
        """Newest first."""
        labels = (label for it in self.inventories.values() for label in it.labels)
        return sorted({it.name for it in labels if not (it.is_copy or it.is_base)}, reverse=True)

    def newest_whole(self, at_most: Name | None = None) -> "Snapshot | None":
        found = (Snapshot(self, name) for name in self.names if not at_most or name <= at_most)
        return next((snapshot for snapshot in found if snapshot.is_covered), None)

    def absent(self, at_most: Name | None = None) -> list[Contact]:
        """Agents that had a part in these snapshots, and may now be spares."""
        names = (name for name in self.names if not at_most or name <= at_most)
        peers = {it.id: it for name in names for it in Snapshot(self, name).plan.peers}
        return [contact for id, contact in peers.items() if id not in self.inventories]

    def call(self, contacts: list[Contact], patience: float) -> list[Inventory]:
        """Of those that answer."""

        def ask(contact: Contact) -> Inventory | None:
            with (
                contextlib.suppress(OSError),
                contextlib.closing(dial_peer(contact, self._security, patience)) as line,
            ):
                return Inventory.read(line.ask("list")["inventory"])._replace(contact=contact)
            return None

        with ThreadPoolExecutor(_MOST_CALLS_AT_ONCE) as pool:
            return list(filter(None, pool.map(ask, contacts)))

    def add(self, inventories: Iterable[Inventory]) -> None:
        self.inventories.update((inventory.contact.id, inventory) for inventory in inventories)

    def forget(self, trouble: Iterable[str]) -> bool:
        """Returns whether any of it had counted."""
        lost, before = tuple(trouble), dict(self.inventories)
        for agent, inventory in before.items():
            left = [it for it in inventory.labels if not _key_of(agent, it).startswith(lost)]
            self.inventories[agent] = inventory._replace(labels=left)
        return self.inventories != before

    def plan_in(self, agent: str, label: Label) -> Plan:
        if label.name not in self._plans:
            text = self.bytes_of(agent, label, 0, label.plan_size)
            self._plans[label.name] = Plan.from_bytes(text)
        return self._plans[label.name]

    def bytes_of(self, agent: str, label: Label, start: int, stop: int) -> bytearray:
        self.read(agent, label, start, memoryview(data := bytearray(stop - start)))
        return data

    def read(self, agent: str, label: Label, offset: int, out: memoryview) -> None:
        contact = self.inventories[agent].contact
        try:
            with self._dialling:
                if agent not in self._shelves:
                    self._shelves[agent] = _Shelf(self._dial(contact))
            self._shelves[agent].read(label, offset, out)
        except _GoneError:
            # One that was kept only for a checkpoint goes when that is written.
            self.trouble[_key_of(agent, label)] = ""
            raise CheckpointError("a newer snapshot has taken this one's place.") from None
        except OSError as error:
            self.trouble[agent] = trouble_with(contact, error)
            raise CheckpointError(f"cannot read a snapshot from {self.trouble[agent]}.") from None

    def close(self) -> None:
        while self._shelves:
            self._shelves.popitem()[1].close()

    def _dial(self, contact: Contact) -> Line:
        is_own = contact.id == self.own
        return dial_agent(self._agent) if is_own else dial_peer(contact, self._security)


class Snapshot:
    def __init__(self, memory: Memory, name: Name) -> None:
        self.name, self._memory = name, memory
        # By rank, the agents that have its part or a copy. Ours comes first, then the whole one.
        self._parts: dict[int, list[tuple[str, Label]]] = {}
        found = [
            (agent, label)
            for agent, inventory in memory.inventories.items()
            for label in inventory.labels
            if label.name == name
        ]
        found.sort(key=lambda it: (it[0] != memory.own, it[1].is_copy))
        for agent, label in found:
            self._parts.setdefault(label.rank, []).append((agent, label))
        self._whole = {label.rank: agent for agent, label in found if not label.is_copy}
        first = next(part for part in found if not part[1].is_copy)
        self.progress, self.plan = first[1].progress, memory.plan_in(*first)
        self.world_size = len(self.plan.nodes)
        self.is_base = first[1].is_base
        self._base_name = None if self.is_base else first[1].base
        self._sources: dict[int, list[int]] = {}

    @property
    def is_covered(self) -> bool:
        if self._base_name and not (self.base and self.base.is_covered):
            return False
        return self.plan.is_covered(self._whole, self._parts)

    @functools.cached_property
    def base(self) -> "Snapshot | None":
        """That of its frozen weights."""
        labels = (label for it in self._memory.inventories.values() for label in it.labels)
        is_here = any(label.name == self._base_name and not label.is_copy for label in labels)
        return Snapshot(self._memory, self._base_name) if self._base_name and is_here else None

    @property
    def frozen_keys(self) -> frozenset[Key]:
        return frozen.keys_in(self.plan.entries)

    def agent_of(self, rank: int) -> str | None:
        """The one that has most of that rank's part."""
        return self._whole.get(rank) or next((it for it, _ in self._parts.get(rank, ())), None)

    @functools.cached_property
    def entries(self) -> entries.Entries:
        table, keys = dict(self.plan.entries), list(self.plan.entries)
        for team in reversed(self.plan.teams):
            rank = next(rank for rank in team if rank in self._parts)
            agent, label = self._parts[rank][0]
            text = self._memory.bytes_of(agent, label, label.values_at, label.generators_at)
            table.update((keys[number], Value(value)) for number, value in json.loads(text))
        return table

    @functools.cached_property
    def tensors(self) -> dict[Key, LazyTensor]:
        found: dict[Key, LazyTensor] = {}
        for key, it in self.plan.entries.items():
            if isinstance(it, Record):
                read = functools.partial(self._read, key, it)
                own = LazyTensor(it.dtype, it.shape, read, it.layout, it.framework, it.is_buffer)
                found[key] = own if it.tied is None else found[it.tied]
        return found

    @property
    def state(self) -> Any:
        return entries.nest(
            self.entries, lambda key, _: self.tensors[key], self.base.state if self.base else {}
        )

    def generators(self, rank: int) -> bytes | None:
        for agent, label in self._parts.get(rank, ()):
            return bytes(self._memory.bytes_of(agent, label, label.generators_at, label.size))
        return None

    def _read(self, key: Key, record: Record, box: Box, out: Array) -> None:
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
        carry_out(plan_copies("", record.shape, firsts, [box]), box, out, read)

    def _locate(self, key: Key, record: Record, holder: int) -> tuple[str, Label, int]:
        """The nearest copy of that rank's shard."""
        plan, custody = self.plan, self.plan.custody(record, holder)
        if (nodes := self._sources.get(id(custody))) is None:
            nodes = self._sources[id(custody)] = plan.sources(custody, self._whole, self._parts)
        found = []
        for node in nodes[:1] if record.is_buffer else nodes:
            rank = plan.writer(key, custody, node)
            parts = (it for it in self._parts[rank] if node == custody.sender or not it[1].is_copy)
            found.append(next(parts))
        near = (part for part in found if part[0] == self._memory.own)
        # So that readers on different nodes spread over the copies.
        agent, label = next(near, found[hash(self._memory.own) % len(found)])
        return agent, label, label.plan_size + plan.slots(label.rank).offsets[key]


def _key_of(agent: str, label: Label) -> str:
    return f"{agent}/{label.name}"
