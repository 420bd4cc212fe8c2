"""Decides what a node does, as purely as the coordinator: directives in, one action out."""

from dataclasses import dataclass, replace

from elastic.rendezvous.protocol import voters
from elastic.rendezvous.protocol.messages import (
    Ballot,
    Directive,
    ExitProgress,
    Failure,
    Generation,
    Halt,
    JobState,
    NodeAssignment,
    Proposal,
    ProposalAck,
    SnapshotHolder,
    Status,
    StoreAddress,
    Urgency,
    Vote,
    VoterSet,
    WorkerGroupStatus,
)


@dataclass(frozen=True)
class Launch:
    """The action of starting workers."""

    generation: Generation
    assignment: NodeAssignment
    # As in `Directive`.
    ports: str = ""


# Start workers, stop them, get ready for a proposed generation, or vote on it.
Action = Launch | Halt | Proposal | Ballot


class Participant:
    """Keeps a node's `Status`, and turns the coordinator's latest directive into an action.

    The agent carries out `next_action`, one at a time, and reports each as done.
    """

    def __init__(self) -> None:
        self.status = Status()
        self.directive: Directive | None = None
        # As in `Hello`.
        self.unreachable: tuple[str, ...] = ()
        # This node's own reason to stop its workers, with no word from the coordinator.
        self._own_halt: Halt | None = None

    @property
    def record(self) -> JobState | None:
        return self.directive.record if self.directive else None

    @property
    def voter_sets(self) -> tuple[VoterSet, ...]:
        """Those of its record, with what it has learnt since."""
        return voters.merge(self.record.voter_sets if self.record else (), self.status.voter_sets)

    @property
    def working(self) -> bool:
        """Whether it has started workers, and has not reported them as stopped."""
        group = self.status.worker_group
        return group is not None and not group.stopped

    @property
    def leaving(self) -> bool:
        return bool(self.status.leaving)

    @property
    def finished(self) -> bool:
        """Whether its workers have all exited 0, and as far as it knows will not run again."""
        record = self.record
        group = self.status.worker_group
        if not (record and record.generation and group) or record.halt:
            return False
        is_current = group.ticket == record.generation.ticket
        return is_current and group.progress is ExitProgress.ALL_SUCCEEDED

    @property
    def finished_last(self) -> bool:
        """Whether the job has finished with it, even if no coordinator is there to say so."""
        record = self.record
        group = self.status.worker_group
        if not (record and group and self.finished):
            return False
        return record.last_unfinished_seat == group.assignment.group_rank

    def receive(self, directive: Directive) -> None:
        self.directive = directive
        if self.status.voter_sets:
            # The new record may have all that this node was still reporting.
            self.learn(())
        has_voters = voters.started_number(directive.record.voter_sets) > 0
        if has_voters and (directive.is_leading or directive.assignment or directive.ballot):
            self.status = replace(self.status, has_taken_part=True)

    def forget_run_if_outsider(self) -> None:
        """Drops the record of a run with voters that this node has only ever seen at a halt."""
        if voters.started_number(self.voter_sets) and not self.status.has_taken_part:
            self.directive = None
            self.status = replace(self.status, voter_sets=())

    def next_action(self) -> Action | None:
        """Returns what to do now. A `Launch` is returned once, and counts as begun."""
        directive = self.directive
        if directive is None:
            return None
        record = directive.record
        generation = record.generation
        assignment = directive.assignment
        group = self.status.worker_group
        ack = self.status.ack
        is_new = generation is not None and (group is None or group.ticket != generation.ticket)

        if self.working:
            if assignment is None or is_new:
                return Halt("the job went on without this node", Urgency.BROKEN, blameless=True)
            return record.halt or self._own_halt

        if assignment and generation and is_new:
            too_late = record.halt is not None or self.leaving
            awaits_ports = ack is not None and ack.first_port != 0 and not directive.ports
            if awaits_ports and not too_late:
                # A new coordinator has them only once it has heard from every member.
                return None
            self._own_halt = None
            group = WorkerGroupStatus(generation.ticket, assignment, stopped=too_late)
            self.status = replace(self.status, worker_group=group)
            if not too_late:
                return Launch(generation, assignment, directive.ports)

        if self.leaving:
            return None
        ballot = directive.ballot
        vote = self.status.vote
        if ballot and not (vote and vote.ticket == ballot.ticket):
            return ballot
        proposal = directive.proposal
        if proposal and not (ack and ack.ticket == proposal.ticket):
            return proposal
        return None

    # What the agent reports

    def mark_warm(self) -> None:
        self.status = replace(self.status, warm=True)

    def mark_has_snapshot(self) -> None:
        self.status = replace(self.status, has_snapshot=True)

    def set_snapshot_holder(self, holder: SnapshotHolder) -> None:
        self.status = replace(self.status, holder=holder)

    def acknowledge(
        self, proposal: Proposal, store: StoreAddress | None, first_port: int = 0
    ) -> None:
        """Promises to take part in a generation. Its first node also says where the store is."""
        ack = ProposalAck(
            number=proposal.number,
            ticket=proposal.ticket,
            assignment=proposal.assignment,
            store=store,
            first_port=first_port,
        )
        self.status = replace(self.status, ack=ack)

    def vote(self, ballot: Ballot, refusal: str = "") -> None:
        self.status = replace(self.status, vote=Vote(ballot.ticket, refusal))

    def learn(self, voter_sets: tuple[VoterSet, ...]) -> None:
        """Reports these, and goes on reporting what it has learnt until the record has it."""
        recorded = self.record.voter_sets if self.record else ()
        merged = voters.merge(recorded, self.status.voter_sets, voter_sets)
        news = tuple(voter_set for voter_set in merged if voter_set not in recorded)
        self.status = replace(self.status, voter_sets=news)

    def on_peer_exited(self, peer_id: str, last_record: JobState) -> None:
        """Takes in the proof that a peer has exited, with the last record that it held."""
        record = self.record
        if record and record.run == last_record.run:
            self.learn(voters.after_exit(peer_id, last_record, self.voter_sets))

    def report(self, progress: ExitProgress, failures: tuple[Failure, ...], stopped: bool) -> None:
        """Records the state of the workers."""
        group = self.status.worker_group
        assert group is not None
        group = replace(group, progress=progress, failures=failures, stopped=stopped)
        self.status = replace(self.status, worker_group=group)

    def report_health(self, ticket: str, problem: str) -> None:
        """Records the result of the health check for the `QuarantineEntry` with this ticket."""
        self.status = replace(self.status, cleared="" if problem else ticket, unhealthy=problem)

    def leave(self, why: str) -> None:
        """Begins to leave the job, which stops the workers first."""
        self.status = replace(self.status, leaving=why)
        self._own_halt = Halt("this node was told to stop", Urgency.PLANNED, blameless=True)

    def on_grace_expired(self) -> None:
        """Stops the workers: the coordinator has been away so long that it may replace them."""
        if self._own_halt is None:
            reason = "the coordinator has been away for the whole grace period"
            self._own_halt = Halt(reason, Urgency.BROKEN, blameless=True)
