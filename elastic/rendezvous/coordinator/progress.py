"""How one generation's training goes, from the vitals that come with its members' heartbeats.

A report costs the same whatever the size of the job or the rate of its steps, and none is saved:
each holds its generation's totals, so a new coordinator has caught up with the first.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping

from elastic.formatting import brief_seconds
from elastic.mesh import MeshSpec
from elastic.rendezvous.coordinator.membership import Node
from elastic.rendezvous.protocol.messages import (
    Generation,
    GoodputTotals,
    HangVerdict,
    JobEvent,
    JobEventKind,
    NodeAssignment,
    ProgressReport,
    SnapshotMark,
)

# MERGED
# Which rank a job that has stopped is waiting for. Only the coordinator can tell, and it is pure.
#
# A rank that is overdue may merely be waiting for another, on any node, which may be within its own
# time: in a phase, say, or not yet in the loop.


def accuse(nodes: Mapping[str, ProgressReport], is_whole: bool) -> tuple[str, HangVerdict] | None:
    """The node of the rank that has hung, if one has. `is_whole`: every member has reported."""
    overdue = {node: vitals.overdue for node, vitals in nodes.items() if vitals.overdue}
    if not overdue:
        return None
    node = min(overdue, key=lambda node: overdue[node].order())
    suspect = overdue[node]
    in_order = sorted(
        nodes, key=lambda other: (" waits " not in nodes[other].witness, other == node)
    )
    witness = next(filter(None, (nodes[other].witness for other in in_order)), "")
    accusation = node, HangVerdict(suspect.rank, suspect.moves, witness)
    if suspect.stopped:
        # Outside the loop it holds up nobody, until another rank is inside, or waits.
        return accusation if witness or not suspect.outside else None
    if not is_whole:
        return None
    for vitals in nodes.values():
        # A rank that is waiting itself cannot be why one that is not has stopped.
        holds_from = vitals.holds_from if suspect.waiting else vitals.works_from
        if holds_from is not None and holds_from <= suspect.place:
            return None
    return accusation


# MERGED
# Which nodes are steadily slower than the rest.
#
# In a synchronous job every node's steps take as long as the slowest's. What differs is how much of
# a step a node works, and how much of it it waits for the others.


SHORTEST_WINDOW = 2.0
# A node is named, and cleared again, after so many windows in a row.
WINDOWS = 5
_FEWEST_STEPS = 2
_RATIO = 1.25
# A node whose extra work is a small part of the step holds nobody up.
_SHARE_OF_STEP = 0.15


class StragglerDetector:
    """Of one generation."""

    def __init__(self) -> None:
        # By node id: how much slower it is.
        self.slow: dict[str, str] = {}
        self._start: Mapping[str, ProgressReport] = {}
        self._started = 0.0
        # Windows in a row that speak against what we hold of the node.
        self._against: dict[str, int] = {}

    def is_due(self, now: float) -> bool:
        return now >= self._started + SHORTEST_WINDOW

    def compare(
        self, nodes: Mapping[str, ProgressReport], kinds: Mapping[str, Hashable], now: float
    ) -> list[str]:
        """Nodes of one kind have the same work to do. Returns those that are newly slow."""
        start = self._start
        if start.keys() != nodes.keys() or not all(vitals.steps for vitals in start.values()):
            # A first step says little about the others.
            self._start = dict(nodes)
            self._started = now
            return []
        if any(nodes[node].steps - start[node].steps < _FEWEST_STEPS for node in nodes):
            return []
        self._start = dict(nodes)
        self._started = now

        alike: dict[Hashable, list[tuple[float, float, str]]] = defaultdict(list)
        for node, vitals in nodes.items():
            steps = vitals.steps - start[node].steps
            worked = max(vitals.worked - start[node].worked, 0.0) / steps
            alike[kinds[node]].append(
                (worked, (vitals.seconds - start[node].seconds) / steps, node)
            )
        found = []
        for peers in alike.values():
            usual = statistics.median_low(worked for worked, _, _ in peers)
            for worked, step_time, node in peers:
                is_slow = worked > max(_RATIO * usual, usual + _SHARE_OF_STEP * step_time)
                was_slow = node in self.slow
                if self._settle(node, is_slow) and is_slow:
                    self.slow[node] = (
                        f"works {brief_seconds(worked)} a step, and the others "
                        f"{brief_seconds(usual)}"
                    )
                    found += [node] * (not was_slow)
        return found

    def _settle(self, node: str, is_slow: bool) -> bool:
        """Whether this window's finding is now what we hold."""
        against = self._against.pop(node, 0) + 1
        if is_slow != (node in self.slow) and against < WINDOWS:
            self._against[node] = against
            return False
        if not is_slow:
            self.slow.pop(node, None)
        return True


# A search for a hung rank visits every node, so a larger job has one less often.
_NODES_PER_SECOND = 1024
_STRAGGLERS_NAMED = 8


class TrainingMonitor:
    def __init__(self, generation: Generation) -> None:
        self.stragglers = StragglerDetector()
        self.accused: tuple[str, HangVerdict] | None = None
        self.snapshot: SnapshotMark | None = None
        # The most steps that a member has finished. None until one has begun a step.
        self.steps: int | None = None
        self._generation = generation
        self._vitals: dict[str, ProgressReport] = {}
        self._overdue: set[str] = set()
        self._next_search = self._next_comparison = -math.inf
        self._stages: dict[str, frozenset[int]] = {}
        self._named: set[str] = set()

    def take(self, node_id: str, vitals: ProgressReport) -> bool:
        """Returns whether it was a report on this generation."""
        times = (vitals.launched, vitals.seconds, vitals.worked, vitals.step_time)
        if not math.isfinite(sum(times) + (vitals.snapshot.time if vitals.snapshot else 0)):
            return False
        if vitals.snapshot and not (self.snapshot and self.snapshot.time >= vitals.snapshot.time):
            self.snapshot = vitals.snapshot
        if vitals.ticket != self._generation.ticket:
            return False
        self._vitals[node_id] = vitals
        if vitals.first_step is not None:
            self.steps = max(self.steps or 0, vitals.steps)
        (self._overdue.add if vitals.overdue else self._overdue.discard)(node_id)
        return True

    def search(self, seats: Mapping[str, NodeAssignment], now: float) -> str | None:
        """Looks for a hung rank. Returns its node's id, if that node has yet to be told."""
        if not self._overdue:
            self.accused = None
        elif now >= self._next_search:
            self._next_search = now + len(seats) / _NODES_PER_SECOND
            is_whole = len(self._vitals) == self._generation.nodes
            before = self.accused
            self.accused = accuse(self._of(seats), is_whole)
            if self.accused and self.accused != before:
                return self.accused[0]
        return None

    def against(self, node_id: str) -> HangVerdict | None:
        return self.accused[1] if self.accused and self.accused[0] == node_id else None

    def compare(
        self, seats: Mapping[str, NodeAssignment], nodes: Mapping[str, Node], now: float
    ) -> list[JobEvent]:
        """Looks for slow nodes. Each is announced once."""
        is_whole = len(self._vitals) == self._generation.nodes > 1
        if not (is_whole and self.stragglers.is_due(now)) or now < self._next_comparison:
            return []
        self._next_comparison = now + len(seats) / _NODES_PER_SECOND
        vitals = self._of(seats)
        for node_id in vitals.keys() - self._stages.keys():
            self._stages[node_id] = self._stages_of(seats[node_id], nodes[node_id].info.workers)
        notices = []
        for node_id in self.stragglers.compare(vitals, self._stages, now):
            if node_id not in self._named and len(self._named) < _STRAGGLERS_NAMED:
                self._named.add(node_id)
                name = nodes[node_id].info.name
                generation = self._generation
                text = f"{name} is slower than the other nodes: it {self.stragglers.slow[node_id]}"
                key = f"{generation.ticket}/straggler/{seats[node_id].group_rank}"
                notices.append(JobEvent(key, JobEventKind.STRAGGLER, text, True, name, generation))
        return notices

    def tally(self, earlier: GoodputTotals | None) -> GoodputTotals | None:
        """`earlier` is of the generations before this one."""
        reports = [vitals for vitals in self._vitals.values() if vitals.first_step is not None]
        if not reports:
            return earlier
        now = max(reports, key=lambda vitals: vitals.steps)
        assert now.first_step is not None
        # The least, since a node that was ready early has spent its first step waiting.
        seconds = min(it.seconds + (now.steps - it.steps) * now.step_time for it in reports)
        if earlier is None:
            return GoodputTotals(
                min(it.launched for it in reports), now.step, seconds, now.step_time
            )
        # Steps that are being repeated were not kept. Or the last report missed the last few.
        kept = earlier.kept + (now.first_step - earlier.step) * earlier.step_time
        kept = max(kept, 0.0) if now.first_step else 0.0
        step_time = now.step_time or earlier.step_time
        return GoodputTotals(earlier.began, now.step, kept + seconds, step_time)

    def _of(self, seats: Mapping[str, NodeAssignment]) -> dict[str, ProgressReport]:
        return {node: vitals for node, vitals in self._vitals.items() if node in seats}

    def _stages_of(self, seat: NodeAssignment, workers: int) -> frozenset[int]:
        """A pipeline's stages differ in their work by design."""
        mesh = MeshSpec.parse(self._generation.mesh).resolve(self._generation.world_size)
        ranks = range(seat.first_rank, seat.first_rank + workers)
        return frozenset(mesh.coordinates(rank)["pp"] for rank in ranks) if mesh else frozenset()
