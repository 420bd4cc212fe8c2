"""Tensors that share memory. Paddle's slices and reshapes do so only on some devices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import paddle
from paddle import Tensor


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Of a contiguous tensor. Autograd sees nothing of what is done to it."""
    if not prod(shape):
        return paddle.empty(list(shape), tensor.dtype)
    make: Any = Tensor
    tensor._share_buffer_to(view := make())
    view.get_tensor()._set_dims(list(shape))
    return view  # type: ignore[no-any-return]


def part(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Those of its elements, flat."""
    if start >= stop:
        return paddle.empty([0], tensor.dtype)
    view: Tensor = (tensor if tensor.ndim == 1 else shaped(tensor, [tensor.size]))._slice(
        start, stop
    )
    return view
