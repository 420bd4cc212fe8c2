"""Keeping hold of every process below this one, however it detaches itself."""

import contextlib
import ctypes
import os
import signal
import time
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]

# A process stuck in a driver ignores even SIGKILL.
KILL_TIMEOUT = 30.0


def adopt_orphans() -> None:
    """Daemonized descendants become our children, not init's."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """The parent must have forked us from its main thread: the kernel watches the thread."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def fork() -> int:
    """`os.fork`, for a process whose only other threads are known to cope with one.

    Python 3.12 and later warn of any thread, and the user's filters may make that an error.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def living_descendants(root: int, spare: Collection[int] = ()) -> list["psutil.Process"]:
    # Imported late, since a fork server hands all its modules down to the workers.
    import psutil

    living = []
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(root).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid in spare:
                    continue
                # A process shows as a zombie once its first thread has ended, whatever the rest do.
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    living.append(process)
    return living


def signal_each(processes: Collection["psutil.Process"], number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def kill_descendants(root: int, spare: Collection[int] = ()) -> list[int]:
    """Kill until none is left, since they may be forking. Returns those that will not die."""
    deadline = time.monotonic() + KILL_TIMEOUT
    pause = 0.002
    while (living := living_descendants(root, spare)) and time.monotonic() < deadline:
        signal_each(living, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.2)
    return [process.pid for process in living]


def reap_children() -> list[tuple[int, int]]:
    """The pid and exit code of each child that has ended."""
    ended = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return ended
