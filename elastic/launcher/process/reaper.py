"""The parent of everything that a node runs.

It is started as `python -m elastic.launcher.process.reaper FD SCRATCH ...`.

A launcher that gets SIGKILL cannot clean up. The keeper sees its channel close, and does. One
that is frozen cannot stop its workers in time, so it keeps moving a deadline that the keeper holds.
Further arguments are signals that everything below it is to ignore.
"""

import math
import os
import shutil
import signal
import socket
import sys
import time
from typing import NoReturn

from elastic.launcher.process import descendants, spawn_server

# Where a child finds the descriptor that it was sent beyond stdout and stderr.
EXTRA_FD = 3
# If we wake this late, we were frozen too.
_OVERSLEPT = 1.0
_LONGEST_WAIT = 3600.0


class _Deadline:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._note: spawn_server.Message = {"deadline": math.inf}

    def move(self, note: spawn_server.Message) -> None:
        self._note = note

    def enforce(self) -> float:
        """Returns the milliseconds until it is due."""
        note = self._note
        now = time.monotonic()
        if now > note["deadline"] + _OVERSLEPT and "leeway" in note:
            # A whole job may have been suspended, its coordinator too. The agent gets one chance.
            note["deadline"] = now + note.pop("leeway")
        if now >= note["deadline"]:
            note["deadline"] = math.inf
            # First, so that the agent never takes these deaths for the script's failure.
            spawn_server.send(self._channel, {"overdue": note["ticket"]})
            descendants.kill_descendants(os.getpid(), note["spare"])
        return 1000 * min(float(note["deadline"]) - now, _LONGEST_WAIT)


def main() -> None:
    spawn_server.shield_from_signals()
    # Unlike a handler, this reaches wrappers, workers and their loaders, across any exec.
    for number in sys.argv[3:]:
        signal.signal(int(number), signal.SIG_IGN)
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        deadline = _Deadline(channel)
        request = spawn_server.serve(channel, deadline.move, deadline.enforce)
    if request is not None:
        _execute(*request)
    shutil.rmtree(sys.argv[2], ignore_errors=True)


def _execute(request: spawn_server.Message, fds: list[int]) -> NoReturn:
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
        os._exit(127)


if __name__ == "__main__":
    main()
