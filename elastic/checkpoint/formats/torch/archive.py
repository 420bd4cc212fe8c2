"""Zip files as torch makes them: not compressed, aligned, and all in one folder."""

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle.file_range import FileRange
from elastic.checkpoint.state.lazy import SLAB_BYTES
from elastic.checkpoint.storage.filesystem import Write

MAGIC = b"PK\x03\x04"
# The part of a record's own header that we need: the lengths of its name and of its padding.
_HEADER = struct.Struct("<4s22xHH")
_ALIGNMENT = 64
# An extra field begins with its id and its length.
_EXTRA_HEADER_BYTES = 4
_ZIP64_FROM = 1 << 30
_ZIP64_FIELD_BYTES = 20


class Record:
    """One file in an archive. No byte is handed out before its checksum has been checked."""

    def __init__(self, archive: FileRange, info: zipfile.ZipInfo, has_checksum: bool) -> None:
        self.size = info.file_size
        self._archive = archive
        self._info = info
        self._has_checksum = has_checksum
        self._data: FileRange | None = None
        self._checking = threading.Lock()

    def read(self) -> bytes:
        data = bytearray(self.size)
        self.fill(memoryview(data), 0)
        return bytes(data)

    def fill(self, out: memoryview, offset: int) -> None:
        """Fills `out` from an offset. The first call reads the whole record, to check it."""
        with self._checking:
            if self._data is None:
                is_whole = len(out) == self.size
                self._data = self._checked(out if is_whole else None)
                if is_whole:
                    return
        self._data.fill(out, offset)

    def _checked(self, whole: memoryview | None) -> FileRange:
        """Returns the record's range, once checked. `whole`, if given, is filled on the way."""
        file = self._archive.file
        name = self._info.filename
        start = self._info.header_offset
        magic, *lengths = _HEADER.unpack(self._archive.read(start, _HEADER.size))
        if magic != MAGIC:
            raise DamagedError.of(file, f"{name!r} is not where its directory says")
        data = self._archive.part(start + _HEADER.size + sum(lengths), self.size)
        if whole is None and not self._has_checksum:
            return data
        buffer = whole or memoryview(bytearray(min(self.size, SLAB_BYTES) or 1))
        checksum = 0
        for offset in range(0, self.size, len(buffer)):
            part = buffer[: self.size - offset]
            data.fill(part, offset)
            checksum = zlib.crc32(part, checksum)
        if self._has_checksum and checksum != self._info.CRC:
            why = f"the checksum of {name!r} is wrong, from byte {data.start:,}"
            raise DamagedError.of(file, why)
        return data


def read_records(archive: FileRange) -> dict[str, Record]:
    """Lists an archive's records, by their names inside its one folder."""
    try:
        with zipfile.ZipFile(archive.stream()) as directory:
            infos = directory.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError) as error:
        why = f"it is cut short, or its zip directory is not valid ({error})"
        raise DamagedError.of(archive.file, why) from None
    # torch can be told to leave them all out.
    has_checksums = any(info.CRC for info in infos)
    records = {}
    for info in infos:
        name = info.filename.partition("/")[2]
        if info.compress_type != zipfile.ZIP_STORED and not info.is_dir():
            # TorchScript compresses these, and the caller has a better message for that.
            if name.startswith("code/"):
                continue
            raise CheckpointError(
                f"{archive.file} has {info.filename!r} compressed, which torch.save never does. "
                "Restore the file as torch wrote it, or pack it again with `zip -0`."
            )
        if info.compress_size != info.file_size or info.file_size > archive.size:
            why = f"it declares {info.file_size:,} bytes for {info.filename!r}, and lacks them"
            raise DamagedError.of(archive.file, why)
        if name in records:
            raise DamagedError.of(archive.file, f"it has {info.filename!r} twice")
        records[name] = Record(archive, info, has_checksums)
    return records


class NewRecord(NamedTuple):
    """A record to write."""

    name: str
    size: int
    chunks: Iterable[bytes | memoryview]


def write_records(write: Write, records: Iterable[NewRecord]) -> int:
    """Writes an archive, and returns its size."""
    sink: Any = _Sink(write)
    with zipfile.ZipFile(sink, "w") as archive:
        for name, size, chunks in records:
            info = zipfile.ZipInfo(f"archive/{name}")
            is_large = size >= _ZIP64_FROM
            # Aligned, so that a reader can map it. "FB" is torch's name for the padding.
            header = _HEADER.size + len(info.filename) + _EXTRA_HEADER_BYTES
            if is_large:
                header += _ZIP64_FIELD_BYTES
            padding = -(sink.tell() + header) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=is_large) as record:
                for chunk in chunks:
                    record.write(chunk)
            # The directory would repeat it.
            info.extra = b""
    return int(sink.tell())


class _Sink:
    """A file with no `seek`, so that `zipfile` puts each checksum after its record."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._size = 0

    def write(self, data: bytes | memoryview) -> int:
        self._write(data)
        self._size += len(data)
        return len(data)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        pass
