"""Safetensors files, read and written in parts, with checksums if they are ours.

The library itself cannot write a tensor in parts, read into a given buffer, or reach a URL.
"""

import contextlib
import json
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple, Self

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor, view_of
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.dtypes import Array, DType, as_bytes
from elastic.sharding.box import Box, Piece, Shape

CHECKSUMS = "__checksums__"
BLOCK = 256 << 10
# The library's own limit.
_LONGEST_HEADER = 100_000_000
_MOST_DIMENSIONS = 32


class FileDigest(NamedTuple):
    """What an index keeps of a file. The checksum is of its header and its table of checksums."""

    size: int
    checksum: str


class TensorWrite(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterable[memoryview]]


class Slot(NamedTuple):
    dtype: DType
    shape: Shape
    start: int
    size: int
    first_block: int


def write_file(
    file: StoragePath,
    tensors: Sequence[TensorWrite],
    metadata: Mapping[str, str] | None = None,
    checksums: bool = True,
) -> FileDigest:
    # The widest first, so that each is aligned for a reader that maps the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = blocks = 0
    for name, dtype, shape, _ in tensors:
        start = end
        end = end + prod(shape) * dtype.size
        kind, shape = (dtype.safetensors, shape) if dtype.safetensors else ("F64", (*shape, 2))
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": (start, end)}
        blocks += -((start - end) // BLOCK)
    if checksums:
        start = end
        end = end + 8 * blocks
        header[CHECKSUMS] = {"dtype": "U8", "shape": (blocks, 8), "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise CheckpointError(f"{file} would have more tensors than safetensors allows.")
    head = struct.pack("<Q", len(text)) + text
    table = bytearray()

    with explain_os_errors("write", file), file.writing() as write:
        write(head)
        for tensor in tensors:
            for chunk in _hashed(tensor.chunks(), table) if checksums else tensor.chunks():
                write(chunk)
        write(bytes(table))
    return FileDigest(len(head) + end, xxh3_64_hexdigest(head + table))


def _hashed(chunks: Iterable[memoryview], table: bytearray) -> Iterator[memoryview]:
    """The same bytes, while the checksum of each block of them goes to the table."""
    block = xxh3_64()
    filled = 0
    for whole in chunks:
        for start in range(0, len(whole), SLAB_BYTES):
            rest = chunk = whole[start : start + SLAB_BYTES]
            while rest:
                part = rest[: BLOCK - filled]
                rest = rest[BLOCK - filled :]
                block.update(part)
                if not (filled := (filled + len(part)) % BLOCK):
                    table += block.digest()
                    block.reset()
            yield chunk
    if filled:
        table += block.digest()


class TensorFile:
    """With a seal, no byte is handed out before its block has been checked."""

    def __init__(self, file: StoragePath, seal: FileDigest | None = None) -> None:
        self.file = file
        self.slots: dict[str, Slot] = {}
        self.metadata: dict[str, str] = {}
        self._table: bytes | None = None
        self._scratch = threading.local()
        with explain_os_errors("read", file), contextlib.ExitStack() as opened:
            size = checked_size(file, seal)
            self._read_at = opened.enter_context(file.reading())
            head = self._read_header(size)
            if seal is not None:
                self._read_table(head, seal)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def tensor(self, name: str) -> LazyTensor:
        slot = self.slots[name]
        whole = Piece.packed(Box.whole(slot.shape))
        return LazyTensor(
            slot.dtype, slot.shape, lambda box, out: self.read(slot, whole.narrow(box), out)
        )

    def read(self, slot: Slot, piece: Piece, out: Array) -> None:
        """The piece is counted in elements of `out`."""
        size = out.itemsize
        is_packed = out.flags.c_contiguous
        if is_packed and self._table and out.nbytes == slot.size <= SLAB_BYTES:
            self._read_blocks(slot, 0, as_bytes(out))
            return
        if is_packed and piece.span == out.size:
            self._read_range(slot, piece.offset * size, as_bytes(out))
            return
        for slab in piece.box.slabs(SLAB_BYTES // size, piece.strides):
            part = piece.narrow(slab)
            span = self._scratch_of(part.span * size)
            self._read_range(slot, part.offset * size, span.data)
            found = view_of(span.view(out.dtype), part._replace(offset=0))
            out[slab.slices_in(piece.box)] = found

    def verify(self, progress: Callable[[int], object] = lambda _: None) -> None:
        for slot in self.slots.values():
            for start in range(0, slot.size, SLAB_BYTES):
                span = self._scratch_of(min(SLAB_BYTES, slot.size - start))
                self._read_range(slot, start, span.data)
                progress(len(span))

    def _scratch_of(self, size: int) -> Array:
        # Kept, since fresh pages cost more than the copy does.
        if len(buffer := getattr(self._scratch, "buffer", b"")) < size:
            buffer = self._scratch.buffer = np.empty(size, np.uint8)
        return np.asarray(buffer[:size])

    def _read_range(self, slot: Slot, start: int, out: memoryview) -> None:
        if self._table is None:
            self._fill(out, slot.start + start)
            return
        while out:
            number, skip = divmod(start, BLOCK)
            left = slot.size - number * BLOCK
            whole_blocks = min(SLAB_BYTES, left if len(out) == left else len(out) // BLOCK * BLOCK)
            if whole_blocks and not skip:
                self._read_blocks(slot, number, out[: (done := whole_blocks)])
            else:
                block = memoryview(bytearray(min(BLOCK, left)))
                self._read_blocks(slot, number, block)
                done = min(len(block) - skip, len(out))
                out[:done] = block[skip : skip + done]
            start = start + done
            out = out[done:]

    def _read_blocks(self, slot: Slot, number: int, out: memoryview) -> None:
        assert self._table is not None
        offset = slot.start + number * BLOCK
        entry = 8 * (slot.first_block + number)
        self._fill(out, offset)
        for at in range(0, len(out), BLOCK):
            if xxh3_64_digest(out[at : at + BLOCK]) != self._table[entry : (entry := entry + 8)]:
                name = next(name for name, other in self.slots.items() if other is slot)
                why = f"the checksum of {name} is wrong, from byte {offset + at:,}"
                raise DamagedError.of(self.file, why)

    def _fill(self, out: memoryview, offset: int) -> None:
        try:
            got = self._read_at(out, offset)
        except OSError:
            with explain_os_errors("read", self.file):
                raise
        if got < len(out):
            raise DamagedError.of(self.file, f"it ends early, at byte {offset + got:,}")

    def _bytes(self, offset: int, size: int) -> bytes:
        self._fill(data := memoryview(bytearray(size)), offset)
        return bytes(data)

    def _read_header(self, size: int) -> bytes:
        prefix = self._bytes(0, 8) if size else bytes(8)
        (length,) = struct.unpack("<Q", prefix)
        if not 2 <= length <= min(size - 8, _LONGEST_HEADER):
            why = f"it declares a header of {length:,} bytes, and has {size:,} in all"
            raise DamagedError.of(self.file, why)
        text = self._bytes(8, length)
        try:
            header = json.loads(text)
            self.metadata = dict(header.pop("__metadata__", None) or {})
            end = 8 + length
            blocks = 0
            for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                start, stop = fields["data_offsets"]
                if (dtype := dtypes.BY_SAFETENSORS.get(fields["dtype"])) is None:
                    raise ValueError(f"{name} has the unknown dtype {fields['dtype']!r}")
                shape = read_shape(fields["shape"])
                nbytes = prod(shape) * dtype.size
                if 8 + length + start != end or stop - start != nbytes:
                    raise ValueError(f"the offsets of {name} do not fit its shape and neighbours")
                self.slots[name] = Slot(dtype, shape, end, nbytes, blocks)
                end = end + nbytes
                blocks = blocks - (-nbytes // BLOCK)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedError.of(self.file, f"its header is not valid ({error})") from None
        if end != size:
            raise DamagedError.of(self.file, f"it declares {end:,} bytes, and has {size:,}")
        return prefix + text

    def _read_table(self, head: bytes, seal: FileDigest) -> None:
        slot = self.slots.pop(CHECKSUMS, None)
        if slot is not None and slot.size == 8 * slot.first_block:
            self._table = self._bytes(slot.start, slot.size)
        if self._table is None or xxh3_64_hexdigest(head + self._table) != seal.checksum:
            raise DamagedError.of(self.file, "the checksum of its header is wrong")


def checked_size(file: StoragePath, seal: FileDigest | None) -> int:
    try:
        size = file.size()
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing. Restore it, or use another checkpoint.") from None
    if seal is not None and size != seal.size:
        raise DamagedError.of(file, f"it has {size:,} bytes, and should have {seal.size:,}")
    return size


def read_shape(lengths: object) -> Shape:
    """Raises `ValueError`, unless an array could have it."""
    if type(lengths) is list and len(lengths) <= _MOST_DIMENSIONS:
        size = 1
        for length in lengths:
            if type(length) is not int or length < 0 or (size := size * (length or 1)) >> 58:
                break
        else:
            return tuple(lengths)
    raise ValueError(f"{str(lengths)[:80]} is not a possible shape")
