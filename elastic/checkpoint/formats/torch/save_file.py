"""Files of `torch.save`, and folders of them as `transformers` used to write.

`load` and `save` read and write one value without torch, and also serve its distributed format.
"""

import io
import struct
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from math import prod
from typing import Any

import numpy as np

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import indexed
from elastic.checkpoint.formats.indexed import counted_chunks
from elastic.checkpoint.formats.pickle import reader as pickles
from elastic.checkpoint.formats.pickle.file_range import FileRange, Fill, head_of, read_strided
from elastic.checkpoint.formats.pickle.writer import Global, Persistent, dumps
from elastic.checkpoint.formats.torch import archive
from elastic.checkpoint.formats.torch.archive import NewRecord
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key, Names
from elastic.checkpoint.storage.filesystem import StoragePath, Write, explain_os_errors
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import BY_NAME, Array, DType
from elastic.sharding.box import Box, Piece, strides_of

_INDEX = "pytorch_model.bin.index.json"
_IN_FOLDER = ("pytorch_model.bin", _INDEX, "adapter_model.bin")
# The format before torch 1.6 starts with this number, pickled.
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_VERSION = 1001
_OLD_COUNT = struct.Struct("<Q")
# By the name of the record that states it.
_NEWEST = {"version": 10, ".data/version": 10, ".format_version": 2}
# A view may repeat its storage, as `expand` makes it do. Beyond this it is a huge declared size.
_MAX_EXPANDED_BYTES = 4 << 30
# The storage class of each dtype. Newer ones have none, and are named beside an untyped storage.
_STORAGES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
# torch keeps `conj()` and its imaginary part as flags on the unchanged bytes.
_LAZY_CHANGES: dict[str, np.ufunc] = {"conj": np.conjugate, "neg": np.negative}
SHAPES_AND_DTYPES: pickles.Allowed = {
    ("torch", "Size"): lambda lengths: read_shape(list(lengths)),
    ("torch.serialization", "_get_layout"): lambda name: name,
    **{("torch", name): dtype for name, dtype in BY_NAME.items()},
}
_ALLOWED: pickles.Allowed = {
    **SHAPES_AND_DTYPES,
    **{(m, s): BY_NAME[name] for name, s in _STORAGES.items() for m in ("torch", "torch.cuda")},
    ("torch.storage", "UntypedStorage"): BY_NAME["uint8"],
    ("torch", "device"): lambda kind, index=None: kind + ("" if index is None else f":{index:d}"),
    ("torch", "Tensor"): "torch.Tensor",
    ("torch.nn.parameter", "Parameter"): "torch.nn.Parameter",
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda build, _, given, __: build(*given),
}


def matches(source: StoragePath) -> bool:
    """Returns whether it is such a file, by its name or first bytes, or a folder of them."""
    if source.is_folder():
        return any(
            name in _IN_FOLDER or fnmatch(name, "pytorch_model-*.bin") for name in source.names()
        )
    if source.name.endswith((".pt", ".pth", ".bin", ".bin.index.json")):
        return True
    head = head_of(source)
    return head.startswith(archive.MAGIC) or _has_old_magic(head)


def read(source: StoragePath, opened: ExitStack) -> Any:
    """Returns what was saved, with each optimizer keyed by name if it has the names."""

    def read_shard(file: StoragePath) -> dict[Any, Any]:
        shard = load(FileRange.open(file, opened))
        if not isinstance(shard, dict):
            raise DamagedError.of(file, "it is not a dict of tensors")
        return shard

    source = indexed.first_in(source, _IN_FOLDER, _INDEX)
    if source.name.endswith(".json"):
        return indexed.follow_index(source, read_shard)
    state = load(FileRange.open(source, opened))
    name_parameters(state)
    return state


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    """Writes the whole state as one file, and so leaves nothing out."""
    with explain_os_errors("write", destination), destination.writing() as write_bytes:
        save(state, write_bytes, progress)
    return []


def load(span: FileRange) -> Any:
    """Does what `torch.load` would. Tensors that are one view of one storage are one object."""
    reader = _Reader(span)
    try:
        is_zip = span.read(0, min(span.size, 4)) == archive.MAGIC
        value = reader.from_zip() if is_zip else reader.from_old_format()
        return reader.as_state(value, ())
    except pickles.MALFORMED as error:
        raise DamagedError.of(span.file, f"it is not as torch writes it ({error})") from None


def save(value: object, write: Write, progress: Callable[[int], object]) -> int:
    """Does what `torch.save` would, and returns the size of what it wrote."""
    keys: dict[LazyTensor, str] = {}

    def of_tensor(tensor: LazyTensor) -> object:
        key = keys.setdefault(tensor, str(len(keys)))
        name = tensor.dtype.name
        no_hooks = Global("collections", "OrderedDict")()
        # Offset, size, stride, requires_grad and backward hooks.
        view = (0, tensor.shape, strides_of(tensor.shape), False, no_hooks)
        if name in _STORAGES:
            storage = ("storage", Global("torch", _STORAGES[name]), key, "cpu", prod(tensor.shape))
            return Global("torch._utils", "_rebuild_tensor_v2")(Persistent(storage), *view)
        storage = ("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes)
        rebuild = Global("torch._utils", "_rebuild_tensor_v3")
        return rebuild(Persistent(storage), *view, Global("torch", name))

    # No .format_version: it would promise the very offsets that torch's own zip writer gives.
    small = {"data.pkl": dumps(value, of_tensor), "byteorder": b"little", "version": b"3\n"}
    records = [NewRecord(name, len(data), [data]) for name, data in small.items()]
    for tensor, key in keys.items():
        records.append(NewRecord(f"data/{key}", tensor.nbytes, counted_chunks(tensor, progress)))
    return archive.write_records(write, records)


@dataclass(eq=False)
class _Storage:
    key: str
    dtype: DType
    size: int


class _Reader:
    """Unpickles one value, with stand-ins that make lazy tensors for torch's functions."""

    def __init__(self, span: FileRange) -> None:
        self._span = span
        self._file = span.file
        self._storages: dict[str, _Storage] = {}
        # Known only after the pickle has been read.
        self._fills: dict[str, Fill] = {}
        self._tensors: dict[Hashable, LazyTensor] = {}
        self._allowed = {
            **_ALLOWED,
            ("torch._utils", "_rebuild_tensor"): self._typed_view,
            ("torch._utils", "_rebuild_tensor_v2"): self._typed_view,
            ("torch._utils", "_rebuild_tensor_v3"): self._view,
        }

    def from_zip(self) -> Any:
        records = archive.read_records(self._span)
        if "constants.pkl" in records:
            raise CheckpointError(
                f"{self._file} is a TorchScript program. Save its state_dict() with torch.save."
            )
        if "data.pkl" not in records:
            raise DamagedError.of(self._file, "it is a zip file, but has no data.pkl")
        for name, newest in _NEWEST.items():
            version = int(records[name].read()[:20]) if name in records else 0
            if version > newest:
                raise _too_new(self._file, version, newest)
        if "byteorder" in records and records["byteorder"].read() != b"little":
            raise _big_endian(self._file)
        stream = io.BytesIO(records["data.pkl"].read())
        value = pickles.load(stream, self._file, self._allowed, self._storage)
        for key, storage in self._storages.items():
            record = records.get(f"data/{key}")
            if record is None or record.size < storage.size:
                why = f"it lacks the {storage.size:,} bytes that it declares for data/{key}"
                raise DamagedError.of(self._file, why)
            self._fills[key] = record.fill
        return value

    def from_old_format(self) -> Any:
        stream = self._span.stream()
        unpickle = partial(pickles.load, stream, self._file, self._allowed, self._storage)
        if not _has_old_magic(self._span.read(0, min(self._span.size, 32))):
            raise DamagedError.of(self._file, "it does not start as torch.save's files do")
        # It has five pickles: the magic number, the version, the system, the value and the keys of
        # its storages. Each storage follows, after the count of its elements.
        unpickle()
        version = unpickle()
        system = unpickle()
        if version != _OLD_VERSION:
            raise _too_new(self._file, int(version), _OLD_VERSION)
        if not system["little_endian"]:
            raise _big_endian(self._file)
        value = unpickle()
        keys = unpickle()
        if sorted(keys) != sorted(self._storages):
            raise ValueError("it lists other storages than its tensors have")
        offset = stream.tell()
        for key in keys:
            storage = self._storages[key]
            (count,) = _OLD_COUNT.unpack(self._span.read(offset, _OLD_COUNT.size))
            if count * storage.dtype.size != storage.size:
                raise ValueError(f"it declares two sizes for the storage at byte {offset:,}")
            offset += _OLD_COUNT.size
            self._fills[key] = self._span.part(offset, storage.size).fill
            offset += storage.size
        return value

    def as_state(self, value: Any, key: Key) -> Any:
        """Returns what was unpickled as tensors and plain values, or refuses it."""
        if isinstance(value, LazyTensor) or values.is_plain(value):
            return value
        if isinstance(value, np.ndarray):
            return self._tensors.setdefault(id(value), LazyTensor.of_array(value))
        if isinstance(value, DType):
            return f"torch.{value}"
        if isinstance(value, list | tuple):
            return type(value)(self.as_state(v, (*key, i)) for i, v in enumerate(value))
        if isinstance(value, dict) and all(map(values.is_plain, value)):
            return type(value)({k: self.as_state(v, (*key, k)) for k, v in value.items()})
        raise CheckpointError(
            f"{self._file} has something at {values.shown(key)} that is neither a tensor nor a "
            "plain value. Load it with torch, and save it again without that."
        )

    def _storage(self, identity: Any) -> _Storage:
        kind, dtype, key, _, count, *view = identity
        is_typed = isinstance(dtype, DType) and type(key) is str and type(count) is int
        if kind != "storage" or not is_typed or count < 0 or any(view):
            raise ValueError("it refers to something other than a whole storage")
        first = self._storages.setdefault(key, _Storage(key, dtype, count * dtype.size))
        if first.size != count * dtype.size:
            raise ValueError("it declares two sizes for one storage")
        # An empty storage may be shared by tensors of several dtypes.
        return _Storage(key, dtype, first.size)

    def _typed_view(
        self, storage: _Storage, offset: Any, shape: Any, steps: Any, *more: Any
    ) -> Any:
        return self._view(storage, offset, shape, steps, None, None, storage.dtype, *more[2:])

    def _view(
        self,
        storage: _Storage,
        offset: int,
        lengths: Any,
        steps: Any,
        _requires_grad: object,
        _hooks: object,
        dtype: DType,
        flags: Any = None,
    ) -> LazyTensor:
        shape = read_shape(list(lengths))
        is_typed = isinstance(storage, _Storage) and isinstance(dtype, DType)
        if not is_typed or not all(type(n) is int and n >= 0 for n in (offset, *steps)):
            raise ValueError("a tensor has no storage, dtype, offset or strides")
        # In bytes. That of a dimension of length 1 means nothing, and must not hide a tie.
        strides = tuple(
            step * dtype.size if length > 1 else 0
            for step, length in zip(steps, shape, strict=True)
        )
        whole = Piece(Box.whole(shape), offset * dtype.size, strides)
        size = prod(shape) * dtype.size
        reach = whole.offset + whole.span - 1 + dtype.size
        if size and (reach > storage.size or size > max(storage.size, _MAX_EXPANDED_BYTES)):
            raise ValueError(f"a tensor declares the shape {list(shape)} in {storage.size:,} bytes")
        changes = tuple(_LAZY_CHANGES[flag] for flag, is_set in (flags or {}).items() if is_set)
        if changes and dtype.numpy.kind == "b":
            raise ValueError("a tensor of bool is marked as negated")

        def read(box: Box, out: Array) -> None:
            read_strided(self._fills[storage.key], whole.narrow(box).offset, strides, out)
            for change in changes:
                change(out, out=out)

        tensor = LazyTensor(dtype, shape, read, framework="torch")
        return self._tensors.setdefault((storage.key, dtype, whole, changes), tensor)


def _has_old_magic(head: bytes) -> bool:
    return head.startswith(b"\x80") and _OLD_MAGIC.to_bytes(10, "little") in head[:32]


def _too_new(file: StoragePath, version: int, newest: int) -> CheckpointError:
    return CheckpointError(
        f"{file} has version {version} of torch's format, and {newest} is the newest known. "
        "Upgrade elastic-run."
    )


def _big_endian(file: StoragePath) -> CheckpointError:
    return CheckpointError(
        f"{file} was saved on a big-endian machine. Load it with torch here, and save it again."
    )


def name_parameters(state: object) -> None:
    """Keys each optimizer by its own `param_names`. The model's order would be only a guess."""
    for _, optimizer in list(discovery.optimizers(state)):
        groups = optimizer["param_groups"]
        if not all(map(_has_names, groups)):
            continue
        pairs = [
            pair
            for group in groups
            for pair in zip(group["params"], group["param_names"], strict=True)
        ]
        names = dict(pairs)
        is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
        if is_one_to_one and optimizer["state"].keys() <= names.keys():
            optimizer["state"] = {names[key]: kept for key, kept in optimizer["state"].items()}
            for group in groups:
                group["params"] = Names(group.pop("param_names"))


def _has_names(group: object) -> bool:
    match group:
        case {"params": list(numbers), "param_names": list(names)} if len(numbers) == len(names):
            is_named = all(type(name) is str for name in names)
            return is_named and (numbers == names or all(type(n) is int for n in numbers))
    return False
