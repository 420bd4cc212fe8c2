"""torch's memory, streams and arithmetic on a device. `vendor.backend` has the contracts."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from elastic.collectives.group import Check, Op, Shape
from elastic.collectives.vendor.backend import Capabilities, Stream, Task, poll_device
from elastic.dtypes import DType
from elastic.frameworks.torch.arrays import TO_TORCH
from elastic.frameworks.torch.distributed.host import dtype_of


class Memory:
    """torch's tensors on a group's device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def dtype_of(self, tensor: Tensor) -> DType:
        return dtype_of(tensor)

    def device_of(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def empty(self, count: int, dtype: DType) -> Tensor:
        return torch.empty(count, dtype=TO_TORCH[dtype], device=self.device)

    def zeros(self, count: int, dtype: DType) -> Tensor:
        whole = self.empty(count, dtype)
        whole.view(torch.uint8).zero_()
        return whole

    def flat_view(self, parts: Sequence[Tensor]) -> Tensor | None:
        first = parts[0]
        storage = first.untyped_storage().data_ptr()
        end = first.storage_offset()
        for part in parts:
            is_plain = part.is_contiguous() and not (part.is_conj() or part.is_neg())
            follows = (part.untyped_storage().data_ptr(), part.storage_offset()) == (storage, end)
            if not (is_plain and follows):
                return None
            end += part.numel()
        return first.detach().as_strided([end - first.storage_offset()], [1])

    def window(self, whole: Tensor, start: int, shape: Shape) -> Tensor:
        return whole[start : start + prod(shape)].view(shape)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)


class Streams:
    """Orders work on a device. The CPU has no streams."""

    def __init__(self, device: torch.device) -> None:
        # Without an index it would mean another device on each thread.
        if device.type == "cpu":
            device = torch.device("cpu")
        elif device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self.device = device

    def current(self) -> Stream:
        return None if self.device.type == "cpu" else torch.accelerator.current_stream(self.device)

    def wait_task(self, task: Task, check: Check, *, on_host: bool) -> None:
        task.wait()
        stream = self.current()
        if on_host and stream is not None:
            poll_device(stream.record_event().query, check)

    def no_grad(self) -> contextlib.AbstractContextManager[object]:
        return torch.inference_mode()

    @contextlib.contextmanager
    def on_stream(self, stream: Stream) -> Iterator[None]:
        is_other = stream != self.current()
        with stream if is_other else contextlib.nullcontext(), torch.inference_mode():
            yield
        if is_other:
            self.current().wait_stream(stream)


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
    """Expresses any reduction as one of 8-, 32- or 64-bit integers, float32 or float64."""

    def __init__(self, capabilities: Capabilities, op: Op, our_dtype: DType, ranks: int) -> None:
        dtype = TO_TORCH[our_dtype]
        self._dtype = dtype
        self._ranks = ranks
        self._averages = op == "avg"
        self._compares = op in ("min", "max")
        self.op: Op = "sum" if self._averages else op
        if dtype is torch.bool:
            self.op = _FOR_BOOL.get(op, op)
        self._float_dtype = torch.float64 if dtype is torch.float64 else torch.float32
        if dtype.is_complex:
            self.is_native = self.op == "sum"
        else:
            self.is_native = capabilities.bitwise_reductions or self.op not in ("and", "or", "xor")

    def encode(self, values: Tensor) -> Tensor:
        if self._dtype is torch.bool:
            return values.view(torch.uint8)
        if self._dtype.is_floating_point:
            values = values.to(self._float_dtype)
            return self._as_ordered_integers(values) if self._compares else values
        if self._dtype in _SIGNED:
            values = self._flip_sign_bit(values.view(_SIGNED[self._dtype]))
        return values.int() if values.dtype is torch.int16 else values

    def decode(self, total: Tensor) -> Tensor:
        if self._dtype is torch.bool:
            return total.bitwise_and_(1).view(torch.bool)
        if self._dtype in _SIGNED:
            return self._flip_sign_bit(total.to(_SIGNED[self._dtype])).view(self._dtype)
        if self._dtype.is_floating_point and self._compares:
            total = _flip_negatives(total).view(self._float_dtype)
        if self._averages:
            total.div_(self._ranks)
        return total.to(self._dtype)

    def fold(self, terms: Tensor) -> Tensor:
        total, *others = terms.view(self._ranks, len(terms) // self._ranks).unbind()
        for term in others:
            _COMBINE[self.op](total, term, out=total)
        return total

    def _flip_sign_bit(self, values: Tensor) -> Tensor:
        """Prepares unsigned numbers for min or max, where large ones would count as negative."""
        return values ^ torch.iinfo(values.dtype).min if self._compares else values

    def _as_ordered_integers(self, values: Tensor) -> Tensor:
        """Maps floats to integers of the same order. A NaN wins, where a library would drop it."""
        keys = _flip_negatives(values.view(_SAME_WIDTH[self._float_dtype]))
        limits = torch.iinfo(keys.dtype)
        winner = limits.min if self.op == "min" else limits.max
        return keys.masked_fill_(values.isnan(), winner)


def _flip_negatives(bits: Tensor) -> Tensor:
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
