"""Converts between Paddle's tensors and NumPy's arrays, with no copy where it can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, devices

_NAMED = {ours: _compat.dtype_named(ours.paddle) for ours in dtypes.BY_NAME.values() if ours.paddle}
# Without the dtypes that the installed Paddle lacks.
TO_PADDLE: dict[DType, Any] = {
    ours: theirs for ours, theirs in _NAMED.items() if theirs is not None
}
FROM_PADDLE = {theirs: ours for ours, theirs in TO_PADDLE.items()}


def is_packed_on_host(tensor: Tensor) -> bool:
    """Returns whether its memory is its values, in order, so that it needs no staging."""
    return bool(tensor.place.is_cpu_place() and tensor.is_contiguous())


def from_numpy(array: Array) -> Tensor:
    """Returns a CPU tensor on the array's memory, unless that is read-only or not contiguous."""
    dtype = dtypes.BY_NUMPY[array.dtype]
    if dtype not in TO_PADDLE:
        raise TypeError(f"Paddle has no {dtype}. Convert it to another dtype.")
    array = np.require(array, requirements=["C", "W"])
    is_known = array.dtype.isbuiltin == 1
    tensor = paddle.from_dlpack(array if is_known else array.view(f"i{dtype.size}"))
    return view_of(tensor, array.shape, dtype)


def view_of(tensor: Tensor, shape: Sequence[int], dtype: DType, start: int = 0) -> Tensor:
    """Returns a contiguous tensor on its memory from element `start`, even past its end."""
    if tensor.dtype == TO_PADDLE[dtype]:
        return _compat.window(tensor, start, shape)
    place = devices.place_of(devices.device_of(tensor))
    return _compat.window(tensor, start, shape, retyped=(place, TO_PADDLE[dtype]))


def empty(count: int, dtype: DType, place: Any) -> Tensor:
    """Allocates a flat tensor on a device, without initializing it."""
    return _compat.empty(count, TO_PADDLE[dtype], place)


def to_numpy(tensor: Tensor, dtype: DType) -> Array:
    """Views a CPU tensor. `Tensor.numpy` copies, and NumPy's DLPack has no bfloat16."""
    shape = tensor.shape
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    address = tensor.data_ptr() if tensor.place.is_cpu_place() else 0
    if not address:
        raise TypeError("this tensor has no memory on the CPU.")
    strides = None if tensor.is_contiguous() else tensor.strides
    # Paddle may give the tensor other memory at any time, so the array holds this memory itself.
    return dtypes.array_at(address, shape, strides, dtype, _compat.memory_of(tensor))


def on_host(tensor: Tensor) -> Tensor:
    """Returns a CPU tensor as it is, and of any other a copy, made after its pending kernels."""
    if tensor.place.is_cpu_place():
        return tensor
    return _compat.copy_to(_contiguous(tensor), paddle.CPUPlace())


def download(tensor: Tensor, out: Array) -> None:
    """Copies a tensor on any device into an array."""
    if out.size:
        np.copyto(out, to_numpy(on_host(tensor), FROM_PADDLE[tensor.dtype]))


def upload(array: Array, tensor: Tensor) -> None:
    """Copies an array into the tensor's own memory, on any device."""
    if not array.size:
        return
    if tensor.place.is_cpu_place():
        np.copyto(to_numpy(tensor, FROM_PADDLE[tensor.dtype]), array)
    elif tensor.is_contiguous():
        _compat.strided_alias(tensor).copy_(from_numpy(array), True)
    else:
        assign(tensor, _compat.copy_to(from_numpy(array), tensor.place))


def assign(target: Tensor, source: Tensor) -> None:
    """Copies between tensors of one shape, dtype and device. Autograd sees nothing of it."""
    if target.place.is_cpu_place():
        # Paddle's kernels lack some dtypes.
        download(source, to_numpy(target, FROM_PADDLE[target.dtype]))
    else:
        _compat.strided_alias(target).copy_(_contiguous(source), False)


def _contiguous(tensor: Tensor) -> Any:
    """`Tensor.contiguous` changes the tensor itself, which then is a view no more."""
    return _compat.strided_alias(tensor).contiguous()
