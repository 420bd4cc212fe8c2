"""`index.json`, whose presence makes a folder a checkpoint."""

import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_hexdigest

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state import entries, values
from elastic.checkpoint.state.entries import SPREAD, Entries, TensorEntry
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import FileDigest
from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout

NAME = "index.json"
FORMAT = "elastic-checkpoint"
VERSION = 2
# Beside the checkpoints, with a folder for each set of weights that they share.
FROZEN = "frozen"
DATA_FILE = re.compile(r"rank-\d+\.([0-9a-f]{8})\.safetensors")
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)

_LONGEST = 1 << 30
_CHECKSUM = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_HEAD = re.compile(rb'"format":"%s","version":(\d{1,9}),"saved":([0-9.]+),' % FORMAT.encode())


@dataclass(frozen=True)
class Index:
    # Unix time.
    saved: float
    world_size: int
    # By rank. One with nothing to write has none.
    files: dict[int, tuple[str, FileDigest]]
    entries: Entries
    # How far the training had got, if `job.steps` has written it.
    job: dict[str, Any] | None = None
    # The name of its frozen weights.
    frozen: str | None = None

    @property
    def version(self) -> int:
        """The lowest that can say it, so that earlier releases read all that they can."""
        return 2 if self.frozen else 1

    def to_bytes(self) -> bytes:
        head = {"format": FORMAT, "version": self.version, "saved": round(self.saved, 6)}
        files = [{"rank": r, "name": n, **seal._asdict()} for r, (n, seal) in self.files.items()]
        fields = {**head, "world_size": self.world_size, "files": files}
        fields |= {"job": self.job} if self.job else {}
        fields |= {"frozen": self.frozen} if self.frozen else {}
        text = json.dumps(fields | entries.to_json(self.entries), separators=(",", ":"))
        rest = text[1:].encode() + b"\n"
        return b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(rest).encode(), rest)


def read_index(folder: StoragePath) -> Index:
    file = folder / NAME
    with explain_os_errors("read", file):
        try:
            data = file.read(_LONGEST)
        except (FileNotFoundError, NotADirectoryError):
            raise _absent(folder) from None
    try:
        fields = json.loads(data)
        if fields.get("format") != FORMAT and not _CHECKSUM.match(data):
            raise CheckpointError(f"{file} is another program's, so {folder} is no checkpoint.")
        if fields["version"] > VERSION:
            raise CheckpointError(
                f"{file} has format version {fields['version']}, and this release reads up to "
                f"{VERSION}. Upgrade elastic-run."
            )
        stated = _CHECKSUM.match(data)
        if not stated or stated[1].decode() != xxh3_64_hexdigest(memoryview(data)[stated.end() :]):
            raise DamagedError.of(file, "its checksum is wrong")
        return _from_json(folder, fields)
    except MALFORMED as error:
        raise invalid(folder, error) from None


def frozen_beside(folder: StoragePath, name: str) -> StoragePath:
    """Where a checkpoint in that folder has its frozen weights."""
    found = folder.parent / FROZEN / name
    if folder.is_local and not found.exists() and os.path.islink(folder.path.rstrip("/")):
        return StoragePath(os.path.realpath(folder.path)).parent / FROZEN / name
    return found


def invalid(folder: StoragePath, error: Exception) -> DamagedError:
    why = f"it lacks {error}" if isinstance(error, KeyError) else f"it is not valid ({error})"
    return DamagedError.of(folder / NAME, why)


def saved_time(folder: StoragePath) -> float | None:
    """Without reading the rest. None if there is no index of ours, or its head is damaged."""
    try:
        head = _HEAD.search((folder / NAME).read(200))
        return float(head[2]) if head else None
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def has_data_files(folder: StoragePath) -> bool:
    return folder.is_folder() and any(map(DATA_FILE.fullmatch, folder.names()))


def is_ours(folder: StoragePath) -> bool:
    """Whether it is whole, damaged or unfinished."""
    return saved_time(folder) is not None or has_data_files(folder)


def _absent(folder: StoragePath) -> CheckpointError:
    if not folder.exists():
        return CheckpointError(f"there is no checkpoint at {folder}: it does not exist.")
    if has_data_files(folder):
        return DamagedError(f"{folder / NAME} is missing, so that save never finished.")
    return CheckpointError(
        f"{folder} is not a checkpoint: it has no {NAME}. For a folder of checkpoints use "
        "elastic.checkpoint.latest, and for another format `elastic-ckpt convert`."
    )


def _from_json(folder: StoragePath, fields: dict[str, Any]) -> Index:
    files = {}
    for row in fields["files"]:
        name = str(row["name"])
        if "/" in name or "\0" in name or name in ("", ".", ".."):
            raise ValueError(f"it names {name!r}, which is not a file of {folder}")
        files[int(row["rank"])] = name, FileDigest(int(row["size"]), str(row["checksum"]))
    table = entries.from_json(fields)
    room = sum(seal.size for _, seal in files.values())
    for key, record in table.items():
        if not isinstance(record, TensorEntry):
            continue
        if record.layout is None:
            raise ValueError(f"{values.shown(key)} has no layout")
        _check(record.layout, record.shape, record.replica)
        if record.tied is not None:
            first = table[record.tied]
            if not isinstance(first, TensorEntry) or first.tied is not None:
                raise ValueError(f"{values.shown(key)} is tied to no tensor")
        elif (room := room - record.nbytes) < 0:
            raise ValueError(f"{values.shown(key)} is declared larger than the files are")
    if (frozen := fields.get("frozen")) is not None and not re.fullmatch("[0-9a-f]{16}", frozen):
        raise ValueError(f"{frozen!r} is no name of frozen weights")
    head = float(fields["saved"]), int(fields["world_size"])
    return Index(*head, files, table, fields.get("job"), frozen)


@lru_cache(maxsize=4096)
def _check(layout: Layout, shape: Shape, replica: int) -> None:
    layout.check(shape)
    if not (0 <= replica < layout.replicas or (replica == SPREAD and shape and not layout.flat)):
        raise ValueError(f"there is no replica {replica}")
