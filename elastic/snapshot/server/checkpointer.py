"""Has checkpoints written from snapshots, in a child process, so that the agent stays light."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from elastic.net.address import AgentAddress
from elastic.net.rpc import RpcRefusedError
from elastic.snapshot.config import RecoveryConfig
from elastic.snapshot.metadata import NO_SNAPSHOT, SnapshotId, SnapshotStep
from elastic.snapshot.protocol.messages import (
    CheckpointWritten,
    RescueTerms,
    SaveEnded,
    SaveLast,
    SaveOutcome,
    WriterResult,
    WriterTask,
    WriteShare,
)
from elastic.snapshot.server.bridge import LoopBridge
from elastic.snapshot.server.buffer_pool import BufferPool
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.peers import Peers
from elastic.snapshot.server.writer_process import WriterProcess, stall_limit

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Checkpointer:
    """Any thread may call it. Methods that reach storage or other nodes say that they block."""

    def __init__(
        self,
        config: ServerConfig,
        *,
        pool: BufferPool,
        peers: Peers,
        bridge: LoopBridge,
        socket_name: str,
        on_written: Callable[[CheckpointWritten], None],
    ) -> None:
        self._config = config
        self._pool = pool
        self._peers = peers
        self._bridge = bridge
        self._socket_name = socket_name
        self._on_written = on_written

        # Guards the fields below, and is never held during a write.
        self._lock = threading.RLock()
        self.recovery = config.recovery
        # How long the last checkpoint took.
        self.seconds = 0.0
        self.is_exiting = False
        self._is_closed = False
        self._saved = NO_SNAPSHOT
        # The snapshot being saved and the next. A newer one replaces the next.
        self._queue: list[SnapshotStep] = []
        # The agent waits for these before it exits.
        self._saves: list[Future[None]] = []
        self._writers: set[WriterProcess] = set()

        # Held while this agent leads a checkpoint.
        self._lead_lock = threading.Lock()
        # Held during a `save_for_exit`, and guards what the newest has come to.
        self._exit_save_lock = threading.Lock()
        self._exit_snapshot = NO_SNAPSHOT
        self._exit_error = ""

    @property
    def is_saving(self) -> bool:
        with self._lock:
            return not all(save.done() for save in self._saves)

    @property
    def idle_seconds(self) -> float | None:
        """The longest that a writer of this node has been without progress. None if none runs."""
        with self._lock:
            return max((writer.idle_seconds for writer in self._writers), default=None)

    def has_saved(self, snapshot: SnapshotId) -> bool:
        return snapshot <= self._saved

    def adopt_config(self, recovery: RecoveryConfig) -> None:
        """Takes over the job's settings, if they name a folder and this node's do not."""
        with self._lock:
            if recovery.directory and not self.recovery.directory:
                self.recovery = recovery

    # During training

    def enqueue(self, due: SnapshotStep) -> None:
        """Has a checkpoint of that snapshot written in the background."""
        with self._lock:
            if len(self._queue) > 1:
                log.debug("%s replaces %s as the next to be saved", due, self._queue[1])
            self._queue[1:] = [due]
            if len(self._queue) == 1:
                self.run_as_save(self._save_next)

    def run_as_save(self, work: Callable[[], _T]) -> Future[_T]:
        """Runs `work` in the background, and counts it in `is_saving` until it ends."""
        ended = Future[None]()
        ended.add_done_callback(lambda _: self._bridge.wake())
        with self._lock:
            self._saves = [save for save in self._saves if not save.done()]
            self._saves.append(ended)
        future = self._bridge.in_background(work)
        future.add_done_callback(lambda _: ended.set_result(None))
        return future

    def wait_for_saves(self, timeout: float) -> None:
        """Blocks until the saves that have begun are over, or for `timeout` seconds."""
        with self._lock:
            saves = list(self._saves)
        wait(saves, timeout)

    def on_save_ended(self, ended: SaveEnded) -> None:
        """Frees the parts that were kept for a checkpoint, whichever agent has led it."""
        self._pool.mark_saved(ended.snapshot)
        if ended.is_stored:
            with self._lock:
                self._saved = max(self._saved, ended.snapshot)
                self.seconds = ended.seconds

    def _save_next(self) -> None:
        with self._lock:
            snapshot, step = self._queue[0]
        try:
            error = self._lead(snapshot, self._peers.others(snapshot.generation))
            if error:
                self._bridge.say(f"no checkpoint of step {step}: {error}")
        finally:
            with self._lock:
                del self._queue[0]
                if self._queue:
                    self.run_as_save(self._save_next)

    def _lead(self, snapshot: SnapshotId, others: list[AgentAddress]) -> str:
        """Saves the newest whole snapshot up to that one, and returns what has gone wrong."""
        with self._lead_lock:
            if self.has_saved(snapshot):
                return ""
            began = time.monotonic()
            result = self.run_writer(snapshot)
            seconds = self.seconds
            if result.written:
                seconds = time.monotonic() - began
                self._on_written(result.written)
            ended = SaveEnded(snapshot, is_stored=result.error is None, seconds=seconds)
            self.on_save_ended(ended)
        self._peers.notify_all(others, ended)
        return result.error or ""

    # At the exit

    def save_last(self, snapshot: SnapshotId) -> str:
        """Has the first of that snapshot's agents that is still there save it. Blocks.

        Returns what has gone wrong.
        """
        outcome = self._peers.call_first(
            self._peers.of(snapshot.generation),
            SaveLast(snapshot),
            SaveOutcome,
            is_settled=lambda: self.has_saved(snapshot),
        )
        if outcome is not None:
            return outcome.error
        if self.has_saved(snapshot):
            return ""
        return self.save_for_exit(snapshot)

    def save_for_exit(self, snapshot: SnapshotId) -> str:
        """Leads a checkpoint for a node that exits, and returns what has gone wrong. Blocks."""
        others = self._peers.others(snapshot.generation)
        with self._exit_save_lock:
            # Every node asks when it ends, and one try serves them all.
            if snapshot > self._exit_snapshot:
                self._exit_error = self._lead(snapshot, others)
                self._exit_snapshot = snapshot
            return self._exit_error

    def forget_failure(self) -> None:
        """Lets `save_for_exit` try a snapshot again. One that it has saved costs it nothing."""
        # Without the lock, which a write may hold for long.
        self._exit_snapshot = NO_SNAPSHOT

    def begin_exit(self) -> None:
        """From now on gives up on storage that hangs."""
        with self._lock:
            self.is_exiting = True

    def close(self) -> None:
        """Kills the writers that are still at work."""
        with self._lock:
            self._is_closed = True
            for writer in self._writers:
                writer.kill()

    # The writer's process

    def run_writer(
        self,
        snapshot: SnapshotId,
        *,
        share: WriteShare | None = None,
        rescue: RescueTerms | None = None,
        rescue_folder: str | None = None,
        timeout: Callable[[], float] = lambda: math.inf,
    ) -> WriterResult:
        """Runs a checkpoint writer, into `rescue_folder` or else --checkpoint-dir. Blocks.

        `timeout()` may shorten the seconds for which it may make no progress. Raises
        `RpcRefusedError` if this node cannot serve, so that the asker tries another.
        """
        recovery = self.recovery
        directory = rescue_folder or recovery.directory
        if not directory:
            raise RpcRefusedError("this node has no --checkpoint-dir")
        task = WriterTask(
            agent_socket=self._socket_name,
            security=self._config.security.dump(),
            directory=directory,
            keep=1 if rescue_folder else recovery.keep,
            is_private=bool(rescue_folder),
            snapshot=snapshot,
            share=share,
            rescue=rescue,
        )
        writer = WriterProcess(task, self._config)
        with self._lock:
            self._check_open()
            self._writers.add(writer)
        log.debug("writing %s of %s", "a share" if share else "a checkpoint", snapshot)
        try:
            result = writer.run(lambda: min(self._stall_timeout(task), timeout()))
        finally:
            with self._lock:
                self._writers.discard(writer)
        log.debug("the writer of %s has returned %s", snapshot, result)
        self._check_open()
        return result

    def _check_open(self) -> None:
        if self._is_closed:
            raise RpcRefusedError("this node is exiting")

    def _stall_timeout(self, task: WriterTask) -> float:
        """Returns for how many seconds the writer may make no progress."""
        limit = stall_limit(self._config.shutdown_timeout)
        if task.share:
            # The leader then writes this share itself, and needs time for that.
            return limit / 2
        holds_up_an_exit = self.is_exiting or self._exit_save_lock.locked() or task.rescue
        return limit if holds_up_an_exit else math.inf
