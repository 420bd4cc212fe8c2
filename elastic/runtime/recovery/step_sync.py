"""The ranks' communication for a sync between two steps."""

import numpy as np

from elastic.collectives.group import Group
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.errors import TrainingError
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.decisions.actions import StepSyncFlags

# In seconds: how long the ranks that have called `step.save()` wait for the others.
_REQUEST_TIMEOUT = 2.0
_POLL_INTERVAL = 0.002
# Added to the count of ranks that have come. It is more than any number of ranks.
_GAVE_UP = 1 << 24


def all_reduce(flags: StepSyncFlags, group: Group) -> StepSyncFlags:
    """Returns the maximum of each flag over all ranks."""
    if group.size == 1:
        return flags
    array = np.array(flags, np.float64)
    group.all_reduce(array, "max")
    return StepSyncFlags(*array.tolist())


def have_all_asked(context: RecoveryContext, *, loop: int, step: int) -> bool:
    """Returns whether all ranks want a sync after that step. All that ask get the same answer.

    The checkpoint of `step.save()` is of that very step, and most quick steps have no sync. A
    collective would hang if only some ranks came, so they count themselves in the job's store.
    The last to come gives the verdict, or the first to give up.
    """
    if context.size == 1:
        return True
    store = context.store
    counter = f"save/{context.generation}/{loop}/{step}"
    verdict = f"{counter}/verdict"
    backoff = Backoff(_POLL_INTERVAL, _POLL_INTERVAL, pollers=context.size)

    def has_verdict() -> bool:
        return bool(store.check([verdict]))

    if store.add(counter, 1) == context.size:
        store.set(verdict, "yes")
    if not wait_until(has_verdict, _REQUEST_TIMEOUT, backoff):
        if store.add(counter, _GAVE_UP) < _GAVE_UP + context.size:
            store.set(verdict, "no")
        if not wait_until(has_verdict, context.timeout, backoff):
            raise TrainingError("step.save() got no answer from the other ranks.")
    return bool(store.get(verdict) == b"yes")
