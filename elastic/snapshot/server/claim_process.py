"""Holds the job's claim on `--checkpoint-dir` while the job has no rank 0 to do so."""

import contextlib
import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from elastic.concurrency.threads import in_thread
from elastic.snapshot.protocol.channel import Channel, expect
from elastic.snapshot.protocol.messages import HoldClaim, Say
from elastic.snapshot.server.config import ServerConfig
from elastic.snapshot.server.writer_process import start_child

log = logging.getLogger(__name__)

# A process, since storage may hang, and reading checkpoints takes NumPy.
_COMMAND = (sys.executable, "-P", "-m", "elastic.snapshot.persist.claim")
# In seconds. A quick restart needs no process, and a job that starts waits longer for an answer.
_DELAY = 0.5


class ClaimProcess:
    """Runs until `stop`, or until the launcher dies. Nobody waits for it."""

    def __init__(self, claim: HoldClaim, config: ServerConfig, say: Callable[[str], None]) -> None:
        self._claim = claim
        self._config = config
        self._say = say
        self._stopped = threading.Event()
        in_thread(self._run, name="folder claim")

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        if self._stopped.wait(_DELAY):
            return
        try:
            process, channel = start_child(_COMMAND, self._config, stderr=subprocess.DEVNULL)
        except OSError as error:
            log.debug("cannot hold the claim on the folder: %s", error)
            return
        with contextlib.closing(channel):
            relay = in_thread(self._relay, process, channel)
            self._stopped.wait()
            # It exits when its stdin ends, and may have something to say until then.
            with contextlib.suppress(OSError):
                channel.connection.socket.shutdown(socket.SHUT_WR)
            relay.result()

    def _relay(self, process: "subprocess.Popen[bytes]", channel: Channel) -> None:
        try:
            channel.send(self._claim)
            while True:
                self._say(expect(channel.receive(), Say).text)
        except OSError as error:
            exit_code = process.wait()
            log.debug("the process that held the claim exited with %s: %s", exit_code, error)
