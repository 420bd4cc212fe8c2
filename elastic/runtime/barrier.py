"""A barrier with a short deadline, ahead of a collective that a script may start on one rank."""

import time
from collections.abc import Sequence

from elastic import polling
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import derived

# The ranks have just left the same backward pass, so they are seldom more than moments apart.
DEADLINE_SECONDS = 20.0
_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.05


def wait_for_ranks(mesh: JobMesh, ranks: Sequence[int], *, purpose: str, problem: str) -> None:
    """Returns once all those ranks have come for that purpose, or raises `problem`.

    It counts in the store, since a collective that some ranks never join cannot be taken back.
    """
    if len(ranks) == 1:
        return
    store = mesh.trainer.store
    key = f"barrier/{purpose}/{derived(0, *ranks)}"
    arrivals = store.add(key, 1)
    # The count runs on from one use to the next.
    complete = -(-arrivals // len(ranks)) * len(ranks)
    deadline = time.monotonic() + DEADLINE_SECONDS
    pause = _SHORTEST_PAUSE
    while arrivals < complete:
        if time.monotonic() > deadline:
            store.add(key, -1)
            raise TrainingError(problem)
        polling.pause(pause, len(ranks))
        pause = min(2 * pause, _LONGEST_PAUSE)
        arrivals = store.add(key, 0)
