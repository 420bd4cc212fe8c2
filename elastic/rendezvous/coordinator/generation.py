"""One generation from start to end: who is still in it, and what stopped it."""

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

# A broken connection has a cause elsewhere. Stopping that rank at once could destroy the evidence.
WAIT_FOR_FIRST_CAUSE = 1.0


class GenerationState:
    def __init__(self, spec: JobSpec, generation: Generation, now: float) -> None:
        self.spec = spec
        self.generation = generation
        self.started = now
        self.training = TrainingMonitor(generation)
        # The members that are connected, by node id. The sets below hold group ranks.
        self.seats: dict[str, NodeAssignment] = {}
        self.unheard: set[int] = set()
        self.finished: set[int] = set()
        self.stopped: set[int] = set()
        self.gone: set[int] = set()
        self.host_seat: int | None = None
        self.departures = 0
        self.finishing = False
        self.halt: Halt | None = None
        self.halted_at = math.inf
        self.settled_at: float | None = None
        self.silent_since: float | None = None
        self._excuse: Halt | None = None
        self._store_is_gone = False
        self._seen_stopping = False
        self._failures: dict[int, tuple[Failure, ...]] = {}
        self._first_failure_at = math.inf
        self._ports: dict[int, str] = {}
        self._all_ports = ""

    @classmethod
    def resume(cls, spec: JobSpec, record: JobState, generation: Generation, now: float) -> Self:
        """Pick up a generation from an earlier coordinator. Members fill in the rest."""
        attendance = cls(spec, generation, now)
        attendance.gone = set(record.gone_seats)
        attendance.finished = set(record.finished_seats)
        attendance.finishing = bool(record.finished_seats)
        attendance.unheard = set(range(generation.nodes)) - attendance.gone
        attendance.silent_since = now if record.gone_seats else None
        attendance._seen_stopping = record.some_stopped
        if record.halt:
            attendance.order_halt(record.halt, now)
        return attendance

    def summary(self) -> dict[str, object]:
        """This generation's fields of the record."""
        seats = range(self.generation.nodes)
        last = None
        if len(self.finished) == len(seats) - 1:
            last = next(seat for seat in seats if seat not in self.finished)
        return {
            "halt": self.halt,
            "gone_seats": tuple(sorted(self.gone)),
            "finished_seats": tuple(sorted(self.finished & {*self.gone, self.host_seat})),
            "some_stopped": self.some_stopped,
            "last_unfinished_seat": last,
        }

    def claim(self, node_id: str, seat: NodeAssignment) -> None:
        if seat.group_rank in self.unheard:
            self.unheard.remove(seat.group_rank)
            self.seats[node_id] = seat

    def note_ports(self, promise: ProposalAck | None, workers: int) -> None:
        if promise and promise.first_port and promise.ticket == self.generation.ticket:
            self._ports[promise.assignment.group_rank] = ports.entry(promise, workers)

    def ports_for(self, status: Status) -> str:
        promise = status.ack
        work = status.worker_group
        ticket = self.generation.ticket
        asks = promise and promise.first_port and promise.ticket == ticket
        if not asks or (work and work.ticket == ticket) or self.unheard or self.halt:
            return ""
        self._all_ports = self._all_ports or " ".join(self._ports.values())
        return self._all_ports

    @property
    def some_stopped(self) -> bool:
        return self._seen_stopping

    @property
    def succeeded(self) -> bool:
        return len(self.finished) == self.generation.nodes

    @property
    def deserted(self) -> bool:
        return len(self.gone) == self.generation.nodes

    def order_halt(self, halt: Halt, now: float) -> bool:
        """Returns whether this is now the reason why the workers stop."""
        if self.halt is None:
            self.halted_at = now
            self.halt = halt
            return True
        if halt.blameless and not self.halt.blameless:
            # The failures that we saw first were its effect.
            self.halt = replace(halt, urgency=self.halt.urgency)
            return True
        if halt.urgency is Urgency.BROKEN:
            # Nobody should go on waiting for a step to finish.
            self.halt = replace(self.halt, urgency=halt.urgency)
        return False

    def report(self, name: str, work: WorkerGroupStatus, now: float) -> None:
        """Take in a member's state, or a former member's word that it has stopped."""
        seat = work.assignment.group_rank
        if work.stopped:
            self.stopped.add(seat)
            self._seen_stopping = True
        if seat in self.gone:
            return
        self.finishing |= work.progress is not ExitProgress.RUNNING
        if work.progress is ExitProgress.ALL_SUCCEEDED:
            self.finished.add(seat)
        if work.failures:
            self._failures[seat] = work.failures
            self._first_failure_at = min(self._first_failure_at, now)
            if any(failure.asks_restart for failure in work.failures):
                self._grant_restart(now)
        elif work.stopped and self.halt is None and seat not in self.finished:
            reason = f"{name} stopped its workers while the coordinator was away"
            self.order_halt(Halt(reason, Urgency.BROKEN, blameless=True), now)

    def depart(self, seat: int, reason: str, urgency: Urgency, now: float) -> bool:
        """A member is going or gone. Returns as `order_halt` does."""
        if seat not in self.finished:
            return self.order_halt(Halt(reason, urgency, blameless=True), now)
        # Its workers may have exited 0 only because they were preempted, which breaks their peers.
        self._excuse = self._excuse or Halt(reason, Urgency.BROKEN, blameless=True)
        # The store went with it, which may break a slower node in any way.
        self._store_is_gone |= seat == 0
        return self._reconsider_blame(now)

    def _grant_restart(self, now: float) -> None:
        """Unless the request is only its answer to another rank's failure."""
        if (first := self.failures()[0]).asks_restart:
            reason = f"rank {first.rank} on {first.node} asked for a restart"
            self.order_halt(Halt(reason, Urgency.BROKEN, blameless=True), now)

    def _reconsider_blame(self, now: float) -> bool:
        if self._excuse is None or self.halt is None:
            return False
        if self._store_is_gone or all(failure.secondary for failure in self.failures()):
            return self.order_halt(self._excuse, now)
        return False

    def vacate(self, seat: int, silently: bool, now: float) -> None:
        self.unheard.discard(seat)
        self.gone.add(seat)
        if silently:
            self.silent_since = now

    def bury(self, seat: int, now: float) -> None:
        """Its launcher is known to be dead, and its workers with it."""
        self.vacate(seat, silently=False, now=now)
        self._seen_stopping = True

    def halt_on_failure(self, now: float) -> float:
        """Stop the workers if one has failed. Returns when to look again."""
        failures = self.failures()
        if self.halt is not None or not failures:
            return math.inf
        first = failures[0]
        patience = self._first_failure_at + WAIT_FOR_FIRST_CAUSE
        if first.secondary and now < patience and len(failures) < self.generation.world_size:
            return patience
        # It names no rank: a slower node may yet report an earlier failure.
        reason = "a worker failed"
        self.order_halt(Halt(reason, Urgency.BROKEN, blameless=False), now)
        self._reconsider_blame(now)
        return math.inf

    def over_at(self) -> float:
        """When the next generation may start.

        Blame waits for every member, since a survivor's crash often arrives before its cause.
        And a silent member may still be training, unless a peer that it needs has stopped.
        """
        if self.halt is None or len(self.stopped | self.gone) < self.generation.nodes:
            return math.inf
        if self.silent_since is None or self._seen_stopping:
            return -math.inf
        # Even if a member's connection closed: what cut the others off may have reset it.
        return self.silent_since + self.spec.unattended_limit + self.spec.heartbeat_timeout

    def pause_until(self, now: float) -> Pause | None:
        if self.halt is None:
            return None
        # If an earlier coordinator has settled it, we know only the time since we took over.
        settled = self.halted_at if self.settled_at is None else self.settled_at
        return Pause(settled - self.halted_at, now - settled)

    def failures(self) -> list[Failure]:
        """The first cause first."""
        every = [failure for failures in self._failures.values() for failure in failures]
        return sorted(every, key=Failure.order)

    def sole_culprit(self) -> str:
        """The id of the one node whose failure is not a broken connection, if just one has such."""
        causes = [
            seat for seat, found in self._failures.items() if any(not f.secondary for f in found)
        ]
        return next((node for node, seat in self.seats.items() if [seat.group_rank] == causes), "")

    def failure_notice(self) -> JobEvent | None:
        if not (failures := self.failures()):
            return None
        first = failures[0]
        ranks = sorted(failure.rank for failure in failures[1:])
        return JobEvent(
            f"{self.generation.ticket}/failure",
            JobEventKind.FAILURE,
            f"rank {first.rank} on {first.node} {describe_exit(first)}",
            loud=True,
            node=first.node,
            generation=self.generation,
            failure=first,
            followers=name_ranks(ranks) if ranks else "",
        )


def describe_exit(failure: Failure) -> str:
    if failure.hang:
        return failure.hang
    if failure.out_of_memory:
        return "was killed by the kernel: out of memory (SIGKILL)"
    return describe_exit_code(failure.exit_code)
