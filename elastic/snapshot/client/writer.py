"""Copying one rank's state into a buffer of its agent's."""

import itertools
import json
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from elastic.checkpoint import save_plan
from elastic.checkpoint.saving import compare_replicas
from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import Entries, Entry, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.dtypes import Array
from elastic.net.rpc import AgentAddress
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.client.finite import FiniteChecker, FiniteResult, TensorSpan
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.client.replicas import ReplicaCheck, Replicas, from_first_rank
from elastic.snapshot.metadata import PartMetadata, SnapshotId, TrainingProgress


class _Buffer:
    def __init__(self, fd: int) -> None:
        try:
            self.memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        finally:
            os.close(fd)
        # Or every data loader would start by copying its page tables.
        self.memory.madvise(mmap.MADV_DONTFORK)
        self.plan: PlacementPlan | None = None
        self.views: list[tuple[Key, Array, int]] = []
        self.runs: list[TensorSpan] = []


class SnapshotWriter:
    plan: PlacementPlan
    _assumed: Replicas

    def __init__(
        self,
        agent: AgentClient,
        rank: int,
        nodes: list[int],
        peers: list[AgentAddress],
        guard: FiniteChecker | None,
    ) -> None:
        """With no guard it takes frozen weights, which were finite or not before the training."""
        self._guard = guard
        # Of the last part, which is sealed only once it is known to be finite.
        self.check: Future[FiniteResult] | None = None
        self._agent = agent
        self._rank = rank
        self._nodes = nodes
        self._peers = peers
        self._structure: list[object] | None = None
        self._ties: list[tuple[Key, Key]] = []
        self._numbers: dict[Key, int] = {}
        # Counts only the plain values outside any `PerRank`.
        self._value_numbers: dict[Key, int] = {}
        self._buffers: dict[int, _Buffer] = {}

    @property
    def all_leave(self) -> bool:
        return len(self.plan.leaving) == len(self._peers)

    def has_plan_for(self, glance: FlatState) -> bool:
        tensors = glance.tensors
        return glance.structure == self._structure and all(
            tensors[key].identity() == tensors[first].identity() for key, first in self._ties
        )

    def make_plan(
        self, glance: FlatState, agreement: RankSync, is_leaving: bool, replicas: int
    ) -> None:
        """Every rank calls it."""
        survey = glance.describe()
        is_first = self._structure is None
        shared = _without_values(survey.shared)
        teams, tables = save_plan.exchange(agreement, lambda: shared)
        replies = agreement.gather(lambda: (survey.own and entries.to_json(survey.own), is_leaving))
        apart = save_plan.of_each_rank(own for own, _ in replies)
        merged, assumed = save_plan.merge(tables + apart)
        if assumed and is_first and not self._guard:
            compare_replicas(agreement, survey, merged, assumed)
        self._assumed = Replicas(merged, assumed, self._rank)
        leaving = {self._nodes[rank] for rank, (_, leaves) in enumerate(replies) if leaves}
        teams = [*teams, *(list(it.ranks) for it in apart)] if self._guard else []
        self.plan = PlacementPlan(
            merged, teams, self._nodes, self._peers, sorted(leaving), replicas
        )
        self.plan.slots(self._rank)
        self._structure = glance.structure
        own = (survey.shared | survey.own).items()
        self._ties = [(key, it.tied) for key, it in own if isinstance(it, TensorEntry) and it.tied]
        self._numbers = {key: number for number, key in enumerate(merged)}
        plain = (key for it in tables for key, entry in it.table.items() if _is_plain(entry))
        self._value_numbers = {key: number for number, key in enumerate(dict.fromkeys(plain))}

    def compare_replicas(self, glance: FlatState, check: ReplicaCheck, *, hash_all: bool) -> None:
        """Before `take`, so that replicas which differ are not mixed. Every rank calls it."""
        # In every part, since any one of them may be all that is left.
        if firsts := check.values.compare(glance, self._value_numbers):
            glance.values = [(key, firsts.get(key, value)) for key, value in glance.values]
        if keys := check.compare(glance, self._assumed, hash_all=hash_all):
            self.plan = self.plan.with_entries(from_first_rank(self.plan.entries, keys))
            others = [key for key in self._assumed.keys if key not in keys]
            self._assumed = Replicas(self.plan.entries, others, self._rank)

    def take(
        self,
        glance: FlatState,
        *,
        generators: bytes,
        snapshot: SnapshotId,
        progress: TrainingProgress,
        to_save: bool,
        base: SnapshotId | None,
        is_base_current: Callable[[], bool] | None = None,
    ) -> float | None:
        """Returns the seconds that it took to set a new buffer up, which later snapshots save.

        If the agent has no memory for it, it returns None, and the agent says so when it is asked.
        """
        plan = self.plan
        slots = self.plan.slots(self._rank)
        values = json.dumps([(self._numbers[key], value) for key, value in glance.values]).encode()
        scarce_at = len(plan.text) + slots.scarce_at
        values_at = len(plan.text) + slots.end
        generators_at = values_at + len(values)
        size = generators_at + len(generators)

        began = time.monotonic()
        set_up = 0.0
        self.check, mapped = None, list(self._buffers)
        lent = self._agent.acquire_buffer(rank=self._rank, size=size, mapped=mapped, base=base)
        self._buffers = {number: self._buffers[number] for number in lent.kept}
        if lent.number is None:
            return None
        if lent.fd is not None:
            self._buffers[lent.number] = _Buffer(lent.fd)
        buffer = self._buffers[lent.number]
        if buffer.plan is not plan:
            buffer.plan, buffer.views = plan, self._views(buffer.memory, glance)
            buffer.runs = self._runs(buffer, self._guard.watched(glance)) if self._guard else []
            set_up = time.monotonic() - began
        buffer.memory[: len(plan.text)] = plan.text
        unchecked = {
            key for key, view, at in buffer.views if not glance.tensors[key].copy_to(view, at)
        }
        buffer.memory[values_at:size] = values + generators

        places = len(plan.text), scarce_at, values_at, generators_at, size
        label = PartMetadata(snapshot, self._rank, progress, *places, to_save, base=base)
        receivers = plan.receivers(self._nodes[self._rank])
        seal = partial(self._agent.seal, label, receivers)
        if self._guard:
            runs = [run for run in buffer.runs if any(key in unchecked for key, _ in run.tensors)]
            self.check = self._guard.check(runs, seal, is_base_current)
        else:
            seal()
            self._buffers.clear()
        return set_up

    def _views(self, memory: mmap.mmap, glance: FlatState) -> list[tuple[Key, Array, int]]:
        plan = self.plan
        views = []
        for key, offset in plan.slots(self._rank).offsets.items():
            shape = glance.tensors[key].shape
            dtype = plan.tensors[key].dtype.numpy
            view: Array = np.ndarray(shape, dtype, memory, len(plan.text) + offset)
            views.append((key, view, view.ctypes.data))
        return views

    def _runs(self, buffer: _Buffer, watched: set[Key]) -> list[TensorSpan]:
        memory = buffer.memory
        plan = self.plan
        runs = []
        offsets = plan.slots(self._rank).offsets
        for (is_watched, dtype), found in itertools.groupby(
            buffer.views, lambda it: (it[0] in watched, it[1].dtype)
        ):
            if not is_watched:
                continue
            tensors = [(key, view) for key, view, _ in found]
            start = end = len(plan.text) + offsets[tensors[0][0]]
            for key, view in tensors:
                # What an earlier part has left between the tensors could pass for a NaN.
                at = len(plan.text) + offsets[key]
                memory[end:at] = bytes(at - end)
                end = at + view.nbytes
            whole: Array = np.ndarray((end - start) // dtype.itemsize, dtype, memory, start)
            runs.append(TensorSpan(whole, tensors))
        return runs


def _without_values(table: Entries) -> Entries:
    """Each rank's part holds them anyway."""
    return table | {key: Value(None) for key, entry in table.items() if _is_plain(entry)}


def _is_plain(entry: Entry) -> bool:
    return isinstance(entry, Value) and entry.kind == "value"
