"""A node's side of the protocol, as pure as the coordinator's: directives in, one action out."""

from dataclasses import dataclass, replace

from elastic.rendezvous.protocol.messages import (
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
    WorkerGroupStatus,
)


@dataclass(frozen=True)
class Launch:
    generation: Generation
    assignment: NodeAssignment
    ports: str = ""


# Start workers, stop them, or get ready for a proposed generation.
Action = Launch | Halt | Proposal


class Participant:
    """Its agent carries out `next_action`, one at a time, and reports each as done."""

    def __init__(self) -> None:
        self.status = Status()
        self.directive: Directive | None = None
        self._own_halt: Halt | None = None

    @property
    def record(self) -> JobState | None:
        return self.directive.record if self.directive else None

    @property
    def working(self) -> bool:
        return self.status.worker_group is not None and not self.status.worker_group.stopped

    @property
    def leaving(self) -> bool:
        return bool(self.status.leaving)

    @property
    def finished(self) -> bool:
        """This node's workers have all exited 0, and as far as it knows will not run again."""
        record = self.record
        work = self.status.worker_group
        if not (record and record.generation and work) or record.halt:
            return False
        return (
            work.ticket == record.generation.ticket and work.progress is ExitProgress.ALL_SUCCEEDED
        )

    @property
    def finished_last(self) -> bool:
        """So the job has finished, whether or not a coordinator is there to say so."""
        record = self.record
        work = self.status.worker_group
        is_last = record and work and record.last_unfinished_seat == work.assignment.group_rank
        return self.finished and bool(is_last)

    def receive(self, directive: Directive) -> None:
        self.directive = directive

    def next_action(self) -> Action | None:
        if self.directive is None:
            return None
        record = self.directive.record
        seat = self.directive.assignment
        proposal = self.directive.proposal
        work = self.status.worker_group
        generation = record.generation
        seated_anew = seat and generation and (work is None or work.ticket != generation.ticket)

        if self.working:
            if seat is None or seated_anew:
                return Halt("the job went on without this node", Urgency.BROKEN, blameless=True)
            return record.halt or self._own_halt
        promise = self.status.ack
        ports = self.directive.ports
        if seat and generation and seated_anew:
            too_late = record.halt is not None or self.leaving
            if promise and promise.first_port and not (ports or too_late):
                # A new coordinator has them only once it has heard from every member.
                return None
            self._own_halt = None
            self._update(worker_group=WorkerGroupStatus(generation.ticket, seat, stopped=too_late))
            if not too_late:
                return Launch(generation, seat, ports)
        if (
            proposal
            and not self.status.leaving
            and not (promise and promise.ticket == proposal.ticket)
        ):
            return proposal
        return None

    def mark_warm(self) -> None:
        self._update(warm=True)

    def mark_has_snapshot(self) -> None:
        self._update(has_snapshot=True)

    def set_snapshot_holder(self, holder: SnapshotHolder) -> None:
        self._update(holder=holder)

    def acknowledge(
        self, proposal: Proposal, store: StoreAddress | None, first_port: int = 0
    ) -> None:
        number = proposal.number
        ticket = proposal.ticket
        seat = proposal.assignment
        self._update(ack=ProposalAck(number, ticket, seat, store, first_port))

    def report(self, progress: ExitProgress, failures: tuple[Failure, ...], stopped: bool) -> None:
        assert self.status.worker_group is not None
        work = replace(
            self.status.worker_group, progress=progress, failures=failures, stopped=stopped
        )
        self._update(worker_group=work)

    def report_health(self, ticket: str, problem: str) -> None:
        self._update(cleared="" if problem else ticket, unhealthy=problem)

    def leave(self, why: str) -> None:
        self._update(leaving=why)
        self._own_halt = Halt("this node was told to stop", Urgency.PLANNED, blameless=True)

    def on_grace_expired(self) -> None:
        """The coordinator has been away so long that it may replace this generation."""
        reason = "the coordinator has been away for the whole grace period"
        self._own_halt = self._own_halt or Halt(reason, Urgency.BROKEN, blameless=True)

    def _update(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)  # type: ignore[arg-type]
