"""The arithmetic of a reduction."""

from functools import lru_cache
from typing import Any

import numpy as np

from elastic.collectives.group import Op
from elastic.dtypes import Array, DType

_UFUNCS: dict[Op, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Reduction:
    def __init__(self, op: Op, dtype: DType, ranks: int) -> None:
        self._ufunc = _UFUNCS[op]
        self._divisor = ranks if op == "avg" else 1
        self.dtype = dtype.numpy
        # Partial results have this one, on the wire too, so that rounding happens once.
        self.wide: np.dtype[Any] = dtype.numpy
        if dtype.is_floating and dtype.size < 4:
            self.wide = np.dtype(np.float32)

    def combine(self, one: Array, other: Array, out: Array) -> None:
        """`out` is wide."""
        if self.wide is not self.dtype:
            one = one.astype(self.wide, copy=False)
            other = other.astype(self.wide, copy=False)
        self._ufunc(one, other, out=out)

    def combine_last(self, one: Array, other: Array, out: Array) -> None:
        total = out if self.wide is self.dtype else np.empty(len(out), self.wide)
        self.combine(one, other, total)
        self.finish(total, out)

    def finish(self, total: Array, out: Array) -> None:
        """`total` is wide, and may be changed."""
        if self._divisor > 1:
            np.divide(total, self._divisor, total)
        if out is not total:
            out[:] = total


@lru_cache(maxsize=256)
def reduction_of(op: Op, dtype: DType, ranks: int) -> Reduction:
    return Reduction(op, dtype, ranks)
