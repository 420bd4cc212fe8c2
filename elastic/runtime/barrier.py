"""Waits for other ranks through the store, where a script may do something on only one rank.

A collective would not serve: one that some ranks never join cannot be taken back.
"""

import itertools
import logging
from collections.abc import Callable, Sequence

from elastic.checkpoint.sync import DEFAULT_TIMEOUT
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.errors import TrainingError
from elastic.runtime.data.sampler import ceil_div, derive_seed
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

# The ranks have just left the same backward pass, so they are seldom more than moments apart.
DEADLINE_SECONDS = 20.0
_FIRST_DELAY = 0.0001

# Ranks broadcast in the same order, so this names a call alike on all.
_broadcast_numbers = itertools.count()


def wait_for_ranks(
    mesh: JobMesh,
    ranks: Sequence[int],
    *,
    purpose: str,
    problem: str,
    seconds: float | None = None,
    on_delay: Callable[[], None] = lambda: None,
) -> None:
    """Returns once all those ranks have come for that purpose, or raises `problem`.

    If `seconds` are more than the usual deadline, `on_delay` is called when that has passed.
    """
    if len(ranks) == 1:
        return
    store = mesh.backend.store
    key = f"barrier/{purpose}/{derive_seed(0, *ranks)}"
    arrivals = store.add(key, 1)
    # The count runs on from one use to the next.
    complete = ceil_div(arrivals, len(ranks)) * len(ranks)
    if arrivals == complete:
        return

    def have_all_come() -> bool:
        return store.add(key, 0) >= complete

    seconds = seconds or DEADLINE_SECONDS
    if poll(have_all_come, pollers=len(ranks), seconds=min(seconds, DEADLINE_SECONDS)):
        return
    if seconds > DEADLINE_SECONDS:
        on_delay()
        if poll(have_all_come, pollers=len(ranks), seconds=seconds - DEADLINE_SECONDS):
            return
    log.debug("not all of %d ranks have come for %s in %g s", len(ranks), purpose, seconds)
    store.add(key, -1)
    raise TrainingError(problem)


def broadcast_text(mesh: JobMesh, own: str, purpose: str) -> str:
    """Returns rank 0's `own`. Every rank calls it, and rank 0 waits for nobody.

    `purpose` completes "rank 0 has not ...", for the error at the deadline.
    """
    world_size = mesh.sizes.world_size
    if world_size == 1:
        return own
    store = mesh.backend.store
    key = f"from-rank-0/{next(_broadcast_numbers)}"
    if mesh.rank == 0:
        store.set(key, own)
        return own
    if not wait_until(lambda: store.check([key]), DEFAULT_TIMEOUT, Backoff(pollers=world_size)):
        raise TimeoutError(f"rank 0 has not {purpose} in {DEFAULT_TIMEOUT:g} s.")
    return store.get(key).decode()


def poll(condition: Callable[[], bool], *, pollers: int, seconds: float | None = None) -> bool:
    """Waits for a condition on the store that `pollers` ranks poll, and returns whether it came."""
    timeout = DEADLINE_SECONDS if seconds is None else seconds
    return wait_until(condition, timeout, Backoff(_FIRST_DELAY, growth=2, pollers=pollers))
