"""What the agent's event loop and the threads of its connections share."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from elastic.formatting import seconds
from elastic.net.rpc import RpcConnection
from elastic.net.rpc_server import RpcServer
from elastic.snapshot.metadata import Inventory
from elastic.snapshot.protocol.messages import CheckpointWritten
from elastic.snapshot.server.bridge import LoopBridge
from elastic.snapshot.server.buffer_pool import BufferPool
from elastic.snapshot.server.checkpointer import Checkpointer
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.peers import Peers
from elastic.snapshot.server.rescuer import Rescuer
from elastic.snapshot.server.worker_group import WorkerGroupState

log = logging.getLogger(__name__)

_FAILURES_REMEMBERED = 8


class FailureRateEstimator:
    """Estimates how often training is lost, which sets the interval of snapshots. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # When it began to watch, and then each failure.
        self._times: deque[float] = deque(maxlen=_FAILURES_REMEMBERED + 1)
        self._generation = 0

    def start(self, now: float) -> None:
        """Begins to watch, unless it has."""
        with self._lock:
            if not self._times:
                self._times.append(now)

    def record_failure(self, generation: int, now: float) -> None:
        """Counts a generation's failure, once."""
        with self._lock:
            if generation > self._generation:
                self._generation = generation
                self._times.append(now)

    def rate(self, now: float) -> float:
        """Returns failures in a second. That sinks for as long as nothing fails."""
        with self._lock:
            if not self._times:
                return 0.0
            return (len(self._times) - 1) / max(now - self._times[0], 1)


class NodeState:
    """Any thread may use it.

    Its objects have their own locks. Its plain fields are replaced whole, by the thread that their
    comment names, so they need none.
    """

    def __init__(
        self, config: ServerConfig, bridge: LoopBridge, serve: Callable[[RpcConnection], None]
    ) -> None:
        self.config = config
        self.bridge = bridge
        self.rpc_server = RpcServer(config.security, serve)
        self.pool = BufferPool()
        self.peers = Peers(config.security)
        self.failure_rate = FailureRateEstimator()
        self.checkpointer = Checkpointer(
            config,
            pool=self.pool,
            peers=self.peers,
            bridge=bridge,
            socket_name=self.rpc_server.name,
            on_written=self.on_checkpoint_written,
        )
        self.rescuer = Rescuer(
            config,
            checkpointer=self.checkpointer,
            peers=self.peers,
            time_left=self.time_left,
            run_id=self.run_id,
        )
        # Set by the event loop.
        self.group = WorkerGroupState()
        self.shutdown_timeout = config.shutdown_timeout
        self.is_leaving = False
        self.deadline = math.inf
        # Set by the connection of a worker that has read `job.run_id`, the same for all.
        self.known_run_id: str | None = None

    @property
    def directory(self) -> str | None:
        """The job's --checkpoint-dir."""
        return self.checkpointer.recovery.directory

    def time_left(self) -> float:
        """Returns the seconds until the agent must exit, which are infinite until it leaves."""
        return max(self.deadline - time.monotonic(), 0)

    def run_id(self) -> str:
        """Returns `job.run_id`, as far as this node knows what the folder has."""
        if self.known_run_id:
            return self.known_run_id
        if self.config.is_job_named:
            return self.config.job_name
        return f"{self.config.job_name}-{self.group.run[-8:]}"

    def inventory(self) -> Inventory:
        parts = self.pool.parts()
        committed = self.pool.committed
        return Inventory(
            agent=self.peers.own,
            parts=parts,
            committed=committed.snapshot,
            committed_step=committed.step,
            is_leaving=self.is_leaving or self.checkpointer.is_exiting,
        )

    def event(self, kind: str, key: str, **fields: object) -> None:
        """Writes a line of `--events`. `key` tells it from the run's other events."""
        self.bridge.event(kind, f"{self.group.run}/{key}", **fields)

    def on_checkpoint_written(self, written: CheckpointWritten) -> None:
        if self.rescuer.folder_of(written.path):
            self.rescuer.note_written(written)
        else:
            key = f"checkpoint/{written.path}"
            self.event("checkpoint", key, step=written.step, path=written.path)

    def check_shutdown_timeout(self, step_time: float, hand_over: float) -> None:
        """Warns if a step, a hand-over and a checkpoint do not fit in the grace period."""
        grace = self.shutdown_timeout
        save = self.checkpointer.seconds
        if step_time + hand_over + save <= grace:
            return
        costs = f"a step takes {seconds(step_time)}, a hand-over {seconds(hand_over)}"
        if save:
            costs += f" and a checkpoint {seconds(save)}"
        self.bridge.say_once(
            "grace",
            f"{costs}, which is more than the {seconds(grace)} of --shutdown-timeout, so "
            "SIGTERM may lose steps. Raise it, and the scheduler's grace period with it",
        )

    def advise(self, topic: str, look: Callable[[], str]) -> Future[None]:
        """Says what `look` finds in storage, if anything, and if that ever answers."""

        def look_and_say() -> None:
            try:
                text = look()
            except OSError as error:
                log.debug("no advice on %s: %s", topic, error)
                return
            if text:
                self.bridge.say_once(topic, text)

        return self.bridge.in_background(look_and_say)
