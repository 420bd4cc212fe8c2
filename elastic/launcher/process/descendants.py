"""Finds, signals and kills every process below this one, however it detaches itself."""

import contextlib
import ctypes
import os
import signal
import time
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

from elastic.concurrency.backoff import Backoff

# psutil is imported late throughout, since a fork server hands all its modules to the workers.
if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]

# A process stuck in a driver ignores even SIGKILL.
KILL_TIMEOUT = 30.0


def adopt_orphans() -> None:
    """Makes descendants that lose their parent our children, and not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when `parent` ends.

    The parent must have forked us from its main thread, since the kernel watches the thread.
    """
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def fork() -> int:
    """Calls `os.fork`, in a process whose only other threads are known to cope with it.

    Python 3.12 and later warn of any thread, and the user's filters may make that an error.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def living_descendants(root: int, spare: Collection[int] = ()) -> list["psutil.Process"]:
    """Returns the running processes below `root`, except those whose pid is in `spare`."""
    import psutil

    # Any process may end between two calls.
    try:
        processes = psutil.Process(root).children(recursive=True)
    except psutil.Error:
        return []
    living = []
    for process in processes:
        if process.pid in spare:
            continue
        with contextlib.suppress(psutil.Error):
            # A process shows as a zombie once its first thread has ended, whatever the rest do.
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                living.append(process)
    return living


def signal_each(processes: Collection["psutil.Process"], number: int) -> None:
    """Sends the signal to those of the processes that are still there."""
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_descendants(root: int, spare: Collection[int] = ()) -> list[int]:
    """Kills until none is left, since they may be forking. Returns the pids that will not die."""
    deadline = time.monotonic() + KILL_TIMEOUT
    backoff = Backoff(0.002, 0.2, growth=2)
    while True:
        living = living_descendants(root, spare)
        if not living or time.monotonic() >= deadline:
            return [process.pid for process in living]
        signal_each(living, signal.SIGKILL)
        backoff.sleep()


def reap_children() -> list[tuple[int, int]]:
    """Returns the pid and exit code of each child that has ended."""
    ended: list[tuple[int, int]] = []
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended
        if pid == 0:
            return ended
        ended.append((pid, os.waitstatus_to_exitcode(status)))
