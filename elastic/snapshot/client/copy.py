"""Copies memory into a snapshot, past the cache if the install could compile `copy.c`."""

import ctypes
import logging
from collections.abc import Callable
from pathlib import Path

from elastic.dtypes import BY_NAME, INFINITY, DType

log = logging.getLogger(__name__)

LIBRARY = Path(__file__).with_name("libcopy.so")
# By dtype, the exponent bits of as many elements as fill 8 bytes.
_EXPONENTS = {
    name: sum(bits << at for at in range(0, 64, 8 * BY_NAME[name].size))
    for name, bits in INFINITY.items()
}

Copy = Callable[[int, int, int, DType], bool]


def load(library: Path) -> Copy:
    """Returns the library's copy function, or `memmove` if that cannot be loaded.

    It takes the target's address, the source's, a size in bytes and a dtype. They must not overlap.
    It returns whether it has seen on the way that all elements are finite.
    """
    try:
        kernel = ctypes.CDLL(str(library)).streaming_copy
    except OSError as error:
        log.debug("copying with memmove: %s", error)
        return _move
    kernel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64

    def stream(target: int, source: int, size: int, dtype: DType) -> bool:
        return bool(kernel(target, source, size, _EXPONENTS.get(dtype.name, 0)))

    return stream


def _move(target: int, source: int, size: int, _: DType) -> bool:
    ctypes.memmove(target, source, size)
    return False


copy = load(LIBRARY)
