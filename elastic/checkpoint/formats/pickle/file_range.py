"""A range of bytes in a file, as a stream or as the memory behind a tensor."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.state.lazy import SLAB_BYTES
from elastic.checkpoint.storage.filesystem import (
    ReadAt,
    StoragePath,
    explain_os_errors,
    read_exactly,
)
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.dtypes import Array, as_bytes
from elastic.sharding.box import Shape

# Fills the whole buffer from an offset, or raises `CheckpointError`.
Fill = Callable[[memoryview, int], None]

# Skipping this many bytes is worth another call.
_WIDE_GAP = 32 << 10


@dataclass(frozen=True, slots=True)
class FileRange:
    """Some bytes of an open file. Reading outside them raises `DamagedError`."""

    file: StoragePath
    read_at: ReadAt
    start: int
    size: int

    @classmethod
    def open(cls, file: StoragePath, opened: contextlib.ExitStack) -> "FileRange":
        """Opens a whole file, until `opened` closes."""
        with explain_os_errors("read", file):
            size = checked_size(file, None)
            return cls(file, opened.enter_context(file.reading()), 0, size)

    def part(self, offset: int, size: int) -> "FileRange":
        self._check(offset, size)
        return FileRange(self.file, self.read_at, self.start + offset, size)

    def fill(self, out: memoryview, offset: int) -> None:
        self._check(offset, len(out))
        read_exactly(self.file, self.read_at, out, self.start + offset)

    def read(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        data = bytearray(size)
        self.fill(memoryview(data), offset)
        return bytes(data)

    def stream(self) -> BinaryIO:
        return io.BufferedReader(_Stream(self))

    def _check(self, offset: int, size: int) -> None:
        if not 0 <= offset <= offset + size <= self.size:
            raise DamagedError.of(
                self.file,
                f"it declares {size:,} bytes at byte {self.start + offset:,}, "
                f"but the data ends at byte {self.start + self.size:,}",
            )


def head_of(file: StoragePath) -> bytes:
    """Returns enough of a file to tell its format by, or nothing if it cannot be read."""
    try:
        return file.read(32)
    except OSError:
        return b""


class _Stream(io.RawIOBase):
    def __init__(self, span: FileRange) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._span.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer)[: max(self._span.size - self._position, 0)]
        if out:
            self._span.fill(out, self._position)
        self._position += len(out)
        return len(out)


def read_strided(fill: Fill, offset: int, strides: Shape, out: Array) -> None:
    """Reads a strided array into `out`, a slab at a time.

    `offset` and `strides` are in bytes. Strides may be zero, overlap, or come in any order.
    """
    if not out.size:
        return
    steps = [(step, dim) for dim, step in enumerate(strides) if out.shape[dim] > 1]
    if out.flags.c_contiguous and all(step == out.strides[dim] for step, dim in steps):
        fill(as_bytes(out), offset)
        return
    span = out.itemsize + sum((out.shape[dim] - 1) * step for step, dim in steps)
    # A row is one index of the dimension with the largest stride.
    row_step, row_dim = max(steps)
    rows = out.shape[row_dim]
    row_span = span - (rows - 1) * row_step
    has_wide_gaps = row_step - row_span >= _WIDE_GAP
    if span <= SLAB_BYTES and not has_wide_gaps:
        buffer = np.empty(span, np.uint8)
        fill(buffer.data, offset)
        out[...] = np.ndarray(out.shape, out.dtype, buffer=buffer, strides=strides)
        return
    rows_at_once = 1 if has_wide_gaps else max((SLAB_BYTES - row_span) // row_step + 1, 1)
    earlier_dims = (slice(None),) * row_dim
    for row in range(0, rows, rows_at_once):
        some_rows = out[(*earlier_dims, slice(row, row + rows_at_once))]
        read_strided(fill, offset + row * row_step, strides, out=some_rows)
