"""Carries a worker's stdout and stderr to the console and to log files."""

import asyncio
import contextlib
import logging
import os
import string
import tempfile
import termios
import tty
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import UsageError
from elastic.launcher.output.console import STDERR, STDOUT, Console
from elastic.launcher.output.lines import LineBuffer

_log = logging.getLogger(__name__)

_STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_TAIL_BYTES = 16_000
_READ_BYTES = 1 << 16
_MOST_DRAINING_READS = 64
# A person is waiting for an unfinished line on a terminal: it may be a prompt.
_PROMPT_DELAY = 0.5
_LONGEST_FILE_NAME = 100
_FEWEST_COLUMNS = 20


class LogFile:
    """A file that the console's thread opens and writes. A full disk costs the log, not the job."""

    def __init__(self, path: Path, console: Console) -> None:
        self._path = path
        self._console = console
        self._fd: int | None = None
        self._has_failed = False
        # So that it exists even if the worker prints nothing.
        self.write(b"")

    def write(self, data: bytes) -> None:
        self._console.submit(lambda: self._write(data), len(data))

    def close(self) -> None:
        self._console.submit(self._close)

    def _write(self, data: bytes) -> None:
        if self._has_failed:
            return
        try:
            if self._fd is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                written = os.write(self._fd, data)
                data = data[written:]
        except OSError as error:
            self._has_failed = True
            self._console.say_threadsafe(f"cannot write {self._path}: {error.strerror}")

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


@dataclass(frozen=True)
class LineFilter:
    """The file that gets a copy of each line that has one of the texts."""

    texts: list[bytes]
    file: LogFile


class WorkerStream:
    """Reads one of a worker's two outputs. The caller hands it `worker_end`, and closes that."""

    def __init__(
        self,
        console: Console,
        fd: int,
        *,
        prefix: bytes | None,
        files: list[LogFile],
        line_filter: LineFilter | None,
    ) -> None:
        """`fd` is stdout or stderr. With no `prefix`, the stream stays off the console."""
        # The end of what the worker has written, for the report of a failure.
        self.tail = b""
        self._console = console
        self._fd = fd
        self._prefix = prefix
        self._files = files
        self._filter = line_filter
        self._lines = LineBuffer()
        self._loop = asyncio.get_running_loop()
        self._prompt_timer: asyncio.TimerHandle | None = None
        self._on_terminal = prefix is not None and os.isatty(fd)
        if self._on_terminal and not files:
            self._source, self.worker_end = _open_terminal_like(fd, indent=len(prefix or b""))
        else:
            self._source, self.worker_end = os.pipe()
        os.set_blocking(self._source, False)
        self._is_open = True
        self._resume_reading()

    def drain(self) -> None:
        """Takes in what has been written so far, even if a child of the worker keeps writing."""
        for _ in range(_MOST_DRAINING_READS):
            if not self._read():
                return

    def close(self) -> None:
        self.drain()
        self._finish()

    def _resume_reading(self) -> None:
        if self._is_open:
            self._loop.add_reader(self._source, self._on_readable)

    def _on_readable(self) -> None:
        got_data = self._read()
        if got_data and self._console.congested:
            # The worker then blocks on its full pipe, as it would with no launcher between.
            self._loop.remove_reader(self._source)
            self._console.when_drained(self._resume_reading)

    def _read(self) -> bool:
        """Passes on what one read gives. Returns whether it gave anything."""
        if not self._is_open:
            return False
        try:
            data = os.read(self._source, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            # A terminal's way to say that its other end is closed.
            data = b""
        if not data:
            self._finish()
            return False
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        for file in self._files:
            file.write(data)
        self._show(self._lines.feed(data))
        if self._prompt_timer:
            self._prompt_timer.cancel()
        if self._on_terminal and self._lines.holding:
            self._prompt_timer = self._loop.call_later(_PROMPT_DELAY, self._show_held)
        return True

    def _show_held(self) -> None:
        self._show(self._lines.release())

    def _show(self, data: bytes) -> None:
        if self._prefix is not None:
            self._console.show(self._fd, source=self, prefix=self._prefix, data=data)
        if self._filter:
            for line in data.splitlines():
                if any(text in line for text in self._filter.texts):
                    self._filter.file.write((self._prefix or b"") + line + b"\n")

    def _finish(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._loop.remove_reader(self._source)
        os.close(self._source)
        self._show_held()
        self._console.end_line(self._fd, self)
        for file in self._files:
            file.close()
        if self._filter:
            self._filter.file.close()


class WorkerLogs:
    """Opens each worker's streams, as `--log-dir`, `--redirects` and the other flags ask."""

    def __init__(self, config: LaunchConfig, console: Console) -> None:
        self._config = config
        self._console = console
        # None if no file is written.
        self._root: Path | None = None
        if config.logs.directory:
            self._root = _make_log_dir(config.logs.directory)
            if config.paddle and config.paddle.overwrites_logs:
                _empty_paddle_logs(self._root)
        elif any(config.logs.to_file) or any(config.logs.filters):
            self._root = Path(tempfile.mkdtemp(prefix="elastic-logs-"))
            console.say(f"log files are in {self._root}; --log-dir chooses the folder")

    def open(
        self, fd: int, *, run: str, generation: int, rank: int, local_rank: int
    ) -> WorkerStream:
        """Opens a worker's stdout or stderr. Its `fd` is also its bit in the flags' masks."""
        logs = self._config.logs
        name = _STREAM_NAMES[fd]
        files = []
        line_filter = None
        if self._root is not None:
            run_folder = f"{_file_name(self._config.rendezvous.job)}_{_file_name(run)}"
            folder = self._root / run_folder / f"generation_{generation}"
            if logs.to_file[local_rank] & fd:
                files.append(LogFile(folder / f"rank_{rank}" / f"{name}.log", self._console))
                files += self._paddle_files(self._root, rank, local_rank)
            texts = [os.fsencode(text) for text in logs.filters[fd - STDOUT]]
            if texts:
                file = LogFile(folder / f"filtered_{name}.log", self._console)
                line_filter = LineFilter(texts, file)
        prefix = None
        if logs.to_console[local_rank] & fd:
            template = string.Template(logs.prefix_template)
            role = self._config.flags.role
            prefix = os.fsencode(
                template.safe_substitute(role_name=role, rank=rank, local_rank=local_rank)
            )
        return WorkerStream(self._console, fd, prefix=prefix, files=files, line_filter=line_filter)

    def _paddle_files(self, root: Path, rank: int, local_rank: int) -> list[LogFile]:
        """Opens the file in which Paddle's launcher puts both streams, across restarts."""
        paddle = self._config.paddle
        if not (paddle and paddle.is_certain):
            return []
        # Local nodes share the folder.
        number = rank if self._config.flags.local_nodes else local_rank
        return [LogFile(root / f"workerlog.{number}", self._console)]


def _make_log_dir(directory: str) -> Path:
    root = Path(directory).absolute()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        why = "it is a file" if root.is_file() else error.strerror
        raise UsageError(
            f"cannot write to --log-dir {directory}: {why}. Name a folder that you own."
        ) from None
    return root


def _empty_paddle_logs(root: Path) -> None:
    for path in root.glob("workerlog.[0-9]*"):
        try:
            os.truncate(path, 0)
        except OSError as error:
            _log.debug("cannot empty %s: %s", path, error)


def _file_name(text: str) -> str:
    return urllib.parse.quote(os.fsencode(text), safe="")[:_LONGEST_FILE_NAME]


def _open_terminal_like(fd: int, indent: int) -> tuple[int, int]:
    """Opens a terminal for a worker, since progress bars size themselves to one, or hide without.

    Returns our end and the worker's.
    """
    try:
        ours, theirs = os.openpty()
    except OSError as error:
        _log.debug("a worker gets a pipe, and no terminal: %s", error)
        return os.pipe()
    tty.setraw(theirs)
    # Some terminals have no size.
    with contextlib.suppress(termios.error):
        rows, columns = termios.tcgetwinsize(fd)
        if columns:
            columns = max(columns - indent, _FEWEST_COLUMNS)
        termios.tcsetwinsize(theirs, (rows, columns))
    return ours, theirs
