"""Keeps repeated code from appending to a file what it had appended before the restart.

It drops those writes, and never cuts a file back, since others may be appending to it too.
"""

import atexit
import builtins
import contextlib
import functools
import gc
import io
import logging
import os
import stat
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

log = logging.getLogger(__name__)

# The outermost first.
_FILE_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class _EarlierContent:
    """What a file had when this process first repeated code that appends to it."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self._path = path
        self._inode = status.st_ino
        self._size = status.st_size
        # Otherwise the top of the script may have begun it anew.
        self.is_untouched = status.st_size > 0 and status.st_mtime < _process_start()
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

    def __init__(self, raw: io.FileIO, earlier: _EarlierContent, *, is_text: bool) -> None:
        self._fd = raw.fileno()
        self._earlier = earlier
        self._is_text = is_text
        self._writer = _this_thread()
        self._has_dropped = False
        self._has_written = False
        # Whether the first run is known to have come as far as these writes.
        self.is_repeat = False

    def __call__(self, data: Any) -> int:
        chunk = bytes(data)
        if self._writer == _this_thread() and self._is_in_file(chunk):
            self._has_dropped = True
            return len(chunk)
        self._has_written = True
        return os.write(self._fd, chunk)

    def expect_own_flush(self) -> None:
        """Prepares for a flush that the first run may not have had."""
        # The rest of a record goes the way of its beginning.
        self.is_repeat = self.is_repeat and self._has_dropped

    def _is_in_file(self, chunk: bytes) -> bool:
        if self._has_written:
            return False
        is_found = False
        try:
            # A line that the file has several times, such as a separator, may be a new one.
            is_doubtful = not (self.is_repeat or self._has_dropped)
            is_found = self._is_text and self._earlier.skip(chunk, if_unique=is_doubtful)
        except OSError as error:
            log.debug("a file that the script appends to cannot be read: %s", error)
        # It need not be the same text, which may have a duration in it.
        return is_found or (self.is_repeat and self._earlier.is_untouched)


class RepeatedAppends:
    """Filters what the script appends through Python's files between `begin` and `end`."""

    def __init__(self) -> None:
        self._earlier: dict[Path, _EarlierContent] = {}
        self._filtered: weakref.WeakKeyDictionary[Any, _WriteFilter] = weakref.WeakKeyDictionary()
        self._writer: tuple[int, int] | None = None
        self._had_finished = False
        self._stack = contextlib.ExitStack()

    def begin(self, *, had_finished: bool) -> None:
        """Starts to filter. `had_finished` is whether the code had run to its end before."""
        self.end()
        self._had_finished = had_finished
        self._writer = _this_thread()
        atexit.register(self.end)
        self._stack.callback(atexit.unregister, self.end)
        # Those that are open already. Going by `type` wakes no lazy module.
        found = [each for each in gc.get_objects() if type(each) in _FILE_KINDS]
        for file in sorted(found, key=lambda each: _FILE_KINDS.index(type(each))):
            self._filter(file)
        for module in (builtins, io):
            self._stack.callback(setattr, module, "open", module.open)
            vars(module)["open"] = functools.partial(self._open, module.open)

    def end(self) -> None:
        """Lets all writes through again."""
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

    def _open(self, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        file = original(*arguments, **keywords)
        if self._writer == _this_thread():
            self._filter(file)
        return file

    def _filter(self, file: Any) -> None:
        try:
            raw = _raw_of(file)
            is_appending = isinstance(raw, io.FileIO) and not raw.closed and "a" in raw.mode
        except ValueError:
            return
        if not is_appending or "write" in vars(raw):
            return
        # What it holds now is not of the repeated code.
        file.flush()
        status = os.fstat(raw.fileno())
        path = Path(os.path.realpath(f"/proc/self/fd/{raw.fileno()}"))
        if not stat.S_ISREG(status.st_mode):
            return
        earlier = self._earlier.get(path)
        if earlier is None or not earlier.is_start_of(status):
            earlier = _EarlierContent(path, status)
            self._earlier[path] = earlier
        write = _WriteFilter(raw, earlier, is_text=isinstance(file, io.TextIOWrapper))
        write.is_repeat = self._had_finished
        raw.write = write
        self._filtered[file] = write


def _raw_of(file: Any) -> Any:
    binary = file.buffer if isinstance(file, io.TextIOWrapper) else file
    return getattr(binary, "raw", binary)


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _process_start() -> float:
    # Not `create_time` alone, which is off by as much as a second.
    since_boot = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
