"""The parent of everything that a node runs: `python -m elastic.launcher.keeper FD SCRATCH`.

A launcher that gets SIGKILL cannot clean up. The keeper sees its channel close, and does.
"""

import os
import shutil
import signal
import socket
import sys
from typing import NoReturn

from elastic.launcher import spawner

# Where a child finds the descriptor that it was sent beyond stdout and stderr.
EXTRA_FD = 3


def main() -> None:
    spawner.shield_from_signals()
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        request = spawner.serve(channel)
    if request is not None:
        _execute(*request)
    shutil.rmtree(sys.argv[2], ignore_errors=True)


def _execute(request: spawner.Message, fds: list[int]) -> NoReturn:
    for fd in fds:
        os.dup2(fd, EXTRA_FD)
        os.set_inheritable(EXTRA_FD, True)
    # Python ignores these, and that would be inherited.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not request.get("shielded"):
        spawner.accept_signals()
    program = request["argv"][0]
    try:
        os.execvpe(program, request["argv"], request["environment"])
    except OSError as error:
        os.write(2, os.fsencode(f"cannot run {program}: {error.strerror}\n"))
        os._exit(127)


if __name__ == "__main__":
    main()
