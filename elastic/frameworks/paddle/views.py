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


def run_in_place(view: Tensor, in_place: Callable[[Tensor], object]) -> None:
    """Runs an in-place operation on a view, and makes sure that it changes the view's memory.

    Where a device lacks a kernel, Paddle runs the CPU's, and leaves the result in new memory.
    """
    if view.size:
        changed = view if view.place.is_cpu_place() else shaped(view, view.shape)
        in_place(changed)
        copy_back(view, changed)


def copy_back(view: Tensor, changed: Tensor) -> None:
    """Copies an operation's result back into the view, if Paddle has put it elsewhere."""
    if changed.data_ptr() != view.data_ptr():
        arrays.assign(view, shaped(changed, view.shape))


def shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a contiguous tensor. The view keeps the memory if the tensor lets go of it."""
    if not prod(shape):
        return paddle.empty(list(shape), tensor.dtype)
    return _compat.reshaped(tensor, shape)


def part(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Returns a flat view of a range of its elements."""
    if start >= stop:
        return paddle.empty([0], tensor.dtype)
    flat = tensor if tensor.ndim == 1 else shaped(tensor, [prod(tensor.shape)])
    return _compat.rows(flat, start, stop)
