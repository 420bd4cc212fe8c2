"""File descriptors: files in memory, and room for the connections of a large job."""

import contextlib
import ctypes
import os
import resource

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Opens a new file in memory, as `os.memfd_create` does.

    Python has that function only if it was built against glibc 2.27 or later. The builds of
    conda-forge, and older ones of uv, were not, so this asks the C library that is in use.
    """
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def make_room_for(count: int) -> None:
    """Raises the limit on open files, often only 1,024, if `count` more would come near it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 2:
        # If this fails, the error comes when the descriptors run out, if they do.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))
