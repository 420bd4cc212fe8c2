"""Folders of `torch.distributed.checkpoint`: a `.metadata`, and files of `torch.save` archives."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from math import prod
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import indexed
from elastic.checkpoint.formats.pickle.file_range import FileRange
from elastic.checkpoint.formats.torch import dcp_metadata, save_file
from elastic.checkpoint.formats.torch.dcp_metadata import NAME, Chunked, Extent, Items, flat_name
from elastic.checkpoint.state import discovery
from elastic.checkpoint.state.lazy import LazyTensor, run_copies
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, Write, explain_os_errors
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.dtypes import Array
from elastic.sharding.box import Box, Piece
from elastic.sharding.planner import GapError, plan

# torch reads the whole of every chunk that a rank needs a part of.
CHUNK_BYTES = 64 << 20
# There is a file for each rank, or even for each chunk.
_MOST_OPEN_FILES = 64


def matches(source: StoragePath) -> bool:
    """Returns whether it is such a folder, or its `.metadata`."""
    if not source.is_folder():
        return source.name == NAME
    return any(name == NAME or name.endswith(".distcp") for name in source.names())


def read(source: StoragePath, opened: ExitStack) -> Any:
    """Returns the nested state, whose tensors are put together from their chunks on demand."""
    metadata = source if source.name == NAME else source / NAME
    if not metadata.exists() and (metadata.parent / f"__0{NAME}").exists():
        raise CheckpointError(
            f"{source} was saved with use_collectives=False, so it has no {NAME} for all ranks. "
            "Load it with torch, and save it again without that."
        )
    items = dcp_metadata.read(metadata)
    folder = _FolderReader(metadata, items)
    opened.callback(folder.close)
    tensors: dict[Chunked, LazyTensor] = {}
    leaves = {}
    for path, item in items.items():
        if isinstance(item, Extent):
            leaves[path] = folder.value(item)
            continue
        # Equal chunks mean a tie. Empty tensors have none, and are never tied.
        if item not in tensors or not item.chunks:
            tensors[item] = folder.tensor(flat_name(path), item)
        leaves[path] = tensors[item]
    try:
        return dcp_metadata.nested(leaves)
    except ValueError as error:
        raise DamagedError.of(metadata, error) from None


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    """Writes a folder that `dcp.load` reads. Returns the empty dicts, which it leaves out."""
    if not isinstance(state, dict):
        raise CheckpointError(
            "a torch distributed checkpoint holds a dict, and the source is something else. "
            "Convert it to a torch file, or choose a dict in it with --select."
        )
    leaves, left_out = dcp_metadata.flattened(state)
    sizes = {
        name: sum(tensor.nbytes for _, tensor in discovery.tensors(value))
        for name, (_, value) in leaves.items()
    }
    items: Items = {}
    written: dict[LazyTensor, Chunked] = {}
    with explain_os_errors("write", destination):
        destination.make_folder()
        for number, names in enumerate(indexed.in_shards(sizes, indexed.SHARD_BYTES)):
            file = destination / f"__0_{number}.distcp"
            with explain_os_errors("write", file), file.writing() as write_bytes:
                out = _FileWriter(file.name, write_bytes, progress)
                for name in names:
                    path, value = leaves[name]
                    if not isinstance(value, LazyTensor):
                        items[path] = out.value(value)
                        continue
                    # Tied tensors share their chunks.
                    if value not in written:
                        written[value] = out.tensor(value)
                    items[path] = written[value]
        dcp_metadata.write(destination / NAME, items)
        destination.sync()
    return left_out


class _FolderReader:
    """Reads the chunks and values that a `.metadata` points to."""

    def __init__(self, metadata: StoragePath, items: Items) -> None:
        self._metadata = metadata
        self._open = functools.lru_cache(_MOST_OPEN_FILES)(_OpenFile)
        self._files: dict[str, FileRange] = {}
        # So that a missing or short file is found at once.
        for item in items.values():
            for extent in dcp_metadata.extents(item):
                self._span(extent)

    def close(self) -> None:
        self._open.cache_clear()

    def value(self, extent: Extent) -> Any:
        return save_file.load(self._span(extent))

    def tensor(self, name: str, item: Chunked) -> LazyTensor:
        pieces = [(number, Piece.packed(box)) for number, (box, _) in enumerate(item.chunks)]
        # Kept, since each remembers that its checksum was right.
        chunks: dict[int, LazyTensor] = {}
        opening = threading.Lock()

        def read_piece(number: int, piece: Piece, out: Array) -> None:
            box, _ = item.chunks[number]
            with opening:
                if number not in chunks:
                    chunks[number] = self._chunk(name, item, number)
            offsets = tuple(part.start for part in piece.box.slices_in(box))
            chunks[number].read(Box(offsets, piece.box.shape), out)

        def read(box: Box, out: Array) -> None:
            run_copies(plan(name, item.shape, pieces, box), box, out, read_piece)

        try:
            plan(name, item.shape, pieces, Box.whole(item.shape))
        except GapError as gap:
            raise DamagedError.of(self._metadata, gap) from None
        if prod(item.shape) * item.dtype.size > sum(extent.length for _, extent in item.chunks):
            # Only an expanded view is larger than its bytes. Find out before anyone makes room.
            for number in range(len(item.chunks)):
                self._chunk(name, item, number)
        return LazyTensor(item.dtype, item.shape, read, framework="torch")

    def _chunk(self, name: str, item: Chunked, number: int) -> LazyTensor:
        box, extent = item.chunks[number]
        chunk = self.value(extent)
        match chunk:
            case LazyTensor(dtype=item.dtype, shape=box.shape):
                return chunk
        why = f"it lacks {box} of {name}, in {item.dtype}, which {self._metadata} puts there"
        raise DamagedError.of(self._files[extent.file].file, why)

    def _span(self, extent: Extent) -> FileRange:
        if extent.file not in self._files:
            file = indexed.file_named_by(self._metadata, extent.file)
            with explain_os_errors("read", file):
                size = checked_size(file, None)
            self._files[extent.file] = FileRange(
                file, lambda buffer, offset: self._open(file).read_at(buffer, offset), 0, size
            )
        return self._files[extent.file].part(extent.offset, extent.length)


class _OpenFile:
    """A file that is closed when the cache and the last thread that reads it have both let go."""

    def __init__(self, file: StoragePath) -> None:
        opened = ExitStack()
        self._read_at = opened.enter_context(file.reading())
        weakref.finalize(self, opened.close)

    def read_at(self, buffer: memoryview, offset: int) -> int:
        return self._read_at(buffer, offset)


class _FileWriter:
    """Appends `torch.save` archives to one file, and says where each has gone."""

    def __init__(self, name: str, write: Write, progress: Callable[[int], object]) -> None:
        self._name = name
        self._write = write
        self._progress = progress
        self._size = 0

    def value(self, value: object) -> Extent:
        length = save_file.save(value, self._write, self._progress)
        self._size += length
        return Extent(self._name, self._size - length, length)

    def tensor(self, tensor: LazyTensor) -> Chunked:
        whole = Box.whole(tensor.shape)
        boxes = list(whole.slabs(CHUNK_BYTES // tensor.dtype.size)) or [whole]
        chunks = tuple((box, self.value(tensor.window(box))) for box in boxes)
        return Chunked(tensor.dtype, tensor.shape, chunks)
