"""Tensors that share memory. Paddle's slices and reshapes do so only on some devices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import paddle
from paddle import Tensor


def alias(tensor: Tensor) -> Tensor:
    """Autograd sees nothing of what is done to it."""
    view: Any = Tensor()
    tensor._share_buffer_to(view)
    view.get_tensor()._set_dims(list(tensor.shape))
    return view  # type: ignore[no-any-return]


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Of a contiguous tensor. It keeps the memory if the tensor lets go of it."""
    if not prod(shape):
        return paddle.empty(list(shape), tensor.dtype)
    # A slice is made several times faster.
    view: Tensor = tensor._slice(0, tensor.shape[0]) if tensor.ndim else alias(tensor)
    view.get_tensor()._set_dims(list(shape))
    return view


def part(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Those of its elements, flat."""
    if start >= stop:
        return paddle.empty([0], tensor.dtype)
    flat = tensor if tensor.ndim == 1 else shaped(tensor, [prod(tensor.shape)])
    view: Tensor = flat._slice(start, stop)
    return view
