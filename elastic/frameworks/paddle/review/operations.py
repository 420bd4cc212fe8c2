"""Implements `TensorOperations` for Paddle. That protocol documents each function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, arrays, devices, transfers
from elastic.runtime.review.operations import checksum_at

_NARROW = (paddle.float16, paddle.bfloat16)
_EPSILONS = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}
_EPSILONS |= {"complex64": _EPSILONS["float32"], "complex128": _EPSILONS["float64"]}


def doubles(values: Sequence[float] | Array, device: str) -> Tensor:
    return transfers.from_numpy(np.asarray(values, np.float64), device)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        return paddle.concat([tensor.astype("float64").flatten() for tensor in tensors])


def fill(tensors: Sequence[Tensor], values: Array) -> None:
    start = 0
    for tensor in tensors:
        part = values[start : start + tensor.size].reshape(tensor.shape)
        # Through a view, since a backward pass that is still to come may have saved it.
        write(_compat.alias(tensor), paddle.to_tensor(part).astype(tensor.dtype))
        start += tensor.size


start_reading = transfers.start_reading


def start_reading_array(tensor: Tensor) -> Callable[[], Array]:
    return transfers.start_reading(tensor, np.copy)


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    return start_checksums(tensors)()


def start_checksums(tensors: Sequence[Tensor]) -> Callable[[], list[int]]:
    results = [0] * len(tensors)
    on_device: dict[int, Tensor] = {}
    for index, tensor in enumerate(tensors):
        if not (tensor.is_dense() and _compat.has_memory(tensor)):
            continue
        packed = _packed(tensor)
        size = packed.size * packed.element_size()
        if packed.place.is_cpu_place():
            results[index] = checksum_at(packed.data_ptr(), size)
        else:
            # A sum of integers has one result in any order, and Paddle widens it to int64.
            on_device[index] = _as_words(packed, size).sum()
    if not on_device:
        return lambda: results
    sums = transfers.start_reading(paddle.stack(list(on_device.values())))
    indices = list(on_device)

    def finish() -> list[int]:
        for index, total in zip(indices, sums(), strict=True):
            results[index] = total
        return results

    return finish


def _as_words(packed: Tensor, size: int) -> Tensor:
    """Returns the `size` bytes of a tensor on a device as int32, padded with zeros."""
    if size % 4 == packed.data_ptr() % 4 == 0:
        return arrays.view_of(packed, [size // 4], dtypes.BY_NAME["int32"])
    words = _compat.zeros(size // 4 + 1, paddle.int32, packed.place)
    arrays.assign(arrays.view_of(words, packed.shape, arrays.FROM_PADDLE[packed.dtype]), packed)
    return words


def _packed(tensor: Tensor) -> Any:
    """Returns it in contiguous memory. `Tensor.contiguous` would change the tensor itself."""
    return tensor if tensor.is_contiguous() else _compat.strided_alias(tensor).contiguous()


def copy(tensor: Tensor, device: str) -> Tensor:
    dtype = arrays.FROM_PADDLE[tensor.dtype]
    if not tensor.size:
        return paddle.empty(tensor.shape, tensor.dtype)
    flat = arrays.empty(tensor.size, dtype, devices.place_of(device))
    values = arrays.view_of(flat, tensor.shape, dtype)
    write(values, tensor)
    return values


def write(tensor: Tensor, values: Tensor) -> None:
    if devices.device_of(tensor) == devices.device_of(values):
        arrays.assign(tensor, values)
    else:
        arrays.upload(to_numpy(values), tensor)


def scale(tensor: Tensor, factor: float) -> None:
    product = weighted_sum(tensor, [(tensor, factor)], devices.device_of(tensor))
    write(tensor, product.astype(tensor.dtype))


def distance(one: Tensor, other: Tensor) -> float:
    with np.errstate(invalid="ignore"):
        return _largest(_widened(one) - _widened(other))


def magnitude(tensor: Tensor) -> float:
    return _largest(_widened(tensor))


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


def _widened(tensor: Tensor) -> Array:
    """Returns it in float32 or wider, on the host, since a device may lack the kernels."""
    host = arrays.on_host(tensor)
    if tensor.dtype in _NARROW:
        host = _compat.strided_alias(host).astype("float32")
    values = to_numpy(host)
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def to_numpy(tensor: Tensor) -> Array:
    return arrays.to_numpy(arrays.on_host(tensor), arrays.FROM_PADDLE[tensor.dtype])


def epsilon(tensor: Tensor) -> float:
    return _EPSILONS.get(arrays.FROM_PADDLE[tensor.dtype].name, 0.0)


def has_gradient(tensor: Tensor) -> bool:
    return _compat.gradient_of(tensor) is not None


def has_sparse_gradient(tensor: Tensor) -> bool:
    gradient = _compat.gradient_of(tensor)
    return gradient is not None and bool(gradient.is_selected_rows())


def take_gradient(tensor: Any) -> Tensor | None:
    gradient = _compat.gradient_of(tensor)
    # A sparse one cannot be put back. `set_gradient` refuses it, if it is of any concern to us.
    if gradient is None or gradient.is_selected_rows():
        return None
    # Not `detach`, which would be cleared with it.
    taken: Tensor = _compat.strided_alias(gradient)
    tensor.clear_gradient(False)
    return taken


def restore_gradient(tensor: Tensor, gradient: Tensor) -> None:
    _compat.set_gradient(tensor, gradient)


def weighted_sum(like: Tensor, terms: Sequence[tuple[Tensor, float]], device: str) -> Tensor:
    wide = paddle.float32 if like.dtype in _NARROW else like.dtype
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        total = paddle.zeros(like.shape, wide)
        for gradient, factor in terms:
            # Not a Python number, which Paddle may round to float32.
            total = total + gradient.astype(wide) * paddle.to_tensor(factor, "float64").astype(wide)
    return total


def set_gradient(tensor: Tensor, total: Tensor, is_sparse: bool) -> None:
    if is_sparse:
        raise TrainingError(
            f"a parameter of shape {list(tensor.shape)} that is not the model's has a sparse "
            "gradient, which is reduced only for the model's own. Make it an attribute of the "
            "model before elastic.parallelize."
        )
    _compat.set_gradient(tensor, total.astype(tensor.dtype))
