"""Tells workers that are still saving from those that only wait, such as for a dead peer."""

import logging
import os
from collections.abc import Callable

import psutil

from elastic.membership import save_mark

_log = logging.getLogger(__name__)

# More than a progress bar or a poll of the store comes to.
_LEAST_BYTES = 256 << 10


class SaveActivity:
    """Looks for what a save does: it fills memory, moves bytes, and waits for a disk.

    A save of ours also leaves a mark. Time on the CPU is no sign, since a wait for a device spins.
    """

    def __init__(self, list_pids: Callable[[], list[int]], scratch: str) -> None:
        self._scratch = scratch
        self._list_pids = list_pids
        # By pid and measure, the value at which it last counted as advancing.
        self._marks: dict[tuple[int, str], int] = {}

    def has_advanced(self) -> bool:
        """Whether any process has shown such a sign since the last call. It may block."""
        advancing = []
        for pid in self._list_pids():
            try:
                if self._has_advanced(psutil.Process(pid)):
                    advancing.append(pid)
            # It has exited, or this kernel does not count a process's bytes.
            except (psutil.Error, OSError, AttributeError) as error:
                _log.debug("cannot tell whether process %d is saving: %s", pid, error)
        return bool(advancing)

    def _has_advanced(self, process: psutil.Process) -> bool:
        counters = process.io_counters()
        measures = {
            "memory": process.memory_info().rss,
            "bytes": counters.read_chars + counters.write_chars,
        }
        has_grown = False
        for name, value in measures.items():
            if value >= self._marks.setdefault((process.pid, name), value) + _LEAST_BYTES:
                self._marks[process.pid, name] = value
                has_grown = True
        if has_grown or os.path.exists(save_mark(self._scratch, process.pid)):
            return True
        threads = (psutil.Process(thread.id) for thread in process.threads())
        return any(thread.status() == psutil.STATUS_DISK_SLEEP for thread in threads)
