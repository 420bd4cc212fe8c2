"""Stand-ins for what NumPy pickles. Its own functions trust their input, down to pointers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import ml_dtypes
import numpy as np

from elastic.checkpoint.formats.pickle.file_range import FileRange, read_strided
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import BY_NAME, BY_NUMPY, Array
from elastic.sharding.box import Box, Piece, Shape, strides_of


@dataclass(eq=False)
class Unbuilt:
    """An object whose state has yet to come. What `build` makes of that takes its place."""

    build: Callable[[Any], object]
    memo_keys: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Stored:
    """A pickled array, whose bytes may have been left in the file."""

    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool
    data: bytes | FileRange

    def array(self) -> Array:
        assert isinstance(self.data, bytes)
        flat = np.frombuffer(self.data, self.dtype)
        flat = flat.astype(self.dtype.newbyteorder("="), copy=False)
        return flat.reshape(self.shape, order="F" if self.is_fortran else "C")

    def tensor(self) -> LazyTensor:
        data = self.data
        if isinstance(data, bytes):
            return LazyTensor.of_array(self.array())
        strides = strides_of(self.shape[::-1])[::-1] if self.is_fortran else strides_of(self.shape)
        in_bytes = tuple(step * self.dtype.itemsize for step in strides)
        whole = Piece(Box.whole(self.shape), 0, in_bytes)

        def read(box: Box, out: Array) -> None:
            read_strided(data.fill, whole.narrow(box).offset, in_bytes, out)
            if not self.dtype.isnative:
                out.byteswap(inplace=True)

        return LazyTensor(BY_NUMPY[self.dtype.newbyteorder("=")], self.shape, read)


def awaits_data(below_mark: object, above_mark: int) -> bool:
    """Returns whether the bytes that come next are an array's, given what is on the stack."""
    if isinstance(below_mark, Unbuilt):
        # An array's state has its version, shape, dtype and order before its data.
        return below_mark.build is _array and above_mark == 4
    return below_mark is _from_buffer and above_mark == 0


def _dtype(code: object, *_: object) -> Unbuilt:
    is_number = isinstance(code, str) and re.fullmatch(r"[biufc]\d\d?", code)
    if not (is_number or isinstance(code, np.dtype)) or np.dtype(code) not in BY_NUMPY:  # type: ignore[call-overload]
        shown = code[:20] if isinstance(code, str) else "?"
        raise ValueError(f"an array has the dtype {shown!r}, and only numbers are read")
    dtype = np.dtype(code)  # type: ignore[call-overload]
    return Unbuilt(lambda state: dtype.newbyteorder(">") if state[1] == ">" else dtype)


def _stored(data: object, dtype: object, lengths: Any, is_fortran: bool) -> Stored:
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogateescape")
    if not isinstance(data, bytes | FileRange) or not isinstance(dtype, np.dtype):
        raise ValueError("an array holds something other than numbers")
    shape = read_shape(list(lengths))
    size = data.size if isinstance(data, FileRange) else len(data)
    if size != prod(shape) * dtype.itemsize:
        raise ValueError(f"an array of {dtype} declares the shape {list(shape)} in {size:,} bytes")
    return Stored(dtype, shape, is_fortran, data)


def _array(state: Any) -> Stored:
    _, shape, dtype, is_fortran, data = state
    return _stored(data, dtype, shape, bool(is_fortran))


def _from_buffer(
    data: object, dtype: object, shape: object, order: str, axes: Any = None
) -> Stored:
    if order not in ("C", "F") or axes is not None:
        raise ValueError("an array has its axes out of order, which needs protocol 4")
    return _stored(data, dtype, shape, order == "F")


_FUNCTIONS: dict[tuple[str, str], object] = {
    ("multiarray", "_reconstruct"): lambda *_: Unbuilt(_array),
    ("multiarray", "scalar"): lambda dtype, data: _stored(data, dtype, (), False).array()[()],
    ("numeric", "_frombuffer"): _from_buffer,
}
ALLOWED: dict[tuple[str, str], object] = {
    ("numpy", "ndarray"): "numpy.ndarray",
    ("numpy", "dtype"): _dtype,
    **{("ml_dtypes", name): BY_NAME[name].numpy for name in BY_NAME if hasattr(ml_dtypes, name)},
    **{
        (f"numpy.{core}.{module}", name): function
        for core in ("core", "_core")
        for (module, name), function in _FUNCTIONS.items()
    },
}
