"""Tells a disk from a network filesystem and a mounted bucket, which allow and cache other things.

Every function may block on storage.
"""

import ctypes
import logging
import os
import secrets
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

# Types of filesystem, as statfs(2) reports them.
_FUSE = 0x65735546
_DISKS = {
    "ext4": 0xEF53,
    "xfs": 0x58465342,
    "btrfs": 0x9123683E,
    "zfs": 0x2FC12FC1,
    "f2fs": 0xF2F52010,
    "tmpfs": 0x01021994,
    "overlay": 0x794C7630,
}
# More than `struct statfs` has, which begins with the type.
_STATFS_WORDS = 32
_libc = ctypes.CDLL(None)

_T = TypeVar("_T")


def is_fuse(path: str) -> bool:
    """Whether the path is, or would be, on a FUSE mount, as every mounted bucket is."""
    return _type_of(path) == _FUSE


def is_disk(path: str) -> bool:
    """Whether the path is on a machine's own disk, which the page cache spares a second read."""
    return _type_of(path) in _DISKS.values()


def can_rename(path: str, *, is_folder: bool) -> bool:
    """Tries whether a file, or a folder with a file in it, could be renamed to `path`.

    If nothing can be written there it returns True, and leaves the error to the real write.
    """
    parent, name = os.path.split(os.path.abspath(path))
    parent = nearest_existing(parent)
    # Named as a draft of `path` is, so that whoever removes those removes what a kill leaves.
    old = os.path.join(parent, f".{name}.{secrets.token_hex(4)}.partial")
    new = os.path.join(parent, f".{name}.{secrets.token_hex(4)}.partial")
    is_written = False
    try:
        if is_folder:
            os.mkdir(old)
        # A bucket may rename a folder only while it is empty.
        with open(os.path.join(old, "probe") if is_folder else old, "xb") as file:
            file.write(b"\n")
        is_written = True
        os.replace(old, new)
    except OSError as error:
        log.debug("trying to rename in %s: %s", parent, error)
        return not is_written
    finally:
        _remove_probe(old, is_folder=is_folder)
        _remove_probe(new, is_folder=is_folder)
    return True


def uncached(look_up: Callable[[str], _T], path: str) -> _T:
    """Calls `look_up`, and believes its `FileNotFoundError` only after listing the path's folder.

    NFS remembers for up to a minute that a name was absent, but checks when its folder is opened.
    Mounted buckets learn of new names from a listing.
    """
    try:
        return look_up(path)
    except FileNotFoundError:
        _list_briefly(os.path.dirname(os.path.abspath(path)))
    return look_up(path)


def exists(path: str) -> bool:
    """Is `os.path.lexists`, for a name that another machine may just have made."""
    try:
        uncached(os.lstat, path)
    except (OSError, ValueError):
        return False
    return True


def nearest_existing(path: str) -> str:
    """Returns the path itself if it exists, and otherwise its nearest ancestor that does."""
    path = os.path.abspath(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _list_briefly(folder: str) -> None:
    try:
        with uncached(os.scandir, folder) as entries:
            # One request's worth, since the folder may be huge.
            next(entries, None)
    except (FileNotFoundError, PermissionError):
        # The caller's second look raises the error, with its own path in it.
        return


def _remove_probe(path: str, *, is_folder: bool) -> None:
    try:
        if is_folder and os.path.exists(path):
            for name in os.listdir(path):
                os.remove(os.path.join(path, name))
            os.rmdir(path)
        elif os.path.exists(path):
            os.remove(path)
    except OSError as error:
        log.debug("cannot remove %s: %s", path, error)


def _type_of(path: str) -> int | None:
    status = (ctypes.c_ulong * _STATFS_WORDS)()
    if _libc.statfs(os.fsencode(nearest_existing(path)), status) != 0:
        return None
    return int(status[0])
