"""Safetensors files, read and written in parts, with checksums if they are ours.

The library itself cannot write a tensor in parts, read into a given buffer, or reach a URL.
"""

import contextlib
import json
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from elastic import dtypes
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor, view_of
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors, read_exactly
from elastic.dtypes import Array, DType, as_bytes
from elastic.sharding.box import Box, Piece, Shape

# The last tensor of our own files. It has a checksum for each block of each of the others.
CHECKSUMS = "__checksums__"
BLOCK = 256 << 10
_CHECKSUM_BYTES = 8
# A file begins with the length of its JSON header.
_HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
# The library's own limit.
_MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 32
# So that the bytes of any dtype can be counted in 63 bits.
_MAX_ELEMENTS = (1 << 58) - 1


class FileDigest(NamedTuple):
    """What an index keeps of a file. The checksum is of its header and its table of checksums."""

    size: int
    checksum: str


class TensorWrite(NamedTuple):
    """A tensor to write. `chunks` gives its bytes, in order."""

    name: str
    dtype: DType
    shape: Shape
    chunks: Callable[[], Iterable[memoryview]]


class Slot(NamedTuple):
    """Where a tensor lies in a file, in bytes, and where its checksums begin."""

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
    """Writes a new file, one tensor after another, and returns what an index keeps of it."""
    # The widest first, so that each is aligned for a reader that maps the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.size)
    header, data_bytes = _build_header(tensors, metadata, checksums=checksums)
    if len(header) > _MAX_HEADER_BYTES:
        raise CheckpointError(f"{file} would have more tensors than safetensors allows.")
    head = _HEADER_LENGTH.pack(len(header)) + header
    table = bytearray()

    with explain_os_errors("write", file), file.writing() as write:
        write(head)
        for tensor in tensors:
            chunks = _hashed(tensor.chunks(), table) if checksums else tensor.chunks()
            for chunk in chunks:
                write(chunk)
        write(bytes(table))
    return FileDigest(len(head) + data_bytes, xxh3_64_hexdigest(head + table))


def _build_header(
    tensors: Sequence[TensorWrite], metadata: Mapping[str, str] | None, *, checksums: bool
) -> tuple[bytes, int]:
    """Returns the padded JSON, and how many bytes will follow it."""
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    blocks = 0
    for name, dtype, shape, _ in tensors:
        nbytes = prod(shape) * dtype.size
        offsets = (end, end + nbytes)
        if dtype.safetensors:
            header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": offsets}
        else:
            # complex128, which the format lacks.
            header[name] = {"dtype": "F64", "shape": (*shape, 2), "data_offsets": offsets}
        end += nbytes
        blocks += _blocks_in(nbytes)
    if checksums:
        shape = (blocks, _CHECKSUM_BYTES)
        offsets = (end, end + prod(shape))
        header[CHECKSUMS] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
        end += prod(shape)
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % _ALIGNMENT), end


def _blocks_in(nbytes: int) -> int:
    return (nbytes + BLOCK - 1) // BLOCK


def _hashed(chunks: Iterable[memoryview], table: bytearray) -> Iterator[memoryview]:
    """Yields the same bytes, and adds the checksum of each block of them to `table`."""
    block = xxh3_64()
    filled = 0
    for chunk in chunks:
        # In slabs, so that what has been hashed is still in the cache when it is written.
        for start in range(0, len(chunk), SLAB_BYTES):
            slab = chunk[start : start + SLAB_BYTES]
            rest = slab
            while rest:
                part = rest[: BLOCK - filled]
                rest = rest[len(part) :]
                block.update(part)
                filled += len(part)
                if filled == BLOCK:
                    table += block.digest()
                    block.reset()
                    filled = 0
            yield slab
    if filled:
        table += block.digest()


class TensorFile(contextlib.AbstractContextManager["TensorFile"]):
    """An open safetensors file. Given a digest, it checks each block before handing it out."""

    def __init__(self, file: StoragePath, digest: FileDigest | None = None) -> None:
        self.file = file
        self.slots: dict[str, Slot] = {}
        self.metadata: dict[str, str] = {}
        self._checksums: bytes | None = None
        self._scratch = threading.local()
        with explain_os_errors("read", file), contextlib.ExitStack() as opened:
            size = checked_size(file, digest)
            self._read_exactly = partial(read_exactly, file, opened.enter_context(file.reading()))
            head = self._read_header(size)
            if digest is not None:
                self._read_checksums(head, digest)
            self._opened = opened.pop_all()

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def tensor(self, name: str) -> LazyTensor:
        """Returns one of its tensors, which can be read while the file is open."""
        slot = self.slots[name]
        whole = Piece.packed(Box.whole(slot.shape))
        return LazyTensor(
            slot.dtype, slot.shape, lambda box, out: self.read(slot, whole.narrow(box), out)
        )

    def read(self, slot: Slot, piece: Piece, out: Array) -> None:
        """Reads a piece of a slot into `out`. The piece is counted in elements of `out`."""
        size = out.itemsize
        is_packed = out.flags.c_contiguous
        if is_packed and self._checksums and out.nbytes == slot.size <= SLAB_BYTES:
            self._read_blocks(slot, 0, as_bytes(out))
            return
        if is_packed and piece.span == out.size:
            self._read_range(slot, piece.offset * size, as_bytes(out))
            return
        for slab in piece.box.slabs(SLAB_BYTES // size, piece.strides):
            part = piece.narrow(slab)
            span = self._scratch_buffer(part.span * size)
            self._read_range(slot, part.offset * size, span.data)
            found = view_of(span.view(out.dtype), part._replace(offset=0))
            out[slab.slices_in(piece.box)] = found

    def verify(self, progress: Callable[[int], object] = lambda _: None) -> None:
        """Reads every byte, which checks it."""
        for slot in self.slots.values():
            for start in range(0, slot.size, SLAB_BYTES):
                span = self._scratch_buffer(min(SLAB_BYTES, slot.size - start))
                self._read_range(slot, start, span.data)
                progress(len(span))

    def _scratch_buffer(self, size: int) -> Array:
        # Kept, since fresh pages cost more than the copy does.
        buffer = getattr(self._scratch, "buffer", b"")
        if len(buffer) < size:
            buffer = self._scratch.buffer = np.empty(size, np.uint8)
        return np.asarray(buffer[:size])

    def _read_range(self, slot: Slot, start: int, out: memoryview) -> None:
        if self._checksums is None:
            self._read_exactly(out, slot.start + start)
            return
        while out:
            block_number, skip = divmod(start, BLOCK)
            left_in_slot = slot.size - block_number * BLOCK
            # A slot's last block is whole too, however short.
            in_whole_blocks = len(out) if len(out) == left_in_slot else len(out) // BLOCK * BLOCK
            if in_whole_blocks and not skip:
                done = min(in_whole_blocks, SLAB_BYTES)
                self._read_blocks(slot, block_number, out[:done])
            else:
                # Only a whole block can be checked, so a part of one is read through a buffer.
                block = memoryview(bytearray(min(BLOCK, left_in_slot)))
                self._read_blocks(slot, block_number, block)
                done = min(len(block) - skip, len(out))
                out[:done] = block[skip : skip + done]
            start += done
            out = out[done:]

    def _read_blocks(self, slot: Slot, block_number: int, out: memoryview) -> None:
        assert self._checksums is not None
        offset = slot.start + block_number * BLOCK
        self._read_exactly(out, offset)
        position = _CHECKSUM_BYTES * (slot.first_block + block_number)
        for start in range(0, len(out), BLOCK):
            expected = self._checksums[position : position + _CHECKSUM_BYTES]
            if xxh3_64_digest(out[start : start + BLOCK]) != expected:
                name = next(name for name, other in self.slots.items() if other is slot)
                why = f"the checksum of {name} is wrong, from byte {offset + start:,}"
                raise DamagedError.of(self.file, why)
            position += _CHECKSUM_BYTES

    def _read_bytes(self, offset: int, size: int) -> bytes:
        data = memoryview(bytearray(size))
        self._read_exactly(data, offset)
        return bytes(data)

    def _read_header(self, size: int) -> bytes:
        """Fills `slots` and `metadata`, and returns all the bytes before the first tensor."""
        prefix = self._read_bytes(0, _HEADER_LENGTH.size) if size else bytes(_HEADER_LENGTH.size)
        (length,) = _HEADER_LENGTH.unpack(prefix)
        if not len("{}") <= length <= min(size - len(prefix), _MAX_HEADER_BYTES):
            why = f"it declares a header of {length:,} bytes, and has {size:,} in all"
            raise DamagedError.of(self.file, why)
        text = self._read_bytes(len(prefix), length)
        try:
            end = self._parse_header(json.loads(text), data_start=len(prefix) + length)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedError.of(self.file, f"its header is not valid ({error})") from None
        if end != size:
            raise DamagedError.of(self.file, f"it declares {end:,} bytes, and has {size:,}")
        return prefix + text

    def _parse_header(self, header: dict[str, Any], data_start: int) -> int:
        """Returns where the last tensor ends."""
        self.metadata = dict(header.pop("__metadata__", None) or {})
        end = data_start
        blocks = 0
        for name, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = fields["data_offsets"]
            dtype = dtypes.BY_SAFETENSORS.get(fields["dtype"])
            if dtype is None:
                raise ValueError(f"{name} has the unknown dtype {fields['dtype']!r}")
            shape = read_shape(fields["shape"])
            nbytes = prod(shape) * dtype.size
            if data_start + start != end or stop - start != nbytes:
                raise ValueError(f"the offsets of {name} do not fit its shape and neighbours")
            self.slots[name] = Slot(dtype, shape, start=end, size=nbytes, first_block=blocks)
            end += nbytes
            blocks += _blocks_in(nbytes)
        return end

    def _read_checksums(self, head: bytes, digest: FileDigest) -> None:
        slot = self.slots.pop(CHECKSUMS, None)
        if slot is not None and slot.size == _CHECKSUM_BYTES * slot.first_block:
            self._checksums = self._read_bytes(slot.start, slot.size)
        if self._checksums is None or xxh3_64_hexdigest(head + self._checksums) != digest.checksum:
            raise DamagedError.of(self.file, "the checksum of its header is wrong")


def checked_size(file: StoragePath, digest: FileDigest | None) -> int:
    """Returns a file's size. Raises `DamagedError` if it is missing, or not of the right size."""
    try:
        size = file.size()
    except FileNotFoundError:
        raise DamagedError(f"{file} is missing. Restore it, or use another checkpoint.") from None
    if digest is not None and size != digest.size:
        raise DamagedError.of(file, f"it has {size:,} bytes, and should have {digest.size:,}")
    return size


def read_shape(lengths: object) -> Shape:
    """Returns a list from a file as a shape. Raises `ValueError` if no array could have it."""
    if type(lengths) is list and len(lengths) <= _MAX_DIMENSIONS:
        elements = 1
        for length in lengths:
            if type(length) is not int or length < 0:
                break
            elements *= length or 1
            if elements > _MAX_ELEMENTS:
                break
        else:
            return tuple(lengths)
    raise ValueError(f"{str(lengths)[:80]} is not a possible shape")
