"""How one generation's training goes, from the vitals that come with its members' heartbeats.

A report costs the same whatever the size of the job or the rate of its steps, and none is saved:
each holds its generation's totals, so a new coordinator has caught up with the first.
"""

import math
from collections.abc import Mapping

from elastic.mesh import MeshSpec
from elastic.rendezvous import hangs
from elastic.rendezvous.messages import (
    Accusation,
    Generation,
    Notice,
    NoticeKind,
    Seat,
    SnapshotMark,
    Tally,
    Vitals,
)
from elastic.rendezvous.roster import Node
from elastic.rendezvous.stragglers import Stragglers

# A search for a hung rank visits every node, so a larger job has one less often.
_NODES_PER_SECOND = 1024
_STRAGGLERS_NAMED = 8


class Training:
    def __init__(self, generation: Generation) -> None:
        self.stragglers = Stragglers()
        self.accused: tuple[str, Accusation] | None = None
        self.snapshot: SnapshotMark | None = None
        # The most steps that a member has finished. None until one has begun a step.
        self.steps: int | None = None
        self._generation = generation
        self._vitals: dict[str, Vitals] = {}
        self._overdue: set[str] = set()
        self._next_search = self._next_comparison = -math.inf
        self._stages: dict[str, frozenset[int]] = {}
        self._named: set[str] = set()

    def take(self, node_id: str, vitals: Vitals) -> bool:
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

    def search(self, seats: Mapping[str, Seat], now: float) -> str | None:
        """Looks for a hung rank. Returns its node's id, if that node has yet to be told."""
        if not self._overdue:
            self.accused = None
        elif now >= self._next_search:
            self._next_search = now + len(seats) / _NODES_PER_SECOND
            is_whole = len(self._vitals) == self._generation.nodes
            before, self.accused = self.accused, hangs.accuse(self._of(seats), is_whole)
            if self.accused and self.accused != before:
                return self.accused[0]
        return None

    def against(self, node_id: str) -> Accusation | None:
        return self.accused[1] if self.accused and self.accused[0] == node_id else None

    def compare(
        self, seats: Mapping[str, Seat], nodes: Mapping[str, Node], now: float
    ) -> list[Notice]:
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
                name, generation = nodes[node_id].info.name, self._generation
                text = f"{name} is slower than the other nodes: it {self.stragglers.slow[node_id]}"
                key = f"{generation.ticket}/straggler/{seats[node_id].group_rank}"
                notices.append(Notice(key, NoticeKind.STRAGGLER, text, True, name, generation))
        return notices

    def tally(self, earlier: Tally | None) -> Tally | None:
        """`earlier` is of the generations before this one."""
        reports = [vitals for vitals in self._vitals.values() if vitals.first_step is not None]
        if not reports:
            return earlier
        now = max(reports, key=lambda vitals: vitals.steps)
        assert now.first_step is not None
        # The least, since a node that was ready early has spent its first step waiting.
        seconds = min(it.seconds + (now.steps - it.steps) * now.step_time for it in reports)
        if earlier is None:
            return Tally(min(it.launched for it in reports), now.step, seconds, now.step_time)
        # Steps that are being repeated were not kept. Or the last report missed the last few.
        kept = earlier.kept + (now.first_step - earlier.step) * earlier.step_time
        kept = max(kept, 0.0) if now.first_step else 0.0
        step_time = now.step_time or earlier.step_time
        return Tally(earlier.began, now.step, kept + seconds, step_time)

    def _of(self, seats: Mapping[str, Seat]) -> dict[str, Vitals]:
        return {node: vitals for node, vitals in self._vitals.items() if node in seats}

    def _stages_of(self, seat: Seat, workers: int) -> frozenset[int]:
        """A pipeline's stages differ in their work by design."""
        mesh = MeshSpec.parse(self._generation.mesh).resolve(self._generation.world_size)
        ranks = range(seat.first_rank, seat.first_rank + workers)
        return frozenset(mesh.coordinates(rank)["pp"] for rank in ranks) if mesh else frozenset()
