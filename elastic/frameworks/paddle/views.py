"""Tensors that share memory. Paddle's slices and reshapes do so only on some devices."""

from collections.abc import Callable, Sequence
from math import prod

import paddle
from paddle import Tensor

from elastic.frameworks.paddle import _compat, arrays


def pack(tensor: Tensor) -> None:
    """Makes it contiguous, as a parameter that was given a transposed tensor is not."""
    if not tensor.is_contiguous():
        _compat.become_view(tensor, of=tensor.detach().contiguous())


def change(view: Tensor, in_place: Callable[[Tensor], object]) -> None:
    """Where a device lacks a kernel, Paddle runs the CPU's, and leaves the result in new memory."""
    if view.size:
        changed = view if view.place.is_cpu_place() else shaped(view, view.shape)
        in_place(changed)
        catch_up(view, changed)


def catch_up(view: Tensor, changed: Tensor) -> None:
    if changed.data_ptr() != view.data_ptr():
        arrays.assign(view, shaped(changed, view.shape))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Of a contiguous tensor. It keeps the memory if the tensor lets go of it."""
    if not prod(shape):
        return paddle.empty(list(shape), tensor.dtype)
    return _compat.reshaped(tensor, shape)


def part(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Those of its elements, flat."""
    if start >= stop:
        return paddle.empty([0], tensor.dtype)
    flat = tensor if tensor.ndim == 1 else shaped(tensor, [prod(tensor.shape)])
    return _compat.rows(flat, start, stop)
