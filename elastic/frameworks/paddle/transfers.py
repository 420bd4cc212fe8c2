"""Copies between the host and a device, without making the host wait for the device.

All are queued on the current stream. Paddle has one for the whole process, so a side stream for one
thread's copies would also take the work of every other thread.
"""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, arrays, devices

# Beyond this, an upload waits for earlier ones, so that a restore does not hold the state twice.
_MOST_STAGED_BYTES = 1 << 30


class _Staged(NamedTuple):
    """Host memory that the device has yet to use. Paddle would reuse it as soon as it is freed."""

    tensor: Tensor
    size: int
    is_used: Any


_staged: deque[_Staged] = deque()
_staged_lock = threading.Lock()


def record_event(device: str) -> Any:
    """Returns an event that follows all the work that has been queued on the device."""
    # An event belongs to the current device, which all threads share.
    is_current = paddle.device.get_device() == device
    with contextlib.nullcontext() if is_current else paddle.device.device_guard(device):
        event = paddle.device.Event()
    event.record(paddle.device.current_stream(devices.place_of(device)))
    return event


def upload(fill: Callable[[Array], object], target: Tensor) -> None:
    """Queues a copy of what `fill` writes into a contiguous tensor on a device."""
    device = devices.device_of(target)
    tensor, array = _staging(target.shape, arrays.FROM_PADDLE[target.dtype], device)
    fill(array)
    _compat.strided_alias(target).copy_(tensor, False)
    _keep_until_used(tensor, array.nbytes, device)


def to_device(tensor: Tensor, device: str) -> Tensor:
    """Returns a copy on the device. The host waits only for one that is more than plain data."""
    place = devices.place_of(device)
    dtype = arrays.FROM_PADDLE.get(tensor.dtype)
    is_plain = tensor.is_dense() and tensor.stop_gradient and tensor.place.is_cpu_place()
    if not (is_plain and dtype and tensor.size):
        return _compat.copy_to(tensor, place)
    return from_numpy(arrays.to_numpy(tensor, dtype), device)


def from_numpy(array: Array, device: str) -> Tensor:
    """Returns a copy of the array on the device, or on the CPU."""
    if device == "cpu":
        return arrays.from_numpy(array.copy())
    dtype = dtypes.BY_NUMPY[array.dtype]
    flat = arrays.empty(array.size, dtype, devices.place_of(device))
    tensor = arrays.view_of(flat, array.shape, dtype)
    if array.size:
        upload(lambda staged: np.copyto(staged, array), tensor)
    return tensor


def begin_download(tensor: Tensor, out: Array) -> None:
    """Queues a copy into a contiguous array, which must live until the device has got there."""
    if out.size:
        packed = _compat.strided_alias(tensor).contiguous()
        # Paddle's stubs lack the argument `blocking`.
        target: Any = arrays.from_numpy(out)
        target.copy_(packed, False)


def download(tensors: Sequence[Tensor], device: str) -> list[Array]:
    """Returns copies of tensors of one device, with one wait."""
    staged = [_staging(part.shape, arrays.FROM_PADDLE[part.dtype], device) for part in tensors]
    for tensor, (_, array) in zip(tensors, staged, strict=True):
        begin_download(tensor, array)
    record_event(device).synchronize()
    return [array for _, array in staged]


def start_reading(
    tensor: Tensor, convert: Callable[[Any], Any] = np.ndarray.tolist
) -> Callable[[], Any]:
    """Queues a copy to the host. Returns a function that gives `convert` of its present values.

    That function waits for the whole stream, so all the reads begun before it share one wait.
    """
    dtype = arrays.FROM_PADDLE[tensor.dtype]
    if tensor.place.is_cpu_place():
        values = convert(arrays.to_numpy(tensor, dtype))
        return lambda: values
    device = devices.device_of(tensor)
    staged, array = _staging(tensor.shape, dtype, device)
    begin_download(tensor, array)
    arrived = _keep_until_used(staged, array.nbytes, device)

    @functools.cache
    def finish() -> Any:
        if not arrived.query():
            record_event(device).synchronize()
        return convert(array)

    return finish


def release_staging() -> None:
    """Lets go of the host memory that the device is done with."""
    with _staged_lock:
        while _staged and _can_release_oldest():
            _staged.popleft()


def _keep_until_used(tensor: Tensor, size: int, device: str) -> Any:
    """Keeps host memory alive until the device has done its queued work. Returns that event."""
    with _staged_lock:
        _staged.append(_Staged(tensor, size, record_event(device)))
        # Not the newest, which is seldom done yet.
        while len(_staged) > 1 and _can_release_oldest():
            _staged.popleft()
        return _staged[-1].is_used


def _can_release_oldest() -> bool:
    if sum(staged.size for staged in _staged) > _MOST_STAGED_BYTES:
        _staged[0].is_used.synchronize()
    return bool(_staged[0].is_used.query())


def _staging(shape: Sequence[int], dtype: DType, device: str) -> tuple[Tensor, Array]:
    """Returns host memory in both forms. It is pinned on a GPU, and Paddle has none for others."""
    is_gpu = devices.parse(device)[0] == "gpu"
    place = paddle.CUDAPinnedPlace() if is_gpu else paddle.CPUPlace()
    flat = arrays.empty(max(prod(shape), 1), dtype, place)
    array = dtypes.array_at(flat.data_ptr(), tuple(shape), None, dtype, flat)
    return _compat.window(flat, 0, shape), array
