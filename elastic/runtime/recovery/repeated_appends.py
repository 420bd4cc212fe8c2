"""Keeps repeated code from appending to a file what it had appended before the restart.

It drops those writes, and never cuts a file back, since others may be appending to it too. A
journal says what was appended. Where that is gone, it goes by the file's text and age. A text file
that is kept open with "w" counts as appended to, since `LogCopies` gives it its lines back.
"""

import atexit
import builtins
import contextlib
import fcntl
import functools
import gc
import io
import logging
import os
import pkgutil
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from elastic.runtime.recovery.append_journal import AppendJournal, EarlierLines, Place
from elastic.runtime.recovery.log_copies import LogCopies, process_start

log = logging.getLogger(__name__)

# The outermost first.
_FILE_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")
_NUMPY_HEADER = b"\x93NUMPY"


class _EarlierContent:
    """What a file had when this process first repeated code that appends to it."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self._path = path
        self._inode = status.st_ino
        self._size = status.st_size
        # Otherwise the top of the script may have begun it anew.
        self.is_untouched = status.st_size > 0 and status.st_mtime < process_start()
        # Where the text ends that has been repeated so far.
        self._position = 0

    @functools.cached_property
    def _content(self) -> bytes:
        with self._path.open("rb") as file:
            # With a break before each line, so that the end of a line matches nothing.
            return b"\n" + file.read(self._size)

    def is_start_of(self, status: os.stat_result) -> bool:
        """Returns False for a file that has been replaced or emptied since."""
        return status.st_ino == self._inode and status.st_size >= self._size

    def release(self) -> None:
        """Frees the memory that the content takes."""
        vars(self).pop("_content", None)

    def skip(self, text: bytes, *, if_unique: bool) -> bool:
        """Moves on past that text. Returns False if the rest of the file lacks it."""
        if self._position and self._content.startswith(text, self._position + 1):
            self._position += len(text)
            return True
        start = self._content.find(b"\n" + text, self._position)
        if start < 0 or (if_unique and start != self._content.rfind(b"\n" + text)):
            return False
        self._position = start + len(text)
        return True


class _WriteFilter:
    """Stands in for the `write` of a file that is open for appending, below its buffers."""

    def __init__(
        self,
        raw: io.FileIO,
        path: Path,
        *,
        is_text: bool,
        note: Callable[..., None],
        copies: LogCopies,
    ) -> None:
        self._fd = raw.fileno()
        self.path = path
        self.earlier: EarlierLines | _EarlierContent | None = None
        self._note = note
        self._copies = copies
        self._is_text = is_text
        self._appends = "a" in raw.mode
        # Where the last write has ended, in a file that is open with "w".
        self._end = 0 if self._appends else raw.tell()
        self._lets_all_through = False
        self._writer = _this_thread()
        self._has_dropped = False
        self._has_written = False
        # Whether the first run is known to have come as far as these writes.
        self.is_repeat = False

    def __call__(self, data: Any) -> int:
        chunk = bytes(data)
        self._copies.note(self.path, len(chunk))
        expected = self._next_offset()
        # A file that the script rewinds is no log.
        if expected < self._end:
            self._copies.forget(self.path)
            self._lets_all_through = True
        # The array that follows it may not be written through Python.
        if not self._is_text and _NUMPY_HEADER in chunk:
            self._lets_all_through = True
        if self._lets_all_through or self._writer != _this_thread():
            self._has_written = True
            return os.write(self._fd, chunk)
        new = self._new_part_of(chunk)
        if not new:
            self._has_dropped = True
            return len(chunk)
        self._has_written = True
        # Ahead of the write, which a kill may follow at once.
        self._note(offset=expected, data=new)
        written = os.write(self._fd, new)
        offset = os.lseek(self._fd, 0, os.SEEK_CUR) - written
        if offset != expected:
            self._note(offset=offset, data=new)
        if not self._appends:
            self._end = offset + written
        return len(chunk) - len(new) + written

    def _next_offset(self) -> int:
        if self._appends:
            return os.fstat(self._fd).st_size
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    def expect_own_flush(self) -> None:
        """Prepares for a flush that the first run may not have had."""
        # The rest of a record goes the way of its beginning.
        self.is_repeat = self.is_repeat and self._has_dropped

    def _new_part_of(self, chunk: bytes) -> bytes:
        earlier = self.earlier
        if isinstance(earlier, EarlierLines):
            return b"" if self.is_repeat else earlier.new_part_of(chunk, is_text=self._is_text)
        return b"" if earlier and self._is_in_file(chunk, earlier) else chunk

    def _is_in_file(self, chunk: bytes, earlier: _EarlierContent) -> bool:
        if self._has_written:
            return False
        is_found = False
        try:
            # A line that the file has several times, such as a separator, may be a new one.
            is_doubtful = not (self.is_repeat or self._has_dropped)
            is_found = self._is_text and earlier.skip(chunk, if_unique=is_doubtful)
        except OSError as error:
            log.debug("a file that the script appends to cannot be read: %s", error)
        # It need not be the same text, which may have a duration in it.
        return is_found or (self.is_repeat and earlier.is_untouched)


class _Open(functools.partial[Any]):
    """Stands in for `open`, which `datasets` pickles with any function that calls it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("io:open",)


class RepeatedAppends:
    """Filters what the script appends through Python's files between `begin` and `end`."""

    def __init__(self, journal: AppendJournal, copies: LogCopies) -> None:
        self._journal = journal
        self._copies = copies
        self._place = Place("")
        # Of the files that the code at that place has opened.
        self._lines: dict[Path, EarlierLines | None] = {}
        self._sizes: dict[Path, int] = {}
        self._earlier: dict[Path, _EarlierContent] = {}
        self._filtered: weakref.WeakKeyDictionary[Any, _WriteFilter] = weakref.WeakKeyDictionary()
        self._writer: tuple[int, int] | None = None
        self._had_finished = False
        self._is_rerun = False
        self._stack = contextlib.ExitStack()
        # What the last search for open files has found, and the descriptors that there were.
        self._open_files: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searched: object = None
        atexit.register(self._end_at_exit)

    def put_back_logs(self) -> None:
        """Gives the logs that the set-up has emptied their lines back, while `paused`."""
        files = {file: _path_of(file) for file in self._find_open_files()}
        for file in files:
            # Or a header would follow the lines.
            with contextlib.suppress(OSError):
                file.flush()
        changed = self._copies.put_back({files[file] for file in files if _is_kept_log(file)})
        for file, path in files.items():
            if path in changed:
                self._earlier.pop(path, None)
                with contextlib.suppress(OSError):
                    file.seek(0, os.SEEK_END)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops filtering for a while, and then looks for open files anew."""
        was_filtering = self._writer is not None
        self._stop_filtering()
        yield
        if was_filtering:
            self.begin(self._place, is_rerun=self._is_rerun, had_finished=self._had_finished)

    def begin(self, place: Place, *, is_rerun: bool = False, had_finished: bool = False) -> None:
        """Starts to filter. The flags say whether the code is known to have run, and to its end."""
        self.end()
        self._place = place
        self._lines = {}
        self._is_rerun = is_rerun or had_finished
        self._had_finished = had_finished
        self._writer = _this_thread()
        for file in self._find_open_files():
            self._filter(file)
        for module in (builtins, io):
            self._stack.callback(setattr, module, "open", module.open)
            vars(module)["open"] = _Open(self._open, module.open)

    def begin_step(self, place: Place) -> None:
        """Does as `begin`. After another step it costs nothing, unless a file is open."""
        if not (self._place.is_step and self._writer):
            self.begin(place)
            return
        self._place = place
        self._lines = {}
        for write in self._filtered.values():
            write.earlier = self._lines_of(write.path)

    def end_step(self) -> None:
        """Writes out the step's lines, which a restart from a later state would not repeat."""
        for file in list(self._filtered):
            # It may have been closed or detached.
            with contextlib.suppress(ValueError):
                file.flush()
        self._copies.update()

    def end(self) -> None:
        """Lets all writes through again."""
        self._stop_filtering()
        self._copies.update()

    def _stop_filtering(self) -> None:
        self._stack.close()
        is_script = self._writer == _this_thread()
        self._writer = None
        while self._filtered:
            file, write = self._filtered.popitem()
            # It may have been closed or detached.
            with contextlib.suppress(ValueError):
                raw = _raw_of(file)
                write.expect_own_flush()
                if is_script:
                    file.flush()
                del raw.write
        for earlier in self._earlier.values():
            earlier.release()
        self._journal.close()

    def _end_at_exit(self) -> None:
        is_finished = self._writer == _this_thread() and not hasattr(sys, "last_value")
        # The copies lack what follows the last loop, since a later launch writes that again.
        self._stop_filtering()
        if is_finished and not self._place.is_step:
            self._journal.remove()

    def _find_open_files(self) -> list[Any]:
        """Returns those that may be added to. It searches the heap only for new ones."""
        descriptors = _writing_descriptors()
        files = list(filter(_may_grow, self._open_files))
        if descriptors and self._searched != (descriptors, len(files)):
            # Going by `type` wakes no lazy module.
            found = (each for each in gc.get_objects() if type(each) in _FILE_KINDS)
            files = list(filter(_may_grow, found))
            self._open_files = weakref.WeakSet(files)
            self._searched = descriptors, len(files)
        return sorted(files, key=lambda file: _FILE_KINDS.index(type(file)))

    def _open(self, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        file = original(*arguments, **keywords)
        if self._writer == _this_thread() and _is_appending(file):
            self._filter(file)
        return file

    def _filter(self, file: Any) -> None:
        if not _may_grow(file) or "write" in vars(_raw_of(file)):
            return
        is_text = isinstance(file, io.TextIOWrapper)
        # Without lines, only a part of a record might be found to be a repeat.
        if self._place.is_step and not is_text:
            return
        raw = _raw_of(file)
        # What it holds now is not of the repeated code.
        file.flush()
        status = os.fstat(raw.fileno())
        path = _path_of(file)
        if not stat.S_ISREG(status.st_mode):
            return
        if is_text:
            self._copies.watch(path, status, is_emptied=_is_kept_log(file))
        note = functools.partial(self._note, path)
        write = _WriteFilter(raw, path, is_text=is_text, note=note, copies=self._copies)
        write.earlier = self._earlier_of(path, status)
        write.is_repeat = self._had_finished
        raw.write = write
        self._filtered[file] = write

    def _note(self, path: Path, *, offset: int, data: bytes) -> None:
        self._journal.note(path, self._place, offset=offset, data=data)

    def _lines_of(self, path: Path) -> EarlierLines | None:
        if path not in self._lines:
            text = self._journal.appended_before(path, self._place, had_finished=self._had_finished)
            self._lines[path] = EarlierLines(text) if text else None
        return self._lines[path]

    def _earlier_of(
        self, path: Path, status: os.stat_result
    ) -> EarlierLines | _EarlierContent | None:
        # The script may have begun the file anew since it last had it open.
        if status.st_size < self._sizes.get(path, 0):
            self._lines.pop(path, None)
        self._sizes[path] = status.st_size
        lines = self._lines_of(path)
        if lines or not self._is_rerun:
            return lines
        earlier = self._earlier.get(path)
        if earlier is None or not earlier.is_start_of(status):
            earlier = _EarlierContent(path, status)
            self._earlier[path] = earlier
        return earlier


def _is_appending(file: Any) -> bool:
    try:
        raw = _raw_of(file)
        return isinstance(raw, io.FileIO) and not raw.closed and "a" in raw.mode
    except ValueError:
        # It has been detached.
        return False


def _is_kept_log(file: Any) -> bool:
    """Returns whether it is a text file that has been opened by its name, with "w"."""
    if not (isinstance(file, io.TextIOWrapper) and "w" in getattr(file, "mode", "")):
        return False
    try:
        raw = _raw_of(file)
        is_named = isinstance(raw, io.FileIO) and not isinstance(raw.name, int)
        # Not /dev/stdout, whose file is the shell's or the launcher's.
        return is_named and raw.seekable() and not os.fsdecode(raw.name).startswith(_STREAMS)
    except ValueError:
        # It has been closed or detached.
        return False


def _may_grow(file: Any) -> bool:
    return _is_appending(file) or _is_kept_log(file)


def _path_of(file: Any) -> Path:
    return Path(os.path.realpath(f"/proc/self/fd/{file.fileno()}"))


def _writing_descriptors() -> set[tuple[int, int]]:
    """Returns each with its file's inode."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_written = descriptor > 2 and stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE
            # Every worker has one with no name, for its stacks.
            if status.st_nlink and (is_written or flags & os.O_APPEND):
                found.add((descriptor, status.st_ino))
    return found


def _raw_of(file: Any) -> Any:
    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    return getattr(binary, "raw", binary)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
