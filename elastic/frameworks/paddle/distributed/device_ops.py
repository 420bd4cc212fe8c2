"""Paddle's memory, streams and arithmetic on a device. `vendor.backend` has the contracts."""

import contextlib
from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Check, Op, Shape
from elastic.collectives.grpc.reduction import reduction_of
from elastic.collectives.vendor.backend import Stream, Task, poll_device
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, arrays, devices, transfers
from elastic.frameworks.paddle.arrays import TO_PADDLE, on_host, to_numpy
from elastic.frameworks.paddle.distributed.host import dtype_of
from elastic.frameworks.paddle.distributed.libraries import Library

BYTE = dtypes.BY_NAME["uint8"]


class Memory:
    """Paddle's tensors on a group's device. It uses few kernels, since a device may lack any."""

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

    def from_numpy(self, array: Array) -> Tensor:
        if self.device == "cpu":
            return arrays.from_numpy(array)
        return transfers.from_numpy(array, self.device)

    def flat_view(self, parts: Sequence[Tensor]) -> Tensor | None:
        filled = [part for part in parts if 0 not in part.shape]
        if not filled:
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
    """Views a flat tensor as bytes."""
    return arrays.view_of(whole, [len(whole) * whole.element_size()], BYTE)


class Streams:
    """Orders work on a device, where all of a process's threads share one current stream."""

    host_waits = True

    def __init__(self, device: str, has_streams: bool) -> None:
        self._device = device
        self._has_streams = has_streams

    @staticmethod
    @contextlib.contextmanager
    def running_ahead() -> Iterator[None]:
        """Lets the host run ahead of the collectives in a part of a step, which the agent times.

        Elsewhere it waits for each, since Paddle has no watchdog for a device that hangs.
        """
        before = Streams.host_waits
        Streams.host_waits = False
        try:
            yield
        finally:
            Streams.host_waits = before

    def current(self) -> Stream:
        return None

    def wait_task(self, task: Task, check: Check, *, on_host: bool) -> None:
        if on_host or self.host_waits:
            poll_device(task.is_completed, check)
        task.wait()
        # Without streams of its own, a library calls a task complete once it is queued.
        if on_host and not self._has_streams:
            paddle.device.current_stream(devices.place_of(self._device)).synchronize()

    @contextlib.contextmanager
    def no_grad(self) -> Iterator[None]:
        is_mixed = paddle.amp.is_autocast_enabled()
        with paddle.amp.auto_cast(False) if is_mixed else contextlib.nullcontext():
            yield

    def on_stream(self, stream: Stream) -> contextlib.AbstractContextManager[None]:
        return self.no_grad()


_HALVES = ("float16", "bfloat16")


class Arithmetic:
    """Reduces with the library where that is sure to be right, and otherwise with NumPy."""

    def __init__(self, library: Library, memory: Memory, op: Op, dtype: DType, ranks: int) -> None:
        wide = dtypes.BY_NAME["float32"] if dtype.name in _HALVES else dtype
        # A library's min and max would drop a NaN.
        trusted = ["sum", "product"]
        trusted += ["avg"] if dtype.is_floating else ["min", "max"]
        self.is_native = wide.name in library.dtypes and op in trusted
        self._divides = self.is_native and op == "avg"
        self.op: Op = "sum" if self._divides else op
        self._dtype = dtype
        self._wire_dtype = wide if self.is_native else dtype
        self._memory = memory
        self._ranks = ranks

    def encode(self, values: Tensor) -> Tensor:
        return _cast(values, self._wire_dtype)

    def decode(self, total: Tensor) -> Tensor:
        if self._divides:
            # By a tensor, since Paddle would multiply by a number's inverse, which is not exact.
            ranks = self._memory.from_numpy(np.full(1, self._ranks, self._wire_dtype.numpy))
            total = paddle.divide(total, ranks)
        return _cast(total, self._dtype)

    def fold(self, terms: Tensor) -> Tensor:
        first, *others = to_numpy(on_host(terms), self._wire_dtype).reshape(self._ranks, -1)
        reduction = reduction_of(self.op, self._wire_dtype, self._ranks)
        total = first.astype(reduction.accumulator)
        result = np.empty_like(first)
        with np.errstate(all="ignore"):
            for term in others:
                reduction.combine(total, term, total)
            reduction.finish(total, result)
        return self._memory.from_numpy(result)


def _cast(values: Tensor, dtype: DType) -> Tensor:
    return values if values.dtype == TO_PADDLE[dtype] else paddle.cast(values, TO_PADDLE[dtype])
