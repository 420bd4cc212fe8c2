"""Saves a model's whole weights in place of a refused shard, before the error ends the job.

The other ranks may be in a collective, or at the end of the script. So each has a thread that
sends its shards through the job's store when asked, and none exits while another may still ask.
"""

import functools
import json
import logging
import os
import queue
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import deferred
from elastic.checkpoint.sync import RankSync, SingleRank, StoreByteGather
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.dtypes import Array
from elastic.runtime import script_exit
from elastic.runtime.backend import LocalState, WholeState
from elastic.runtime.export import sharded_models
from elastic.runtime.export.gathering import gather_state
from elastic.runtime.export.sharded_models import ShardedModel
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_EXIT_POLL_SECONDS = 0.02
# By all ranks together. They poll for as long as the job runs, so the store must hardly notice.
_IDLE_POLLS_A_SECOND = 500
# How long a process that fails waits to tell the others, and rank 0 for them to leave the store.
_EXIT_GRACE_SECONDS = 2.0
# TCPStore refuses a value over 8 MiB.
_CHUNK_BYTES = 4 << 20

# Keys in the store. This one counts the saves that have finished.
_FINISHED = "fallback/finished"
# Counts the ranks that are at the script's end, and still serve requests.
_EXITING = "fallback/exiting"
# Counts the ranks that serve no more requests.
_GONE = "fallback/gone"
# Set by a rank that exits with a failure, so that no other waits.
_FAILED = "fallback/failed"

_service: "SaveService | None" = None


class SaveService:
    """Asks the other ranks for their shards, and answers when they ask. One to a process."""

    def __init__(self, mesh: JobMesh) -> None:
        self._store = mesh.backend.store
        self._rank = mesh.rank
        self._size = mesh.sizes.world_size
        self._timeout = mesh.backend.timeout
        self._next_request = 0
        self._has_failed = False
        self._exit = script_exit.watch()
        self._thread = threading.Thread(target=self._run, name="elastic saves", daemon=True)
        self._thread.start()

    def save(self, model: ShardedModel, beside: Path) -> str:
        """Has the model written by this rank, or by another that has just asked for the same."""
        store = self._store
        number = store.add(_FINISHED, 0)
        outcome_key = f"fallback/{number}/outcome"
        if store.add(f"fallback/{number}/claims", 1) > 1:
            self._wait_until(lambda: store.check([outcome_key]))
            return str(store.get(outcome_key).decode())
        if number and self._has_lost_a_rank():
            # Ranks that made the same mistake a moment earlier have begun to exit with it.
            outcome = str(store.get(f"fallback/{number - 1}/outcome").decode())
        else:
            log.debug("asking all ranks for their shards of model %d", model.number)
            store.set(f"fallback/{number}/request", json.dumps([self._rank, model.number]))
            gather = functools.partial(self._gather, number, self._rank, model.number)
            outcome = _write(model, gather, beside)
        store.set(outcome_key, outcome)
        store.add(_FINISHED, 1)
        return outcome

    def is_any_exiting(self, ranks: Sequence[int]) -> bool:
        """Returns whether any of these ranks is at the end of its script."""
        if not self._store.add(_EXITING, 0):
            return False
        return any(self._store.check([f"{_EXITING}/{rank}"]) for rank in ranks)

    def stop(self) -> None:
        """Returns once all ranks are at their end, or any has failed, or the timeout has passed."""
        self._has_failed = not self._exit.is_success
        sharded_models.COLLECTED.put(None)
        # The thread makes the calls, since a store that is cut off would hold up this exit.
        timeout = 0 if self._has_failed else self._timeout
        self._thread.join(timeout + 2 * _EXIT_GRACE_SECONDS)

    def _run(self) -> None:
        deferred.refuse_uses_on_this_thread()
        try:
            self._serve_until_exit()
            self._serve_until_all_exit()
        except (RuntimeError, OSError) as error:
            log.debug("the job's store has gone, so no whole weights can be saved: %s", error)

    def _serve_until_exit(self) -> None:
        interval = max(_POLL_SECONDS, self._size / _IDLE_POLLS_A_SECOND)
        while True:
            try:
                collected = sharded_models.COLLECTED.get(timeout=interval)
            except queue.Empty:
                self._serve()
                continue
            if collected is None:
                return
            collected.move_to_host()
            # Or the next wait would keep its copy on the host alive.
            del collected

    def _serve_until_all_exit(self) -> None:
        store = self._store
        if self._has_failed:
            store.set(_FAILED, "")
        store.set(f"{_EXITING}/{self._rank}", "")
        store.add(_EXITING, 1)
        deadline = time.monotonic() + self._timeout
        backoff = Backoff(_EXIT_POLL_SECONDS, _EXIT_POLL_SECONDS, pollers=self._size)
        while store.add(_EXITING, 0) < self._size and not store.check([_FAILED]):
            if time.monotonic() > deadline:
                break
            self._serve()
            backoff.sleep()
        store.add(_GONE, 1)
        # Rank 0's process may serve the store, so it must not exit while others still ask it.
        if self._rank == 0:
            wait_until(lambda: store.add(_GONE, 0) >= store.add(_EXITING, 0), _EXIT_GRACE_SECONDS)

    def _serve(self) -> None:
        """Sends this rank's shards, if another rank has asked for them."""
        number = self._next_request
        if not self._store.check([f"fallback/{number}/request"]):
            return
        self._next_request += 1
        root, model_number = json.loads(self._store.get(f"fallback/{number}/request"))
        if root == self._rank:
            return
        try:
            self._gather(number, root, model_number)
        except (CheckpointError, TimeoutError) as error:
            log.warning("this rank could not help to save the whole weights: %s", error)

    def _gather(self, number: int, root: int, model_number: int) -> WholeState:
        def describe() -> LocalState:
            for model in sharded_models.registered():
                if model.number == model_number:
                    return model.weights()
            raise CheckpointError("it has deleted the model.")

        move = self._take if self._rank == root else self._offer
        chunks_from: Counter[int] = Counter()

        def transfer(data: Array, holder: int) -> None:
            if holder == root:
                return
            for start in range(0, len(data), _CHUNK_BYTES):
                # Each has its own key, since Paddle's store cannot forget one.
                chunks_from[holder] += 1
                key = f"fallback/{number}/from/{holder}/{chunks_from[holder]}"
                move(key, data[start : start + _CHUNK_BYTES])

        ranks = StoreByteGather(
            self._store,
            self._rank,
            self._size,
            name=f"fallback/{number}/calls",
            gives_up=self._has_lost_a_rank,
        )
        sync = RankSync(ranks, "save the whole weights", self._timeout)
        framework = sharded_models.registered()[-1].framework
        from_numpy = framework.from_numpy if self._rank == root else None
        return gather_state(describe, sync, transfer=transfer, from_numpy=from_numpy)

    def _offer(self, key: str, chunk: Array) -> None:
        """Sends a chunk, and waits until it is taken, so that the store never holds much."""
        self._store.set(key, chunk.tobytes())
        self._wait_until(lambda: self._store.check([f"{key}/taken"]))

    def _take(self, key: str, chunk: Array) -> None:
        self._wait_until(lambda: self._store.check([key]))
        chunk[:] = np.frombuffer(self._store.get(key), np.uint8)
        self._store.delete_key(key)
        self._store.set(f"{key}/taken", "")

    def _has_lost_a_rank(self) -> bool:
        return bool(self._store.add(_GONE, 0))

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        if not wait_until(is_done, self._timeout, Backoff(first=0.0001, longest=0.1)):
            raise TimeoutError("another rank has stopped answering.")


def start_service(mesh: JobMesh) -> None:
    """Starts this process's `SaveService`, unless it is running."""
    global _service
    if _service is None:
        _service = SaveService(mesh)


def stop_service() -> None:
    """Waits, as the process exits, until no other rank can ask for its shards."""
    if _service:
        _service.stop()


def is_any_exiting(ranks: Sequence[int]) -> bool:
    """Returns whether any of these ranks is known to be at the end of its script."""
    return _service is not None and _service.is_any_exiting(ranks)


def save_whole(model: ShardedModel, beside: str | None = None) -> str:
    """Writes the model's whole weights near the path `beside`. Returns a sentence on the result."""
    path = Path(beside or "model").absolute()
    with progress_reporter().phase("saving the whole weights", None):
        if not (_service and model.has_sharded_weights):
            return _write(model, functools.partial(_gather_alone, model), path)
        try:
            return _service.save(model, path)
        except (RuntimeError, OSError) as error:
            return _failure(error)


def _gather_alone(model: ShardedModel) -> WholeState:
    return gather_state(
        model.weights,
        RankSync(SingleRank(), "save the whole weights", timeout=0),
        transfer=lambda data, holder: None,
        from_numpy=model.framework.from_numpy,
    )


def _write(model: ShardedModel, gather: Callable[[], WholeState], beside: Path) -> str:
    framework = model.framework
    try:
        whole = gather()
        path = _unused_path(beside, framework.suffix)
        unfinished = path.with_name(f".{path.name}.{model.mesh.rank}")
        framework.save(whole.values, str(unfinished))
        # It copies where a mounted bucket cannot rename.
        shutil.move(unfinished, path, shutil.copyfile)
    except (CheckpointError, RuntimeError, OSError, MemoryError) as error:
        return _failure(error)
    outcome = f"The model's whole weights are safe: rank {model.mesh.rank} wrote {path}."
    if whole.in_rank_order:
        outcome += f" There, a weight such as {whole.in_rank_order[0]} is its shards end to end."
    return outcome


def _unused_path(beside: Path, suffix: str) -> Path:
    folder = beside.parent if os.access(beside.parent, os.W_OK) else Path.cwd()
    path = folder / f"{beside.stem}.whole{suffix}"
    copies = 1
    while path.exists():
        copies += 1
        path = folder / f"{beside.stem}.whole-{copies}{suffix}"
    return path


def _failure(error: BaseException) -> str:
    reason = str(error).partition(". ")[0].rstrip(".") or type(error).__name__
    return f"The whole weights could not be saved ({reason})."
