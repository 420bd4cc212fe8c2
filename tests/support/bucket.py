"""A bucket mounted through FUSE, which refuses what Mountpoint for S3 refuses. It needs root.

Nothing is renamed or linked, and no time or mode is set. A file is written from its start, in
order, and is uploaded by `fsync` or `close`, also when its writer is killed. It cannot be read or
deleted before that, nor overwritten while it is read. A folder lasts as long as it has objects,
and until its first one only the mount that made it shows it.

Each mount is a process that speaks the kernel's protocol. The objects are files in one flat folder.
"""

import contextlib
import errno
import functools
import itertools
import os
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

WRITABLE = ("allow-delete", "allow-overwrite")
# As gcsfuse does.
RENAMES_FILES = "rename-files"
# As NFS does: a name that was absent stays so, until its folder is opened.
CACHES_ABSENCE = "cache-absence"

_REQUEST = struct.Struct("<IIQQIIII")
_MAX_WRITE = 128 << 10
_DIRECT_IO = 1
_ATOMIC_O_TRUNC_AND_BIG_WRITES = 1 << 3 | 1 << 5
_OPERATIONS = {
    1: "lookup", 3: "getattr", 4: "setattr", 6: "link", 9: "mkdir", 10: "unlink", 11: "rmdir",
    12: "rename", 13: "link", 14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release",
    20: "upload", 25: "upload", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir",
    35: "create",
}  # fmt: skip
_UNANSWERED = (2, 36, 42)


@functools.cache
def why_no_fuse():
    """A container may lack the device, or the right to mount, even for root."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            device = _connect(folder)
        except (OSError, subprocess.CalledProcessError) as error:
            return str(error)
        os.close(device)
        subprocess.run(["umount", "--lazy", folder], check=True)
    return None


class Bucket:
    """The test's side: the objects, and the mounts."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "objects").mkdir(parents=True)
        (folder / "served").touch()
        self._mounts = []

    def mount(self, *options):
        path = self._folder / f"mount-{len(self._mounts)}"
        path.mkdir()
        command = [sys.executable, "-S", "-I", __file__, self._folder, path, *options]
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
        self._mounts.append((path, server))
        with server.stdout:
            assert server.stdout.readline() == b"mounted\n"
        return path

    def listing(self):
        return sorted(map(unquote, os.listdir(self._folder / "objects")))

    def object(self, key):
        return self._folder / "objects" / quote(key, safe="")

    def take_bytes_served(self):
        served = self._folder / "served"
        total = sum(map(int, served.read_text().split()))
        served.write_text("")
        return total

    def uploads_through(self, mount):
        return Path(f"{mount}.uploads").read_text().splitlines()

    def close(self):
        for path, server in self._mounts:
            server.kill()
            server.wait()
            subprocess.run(["umount", "--lazy", path], check=False)


def _fail(code):
    raise OSError(code, os.strerror(code))


class _Mount:
    def __init__(self, folder, path, options):
        self.folder = folder
        self.uploads = Path(f"{path}.uploads")
        self.options = options
        self.paths = [None, ""]
        self.new_folders = set()
        self.absent = set()
        self.handle_numbers = itertools.count(1)
        # By handle: a key and its descriptor, a key and its bytes so far, and a folder's names.
        self.readers = {}
        self.writers = {}
        self.listings = {}

    def object(self, key):
        return self.folder / "objects" / quote(key, safe="")

    def children(self, key):
        prefix = f"{key}/" if key else ""
        stored = list(map(unquote, os.listdir(self.folder / "objects")))
        self.new_folders -= {new for new in self.new_folders for k in stored if f"{new}/" in k}
        keys = [*stored, *self.new_folders, *(key for key, _ in self.writers.values())]
        return sorted({k[len(prefix) :].split("/")[0] for k in keys if k.startswith(prefix)})

    def being_written(self, key):
        return next((data for other, data in self.writers.values() if other == key), None)

    def child(self, key, name):
        return os.path.join(key, os.fsdecode(name.split(b"\0")[0]))

    def attributes(self, key):
        size, time, mode = 0, 0, stat.S_IFREG | 0o644
        if (data := self.being_written(key)) is not None:
            size = len(data)
        elif not key or self.children(key) or key in self.new_folders:
            mode = stat.S_IFDIR | 0o755
        else:
            status = self.object(key).stat()
            size, time = status.st_size, int(status.st_mtime)
        if key not in self.paths:
            self.paths.append(key)
        number = self.paths.index(key)
        return struct.pack("<6Q10I", number, size, 0, time, time, time, 0, 0, 0, mode, 1, *[0] * 5)

    def entry(self, key):
        attributes = self.attributes(key)
        return struct.pack("<4Q2I", self.paths.index(key), 0, 0, 0, 0, 0) + attributes

    def handle(self, table, value):
        number = next(self.handle_numbers)
        table[number] = value
        return struct.pack("<QII", number, 0 if table is self.listings else _DIRECT_IO, 0)

    def require(self, option, code=errno.EPERM):
        if option not in self.options:
            _fail(code)

    # The operations. Each gets the key of the request's node, and the request's body.

    def init(self, key, body):
        flags = _ATOMIC_O_TRUNC_AND_BIG_WRITES
        return struct.pack("<4I2H2I", 7, 31, 0, flags, 0, 0, _MAX_WRITE, 1).ljust(64, b"\0")

    def lookup(self, key, body):
        child = self.child(key, body)
        if child in self.absent:
            _fail(errno.ENOENT)
        try:
            return self.entry(child)
        except FileNotFoundError:
            if CACHES_ABSENCE in self.options:
                self.absent.add(child)
            raise

    def getattr(self, key, body):
        return bytes(16) + self.attributes(key)

    def setattr(self, key, body):
        is_resize = struct.unpack_from("<I", body)[0] & 1 << 3
        if self.being_written(key) is None or is_resize:
            self.require(RENAMES_FILES)
        return self.getattr(key, body)

    def link(self, key, body):
        _fail(errno.EPERM)

    def mkdir(self, key, body):
        child = self.child(key, body[8:])
        self.absent.discard(child)
        if self.children(child):
            _fail(errno.EEXIST)
        self.new_folders.add(child)
        return self.entry(child)

    def unlink(self, key, body):
        self.require("allow-delete")
        child = self.child(key, body)
        if self.being_written(child) is not None:
            _fail(errno.EPERM)
        self.object(child).unlink()

    def rmdir(self, key, body):
        child = self.child(key, body)
        if self.children(child):
            _fail(errno.ENOTEMPTY)
        if child not in self.new_folders:
            _fail(errno.EPERM)
        self.new_folders.remove(child)

    def rename(self, key, body):
        self.require(RENAMES_FILES, errno.ENOSYS)
        old_name, new_name, _ = body[8:].split(b"\0")
        old = self.child(key, old_name)
        new = self.child(self.paths[struct.unpack_from("<Q", body)[0]], new_name)
        if not self.object(old).exists():
            _fail(errno.EMFILE)
        self.object(old).rename(self.object(new))
        self.absent.discard(new)
        self.paths = [{old: new, new: None}.get(path, path) for path in self.paths]

    def create(self, key, body):
        child = self.child(key, body[16:])
        self.absent.discard(child)
        handle = self.handle(self.writers, (child, bytearray()))
        return self.entry(child) + handle

    def open(self, key, body):
        (flags,) = struct.unpack_from("<I", body)
        if self.being_written(key) is not None:
            _fail(errno.EPERM)
        if flags & os.O_ACCMODE == os.O_RDONLY:
            return self.handle(self.readers, (key, os.open(self.object(key), os.O_RDONLY)))
        self.require("allow-overwrite")
        if not flags & os.O_TRUNC or any(key == other for other, _ in self.readers.values()):
            _fail(errno.EPERM)
        return self.handle(self.writers, (key, bytearray()))

    def read(self, key, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        data = os.pread(self.readers[handle][1], size, offset)
        with (self.folder / "served").open("a") as served:
            print(len(data), file=served)
        return data

    def write(self, key, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        if handle not in self.writers or offset != len(self.writers[handle][1]):
            _fail(errno.EINVAL)
        self.writers[handle][1].extend(body[40:])
        return struct.pack("<II", size, 0)

    def upload(self, key, body):
        (handle,) = struct.unpack_from("<Q", body)
        if handle in self.writers:
            key, data = self.writers.pop(handle)
            draft = self.folder / f"upload-{os.getpid()}"
            draft.write_bytes(data)
            draft.rename(self.object(key))
            with self.uploads.open("a") as uploads:
                print(key, file=uploads)

    def release(self, key, body):
        self.upload(key, body)
        (handle,) = struct.unpack_from("<Q", body)
        if handle in self.readers:
            os.close(self.readers.pop(handle)[1])

    def statfs(self, key, body):
        return struct.pack("<5Q3I", 0, 0, 0, 0, 0, 512, 255, 512).ljust(80, b"\0")

    def opendir(self, key, body):
        self.absent = {other for other in self.absent if os.path.dirname(other) != key}
        return self.handle(self.listings, self.children(key))

    def readdir(self, key, body):
        handle, offset, size = struct.unpack_from("<QQI", body)
        reply = b""
        for position, name in enumerate(self.listings[handle][offset:], offset + 1):
            encoded = os.fsencode(name)
            entry = struct.pack("<QQII", position, position, len(encoded), 0) + encoded
            entry += bytes(-len(entry) % 8)
            if len(reply) + len(entry) > size:
                break
            reply += entry
        return reply

    def releasedir(self, key, body):
        del self.listings[struct.unpack_from("<Q", body)[0]]


def _connect(path):
    device = os.open("/dev/fuse", os.O_RDWR)
    settings = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    command = ["mount", "-i", "-t", "fuse", "-o", settings, "bucket", path]
    subprocess.run(command, pass_fds=[device], check=True)
    return device


def _serve(folder, path, *options):
    device = _connect(path)
    print("mounted", flush=True)
    mount = _Mount(Path(folder), path, options)
    while request := os.read(device, 2 * _MAX_WRITE):
        _, operation, unique, node, *_ = _REQUEST.unpack_from(request)
        if operation in _UNANSWERED:
            continue
        code, reply = 0, b""
        try:
            if operation not in _OPERATIONS:
                _fail(errno.ENOSYS)
            key = mount.paths[node]
            if node and key is None and _OPERATIONS[operation] not in ("read", "upload", "release"):
                _fail(errno.ENOENT)
            reply = getattr(mount, _OPERATIONS[operation])(key, request[_REQUEST.size :]) or b""
        except OSError as error:
            code = -error.errno
        # The caller may have been killed.
        with contextlib.suppress(FileNotFoundError):
            os.write(device, struct.pack("<IiQ", 16 + len(reply), code, unique) + reply)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
