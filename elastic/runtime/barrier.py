"""Waits with a short deadline, for something that a script may do on only one rank."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from elastic.concurrency import backoff
from elastic.errors import TrainingError
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.job_mesh import JobMesh

# The ranks have just left the same backward pass, so they are seldom more than moments apart.
DEADLINE_SECONDS = 20.0
_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.05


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

    It counts in the store, since a collective that some ranks never join cannot be taken back.
    """
    if len(ranks) == 1:
        return
    store = mesh.backend.store
    key = f"barrier/{purpose}/{derive_seed(0, *ranks)}"
    arrivals = store.add(key, 1)
    # The count runs on from one use to the next.
    complete = -(-arrivals // len(ranks)) * len(ranks)
    seconds = seconds or DEADLINE_SECONDS
    wait = partial(poll, lambda: store.add(key, 0) >= complete, pollers=len(ranks))
    if arrivals == complete or wait(seconds=min(seconds, DEADLINE_SECONDS)):
        return
    if seconds > DEADLINE_SECONDS:
        on_delay()
        if wait(seconds=seconds - DEADLINE_SECONDS):
            return
    store.add(key, -1)
    raise TrainingError(problem)


def poll(condition: Callable[[], bool], *, pollers: int, seconds: float | None = None) -> bool:
    """Returns whether a condition on the store has come true in time."""
    deadline = time.monotonic() + (DEADLINE_SECONDS if seconds is None else seconds)
    pause = _SHORTEST_PAUSE
    while not condition():
        if time.monotonic() >= deadline:
            return False
        backoff.pause(pause, pollers)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True
