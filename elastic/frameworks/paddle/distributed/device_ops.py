"""Any reduction of any dtype: by the library where it is sure to be right, and else by NumPy."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Op, Shape
from elastic.collectives.grpc.reduction import reduction_of
from elastic.collectives.vendor.backend import Check, Event, Stream
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.arrays import TO_PADDLE, on_host, to_numpy
from elastic.frameworks.paddle.distributed.host import dtype_of
from elastic.frameworks.paddle.distributed.libraries import Library

# MERGED
# Paddle's tensors on a group's device. It uses few kernels, since a device may lack any.


BYTE = dtypes.BY_NAME["uint8"]


class Memory:
    def __init__(self, device: str) -> None:
        self.device = device
        self.place = devices.place_of(device)

    def dtype_of(self, tensor: Tensor) -> DType:
        return dtype_of(tensor)

    def device_of(self, tensor: Tensor) -> str:
        return self.device if 0 in tensor.shape else devices.device_of(tensor)

    def empty(self, count: int, dtype: DType) -> Tensor:
        return arrays.empty(count, dtype, self.place)

    def zeros(self, count: int, dtype: DType) -> Tensor:
        words = _compat.zeros(-(-count * dtype.size // 4), paddle.int32, self.place)
        return arrays.view_of(words, [count], dtype)

    def integers(self, values: list[int]) -> Tensor:
        return self.holding(np.array(values, np.int64))

    def holding(self, array: Array) -> Tensor:
        tensor = arrays.from_numpy(array)
        return tensor if self.device == "cpu" else _compat.copy_to(tensor, self.place)

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        if not (filled := [part for part in parts if 0 not in part.shape]):
            return None
        first = filled[0]
        count = 0
        for part in filled:
            follows = part.data_ptr() == first.data_ptr() + count * first.element_size()
            if not (follows and part.is_contiguous() and _compat.shares_memory(part, first)):
                return None
            count += prod(part.shape)
        return arrays.view_of(first, [count], arrays.FROM_PADDLE[first.dtype])

    def window(self, whole: Tensor, start: int, shape: Shape) -> Tensor:
        return arrays.view_of(whole, shape, arrays.FROM_PADDLE[whole.dtype], start)

    def copy(self, target: Tensor, source: Tensor) -> None:
        if 0 not in target.shape:
            arrays.assign(target, source)


def as_bytes(whole: Tensor) -> Tensor:
    return arrays.view_of(whole, [len(whole) * whole.element_size()], BYTE)


# MERGED
# Order on a device, where all of a process's threads share one current stream.
#
# That stream is put behind a call only once the call is done. Or a message that another thread has
# yet to launch would wait behind it, while the call's peers wait for the message.


class Streams:
    def __init__(self, device: str, has_streams: bool) -> None:
        self._device = device
        self._has_streams = has_streams

    def current(self) -> Stream:
        return None

    def mark(self) -> Event:
        return None

    def follow(self, event: Event) -> None:
        pass

    def follow_task(self, task: Any, check: Check) -> None:
        began = time.monotonic()
        while not task.is_completed():
            check()
            time.sleep(min((time.monotonic() - began) / 10, 0.01))
        task.wait()

    def drain(self, check: Check) -> None:
        # A library with streams of its own has been waited for already.
        if not self._has_streams:
            paddle.device.current_stream(devices.place_of(self._device)).synchronize()

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        is_mixed = paddle.amp.is_autocast_enabled()
        with paddle.amp.auto_cast(False) if is_mixed else contextlib.nullcontext():
            yield

    def back_on(self, stream: Stream) -> contextlib.AbstractContextManager[None]:
        return self.unrecorded()

    def aside(self, stream: Stream | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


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
        self._dtype = dtype
        self._on_the_wire = wide if self.is_native else dtype
        self._memory = memory
        self._ranks = ranks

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
        total = first.astype(reduction.wide)
        result = np.empty_like(first)
        with np.errstate(all="ignore"):
            for term in others:
                reduction.combine(total, term, total)
            reduction.finish(total, result)
        return self._memory.holding(result)


def _cast(values: Tensor, dtype: DType) -> Tensor:
    return values if values.dtype == TO_PADDLE[dtype] else paddle.cast(values, TO_PADDLE[dtype])
