"""Holding the job's claim on `--checkpoint-dir` while it has no rank 0 to do so."""

import json
import logging
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from elastic.concurrency.threads import in_thread

log = logging.getLogger(__name__)

# A process, since storage may hang, and reading checkpoints takes NumPy.
_COMMAND = (sys.executable, "-P", "-m", "elastic.snapshot.persist.claim")
# In seconds. A quick restart needs none, and a job that starts waits longer for an answer.
_DELAY = 0.5


class ClaimProcess:
    """Runs until `stop`, or until the launcher dies. Nobody waits for it."""

    def __init__(
        self,
        directory: str,
        *,
        run: str,
        environment: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        self._order = {"directory": directory, "run": run}
        self._environment = {**environment, "OPENBLAS_NUM_THREADS": "1"}
        self._say = say
        self._stopped = threading.Event()
        in_thread(self._run)

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        if self._stopped.wait(_DELAY):
            return
        try:
            process = subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,
            )
            in_thread(self._relay, process)
            assert process.stdin
            # It exits when this closes.
            with process.stdin:
                process.stdin.write(json.dumps(self._order).encode() + b"\n")
                process.stdin.flush()
                self._stopped.wait()
        except OSError as error:
            log.debug("cannot hold the claim on the folder: %s", error)

    def _relay(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                self._say(line.decode(errors="replace").rstrip())
        log.debug("the process that held the claim on the folder exited with %s", process.wait())
