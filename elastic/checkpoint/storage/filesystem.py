"""Where files are kept: a folder, or whatever fsspec reaches."""

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.paths import PathError, expand_home

Write = Callable[[bytes | memoryview], object]
# Fills a buffer from an offset, and returns how much it got. Threads may share it.
ReadAt = Callable[[memoryview, int], int]

_WRITE_BEHIND = 16 << 20
_START_WRITING = 2
_WRITE_AND_WAIT = 7
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP, errno.EPERM)
_sync_file_range = getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", None)
_progress_watchers: list[Callable[[], None]] = []


def watch_progress(watcher: Callable[[], None]) -> None:
    """Has it called, on any thread, whenever storage has done something for this process."""
    _progress_watchers.append(watcher)


def note_progress() -> None:
    for watcher in _progress_watchers:
        watcher()


class StoragePath:
    """A local file or folder. Methods raise `OSError`."""

    # Whether a folder can be renamed at once.
    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        """`name` may come from a file that we do not trust."""
        # Every walk through a folder comes here between one request and the next.
        note_progress()
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise CheckpointError(f"{self} names {name!r}, which is not a file of that folder.")
        return self._at(os.path.join(self.path, name))

    @property
    def name(self) -> str:
        return os.path.basename(self._absolute())

    @property
    def parent(self) -> "StoragePath":
        """As the user would write it, where that can be done."""
        head, tail = os.path.split(self.path)
        return self._at(head or "." if tail == self.name else os.path.dirname(self._absolute()))

    def absolute(self) -> "StoragePath":
        return self._at(os.path.join(os.getcwd(), self.path)) if self.is_local else self

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def size(self) -> int:
        return os.stat(self.path).st_size

    def version(self) -> str:
        """Changes when the file is written or touched."""
        status = os.lstat(self.path)
        return f"{status.st_ino}/{status.st_mtime_ns}"

    def names(self) -> list[str]:
        """Of what is in it, which is nothing if it does not exist."""
        try:
            return sorted(os.listdir(self.path))
        except FileNotFoundError:
            return []

    def read(self, most: int) -> bytes:
        with self.reading() as read_at:
            data = memoryview(bytearray(min(self.size(), most)))
            return bytes(data[: read_at(data, 0)])

    @contextlib.contextmanager
    def reading(self) -> Iterator[ReadAt]:
        # Without the flag, a named pipe would hold us for ever.
        fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)

        def read_at(buffer: memoryview, offset: int) -> int:
            done = os.preadv(fd, [buffer], offset)
            while done < len(buffer) and (got := os.preadv(fd, [buffer[done:]], offset + done)):
                done += got
            return done

        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise OSError(0, "not a regular file", self.path)
            yield read_at
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Write]:
        """A new file, which is durable at the end, as its name is after the folder's `sync`."""
        with open(self.path, "xb", buffering=1 << 18) as file:
            started = written = 0

            def write(data: bytes | memoryview) -> None:
                nonlocal started, written
                written += file.write(data)
                note_progress()
                ready = written - written % _WRITE_BEHIND
                # The disk would otherwise be idle until the fsync.
                if ready > started and _sync_file_range:
                    span = map(ctypes.c_int64, (started, ready - started))
                    _sync_file_range(file.fileno(), *span, _START_WRITING)
                    started = ready

            yield write
            file.flush()
            if _progress_watchers:
                _await_in_parts(file.fileno(), started)
            os.fsync(file.fileno())
            note_progress()

    def replace_with(self, data: bytes) -> None:
        """At once, and durably."""
        draft = self.parent / f".{self.name}.{secrets.token_hex(4)}.partial"
        try:
            with draft.writing() as write:
                write(data)
            draft.move_to(self)
        finally:
            draft.remove()

    def make_folder(self) -> None:
        if not self.is_folder():
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            self.parent.sync()

    def move_to(self, other: "StoragePath") -> None:
        os.replace(self.path, other.path)
        other.parent.sync()

    def sync(self) -> None:
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        # Some network filesystems cannot sync a folder, and need not.
        with contextlib.suppress(OSError):
            os.fsync(fd)
        os.close(fd)

    def remove(self) -> None:
        """With all that is in it, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            is_tree = self.is_folder() and not os.path.islink(self.path)
            (shutil.rmtree if is_tree else os.remove)(self.path)

    def _at(self, path: str) -> "StoragePath":
        return StoragePath(path)

    def _absolute(self) -> str:
        return os.path.abspath(self.path)


class _RemotePath(StoragePath):
    is_local = False

    def __init__(self, filesystem: Any, path: str) -> None:
        super().__init__(path)
        self._filesystem = filesystem

    def __str__(self) -> str:
        return str(self._filesystem.unstrip_protocol(self.path))

    def is_folder(self) -> bool:
        return bool(self._ask("isdir"))

    def exists(self) -> bool:
        return bool(self._ask("exists"))

    def size(self) -> int:
        return int(self._ask("size"))

    def version(self) -> str:
        return str(self._ask("ukey"))

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self._ask("ls", detail=False)} - {self.path}
            return sorted(map(os.path.basename, paths))
        return []

    @contextlib.contextmanager
    def reading(self) -> Iterator[ReadAt]:
        # A request costs more than many bytes do, and small reads mostly follow one another.
        window = (0, b"")

        def read_at(buffer: memoryview, offset: int) -> int:
            nonlocal window
            start, data = window
            if not buffer:
                return 0
            if not start <= offset <= start + len(data) - len(buffer):
                end = offset + max(len(buffer), 2 << 20)
                start, data = window = offset, self._ask("cat_file", start=offset, end=end)
            part = memoryview(data)[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            return len(part)

        yield read_at

    @contextlib.contextmanager
    def writing(self) -> Iterator[Write]:
        with self._errors(), self._filesystem.open(self.path, "wb") as file:

            def write(data: bytes | memoryview) -> None:
                file.write(data)
                note_progress()

            yield write
        note_progress()

    def replace_with(self, data: bytes) -> None:
        self._ask("pipe_file", data)

    def make_folder(self) -> None:
        # For an object store, `makedirs` would try to create the bucket.
        if not {"s3", "gs", "gcs", "abfs"} & {str(self).partition("://")[0]}:
            self._ask("makedirs", exist_ok=True)

    def sync(self) -> None:
        pass

    def remove(self) -> None:
        # Not `rm`, which takes a name with * or [ for a pattern.
        for name in self.names() if self.is_folder() else ():
            (self / name).remove()
        with contextlib.suppress(OSError) if self.is_folder() else contextlib.nullcontext():
            if self.exists():
                self._ask("rmdir" if self.is_folder() else "rm_file")

    def _at(self, path: str) -> StoragePath:
        return _RemotePath(self._filesystem, path)

    def _absolute(self) -> str:
        return self.path

    def _ask(self, method: str, *arguments: object, **options: object) -> Any:
        with self._errors():
            # Other ranks write here too.
            self._filesystem.invalidate_cache()
            return getattr(self._filesystem, method)(self.path, *arguments, **options)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, CheckpointError):
            raise
        except Exception as error:
            raise OSError(0, f"{type(error).__name__}: {error}", str(self)) from error


def _await_in_parts(fd: int, size: int) -> None:
    """Waits for the disk part by part, since one `fsync` of gigabytes looks like a hang."""
    if _sync_file_range is None:
        return
    for start in range(0, size, _WRITE_BEHIND):
        span = map(ctypes.c_int64, (start, _WRITE_BEHIND))
        has_failed = _sync_file_range(fd, *span, _WRITE_AND_WAIT) != 0
        # The kernel reports a failed write only once, so `fsync` would not.
        if has_failed and (code := ctypes.get_errno()) not in _UNSUPPORTED:
            raise OSError(code, os.strerror(code))
        note_progress()


def storage_path(location: "str | os.PathLike[str]") -> StoragePath:
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise CheckpointError("the checkpoint's path is empty. Name a folder or a URL.")
    if "://" not in text:
        try:
            return StoragePath(expand_home(text).rstrip("/") or "/")
        except PathError as error:
            raise CheckpointError(str(error)) from None
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        advice = " Install elastic-run[s3]." * text.startswith("s3")
        raise CheckpointError(f"cannot open {text}: {str(error).rstrip('.')}.{advice}") from None
    return _RemotePath(filesystem, path.rstrip("/"))


@contextlib.contextmanager
def explain_os_errors(action: str, where: StoragePath) -> Iterator[None]:
    """An `OSError` becomes a sentence that names the file."""
    try:
        yield
    except OSError as error:
        why = error.strerror or f"{type(error).__name__}: {error}"
        raise CheckpointError(f"cannot {action} {error.filename or where}: {why}.") from error
