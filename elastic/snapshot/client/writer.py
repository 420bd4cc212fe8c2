"""Copies one rank's state into a buffer of its agent's, as that rank's part of a snapshot."""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from elastic.checkpoint import save_plan
from elastic.checkpoint.saving import compare_replicas
from elastic.checkpoint.state import entries
from elastic.checkpoint.state.entries import Entries, Entry, TensorEntry, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.net.address import AgentAddress
from elastic.snapshot.client.agent import AgentClient
from elastic.snapshot.client.buffer import MappedBuffer, StateCopy
from elastic.snapshot.client.finite import FiniteChecker, FiniteResult
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.client.replicas import ReplicaCheck, Replicas, from_first_rank
from elastic.snapshot.metadata import Location, PartMetadata, SnapshotId, TrainingProgress

log = logging.getLogger(__name__)


class SnapshotWriter:
    """Writes one rank's parts: `make_plan` when the state's structure changes, and `take`."""

    plan: PlacementPlan
    # The tensors that are only assumed to be replicated.
    _assumed: Replicas

    def __init__(
        self,
        agent: AgentClient,
        *,
        rank: int,
        nodes: list[int],
        peers: list[AgentAddress],
        locations: list[Location],
        guard: FiniteChecker | None,
    ) -> None:
        """With no `guard` it takes frozen weights, which were finite or not before the training."""
        self._agent = agent
        self._rank = rank
        self._nodes = nodes
        self._peers = peers
        self._locations = locations
        self._checker = guard
        # Of the last part, which is sealed only once it is known to be finite.
        self.check: Future[FiniteResult] | None = None
        # Whether any of that part's tensors are on an accelerator.
        self.is_from_device = False
        # The tensors that only an optimizer's step is expected to change, and those of them that
        # the script has been found to change otherwise.
        self._steady: set[Key] = set()
        self._unsteady: set[Key] = set()
        # Whether any rank has dropped the last snapshot. The next is then copied in order, or a
        # script that changes other weights in each step could spoil one after another.
        self.was_discarded = False
        # By the agent's numbers for them.
        self._buffers: dict[int, MappedBuffer] = {}

        # Of the state that the plan is for.
        self._structure: list[object] | None = None
        self._ties: list[tuple[Key, Key]] = []
        self._entry_numbers: dict[Key, int] = {}
        # Counts only the plain values outside any `PerRank`.
        self._value_numbers: dict[Key, int] = {}

    @property
    def all_leave(self) -> bool:
        """Whether no node stays to hold the snapshot."""
        return len(self.plan.leaving) == len(self._peers)

    def has_plan_for(self, state: FlatState) -> bool:
        """Whether this rank's state has the structure and the tied tensors that the plan is for."""
        tensors = state.tensors
        return state.structure == self._structure and all(
            tensors[key].identity() == tensors[first].identity() for key, first in self._ties
        )

    def make_plan(self, state: FlatState, sync: RankSync, is_leaving: bool, replicas: int) -> None:
        """Agrees with the other ranks on what goes where. Every rank calls it."""
        own = state.describe()
        shared = _without_values(own.shared)
        value_groups, shared_tables = save_plan.exchange(sync, lambda: shared)
        replies = sync.gather(lambda: (own.own and entries.to_json(own.own), is_leaving))
        per_rank_tables = save_plan.of_each_rank(table for table, _ in replies)
        leaving = {self._nodes[rank] for rank, (_, leaves) in enumerate(replies) if leaves}
        merged, assumed = save_plan.merge(shared_tables + per_rank_tables)

        if self._checker:
            value_groups = [*value_groups, *(list(table.ranks) for table in per_rank_tables)]
        else:
            # Frozen weights have no plain values, and are compared only once.
            value_groups = []
            if assumed and self._structure is None:
                compare_replicas(sync, own, merged, assumed)
        self._assumed = Replicas(merged, assumed, self._rank)
        self.plan = PlacementPlan(
            merged,
            value_groups=value_groups,
            nodes=self._nodes,
            peers=self._peers,
            locations=self._locations,
            leaving=sorted(leaving),
            replicas=replicas,
        )
        # Now, so that it does not count as the cost of a snapshot.
        self.plan.slots(self._rank)
        self.plan.receivers(self._nodes[self._rank])
        log.debug("planned snapshots of %d tensors; leaving: %s", len(self.plan.tensors), leaving)

        self._structure = state.structure
        self._ties = [
            (key, entry.tied)
            for key, entry in (own.shared | own.own).items()
            if isinstance(entry, TensorEntry) and entry.tied
        ]
        self._steady = {key for key in state.trained if not own.tensors[key].is_buffer}
        self._steady -= self._unsteady
        self._entry_numbers = {key: number for number, key in enumerate(merged)}
        self._value_numbers = {}
        for shared_table in shared_tables:
            for key, entry in shared_table.table.items():
                if _is_plain(entry):
                    self._value_numbers.setdefault(key, len(self._value_numbers))

    def compare_replicas(self, state: FlatState, check: ReplicaCheck, *, hash_all: bool) -> None:
        """Keeps replicas that differ from being mixed. Every rank calls it, before `take`."""
        first_ranks_values = check.values.compare(state, self._value_numbers)
        if first_ranks_values:
            # In every part, since any one of them may be all that is left.
            state.values = [
                (key, first_ranks_values.get(key, value)) for key, value in state.values
            ]
        differing = check.compare(state, self._assumed, hash_all=hash_all)
        if differing:
            self.plan = self.plan.with_entries(from_first_rank(self.plan.entries, differing))
            others = [key for key in self._assumed.keys if key not in differing]
            self._assumed = Replicas(self.plan.entries, others, self._rank)

    def forget_last_part(self) -> None:
        """Drops `check`. What the script has changed under that copy is copied in order now."""
        if self.check and self.check.done() and not self.check.exception():
            self._unsteady |= self.check.result().changed
            self._steady -= self._unsteady
        self.check = None

    def take(
        self,
        state: FlatState,
        *,
        generators: bytes,
        snapshot: SnapshotId,
        progress: TrainingProgress,
        to_save: bool,
        base: SnapshotId | None,
        may_be_retaken: bool = False,
        is_base_current: Callable[[], bool] | None = None,
    ) -> float | None:
        """Writes this rank's part, and has it sealed once `check` has found it good.

        Only one that `may_be_retaken` is read from a device while training goes on, since the
        script may change it meanwhile.

        Returns the seconds that it took to set a new buffer up, which later snapshots save. If the
        agent has no memory for the part, it returns None, and the agent's next status says so.
        """
        plan = self.plan
        slots = plan.slots(self._rank)
        numbered = [(self._entry_numbers[key], value) for key, value in state.values]
        values = json.dumps(numbered).encode()
        plan_size = len(plan.text)
        values_at = plan_size + slots.end
        part = PartMetadata(
            snapshot=snapshot,
            rank=self._rank,
            progress=progress,
            plan_size=plan_size,
            under_replicated_at=plan_size + slots.under_replicated_at,
            values_at=values_at,
            generators_at=values_at + len(values),
            size=values_at + len(values) + len(generators),
            to_save=to_save,
            base=base,
        )

        began = time.monotonic()
        buffer = self._acquire(part)
        if buffer is None:
            return None
        set_up_seconds = 0.0
        if buffer.plan is not plan:
            watched = self._checker.watched(state) if self._checker else set()
            buffer.lay_out(plan, rank=self._rank, tensors=state.tensors, watched=watched)
            set_up_seconds = time.monotonic() - began

        buffer.memory[:plan_size] = plan.text
        buffer.memory[values_at : part.size] = values + generators
        may_overlap = may_be_retaken and not self.was_discarded
        self.was_discarded = False
        copy = StateCopy(state.tensors, buffer, self._steady if may_overlap else ())
        self.is_from_device = copy.is_from_device

        seal = partial(self._agent.seal, part, plan.receivers(self._nodes[self._rank]))
        if self._checker:
            self.check = self._checker.check(copy, seal, is_base_current)
        else:
            copy.result()
            seal()
            # Frozen weights are seldom taken again.
            self._buffers.clear()
        return set_up_seconds

    def _acquire(self, part: PartMetadata) -> MappedBuffer | None:
        grant = self._agent.acquire_buffer(
            rank=self._rank, size=part.size, mapped=list(self._buffers), base=part.base
        )
        self._buffers = {number: self._buffers[number] for number in grant.kept}
        if grant.number is None:
            return None
        if grant.fd is not None:
            self._buffers[grant.number] = MappedBuffer(grant.fd)
        return self._buffers[grant.number]


def _without_values(table: Entries) -> Entries:
    """Blanks the plain values, which each rank's part holds anyway."""
    return table | {key: Value(None) for key, entry in table.items() if _is_plain(entry)}


def _is_plain(entry: Entry) -> bool:
    return isinstance(entry, Value) and entry.kind == "value"
