"""Copying into a snapshot, past the cache if the install could compile the kernel for that."""

import ctypes
from collections.abc import Callable
from pathlib import Path

LIBRARY = Path(__file__).with_name("libstreaming_copy.so")

Copy = Callable[[int, int, int], object]


def load(library: Path) -> Copy:
    """It takes the target's address, the source's and a size. They must not overlap."""
    try:
        kernel = ctypes.CDLL(str(library)).streaming_copy
    except OSError:
        return ctypes.memmove
    kernel.argtypes, kernel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None
    return kernel


copy = load(LIBRARY)
