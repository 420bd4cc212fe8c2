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
from elastic.checkpoint.storage.filesystem import STAGED, StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import FileDigest
from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout

NAME = "index.json"
FORMAT = "elastic-checkpoint"
VERSION = 2
# Beside the checkpoints, with a folder for each set of weights that they share.
FROZEN = "frozen"
# The group is the token of the save that wrote it.
DATA_FILE = re.compile(r"rank-\d+\.([0-9a-f]{8})\.safetensors")
# What parsing raises, on JSON that has another form than we expect.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)

_MAX_BYTES = 1 << 30
# Enough for the checksum, the format and the time.
_HEAD_BYTES = 200
_CHECKSUM = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_HEAD = re.compile(rb'"format":"%s","version":(\d{1,9}),"saved":([0-9.]+),' % FORMAT.encode())


@dataclass(frozen=True)
class Index:
    """All that a checkpoint says of itself. docs/reference/checkpoint-format.md has the JSON."""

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
        """The lowest format version that can hold it, so that earlier releases read the most."""
        return 2 if self.frozen else 1

    def to_bytes(self) -> bytes:
        """Returns the file's contents, which begin with the checksum of the rest."""
        fields: dict[str, Any] = {
            "format": FORMAT,
            "version": self.version,
            "saved": round(self.saved, 6),
            "world_size": self.world_size,
            "files": [
                {"rank": rank, "name": name, **digest._asdict()}
                for rank, (name, digest) in self.files.items()
            ],
        }
        if self.job:
            fields["job"] = self.job
        if self.frozen:
            fields["frozen"] = self.frozen
        text = json.dumps(fields | entries.to_json(self.entries), separators=(",", ":"))
        rest = text.removeprefix("{").encode() + b"\n"
        return b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(rest).encode(), rest)


def read_index(folder: StoragePath) -> Index:
    """Reads and checks a checkpoint's index."""
    file = folder / NAME
    with explain_os_errors("read", file):
        try:
            data = _read(folder, _MAX_BYTES)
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
    """Returns where a checkpoint has its frozen weights, following a link to it if need be."""
    found = folder.parent / FROZEN / name
    if folder.is_local and not found.exists() and os.path.islink(folder.path.rstrip("/")):
        return StoragePath(os.path.realpath(folder.path)).parent / FROZEN / name
    return found


def invalid(folder: StoragePath, error: Exception) -> DamagedError:
    """Turns one of the `MALFORMED` errors into the error for a damaged index."""
    why = f"it lacks {error}" if isinstance(error, KeyError) else f"it is not valid ({error})"
    return DamagedError.of(folder / NAME, why)


def saved_time(folder: StoragePath) -> float | None:
    """Reads only when it was saved. None if there is no index of ours, or its head is damaged."""
    try:
        head = _HEAD.search(_read(folder, _HEAD_BYTES))
        return float(head[2]) if head else None
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def has_data_files(folder: StoragePath) -> bool:
    """Returns whether it is a folder with rank files, whether or not it has an index."""
    return folder.is_folder() and any(map(DATA_FILE.fullmatch, folder.names()))


def is_ours(folder: StoragePath) -> bool:
    """Returns whether it is one of our checkpoints, be it whole, damaged or unfinished."""
    return saved_time(folder) is not None or has_data_files(folder)


def is_draft(name: str) -> bool:
    """Returns whether a file in a checkpoint's folder is an index that was on its way."""
    staged = STAGED.fullmatch(name)
    return staged is not None and staged[1] == NAME


def _read(folder: StoragePath, most: int) -> bytes:
    """Reads the index, or its draft if a kill has cut it short: see `StoragePath.replace_with`."""
    data = (folder / NAME).read(most)
    if len(data) == most or data.endswith(b"\n"):
        return data
    for name in filter(is_draft, folder.names()):
        draft = (folder / name).read(_MAX_BYTES)
        if draft.startswith(data) and draft.endswith(b"\n"):
            return draft[:most]
    return data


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
    _check_tensors(table, stored_bytes=sum(digest.size for _, digest in files.values()))
    frozen = fields.get("frozen")
    if frozen is not None and not re.fullmatch("[0-9a-f]{16}", frozen):
        raise ValueError(f"{frozen!r} is no name of frozen weights")
    return Index(
        saved=float(fields["saved"]),
        world_size=int(fields["world_size"]),
        files=files,
        entries=table,
        job=fields.get("job"),
        frozen=frozen,
    )


def _check_tensors(table: Entries, stored_bytes: int) -> None:
    declared_bytes = 0
    for key, entry in table.items():
        if not isinstance(entry, TensorEntry):
            continue
        if entry.layout is None:
            raise ValueError(f"{values.shown(key)} has no layout")
        _check_layout(entry.layout, entry.shape, entry.replica)
        if entry.tied is not None:
            first = table[entry.tied]
            if not isinstance(first, TensorEntry) or first.tied is not None:
                raise ValueError(f"{values.shown(key)} is tied to no tensor")
            continue
        declared_bytes += entry.nbytes
        if declared_bytes > stored_bytes:
            raise ValueError(f"{values.shown(key)} is declared larger than the files are")


@lru_cache(maxsize=4096)
def _check_layout(layout: Layout, shape: Shape, replica: int) -> None:
    layout.check(shape)
    is_spread = replica == SPREAD and shape and not layout.flat
    if not (is_spread or 0 <= replica < layout.replicas):
        raise ValueError(f"there is no replica {replica}")
