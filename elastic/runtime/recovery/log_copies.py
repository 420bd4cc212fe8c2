"""Keeps copies of the logs that the script's set-up makes, since a restart makes them anew.

The set-up may empty a file before any of our code has run, so it cannot be moved aside then. A
copy also outlasts a second kill, whenever that comes.
"""

import contextlib
import hashlib
import io
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from elastic.runtime.recovery.append_journal import AppendJournal
from elastic.runtime.recovery.context import RecoveryContext

log = logging.getLogger(__name__)

# So much of what has been copied is compared again, to notice a file that is rewritten.
_COMPARED_BYTES = 256
_BLOCK_BYTES = 1 << 20
_MAX_PATH_BYTES = 4096
# A log to which other ranks add so many times as much as this one is left to rank 0.
_MAX_SHARERS = 16
# In seconds, for ranks that start a little apart, and a file server's clock.
_CLOCK_TOLERANCE = 2.0


class _LogCopy:
    """The copies of one log. Each has the log's path, a zero byte, and its content."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._header = os.fsencode(path) + b"\0"
        # They stay open, since on a network filesystem that costs far more than a write.
        self._files: list[io.FileIO] = []
        self._size = 0
        self._tail = b""
        self._first_size = size
        self.has_failed = False
        self.own_bytes = 0

    def update(self, names: list[Path]) -> None:
        """Copies what is new. `names` are where to, of which one is enough."""
        with io.FileIO(self._path) as source:
            if not self._files:
                self._open(names, mode=os.fstat(source.fileno()).st_mode & 0o666)
            source.seek(self._size - len(self._tail))
            if source.read(len(self._tail)) != self._tail:
                self._size = source.seek(0)
                self._tail = b""
            is_whole = not self._size
            while block := source.read(_BLOCK_BYTES):
                for file in self._files:
                    os.pwrite(file.fileno(), block, len(self._header) + self._size)
                self._size += len(block)
                self._tail = (self._tail + block)[-_COMPARED_BYTES:]
        if is_whole:
            # Only now, so that a kill never finds the copy empty.
            for file in self._files:
                file.truncate(len(self._header) + self._size)

    def _open(self, names: list[Path], *, mode: int) -> None:
        for name in names:
            try:
                file = io.FileIO(os.open(name, os.O_WRONLY | os.O_CREAT, mode), "w")
                file.write(self._header)
                self._files.append(file)
            except OSError as error:
                log.debug("%s cannot be written: %s", name, error)
                if name == names[-1] and not self._files:
                    raise

    @property
    def is_mostly_of_others(self) -> bool:
        return self._size - self._first_size > _BLOCK_BYTES + _MAX_SHARERS * self.own_bytes

    def remove(self, names: list[Path]) -> None:
        for file in self._files:
            with contextlib.suppress(OSError):
                file.close()
        for name in names:
            with contextlib.suppress(OSError):
                name.unlink()


class LogCopies:
    """Copies this rank's logs as they grow, and puts them back when a restart resumes."""

    def __init__(self, context: RecoveryContext, journal: AppendJournal) -> None:
        self._context = context
        self._journal = journal
        # None for a file that needs no copy.
        self._copies: dict[Path, _LogCopy | None] = {}
        self._grown: set[Path] = set()
        self._put_back: set[Path] = set()
        # When the last set-up ended. None until the script has reached the place it goes on from.
        self._resumed_at: float | None = None

    def start(self, *, is_new_run: bool) -> None:
        """Begins to copy, once nothing more is to be put back."""
        if is_new_run and self._resumed_at is None:
            self._journal.remove_log_copies(with_lasting=True)
        self._resumed_at = time.time()

    def watch(self, path: Path, status: os.stat_result, *, is_emptied: bool) -> None:
        """Notes a text file that is open, with "w" if it `is_emptied` and otherwise with "a"."""
        if self._resumed_at is None or path in self._copies:
            return
        is_made_by_loop = not status.st_size and status.st_mtime > self._resumed_at
        is_needed = is_emptied or (_is_recent(status) and not is_made_by_loop)
        self._copies[path] = _LogCopy(path, status.st_size) if is_needed else None

    def note(self, path: Path, length: int) -> None:
        """Notes that this process writes so many bytes to the file."""
        if copy := self._copies.get(path):
            copy.own_bytes += length
            self._grown.add(path)

    def update(self) -> None:
        """Copies what has been added. It comes before a snapshot, which never repeats that."""
        while self._grown:
            path = self._grown.pop()
            copy = self._copies[path]
            if copy is None:
                continue
            try:
                copy.update(self._journal.log_copies_for(_digest(path)))
            except FileNotFoundError as error:
                log.debug("%s is not copied: %s", path, error)
            except OSError as error:
                level = logging.DEBUG if copy.has_failed else logging.WARNING
                log.log(level, 'a restart may empty %s, so open it with "a": %s', path, error)
                copy.has_failed = True
            if self._context.rank and copy.is_mostly_of_others:
                self.forget(path)

    def forget(self, path: Path) -> None:
        """Removes a file's copies, and makes no more."""
        if copy := self._copies.get(path):
            self._copies[path] = None
            copy.remove(self._journal.log_copies_for(_digest(path)))

    def put_back(self, emptied: set[Path]) -> set[Path]:
        """Gives logs that the set-up has made anew their old content. All ranks call it.

        `emptied` are the files that are open with "w". It returns those that any rank has changed.
        """
        contents: dict[Path, bytes] = {}

        def find() -> list[str]:
            for path, content in self._read_copies(emptied).items():
                with _warning_of_loss(path):
                    if self._lacks(path, content, is_emptied=path in emptied):
                        contents[path] = content
            return list(map(str, contents))

        def empty() -> None:
            for path in contents:
                with _warning_of_loss(path):
                    os.truncate(path, 0)

        def fill() -> None:
            for path, content in contents.items():
                with _warning_of_loss(path), io.BufferedRandom(io.FileIO(path, "r+")) as file:
                    file.write(content)

        # One after the other, since ranks may share a log, and have copies of different lengths.
        ranks = self._context.rank_sync("put back the logs")
        ranks.gather(lambda: None)
        changed = {Path(name) for names in ranks.gather(find) for name in names}
        if changed:
            ranks.gather(empty)
            ranks.gather(fill)
        self._put_back.update(contents)
        return changed

    def _read_copies(self, emptied: set[Path]) -> dict[Path, bytes]:
        """Returns the longest copy of each log that the set-up has written."""
        contents: dict[Path, bytes] = {}
        for name in self._journal.find_log_copies():
            with _warning_of_loss(name), name.open("rb") as file:
                header = file.read(_MAX_PATH_BYTES).partition(b"\0")[0]
                path = Path(os.fsdecode(header))
                # What the user has removed or edited between two launches stays so.
                if path.is_file() and (path in emptied or _is_recent(path.stat())):
                    file.seek(len(header) + 1)
                    contents[path] = max(contents.get(path, b""), file.read(), key=len)
        return contents

    def _lacks(self, path: Path, content: bytes, *, is_emptied: bool) -> bool:
        # Repeated code may have added to one since it was put back.
        if is_emptied or path in self._put_back:
            return bool(content)
        return path.stat().st_size < len(content)


@contextlib.contextmanager
def _warning_of_loss(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning("the earlier lines of %s cannot be put back: %s", path, error)


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _is_recent(status: os.stat_result) -> bool:
    return status.st_mtime > process_start() - _CLOCK_TOLERANCE


def process_start() -> float:
    """Returns when this process started, to compare with a file's times."""
    # Not `create_time` alone, which is off by as much as a second.
    since_boot = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
