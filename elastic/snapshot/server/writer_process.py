"""One run of the process that writes a checkpoint, which is given up on if its storage hangs."""

import contextlib
import json
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import wait

from elastic.concurrency.exits import OutputTail, ProcessExit
from elastic.concurrency.threads import in_thread
from elastic.formatting import seconds
from elastic.net.rpc import Message
from elastic.snapshot.server.config import ServerConfig

_COMMAND = (sys.executable, "-P", "-X", "faulthandler", "-m", "elastic.snapshot.persist.writer")
_TICK = 0.5
# Longer than any wait for another node, during which a scribe shows no progress either.
_LEAST_STALL_LIMIT = 30.0


def stall_limit(shutdown_timeout: float) -> float:
    """The seconds for which an exit waits on storage that does nothing."""
    return max(4 * shutdown_timeout, _LEAST_STALL_LIMIT)


class WriterProcess:
    """The scribe prints an empty line whenever its work advances, and last its result."""

    def __init__(self, order: Message, config: ServerConfig) -> None:
        self._order = order
        self._signals = config.stop_signals
        self._environment = {**config.environment, "OPENBLAS_NUM_THREADS": "1"}
        self._process: subprocess.Popen[bytes] | None = None
        self._is_killed = False
        # Counted in ticks and not by the clock, so that a suspended job's pause is left out.
        self.idle_seconds = 0.0

    def run(self, patience: Callable[[], float]) -> Message:
        """Returns the result, or an error after `patience()` seconds without progress."""
        # On a thread that nobody waits for: a process stuck in a filesystem may outlast SIGKILL.
        result = in_thread(self._communicate)
        while not wait([result], _TICK).done:
            self.idle_seconds += _TICK
            if self.idle_seconds > (limit := patience()):
                self.kill()
                directory = self._order["directory"]
                error = f"writing to {directory} made no progress for {seconds(limit)}"
                return {"error": error, "has_stalled": True}
        return result.result()

    def kill(self) -> None:
        self._is_killed = True
        if self._process:
            self._process.kill()

    def _communicate(self) -> Message:
        # It inherits this thread's mask, and must outlast a signal to every process of the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            with OutputTail() as errors:
                self._process = process = subprocess.Popen(
                    _COMMAND,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors.sink,
                    env=self._environment,
                    start_new_session=True,
                )
        except OSError as error:
            return {"error": f"cannot run the process that writes it: {error.strerror}"}
        if self._is_killed:
            process.kill()

        assert process.stdin and process.stdout
        result = b""
        # It may die before it has read its order.
        with contextlib.suppress(BrokenPipeError), process.stdin, process.stdout:
            process.stdin.write(json.dumps(self._order).encode() + b"\n")
            process.stdin.flush()
            for line in process.stdout:
                self.idle_seconds = 0.0
                if line.startswith(b"{"):
                    result = line
        ending = ProcessExit(process.wait(), errors.text())
        try:
            return dict(json.loads(result))
        except ValueError:
            return {"error": f"the process that wrote it {ending.summary()}"}
