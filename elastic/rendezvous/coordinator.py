"""The state machine that decides one job's membership. It has no socket, thread or clock.

Its host feeds it events, calls `advance` after them and at the time that it returns, and
delivers what `take_outbox` gives. A generation is proposed, promised by every member, started,
halted and settled, and then the next is proposed.
"""

import math
from dataclasses import dataclass, replace

from elastic.phrases import count, listed, seconds
from elastic.rendezvous import admission, formation
from elastic.rendezvous.attendance import Attendance
from elastic.rendezvous.formation import Candidate, Hold
from elastic.rendezvous.messages import (
    Directive,
    Dismissal,
    Generation,
    Halt,
    Heartbeat,
    Hello,
    JobSpec,
    Member,
    NodeInfo,
    Notice,
    NoticeKind,
    Outcome,
    Proposal,
    Record,
    Seat,
    Status,
    ToNode,
    Urgency,
    Wait,
)
from elastic.rendezvous.seating import Seating

# A thousand arrivals must not each send a new count to every node.
WAIT_UPDATE_INTERVAL = 0.5
LOUD_LOSSES_PER_GENERATION = 8


@dataclass
class _Node:
    info: NodeInfo
    status: Status
    arrived: float
    last_seen: float
    ready_since: float | None = None
    join_notice: Notice | None = None
    directive: Directive | None = None


@dataclass(frozen=True)
class _Proposed:
    number: int
    ticket: str
    seating: Seating
    seats: dict[str, Seat]


class Coordinator:
    def __init__(self, spec: JobSpec, identity: str, host_id: str) -> None:
        """`identity` is unique to this coordinator, and names the run if it is the job's first.

        `host_id` is the node whose launcher hosts it, and whose death is therefore its own.
        """
        self.spec = spec
        self.record = Record(run=identity)
        self._identity = identity
        self._host_id = host_id
        self._nodes: dict[str, _Node] = {}
        self._attendance: Attendance | None = None
        self._proposed: _Proposed | None = None
        self._outbox: list[tuple[str, ToNode]] = []
        self._serial = 0
        self._highest_number = 0
        # The newest record that a node brought along; None once we have started a generation.
        self._inherited: tuple[int, int] | None = (0, 0)
        self._form_after = -math.inf
        self._last_call = True
        # If so, settling and forming are left to the next host, which would only have to redo them.
        self._host_is_leaving = False
        self._wait: Wait | None = None
        self._wait_changed = -math.inf

    @property
    def abandoned(self) -> bool:
        """No node is left, and none that went silent can still be running."""
        return not self._nodes and (self._attendance is None or self.record.settled)

    def take_outbox(self) -> list[tuple[str, ToNode]]:
        outbox, self._outbox = self._outbox, []
        return outbox

    # Events

    def hello(self, hello: Hello, now: float) -> str | None:
        """Admit a node, or return why not."""
        present = (node.info for node in self._nodes.values())
        if refusal := admission.conflict(hello, self.spec, present):
            return refusal
        node = self._nodes.get(hello.node.id)
        if node is None:
            node = self._nodes[hello.node.id] = _Node(hello.node, Status(), now, now)
            if hello.record is None or self._inherited is None or self._has_lost(hello.status):
                self._announce_join(node)
        node.directive = None
        if hello.record is not None:
            self._inherit(hello.record, now)
        self.update(hello.node.id, hello.status, now)
        return None

    def update(self, node_id: str, status: Status, now: float) -> None:
        node = self._nodes[node_id]
        started_leaving = status.leaving and not node.status.leaving
        node.status, node.last_seen = status, now
        promise = status.promise
        if promise and not promise.ticket.startswith(f"{self._identity}/"):
            # An earlier coordinator may have started that generation somewhere.
            self._highest_number = max(self._highest_number, promise.number)
        self._claim_seat(node)
        if node_id == self._host_id:
            self._host_is_leaving = bool(status.leaving)
        if started_leaving:
            self._announce_leave(node, f"is leaving ({status.leaving})", Urgency.PLANNED, now)
        self._report_work(node, now)

    def heartbeat(self, node_id: str, now: float) -> None:
        self._nodes[node_id].last_seen = now
        self._outbox.append((node_id, Heartbeat()))

    def disconnect(self, node_id: str, now: float) -> None:
        self._remove(self._nodes[node_id], "connection closed", silently=False, now=now)

    def advance(self, now: float) -> float:
        """Make every decision that is due. Returns when the next may be."""
        if self.record.outcome is not None:
            return math.inf
        next_expiry = self._evict_silent(now)
        hold = Hold()
        if self._attendance is not None and not self.record.settled:
            hold = self._supervise(self._attendance, now)
        if self.record.outcome is None and (self._attendance is None or self.record.settled):
            hold = self._form(now)
        next_update = self._set_wait(hold.wait, now)
        self._send_directives()
        return min(next_expiry, hold.until, next_update)

    # Coming and going

    def _announce_join(self, node: _Node) -> None:
        if node.info.wants_events:
            earlier = [other.join_notice for other in self._nodes.values() if other.join_notice]
            self._outbox += [(node.info.id, notice) for notice in earlier]
        name = node.info.name
        node.join_notice = Notice(self._unique(), NoticeKind.JOIN, f"{name} joined", node=name)
        self._notify(node.join_notice)

    def _announce_leave(self, node: _Node, how: str, urgency: Urgency, now: float) -> None:
        seat = self._seats().get(node.info.id)
        self._announce_loss(node.info.name, seat.group_rank if seat else None, how, urgency, now)

    def _announce_loss(
        self, name: str, seat: int | None, how: str, urgency: Urgency, now: float
    ) -> None:
        reason, attendance = f"{name} {how}", self._attendance
        notice = Notice(self._unique(), NoticeKind.LEAVE, reason, node=name)
        if seat is not None and attendance is not None and not self.record.settled:
            # The halt's own reason is logged already.
            halts = attendance.depart(seat, reason, urgency, now)
            notice = replace(
                notice,
                # Two coordinators can see the same loss, and the event log wants it once.
                id=f"{attendance.generation.ticket}/leave/{seat}",
                loud=not halts and len(attendance.gone) < LOUD_LOSSES_PER_GENERATION,
            )
        self._notify(notice)

    def _remove(self, node: _Node, why: str, silently: bool, now: float) -> None:
        node_id = node.info.id
        del self._nodes[node_id]
        self._host_is_leaving |= node_id == self._host_id and not silently
        if not node.status.leaving:
            self._announce_leave(node, f"was lost ({why})", Urgency.BROKEN, now)
        if self._attendance and (seat := self._attendance.seats.pop(node_id, None)):
            self._attendance.vacate(seat.group_rank, silently, now)
        if self._proposed and node_id in self._proposed.seats:
            self._proposed = None

    def _evict_silent(self, now: float) -> float:
        timeout = self.spec.heartbeat_timeout
        for node in [node for node in self._nodes.values() if now >= node.last_seen + timeout]:
            self._remove(node, f"no heartbeat for {seconds(timeout)}", silently=True, now=now)
            self._outbox.append((node.info.id, Dismissal()))
        return min((node.last_seen for node in self._nodes.values()), default=math.inf) + timeout

    # Carrying on from an earlier coordinator

    def _inherit(self, record: Record, now: float) -> None:
        generation = record.generation
        if generation is None or record.coordinator == self._identity:
            return
        self._highest_number = max(self._highest_number, generation.number)
        if self._inherited is None or (generation.number, record.version) <= self._inherited:
            return
        self._inherited = (generation.number, record.version)
        self.record = record
        self._proposed = None
        self._attendance = attendance = Attendance.resume(self.spec, record, generation, now)
        if record.settled:
            # Nodes that know of a later generation need a moment to reconnect.
            self._form_after = now + self.spec.heartbeat_interval
        # A launcher holds its endpoint for life, so the one that held it before is gone.
        if record.host_id != self._host_id:
            if record.host_name:
                how = "was lost (connection closed)"
                self._announce_loss(record.host_name, record.host_seat, how, Urgency.BROKEN, now)
            if record.host_seat is not None:
                attendance.vacate(record.host_seat, silently=False, now=now)
        for node in self._nodes.values():
            self._claim_seat(node)
            self._report_work(node, now)

    def _has_lost(self, status: Status) -> bool:
        work, attendance = status.work, self._attendance
        return bool(work and attendance and work.seat.group_rank in attendance.gone)

    def _claim_seat(self, node: _Node) -> None:
        work, attendance = node.status.work, self._attendance
        if work and attendance and work.ticket == attendance.generation.ticket:
            attendance.claim(node.info.id, work.seat)

    # The running generation

    def _seats(self) -> dict[str, Seat]:
        return self._attendance.seats if self._attendance else {}

    def _report_work(self, node: _Node, now: float) -> None:
        work, attendance = node.status.work, self._attendance
        if work and attendance and work.ticket == attendance.generation.ticket:
            attendance.report(node.info.name, work, now)

    def _supervise(self, attendance: Attendance, now: float) -> Hold:
        wake = attendance.halt_on_failure(now)
        if attendance.unheard:
            deadline = attendance.started + self.spec.heartbeat_timeout
            wake = min(wake, deadline) if now < deadline else wake
            for seat in sorted(attendance.unheard) if now >= deadline else []:
                name, how = f"the node of group rank {seat}", "was lost (it did not reconnect)"
                self._announce_loss(name, seat, how, Urgency.BROKEN, now)
                attendance.vacate(seat, silently=True, now=now)

        if attendance.succeeded:
            self._amend(outcome=Outcome.FINISHED)
            return Hold()
        if attendance.halt is None:
            hold = self._consider_growth(attendance, now)
            return replace(hold, until=min(hold.until, wake))
        if self._host_is_leaving:
            return Hold(until=wake)
        over_at = attendance.over_at()
        if now >= over_at:
            self._settle(attendance)
        elif not math.isinf(over_at):
            number = attendance.generation.number
            why = f"waiting until the silent nodes of generation {number} cannot be training"
            return Hold(Wait(why), min(over_at, wake))
        return Hold(until=wake)

    def _consider_growth(self, attendance: Attendance, now: float) -> Hold:
        seats = attendance.seats
        if len(self._nodes) == len(seats) or attendance.unheard or attendance.failures():
            return Hold()
        if attendance.finishing:
            return formation.spare("the job is finishing")
        larger = formation.growth(self.spec, self._candidates(now), seats, attendance.started, now)
        if isinstance(larger, Hold):
            return larger
        names = [node.name for node in larger.nodes if node.id not in seats]
        attendance.order_halt(Halt(f"{listed(names)} joined", Urgency.PLANNED, blameless=True), now)
        return Hold()

    def _settle(self, attendance: Attendance) -> None:
        healthy = self.record.healthy_seconds + attendance.halted_at - attendance.started
        spent = 0 if healthy >= self.spec.healthy_period else self.record.restarts_spent
        halt, outcome = attendance.halt, None
        assert halt is not None
        if not halt.blameless and (notice := attendance.failure_notice()):
            self._notify(notice)
            halt, healthy = replace(halt, reason=notice.reason), 0.0
            if spent < self.spec.max_restarts:
                spent += 1
            else:
                outcome = Outcome.FAILED
        self._amend(
            halt=halt, settled=True, outcome=outcome, restarts_spent=spent, healthy_seconds=healthy
        )
        self._last_call = False

    # The next generation

    def _candidates(self, now: float) -> list[Candidate]:
        seats, candidates = self._seats(), []
        for node_id, node in self._nodes.items():
            status = node.status
            idle = status.work is None or status.work.stopped or node_id in seats
            if not (status.warm and idle):
                node.ready_since = None
            elif node.ready_since is None:
                node.ready_since = now
            if not status.leaving:
                candidates.append(Candidate(node.info, node.arrived, node.ready_since))
        return candidates

    def _form(self, now: float) -> Hold:
        if self._host_is_leaving:
            return Hold()
        if now < self._form_after:
            return Hold(until=self._form_after)
        proposed = self._proposed
        if proposed and proposed.number > self._highest_number:
            statuses = [self._nodes[node_id].status for node_id in proposed.seats]
            if not any(status.leaving for status in statuses):
                if all(s.promise and s.promise.ticket == proposed.ticket for s in statuses):
                    self._start(proposed, now)
                    return Hold(until=now)
                return Hold()

        self._proposed = None
        seating = formation.next_generation(
            self.spec, self._candidates(now), self._seats(), self._last_call, now
        )
        if isinstance(seating, Hold):
            self._last_call = True
            return seating
        number = self._highest_number + 1
        self._proposed = _Proposed(number, self._unique(), seating, seating.seats())
        return Hold()

    def _start(self, proposed: _Proposed, now: float) -> None:
        nodes, seats, last = proposed.seating.nodes, proposed.seats, self.record
        promise = self._nodes[nodes[0].id].status.promise
        assert promise is not None and promise.store is not None
        generation = Generation(
            number=proposed.number,
            ticket=proposed.ticket,
            nodes=len(nodes),
            world_size=proposed.seating.mesh.world_size,
            mesh=str(proposed.seating.mesh),
            store=replace(promise.store, address=seats[nodes[0].id].address),
            restart_count=last.generation.restart_count + 1 if last.generation else 0,
            reason=last.halt.reason if last.halt else f"{count(len(nodes), 'node')} joined",
        )
        self._attendance = Attendance(self.spec, generation, now)
        self._attendance.seats = dict(seats)
        self._highest_number = proposed.number
        self._proposed = self._inherited = None
        self._amend(generation=generation, halt=None, settled=False)
        members = tuple(Member(n.name, seats[n.id].first_rank, n.workers) for n in nodes)
        self._notify(
            Notice(
                generation.ticket,
                NoticeKind.GENERATION,
                generation.reason,
                generation=generation,
                members=members,
            )
        )

    # Telling the nodes

    def _unique(self) -> str:
        self._serial += 1
        return f"{self._identity}/{self._serial}"

    def _notify(self, notice: Notice) -> None:
        self._outbox += [
            (node_id, notice)
            for node_id, node in self._nodes.items()
            if notice.loud or node.info.wants_events
        ]

    def _amend(self, **changes: object) -> None:
        amended = replace(self.record, coordinator=self._identity, **changes)  # type: ignore[arg-type]
        if amended != self.record:
            self.record = replace(amended, version=amended.version + 1)

    def _set_wait(self, wait: Wait | None, now: float) -> float:
        if wait == self._wait:
            return math.inf
        due = self._wait_changed + WAIT_UPDATE_INTERVAL
        if wait and self._wait and now < due:
            return due
        self._wait, self._wait_changed = wait, now
        return math.inf

    def _send_directives(self) -> None:
        seats, attendance, proposed = self._seats(), self._attendance, self._proposed
        host = self._nodes.get(self._host_id)
        if attendance and self._host_id in seats:
            attendance.host_seat = seats[self._host_id].group_rank
        self._amend(
            host_id=self._host_id,
            host_name=host.info.name if host and not host.status.leaving else "",
            host_seat=attendance.host_seat if attendance else None,
        )
        running = attendance is not None and not self.record.settled
        # Not for each loss after the halt: a mass exit would send each node a record per node.
        if attendance and running and not (attendance.halt and attendance.halt == self.record.halt):
            self._amend(**attendance.summary())

        for node_id, node in self._nodes.items():
            seat, proposal = seats.get(node_id), None
            if proposed and (offered := proposed.seats.get(node_id)):
                proposal = Proposal(proposed.number, proposed.ticket, offered.group_rank == 0)
            wait = None if running and seat else self._wait
            directive = Directive(self.record, seat, proposal, wait)
            if directive != node.directive:
                node.directive = directive
                self._outbox.append((node_id, directive))
