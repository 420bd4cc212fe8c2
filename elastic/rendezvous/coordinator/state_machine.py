"""The state machine that decides one job's membership. It has no socket, thread or clock.

Its host feeds it events, calls `advance` after them and at the time that `advance` returns, saves
`record` if it has storage, and then delivers what `take_outbox` gives.

A generation is proposed, acknowledged by every member, started, halted and settled (it has stopped
everywhere, and its failure is attributed). Then the next is proposed.
"""

import logging
import math
from collections.abc import Collection
from dataclasses import replace

from elastic.formatting import count, listed, seconds
from elastic.rendezvous.coordinator import attribution, membership, scheduling, size_trial
from elastic.rendezvous.coordinator.assignment import RankAssignment, assign_ranks
from elastic.rendezvous.coordinator.directives import DirectiveSender, ProposedGeneration
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.coordinator.membership import Node, NodeTable
from elastic.rendezvous.coordinator.quorum import Poll, Quorum
from elastic.rendezvous.coordinator.scheduling import Candidate, Deferral
from elastic.rendezvous.coordinator.takeover import Takeover
from elastic.rendezvous.protocol.messages import (
    STOP_ORDER,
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
    NodeFault,
    Outcome,
    ProgressReport,
    Quarantine,
    QuarantineEntry,
    Reconnect,
    Size,
    SizeHistory,
    Status,
    ToNode,
    Urgency,
    Vote,
    VoterSet,
    Wait,
    WorkerGroupStatus,
)
from elastic.rendezvous.protocol.voters import generation_number

_log = logging.getLogger(__name__)

# Further losses go only to the event logs.
LOUD_LOSSES_PER_GENERATION = 8


class Coordinator:
    """Decides which nodes run one job's workers, and when those start and stop.

    `identity` is unique to this coordinator, and names the run if it is the job's first.
    `host_id` is the node whose launcher hosts it, if one does. Without `has_storage`, the
    nodes' records are all that it has of the past, and their votes keep it from any rival.
    """

    def __init__(
        self, spec: JobSpec, identity: str, host_id: str, has_storage: bool = False
    ) -> None:
        self.launched_spec = spec
        self.record = JobState(run=identity)
        self.table = NodeTable(identity)
        # The latest generation, even if it has ended, and its members in rank order.
        self.current: GenerationState | None = None
        self.members: tuple[Member, ...] = ()
        # Whether the job has a past under this spec: it has started, or a survivor is here.
        self.established = False

        self._directives = DirectiveSender(self.table)
        self._identity = identity
        self._host_id = host_id
        self._has_storage = has_storage
        self._quorum = Quorum(spec, identity, host_id, self.table.nodes)
        # If so, settling and forming are left to the next host, which would only have to redo them.
        self._host_is_leaving = False

        self._takeover = Takeover(identity, has_storage)
        # Fields of the record that an operator has set here, which no inherited record knows of.
        self._admin_changes: dict[str, object] = {}

        self._proposed: ProposedGeneration | None = None
        self._highest_number = 0
        self._wants_last_call = True

    @property
    def spec(self) -> JobSpec:
        """The settings in force. If a resize has led to a size that fails, the job may go back."""
        spec = self._resized_spec
        sizes = self.sizes
        if self.record.resized and sizes.given_up and sizes.healthy_nodes not in spec.size.counts:
            return spec.with_size(Size.of([*spec.size.counts, sizes.healthy_nodes]))
        return spec

    @property
    def _resized_spec(self) -> JobSpec:
        size = self.record.resized
        return self.launched_spec.with_size(size) if size else self.launched_spec

    @property
    def sizes(self) -> SizeHistory:
        """The sizes tried so far. A job launched anew may have another script, so it has none."""
        return self.record.sizes if self.established else SizeHistory()

    @property
    def assignments(self) -> dict[str, NodeAssignment]:
        """The connected members of the latest generation, by node id."""
        return self.current.assignments if self.current else {}

    @property
    def running(self) -> GenerationState | None:
        """The latest generation, unless it is known to have stopped everywhere."""
        return None if self.record.settled else self.current

    @property
    def wait(self) -> Wait | None:
        """What the nodes that run no workers are told."""
        return self._directives.wait

    @property
    def abandoned(self) -> bool:
        """Whether no node of this run is left, and none that went silent can still be running."""
        if self.wait and self.wait.lacks_quorum:
            # Otherwise each new node would pass the wait on to the next, for ever.
            return not any(node.status.has_taken_part for node in self.table.nodes.values())
        return not self.table.nodes and self.running is None

    @property
    def totals(self) -> GoodputTotals | None:
        """The job's training so far, with that of the latest generation."""
        if self.current is None or self.record.outcome is not None:
            return self.record.tally
        return self.current.training.add_to(self.record.tally)

    def quarantined(self) -> dict[str, QuarantineEntry]:
        """Returns the nodes that are set aside, by id."""
        return {entry.node_id: entry for entry in self.record.suspects.set_aside}

    def take_outbox(self) -> list[tuple[str, ToNode]]:
        """Returns the messages to deliver, each with its node's id, and forgets them."""
        outbox = self.table.outbox
        self.table.outbox = []
        return outbox

    # Events

    def restore(self, record: JobState, last_host_is_dead: bool, now: float) -> None:
        """Carries on from storage. Call it before any node's hello."""
        self._inherit(record, last_host_is_dead, now)
        self._takeover.restored_number = self._highest_number

    def is_other_run(self, record: JobState | None) -> bool:
        """Whether a node's record is of a run that may be going on beside ours, elsewhere."""
        if record is None or record.run == self.record.run:
            return False
        return bool(record.generation and record.voter_sets and self.record.generation)

    def hello(self, hello: Hello, now: float) -> str | None:
        """Admits a node, or returns why not."""
        nodes = self.table.nodes
        present = (node.info for node in nodes.values())
        specs = [self.launched_spec, self._resized_spec]
        if rejection := membership.find_conflict(hello, specs, present):
            return rejection

        record = hello.record
        is_from_predecessor = record is not None and record.coordinator != self._identity
        node = nodes.get(hello.node.id)
        if node is None:
            if len(nodes) >= membership.MAX_NODES:
                return f"job {hello.job} has {membership.MAX_NODES} nodes, which is the limit."
            # A node that only follows the job to a new coordinator has not joined anew.
            announce = self._takeover.has_started_one or not is_from_predecessor
            node = self.table.add(hello.node, announce, now)
            _log.debug("admitted %s", hello.node.name)
        node.last_directive = None
        self._directives.mark(hello.node.id)
        if record is not None:
            if record.generation is not None:
                self.established = True
            if is_from_predecessor:
                # With no voters, all nodes are on one machine, where a launcher hosts for life.
                last_host_is_dead = not (self._has_storage or record.voter_sets)
                own_record = self.record
                self._inherit(record, last_host_is_dead, now)
                self._keep_blameless_halt(own_record, now)
                self._keep_blameless_halt(record, now)
            self._learn(record.voter_sets)
            if record.generation and hello.node.id == self._host_id:
                self._takeover.unreachable = {record.generation.ticket: hello.unreachable}
        self.update(hello.node.id, hello.status, now)
        return None

    def update(self, node_id: str, status: Status, now: float) -> None:
        """Takes in a node's new status."""
        node = self.table.nodes[node_id]
        before = node.status
        node.status = status
        node.last_seen = now
        if ack := status.ack:
            if self._proposed and ack.ticket == self._proposed.ticket:
                self._proposed.awaited.discard(node_id)
            elif not ack.ticket.startswith(f"{self._identity}/"):
                # An earlier coordinator may have started that generation somewhere.
                self._highest_number = max(self._highest_number, ack.number)
        if status.vote:
            self._count_vote(node_id, status.vote, now)
        self._learn(status.voter_sets)
        if status.has_snapshot and not self.record.has_snapshot:
            self._amend(has_snapshot=True)
        if node_id == self._host_id:
            self._host_is_leaving = bool(status.leaving)

        group = self._reclaim_assignment(node)
        if status.holder != before.holder and node_id not in self.assignments:
            self._directives.mark_all()
        if status.leaving and not before.leaving:
            why = status.leaving[: membership.MAX_NAME_LENGTH]
            self._on_leave(node, how=f"is leaving ({why})", urgency=Urgency.PLANNED, now=now)
        if group and self.current:
            self.current.report(node.info.name, group, now)

    def heartbeat(self, node_id: str, now: float) -> None:
        self.table.nodes[node_id].last_seen = now

    def observe(self, node_id: str, report: ProgressReport, now: float) -> bool:
        """Takes in a node's progress.

        Returns whether to `advance`: only for a hang, a slow node or a new size's first steps.
        """
        current = self.current
        if current is None:
            return False
        is_about_current = current.training.record(node_id, report)
        if not is_about_current or current.halt or node_id not in current.assignments:
            return False
        events = current.training.find_stragglers(current.assignments, self.table.nodes, now)
        for event in events:
            self.table.publish(event)
        hung_node = current.training.find_hang(current.assignments, now)
        if hung_node:
            self._directives.mark(hung_node)
        has_passed_trial = size_trial.passes_at(self.record, current) <= now
        return bool(events or hung_node or has_passed_trial)

    def disconnect(self, node_id: str, now: float) -> None:
        """Removes a node whose stream has closed."""
        self._remove(self.table.nodes[node_id], "connection closed", silently=False, now=now)

    def drain(self, node_id: str) -> None:
        """Tells a node to stop its workers and leave."""
        self.table.nodes[node_id].drain = True
        self._directives.mark(node_id)

    def resize(self, size: Size) -> None:
        """Changes `--nnodes`, and has the job try again the sizes that it has given up."""
        self._admin_changes["resized"] = size
        self._amend(**self._admin_changes, sizes=size_trial.forget_failures(self.record.sizes))
        self._proposed = None

    def stop(self) -> None:
        """Ends the job once its workers have stopped."""
        self._admin_changes["stop_ordered"] = True
        self._amend(**self._admin_changes)

    def force_quorum(self) -> None:
        """Takes the operator's word that the voters which are not here have exited."""
        self._quorum.force(self.record.version)

    def advance(self, now: float) -> float:
        """Makes every decision that is due. Returns when the next may be."""
        if self.record.outcome is not None:
            return math.inf
        next_expiry = self._evict_silent(now)
        self._release_from_quarantine()
        deferral = Deferral()
        if self.running:
            deferral = self._supervise(self.running, now)
        if self.record.outcome is None and self.running is None:
            deferral = self._form_next(now)
        next_wait_update = self._directives.set_wait(deferral.wait, now)
        self._refresh_record()
        self._directives.send(
            self.record, assignments=self.assignments, running=self.running, proposed=self._proposed
        )
        return min(next_expiry, deferral.until, next_wait_update)

    # Nodes that go

    def _on_leave(self, node: Node, *, how: str, urgency: Urgency, now: float) -> None:
        assignment = self.assignments.get(node.info.id)
        group_rank = assignment.group_rank if assignment else None
        self._announce_leave(node.info.name, group_rank, how=how, urgency=urgency, now=now)
        proposed = self._proposed
        if proposed and (node.info.id in proposed.assignments or node.info.id in proposed.ballots):
            self._proposed = None

    def _announce_leave(
        self, name: str, group_rank: int | None, *, how: str, urgency: Urgency, now: float
    ) -> None:
        """Publishes the event, and halts the running generation if the node is a member of it."""
        reason = f"{name} {how}"
        _log.debug("%s", reason)
        event = JobEvent(self.table.new_id(), JobEventKind.LEAVE, reason, node=name)
        running = self.running
        if running and group_rank is not None:
            halt = Halt(reason, urgency, blameless=True)
            is_cause_of_halt = running.on_departure(group_rank, halt, now)
            event = replace(
                event,
                # Two coordinators can see the same loss, and the event log wants it once.
                id=f"{running.generation.ticket}/leave/{group_rank}",
                # The halt's own reason is on the console already.
                loud=not is_cause_of_halt and running.departures <= LOUD_LOSSES_PER_GENERATION,
            )
        self.table.publish(event)

    def _remove(self, node: Node, why: str, *, silently: bool, now: float) -> None:
        node_id = node.info.id
        self.table.remove(node_id)
        # Where the coordinator may move, its launcher may only have gone to another one.
        if node_id == self._host_id and not (silently or self._quorum.voter_sets):
            self._host_is_leaving = True
        if not node.status.leaving:
            self._on_leave(node, how=f"was lost ({why})", urgency=Urgency.BROKEN, now=now)
        if self.current and node_id in self.current.assignments:
            assignment = self.current.assignments.pop(node_id)
            self.current.mark_gone(assignment.group_rank, silently, now)

    def _evict_silent(self, now: float) -> float:
        """Removes the nodes whose heartbeats have stopped. Returns when to look again."""
        timeout = self.launched_spec.heartbeat_timeout
        silent, next_expiry = self.table.find_silent(timeout, now)
        for node in silent:
            self._remove(node, f"no heartbeat for {seconds(timeout)}", silently=True, now=now)
            self.table.outbox.append((node.info.id, Reconnect()))
        return next_expiry

    def _release_from_quarantine(self) -> None:
        """Releases the nodes that have passed their health check, or that the job has needed.

        Those that differed from the job's members return once all of these have gone, which is how
        a rolling upgrade ends.
        """
        quarantine = self.record.suspects
        if not quarantine.set_aside:
            return
        members_left = self.assignments.keys() - self.quarantined().keys()
        have_members_gone = self.running is None and not members_left
        staying = []
        for entry in quarantine.set_aside:
            node = self.table.nodes.get(entry.node_id)
            is_member = self.running is not None and entry.node_id in self.assignments
            is_cleared = node is not None and node.status.cleared == entry.ticket
            is_unopposed = entry.fault is NodeFault.MISMATCH and have_members_gone
            if is_member or is_cleared or is_unopposed:
                _log.debug("node %s is no longer set aside", entry.node_id)
            else:
                staying.append(entry)
        self._amend(suspects=replace(quarantine, set_aside=tuple(staying)))

    # Carrying on from an earlier coordinator

    def _inherit(self, record: JobState, last_host_is_dead: bool, now: float) -> None:
        """Adopts an earlier coordinator's record, if it is the newest that we have seen."""
        number = generation_number(record)
        self._highest_number = max(self._highest_number, number)
        adopted = self._takeover.adopt(
            record, own=self.record, reconnect_time=self.spec.heartbeat_interval, now=now
        )
        if adopted is None:
            return
        _log.debug("carrying on from generation %d, version %d", number, adopted.version)
        if self.current or self._takeover.restored_number is not None:
            # They are those of an earlier generation.
            self.members = ()
        self.record = adopted
        self._proposed = None
        if self._admin_changes:
            self._amend(**self._admin_changes)
        if number == 0:
            return

        current = GenerationState.resume(self.spec, adopted, now)
        self.current = current
        if last_host_is_dead and record.host_id != self._host_id:
            if record.host_name:
                how = "was lost (connection closed)"
                self._announce_leave(
                    record.host_name, record.host_seat, how=how, urgency=Urgency.BROKEN, now=now
                )
            if record.host_seat is not None:
                current.mark_dead(record.host_seat, now)
        for node in self.table.nodes.values():
            if group := self._reclaim_assignment(node):
                current.report(node.info.name, group, now)

    def _keep_blameless_halt(self, record: JobState, now: float) -> None:
        """If another coordinator has stopped some workers, their peers' crashes are no failure."""
        running = self.running
        halt = record.halt
        if running and halt and halt.blameless and record.generation == running.generation:
            running.order_halt(halt, now)

    def _reclaim_assignment(self, node: Node) -> WorkerGroupStatus | None:
        """Gives a member of the latest generation its ranks back, and returns its workers' state.

        Returns None for a node that has no part in that generation.
        """
        current = self.current
        if current is None:
            return None
        ticket = current.generation.ticket
        group = node.status.worker_group
        ack = node.status.ack
        if group is None or group.ticket != ticket:
            if ack is None or ack.ticket != ticket:
                return None
            # It has not heard that the generation started, and if it counts as gone it never will.
            is_gone = ack.assignment.group_rank in current.gone
            group = WorkerGroupStatus(ticket, ack.assignment, stopped=is_gone)
        current.mark_reconnected(node.info.id, group.assignment)
        current.note_ports(ack, node.info.workers)
        return group

    # Votes

    def _learn(self, voter_sets: tuple[VoterSet, ...]) -> None:
        """Takes in a node's voter sets. A proposal that did not reckon with one is withdrawn."""
        if voter_sets and not self._has_storage and self._quorum.learn(voter_sets):
            self._highest_number = max(self._highest_number, self._quorum.highest_number)
            self._proposed = None

    def _count_vote(self, node_id: str, vote: Vote, now: float) -> None:
        proposed = self._proposed
        if proposed is None or vote.ticket != proposed.ticket:
            return
        if vote.refusal:
            self._quorum.on_refusal(vote.refusal, now)
            self._proposed = None
        else:
            proposed.votes_awaited.discard(node_id)

    # The running generation

    def _supervise(self, running: GenerationState, now: float) -> Deferral:
        """Halts the generation if it has to stop, and settles it once it has."""
        wake_at = self._give_up_on_unheard(running, now)
        if running.halt is None and self._quorum.highest_number > running.generation.number:
            # A member that has voted for that one must not train in this.
            reason = "another coordinator has proposed a later generation"
            running.order_halt(Halt(reason, Urgency.BROKEN, blameless=True), now)
        wake_at = min(wake_at, running.halt_on_failure(now))
        if running.succeeded:
            _log.debug("all workers have exited 0")
            self._amend(outcome=Outcome.FINISHED, tally=self.totals)
            return Deferral()
        self._halt_for_operator(running, now)
        if running.halt is None:
            wake_at = min(wake_at, self._note_passed_trial(running, now))
            deferral = self._consider_growth(running, now)
            return replace(deferral, until=min(deferral.until, wake_at))

        over_at = running.over_at(has_voters=bool(self._quorum.voter_sets))
        if self._host_is_leaving or over_at == math.inf:
            return Deferral(until=wake_at)
        if now < over_at and not self.record.stop_ordered:
            why = (
                f"waiting for up to {seconds(self.spec.unattended_limit)}, until the silent nodes "
                f"of generation {running.generation.number} cannot be training; "
                "another --rdzv-id would start at once"
            )
            return Deferral(Wait(why), min(over_at, wake_at))
        self._settle(running, now)
        return Deferral()

    def _halt_for_operator(self, running: GenerationState, now: float) -> None:
        if self.record.stop_ordered:
            running.order_halt(STOP_ORDER, now)
            return
        if running.halt is not None or running.finishing:
            return
        size = self.spec.size
        if running.generation.nodes not in size.counts:
            reason = f"an operator resized the job to {size}"
            running.order_halt(Halt(reason, Urgency.PLANNED, blameless=True), now)

    def _settle(self, running: GenerationState, now: float) -> None:
        _log.debug("generation %d has stopped everywhere", running.generation.number)
        running.settled_at = now
        faulty = {node_id for node_id, entry in self.quarantined().items() if entry.fault}
        record, events = attribution.attribute_failure(self.record, running, self._can_do_without)
        if record.outcome:
            record = replace(record, tally=self.totals)
        self._amend(**vars(record))
        for event in events:
            self.table.publish(event)
        self._wants_last_call = False
        if len(record.suspects.set_aside) == attribution.MOST_SET_ASIDE:
            # Those for which the record has no room would break every later generation.
            faulty |= running.faulty_nodes().keys()
            for node_id in (faulty & self.table.nodes.keys()) - self.quarantined().keys():
                self.drain(node_id)

    def _note_passed_trial(self, running: GenerationState, now: float) -> float:
        """Records at once that a size has trained, which a new coordinator could not tell.

        Returns when to look again.
        """
        due = size_trial.passes_at(self.record, running)
        if now < due:
            return due
        self._amend(sizes=size_trial.mark_healthy(self.record.sizes, running.generation))
        return math.inf

    def _give_up_on_unheard(self, running: GenerationState, now: float) -> float:
        """Drops the members that have not come to a new coordinator. Returns when to look again."""
        deadline = running.started + self.launched_spec.heartbeat_timeout
        voter_set = self._quorum.of(running.generation.ticket)
        for name, group_rank, why in self._takeover.find_lost(
            running, voter_set=voter_set, members=self.members, is_overdue=now >= deadline
        ):
            how = f"was lost ({why})"
            self._announce_leave(name, group_rank, how=how, urgency=Urgency.BROKEN, now=now)
            running.mark_gone(group_rank, silently=True, now=now)
        return deadline if running.unheard else math.inf

    def _consider_growth(self, running: GenerationState, now: float) -> Deferral:
        """Halts the generation if the spares make a larger one possible."""
        has_spares = len(self.table.nodes) != len(running.assignments)
        if not has_spares or running.unheard or running.failures():
            return Deferral()
        if running.finishing:
            return scheduling.wait_as_spare("the job is finishing")
        larger = scheduling.plan_growth(
            self.spec,
            self._candidates(now, with_quarantined=False),
            self._previous_assignments(),
            sizes=self.sizes,
            running_since=running.started,
            now=now,
        )
        if isinstance(larger, Deferral):
            return larger
        names = [node.name for node in larger.nodes if node.id not in running.assignments]
        running.order_halt(Halt(f"{listed(names)} joined", Urgency.PLANNED, blameless=True), now)
        return Deferral()

    def _can_do_without(self, node_ids: Collection[str]) -> bool:
        excluded = {*node_ids, *self.quarantined()}
        others = [
            node.info
            for node in self.table.nodes.values()
            if node.info.id not in excluded and not node.status.leaving
        ]
        return assign_ranks(self.spec, others, {}, self.sizes) is not None

    # The next generation

    def _previous_assignments(self) -> dict[str, NodeAssignment]:
        """Returns the last generation's ranks, which survivors keep if they can."""
        generation = self.record.generation
        halt = self.record.halt
        has_failed = halt is not None and not halt.blameless
        # A member stays a newcomer only while the size that it came with keeps failing.
        if generation and has_failed and size_trial.is_on_trial(self.sizes, generation):
            return self.assignments
        return {
            node_id: replace(assignment, newcomer=False) if assignment.newcomer else assignment
            for node_id, assignment in self.assignments.items()
        }

    def _candidates(self, now: float, with_quarantined: bool) -> list[Candidate]:
        nodes = self.table.nodes
        entries = self.quarantined()
        excluded = entries.keys() & nodes.keys()
        if with_quarantined:
            excluded = {
                node_id
                for node_id in excluded
                if entries[node_id].fault or nodes[node_id].status.unhealthy
            }
        candidates = self.table.candidates(self.assignments, now)
        return [candidate for candidate in candidates if candidate.node.id not in excluded]

    def _form_next(self, now: float) -> Deferral:
        """Proposes a generation, or starts the one that all its members have acknowledged."""
        if self.record.stop_ordered:
            self._amend(outcome=Outcome.STOPPED, tally=self.totals)
            return Deferral()
        if self._host_is_leaving:
            return Deferral()
        ready_at = self._takeover.ready_at(self.table.nodes)
        if now < ready_at:
            return Deferral(until=ready_at)
        proposed = self._proposed
        if proposed and proposed.number > self._highest_number:
            if proposed.awaited or proposed.votes_awaited:
                return Deferral(self._quorum.wait)
            self._start(proposed, now)
            return Deferral(until=now)

        self._proposed = None
        poll = self._quorum.plan_poll(now)
        if isinstance(poll, Deferral):
            return poll
        plan = self._plan_next(now, with_quarantined=False)
        if isinstance(plan, Deferral) and plan.wait and self.record.suspects.set_aside:
            # A doubtful node is better than no job.
            plan = self._plan_next(now, with_quarantined=True)
        if isinstance(plan, Deferral):
            self._wants_last_call = True
            if plan.wait is None:
                return plan
            wait = self._quorum.explain_shortfall(plan.wait, poll)
            return self._retry_sizes(replace(plan, wait=wait), now)
        self._propose(plan, poll)
        return Deferral(self._quorum.wait)

    def _propose(self, plan: RankAssignment, poll: Poll) -> None:
        assignments = plan.by_node()
        number = self._highest_number + 1
        ticket = self.table.new_id()
        ballots = poll.ballots(ticket, lost_members=len(self.current.gone) if self.current else 0)
        voter_set = None
        if not self._has_storage:
            voter_set = self._quorum.choose_voters(number, ticket, assignments)
        self._proposed = ProposedGeneration(
            number=number,
            ticket=ticket,
            ranks=plan,
            assignments=assignments,
            awaited=set(assignments),
            voter_set=voter_set,
            ballots=ballots,
            votes_awaited=set(ballots),
        )
        _log.debug("proposing generation %d on %d nodes", number, len(assignments))

    def _plan_next(self, now: float, with_quarantined: bool) -> RankAssignment | Deferral:
        return scheduling.plan_generation(
            self.spec,
            self._candidates(now, with_quarantined),
            self._previous_assignments(),
            sizes=self.sizes,
            last_call=self._wants_last_call,
            now=now,
        )

    def _retry_sizes(self, deferral: Deferral, now: float) -> Deferral:
        """With no size left to run on, tries again after a while those that have been given up."""
        if self.current is None:
            return deferral
        due = size_trial.retry_at(self.sizes, self.current)
        if due == math.inf:
            return deferral
        if now < due:
            step = size_trial.RETRY_WAIT_STEP
            waited = int((now - self.current.halted_at) // step) * step
            self._amend(retry_waited=waited)
            return replace(deferral, until=min(deferral.until, due, now + step))
        _log.debug("no size is left, so those that were given up are tried again")
        self._amend(sizes=replace(self.sizes, given_up=()))
        return Deferral(until=now)

    def _start(self, proposed: ProposedGeneration, now: float) -> None:
        nodes = proposed.ranks.nodes
        totals = None
        pause = None
        if self.established:
            totals = self.totals
            pause = self.current.pause_until(now) if self.current else None
        else:
            # Launched anew after all its nodes had gone. Only the generations' numbers go on.
            self._amend(
                restarts_spent=0,
                healthy_seconds=0.0,
                suspects=Quarantine(),
                has_snapshot=False,
                sizes=SizeHistory(),
            )
        generation = self._describe_generation(proposed)
        _log.debug("starting generation %d: %s", generation.number, generation.reason)

        self.current = GenerationState(self.spec, generation, now)
        self.current.assignments = dict(proposed.assignments)
        for node in nodes:
            self.current.note_ports(self.table.nodes[node.id].status.ack, node.workers)
        self.members = tuple(
            Member(node.name, proposed.assignments[node.id].first_rank, node.workers)
            for node in nodes
        )
        self._highest_number = proposed.number
        self._proposed = None
        self._takeover.on_start(proposed.number)
        if proposed.voter_set:
            self._quorum.start(proposed.voter_set)
        self.established = True
        self._amend(generation=generation, halt=None, settled=False, tally=totals, retry_waited=0)
        self._release_from_quarantine()
        event = JobEvent(
            id=generation.ticket,
            kind=JobEventKind.GENERATION,
            reason=generation.reason,
            generation=generation,
            members=self.members,
            pause=pause,
        )
        self.table.publish_generation(event, first_node=nodes[0])

    def _describe_generation(self, proposed: ProposedGeneration) -> Generation:
        nodes = proposed.ranks.nodes
        previous = self.record.generation
        restart_count = 0
        relaunched_at = 0
        if previous and self.established:
            restart_count = previous.restart_count + 1
            relaunched_at = previous.relaunched_at
        elif previous:
            relaunched_at = proposed.number
        reason = f"{count(len(nodes), 'node')} joined"
        if self.record.halt and self.established:
            reason = self.record.halt.reason

        first_id = nodes[0].id
        ack = self.table.nodes[first_id].status.ack
        assert ack is not None and ack.store is not None
        return Generation(
            number=proposed.number,
            ticket=proposed.ticket,
            nodes=len(nodes),
            world_size=proposed.ranks.mesh.world_size,
            mesh=str(proposed.ranks.mesh),
            store=replace(ack.store, address=proposed.assignments[first_id].address),
            restart_count=restart_count,
            reason=reason,
            relaunched_at=relaunched_at,
        )

    # The record

    def _amend(self, **changes: object) -> None:
        """Sets fields of the record, and raises its version if that changes any."""
        changes["coordinator"] = self._identity
        if any(getattr(self.record, name) != value for name, value in changes.items()):
            changes["version"] = self.record.version + 1
            self.record = replace(self.record, **changes)  # type: ignore[arg-type]

    def _refresh_record(self) -> None:
        """Puts into the record what a successor needs to know of the host and the generation."""
        current = self.current
        host = self.table.nodes.get(self._host_id)
        if current and self._host_id in current.assignments:
            current.host_group_rank = current.assignments[self._host_id].group_rank
        voter_sets = self._quorum.voter_sets
        if self._proposed and self._proposed.voter_set:
            voter_sets += (self._proposed.voter_set,)
        self._amend(
            host_id=self._host_id,
            host_name=host.info.name if host and not host.status.leaving else "",
            host_seat=current.host_group_rank if current else None,
            short_of_nodes=self.wait is not None and self.wait.short_of_nodes,
            voter_sets=voter_sets,
            spares=self._quorum.spares(voter_sets),
        )
        if running := self.running:
            # Not for each loss after the halt: a mass exit would send each node a record per node.
            published = (self.record.halt, self.record.some_stopped)
            has_changed = published != (running.halt, running.some_stopped)
            if running.halt is None or has_changed or running.all_gone:
                self._amend(**running.record_fields())
