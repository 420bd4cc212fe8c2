"""Finds hung ranks and slow nodes, and totals goodput, from the reports in members' heartbeats.

A report costs the same whatever the size of the job or the rate of its steps, and none is saved:
each holds its generation's totals, so a new coordinator has caught up with the first.
"""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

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

_log = logging.getLogger(__name__)

# A search visits every node, so a larger job has one less often.
_NODES_SEARCHED_PER_SECOND = 1024

# Nodes are compared over windows of at least so many seconds and steps.
SHORTEST_WINDOW = 2.0
_FEWEST_STEPS = 2
# A node is named as slow, and cleared again, after so many windows in a row.
WINDOWS = 5
_SLOW_RATIO = 1.25
# A node whose extra work is a small part of the step holds nobody up.
_SLOW_SHARE_OF_STEP = 0.15
_MOST_STRAGGLERS_NAMED = 8


class Hang(NamedTuple):
    node_id: str
    verdict: HangVerdict


def find_hung_rank(reports: Mapping[str, ProgressReport], all_reported: bool) -> Hang | None:
    """Returns the rank that a job which has stopped is waiting for, if one has hung.

    Only the coordinator can tell. A rank that is overdue may merely be waiting for another, on any
    node, which may be within its own time: in a phase, say, or not yet in the loop.
    """
    overdue = {node_id: report.overdue for node_id, report in reports.items() if report.overdue}
    if not overdue:
        return None
    node_id = min(overdue, key=lambda node_id: overdue[node_id].order())
    suspect = overdue[node_id]
    witness = _best_witness(reports, node_id)
    hang = Hang(node_id, HangVerdict(suspect.rank, suspect.moves, witness))
    if suspect.stopped:
        # Outside the loop it holds up nobody, until another rank is inside, or waits.
        return hang if witness or not suspect.outside else None
    if not all_reported:
        return None
    for report in reports.values():
        # A rank that is waiting itself cannot be why one that is not has stopped.
        holds_from = report.holds_from if suspect.waiting else report.works_from
        if holds_from is not None and holds_from <= suspect.place:
            return None
    return hang


def _best_witness(reports: Mapping[str, ProgressReport], suspect_node: str) -> str:
    """Says what another rank is doing: at best one that waits, and on another node."""

    def preference(node_id: str) -> tuple[bool, bool]:
        return " waits " not in reports[node_id].witness, node_id == suspect_node

    with_witness = [node_id for node_id, report in reports.items() if report.witness]
    if not with_witness:
        return ""
    return reports[min(with_witness, key=preference)].witness


class _StepTimes(NamedTuple):
    """A node's mean seconds for a step, in one window."""

    working: float
    total: float


class StragglerDetector:
    """Finds the nodes of one generation that are steadily slower than the rest.

    In a synchronous job every node's steps take as long as the slowest's. What differs is how much
    of a step a node works, and how much of it it waits for the others.
    """

    def __init__(self) -> None:
        # By node id: a phrase that says how much slower it is.
        self.slow: dict[str, str] = {}
        self._window_start: Mapping[str, ProgressReport] = {}
        self._window_started_at = 0.0
        # By node id: windows in a row that disagree with what `slow` says.
        self._disagreements: dict[str, int] = {}

    def is_due(self, now: float) -> bool:
        return now >= self._window_started_at + SHORTEST_WINDOW

    def compare(
        self, reports: Mapping[str, ProgressReport], kinds: Mapping[str, Hashable], now: float
    ) -> list[str]:
        """Returns the nodes that are newly slow. Those of one kind have the same work to do."""
        start = self._window_start
        # A first step says little about the others.
        can_compare = start.keys() == reports.keys() and all(old.steps for old in start.values())
        if can_compare:
            steps = (reports[node_id].steps - start[node_id].steps for node_id in reports)
            if any(number < _FEWEST_STEPS for number in steps):
                return []
        self._window_start = dict(reports)
        self._window_started_at = now
        if not can_compare:
            return []

        by_kind: dict[Hashable, dict[str, _StepTimes]] = defaultdict(dict)
        for node_id, report in reports.items():
            by_kind[kinds[node_id]][node_id] = _step_times(start[node_id], report)
        return [node_id for peers in by_kind.values() for node_id in self._compare_peers(peers)]

    def _compare_peers(self, peers: Mapping[str, _StepTimes]) -> list[str]:
        usual = statistics.median_low(times.working for times in peers.values())
        newly_slow = []
        for node_id, times in peers.items():
            limit = max(_SLOW_RATIO * usual, usual + _SLOW_SHARE_OF_STEP * times.total)
            is_slow = times.working > limit
            was_slow = node_id in self.slow
            windows = self._disagreements.pop(node_id, 0) + 1
            if is_slow != was_slow and windows < WINDOWS:
                self._disagreements[node_id] = windows
            elif is_slow:
                self.slow[node_id] = (
                    f"works {brief_seconds(times.working)} a step, "
                    f"and the others {brief_seconds(usual)}"
                )
                if not was_slow:
                    newly_slow.append(node_id)
            else:
                self.slow.pop(node_id, None)
        return newly_slow


def _step_times(start: ProgressReport, end: ProgressReport) -> _StepTimes:
    steps = end.steps - start.steps
    working = max(end.worked - start.worked, 0.0)
    return _StepTimes(working / steps, (end.seconds - start.seconds) / steps)


class TrainingMonitor:
    """Keeps the latest report of each member of one generation."""

    def __init__(self, generation: Generation) -> None:
        self.stragglers = StragglerDetector()
        self.hang: Hang | None = None
        # The newest that any node has reported.
        self.snapshot: SnapshotMark | None = None
        # The most steps that a member has finished. None until one has begun a step.
        self.steps: int | None = None
        self._generation = generation
        self._reports: dict[str, ProgressReport] = {}
        self._overdue_nodes: set[str] = set()
        self._next_hang_search = -math.inf
        self._next_comparison = -math.inf
        self._pipeline_stages: dict[str, frozenset[int]] = {}
        self._named_stragglers: set[str] = set()

    def record(self, node_id: str, report: ProgressReport) -> bool:
        """Keeps a report. Returns whether it was a valid one on this generation."""
        snapshot = report.snapshot
        times = [report.launched, report.seconds, report.worked, report.step_time]
        if snapshot:
            times.append(snapshot.time)
        if not math.isfinite(sum(times)):
            return False
        if snapshot and (self.snapshot is None or snapshot.time > self.snapshot.time):
            self.snapshot = snapshot
        if report.ticket != self._generation.ticket:
            return False
        self._reports[node_id] = report
        if report.first_step is not None:
            self.steps = max(self.steps or 0, report.steps)
        if report.overdue:
            self._overdue_nodes.add(node_id)
        else:
            self._overdue_nodes.discard(node_id)
        return True

    def find_hang(self, members: Mapping[str, NodeAssignment], now: float) -> str | None:
        """Looks for a hung rank. Returns its node's id, if that node has yet to be told."""
        if not self._overdue_nodes:
            self.hang = None
            return None
        if now < self._next_hang_search:
            return None
        self._next_hang_search = now + len(members) / _NODES_SEARCHED_PER_SECOND
        before = self.hang
        self.hang = find_hung_rank(self._reports_of(members), self._all_reported)
        if self.hang is None or self.hang == before:
            return None
        _log.debug("rank %d has hung", self.hang.verdict.rank)
        return self.hang.node_id

    def hang_on(self, node_id: str) -> HangVerdict | None:
        """Returns the hung rank, if it is on this node."""
        return self.hang.verdict if self.hang and self.hang.node_id == node_id else None

    def find_stragglers(
        self, members: Mapping[str, NodeAssignment], nodes: Mapping[str, Node], now: float
    ) -> list[JobEvent]:
        """Looks for slow nodes. Returns an event for each that has not had one."""
        if self._generation.nodes < 2 or not self._all_reported:
            return []
        if now < self._next_comparison or not self.stragglers.is_due(now):
            return []
        self._next_comparison = now + len(members) / _NODES_SEARCHED_PER_SECOND
        reports = self._reports_of(members)
        # A pipeline's stages differ in their work by design.
        for node_id in reports.keys() - self._pipeline_stages.keys():
            stages = self._stages_of(members[node_id], nodes[node_id].info.workers)
            self._pipeline_stages[node_id] = stages

        events = []
        named = self._named_stragglers
        for node_id in self.stragglers.compare(reports, self._pipeline_stages, now):
            if node_id in named or len(named) >= _MOST_STRAGGLERS_NAMED:
                continue
            named.add(node_id)
            name = nodes[node_id].info.name
            event = JobEvent(
                id=f"{self._generation.ticket}/straggler/{members[node_id].group_rank}",
                kind=JobEventKind.STRAGGLER,
                reason=f"{name} is slower than the other nodes: it {self.stragglers.slow[node_id]}",
                loud=True,
                node=name,
                generation=self._generation,
            )
            events.append(event)
        return events

    def add_to(self, earlier: GoodputTotals | None) -> GoodputTotals | None:
        """Adds this generation's training to the totals of the generations before it."""
        reports = [report for report in self._reports.values() if report.first_step is not None]
        if not reports:
            return earlier
        latest = max(reports, key=lambda report: report.steps)
        assert latest.first_step is not None
        # The least, since a node that was ready early has spent its first step waiting.
        seconds = min(
            report.seconds + (latest.steps - report.steps) * latest.step_time for report in reports
        )
        if earlier is None:
            began = min(report.launched for report in reports)
            return GoodputTotals(began, step=latest.step, kept=seconds, step_time=latest.step_time)

        kept_before = 0.0
        if latest.first_step:
            # Steps that are being repeated were not kept. Or the last report missed the last few.
            correction = (latest.first_step - earlier.step) * earlier.step_time
            kept_before = max(earlier.kept + correction, 0.0)
        return GoodputTotals(
            began=earlier.began,
            step=latest.step,
            kept=kept_before + seconds,
            step_time=latest.step_time or earlier.step_time,
        )

    @property
    def _all_reported(self) -> bool:
        return len(self._reports) == self._generation.nodes

    def _reports_of(self, members: Mapping[str, NodeAssignment]) -> dict[str, ProgressReport]:
        return {node_id: report for node_id, report in self._reports.items() if node_id in members}

    def _stages_of(self, assignment: NodeAssignment, workers: int) -> frozenset[int]:
        mesh = MeshSpec.parse(self._generation.mesh).resolve(self._generation.world_size)
        if mesh is None:
            return frozenset()
        ranks = range(assignment.first_rank, assignment.first_rank + workers)
        return frozenset(mesh.coordinates(rank)["pp"] for rank in ranks)
