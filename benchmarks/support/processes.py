"""Measures and kills the processes that a benchmark started, and no others."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keeps a killed launcher's workers among our descendants, where they can still be found."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def clean_up_on_signals() -> None:
    """Makes a signal that stops the benchmark kill all that it has started."""
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, _clean_up_and_exit)


def _clean_up_and_exit(signum: int, _frame: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    signal.signal(signum, signal.SIG_IGN)
    # Here too, because the signal may have interrupted a job's own clean-up.
    kill_descendants()
    sys.exit(128 + signum)


def tree(root: psutil.Process) -> list[psutil.Process]:
    """Lists a process and its descendants, or nothing if it has gone."""
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill(processes: Iterable[psutil.Process]) -> None:
    """Sends SIGKILL to those that are still there."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_descendants() -> None:
    """Kills every descendant of this process, and waits for them to go."""
    # A loop, since one may fork between the listing and the signal.
    while descendants := psutil.Process().children(recursive=True):
        kill(descendants)
        psutil.wait_procs(descendants, timeout=1)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Sums the CPU time that they have used so far."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total


def listens_on(process: psutil.Process, port: int) -> bool:
    """Tells whether the process has a listening TCP socket on this port."""
    try:
        sockets = process.net_connections("tcp")
    except (psutil.NoSuchProcess, psutil.AccessDenied):
        return False
    return any(s.status == psutil.CONN_LISTEN and s.laddr and s.laddr.port == port for s in sockets)


def memfd_sizes(pid: int, name: str = "") -> list[int]:
    """Lists the sizes of the in-memory files of a process whose names start with `name`."""
    size_by_inode = {}
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(entry).startswith(f"/memfd:{name}"):
                status = entry.stat()
                size_by_inode[status.st_ino] = status.st_size
    return list(size_by_inode.values())


def by_role(agent: psutil.Process) -> Iterator[tuple[str, psutil.Process]]:
    """Yields a launcher's long-lived processes, each with the name of its role."""
    yield "agent", agent
    for child in agent.children():
        # Without the interpreter, whose path could contain anything.
        arguments = child.cmdline()[1:]
        if "elastic.rendezvous.embedded.host" in arguments:
            yield "coordinator", child
        elif "elastic.launcher.process.reaper" in arguments:
            yield "reaper", child
            for server in child.children():
                yield "fork server", server
