"""The reaper: the parent of everything that a node runs, which cleans up when the agent cannot.

    python -m elastic.launcher.process.reaper CHANNEL_FD SCRATCH_DIR [SIGNAL_TO_IGNORE...]

An agent that gets SIGKILL cannot clean up. The reaper sees its channel close, and does. An agent
that is frozen cannot stop its workers in time, so it keeps moving a deadline that the reaper holds.
"""

import logging
import math
import os
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from elastic import logs
from elastic.launcher.process import descendants, spawn_server

# Not by `__name__`, which is `__main__` in the reaper.
_log = logging.getLogger("elastic.launcher.process.reaper")

# Where a child finds the descriptor that it was sent beyond stdout and stderr.
EXTRA_FD = 3
# If we wake this late, we were frozen too.
_OVERSLEPT = 1.0
_LONGEST_WAIT = 3600.0
# As a shell gives it.
_CANNOT_RUN = 127


class _Deadline:
    """The time at which the workers are killed, unless the agent has moved it by then."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._due_at = math.inf
        self._ticket = ""
        self._leeway: float | None = None
        self._spare: list[int] = []

    def move(self, note: spawn_server.Message) -> None:
        self._due_at = note["deadline"]
        self._ticket = note["ticket"]
        self._leeway = note["leeway"]
        self._spare = note["spare"]

    def enforce(self) -> float:
        """Kills the workers if it is time. Returns the milliseconds until the next check."""
        now = time.monotonic()
        if now > self._due_at + _OVERSLEPT and self._leeway is not None:
            # A whole job may have been suspended, its coordinator too. The agent gets one chance.
            self._due_at = now + self._leeway
            self._leeway = None
        if now >= self._due_at:
            self._due_at = math.inf
            # First, so that the agent never takes these deaths for the script's failure.
            spawn_server.send(self._channel, {"overdue": self._ticket})
            descendants.kill_descendants(os.getpid(), self._spare)
            _log.debug("the agent is frozen, so the workers of %s were killed", self._ticket)
        return 1000 * min(self._due_at - now, _LONGEST_WAIT)


def main() -> None:
    """Starts processes for the agent until it has gone, and then removes what is left."""
    spawn_server.shield_from_signals()
    logs.configure()
    channel_fd, scratch, *ignored_signals = sys.argv[1:]
    # Unlike a handler, this reaches wrappers, workers and their loaders, across any exec.
    for number in ignored_signals:
        signal.signal(int(number), signal.SIG_IGN)
    with socket.socket(fileno=int(channel_fd)) as channel:
        deadline = _Deadline(channel)
        request = spawn_server.serve(channel, deadline.move, deadline.enforce)
    if request is not None:
        _execute(*request)
    shutil.rmtree(scratch, ignore_errors=True)
    _log.debug("the agent has gone, and all below the reaper was killed")


def _execute(request: spawn_server.Message, fds: list[int]) -> NoReturn:
    """Turns this child into the program that was asked for."""
    for fd in fds:
        os.dup2(fd, EXTRA_FD)
        os.set_inheritable(EXTRA_FD, True)
    # Python ignores these, and that would be inherited.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not request.get("shielded"):
        spawn_server.accept_signals()
    program = request["argv"][0]
    try:
        os.execvpe(program, request["argv"], request["environment"])
    except OSError as error:
        os.write(2, os.fsencode(f"cannot run {program}: {error.strerror}\n"))
        os._exit(_CANNOT_RUN)


if __name__ == "__main__":
    main()
