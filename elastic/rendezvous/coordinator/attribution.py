"""What a generation's end costs the job: a restart, a node, a size, or its life."""

from collections.abc import Callable
from dataclasses import replace

from elastic.rendezvous.coordinator import size_trial
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.protocol.messages import (
    JobEvent,
    JobEventKind,
    JobState,
    Outcome,
    Quarantine,
    QuarantineEntry,
)

# The record that holds them goes to every node.
MOST_SET_ASIDE = 64


def settle(
    record: JobState, attendance: GenerationState, can_do_without: Callable[[str], bool]
) -> tuple[JobState, list[JobEvent]]:
    spec = attendance.spec
    halt = attendance.halt
    assert halt is not None
    healthy = record.healthy_seconds + attendance.halted_at - attendance.started
    sizes = size_trial.conclude(record, attendance)
    record = replace(record, halt=halt, settled=True, healthy_seconds=healthy, sizes=sizes)
    set_aside = record.suspects.set_aside
    if healthy >= spec.healthy_period:
        record = replace(record, restarts_spent=0, suspects=Quarantine(set_aside=set_aside))
    if halt.blameless or (failure := attendance.failure_notice()) is None:
        return record, []

    record = replace(record, halt=replace(halt, reason=failure.reason), healthy_seconds=0.0)
    if size_trial.counts_against_size(record, attendance):
        record, notices = size_trial.count_failure(record, attendance)
        return record, [failure, *notices]
    if record.restarts_spent >= spec.max_restarts or (failure.failure and failure.failure.lasting):
        return replace(record, outcome=Outcome.FAILED), [failure]
    if sizes.trial_workers:
        record = replace(record, sizes=replace(sizes, trial_restarts=sizes.trial_restarts + 1))
    # A bad node, unlike a bad script, fails again and again while no other does.
    culprit = attendance.sole_culprit()
    earlier = record.suspects.strikes if culprit == record.suspects.node_id else 0
    after = Quarantine(culprit, earlier + 1 if culprit else 0, set_aside)
    record = replace(record, restarts_spent=record.restarts_spent + 1, suspects=after)
    if not (culprit and 0 < spec.set_aside_after <= after.strikes and can_do_without(culprit)):
        return record, [failure]

    ticket = attendance.generation.ticket
    times = "once" if after.strikes == 1 else f"{after.strikes} times in a row"
    reason = f"it failed {times} while no other node did; last, {failure.reason}"
    text = f"{failure.node} is set aside: {reason}"
    notice = JobEvent(f"{ticket}/set-aside", JobEventKind.SET_ASIDE, text, True, failure.node)
    set_aside = (*set_aside, QuarantineEntry(culprit, reason, ticket))[-MOST_SET_ASIDE:]
    return replace(record, suspects=Quarantine(set_aside=set_aside)), [failure, notice]
