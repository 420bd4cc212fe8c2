"""Writes `--events FILE`: what happened to the job, as JSON Lines."""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import logging
import os
import stat
import time
from collections import deque

from elastic.concurrency.backoff import Backoff, wait_until
from elastic.launcher.errors import UsageError
from elastic.launcher.output.console import Console
from elastic.rendezvous.protocol.messages import Generation, JobEvent, JobEventKind
from elastic.runtime.monitor import progress_page as layout
from elastic.runtime.monitor.progress_page import ProgressPage

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_LOCK_TIMEOUT = 1.0
_LOCK_INTERVAL = 0.005
_CLOCK_READINGS = 8
_DECIMALS = 4
# Often at first, so that a young job has figures, and then seldom, so that the file stays small.
_FIRST_PROGRESS_INTERVAL = 1.0
_LONGEST_PROGRESS_INTERVAL = 60.0
# The fields of a `progress` event that are times, with their cells in the page.
_TIME_CELLS = {
    "entered": layout.ENTERED_AT,
    "first_began": layout.FIRST_BEGAN_AT,
    "first_finished": layout.FIRST_FINISHED_AT,
    "last_finished": layout.FINISHED_AT,
}


class EventLog:
    """Appends events. Every node hears of each one, and nodes that share a file write it once."""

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
        self._may_be_shared = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self._read_offset = 0
        self._written_ids: set[str] = set()
        self._has_failed = False
        # How far our clock was ahead of the coordinator's as each of the latest events arrived.
        self._clock_skews: deque[float] = deque(maxlen=_CLOCK_READINGS)

    def write_job_event(self, event: JobEvent) -> None:
        """Writes an event that the coordinator has sent."""
        if event.sent:
            self._clock_skews.append(time.time() - event.sent)
        self.write(event.kind.name.lower(), event.id, _fields_of(event))

    def write(self, kind: str, event_id: str, fields: dict[str, object]) -> None:
        """Writes an event, unless the file already has one with that id."""
        head = {"version": FORMAT_VERSION, "time": time.time(), "event": kind, "job": self._job}
        # The least, since each reading includes the time that its event was on the way.
        skew = round(min(self._clock_skews), _DECIMALS) if self._clock_skews else None
        line = json.dumps({**head, **fields, "skew": skew, "id": event_id}) + "\n"
        self._console.submit(lambda: self._append(event_id, line.encode()))

    # On the console's thread for files

    def _append(self, event_id: str, line: bytes) -> None:
        try:
            if self._may_be_shared:
                # Better a line twice than none, if the holder is frozen.
                wait_until(self._try_lock, _LOCK_TIMEOUT, Backoff(_LOCK_INTERVAL, _LOCK_INTERVAL))
                ends_with_newline = self._read_new_ids()
                if not ends_with_newline:
                    line = b"\n" + line
            if event_id not in self._written_ids:
                self._written_ids.add(event_id)
                os.write(self._fd, line)
        except OSError as error:
            if not self._has_failed:
                self._console.say_threadsafe(f"cannot write {self._path}: {error.strerror}")
            self._has_failed = True
        finally:
            # It may have no lock.
            with contextlib.suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)

    def _try_lock(self) -> bool:
        """Returns False only if another node has the lock."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            _log.debug("writing %s with no lock: %s", self._path, error)
        return True

    def _read_new_ids(self) -> bool:
        """Notes what other nodes have written. Returns whether the file ends with a whole line."""
        size = os.fstat(self._fd).st_size
        # Somebody may have truncated it.
        start = self._read_offset if self._read_offset <= size else 0
        *lines, unfinished = os.pread(self._fd, size - start, start).split(b"\n")
        self._read_offset = size - len(unfinished)
        for line in lines:
            try:
                self._written_ids.add(json.loads(line)["id"])
            except (ValueError, KeyError, TypeError):
                _log.debug("%s has a line that is not an event: %.80r", self._path, line)
        return not unfinished


def _fields_of(event: JobEvent) -> dict[str, object]:
    fields: dict[str, object] = {"reason": event.reason}
    if event.node:
        fields["node"] = event.node
    generation = event.generation
    if generation:
        fields["generation"] = generation.number
    if generation and event.kind is JobEventKind.GENERATION:
        fields["restart_count"] = generation.restart_count
        fields["world_size"] = generation.world_size
        fields["mesh"] = generation.mesh
        fields["nodes"] = [dataclasses.asdict(member) for member in event.members]
    if event.pause:
        for phase, spent in vars(event.pause).items():
            fields[phase] = round(spent, _DECIMALS)
    failure = event.failure
    if failure:
        by_signal = failure.exit_code < 0
        fields["rank"] = failure.rank
        fields["exit_code"] = None if by_signal else failure.exit_code
        fields["signal"] = -failure.exit_code if by_signal else None
        fields["out_of_memory"] = failure.out_of_memory
        fields["hung"] = bool(failure.hang)
        fields["error"] = failure.headline()
        fields["traceback"] = failure.traceback
    return fields


class ProgressEvents:
    """Writes the `progress` events of one generation, from the page of this node's first worker."""

    def __init__(self, events: EventLog, generation: Generation, page_variable: str) -> None:
        self._events = events
        self._generation = generation
        self._loop = asyncio.get_running_loop()
        page_path = page_variable.split()[0]
        with open(page_path, "r+b", buffering=0) as file:
            self._page = ProgressPage(file.fileno())
        self._intervals = Backoff(_FIRST_PROGRESS_INTERVAL, _LONGEST_PROGRESS_INTERVAL, growth=2)
        self._timer = self._loop.call_later(_FIRST_PROGRESS_INTERVAL, self._tick, 1)

    def close(self) -> None:
        """Writes the final event."""
        self._timer.cancel()
        self._write("last", final=True)
        self._page.close()

    def _tick(self, number: int) -> None:
        # Nodes count alike, so those that share a file write each one once.
        self._write(str(number), final=False)
        self._timer = self._loop.call_later(self._intervals.next_delay(), self._tick, number + 1)

    def _write(self, key: str, *, final: bool) -> None:
        cells = self._page.read()
        if not cells[layout.ENTERED_AT]:
            return
        has_stepped = cells[layout.HAS_STEPPED]
        fields: dict[str, object] = {
            "generation": self._generation.number,
            "first_step": int(cells[layout.FIRST_INDEX]) if has_stepped else None,
            "step": int(cells[layout.NEXT_INDEX]) if has_stepped else None,
            "steps": int(cells[layout.FINISHED]),
            "step_seconds": round(cells[layout.SECONDS], _DECIMALS),
        }
        to_unix_time = time.time() - time.monotonic()
        for name, cell in _TIME_CELLS.items():
            fields[name] = round(cells[cell] + to_unix_time, _DECIMALS) if cells[cell] else None
        fields["final"] = final
        self._events.write("progress", f"{self._generation.ticket}/progress/{key}", fields)
