"""Passing a short text from rank 0 to the other ranks, through the store."""

import itertools
import time

from elastic.checkpoint.sync import DEFAULT_TIMEOUT
from elastic.concurrency import backoff
from elastic.runtime.job_mesh import JobMesh

# Ranks call in the same order, so this names a call alike on all.
_CALL_NUMBERS = itertools.count()


def text_of_rank_0(mesh: JobMesh, own: str, purpose: str) -> str:
    """Returns rank 0's `own`. Every rank calls it, and rank 0 waits for nobody."""
    if mesh.sizes.world_size == 1:
        return own
    store = mesh.backend.store
    key = f"from-rank-0/{next(_CALL_NUMBERS)}"
    if mesh.rank == 0:
        store.set(key, own)
        return own
    deadline = time.monotonic() + DEFAULT_TIMEOUT
    while not store.check([key]):
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank 0 has not {purpose} in {DEFAULT_TIMEOUT:g} s.")
        backoff.pause(0.01, mesh.sizes.world_size)
    text: str = store.get(key).decode()
    return text
