"""A range of bytes in a file, as a stream or as the memory behind a tensor."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.state.lazy import SLAB_BYTES
from elastic.checkpoint.storage.filesystem import ReadAt, StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.dtypes import Array, as_bytes
from elastic.sharding.box import Shape

# Fills the whole buffer from an offset, or raises `CheckpointError`.
Fill = Callable[[memoryview, int], None]

# Skipping this many bytes is worth another call.
_WIDE_GAP = 32 << 10


@dataclass(frozen=True, slots=True)
class FileRange:
    file: StoragePath
    read_at: ReadAt
    start: int
    size: int

    @classmethod
    def open(cls, file: StoragePath, opened: contextlib.ExitStack) -> "FileRange":
        with explain_os_errors("read", file):
            size = checked_size(file, None)
            return cls(file, opened.enter_context(file.reading()), 0, size)

    def part(self, offset: int, size: int) -> "FileRange":
        self._check(offset, size)
        return FileRange(self.file, self.read_at, self.start + offset, size)

    def fill(self, out: memoryview, offset: int) -> None:
        self._check(offset, len(out))
        try:
            got = self.read_at(out, self.start + offset)
        except OSError:
            with explain_os_errors("read", self.file):
                raise
        if got < len(out):
            end = self.start + offset + got
            raise DamagedError.of(self.file, f"it ends early, at byte {end:,}")

    def read(self, offset: int, size: int) -> bytes:
        self._check(offset, size)
        self.fill(memoryview(data := bytearray(size)), offset)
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
    """Enough to tell a format by. Nothing, if it cannot be read."""
    try:
        return file.read(32)
    except OSError:
        return b""


class _Stream(io.RawIOBase):
    def __init__(self, span: FileRange) -> None:
        self._span = span
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := (0, self._at, self._span.size)[whence] + offset) < 0:
            raise OSError("a position before the start")
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        if out := memoryview(buffer)[: max(self._span.size - self._at, 0)]:
            self._span.fill(out, self._at)
        self._at += len(out)
        return len(out)


def read_strided(fill: Fill, offset: int, strides: Shape, out: Array) -> None:
    """`offset` and `strides` are in bytes. Strides may be zero, overlap, or come in any order."""
    steps = [(step, dim) for dim, step in enumerate(strides) if out.shape[dim] > 1]
    if not out.size:
        return
    if out.flags.c_contiguous and all(step == out.strides[dim] for step, dim in steps):
        fill(as_bytes(out), offset)
        return
    span = out.itemsize + sum((out.shape[dim] - 1) * step for step, dim in steps)
    step, dim = max(steps)
    length = out.shape[dim]
    before = (slice(None),) * dim
    row = span - (length - 1) * step
    if span <= SLAB_BYTES and step - row < _WIDE_GAP:
        fill((buffer := np.empty(span, np.uint8)).data, offset)
        out[...] = np.ndarray(out.shape, out.dtype, buffer, 0, strides)
        return
    rows = 1 if step - row >= _WIDE_GAP else max((SLAB_BYTES - row) // step + 1, 1)
    for at in range(0, length, rows):
        read_strided(fill, offset + at * step, strides, out[(*before, slice(at, at + rows))])
