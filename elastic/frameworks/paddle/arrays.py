"""Between Paddle's tensors and NumPy's arrays, with no copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, devices

TO_PADDLE: dict[DType, Any] = {
    ours: theirs
    for ours in dtypes.BY_NAME.values()
    if ours.paddle and (theirs := _compat.dtype_named(ours.paddle)) is not None
}
FROM_PADDLE = {theirs: ours for ours, theirs in TO_PADDLE.items()}


def is_packed_on_host(tensor: Tensor) -> bool:
    """Whether its memory is its values, in order, so that it needs no staging."""
    return bool(tensor.place.is_cpu_place() and tensor.is_contiguous())


def from_numpy(array: Array) -> Tensor:
    """On the CPU. Only an array that is read-only or not contiguous is copied."""
    dtype = dtypes.BY_NUMPY[array.dtype]
    if dtype not in TO_PADDLE:
        raise TypeError(f"Paddle has no {dtype}. Convert it to another dtype.")
    array = np.require(array, requirements=["C", "W"])
    is_known = array.dtype.isbuiltin == 1
    tensor = paddle.from_dlpack(array if is_known else array.view(f"i{dtype.size}"))
    return view_of(tensor, array.shape, dtype)


def view_of(tensor: Tensor, shape: Sequence[int], dtype: DType, start: int = 0) -> Tensor:
    """Its memory from element `start` on, which may reach past its end, as a contiguous tensor."""
    if tensor.dtype == TO_PADDLE[dtype]:
        return _compat.window(tensor, start, shape)
    place = devices.place_of(devices.device_of(tensor))
    return _compat.window(tensor, start, shape, retyped=(place, TO_PADDLE[dtype]))


def empty(count: int, dtype: DType, place: Any) -> Tensor:
    return _compat.empty(count, TO_PADDLE[dtype], place)


def to_numpy(tensor: Tensor, dtype: DType) -> Array:
    """Of a tensor on the CPU. `Tensor.numpy` copies, and NumPy's DLPack knows no bfloat16."""
    if 0 in (shape := tensor.shape):
        return np.empty(shape, dtype.numpy)
    if not (tensor.place.is_cpu_place() and (address := tensor.data_ptr())):
        raise TypeError("this tensor has no memory on the CPU.")
    strides = None if tensor.is_contiguous() else tensor.strides
    # Paddle may give the tensor other memory at any time, so the array holds this memory itself.
    return dtypes.array_at(address, shape, strides, dtype, _compat.memory_of(tensor))


def on_host(tensor: Tensor) -> Tensor:
    """Itself if it is there, and else a copy, taken behind what its device has been given."""
    if tensor.place.is_cpu_place():
        return tensor
    return _compat.copy_to(_contiguous(tensor), paddle.CPUPlace())


def download(tensor: Tensor, out: Array) -> None:
    if out.size:
        np.copyto(out, to_numpy(on_host(tensor), FROM_PADDLE[tensor.dtype]))


def upload(array: Array, tensor: Tensor) -> None:
    """Into the tensor's own memory, on any device."""
    if not array.size:
        return
    if tensor.place.is_cpu_place():
        np.copyto(to_numpy(tensor, FROM_PADDLE[tensor.dtype]), array)
    elif tensor.is_contiguous():
        _compat.strided_alias(tensor).copy_(from_numpy(array), True)
    else:
        assign(tensor, _compat.copy_to(from_numpy(array), tensor.place))


def assign(target: Tensor, source: Tensor) -> None:
    """Of one shape, dtype and device. Autograd sees nothing of it."""
    if target.place.is_cpu_place():
        # Paddle's kernels lack some dtypes.
        download(source, to_numpy(target, FROM_PADDLE[target.dtype]))
    else:
        _compat.strided_alias(target).copy_(_contiguous(source), False)


def _contiguous(tensor: Tensor) -> Any:
    """`Tensor.contiguous` changes the tensor itself, which then is a view no more."""
    return _compat.strided_alias(tensor).contiguous()
