"""All that a launcher writes, on one thread for the screen and one for files.

A paused terminal, a full pipe or a slow disk holds up the workers that write to it, but never
the heartbeats.
"""

import asyncio
import contextlib
import functools
import json
import os
import queue
import re
import select
import threading
from collections.abc import Callable

from elastic.formatting import seconds

# MERGED
# Many workers' bytes on one screen: whole lines, a prefix on each, and progress bars in place.


_LONGEST_HELD = 1 << 20
# Where a line begins or is drawn again, if anything follows.
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")


class LineBuffer:
    """Holds one stream's bytes back until their line is whole, or is a progress bar."""

    def __init__(self) -> None:
        self._held = b""
        self._showing_line = False

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def feed(self, data: bytes) -> bytes:
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        continued = self._showing_line and not newline
        self._showing_line = continued or b"\r" in rest or len(rest) > _LONGEST_HELD
        if self._showing_line:
            self._held = b""
            return lines + newline + rest
        self._held = rest
        return lines + newline

    def release(self) -> bytes:
        """Give up waiting for the end of the line, as for a prompt."""
        held = self._held
        self._held = b""
        self._showing_line |= bool(held)
        return held


class Screen:
    """Knows who has left a line open, so that nobody else writes into it."""

    def __init__(self, terminal: bool) -> None:
        self._terminal = terminal
        self._owner: object = None
        self._at_column_zero = True
        self._bar = False

    def render(self, source: object, prefix: bytes, data: bytes) -> bytes:
        start = b""
        fresh = self._at_column_zero
        if self._owner not in (None, source):
            # Bars of several ranks take turns on one line of a terminal.
            overwrite = self._terminal and self._bar and b"\r" in data.partition(b"\n")[0][:-1]
            start = b"\r\x1b[K" if overwrite else b"\n"
            fresh = True
        elif self._owner is source and data.startswith((b"\n", b"\r")):
            fresh = False

        parts = _LINE_START.split(data)
        for index, part in enumerate(parts):
            begins_line = index > 0 or fresh
            # torch puts the same prefix on its tracebacks.
            if begins_line and part != b"\r" and not part.startswith(prefix):
                parts[index] = prefix + part
        last_line = data.rpartition(b"\n")[2]
        self._owner = source if last_line else None
        self._bar = b"\r" in last_line
        self._at_column_zero = data.endswith((b"\n", b"\r"))
        return start + b"".join(parts)

    def end_line(self, source: object) -> bytes:
        return self.render(source, b"", b"\n") if self._owner is source else b""


_BACKLOG_LIMIT = 1 << 20


class _Lane:
    """Jobs that may block, run in order."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], int]] = queue.SimpleQueue()
        # Each is written by one thread only.
        self.queued = self.done = 0
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        self.queued += size
        self._jobs.put((job, size))

    def _work(self) -> None:
        while True:
            job, size = self._jobs.get()
            # A reader that has gone, as after `| head`, is no reason to stop training.
            with contextlib.suppress(OSError, RuntimeError):
                job()
            self.done += size


class Console:
    def __init__(self, relay: int | None = None) -> None:
        """With `relay`, our own messages go to the launcher that started this node."""
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._screen = _Lane("screen")
        self._files = _Lane("files")
        self._when_drained: list[Callable[[], None]] = []
        out = Screen(os.isatty(1))
        shared = os.path.samestat(os.fstat(1), os.fstat(2))
        self._screens = {1: out, 2: out if shared else Screen(os.isatty(2))}

    @property
    def congested(self) -> bool:
        return self._backlog > _BACKLOG_LIMIT

    @property
    def _backlog(self) -> int:
        return sum(lane.queued - lane.done for lane in (self._screen, self._files))

    def when_drained(self, callback: Callable[[], None]) -> None:
        if not self._when_drained:
            tell = functools.partial(self._loop.call_soon_threadsafe, self._drained)
            after_files = functools.partial(self._screen.submit, tell)
            self._files.submit(lambda: self._loop.call_soon_threadsafe(after_files))
        self._when_drained.append(callback)

    def say(self, text: str, prefix: str = "[elastic] ") -> None:
        if (relay := self._relay) is not None:
            line = json.dumps([text, prefix]).encode() + b"\n"
            self._screen.submit(lambda: write_lines(relay, line), len(line))
        else:
            self.show(2, self, prefix.encode(), f"{text}\n".encode(errors="backslashreplace"))

    def show(self, fd: int, source: object, prefix: bytes, data: bytes) -> None:
        if data:
            self._write(fd, self._screens[fd].render(source, prefix, data))

    def end_line(self, fd: int, source: object) -> None:
        self._write(fd, self._screens[fd].end_line(source))

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        """Run a job on files, in order with the others."""
        self._files.submit(job, size + 1)

    def say_from_job(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self.say, text)

    async def flush(self, patience: float, patience_with_files: float) -> None:
        """Gives up on a reader, and on files, that take nothing for so many seconds."""
        if not await self._drain(self._files, patience_with_files):
            stalled = f"their storage took nothing for {seconds(patience_with_files)}"
            self.say(f"the log and event files are incomplete: {stalled}.", "elastic-run: ")
        if not await self._drain(self._screen, patience) and select.select([], [2], [], 0)[1]:
            lost = f"up to {self._screen.queued - self._screen.done:,} bytes of output are lost"
            with contextlib.suppress(OSError):
                os.write(
                    2, f"elastic-run: {lost}: none was taken for {seconds(patience)}.\n".encode()
                )

    async def _drain(self, lane: _Lane, patience: float) -> bool:
        """Returns whether the lane has done its jobs, and not stood still for that long."""
        drained = asyncio.Event()
        lane.submit(lambda: self._loop.call_soon_threadsafe(drained.set))
        done = -1
        while not drained.is_set() and lane.done != done:
            done = lane.done
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(drained.wait(), patience)
        return drained.is_set()

    def _write(self, fd: int, data: bytes) -> None:
        if data:
            self._screen.submit(lambda: write_lines(fd, data), len(data))

    def _drained(self) -> None:
        callbacks = self._when_drained
        self._when_drained = []
        for callback in callbacks:
            callback()


def write_lines(fd: int, data: bytes) -> None:
    """In pieces that end with a line and that a pipe keeps whole, since nodes may share one."""
    start = 0
    while start < len(data):
        end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1
        if not end or len(data) - start <= select.PIPE_BUF:
            end = data.find(b"\n", start + select.PIPE_BUF) + 1 or len(data)
        try:
            start += os.write(fd, data[start:end])
        except BlockingIOError:
            select.select([], [fd], [])
