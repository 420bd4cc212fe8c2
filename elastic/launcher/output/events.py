"""`--events FILE`: what happened to the job, as JSON Lines."""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import os
import stat
import time
from collections import deque
from typing import Any

from elastic.launcher.errors import UsageError
from elastic.launcher.output.console import Console
from elastic.rendezvous.protocol.messages import Generation, JobEvent, JobEventKind
from elastic.runtime.monitor import progress_page as at
from elastic.runtime.monitor.progress_page import ProgressPage

FORMAT_VERSION = 1
_LOCK_TIMEOUT = 1.0
_CLOCK_READINGS = 8


class EventLog:
    """Every node hears of every event. Nodes that share a file write each one once."""

    def __init__(self, path: str, job: str, console: Console) -> None:
        self._path = path
        self._job = job
        self._console = console
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise UsageError(
                f"cannot write --events {path}: {error.strerror}. Name a file in a folder you own."
            ) from None
        self._shared = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self._read_to = 0
        self._written: set[str] = set()
        self._failed = False
        self._leads: deque[float] = deque(maxlen=_CLOCK_READINGS)

    def notice(self, notice: JobEvent) -> None:
        if notice.sent:
            self._leads.append(time.time() - notice.sent)
        fields: dict[str, Any] = {"reason": notice.reason}
        if notice.node:
            fields["node"] = notice.node
        if generation := notice.generation:
            fields["generation"] = generation.number
        if generation and notice.kind is JobEventKind.GENERATION:
            fields |= {
                "restart_count": generation.restart_count,
                "world_size": generation.world_size,
                "mesh": generation.mesh,
                "nodes": [dataclasses.asdict(member) for member in notice.members],
            }
        if notice.pause:
            fields |= {name: round(spent, 4) for name, spent in vars(notice.pause).items()}
        if failure := notice.failure:
            fields |= {
                "rank": failure.rank,
                "exit_code": failure.exit_code if failure.exit_code >= 0 else None,
                "signal": -failure.exit_code if failure.exit_code < 0 else None,
                "out_of_memory": failure.out_of_memory,
                "hung": bool(failure.hang),
                "traceback": failure.traceback,
            }
        self.write(notice.kind.name.lower(), notice.id, **fields)

    def write(self, kind: str, event_id: str, **fields: object) -> None:
        head = {"version": FORMAT_VERSION, "time": time.time(), "event": kind, "job": self._job}
        # The least, since each reading includes the time that its notice was on the way.
        skew = round(min(self._leads), 4) if self._leads else None
        line = json.dumps({**head, **fields, "skew": skew, "id": event_id}) + "\n"
        self._console.submit(lambda: self._append(event_id, line.encode()))

    def _append(self, event_id: str, line: bytes) -> None:
        try:
            if self._shared:
                self._lock()
                if not self._catch_up():
                    line = b"\n" + line
            if event_id not in self._written:
                self._written.add(event_id)
                os.write(self._fd, line)
        except OSError as error:
            if not self._failed:
                self._console.say_from_job(f"cannot write {self._path}: {error.strerror}")
            self._failed = True
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)

    def _lock(self) -> None:
        """Better a line twice than none, if the holder is frozen or the filesystem has no locks."""
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.005)
            except OSError:
                return

    def _catch_up(self) -> bool:
        """Note what others have written. Returns whether the file ends with a whole line."""
        size = os.fstat(self._fd).st_size
        start = self._read_to if self._read_to <= size else 0
        *lines, unfinished = os.pread(self._fd, size - start, start).split(b"\n")
        self._read_to = size - len(unfinished)
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                self._written.add(json.loads(line)["id"])
        return not unfinished


# MERGED
# The `progress` events of one generation, from the page of this node's first worker.


# Often at first, so that a young job has figures, and then seldom, so that the file stays small.
_FIRST_INTERVAL = 1.0
_LONGEST_INTERVAL = 60.0
_MOMENTS = {
    "entered": at.ENTERED_AT,
    "first_began": at.FIRST_BEGAN_AT,
    "first_finished": at.FIRST_FINISHED_AT,
    "last_finished": at.FINISHED_AT,
}


class ProgressEvents:
    def __init__(self, events: EventLog, generation: Generation, paths: str) -> None:
        self._events = events
        self._generation = generation
        self._loop = asyncio.get_running_loop()
        with open(paths.split()[0], "r+b", buffering=0) as file:
            self._page = ProgressPage(file.fileno())
        self._timer = self._loop.call_later(_FIRST_INTERVAL, self._tick, 1)

    def close(self) -> None:
        self._timer.cancel()
        self._write("last")
        self._page.close()

    def _tick(self, number: int) -> None:
        # Nodes count alike, so those that share a file write each one once.
        self._write(str(number))
        interval = min(_FIRST_INTERVAL * 2 ** min(number - 1, 16), _LONGEST_INTERVAL)
        self._timer = self._loop.call_later(interval, self._tick, number + 1)

    def _write(self, key: str) -> None:
        cells = self._page.read()
        if not cells[at.ENTERED_AT]:
            return
        to_unix = time.time() - time.monotonic()
        moments = {
            name: round(cells[cell] + to_unix, 4) if cells[cell] else None
            for name, cell in _MOMENTS.items()
        }
        has_stepped = cells[at.HAS_STEPPED]
        self._events.write(
            "progress",
            f"{self._generation.ticket}/progress/{key}",
            generation=self._generation.number,
            first_step=int(cells[at.FIRST_INDEX]) if has_stepped else None,
            step=int(cells[at.NEXT_INDEX]) if has_stepped else None,
            steps=int(cells[at.FINISHED]),
            step_seconds=round(cells[at.SECONDS], 4),
            **moments,
            final=key == "last",
        )
