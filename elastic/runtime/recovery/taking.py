"""Copying one rank's state into a buffer of its agent's."""

import json
import mmap
import os
import time

import numpy as np

from elastic.checkpoint import entries, merge
from elastic.checkpoint.entries import Entries, Record, Value
from elastic.checkpoint.ranks import Agreement
from elastic.checkpoint.saving import compare_replicas
from elastic.checkpoint.values import Key
from elastic.dtypes import Array
from elastic.runtime.recovery.glance import Glance
from elastic.runtime.recovery.line import Line
from elastic.runtime.recovery.parts import Contact, Label, Name, Progress
from elastic.runtime.recovery.plan import Plan


class _Buffer:
    def __init__(self, fd: int) -> None:
        try:
            self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            os.close(fd)
        # Or every data loader would start by copying its page tables.
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.plan: Plan | None = None
        self.views: list[tuple[Key, Array, int]] = []


class Taker:
    _plan: Plan

    def __init__(self, line: Line, rank: int, nodes: list[int], peers: list[Contact]) -> None:
        self._line, self._rank, self._nodes, self._peers = line, rank, nodes, peers
        self._structure: list[object] | None = None
        self._ties: list[tuple[Key, Key]] = []
        self._numbers: dict[Key, int] = {}
        self._buffers: dict[int, _Buffer] = {}

    @property
    def all_leave(self) -> bool:
        return len(self._plan.leaving) == len(self._peers)

    def has_plan_for(self, glance: Glance) -> bool:
        tensors = glance.tensors
        return glance.structure == self._structure and all(
            tensors[key].identity() == tensors[first].identity() for key, first in self._ties
        )

    def agree(self, glance: Glance, agreement: Agreement, is_leaving: bool, replicas: int) -> None:
        """Every rank calls it."""
        survey = glance.survey()
        # A value that has since come to differ must not cost a hand-over. The lowest rank's counts.
        shared = survey.shared if self._structure is None else _without_values(survey.shared)
        found = agreement.gather_distinct(lambda: entries.to_json(shared))
        tables: list[tuple[tuple[int, ...], Entries]] = [
            (tuple(team), shared if table is None else entries.from_json(table))
            for team, table in found
        ]
        replies = agreement.gather(lambda: (survey.own and entries.to_json(survey.own), is_leaving))
        tables += [((r,), entries.from_json(own)) for r, (own, _) in enumerate(replies) if own]
        merged, assumed = merge.merge(tables)
        if assumed and self._structure is None:
            compare_replicas(agreement, survey, merged, assumed)
        leaving = {self._nodes[rank] for rank, (_, leaves) in enumerate(replies) if leaves}
        teams = [list(team) for team, _ in tables]
        self._plan = Plan(merged, teams, self._nodes, self._peers, sorted(leaving), replicas)
        self._plan.slots(self._rank)
        self._structure = glance.structure
        own = (survey.shared | survey.own).items()
        self._ties = [(key, it.tied) for key, it in own if isinstance(it, Record) and it.tied]
        self._numbers = {key: number for number, key in enumerate(merged)}

    def take(
        self, glance: Glance, generators: bytes, name: Name, progress: Progress, to_save: bool
    ) -> float:
        """Returns the seconds that it took to set a new buffer up, which later snapshots save.

        If the agent has no memory for it, it does nothing, and the agent says so when it is asked.
        """
        plan, slots = self._plan, self._plan.slots(self._rank)
        values = json.dumps([(self._numbers[key], value) for key, value in glance.values]).encode()
        scarce_at, values_at = len(plan.text) + slots.scarce_at, len(plan.text) + slots.end
        generators_at = values_at + len(values)
        size = generators_at + len(generators)

        began, set_up = time.monotonic(), 0.0
        lent = self._line.ask("borrow", rank=self._rank, size=size, mapped=list(self._buffers))
        self._buffers = {number: self._buffers[number] for number in lent["kept"]}
        if lent["buffer"] is None:
            return 0.0
        if lent["buffer"] not in self._buffers:
            self._buffers[lent["buffer"]] = _Buffer(self._line.receive_file())
        buffer = self._buffers[lent["buffer"]]
        if buffer.plan is not plan:
            buffer.plan, buffer.views = plan, self._views(buffer.memory, glance)
            set_up = time.monotonic() - began
        buffer.memory[: len(plan.text)] = plan.text
        for key, view, address in buffer.views:
            glance.tensors[key].copy_to(view, address)
        buffer.memory[values_at:size] = values + generators

        places = len(plan.text), scarce_at, values_at, generators_at, size
        label = Label(name, self._rank, progress, *places, to_save)
        self._line.tell("seal", label=label, receivers=plan.receivers(self._nodes[self._rank]))
        return set_up

    def _views(self, memory: mmap.mmap, glance: Glance) -> list[tuple[Key, Array, int]]:
        plan, views = self._plan, []
        for key, offset in plan.slots(self._rank).offsets.items():
            shape, dtype = glance.tensors[key].shape, plan.tensors[key].dtype.numpy
            view: Array = np.ndarray(shape, dtype, memory, len(plan.text) + offset)
            views.append((key, view, view.ctypes.data))
        return views


def _without_values(table: Entries) -> Entries:
    """Each rank's part holds them anyway."""
    return {
        key: Value(None) if isinstance(entry, Value) and entry.kind == "value" else entry
        for key, entry in table.items()
    }
