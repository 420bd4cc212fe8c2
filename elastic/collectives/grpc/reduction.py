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
    """Combines arrays. Floats of under 32 bits are accumulated as float32."""

    def __init__(self, op: Op, dtype: DType, ranks: int) -> None:
        self._ufunc = _UFUNCS[op]
        self._divisor = ranks if op == "avg" else 1
        self.dtype = dtype.numpy
        # Partial results have this dtype, on the wire too, so that rounding happens once.
        self.accumulator: np.dtype[Any] = dtype.numpy
        if dtype.is_floating and dtype.size < 4:
            self.accumulator = np.dtype(np.float32)

    def combine(self, one: Array, other: Array, out: Array) -> None:
        """Combines two terms into a partial result, of the accumulator's dtype."""
        if self.accumulator is not self.dtype:
            one = one.astype(self.accumulator, copy=False)
            other = other.astype(self.accumulator, copy=False)
        self._ufunc(one, other, out=out)

    def combine_last(self, one: Array, other: Array, out: Array) -> None:
        """Combines the last two terms into the final result."""
        total = out if self.accumulator is self.dtype else np.empty(len(out), self.accumulator)
        self.combine(one, other, total)
        self.finish(total, out)

    def finish(self, total: Array, out: Array) -> None:
        """Makes the final result from the sum of all terms, which it may change."""
        if self._divisor > 1:
            np.divide(total, self._divisor, total)
        if out is not total:
            out[:] = total


@lru_cache(maxsize=256)
def reduction_of(op: Op, dtype: DType, ranks: int) -> Reduction:
    """Returns the shared `Reduction` for a call of that many ranks."""
    return Reduction(op, dtype, ranks)
