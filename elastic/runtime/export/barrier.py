"""Waits for all ranks at a call that a script may have put under `if rank == 0`."""

import logging
import time
from collections.abc import Sequence

from elastic.checkpoint.sync import ByteGather, StoreByteGather
from elastic.runtime.export import fallback_save
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter

log = logging.getLogger(__name__)

WARNING_SECONDS = 10.0


def wait_for_call(
    mesh: JobMesh, call: str, *, message: bytes, timeout: float, among: Sequence[int]
) -> tuple[ByteGather, list[bytes]]:
    """Waits for those ranks to make that call. Returns them, and each one's message.

    Raises `AbsentError` after `timeout` seconds, or as soon as one is at the script's end.
    """
    warn_at: float | None = time.monotonic() + WARNING_SECONDS

    def gives_up() -> bool:
        nonlocal warn_at
        if warn_at is not None and time.monotonic() > warn_at:
            warn_at = None
            log.warning("rank %d is waiting in %s, which every rank must call", mesh.rank, call)
        return fallback_save.is_any_exiting(among)

    ranks = StoreByteGather(
        mesh.backend.store,
        among.index(mesh.rank),
        len(among),
        name=f"{call} among {len(among)} from {among[0]}",
        gives_up=gives_up,
    )
    with progress_reporter().phase(f"waiting for all ranks to call {call}", None):
        messages = ranks.all_gather(message, timeout)
    # `ranks` goes on calling `gives_up`, but every rank has come.
    warn_at = None
    return ranks, messages


def longest_timeout(mesh: JobMesh) -> float:
    """Returns a timeout that lets us name the cause before the others' collectives time out."""
    return mesh.backend.timeout / 2
