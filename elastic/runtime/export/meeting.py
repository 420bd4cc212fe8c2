"""Waiting for all ranks at a call that a script may have put under `if rank == 0`."""

import logging
import time

from elastic.checkpoint.ranks import Ranks
from elastic.checkpoint.store_ranks import StoreRanks
from elastic.runtime.export import rescue
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.pulse import this_pulse

log = logging.getLogger("elastic")

NOTICE_SECONDS = 10.0


def meet(mesh: JobMesh, call: str, message: bytes, patience: float) -> tuple[Ranks, list[bytes]]:
    """Waits for all ranks to make that call. Returns them, and each one's message.

    Raises `AbsentError` after `patience` seconds, or as soon as a rank is at the script's end.
    """
    notice_at: float | None = time.monotonic() + NOTICE_SECONDS

    def gives_up() -> bool:
        nonlocal notice_at
        if notice_at is not None and time.monotonic() > notice_at:
            notice_at = None
            log.warning("rank %d is waiting in %s, which every rank must call", mesh.rank, call)
        return rescue.is_a_rank_exiting()

    size = mesh.sizes.world_size
    ranks = StoreRanks(mesh.trainer.store, mesh.rank, size, name=call, gives_up=gives_up)
    with this_pulse().phase(f"waiting for all ranks to call {call}", None):
        messages = ranks.all_gather(message, patience)
    notice_at = None
    return ranks, messages


def longest_patience(mesh: JobMesh) -> float:
    """Short enough to name the cause before the absent ranks' own collectives time out."""
    return mesh.trainer.timeout / 2
