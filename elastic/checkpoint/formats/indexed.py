"""Named tensors in several files, with a JSON index whose `weight_map` says which is where."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import TensorFile, TensorWrite, checked_size, write_file

SHARD_BYTES = 5 * 10**9
_MAX_JSON_BYTES = 256 << 20

T = TypeVar("T")


def read_json(file: StoragePath) -> dict[str, Any]:
    """Reads an index or a config. Raises `DamagedError` unless it is a JSON object."""
    with explain_os_errors("read", file):
        size = checked_size(file, None)
        if size > _MAX_JSON_BYTES:
            raise DamagedError.of(file, f"it has {size:,} bytes, too many for its kind")
        text = file.read(size)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError.of(file, f"it is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise DamagedError.of(file, "it is not a JSON object")
    return fields


def read_indexed(
    index_or_file: StoragePath, opened: ExitStack, metadata: dict[str, str] | None = None
) -> dict[str, LazyTensor]:
    """Opens one safetensors file, or all of a .json index. Adds their metadata to `metadata`."""

    def read_file(path: StoragePath) -> dict[str, LazyTensor]:
        file = opened.enter_context(TensorFile(path))
        if metadata is not None:
            metadata.update(file.metadata)
        return {name: file.tensor(name) for name in file.slots}

    is_index = index_or_file.name.endswith(".json")
    return follow_index(index_or_file, read_file) if is_index else read_file(index_or_file)


def follow_index(
    index: StoragePath, read_file: Callable[[StoragePath], Mapping[str, T]]
) -> dict[str, T]:
    """Returns what the index lists, in its order, and then whatever else its files hold."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(file, str) for file in weight_map.values()
    ):
        raise DamagedError.of(index, "it has no weight_map from names to files")
    paths = {file: file_named_by(index, file) for file in weight_map.values()}
    files = {file: read_file(path) for file, path in paths.items()}
    found = {}
    for name, file in weight_map.items():
        if name not in files[file]:
            raise DamagedError.of(paths[file], f"it lacks {name!r}, which {index} puts there")
        found[name] = files[file][name]
    for tensors in files.values():
        found |= {name: value for name, value in tensors.items() if name not in found}
    return found


def first_in(source: StoragePath, names: Sequence[str], otherwise: str) -> StoragePath:
    """Returns the first of `names` that a folder has, or the source itself if that is a file."""
    with explain_os_errors("read", source):
        if not source.is_folder():
            return source
        present = source.names()
    return source / next((name for name in names if name in present), otherwise)


def file_named_by(index: StoragePath, name: str) -> StoragePath:
    """Returns a file beside an index. Raises `DamagedError` for a name that is no such file."""
    try:
        # JSON can hold a lone surrogate, which no file's name has.
        name.encode()
        return index.parent / name
    except (CheckpointError, UnicodeError):
        raise DamagedError.of(index, f"it names {name!r}, which is outside its folder") from None


def can_hold(name: object, value: object) -> bool:
    """Returns whether safetensors can hold a value under that name, as it is."""
    return (
        isinstance(name, str)
        and name != "__metadata__"
        and isinstance(value, LazyTensor)
        and value.dtype.safetensors is not None
    )


def write_tensors(
    tensors: Mapping[str, LazyTensor],
    file: StoragePath,
    progress: Callable[[int], object],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes one plain safetensors file. A tensor under two names is written twice."""
    writes = []
    for name, tensor in tensors.items():
        if not can_hold(name, tensor):
            raise CheckpointError(f"safetensors cannot hold {name}, of {tensor.dtype}. Cast it.")
        chunks = partial(counted_chunks, tensor, progress)
        writes.append(TensorWrite(name, tensor.dtype, tensor.shape, chunks))
    write_file(file, writes, metadata=metadata, checksums=False)


def write_indexed(
    tensors: Mapping[str, LazyTensor],
    folder: StoragePath,
    stem: str,
    progress: Callable[[int], object],
    *,
    metadata: Mapping[str, str] | None = None,
    index_fields: Mapping[str, object] | None = None,
    always_index: bool = True,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes `STEM-00001-of-0000N.safetensors` and `STEM.safetensors.index.json` into `folder`.

    `metadata` goes in each file, and `index_fields` beside the `weight_map`. Without
    `always_index`, what fits in one shard is just `STEM.safetensors`.
    """
    with explain_os_errors("write", folder):
        folder.make_folder()
    shards = in_shards({name: tensor.nbytes for name, tensor in tensors.items()}, shard_bytes)
    if len(shards) == 1 and not always_index:
        write_tensors(tensors, folder / f"{stem}.safetensors", progress, metadata=metadata)
    else:
        weight_map: dict[str, str] = {}
        for number, names in enumerate(shards, 1):
            file = folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
            write_tensors(
                {name: tensors[name] for name in names}, file, progress, metadata=metadata
            )
            weight_map |= dict.fromkeys(names, file.name)
        total = sum(tensor.nbytes for tensor in tensors.values())
        fields = {"metadata": {"total_size": total}, "weight_map": weight_map}
        index = folder / f"{stem}.safetensors.index.json"
        with explain_os_errors("write", index), index.writing() as write:
            write(json.dumps(fields | dict(index_fields or {}), indent=2).encode() + b"\n")
    with explain_os_errors("write", folder):
        folder.sync()


def in_shards(sizes: Mapping[str, int], max_bytes: int) -> list[list[str]]:
    """Groups names into at least one shard. A tensor over the limit has a shard of its own."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if shards[-1] and filled + size > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def counted_chunks(tensor: LazyTensor, progress: Callable[[int], object]) -> Iterator[memoryview]:
    """Yields a tensor's bytes, and tells `progress` of each chunk once it has been used."""
    for chunk in tensor.chunks():
        yield chunk
        progress(len(chunk))
