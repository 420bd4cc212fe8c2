"""One table of element types, with each one's name in safetensors, NumPy, torch and Paddle."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# By name, the bits of infinity, which are those of a float's exponent.
INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF << 52}


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one object for each, so they compare by identity."""

    # Ours, NumPy's (with ml_dtypes) and torch's.
    name: str
    # None if it has no such type.
    safetensors: str | None
    paddle: str | None
    numpy: np.dtype[Any]

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_floating(self) -> bool:
        return "float" in self.name

    def cast(self, array: Array, to: "DType") -> Array:
        """Converts an array, and rounds as torch does: through float32, to a narrower type."""
        with np.errstate(all="ignore"):
            if self.is_floating and to.is_floating and to.size < 4:
                array = array.astype(np.float32, copy=False)
            return array.astype(to.numpy)


_TABLE = [
    ("bool", "BOOL", "bool"),
    ("uint8", "U8", "uint8"),
    # `paddle.uint16` is another name for its bfloat16.
    ("uint16", "U16", None),
    ("uint32", "U32", "uint32"),
    ("uint64", "U64", "uint64"),
    ("int8", "I8", "int8"),
    ("int16", "I16", "int16"),
    ("int32", "I32", "int32"),
    ("int64", "I64", "int64"),
    ("float8_e4m3fn", "F8_E4M3", "float8_e4m3fn"),
    ("float8_e5m2", "F8_E5M2", "float8_e5m2"),
    ("float8_e4m3fnuz", "F8_E4M3FNUZ", None),
    ("float8_e5m2fnuz", "F8_E5M2FNUZ", None),
    ("float8_e8m0fnu", "F8_E8M0", None),
    ("bfloat16", "BF16", "bfloat16"),
    ("float16", "F16", "float16"),
    ("float32", "F32", "float32"),
    ("float64", "F64", "float64"),
    ("complex64", "C64", "complex64"),
    ("complex128", None, "complex128"),
]

BY_NAME = {
    name: DType(name, safetensors, paddle, np.dtype(getattr(ml_dtypes, name, name)))
    for name, safetensors, paddle in _TABLE
}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in BY_NAME.values() if dtype.safetensors}
BY_NUMPY = {dtype.numpy: dtype for dtype in BY_NAME.values()}
# By size, a type that the array interface can name.
_SAME_WIDTH = {1: "|u1", 2: "=u2", 4: "=u4", 8: "=u8", 16: "=c16"}


def as_bytes(array: Array) -> memoryview:
    """Returns an array's bytes, uncopied if contiguous. The buffer protocol knows no bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def array_at(
    address: int, shape: Sequence[int], strides: Sequence[int] | None, dtype: DType, owner: object
) -> Array:
    """Views memory that `owner` holds, and keeps `owner` alive. Strides count elements."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": _SAME_WIDTH[dtype.size],
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(stride * dtype.size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype.numpy)
