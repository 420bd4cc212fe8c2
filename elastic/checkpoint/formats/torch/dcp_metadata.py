"""The `.metadata` file of a torch distributed checkpoint: what there is, and where it lies.

It keys everything by the paths that torch's default planner flattens a state into. `flattened`
and `nested` convert between a state and those paths.
"""

import io
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle import reader
from elastic.checkpoint.formats.pickle.file_range import FileRange
from elastic.checkpoint.formats.pickle.writer import Global, dumps
from elastic.checkpoint.formats.torch.save_file import SHAPES_AND_DTYPES, name_parameters
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import DType
from elastic.sharding.box import Box, Shape

NAME = ".metadata"
# Strings are keys of dicts, and integers are places in lists.
Path = tuple[str | int, ...]

_NEWEST_VERSION = 1
# A list may lack this many of its indices, each of which was an empty dict.
_MAX_GAPS = 1000
# How the `save_id` of our own saves begins.
_OUR_SAVE = "elastic-ckpt-"
_METADATA = "torch.distributed.checkpoint.metadata"
_FILESYSTEM = "torch.distributed.checkpoint.filesystem"
_CLASSES = [
    (_METADATA, "Metadata"),
    (_METADATA, "MetadataIndex"),
    (_METADATA, "StorageMeta"),
    (_METADATA, "TensorStorageMetadata"),
    (_METADATA, "BytesStorageMetadata"),
    (_METADATA, "ChunkStorageMetadata"),
    (_METADATA, "TensorProperties"),
    (_METADATA, "_MEM_FORMAT_ENCODING"),
    (_FILESYSTEM, "_StorageInfo"),
    *((m, f"{os}Path") for m in ("pathlib", "pathlib._local") for os in ("Posix", "Windows")),
]
_ALLOWED = {**SHAPES_AND_DTYPES, **{name: reader.Class(name[1]) for name in _CLASSES}}


class Extent(NamedTuple):
    """Where `torch.save` put one chunk or one value."""

    file: str
    offset: int
    length: int


@dataclass(frozen=True)
class Chunked:
    """A tensor, which is stored as boxes."""

    dtype: DType
    shape: Shape
    chunks: tuple[tuple[Box, Extent], ...]


Items = dict[Path, Chunked | Extent]


def flat_name(path: Path) -> str:
    """Returns torch's name for a path, such as `optimizer.param_groups.0.lr`."""
    return ".".join(map(str, path))


def extents(item: Chunked | Extent) -> list[Extent]:
    """Lists where an item's chunks, or its one value, lie."""
    return [extent for _, extent in item.chunks] if isinstance(item, Chunked) else [item]


def read(file: StoragePath) -> Items:
    """Reads and checks a `.metadata` file."""
    with ExitStack() as opened:
        span = FileRange.open(file, opened)
        metadata = reader.load(io.BytesIO(span.read(0, span.size)), file, _ALLOWED)
    try:
        fields = metadata.state
        version = fields.get("version") or "1"
        if int(version.partition(".")[0]) > _NEWEST_VERSION:
            raise CheckpointError(
                f"{file} has version {version} of torch's format, and {_NEWEST_VERSION}.x is the "
                "newest known. Upgrade elastic-run."
            )
        items = _parse_items(file, fields)
        save_id = fields.get("storage_meta") and fields["storage_meta"].state.get("save_id")
        is_ours = isinstance(save_id, str) and save_id.startswith(_OUR_SAVE)
        # Only we let tied tensors share their bytes.
        _check_no_overlap(list(set(items.values()) if is_ours else items.values()))
    except reader.MALFORMED as error:
        why = error if type(error) is ValueError else "a field is missing, or of the wrong kind"
        raise DamagedError.of(file, why) from None
    return items


def write(file: StoragePath, items: Items) -> None:
    """Writes a `.metadata` file, as a pickle of torch's own classes."""

    def new(kind: str, **fields: object) -> object:
        return Global(_METADATA, kind).new(fields)

    size = Global("torch", "Size")
    descriptions = {}
    extent_of = {}
    strided = Global("torch.serialization", "_get_layout")("torch.strided")
    contiguous = Global(_METADATA, "_MEM_FORMAT_ENCODING")(0)
    for path, item in items.items():
        name = flat_name(path)
        if isinstance(item, Extent):
            descriptions[name] = new("BytesStorageMetadata")
            extent_of[new("MetadataIndex", fqn=name, index=None)] = item
            continue
        chunks = []
        for index, ((offsets, shape), extent) in enumerate(item.chunks):
            chunks.append(new("ChunkStorageMetadata", offsets=size(offsets), sizes=size(shape)))
            extent_of[new("MetadataIndex", fqn=name, index=index, offset=size(offsets))] = extent
        # dtype, layout, requires_grad, memory_format and pin_memory.
        properties_state = (Global("torch", item.dtype.name), strided, False, contiguous, False)
        properties = Global(_METADATA, "TensorProperties").new(properties_state)
        descriptions[name] = new(
            "TensorStorageMetadata", properties=properties, size=size(item.shape), chunks=chunks
        )
    info = Global(_FILESYSTEM, "_StorageInfo")
    storage_data = {
        index: info.new({"relative_path": name, "offset": offset, "length": length})
        for index, (name, offset, length) in extent_of.items()
    }
    save_id = _OUR_SAVE + secrets.token_hex(8)
    metadata = new(
        "Metadata",
        state_dict_metadata=descriptions,
        planner_data={flat_name(path): path for path in items},
        storage_data=storage_data,
        storage_meta=new("StorageMeta", save_id=save_id, modules=[]),
        version="1.0.0",
    )
    with explain_os_errors("write", file), file.writing() as write_bytes:
        write_bytes(dumps(metadata))


def _parse_items(file: StoragePath, fields: dict[str, Any]) -> Items:
    extent_of = {}
    for index, info in fields["storage_data"].items():
        if info.state.get("transform_descriptors"):
            raise CheckpointError(
                f"{file} says that its data went through an extension, such as compression. "
                "Load it with torch, and save it again without `_extensions`."
            )
        extent = Extent(info.state["relative_path"], info.state["offset"], info.state["length"])
        if list(map(type, extent)) != [str, int, int] or min(extent[1:]) < 0:
            raise ValueError("it has a place that is not a file, an offset and a length")
        offset = index.state.get("offset")
        extent_of[_text(index.state["fqn"]), offset and read_shape(list(offset))] = extent

    descriptions = fields["state_dict_metadata"]
    paths = fields["planner_data"]
    # Without the default planner's paths, the state was flat.
    paths = paths if isinstance(paths, dict) else {}
    items: Items = {}
    # The paths are in the order of the state, and the rest in that of the ranks.
    for name in map(_text, {**paths, **descriptions}):
        path = tuple(paths.get(name, (name,)))
        if (
            not set(map(type, path)) <= {str, int}
            or flat_name(path) != name
            or name not in descriptions
        ):
            raise ValueError(f"its tables disagree about {name!r}")
        if descriptions[name].kind == "BytesStorageMetadata":
            items[path] = extent_of[name, None]
        else:
            items[path] = _parse_tensor(name, descriptions[name].state, extent_of)
    return items


def _parse_tensor(name: str, fields: dict[str, Any], extent_of: dict[Any, Extent]) -> Chunked:
    properties_state = fields["properties"].state
    shape = read_shape(list(fields["size"]))
    dtype = properties_state["dtype"] if isinstance(properties_state, dict) else properties_state[0]
    if not isinstance(dtype, DType):
        raise ValueError(f"{name!r} has no dtype")
    chunks = []
    for chunk in fields["chunks"]:
        box = Box(*(read_shape(list(chunk.state[field])) for field in ("offsets", "sizes")))
        if not box.size:
            continue
        has_its_ndim = len(box.offsets) == len(box.shape) == len(shape)
        if not has_its_ndim or box.intersect(Box.whole(shape)) != box:
            raise ValueError(f"a chunk of {name!r} lies outside its shape {list(shape)}")
        chunks.append((box, extent_of[name, box.offsets]))
    return Chunked(dtype, shape, tuple(dict.fromkeys(chunks)))


def _check_no_overlap(items: Sequence[Chunked | Extent]) -> None:
    """This file has no checksum, and a wrong place could hold a sound chunk of the same shape."""
    for one, other in pairwise(sorted(extent for item in items for extent in extents(item))):
        if one.file == other.file and one.offset + one.length > other.offset:
            raise ValueError(f"it puts two things at byte {other.offset:,} of {one.file!r}")


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise ValueError("it has a name that is not text")
    return name


def flattened(state: dict[Any, Any]) -> tuple[dict[str, tuple[Path, Any]], list[Key]]:
    """Returns the leaves by name, and the keys of empty dicts, which the format cannot hold."""
    leaves: dict[str, tuple[Path, Any]] = {}
    keys: dict[str, Key] = {}
    left_out: list[Key] = []
    groups = {
        id(group)
        for _, optimizer in discovery.optimizers(state)
        for group in optimizer["param_groups"]
    }

    def visit(key: Key, path: Path, value: Any) -> None:
        leaves_before = len(leaves)
        left_out_before = len(left_out)
        if isinstance(value, dict):
            # `dcp.load` demands them for an optimizer that was made from `named_parameters()`.
            if id(value) in groups and _are_names(value.get("params")):
                value = value | {"param_names": value.get("param_names", value["params"])}
            for step, child in value.items():
                visit((*key, step), (*path, str(step)), child)
        elif isinstance(value, list) and _is_flattened(value):
            for index, child in enumerate(value):
                visit((*key, index), (*path, index), child)
        else:
            name = flat_name(path)
            first = keys.setdefault(name, key)
            if first is not key:
                raise CheckpointError(
                    f"{values.shown(first)} and {values.shown(key)} would both be {name!r} in a "
                    "torch distributed checkpoint. Rename one of them."
                )
            leaves[name] = path, value
        if key and len(leaves) == leaves_before:
            # Nothing under it was stored, so it stands for all that was left out there.
            left_out[left_out_before:] = [key]

    visit((), (), state)
    return leaves, left_out


def nested(leaves: Mapping[Path, Any]) -> dict[str, Any]:
    """Undoes `flattened`. Raises `ValueError` if no state has those paths."""
    root = _Node()
    for path, value in leaves.items():
        if not 0 < len(path) <= values.MAX_DEPTH or not isinstance(path[0], str):
            raise ValueError(f"{flat_name(path)!r} is not a possible path")
        node = root
        for step in path[:-1]:
            node = node.setdefault(step, _Node())
            if not isinstance(node, _Node):
                raise ValueError(f"{flat_name(path)!r} lies inside another value")
        if path[-1] in node:
            raise ValueError(f"other values lie inside {flat_name(path)!r}")
        node[path[-1]] = value
    state: dict[str, Any] = _build(root)
    name_parameters(state)
    return state


class _Node(dict[Any, Any]):
    """A container that is being rebuilt, as opposed to a dict that was stored as one value."""


def _build(node: object) -> Any:
    if not isinstance(node, _Node):
        return node
    children = {step: _build(child) for step, child in node.items()}
    if all(isinstance(step, str) for step in children):
        return _as_optimizer(children)
    if not all(isinstance(i, int) and 0 <= i < len(children) + _MAX_GAPS for i in children):
        raise ValueError("a list has an impossible index")
    # Only an empty dict leaves no path behind.
    return [children.get(index, {}) for index in range(max(children) + 1)]


def _as_optimizer(value: dict[str, Any]) -> dict[str, Any]:
    """Flattening drops the `state` of one that has not stepped, and makes text of its numbers."""
    groups = value.get("param_groups")
    state = value.get("state", {})
    if not (isinstance(groups, list) and groups and isinstance(state, dict)):
        return value
    if not all(
        isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
    ):
        return value
    numbers = {str(n): n for group in groups for n in group["params"] if type(n) is int}
    state = {numbers.get(key, key): kept for key, kept in state.items()}
    if "state" in value:
        return value | {"state": state}
    return {"state": state} | value


def _is_flattened(items: list[Any]) -> bool:
    """Returns whether torch flattens a list. Any other is one value, as every tuple is."""
    return any(
        isinstance(item, dict | LazyTensor) or (isinstance(item, list) and _is_flattened(item))
        for item in items
    )


def _are_names(params: object) -> bool:
    return isinstance(params, list) and bool(params) and all(type(p) is str for p in params)
