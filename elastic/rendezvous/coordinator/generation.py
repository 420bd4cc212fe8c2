"""Follows one generation from start to end: who is still in it, and what stopped it."""

import logging
import math
from dataclasses import replace
from typing import Self

from elastic.formatting import describe_exit_code, name_ranks
from elastic.rendezvous.coordinator.progress import TrainingMonitor
from elastic.rendezvous.protocol import ports
from elastic.rendezvous.protocol.messages import (
    ExitProgress,
    Failure,
    Generation,
    Halt,
    JobEvent,
    JobEventKind,
    JobSpec,
    JobState,
    NodeAssignment,
    Pause,
    ProposalAck,
    Status,
    Urgency,
    WorkerGroupStatus,
)

_log = logging.getLogger(__name__)

# A broken connection has a cause elsewhere. Stopping that rank at once could destroy the evidence.
WAIT_FOR_FIRST_CAUSE = 1.0


class GenerationState:
    """What the coordinator knows of one generation's members."""

    def __init__(self, spec: JobSpec, generation: Generation, now: float) -> None:
        self.spec = spec
        self.generation = generation
        self.started = now
        self.training = TrainingMonitor(generation)
        # The members that are connected, by node id.
        self.assignments: dict[str, NodeAssignment] = {}
        self.host_group_rank: int | None = None

        # Group ranks: of the members that have yet to connect to a new coordinator, of those whose
        # workers have all exited 0, of those whose workers have stopped, and of the lost ones.
        self.unheard: set[int] = set()
        self.finished: set[int] = set()
        self.stopped: set[int] = set()
        self.gone: set[int] = set()
        self.departures = 0
        # A worker has exited 0.
        self.finishing = False
        # A member is known to have stopped, so the others cannot be training.
        self.some_stopped = False
        # When a member was last lost without proof that its workers have ended.
        self.silent_since: float | None = None

        self.halt: Halt | None = None
        self.halted_at = math.inf
        self.settled_at: float | None = None
        # The departure of a member that had finished, which may explain the others' failures.
        self._possible_cause: Halt | None = None
        self._store_is_gone = False
        self._failures: dict[int, tuple[Failure, ...]] = {}
        self._first_failure_at = math.inf

        self._ports: dict[int, str] = {}
        self._all_ports = ""

    @classmethod
    def resume(cls, spec: JobSpec, record: JobState, now: float) -> Self:
        """Picks up the generation in an earlier coordinator's record. Members fill in the rest."""
        assert record.generation is not None
        state = cls(spec, record.generation, now)
        state.gone = set(record.gone_seats)
        state.finished = set(record.finished_seats)
        state.finishing = bool(record.finished_seats)
        state.unheard = set(range(record.generation.nodes)) - state.gone
        state.silent_since = now if record.gone_seats else None
        state.some_stopped = record.some_stopped
        if record.halt:
            state.order_halt(record.halt, now - record.retry_waited)
        return state

    def record_fields(self) -> dict[str, object]:
        """Returns the fields of the job's record from which `resume` carries on."""
        group_ranks = range(self.generation.nodes)
        last_unfinished = None
        if len(self.finished) == len(group_ranks) - 1:
            last_unfinished = next(rank for rank in group_ranks if rank not in self.finished)
        # Any other member that has finished can tell a new coordinator so itself.
        may_be_absent = {*self.gone, self.host_group_rank}
        return {
            "halt": self.halt,
            "gone_seats": tuple(sorted(self.gone)),
            "finished_seats": tuple(sorted(self.finished & may_be_absent)),
            "some_stopped": self.some_stopped,
            "last_unfinished_seat": last_unfinished,
        }

    @property
    def succeeded(self) -> bool:
        return len(self.finished) == self.generation.nodes

    @property
    def all_gone(self) -> bool:
        return len(self.gone) == self.generation.nodes

    # Members

    def mark_reconnected(self, node_id: str, assignment: NodeAssignment) -> None:
        """Takes back a member that has come to a new coordinator in time."""
        if assignment.group_rank in self.unheard:
            self.unheard.remove(assignment.group_rank)
            self.assignments[node_id] = assignment

    def mark_gone(self, group_rank: int, silently: bool, now: float) -> None:
        self.unheard.discard(group_rank)
        self.gone.add(group_rank)
        if silently:
            self.silent_since = now

    def mark_dead(self, group_rank: int, now: float) -> None:
        """Notes that a member's launcher is known to be dead, and its workers with it."""
        self.mark_gone(group_rank, silently=False, now=now)
        self.some_stopped = True

    def report(self, name: str, group: WorkerGroupStatus, now: float) -> None:
        """Takes in the state of a member's workers, or a former member's word that they stopped."""
        group_rank = group.assignment.group_rank
        if group.stopped:
            self.stopped.add(group_rank)
            self.some_stopped = True
        if group_rank in self.gone:
            return
        if group.progress is not ExitProgress.RUNNING:
            self.finishing = True
        if group.progress is ExitProgress.ALL_SUCCEEDED:
            self.finished.add(group_rank)
        if group.failures:
            self._failures[group_rank] = group.failures
            self._first_failure_at = min(self._first_failure_at, now)
            if any(failure.asks_restart for failure in group.failures):
                self._grant_restart(now)
        elif group.stopped and self.halt is None and group_rank not in self.finished:
            reason = f"{name} stopped its workers while the coordinator was away"
            self.order_halt(Halt(reason, Urgency.BROKEN, blameless=True), now)

    def on_departure(self, group_rank: int, halt: Halt, now: float) -> bool:
        """Handles a member that is going or gone. Returns as `order_halt` does."""
        self.departures += 1
        if group_rank not in self.finished:
            return self.order_halt(halt, now)
        # Its workers may have exited 0 only because they were preempted, which breaks their peers.
        if self._possible_cause is None:
            self._possible_cause = replace(halt, urgency=Urgency.BROKEN)
        if group_rank == 0:
            # The store went with it, which may break a slower node in any way.
            self._store_is_gone = True
        return self._reconsider_blame(now)

    # Ports, for Paddle

    def note_ports(self, ack: ProposalAck | None, workers: int) -> None:
        if ack and self._asks_for_ports(ack):
            self._ports[ack.assignment.group_rank] = ports.entry(ack, workers)

    def ports_for(self, status: Status) -> str:
        """Returns all members' ports, if this one has asked and has yet to start its workers."""
        if not (status.ack and self._asks_for_ports(status.ack)):
            return ""
        group = status.worker_group
        has_started = group is not None and group.ticket == self.generation.ticket
        if has_started or self.unheard or self.halt:
            return ""
        if not self._all_ports:
            self._all_ports = " ".join(self._ports.values())
        return self._all_ports

    def _asks_for_ports(self, ack: ProposalAck) -> bool:
        return ack.first_port != 0 and ack.ticket == self.generation.ticket

    # Halting

    def order_halt(self, halt: Halt, now: float) -> bool:
        """Has the workers stop. Returns whether `halt` is now the reason why they do."""
        if self.halt is None:
            _log.debug("halting generation %d: %s", self.generation.number, halt.reason)
            self.halted_at = now
            self.halt = halt
            return True
        if halt.blameless and not self.halt.blameless:
            _log.debug("the failures that came first were an effect of this: %s", halt.reason)
            self.halt = replace(halt, urgency=self.halt.urgency)
            return True
        if halt.urgency is Urgency.BROKEN:
            # Nobody should go on waiting for a step to finish.
            self.halt = replace(self.halt, urgency=halt.urgency)
        return False

    def halt_on_failure(self, now: float) -> float:
        """Stops the workers if one has failed. Returns when to look again."""
        failures = self.failures()
        if self.halt is not None or not failures:
            return math.inf
        deadline = self._first_failure_at + WAIT_FOR_FIRST_CAUSE
        cause_may_follow = failures[0].secondary and len(failures) < self.generation.world_size
        if cause_may_follow and now < deadline:
            return deadline
        # It names no rank: a slower node may yet report an earlier failure.
        self.order_halt(Halt("a worker failed", Urgency.BROKEN, blameless=False), now)
        self._reconsider_blame(now)
        return math.inf

    def _grant_restart(self, now: float) -> None:
        """Restarts for free, unless the request is only an answer to another rank's failure."""
        first = self.failures()[0]
        if first.asks_restart:
            reason = f"rank {first.rank} on {first.node} asked for a restart"
            self.order_halt(Halt(reason, Urgency.BROKEN, blameless=True), now)

    def _reconsider_blame(self, now: float) -> bool:
        """Blames a finished member's departure for the failures, if it explains them."""
        if self._possible_cause is None or self.halt is None:
            return False
        if self._store_is_gone or all(failure.secondary for failure in self.failures()):
            return self.order_halt(self._possible_cause, now)
        return False

    def over_at(self, has_voters: bool) -> float:
        """Returns when the next generation may start.

        Blame waits for every member, since a survivor's crash often arrives before its cause.
        And a silent member may still be training, unless a peer that it needs has stopped. Where
        members vote on the next generation, that cannot start before one has.
        """
        if self.halt is None or len(self.stopped | self.gone) < self.generation.nodes:
            return math.inf
        if self.silent_since is None or self.some_stopped or has_voters:
            return -math.inf
        # Even if a member's connection closed: what cut the others off may have reset it.
        return self.silent_since + self.spec.unattended_limit + self.spec.heartbeat_timeout

    def pause_until(self, now: float) -> Pause | None:
        """Returns how the time since the halt was spent."""
        if self.halt is None:
            return None
        # If an earlier coordinator has settled it, we know only the time since we took over.
        settled_at = self.halted_at if self.settled_at is None else self.settled_at
        return Pause(stopping=settled_at - self.halted_at, forming=now - settled_at)

    # Failures

    def failures(self) -> list[Failure]:
        """Returns every worker's failure, the likeliest first cause first."""
        failures = [failure for of_node in self._failures.values() for failure in of_node]
        return sorted(failures, key=Failure.order)

    def sole_culprit(self) -> str:
        """Returns the id of the only node whose failure is not a broken connection, or ""."""
        causes = [
            group_rank
            for group_rank, failures in self._failures.items()
            if not all(failure.secondary for failure in failures)
        ]
        for node_id, assignment in self.assignments.items():
            if causes == [assignment.group_rank]:
                return node_id
        return ""

    def faulty_nodes(self) -> dict[str, Failure]:
        """Returns the failure of each connected member that has a `NodeFault`, by node id."""
        faulty = {}
        for node_id, assignment in self.assignments.items():
            failures = self._failures.get(assignment.group_rank)
            if failures and failures[0].node_fault:
                faulty[node_id] = failures[0]
        return faulty

    def failure_event(self) -> JobEvent | None:
        """Returns the event that names the first cause, if a worker has failed."""
        failures = self.failures()
        if not failures:
            return None
        first, *followers = failures
        ranks = sorted(failure.rank for failure in followers)
        return JobEvent(
            id=f"{self.generation.ticket}/failure",
            kind=JobEventKind.FAILURE,
            reason=f"rank {first.rank} on {first.node} {describe_exit(first)}",
            loud=True,
            node=first.node,
            generation=self.generation,
            failure=first,
            followers=name_ranks(ranks) if ranks else "",
        )


def describe_exit(failure: Failure) -> str:
    """Says how a worker ended, as in `exited with code 1`."""
    if failure.hang:
        return failure.hang
    if failure.out_of_memory:
        return "was killed by the kernel: out of memory (SIGKILL)"
    return describe_exit_code(failure.exit_code)
