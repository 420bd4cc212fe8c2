"""Runs the process that writes a checkpoint, and gives up on it if its storage hangs."""

import contextlib
import logging
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import wait

from elastic.concurrency.exits import OutputTail, ProcessExit
from elastic.concurrency.threads import in_thread
from elastic.formatting import seconds
from elastic.net.rpc import RpcConnection
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import WriterResult, WriterTask
from elastic.snapshot.server.config import ServerConfig

log = logging.getLogger(__name__)

_COMMAND = (sys.executable, "-P", "-X", "faulthandler", "-m", "elastic.snapshot.persist.writer")
_TICK_SECONDS = 0.5
# Longer than any wait for another node, during which a writer shows no progress either.
_LEAST_STALL_LIMIT = 30.0


def stall_limit(shutdown_timeout: float) -> float:
    """Returns the seconds for which an exit waits on storage that does nothing."""
    return max(4 * shutdown_timeout, _LEAST_STALL_LIMIT)


class WriterProcess:
    """One run of a writer. Its stdin is a channel, with a heartbeat whenever its work advances."""

    def __init__(self, task: WriterTask, config: ServerConfig) -> None:
        self._task = task
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._is_killed = False
        # Counted in ticks and not by the clock, so that a suspended job's pause is left out.
        self.idle_seconds = 0.0

    def run(self, timeout: Callable[[], float]) -> WriterResult:
        """Returns the result, or an error after `timeout()` seconds without progress."""
        # On a thread that nobody waits for: a process stuck in a filesystem may outlast SIGKILL.
        result = in_thread(self._communicate, name="checkpoint writer")
        while not wait([result], _TICK_SECONDS).done:
            self.idle_seconds += _TICK_SECONDS
            limit = timeout()
            if self.idle_seconds > limit:
                self.kill()
                error = f"writing to {self._task.directory} made no progress for {seconds(limit)}"
                return WriterResult(error, has_stalled=True)
        return result.result()

    def kill(self) -> None:
        """Kills the process, even if it has yet to start. Any thread may call it."""
        self._is_killed = True
        if self._process:
            self._process.kill()

    def _communicate(self) -> WriterResult:
        # It inherits this thread's mask, and must outlast a signal to every process of the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._config.stop_signals)
        try:
            with OutputTail() as errors:
                process, channel = start_child(_COMMAND, self._config, stderr=errors.sink)
        except OSError as error:
            return WriterResult(f"cannot run the process that writes it: {error.strerror}")
        self._process = process
        if self._is_killed:
            process.kill()

        with contextlib.closing(channel):
            try:
                result = channel.call(self._task, WriterResult, self._note_progress)
            except OSError as error:
                log.debug("no result from the writer: %s", error)
                result = None
            # With the channel open, since the writer takes its end for the agent's death.
            exit_code = process.wait()
        if result is None:
            ending = ProcessExit(exit_code, errors.text())
            return WriterResult(f"the process that wrote it {ending.summary()}")
        return result

    def _note_progress(self) -> None:
        self.idle_seconds = 0.0


def start_child(
    command: tuple[str, ...], config: ServerConfig, *, stderr: int
) -> tuple["subprocess.Popen[bytes]", Channel]:
    """Starts a child of the agent, in a session of its own, with a channel as its stdin."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env={**config.environment, "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        except OSError:
            ours.close()
            raise
    return process, Channel(RpcConnection(ours))
