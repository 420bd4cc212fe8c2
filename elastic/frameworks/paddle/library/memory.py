"""Paddle's tensors on a group's device. It uses few kernels, since a device may lack any."""

from collections.abc import Sequence
from math import prod

import numpy as np
import paddle
from paddle import Tensor

from elastic import dtypes
from elastic.collectives.group import Shape
from elastic.dtypes import Array, DType
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.host import dtype_of

BYTE = dtypes.BY_NAME["uint8"]


class Memory:
    def __init__(self, device: str) -> None:
        self.device, self.place = device, devices.place_of(device)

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
        first, count = filled[0], 0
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
