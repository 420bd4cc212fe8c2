"""Decides what the end of a generation costs: a restart, a node, a size, or the job."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace

from elastic.formatting import listed, printable, shorten
from elastic.rendezvous.coordinator import size_trial
from elastic.rendezvous.coordinator.generation import GenerationState
from elastic.rendezvous.protocol.messages import (
    Failure,
    JobEvent,
    JobEventKind,
    JobState,
    NodeFault,
    Outcome,
    Quarantine,
    QuarantineEntry,
)

_log = logging.getLogger(__name__)

# The record that holds them goes to every node.
MOST_SET_ASIDE = 64
_LONGEST_REASON = 800


def attribute_failure(
    record: JobState, ended: GenerationState, can_do_without: Callable[[Collection[str]], bool]
) -> tuple[JobState, list[JobEvent]]:
    """Returns the record after a generation that has stopped everywhere, and events to publish.

    `can_do_without` tells whether the job could go on without the nodes that have these ids.
    """
    spec = ended.spec
    halt = ended.halt
    assert halt is not None
    faulty = ended.faulty_nodes()
    if faulty and (can_do_without(faulty) or _may_be_replaced(record, ended, len(faulty))):
        return _set_aside_faulty(record, ended, faulty)

    healthy_seconds = record.healthy_seconds + ended.halted_at - ended.started
    sizes = size_trial.conclude(record, ended)
    record = replace(record, halt=halt, settled=True, healthy_seconds=healthy_seconds, sizes=sizes)
    if healthy_seconds >= spec.healthy_period:
        no_strikes = Quarantine(set_aside=record.suspects.set_aside)
        record = replace(record, restarts_spent=0, suspects=no_strikes)
    failure_event = None if halt.blameless else ended.failure_event()
    if failure_event is None:
        return record, []

    record = replace(record, halt=replace(halt, reason=failure_event.reason), healthy_seconds=0.0)
    if size_trial.counts_against_size(record, ended):
        _log.debug("counted against the size: %s", failure_event.reason)
        record, events = size_trial.count_failure(record, ended)
        return record, [failure_event, *events]
    first = ended.failures()[0]
    # A device may have been busy, or being reset, and the job has no other to turn to.
    is_hopeless = first.lasting and first.node_fault is not NodeFault.DEVICE
    if record.restarts_spent >= spec.max_restarts or is_hopeless:
        _log.debug("the job fails: %s", failure_event.reason)
        return replace(record, outcome=Outcome.FAILED), [failure_event]

    _log.debug("a restart is spent: %s", failure_event.reason)
    if sizes.trial_workers:
        sizes = replace(sizes, trial_restarts=sizes.trial_restarts + 1)
    quarantine = _add_strike(record.suspects, ended.sole_culprit())
    record = replace(
        record, restarts_spent=record.restarts_spent + 1, sizes=sizes, suspects=quarantine
    )
    has_struck_out = quarantine.node_id and 0 < spec.set_aside_after <= quarantine.strikes
    if not (has_struck_out and can_do_without([quarantine.node_id])):
        return record, [failure_event]
    quarantine, event = _set_aside(quarantine, failure_event, ended.generation.ticket)
    return replace(record, suspects=quarantine), [failure_event, event]


def _may_be_replaced(record: JobState, ended: GenerationState, faulty: int) -> bool:
    """Tells whether to wait for other nodes in place of that many, as if those had been lost."""
    spec = ended.spec
    has_run = record.has_snapshot or record.sizes.healthy_workers > 0
    if has_run:
        return spec.max_nodes > 1
    # There is nothing to lose yet, so a mistake in the launch should end it at once.
    return spec.min_nodes < spec.max_nodes and faulty < ended.generation.nodes


def _set_aside_faulty(
    record: JobState, ended: GenerationState, faulty: dict[str, Failure]
) -> tuple[JobState, list[JobEvent]]:
    """Sets aside the nodes that have a fault. It says nothing of the script, or of the size."""
    ticket = ended.generation.ticket
    entries = list(record.suspects.set_aside)
    events = []
    for node_id, failure in faulty.items():
        reason = shorten(printable(failure.traceback), _LONGEST_REASON)
        entries.append(QuarantineEntry(node_id, reason, ticket, failure.node_fault))
        events.append(_set_aside_event(f"{ticket}/set-aside/{failure.rank}", failure.node, reason))

    halt = ended.halt
    failure_event = ended.failure_event()
    assert halt is not None and failure_event is not None
    names = listed([failure.node for failure in faulty.values()])
    record = replace(
        record,
        halt=replace(halt, reason=f"{names} cannot train", blameless=True),
        settled=True,
        suspects=replace(record.suspects, set_aside=tuple(entries[-MOST_SET_ASIDE:])),
    )
    return record, [failure_event, *events]


def _add_strike(quarantine: Quarantine, culprit: str) -> Quarantine:
    """Counts failures in a row. A bad node, unlike a bad script, fails while no other does."""
    if not culprit:
        strikes = 0
    elif culprit == quarantine.node_id:
        strikes = quarantine.strikes + 1
    else:
        strikes = 1
    return replace(quarantine, node_id=culprit, strikes=strikes)


def _set_aside(
    quarantine: Quarantine, failure: JobEvent, ticket: str
) -> tuple[Quarantine, JobEvent]:
    """Sets aside the node that has the strikes."""
    times = "once" if quarantine.strikes == 1 else f"{quarantine.strikes} times in a row"
    reason = f"it failed {times} while no other node did; last, {failure.reason}"
    entries = (*quarantine.set_aside, QuarantineEntry(quarantine.node_id, reason, ticket))
    event = _set_aside_event(f"{ticket}/set-aside", failure.node, reason)
    return Quarantine(set_aside=entries[-MOST_SET_ASIDE:]), event


def _set_aside_event(event_id: str, node: str, reason: str) -> JobEvent:
    text = f"{node} is set aside: {reason}"
    _log.debug("%s", text)
    return JobEvent(id=event_id, kind=JobEventKind.SET_ASIDE, reason=text, loud=True, node=node)
