"""Copying one rank's state into a buffer of its agent's."""

import json
import mmap
import os
import time
from typing import Any

import numpy as np

from elastic.checkpoint import entries, merge
from elastic.checkpoint.entries import Entries, Value
from elastic.checkpoint.live import Frameworks
from elastic.checkpoint.ranks import Agreement
from elastic.checkpoint.saving import compare_replicas
from elastic.checkpoint.survey import Survey
from elastic.checkpoint.values import Key
from elastic.dtypes import Array
from elastic.runtime.recovery.line import Line
from elastic.runtime.recovery.parts import Contact, Label, Name, Progress
from elastic.runtime.recovery.plan import Plan


class Look:
    """A state, parted into its structure and the values that change from step to step."""

    def __init__(self, state: object, rank: int, size: int) -> None:
        self.survey = survey = Survey(state, Frameworks(state), rank, size)
        # In seconds.
        self.cost = 0.0
        self.structure: list[object] = []
        self.values: list[tuple[Key, Any]] = []
        for key, entry in (*survey.shared.items(), *survey.own.items()):
            if isinstance(entry, Value) and entry.kind == "value":
                self.structure.append(key)
                self.values.append((key, entry.encoded))
            else:
                self.structure.append((key, entry))


class _Buffer:
    def __init__(self, fd: int) -> None:
        try:
            self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            os.close(fd)
        # Or every data loader would start by copying its page tables.
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.plan: Plan | None = None
        self.views: list[tuple[Key, Array]] = []


class Taker:
    _plan: Plan

    def __init__(self, line: Line, rank: int, nodes: list[int], peers: list[Contact]) -> None:
        self._line, self._rank, self._nodes, self._peers = line, rank, nodes, peers
        self._structure: list[object] | None = None
        self._numbers: dict[Key, int] = {}
        self._buffers: dict[int, _Buffer] = {}

    @property
    def all_leave(self) -> bool:
        return len(self._plan.leaving) == len(self._peers)

    def has_plan_for(self, look: Look) -> bool:
        return look.structure == self._structure

    def agree(self, look: Look, agreement: Agreement, is_leaving: bool, replicas: int) -> None:
        """Every rank calls it."""
        survey = look.survey
        found = agreement.gather_distinct(lambda: entries.to_json(survey.shared))
        tables: list[tuple[tuple[int, ...], Entries]] = [
            (tuple(team), survey.shared if table is None else entries.from_json(table))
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
        self._structure = look.structure
        self._numbers = {key: number for number, key in enumerate(merged)}

    def take(
        self, look: Look, generators: bytes, name: Name, progress: Progress, to_save: bool
    ) -> float:
        """Returns the seconds that it took to set a new buffer up, which later snapshots save.

        If the agent has no memory for it, it does nothing, and the agent says so when it is asked.
        """
        plan, slots = self._plan, self._plan.slots(self._rank)
        values = json.dumps([(self._numbers[key], value) for key, value in look.values]).encode()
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
            buffer.plan, buffer.views = plan, self._views(buffer.memory, look)
            set_up = time.monotonic() - began
        buffer.memory[: len(plan.text)] = plan.text
        held = look.survey.held
        for key, view in buffer.views:
            np.copyto(view, held[key].memory.read())
        buffer.memory[values_at:size] = values + generators

        places = len(plan.text), scarce_at, values_at, generators_at, size
        label = Label(name, self._rank, progress, *places, to_save)
        self._line.tell("seal", label=label, receivers=plan.receivers(self._nodes[self._rank]))
        return set_up

    def _views(self, memory: mmap.mmap, look: Look) -> list[tuple[Key, Array]]:
        start, held = len(self._plan.text), look.survey.held
        return [
            (key, np.ndarray(held[key].memory.shape, held[key].dtype.numpy, memory, start + offset))
            for key, offset in self._plan.slots(self._rank).offsets.items()
        ]
