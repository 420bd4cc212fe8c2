"""The state machine that decides one job's membership. It has no socket, thread or clock.

Its host feeds it events, calls `advance` after them and at the time that it returns, stores
`record` if it has storage, and then delivers what `take_outbox` gives. A generation is proposed,
promised by every member, started, halted and settled, and then the next is proposed.
"""

import math
from dataclasses import dataclass, replace

from elastic.formatting import count, listed, seconds
from elastic.rendezvous.coordinator import assignment, attribution, membership, size_trial
from elastic.rendezvous.coordinator.assignment import (
    Candidate,
    Deferral,
    RankAssignment,
    seat_nodes,
)
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.coordinator.membership import Node, NodeTable
from elastic.rendezvous.protocol.messages import (
    STOP_ORDER,
    Directive,
    Generation,
    GoodputTotals,
    Halt,
    Hello,
    JobEvent,
    JobEventKind,
    JobSpec,
    JobState,
    Member,
    NodeAssignment,
    Outcome,
    ProgressReport,
    Proposal,
    Quarantine,
    QuarantineEntry,
    Reconnect,
    Size,
    SizeHistory,
    Status,
    ToNode,
    Urgency,
    Wait,
    WorkerGroupStatus,
)

# A thousand arrivals must not each send a new count to every node.
WAIT_UPDATE_INTERVAL = 0.5
LOUD_LOSSES_PER_GENERATION = 8


@dataclass(frozen=True)
class _Proposed:
    number: int
    ticket: str
    seating: RankAssignment
    seats: dict[str, NodeAssignment]
    awaited: set[str]


class Coordinator:
    def __init__(self, spec: JobSpec, identity: str, host_id: str, sole_host: bool = True) -> None:
        """`identity` is unique to this coordinator, and names the run if it is the job's first.

        `host_id` is the node whose launcher hosts it, if one does. `sole_host` says that a
        launcher hosts for life, so that any earlier one is dead.
        """
        self.launched_spec = spec
        self.record = JobState(run=identity)
        self.roster = NodeTable(identity)
        self.attendance: GenerationState | None = None
        self.members: tuple[Member, ...] = ()
        self.wait: Wait | None = None
        # Whether the job has a past under this spec: it has started, or a survivor is here.
        self.established = False
        self._identity = identity
        self._host_id = host_id
        self._sole_host = sole_host
        self._proposed: _Proposed | None = None
        self._highest_number = 0
        # The generation and version of the newest record that we have carried on from.
        self._inherited = (0, 0)
        # The generation that storage had, if it had the job.
        self._restored: int | None = None
        # Fields of the record that an operator has set here, which no inherited record knows of.
        self._orders: dict[str, object] = {}
        self._started = False
        self._form_after = -math.inf
        self._last_call = True
        # If so, settling and forming are left to the next host, which would only have to redo them.
        self._host_is_leaving = False
        self._wait_changed = -math.inf
        self._broadcast: object = None
        self._owed_a_directive: list[str] = []
        self._holders_changed = False

    @property
    def spec(self) -> JobSpec:
        """The settings in force. If a resize has led to a size that fails, the job may go back."""
        spec = self._ordered_spec
        sizes = self.sizes
        if self.record.resized and sizes.given_up and sizes.healthy_nodes not in spec.size.counts:
            return replace(spec, **vars(Size.of([*spec.size.counts, sizes.healthy_nodes])))
        return spec

    @property
    def _ordered_spec(self) -> JobSpec:
        size = self.record.resized
        return replace(self.launched_spec, **vars(size)) if size else self.launched_spec

    @property
    def sizes(self) -> SizeHistory:
        """A job that is launched anew may have another script, so it tries every size again."""
        return self.record.sizes if self.established else SizeHistory()

    @property
    def seats(self) -> dict[str, NodeAssignment]:
        return self.attendance.seats if self.attendance else {}

    @property
    def running(self) -> GenerationState | None:
        return None if self.record.settled else self.attendance

    @property
    def abandoned(self) -> bool:
        """No node is left, and none that went silent can still be running."""
        return not self.roster.nodes and self.running is None

    @property
    def tally(self) -> GoodputTotals | None:
        if self.attendance is None or self.record.outcome is not None:
            return self.record.tally
        return self.attendance.training.tally(self.record.tally)

    def take_outbox(self) -> list[tuple[str, ToNode]]:
        outbox = self.roster.outbox
        self.roster.outbox = []
        return outbox

    def set_aside(self) -> dict[str, QuarantineEntry]:
        return {entry.node_id: entry for entry in self.record.suspects.set_aside}

    # Events

    def restore(self, record: JobState, last_host_is_dead: bool, now: float) -> None:
        """Carry on from storage, before any node's hello."""
        self._inherit(record, last_host_is_dead, now)
        self._restored = self._highest_number

    def hello(self, hello: Hello, now: float) -> str | None:
        """Admit a node, or return why not."""
        nodes = self.roster.nodes
        record = hello.record
        present = (node.info for node in nodes.values())
        if refusal := membership.conflict(hello, [self.launched_spec, self._ordered_spec], present):
            return refusal
        if (node := nodes.get(hello.node.id)) is None:
            if len(nodes) >= membership.MAX_NODES:
                return f"job {hello.job} has {membership.MAX_NODES} nodes, which is the limit."
            carrying_on = record is not None and record.coordinator != self._identity
            node = self.roster.add(hello.node, self._started or not carrying_on, now)
        node.directive = None
        self._owed_a_directive.append(hello.node.id)
        if record is not None:
            self.established |= record.generation is not None
            if record.coordinator != self._identity:
                self._inherit(record, self._sole_host, now)
        self.update(hello.node.id, hello.status, now)
        return None

    def update(self, node_id: str, status: Status, now: float) -> None:
        node = self.roster.nodes[node_id]
        started_leaving = status.leaving and not node.status.leaving
        is_new_holder = status.holder != node.status.holder
        node.status = status
        node.last_seen = now
        if promise := status.ack:
            if self._proposed and promise.ticket == self._proposed.ticket:
                self._proposed.awaited.discard(node_id)
            elif not promise.ticket.startswith(f"{self._identity}/"):
                # An earlier coordinator may have started that generation somewhere.
                self._highest_number = max(self._highest_number, promise.number)
        if status.has_snapshot and not self.record.has_snapshot:
            self._amend(has_snapshot=True)
        if node_id == self._host_id:
            self._host_is_leaving = bool(status.leaving)
        work = self._claim_seat(node)
        self._holders_changed |= is_new_holder and node_id not in self.seats
        if started_leaving:
            why = status.leaving[: membership.MAX_NAME_LENGTH]
            self._announce_leave(node, f"is leaving ({why})", Urgency.PLANNED, now)
        if work and self.attendance:
            self.attendance.report(node.info.name, work, now)

    def heartbeat(self, node_id: str, now: float) -> None:
        self.roster.nodes[node_id].last_seen = now

    def observe(self, node_id: str, vitals: ProgressReport, now: float) -> bool:
        """Returns whether to `advance`: only for a hang, a slow node or a new size's steps."""
        attendance = self.attendance
        if attendance is None or not attendance.training.take(node_id, vitals):
            return False
        if attendance.halt or node_id not in attendance.seats:
            return False
        notices = attendance.training.compare(attendance.seats, self.roster.nodes, now)
        for notice in notices:
            self.roster.notify(notice)
        if accused := attendance.training.search(attendance.seats, now):
            self._owed_a_directive.append(accused)
        has_passed_trial = size_trial.proof_due(self.record, attendance) <= now
        return bool(notices or accused or has_passed_trial)

    def disconnect(self, node_id: str, now: float) -> None:
        self._remove(self.roster.nodes[node_id], "connection closed", silently=False, now=now)

    def drain(self, node_id: str) -> None:
        self.roster.nodes[node_id].drain = True
        self._owed_a_directive.append(node_id)

    def resize(self, size: Size) -> None:
        """Also has the job try again the sizes that it has given up."""
        self._orders["resized"] = size
        self._amend(**self._orders, sizes=size_trial.forgive(self.record.sizes))
        self._proposed = None

    def stop(self) -> None:
        self._orders["stop_ordered"] = True
        self._amend(**self._orders)

    def advance(self, now: float) -> float:
        """Make every decision that is due. Returns when the next may be."""
        if self.record.outcome is not None:
            return math.inf
        next_expiry = self._evict_silent(now)
        self._release_set_aside()
        hold = self._supervise(self.running, now) if self.running else Deferral()
        if self.record.outcome is None and self.running is None:
            hold = self._form(now)
        next_update = self._set_wait(hold.wait, now)
        self._send_directives()
        return min(next_expiry, hold.until, next_update)

    # Going

    def _announce_leave(self, node: Node, how: str, urgency: Urgency, now: float) -> None:
        seat = self.seats.get(node.info.id)
        self._announce_loss(node.info.name, seat.group_rank if seat else None, how, urgency, now)
        if self._proposed and node.info.id in self._proposed.seats:
            self._proposed = None

    def _announce_loss(
        self, name: str, seat: int | None, how: str, urgency: Urgency, now: float
    ) -> None:
        reason = f"{name} {how}"
        notice = JobEvent(self.roster.unique(), JobEventKind.LEAVE, reason, node=name)
        if seat is not None and (attendance := self.running):
            # The halt's own reason is logged already.
            halts = attendance.depart(seat, reason, urgency, now)
            attendance.departures += 1
            notice = replace(
                notice,
                # Two coordinators can see the same loss, and the event log wants it once.
                id=f"{attendance.generation.ticket}/leave/{seat}",
                loud=not halts and attendance.departures <= LOUD_LOSSES_PER_GENERATION,
            )
        self.roster.notify(notice)

    def _remove(self, node: Node, why: str, silently: bool, now: float) -> None:
        node_id = node.info.id
        self.roster.remove(node_id)
        self._host_is_leaving |= node_id == self._host_id and not silently
        if not node.status.leaving:
            self._announce_leave(node, f"was lost ({why})", Urgency.BROKEN, now)
        if self.attendance and (seat := self.attendance.seats.pop(node_id, None)):
            self.attendance.vacate(seat.group_rank, silently, now)

    def _evict_silent(self, now: float) -> float:
        timeout = self.launched_spec.heartbeat_timeout
        silent, next_expiry = self.roster.silent(timeout, now)
        for node in silent:
            self._remove(node, f"no heartbeat for {seconds(timeout)}", silently=True, now=now)
            self.roster.outbox.append((node.info.id, Reconnect()))
        return next_expiry

    def _release_set_aside(self) -> None:
        def stays(entry: QuarantineEntry) -> bool:
            node = self.roster.nodes.get(entry.node_id)
            seated = self.running is not None and entry.node_id in self.seats
            return not (seated or (node and node.status.cleared == entry.ticket))

        if (suspects := self.record.suspects).set_aside:
            self._amend(
                suspects=replace(suspects, set_aside=tuple(filter(stays, suspects.set_aside)))
            )

    # Carrying on from an earlier coordinator

    def _inherit(self, record: JobState, last_host_is_dead: bool, now: float) -> None:
        generation = record.generation
        age = (generation.number if generation else 0, record.version)
        self._highest_number = max(self._highest_number, age[0])
        if self._started or age <= self._inherited or record.outcome:
            return
        if self._restored is not None:
            # Nodes hear only what was saved, so they know better only if storage has gone back.
            if record.run != self.record.run or age[0] <= self._restored:
                return
            record = replace(record, version=max(record.version, self.record.version + 1))
            self.members = ()
        self._inherited = age
        self.record = record
        self._proposed = None
        if self._orders:
            self._amend(**self._orders)
        if generation is None:
            return
        self.attendance = attendance = GenerationState.resume(self.spec, record, generation, now)
        if record.settled:
            # Survivors, and nodes that know of a later generation, need a moment to reconnect.
            self._form_after = now + self.spec.heartbeat_interval
        if last_host_is_dead and record.host_id != self._host_id:
            if record.host_name:
                how = "was lost (connection closed)"
                self._announce_loss(record.host_name, record.host_seat, how, Urgency.BROKEN, now)
            if record.host_seat is not None:
                attendance.bury(record.host_seat, now)
        for node in self.roster.nodes.values():
            if work := self._claim_seat(node):
                attendance.report(node.info.name, work, now)

    def _claim_seat(self, node: Node) -> WorkerGroupStatus | None:
        """Returns what the node is doing in the current generation, if it has a part in it."""
        attendance = self.attendance
        work = node.status.worker_group
        promise = node.status.ack
        if attendance is None:
            return None
        if work is None or work.ticket != attendance.generation.ticket:
            if promise is None or promise.ticket != attendance.generation.ticket:
                return None
            # It has not heard that the generation started, and if it has lost its seat never will.
            work = WorkerGroupStatus(
                promise.ticket,
                promise.assignment,
                stopped=promise.assignment.group_rank in attendance.gone,
            )
        attendance.claim(node.info.id, work.assignment)
        attendance.note_ports(promise, node.info.workers)
        return work

    # The running generation

    def _supervise(self, attendance: GenerationState, now: float) -> Deferral:
        wake = min(attendance.halt_on_failure(now), self._give_up_on_unheard(attendance, now))
        if attendance.succeeded:
            self._amend(outcome=Outcome.FINISHED, tally=self.tally)
            return Deferral()
        spec = self.spec
        if self.record.stop_ordered:
            attendance.order_halt(STOP_ORDER, now)
        elif attendance.halt is None and not attendance.finishing:  # noqa: SIM102
            if attendance.generation.nodes not in spec.size.counts:
                reason = f"an operator resized the job to {spec.size}"
                attendance.order_halt(Halt(reason, Urgency.PLANNED, blameless=True), now)
        if attendance.halt is None:
            wake = min(wake, self._record_proof(attendance, now))
            hold = self._consider_growth(attendance, now)
            return replace(hold, until=min(hold.until, wake))

        over_at = attendance.over_at()
        if self._host_is_leaving or over_at == math.inf:
            return Deferral(until=wake)
        if now < over_at and not self.record.stop_ordered:
            number = attendance.generation.number
            why = (
                f"waiting for up to {seconds(spec.unattended_limit)}, until the silent nodes of "
                f"generation {number} cannot be training; another --rdzv-id would start at once"
            )
            return Deferral(Wait(why), min(over_at, wake))
        attendance.settled_at = now
        settled, notices = attribution.settle(self.record, attendance, self._can_do_without)
        self._amend(**vars(replace(settled, tally=self.tally) if settled.outcome else settled))
        for notice in notices:
            self.roster.notify(notice)
        self._last_call = False
        return Deferral()

    def _record_proof(self, attendance: GenerationState, now: float) -> float:
        """Note at once that a size has trained: a new coordinator could not tell."""
        due = size_trial.proof_due(self.record, attendance)
        if now < due:
            return due
        self._amend(sizes=size_trial.prove(self.record.sizes, attendance.generation))
        return math.inf

    def _give_up_on_unheard(self, attendance: GenerationState, now: float) -> float:
        deadline = attendance.started + self.launched_spec.heartbeat_timeout
        if now < deadline:
            return deadline if attendance.unheard else math.inf
        for seat in sorted(attendance.unheard):
            known = seat < len(self.members)
            name = self.members[seat].name if known else f"the node of group rank {seat}"
            self._announce_loss(name, seat, "was lost (it did not reconnect)", Urgency.BROKEN, now)
            attendance.vacate(seat, silently=True, now=now)
        return math.inf

    def _consider_growth(self, attendance: GenerationState, now: float) -> Deferral:
        seats = attendance.seats
        if len(self.roster.nodes) == len(seats) or attendance.unheard or attendance.failures():
            return Deferral()
        if attendance.finishing:
            return assignment.spare("the job is finishing")
        candidates = self._candidates(now, with_set_aside=False)
        larger = assignment.growth(
            self.spec,
            candidates,
            self._last_seats(),
            sizes=self.sizes,
            running_since=attendance.started,
            now=now,
        )
        if isinstance(larger, Deferral):
            return larger
        names = [node.name for node in larger.nodes if node.id not in seats]
        attendance.order_halt(Halt(f"{listed(names)} joined", Urgency.PLANNED, blameless=True), now)
        return Deferral()

    def _can_do_without(self, node_id: str) -> bool:
        out = {node_id, *self.set_aside()}
        others = [
            n.info
            for n in self.roster.nodes.values()
            if n.info.id not in out and not n.status.leaving
        ]
        return seat_nodes(self.spec, others, {}, self.sizes) is not None

    # The next generation

    def _last_seats(self) -> dict[str, NodeAssignment]:
        """A member stays a newcomer only while the size that it came with keeps failing."""
        generation = self.record.generation
        halt = self.record.halt
        has_failed = halt is not None and not halt.blameless
        if generation and has_failed and size_trial.is_on_trial(self.sizes, generation):
            return self.seats
        return {
            node_id: replace(seat, newcomer=False) if seat.newcomer else seat
            for node_id, seat in self.seats.items()
        }

    def _candidates(self, now: float, with_set_aside: bool) -> list[Candidate]:
        nodes = self.roster.nodes
        out = {
            node_id
            for node_id in self.set_aside().keys() & nodes.keys()
            if not with_set_aside or nodes[node_id].status.unhealthy
        }
        return [c for c in self.roster.candidates(self.seats, now) if c.node.id not in out]

    def _form(self, now: float) -> Deferral:
        if self.record.stop_ordered:
            self._amend(outcome=Outcome.STOPPED, tally=self.tally)
            return Deferral()
        if self._host_is_leaving:
            return Deferral()
        if now < self._form_after:
            return Deferral(until=self._form_after)
        if (proposed := self._proposed) and proposed.number > self._highest_number:
            if proposed.awaited:
                return Deferral()
            self._start(proposed, now)
            return Deferral(until=now)

        self._proposed = None
        # A doubtful node is better than no job.
        for with_set_aside in (False, True) if self.record.suspects.set_aside else (False,):
            candidates = self._candidates(now, with_set_aside)
            seating = assignment.next_generation(
                self.spec,
                candidates,
                self._last_seats(),
                sizes=self.sizes,
                last_call=self._last_call,
                now=now,
            )
            if not (isinstance(seating, Deferral) and seating.wait):
                break
        if isinstance(seating, Deferral):
            self._last_call = True
            return self._retry_sizes(seating, now) if seating.wait else seating
        seats = seating.seats()
        number = self._highest_number + 1
        self._proposed = _Proposed(number, self.roster.unique(), seating, seats, set(seats))
        return Deferral()

    def _retry_sizes(self, hold: Deferral, now: float) -> Deferral:
        """With no size left to run on, try again after a while those that have been given up."""
        if self.attendance is None:
            return hold
        due = size_trial.retry_due(self.sizes, self.attendance)
        if now < due:
            return replace(hold, until=min(hold.until, due))
        self._amend(sizes=replace(self.sizes, given_up=()))
        return Deferral(until=now)

    def _start(self, proposed: _Proposed, now: float) -> None:
        nodes = proposed.seating.nodes
        seats = proposed.seats
        last = self.record
        promise = self.roster.nodes[nodes[0].id].status.ack
        assert promise is not None and promise.store is not None
        tally = self.tally if self.established else None
        pause = self.attendance.pause_until(now) if self.established and self.attendance else None
        relaunched_at = last.generation.relaunched_at if last.generation else 0
        if not self.established:
            # Launched anew after all its nodes had gone. Only the numbers go on.
            relaunched_at = proposed.number if last.generation else 0
            last = JobState(last.run)
            self._amend(
                restarts_spent=0,
                healthy_seconds=0.0,
                suspects=Quarantine(),
                has_snapshot=False,
                sizes=SizeHistory(),
            )
        generation = Generation(
            number=proposed.number,
            ticket=proposed.ticket,
            nodes=len(nodes),
            world_size=proposed.seating.mesh.world_size,
            mesh=str(proposed.seating.mesh),
            store=replace(promise.store, address=seats[nodes[0].id].address),
            restart_count=last.generation.restart_count + 1 if last.generation else 0,
            reason=last.halt.reason if last.halt else f"{count(len(nodes), 'node')} joined",
            relaunched_at=relaunched_at,
        )
        self.attendance = GenerationState(self.spec, generation, now)
        self.attendance.seats = dict(seats)
        for node in nodes:
            self.attendance.note_ports(self.roster.nodes[node.id].status.ack, node.workers)
        self.members = tuple(Member(n.name, seats[n.id].first_rank, n.workers) for n in nodes)
        self._highest_number = proposed.number
        self._proposed = None
        self._started = self.established = True
        self._amend(generation=generation, halt=None, settled=False, tally=tally)
        self._release_set_aside()
        notice = JobEvent(
            generation.ticket, JobEventKind.GENERATION, generation.reason, pause=pause
        )
        self.roster.announce(replace(notice, generation=generation, members=self.members), nodes[0])

    # Telling the nodes

    def _amend(self, **changes: object) -> None:
        changes["coordinator"] = self._identity
        if any(getattr(self.record, name) != value for name, value in changes.items()):
            self.record = replace(self.record, **changes | {"version": self.record.version + 1})  # type: ignore[arg-type]

    def _set_wait(self, wait: Wait | None, now: float) -> float:
        if wait == self.wait:
            return math.inf
        # Each update goes to every node, so a larger job gets them less often.
        due = self._wait_changed + WAIT_UPDATE_INTERVAL * max(1, len(self.roster.nodes) / 32)
        if wait and self.wait and now < due:
            return due
        self.wait = wait
        self._wait_changed = now
        return math.inf

    def _update_record(self) -> None:
        attendance = self.attendance
        host = self.roster.nodes.get(self._host_id)
        if attendance and self._host_id in attendance.seats:
            attendance.host_seat = attendance.seats[self._host_id].group_rank
        self._amend(
            host_id=self._host_id,
            host_name=host.info.name if host and not host.status.leaving else "",
            host_seat=attendance.host_seat if attendance else None,
            short_of_nodes=self.wait is not None and self.wait.short_of_nodes,
        )
        if attendance := self.running:
            # Not for each loss after the halt: a mass exit would send each node a record per node.
            told = (self.record.halt, self.record.some_stopped)
            is_news = told != (attendance.halt, attendance.some_stopped)
            if attendance.halt is None or is_news or attendance.deserted:
                self._amend(**attendance.summary())

    def _send_directives(self) -> None:
        self._update_record()
        nodes = self.roster.nodes
        seats = self.seats
        proposed = self._proposed
        # Most turns change nothing for most nodes, and must not cost time for each.
        running = self.running
        all_heard = running and not running.unheard
        broadcast = (self.record, proposed and proposed.ticket, self.wait, all_heard)
        affected = self._owed_a_directive if broadcast == self._broadcast else nodes
        if self._holders_changed:
            affected = nodes
        self._broadcast = broadcast
        self._owed_a_directive = []
        self._holders_changed = False
        set_aside = self.set_aside()
        for node_id in affected:
            if (node := nodes.get(node_id)) is None:
                continue
            seat = seats.get(node_id)
            proposal = None
            if proposed and (offered := proposed.seats.get(node_id)):
                proposal = Proposal(proposed.number, proposed.ticket, offered)
            wait = None if running and seat else self.wait
            if node_id in set_aside and not (wait and wait.short_of_nodes):
                wait = None
            accusation = running.training.against(node_id) if running else None
            ports = running.ports_for(node.status) if running and seat else ""
            leads = running and seat and seat.group_rank == 0
            directive = Directive(
                record=self.record,
                assignment=seat,
                proposal=proposal,
                wait=wait,
                drain=node.drain,
                hang=accusation,
                ports=ports,
                holders=self.roster.holders(seats) if leads else (),
            )
            if directive != node.directive:
                node.directive = directive
                self.roster.outbox.append((node_id, directive))
