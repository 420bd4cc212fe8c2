"""Does all of a launcher's writing, on one thread for the screen and one for files.

A paused terminal, a full pipe or a slow disk holds up the workers that write to it, but never
the heartbeats.
"""

import asyncio
import contextlib
import functools
import json
import logging
import os
import select
from collections.abc import Callable

from elastic.concurrency.threads import SerialExecutor
from elastic.formatting import seconds
from elastic.launcher.errors import ERROR_PREFIX
from elastic.launcher.output.lines import Screen

_log = logging.getLogger(__name__)

STDOUT = 1
STDERR = 2
_BACKLOG_LIMIT = 1 << 20


class _WriteQueue:
    """Runs writes in order on a thread, and counts their bytes."""

    def __init__(self, name: str) -> None:
        # The launcher must be able to say that the machine has run out of processes.
        self._executor = SerialExecutor(name, keeps_thread=True)
        # Each is written by one thread only.
        self.submitted = 0
        self.written = 0

    @property
    def backlog(self) -> int:
        return self.submitted - self.written

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        self.submitted += size
        self._executor.submit(functools.partial(self._run, job, size))

    def _run(self, job: Callable[[], object], size: int) -> None:
        try:
            job()
        # A reader that has gone, as after `| head`, is no reason to stop training. And the event
        # loop that a job reports to may have closed.
        except (OSError, RuntimeError) as error:
            _log.debug("a write failed: %s", error)
        except Exception:
            _log.exception("a write broke")
        self.written += size


class Console:
    """Shows messages and workers' output, and writes files, without blocking the event loop."""

    def __init__(self, relay: int | None = None) -> None:
        """With `relay`, our own messages go to the launcher that started this node."""
        self._relay = relay
        self._loop = asyncio.get_running_loop()
        self._screen_queue = _WriteQueue("screen")
        self._file_queue = _WriteQueue("files")
        self._drain_callbacks: list[Callable[[], None]] = []
        stdout = Screen(os.isatty(STDOUT))
        is_shared = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self._screens = {STDOUT: stdout, STDERR: stdout if is_shared else Screen(os.isatty(STDERR))}

    @property
    def congested(self) -> bool:
        """Whether so much is waiting to be written that workers' output should be left unread."""
        return self._screen_queue.backlog + self._file_queue.backlog > _BACKLOG_LIMIT

    def say(self, text: str, prefix: str = "[elastic] ") -> None:
        """Shows a message of the launcher's own."""
        if self._relay is None:
            data = f"{text}\n".encode(errors="backslashreplace")
            self.show(STDERR, source=self, prefix=prefix.encode(), data=data)
        else:
            self._write(self._relay, json.dumps([text, prefix]).encode() + b"\n")

    def say_threadsafe(self, text: str) -> None:
        """Does `say` from another thread, such as in a job of `submit`."""
        self._loop.call_soon_threadsafe(self.say, text)

    def show(self, fd: int, *, source: object, prefix: bytes, data: bytes) -> None:
        """Shows output on stdout or stderr, apart from the lines of any other `source`."""
        if data:
            self._write(fd, self._screens[fd].render(source, prefix, data))

    def end_line(self, fd: int, source: object) -> None:
        """Ends the line that `source` has left open, if any."""
        self._write(fd, self._screens[fd].end_line(source))

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        """Runs a job that writes `size` bytes to a file, in order with the others."""
        # One more, so that `flush` sees progress in a job with no bytes.
        self._file_queue.submit(job, size + 1)

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Calls back once all that was submitted so far has been written."""
        if not self._drain_callbacks:
            self._after(self._file_queue, lambda: self._after(self._screen_queue, self._on_drained))
        self._drain_callbacks.append(callback)

    async def flush(self, screen_timeout: float, *, file_timeout: float) -> None:
        """Waits for all to be written. Gives up on what takes nothing for so many seconds."""
        files_done = await self._drain(self._file_queue, file_timeout)
        if not files_done:
            stalled = f"their storage took nothing for {seconds(file_timeout)}"
            self.say(f"the log and event files are incomplete: {stalled}.", ERROR_PREFIX)
        screen_done = await self._drain(self._screen_queue, screen_timeout)
        if screen_done:
            return
        _, writable, _ = select.select([], [STDERR], [], 0)
        if writable:
            lost = f"up to {self._screen_queue.backlog:,} bytes of output are lost"
            message = f"{ERROR_PREFIX}{lost}: none was taken for {seconds(screen_timeout)}.\n"
            # There is nowhere else to say it.
            with contextlib.suppress(OSError):
                os.write(STDERR, message.encode())

    async def _drain(self, queue: _WriteQueue, timeout: float) -> bool:
        """Returns True once the queue is empty, or False if it stands still for `timeout`."""
        drained = asyncio.Event()
        self._after(queue, drained.set)
        while True:
            written_before = queue.written
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(drained.wait(), timeout)
            if drained.is_set() or queue.written == written_before:
                return drained.is_set()

    def _after(self, queue: _WriteQueue, callback: Callable[[], None]) -> None:
        """Calls back on the event loop, after the jobs that are in the queue now."""
        queue.submit(lambda: self._loop.call_soon_threadsafe(callback))

    def _write(self, fd: int, data: bytes) -> None:
        if data:
            self._screen_queue.submit(lambda: _write_lines(fd, data), len(data))

    def _on_drained(self) -> None:
        callbacks = self._drain_callbacks
        self._drain_callbacks = []
        for callback in callbacks:
            callback()


def _write_lines(fd: int, data: bytes) -> None:
    """Writes pieces that end with a line and that a pipe keeps whole, since nodes may share one."""
    start = 0
    while start < len(data):
        limit = start + select.PIPE_BUF
        end = data.rfind(b"\n", start, limit) + 1
        if not end or len(data) <= limit:
            # One line that is too long for that, or all the rest.
            end = data.find(b"\n", limit) + 1 or len(data)
        try:
            start += os.write(fd, data[start:end])
        except BlockingIOError:
            select.select([], [fd], [])
