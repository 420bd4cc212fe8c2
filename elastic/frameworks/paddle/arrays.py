"""Between Paddle's tensors and NumPy's arrays, with no copy."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from elastic import dtypes
from elastic.dtypes import Array, DType

_core: Any = core

TO_PADDLE: dict[DType, Any] = {
    dtype: getattr(_core.DataType, dtype.paddle.upper())
    for dtype in dtypes.BY_NAME.values()
    if dtype.paddle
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
    array = np.require(array, requirements="CW")
    make: Any = paddle.Tensor
    tensor: Tensor = make(
        array.view(f"i{dtype.size}") if array.dtype.isbuiltin != 1 else array,
        place=paddle.CPUPlace(),
        zero_copy=True,
    )
    return tensor if tensor.dtype == TO_PADDLE[dtype] else tensor.view(TO_PADDLE[dtype])


def to_numpy(tensor: Tensor, dtype: DType) -> Array:
    """Of a tensor on the CPU. `Tensor.numpy` copies, and NumPy's DLPack knows no bfloat16."""
    if 0 in (shape := tensor.shape):
        return np.empty(shape, dtype.numpy)
    if not (tensor.place.is_cpu_place() and (address := tensor.data_ptr())):
        raise TypeError("this tensor has no memory on the CPU.")
    # Paddle may give the tensor other memory at any time, so the array holds this memory itself.
    owner = _core.DenseTensor()
    owner._share_data_with(tensor.get_tensor())
    strides = None if tensor.is_contiguous() else tensor.strides
    return dtypes.array_at(address, shape, strides, dtype, owner)


def on_host(tensor: Tensor) -> Tensor:
    """Itself if it is there, and else a copy, taken behind what its device has been given."""
    if tensor.place.is_cpu_place():
        return tensor
    copy: Tensor = tensor.detach().contiguous()._copy_to(paddle.CPUPlace(), True)
    return copy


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
        tensor.detach().copy_(from_numpy(array), True)
    else:
        assign(tensor, from_numpy(array)._copy_to(tensor.place, True))


def assign(target: Tensor, source: Tensor) -> None:
    """Of one shape, dtype and device. Autograd sees nothing of it."""
    if target.place.is_cpu_place():
        # Paddle's kernels lack some dtypes.
        download(source, to_numpy(target, FROM_PADDLE[target.dtype]))
    elif target.is_contiguous():
        target.detach().copy_(source.detach().contiguous(), False)
    else:
        paddle.assign(source.detach(), target.detach())
