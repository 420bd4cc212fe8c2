"""Any reduction of any dtype, as one of 8-, 32- or 64-bit integers, or of float32 or float64."""

from collections.abc import Callable

import torch
from torch import Tensor

from elastic.collectives.group import Op
from elastic.collectives.library.kit import Lacks
from elastic.dtypes import DType
from elastic.frameworks.torch.arrays import TO_TORCH

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_SAME_WIDTH = {torch.float32: torch.int32, torch.float64: torch.int64}
# For xor, the lowest bit of the sum.
_FOR_BOOL: dict[Op, Op] = {"sum": "max", "or": "max", "product": "min", "and": "min", "xor": "sum"}
_COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


class Arithmetic:
    def __init__(self, lacks: Lacks, asked: Op, of: DType, ranks: int) -> None:
        dtype = TO_TORCH[of]
        self._dtype, self._ranks, self._averages = dtype, ranks, asked == "avg"
        self._compares = asked in ("min", "max")
        self.op: Op = "sum" if self._averages else asked
        if dtype is torch.bool:
            self.op = _FOR_BOOL.get(asked, asked)
        self._wide = torch.float64 if dtype is torch.float64 else torch.float32
        self.is_native = self.op == "sum" if dtype.is_complex else self.op not in lacks.reductions

    def encode(self, values: Tensor) -> Tensor:
        if self._dtype is torch.bool:
            return values.view(torch.uint8)
        if self._dtype.is_floating_point:
            values = values.to(self._wide)
            return self._in_order(values) if self._compares else values
        if signed := _SIGNED.get(self._dtype):
            values = self._shifted(values.view(signed))
        return values.int() if values.dtype is torch.int16 else values

    def decode(self, total: Tensor) -> Tensor:
        if self._dtype is torch.bool:
            return total.bitwise_and_(1).view(torch.bool)
        if signed := _SIGNED.get(self._dtype):
            return self._shifted(total.to(signed)).view(self._dtype)
        if self._dtype.is_floating_point and self._compares:
            total = _flip_negatives(total).view(self._wide)
        return (total.div_(self._ranks) if self._averages else total).to(self._dtype)

    def fold(self, terms: Tensor) -> Tensor:
        total, *others = terms.view(self._ranks, len(terms) // self._ranks).unbind()
        for term in others:
            _COMBINE[self.op](total, term, out=total)
        return total

    def _shifted(self, values: Tensor) -> Tensor:
        """Without its top bit flipped, a large unsigned number would compare as negative."""
        return values ^ torch.iinfo(values.dtype).min if self._compares else values

    def _in_order(self, values: Tensor) -> Tensor:
        """As integers that compare alike, where a NaN wins. A library would drop it."""
        keys = _flip_negatives(values.view(_SAME_WIDTH[self._wide]))
        return keys.masked_fill_(values.isnan(), getattr(torch.iinfo(keys.dtype), self.op))


def _flip_negatives(bits: Tensor) -> Tensor:
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
