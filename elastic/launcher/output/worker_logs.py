"""Where a worker's stdout and stderr go."""

import asyncio
import contextlib
import os
import string
import tempfile
import termios
import tty
import urllib.parse
from pathlib import Path

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import UsageError
from elastic.launcher.output.console import Console, LineBuffer

_TAIL_BYTES = 16_000
# A person is waiting for an unfinished line on a terminal: it may be a prompt.
_PROMPT_DELAY = 0.5
_STREAM_NAMES = {1: "stdout", 2: "stderr"}


class LogFile:
    """Opened and written on a thread of the console's. A full disk costs the log, not the job."""

    def __init__(self, path: Path, console: Console) -> None:
        self.path = path
        self._console = console
        self._fd: int | None = None
        self._failed = False
        self.write(b"")

    def write(self, data: bytes) -> None:
        self._console.submit(lambda: self._write(data), len(data))

    def close(self) -> None:
        self._console.submit(self._close)

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def _write(self, data: bytes) -> None:
        if self._failed:
            return
        try:
            if self._fd is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:
            self._failed = True
            self._console.say_from_job(f"cannot write {self.path}: {error.strerror}")


class WorkerStream:
    """One of a worker's two outputs. `worker_end` is for the worker, and closed by the caller."""

    def __init__(
        self,
        console: Console,
        fd: int,
        prefix: bytes | None,
        files: list[LogFile],
        filtered: tuple[LogFile, tuple[str, ...]] | None,
    ) -> None:
        """No prefix keeps the stream off the console."""
        self.tail = b""
        self._files = files
        self._console = console
        self._fd = fd
        self._prefix = prefix
        self._filtered = filtered
        self._lines = LineBuffer()
        self._loop = asyncio.get_running_loop()
        self._prompt: asyncio.TimerHandle | None = None
        self._terminal = prefix is not None and os.isatty(fd)
        if self._terminal and not files:
            self._source, self.worker_end = _terminal_like(fd, len(prefix or b""))
        else:
            self._source, self.worker_end = os.pipe()
        os.set_blocking(self._source, False)
        self._open = True
        self._resume()

    def drain(self) -> None:
        """Take in what has been written so far, even if a child of the worker keeps writing."""
        for _ in range(64):
            if not (self._open and self._read()):
                break

    def close(self) -> None:
        self.drain()
        self._finish()

    def _resume(self) -> None:
        if self._open:
            self._loop.add_reader(self._source, self._on_readable)

    def _on_readable(self) -> None:
        if self._read() and self._console.congested:
            self._loop.remove_reader(self._source)
            self._console.when_drained(self._resume)

    def _read(self) -> bool:
        try:
            data = os.read(self._source, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:
            data = b""  # A terminal's way to say that its other end is closed.
        if not data:
            self._finish()
            return False
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        for file in self._files:
            file.write(data)
        self._show(self._lines.feed(data))
        if self._prompt:
            self._prompt.cancel()
        if self._terminal and self._lines.holding:
            self._prompt = self._loop.call_later(_PROMPT_DELAY, self._release)
        return True

    def _release(self) -> None:
        self._show(self._lines.release())

    def _show(self, data: bytes) -> None:
        if self._prefix is not None:
            self._console.show(self._fd, self, self._prefix, data)
        if self._filtered:
            file, texts = self._filtered
            for line in data.splitlines():
                if any(os.fsencode(text) in line for text in texts):
                    file.write((self._prefix or b"") + line + b"\n")

    def _finish(self) -> None:
        if not self._open:
            return
        self._open = False
        self._loop.remove_reader(self._source)
        os.close(self._source)
        self._release()
        self._console.end_line(self._fd, self)
        for file in (*self._files, self._filtered and self._filtered[0]):
            if file:
                file.close()


class WorkerLogs:
    def __init__(self, config: LaunchConfig, console: Console) -> None:
        self._config = config
        self._console = console
        self._root: Path | None = None
        if directory := config.logs.directory:
            self._root = Path(directory).absolute()
            try:
                self._root.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._root).close()
            except OSError as error:
                why = "it is a file" if self._root.is_file() else error.strerror
                raise UsageError(
                    f"cannot write to --log-dir {directory}: {why}. Name a folder that you own."
                ) from None
            if config.paddle and config.paddle.overwrites_logs:
                for old in self._root.glob("workerlog.[0-9]*"):
                    with contextlib.suppress(OSError):
                        os.truncate(old, 0)
        elif any(config.logs.to_file) or any(config.logs.filters):
            self._root = Path(tempfile.mkdtemp(prefix="elastic-logs-"))
            console.say(f"log files are in {self._root}; --log-dir chooses the folder")

    def open(self, run: str, generation: int, rank: int, local_rank: int, fd: int) -> WorkerStream:
        logs = self._config.logs
        name = _STREAM_NAMES[fd]
        files = []
        filtered = None
        if self._root is not None:
            run_folder = f"{_file_name(self._config.rendezvous.job)}_{_file_name(run)}"
            folder = self._root / run_folder / f"generation_{generation}"
            if logs.to_file[local_rank] & fd:
                files.append(LogFile(folder / f"rank_{rank}" / f"{name}.log", self._console))
                files += self._paddles_file(self._root, rank, local_rank)
            if texts := logs.filters[fd - 1]:
                filtered = LogFile(folder / f"filtered_{name}.log", self._console), texts
        prefix = string.Template(logs.prefix_template).safe_substitute(
            role_name=self._config.flags.role, rank=rank, local_rank=local_rank
        )
        shown = logs.to_console[local_rank] & fd
        return WorkerStream(
            self._console, fd, os.fsencode(prefix) if shown else None, files, filtered
        )

    def _paddles_file(self, root: Path, rank: int, local_rank: int) -> list[LogFile]:
        """Where Paddle's launcher puts both streams of all of a worker's lives."""
        if not ((paddle := self._config.paddle) and paddle.is_certain):
            return []
        path = root / f"workerlog.{rank if self._config.flags.local_nodes else local_rank}"
        return [LogFile(path, self._console)]


def _file_name(text: str) -> str:
    return urllib.parse.quote(os.fsencode(text), safe="")[:100]


def _terminal_like(fd: int, indent: int) -> tuple[int, int]:
    """A terminal for the worker, because progress bars size themselves to one, or hide without."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    tty.setraw(theirs)
    with contextlib.suppress(termios.error):
        rows, columns = termios.tcgetwinsize(fd)
        termios.tcsetwinsize(theirs, (rows, max(columns - indent, 20) if columns else 0))
    return ours, theirs
