"""Keeps a job's past for its operator: generations, errors, nodes that went, and last figures.

It is stored with the job and sent to no node, and no decision depends on it. Every part has a
limit, so that the largest job still fits one request to etcd.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from elastic.formatting import listed, printable, printable_lines, shorten
from elastic.rendezvous.coordinator.state_machine import Coordinator
from elastic.rendezvous.protocol.admin import Departure, GenerationView
from elastic.rendezvous.protocol.messages import (
    Failure,
    GoodputTotals,
    JobEvent,
    JobEventKind,
)
from elastic.rendezvous.protocol.stored import StoredJob

REMEMBERED_GENERATIONS = 100
REMEMBERED_DEPARTURES = 256
# As many failures as end a job with the default --max-restarts.
REMEMBERED_TRACEBACKS = 4
# In bytes.
_LONGEST_TRACEBACK = 16_000
_LONGEST_CAUSE = 800
_LONGEST_DEPARTURE_REASON = 120

# What follows the node's name in a `LEAVE` event.
_HOW_IT_WENT = re.compile(r"(?:was lost|(?P<planned>is leaving)) \((?P<reason>.*)\)", re.S)


class JobHistory:
    """Follows one coordinator, and writes what has happened into the stored job."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        # Since the last `update`.
        self._events: list[JobEvent] = []
        self._was_attended = False
        # Otherwise the generation may have ended while there was no coordinator.
        self._has_seen_it_run = False
        # False for a generation that is known only from a node's record.
        self._knows_start = True

    def follow(self) -> bool:
        """Takes in the coordinator's latest pass. Returns whether to `update` for its sake."""
        coordinator = self._coordinator
        self._events = coordinator.table.take_events()
        running = coordinator.running
        if running and not (running.halt or running.unheard or running.failures()):
            self._has_seen_it_run = True
        if is_attended(coordinator):
            self._was_attended = True
        elif self._was_attended:
            return True
        return bool(self._of_kind(JobEventKind.LEAVE))

    def update(self, job: StoredJob, now: float) -> StoredJob:
        """Returns the job with the coordinator's record and the latest pass. `now` is Unix time."""
        coordinator = self._coordinator
        job = replace(
            job,
            record=coordinator.record,
            members=coordinator.members,
            updated=now,
            # An earlier version's record has none.
            attended=job.attended or job.updated,
        )
        job = self._add_departures(job, now)
        job = self._add_generation(job, now)
        job = self._end_generation(job, now)
        for event in self._of_kind(JobEventKind.FAILURE):
            assert event.generation is not None and event.failure is not None
            generations = _with_failure(job.generations, event.generation.number, event.failure)
            job = replace(job, generations=generations)
        if self._was_attended:
            job = replace(job, totals=latest_totals(job, coordinator), attended=now)
        self._was_attended = is_attended(coordinator)
        self._events = []
        return job

    def _of_kind(self, kind: JobEventKind) -> list[JobEvent]:
        return [event for event in self._events if event.kind is kind]

    def _add_departures(self, job: StoredJob, now: float) -> StoredJob:
        # A new coordinator may announce a loss that the last one has.
        known = {departure.id for departure in job.departures}
        events = [event for event in self._of_kind(JobEventKind.LEAVE) if event.id not in known]
        departures = (*job.departures, *(_read_departure(event, now) for event in events))
        return replace(job, departures=departures[-REMEMBERED_DEPARTURES:])

    def _add_generation(self, job: StoredJob, now: float) -> StoredJob:
        latest = job.record.generation
        previous = job.generations[-1] if job.generations else None
        if latest is None or (previous and previous.number == latest.number):
            return job
        self._knows_start = bool(self._of_kind(JobEventKind.GENERATION))
        reason = latest.reason
        if latest.restart_count == 0:
            # Launched anew, perhaps with another script.
            job = replace(job, totals=None)
        elif previous:
            reason = _explain(reason, previous, job.departures)
        view = GenerationView(
            number=latest.number,
            started=now,
            nodes=latest.nodes,
            world_size=latest.world_size,
            mesh=latest.mesh,
            reason=reason,
        )
        return replace(job, generations=(*job.generations, view)[-REMEMBERED_GENERATIONS:])

    def _end_generation(self, job: StoredJob, now: float) -> StoredJob:
        record = job.record
        if not job.generations or not (record.halt or record.outcome):
            return job
        *earlier, latest = job.generations
        if latest.ended is None and self._knows_start:
            ended = max(self._end_time(job, now), latest.started)
            latest = replace(latest, ended=ended)
        if record.halt:
            end_reason = _explain(record.halt.reason, latest, job.departures)
            latest = replace(latest, end_reason=end_reason)
        return replace(job, generations=(*earlier, latest))

    def _end_time(self, job: StoredJob, now: float) -> float:
        """Returns when the latest generation ended, which may have been before we took over."""
        if not self._coordinator.established:
            return job.attended
        current = self._coordinator.current
        if self._has_seen_it_run or current is None:
            return now
        return min([now, *(failure.time for failure in current.failures())])


def is_attended(coordinator: Coordinator) -> bool:
    """Whether the latest launch has a node left. Its goodput counts the time only while it has."""
    return coordinator.established and bool(coordinator.table.nodes)


def latest_totals(job: StoredJob, coordinator: Coordinator | None) -> GoodputTotals | None:
    """Returns the job's training, as last reported to this coordinator or to an earlier one."""
    if coordinator is None:
        return job.totals or job.record.tally
    if coordinator.current and coordinator.current.training.steps is not None:
        return coordinator.totals
    return job.totals or coordinator.totals


def _read_departure(event: JobEvent, now: float) -> Departure:
    words = event.reason.removeprefix(f"{event.node} ")
    how = _HOW_IT_WENT.fullmatch(words)
    reason = how["reason"] if how else words
    return Departure(
        id=event.id,
        node=event.node,
        time=now,
        state="left" if how and how["planned"] else "lost",
        reason=shorten(printable(reason), _LONGEST_DEPARTURE_REASON),
    )


def _explain(halt_reason: str, generation: GenerationView, departures: Sequence[Departure]) -> str:
    """Adds to a halt's reason, which has room for one node, all that have gone since the halt."""
    since = generation.started if generation.ended is None else generation.ended
    gone = [departure for departure in departures if departure.time >= since]
    nodes_by_fate: dict[tuple[str, str], list[str]] = defaultdict(list)
    for departure in gone:
        nodes_by_fate[departure.state, departure.reason].append(departure.node)

    parts = []
    first_node, _, how = halt_reason.partition(" ")
    is_among_them = any(departure.node == first_node for departure in gone)
    if not (is_among_them and _HOW_IT_WENT.fullmatch(how)):
        parts.append(halt_reason)
    for (state, reason), nodes in nodes_by_fate.items():
        lost = "was lost" if len(nodes) == 1 else "were lost"
        parts.append(f"{listed(nodes)} {lost if state == 'lost' else 'left'} ({reason})")
    if len(gone) == REMEMBERED_DEPARTURES:
        parts.append("more went before them")
    return shorten("; ".join(parts), _LONGEST_CAUSE)


def _with_failure(
    generations: Sequence[GenerationView], number: int, failure: Failure
) -> tuple[GenerationView, ...]:
    """Gives a generation its error. Only the newest tracebacks that differ are kept."""
    traceback = shorten(printable_lines(failure.traceback), _LONGEST_TRACEBACK)
    kept: set[str] = set()
    newest_first = []
    for generation in reversed(generations):
        if generation.number == number:
            generation = replace(generation, error=failure.headline(), traceback=traceback)
        if generation.traceback in kept or len(kept) == REMEMBERED_TRACEBACKS:
            generation = replace(generation, traceback="")
        elif generation.traceback:
            kept.add(generation.traceback)
        newest_first.append(generation)
    return tuple(reversed(newest_first))
