"""Any reduction of any dtype: by the library where it is sure to be right, and else by NumPy."""

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Op
from elastic.collectives.native.reduction import reduction_of
from elastic.dtypes import DType
from elastic.frameworks.paddle.arrays import TO_PADDLE, on_host, to_numpy
from elastic.frameworks.paddle.library.memory import Memory
from elastic.frameworks.paddle.library.table import Library

_HALVES = ("float16", "bfloat16")


class Arithmetic:
    def __init__(
        self, library: Library, memory: Memory, asked: Op, dtype: DType, ranks: int
    ) -> None:
        wide = dtypes.BY_NAME["float32"] if dtype.name in _HALVES else dtype
        # A library's min and max would drop a NaN.
        known = ("sum", "product", *(["avg"] if dtype.is_floating else ["min", "max"]))
        self.is_native = wide.name in library.dtypes and asked in known
        self._divides = self.is_native and asked == "avg"
        self.op: Op = "sum" if self._divides else asked
        self._dtype, self._on_the_wire = dtype, wide if self.is_native else dtype
        self._memory, self._ranks = memory, ranks

    def encode(self, values: Tensor) -> Tensor:
        return _cast(values, self._on_the_wire)

    def decode(self, total: Tensor) -> Tensor:
        if self._divides:
            # By a tensor, since Paddle would multiply by a number's inverse, which is not exact.
            ranks = self._memory.holding(np.full(1, self._ranks, self._on_the_wire.numpy))
            total = paddle.divide(total, ranks)
        return _cast(total, self._dtype)

    def fold(self, terms: Tensor) -> Tensor:
        first, *others = to_numpy(on_host(terms), self._on_the_wire).reshape(self._ranks, -1)
        reduction = reduction_of(self.op, self._on_the_wire, self._ranks)
        total, result = first.astype(reduction.wide), np.empty_like(first)
        with np.errstate(all="ignore"):
            for term in others:
                reduction.combine(total, term, total)
            reduction.finish(total, result)
        return self._memory.holding(result)


def _cast(values: Tensor, dtype: DType) -> Tensor:
    return values if values.dtype == TO_PADDLE[dtype] else paddle.cast(values, TO_PADDLE[dtype])
