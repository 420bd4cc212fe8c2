"""Reads and writes the files of `paddle.save`, a slab at a time.

A flat dict of tensors is pickled as arrays, with a table of their internal names. In anything
else, each tensor is a tuple of its internal name and its array.
"""

import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.formats.indexed import counted_chunks, read_indexed
from elastic.checkpoint.formats.paddle.state import from_stored, to_stored
from elastic.checkpoint.formats.pickle import reader
from elastic.checkpoint.formats.pickle.file_range import FileRange, read_strided
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import Array
from elastic.sharding.box import Box, Piece, strides_of

NAME_TABLE = "StructuredToParameterName@@"
_SLICES = "UnpackBigParamInfor@@"


class Named(NamedTuple):
    """A tensor with its internal name."""

    name: str
    tensor: LazyTensor


def _dense_tensor(source: object, scope: dict[str, object]) -> object:
    """Paddle pickles one as `eval("data", {"data": array})`."""
    if source != "data":
        raise ValueError("it holds code to evaluate, which is never run")
    return scope["data"]


_ALLOWED: reader.Allowed = {
    ("builtins", "tuple"): lambda pair: (pair[0], pair[1]),
    ("builtins", "eval"): _dense_tensor,
}


@dataclass
class Loader:
    """Loads files. Across all of them, tensors of one internal name and equal bytes become one."""

    opened: ExitStack
    # Each tensor's internal name.
    names: dict[LazyTensor, str] = field(default_factory=dict)
    _by_name: dict[str, LazyTensor] = field(default_factory=dict)

    def load(self, file: StoragePath) -> Any:
        """Returns what `paddle.load` would, with lazy tensors."""
        span = FileRange.open(file, self.opened)
        # The end of a safetensors header's length, as `paddle.save(..., safetensors=True)` writes.
        if span.size > 8 and span.read(6, 3) == b"\0\0{":
            return read_safetensors(file, self.opened)
        saved = reader.load(span.stream(), file, _ALLOWED, span=span)
        try:
            if isinstance(saved, dict):
                _join_slices(saved)
                for key, name in saved.pop(NAME_TABLE, {}).items():
                    if isinstance(saved.get(key), LazyTensor):
                        saved[key] = (name, saved[key])
            return self._unwrap(saved, {})
        except reader.MALFORMED as error:
            why = str(error)[:200] if type(error) is ValueError else type(error).__name__
            raise DamagedError.of(file, f"it is not as paddle.save leaves a file ({why})") from None

    def _unwrap(self, value: Any, seen: dict[LazyTensor, LazyTensor]) -> Any:
        match value:
            case LazyTensor():
                return seen.setdefault(value, from_stored(value))
            case tuple((str(name), LazyTensor() as stored)):
                tensor = self._unwrap(stored, seen)
                first = self._by_name.setdefault(name, tensor)
                if first is not tensor and first.equals(tensor):
                    tensor = first
                self.names[tensor] = name
                return tensor
            case dict():
                return {key: self._unwrap(child, seen) for key, child in value.items()}
            case list() | tuple():
                return type(value)(self._unwrap(child, seen) for child in value)
        return value


def read_safetensors(index_or_file: StoragePath, opened: ExitStack) -> dict[str, LazyTensor]:
    """Opens safetensors that Paddle has written, in which uint16 means bfloat16."""
    stored = read_indexed(index_or_file, opened)
    return {name: from_stored(tensor) for name, tensor in stored.items()}


def _join_slices(saved: dict[Any, Any]) -> None:
    """Joins the flat slices in which protocols 2 and 3 store a tensor of 1 GB or more."""
    for key, record in saved.pop(_SLICES, {}).items():
        slices = [saved.pop(name) for name in record["slices"]]
        shape = read_shape(list(record["OriginShape"]))
        dtype = slices[0].dtype
        for part in slices:
            if not isinstance(part, LazyTensor) or part.dtype != dtype or len(part.shape) != 1:
                raise ValueError(f"the slices of {key} are not flat arrays of one dtype")
        if sum(part.shape[0] for part in slices) != prod(shape):
            raise ValueError(f"the slices of {key} do not make up its shape, {list(shape)}")
        saved[key] = _joined(slices, shape)


def _joined(slices: list[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    dtype = slices[0].dtype
    whole = Piece(Box.whole(shape), 0, tuple(step * dtype.size for step in strides_of(shape)))

    def fill(buffer: memoryview, offset: int) -> None:
        rest = np.frombuffer(buffer, dtype.numpy)
        start = offset // dtype.size
        for part in slices:
            length = min(part.shape[0] - start, len(rest))
            if length > 0:
                part.read(Box((start,), (length,)), rest[:length])
                rest = rest[length:]
            start = max(start - part.shape[0], 0)

    def read(box: Box, out: Array) -> None:
        read_strided(fill, whole.narrow(box).offset, whole.strides, out)

    return LazyTensor(dtype, shape, read)


def save(state: Mapping[str, object], file: StoragePath, progress: Callable[[int], object]) -> None:
    """Writes as `paddle.save` would. It takes `Named` tensors, dicts of them, and plain values."""
    if not any(map(_holds_named, state.values())):
        names = {key: value.name for key, value in state.items() if isinstance(value, Named)}
        state = {key: v.tensor if isinstance(v, Named) else v for key, v in state.items()}
        state = {**state, NAME_TABLE: names}
    with explain_os_errors("write", file), file.writing() as write:
        write(pickle.PROTO + b"\4")
        for part in _pickled(state, progress):
            write(part)
        write(pickle.STOP)


def _holds_named(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(child, Named) for child in value.values())


def _pickled(value: object, progress: Callable[[int], object]) -> Iterator[bytes | memoryview]:
    """Yields a value's pickle by hand, since the pickler would need each array whole."""
    if isinstance(value, Named):
        yield _plain(value.name)
        yield from _pickled(value.tensor, progress)
        yield pickle.TUPLE2
    elif isinstance(value, LazyTensor):
        stored = to_stored(value)
        # Both NumPy 1 and 2 know it by this name.
        yield pickle.GLOBAL + b"numpy.core.multiarray\n_reconstruct\n"
        yield _plain((np.ndarray, (0,), b"b")) + pickle.REDUCE + pickle.MARK
        yield b"".join(map(_plain, (1, stored.shape, stored.dtype.numpy, False)))
        yield pickle.BINBYTES8 + struct.pack("<Q", stored.nbytes)
        yield from counted_chunks(stored, progress)
        yield pickle.TUPLE + pickle.BUILD
    elif isinstance(value, dict):
        yield pickle.EMPTY_DICT
        for key, child in value.items():
            yield _plain(key)
            yield from _pickled(child, progress)
            yield pickle.SETITEM
    else:
        yield _plain(value)


def _plain(value: object) -> bytes:
    # Protocol 3 has no frames, and numbers its memo outright, so such parts can be strung together.
    return pickle.dumps(value, 3)[2:-1]
