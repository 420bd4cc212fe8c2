"""Where files are kept: a folder, which may be a mounted bucket, or whatever fsspec reaches."""

import contextlib
import ctypes
import errno
import logging
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from elastic import mounts
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.storage import s3_upload
from elastic.paths import PathError, expand_home

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

log = logging.getLogger(__name__)

Write = Callable[[bytes | memoryview], object]
# Fills a buffer from an offset, and returns how much it got. Threads may share it.
ReadAt = Callable[[memoryview, int], int]

# The hidden name of a folder or file that is still being written. The group is its final name.
STAGED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)

_FILE_BUFFER_BYTES = 256 << 10
# The disk is asked to start writing whenever this much more has been written.
_WRITE_BEHIND = 16 << 20
# A remote read fetches at least this much.
_READ_AHEAD = 2 << 20
_OBJECT_STORES = ("s3", "gs", "gcs", "abfs")
# Flags of sync_file_range(2).
_START_WRITING = 2
_WRITE_AND_WAIT = 7
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP, errno.EPERM)
# In seconds. Mountpoint opens no file for reading while it is written, nor the other way round.
_BUSY_TIMEOUT = 5.0
_BUSY_INTERVAL = 0.02
_sync_file_range = getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", None)
_progress_watchers: list[Callable[[], None]] = []


def watch_progress(watcher: Callable[[], None]) -> None:
    """Calls `watcher`, on any thread, whenever storage has done something for this process."""
    _progress_watchers.append(watcher)


def note_progress() -> None:
    """Tells the watchers that storage is not hanging."""
    for watcher in _progress_watchers:
        watcher()


class StoragePath:
    """A local file or folder, and the base of remote ones. Methods raise `OSError`."""

    # Whether the system's own calls reach it, as they do a mounted bucket.
    is_local = True

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "StoragePath":
        """Returns a direct child. `name` may come from a file that we do not trust."""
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
        """The folder that it is in, written as the user would, where that can be done."""
        head, tail = os.path.split(self.path)
        if tail != self.name:
            # Such as "." or "..".
            return self._at(os.path.dirname(self._absolute()))
        return self._at(head or ".")

    def absolute(self) -> "StoragePath":
        return self._at(os.path.join(os.getcwd(), self.path)) if self.is_local else self

    def may_be_bucket(self) -> bool:
        """Whether a folder here may last only while it has files, and each request be billed."""
        return not self.is_local or mounts.is_fuse(self.path)

    def is_on_disk(self) -> bool:
        """Whether it is on this machine's own disk, and not reached over a network."""
        return self.is_local and mounts.is_disk(self.path)

    def can_appear_whole(self) -> bool:
        """Whether a folder that was filled under another name can take this one, atomically."""
        # A bucket that does rename a folder copies it, file by file.
        return not self.may_be_bucket() and mounts.can_rename(self.path, is_folder=True)

    def is_folder(self) -> bool:
        return self.exists() and os.path.isdir(self.path)

    def exists(self) -> bool:
        return mounts.exists(self.path)

    def size(self) -> int:
        return os.stat(self.path).st_size

    def version(self) -> str:
        """Returns a text that changes when the file is written or touched."""
        status = os.lstat(self.path)
        # A bucket's files get new numbers at any time.
        number = 0 if self.may_be_bucket() else status.st_ino
        return f"{number}/{status.st_mtime_ns}"

    def names(self) -> list[str]:
        """Lists a folder, sorted. One that does not exist is empty."""
        try:
            return sorted(mounts.uncached(os.listdir, self.path))
        except FileNotFoundError:
            return []

    def read(self, most: int) -> bytes:
        """Reads up to `most` bytes from the start."""
        with self.reading() as read_at:
            data = memoryview(bytearray(min(self.size(), most)))
            return bytes(data[: read_at(data, 0)])

    @contextlib.contextmanager
    def reading(self) -> Iterator[ReadAt]:
        """Opens the file, for reads at any offset."""
        # Without the flag, a named pipe would hold us for ever.
        fd = mounts.uncached(lambda path: _open(path, os.O_RDONLY | os.O_NONBLOCK), self.path)

        def read_at(buffer: memoryview, offset: int) -> int:
            done = os.preadv(fd, [buffer], offset)
            while done < len(buffer):
                got = os.preadv(fd, [buffer[done:]], offset + done)
                if not got:
                    break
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
        """Creates the file. It is durable at the end, and its name after the folder's `sync`."""
        with open(self._create(), "wb", buffering=_FILE_BUFFER_BYTES) as file:
            written = 0
            # Up to here, the disk has been asked to write.
            started = 0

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
                _sync_in_parts(file.fileno(), started)
            os.fsync(file.fileno())
            note_progress()

    def replace_with(self, data: bytes) -> None:
        """Sets the file's contents, atomically and durably.

        A bucket that cannot rename has it overwritten. A kill may cut that short, and then the
        whole contents are in the hidden file beside it.
        """
        staged = self.parent / f".{self.name}.{secrets.token_hex(4)}.partial"
        try:
            with staged.writing() as write:
                write(data)
            try:
                staged.move_to(self)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self._overwrite(data)
        finally:
            # A bucket may be mounted so that nothing can be deleted.
            with contextlib.suppress(PermissionError):
                staged.remove()

    def make_folder(self) -> None:
        if not self.is_folder():
            self.parent.make_folder()
            os.makedirs(self.path, exist_ok=True)
            self.parent.sync()

    def move_to(self, other: "StoragePath") -> None:
        os.replace(self.path, other.path)
        other.parent.sync()

    def sync(self) -> None:
        """Makes the names in a folder durable."""
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            if self.may_be_bucket():
                return
            raise
        # Some network filesystems cannot sync a folder, and need not.
        with contextlib.suppress(OSError):
            os.fsync(fd)
        os.close(fd)

    def remove(self) -> None:
        """Removes a file, or a folder with all that is in it, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_folder() or os.path.islink(self.path):
                os.remove(self.path)
            elif self.may_be_bucket():
                for name in self.names():
                    (self / name).remove()
                # Mountpoint refuses this, and drops the folder by itself.
                with contextlib.suppress(PermissionError):
                    os.rmdir(self.path)
            else:
                shutil.rmtree(self.path)

    def abort_uploads(self, is_dead: Callable[[str], bool]) -> None:
        """Frees what killed writers have left of files below it, which S3 keeps but does not list.

        `is_dead` gets each one's relative path.
        """

    def _create(self) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            return os.open(self.path, flags, 0o666)
        except FileNotFoundError:
            if not self.may_be_bucket():
                raise
        # The folder has gone with its last file.
        os.makedirs(self.parent.path, exist_ok=True)
        return os.open(self.path, flags, 0o666)

    def _overwrite(self, data: bytes) -> None:
        try:
            fd = _open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        except PermissionError as error:
            why = "its mount can neither rename nor overwrite a file"
            advice = "Give Mountpoint --allow-overwrite and --allow-delete, or use an s3:// URL"
            raise PermissionError(error.errno, f"{why}. {advice}", self.path) from None
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(fd)

    def _at(self, path: str) -> "StoragePath":
        return StoragePath(path)

    def _absolute(self) -> str:
        return os.path.abspath(self.path)


class _RemotePath(StoragePath):
    """A path on one of fsspec's filesystems."""

    is_local = False

    def __init__(self, filesystem: "AbstractFileSystem", path: str) -> None:
        super().__init__(path)
        self._filesystem = filesystem

    def __str__(self) -> str:
        return str(self._filesystem.unstrip_protocol(self.path))

    def is_folder(self) -> bool:
        return bool(self._call("isdir"))

    def exists(self) -> bool:
        return bool(self._call("exists"))

    def size(self) -> int:
        return int(self._call("size"))

    def version(self) -> str:
        return str(self._call("ukey"))

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = {path.rstrip("/") for path in self._call("ls", detail=False)} - {self.path}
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
                end = offset + max(len(buffer), _READ_AHEAD)
                start = offset
                data = self._call("cat_file", start=start, end=end)
                # In one assignment, since threads share it.
                window = (start, data)
            part = memoryview(data)[offset - start :][: len(buffer)]
            buffer[: len(part)] = part
            return len(part)

        yield read_at

    @contextlib.contextmanager
    def writing(self) -> Iterator[Write]:
        with self._errors(), self._open_for_writing() as file:

            def write(data: bytes | memoryview) -> None:
                file.write(data)
                note_progress()

            yield write
        note_progress()

    def replace_with(self, data: bytes) -> None:
        self._call("pipe_file", data)

    def make_folder(self) -> None:
        # For an object store, `makedirs` would try to create the bucket.
        if str(self).partition("://")[0] not in _OBJECT_STORES:
            self._call("makedirs", exist_ok=True)

    def sync(self) -> None:
        pass

    def remove(self) -> None:
        # Not `rm`, which takes a name with * or [ for a pattern.
        if self.is_folder():
            for name in self.names():
                (self / name).remove()
        # In an object store, a folder has gone with its last file.
        if self.is_folder():
            with contextlib.suppress(OSError):
                self._call("rmdir")
        elif self.exists():
            self._call("rm_file")

    def abort_uploads(self, is_dead: Callable[[str], bool]) -> None:
        if not self._is_on_s3():
            return
        try:
            with self._errors():
                s3_upload.abort_uploads(self._filesystem, self.path, is_dead)
        except OSError as error:
            # It takes a permission of its own.
            log.debug("cannot list the unfinished uploads in %s: %s", self, error)

    def _is_on_s3(self) -> bool:
        return "s3" in self._filesystem.protocol

    def _open_for_writing(self) -> Any:
        if self._is_on_s3():
            return s3_upload.S3Upload(self._filesystem, self.path, note_progress)
        return self._filesystem.open(self.path, "wb")

    def _at(self, path: str) -> StoragePath:
        return _RemotePath(self._filesystem, path)

    def _absolute(self) -> str:
        return self.path

    def _call(self, method: str, *arguments: object, **options: object) -> Any:
        with self._errors():
            # Other ranks write here too.
            self._filesystem.invalidate_cache()
            return getattr(self._filesystem, method)(self.path, *arguments, **options)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """Turns the many errors of fsspec's back ends into `OSError`."""
        try:
            yield
        except (OSError, CheckpointError):
            raise
        except Exception as error:
            raise OSError(0, f"{type(error).__name__}: {error}", str(self)) from error


def _open(path: str, flags: int) -> int:
    """Opens a file, and waits briefly if a mounted bucket has it open the other way."""
    deadline = time.monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            return os.open(path, flags, 0o666)
        except PermissionError as error:
            if error.errno != errno.EPERM or time.monotonic() > deadline:
                raise
        time.sleep(_BUSY_INTERVAL)


def _sync_in_parts(fd: int, size: int) -> None:
    """Waits for the disk part by part, since one `fsync` of gigabytes looks like a hang."""
    if _sync_file_range is None:
        return
    for start in range(0, size, _WRITE_BEHIND):
        span = map(ctypes.c_int64, (start, _WRITE_BEHIND))
        has_failed = _sync_file_range(fd, *span, _WRITE_AND_WAIT) != 0
        # The kernel reports a failed write only once, so `fsync` would not.
        code = ctypes.get_errno()
        if has_failed and code not in _UNSUPPORTED:
            raise OSError(code, os.strerror(code))
        note_progress()


def storage_path(location: "str | os.PathLike[str]") -> StoragePath:
    """Parses a path or URL as the user has typed it. Raises `CheckpointError`."""
    text = os.fspath(location).removeprefix("file://")
    if not text:
        raise CheckpointError("the checkpoint's path is empty. Name a folder or a URL.")
    if "://" not in text:
        try:
            return StoragePath(expand_home(text).rstrip("/") or "/")
        except PathError as error:
            raise CheckpointError(str(error)) from None
    # Late, since it is slow to import, and most jobs use a folder.
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        advice = " Install elastic-run[s3]." if text.startswith("s3") else ""
        raise CheckpointError(f"cannot open {text}: {str(error).rstrip('.')}.{advice}") from None
    return _RemotePath(filesystem, path.rstrip("/"))


@contextlib.contextmanager
def explain_os_errors(action: str, where: StoragePath) -> Iterator[None]:
    """Turns an `OSError` into a `CheckpointError` that names the action and the file."""
    try:
        yield
    except OSError as error:
        why = error.strerror or f"{type(error).__name__}: {error}"
        raise CheckpointError(f"cannot {action} {error.filename or where}: {why}.") from error


def read_exactly(file: StoragePath, read_at: ReadAt, out: memoryview, offset: int) -> None:
    """Fills `out` from an offset in an open file, or raises `CheckpointError`."""
    try:
        got = read_at(out, offset)
    except OSError:
        with explain_os_errors("read", file):
            raise
    if got < len(out):
        raise DamagedError.of(file, f"it ends early, at byte {offset + got:,}")
