"""Gives up a size on which the job fails before it has trained.

Every size but the healthy one is on trial until the job has trained on it. Failures there count
against the size, and not against `--max-restarts` or a node. Later generations avoid what is given
up. A failure may have any cause, so it takes as many as would end a job on its healthy size.
"""

import logging
import math
import signal
from dataclasses import replace

from elastic.formatting import count, printable
from elastic.rendezvous.coordinator.generation import GenerationState, describe_exit
from elastic.rendezvous.protocol.messages import (
    FailedSize,
    Failure,
    Generation,
    JobEvent,
    JobEventKind,
    JobState,
    Quarantine,
    SizeHistory,
)

_log = logging.getLogger(__name__)

# An optimizer allocates its state in the first step, so it is the second that runs out of memory.
STEPS_TO_PASS = 2
# One failure may be bad luck. The most is what the default --max-restarts comes to.
LEAST_FAILURES_TO_GIVE_UP = 2
MOST_FAILURES_TO_GIVE_UP = 4
# In seconds, from giving up the last size to trying them again.
RETRY_DELAY = 60.0
# The record is told how much of that has passed in steps of so many seconds.
RETRY_WAIT_STEP = 10
# After this many in a row, the sizes just below the one that has failed are not tried one by one.
SIZES_TRIED_SINGLY = 3
# The record that holds these goes to every node.
MOST_GIVEN_UP = 16
MOST_TRAINED = 16
MOST_SUSPECTS = 8
LONGEST_ERROR = 200

_STOP_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def is_on_trial(sizes: SizeHistory, generation: Generation) -> bool:
    """Tells whether the generation has another size than the last on which the job trained."""
    return sizes.healthy_workers not in (0, generation.world_size)


def passes_at(record: JobState, state: GenerationState) -> float:
    """Returns when the generation counts as having trained, or infinity if that changes nothing."""
    sizes = record.sizes
    if not (is_on_trial(sizes, state.generation) or sizes.given_up_in_a_row):
        return math.inf
    steps = state.training.steps
    if steps is None and record.tally is None:
        # A script without `job.steps` shows nothing but that it stays alive.
        return state.started + state.spec.healthy_period
    return -math.inf if (steps or 0) >= STEPS_TO_PASS else math.inf


def mark_healthy(sizes: SizeHistory, generation: Generation) -> SizeHistory:
    """Makes the generation's size the healthy one, and allows again those that trained before."""
    workers = generation.world_size
    _log.debug("the job has trained on %d workers", workers)
    given_up = [
        failed
        for failed in sizes.given_up
        if not any(failed.covers(size) for size in (workers, *sizes.trained_workers))
    ]
    # A size has to train again to earn a further trial, or the job would swing between two.
    trained = [
        size
        for size in sizes.trained_workers
        if size != workers and not any(failed.covers(size) for failed in sizes.given_up)
    ]
    return SizeHistory(
        healthy_nodes=generation.nodes,
        healthy_workers=workers,
        given_up=tuple(given_up),
        trained_workers=(*trained, workers)[-MOST_TRAINED:],
    )


def forget_failures(sizes: SizeHistory) -> SizeHistory:
    """Returns the history without its trial, and without the sizes that were given up."""
    return SizeHistory(
        healthy_nodes=sizes.healthy_nodes,
        healthy_workers=sizes.healthy_workers,
        last_workers=sizes.last_workers,
        trained_workers=sizes.trained_workers,
    )


def retry_at(sizes: SizeHistory, state: GenerationState) -> float:
    """Returns when a job with no size left tries them again: an outage may have made them fail."""
    failures = sizes.given_up_in_a_row * MOST_FAILURES_TO_GIVE_UP
    if sizes.given_up and 0 < failures <= state.spec.max_restarts:
        return state.halted_at + RETRY_DELAY
    return math.inf


def conclude(record: JobState, state: GenerationState) -> SizeHistory:
    """Returns the history once the generation has stopped, before any failure of it is counted."""
    sizes = record.sizes
    generation = state.generation
    workers = generation.world_size
    if not sizes.healthy_workers or passes_at(record, state) <= state.halted_at:
        return mark_healthy(sizes, generation)
    if state.halt and state.halt.blameless:
        sizes = replace(sizes, last_workers=workers)
    trial_workers = workers if is_on_trial(sizes, generation) else 0
    if trial_workers == sizes.trial_workers:
        return sizes
    return replace(sizes, trial_workers=trial_workers, trial_failures=0, trial_restarts=0)


def counts_against_size(record: JobState, state: GenerationState) -> bool:
    """Tells whether the generation's failure counts against its size, or is an ordinary one."""
    sizes = record.sizes
    failures = state.failures()
    if not sizes.trial_workers:
        return False
    if any(failure.state_lost for failure in failures):
        # After a loss it is gone. After a join it may only be out of the newcomer's reach.
        return sizes.trial_workers > sizes.healthy_workers
    # A kill says nothing about the size, but may be for want of memory and must not end the job.
    can_restart = record.restarts_spent < state.spec.max_restarts
    return not (_was_killed(failures[0]) and can_restart)


def count_failure(record: JobState, state: GenerationState) -> tuple[JobState, list[JobEvent]]:
    """Counts a failure against the size on trial, which is tried once more or given up."""
    sizes = record.sizes
    generation = state.generation
    failure = state.failures()[0]
    failures = sizes.trial_failures + sizes.trial_restarts + 1
    limit = max(state.spec.max_restarts + 1, LEAST_FAILURES_TO_GIVE_UP)
    if not failure.lasting and failures < min(limit, MOST_FAILURES_TO_GIVE_UP):
        return replace(record, sizes=replace(sizes, trial_failures=sizes.trial_failures + 1)), []

    workers = generation.world_size
    size = _describe_size(generation.nodes, workers)
    reason = f"the script fails on {size} ({_summarize(failure)})"
    _log.debug("giving up a size: %s", reason)
    in_a_row = sizes.given_up_in_a_row + 1
    failed = FailedSize(
        min_workers=workers, max_workers=workers, suspects=_suspects(state), reason=reason
    )
    if sizes.given_up and in_a_row >= SIZES_TRIED_SINGLY:
        # Other nodes get no further try, unless it has been the same ones each time.
        suspects = failed.suspects if failed.suspects == sizes.given_up[-1].suspects else ()
        min_workers = _likely_size_below(sizes, workers) + 1
        failed = replace(failed, min_workers=min_workers, suspects=suspects)
    after = replace(
        forget_failures(sizes),
        given_up=(*sizes.given_up, failed)[-MOST_GIVEN_UP:],
        given_up_in_a_row=in_a_row,
    )
    record = replace(
        record,
        sizes=after,
        restarts_spent=max(record.restarts_spent - sizes.trial_restarts, 0),
        suspects=Quarantine(set_aside=record.suspects.set_aside),
    )
    # Any other failure has been shown in full already.
    error = failure.traceback if failure.lasting else _summarize(failure)
    text = (
        f"the job gives up running on {size}, where it failed before it had trained. It goes on "
        f"with other nodes or waits for them, and spends no restart. The error was:\n{error}"
    )
    event = JobEvent(
        id=f"{generation.ticket}/size-given-up",
        kind=JobEventKind.SIZE_GIVEN_UP,
        reason=text,
        loud=True,
        generation=generation,
    )
    return record, [event]


def _was_killed(failure: Failure) -> bool:
    return -failure.exit_code in _STOP_SIGNALS and not (failure.out_of_memory or failure.hang)


def _suspects(state: GenerationState) -> tuple[str, ...]:
    """Returns the nodes that may be broken, if the fault is not the size's."""
    newcomers = tuple(node_id for node_id, ranks in state.assignments.items() if ranks.newcomer)
    culprit = state.sole_culprit()
    # All ranks raise a lasting error together, so it is chance which of them is heard.
    if culprit in newcomers or (culprit and not state.failures()[0].lasting):
        return (culprit,)
    return newcomers if len(newcomers) <= MOST_SUSPECTS else ()


def _likely_size_below(sizes: SizeHistory, workers: int) -> int:
    """Guesses the next smaller size that works: a divisor of one that did, or else half."""
    # A batch that one world size divides is divided by its divisors too.
    good = [size for size in (sizes.healthy_workers, sizes.last_workers) if size]
    half = workers // 2
    smaller = range(workers - 1, half, -1)
    return next((size for size in smaller if any(known % size == 0 for known in good)), half)


def _describe_size(nodes: int, workers: int) -> str:
    text = count(nodes, "node")
    return text if nodes == workers else f"{text} with {count(workers, 'worker')}"


def _summarize(failure: Failure) -> str:
    error = "" if failure.hang else failure.headline()
    return printable(error or f"rank {failure.rank} {describe_exit(failure)}")[:LONGEST_ERROR]
