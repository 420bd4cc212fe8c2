"""Between torch's tensors and NumPy's arrays, with no copy."""

from typing import Any, cast

import numpy as np
import torch

from elastic import dtypes
from elastic.dtypes import Array, DType

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
_SAME_WIDTH = {1: "|u1", 2: "=u2", 4: "=u4", 8: "=u8", 16: "=c16"}


def awaited(tensor: Any) -> torch.Tensor:
    """A functional collective's result is a wrapper around what may still be on its way."""
    return cast(torch.Tensor, tensor.wait() if hasattr(tensor, "trigger_wait") else tensor)


def is_packed_on_host(tensor: torch.Tensor) -> bool:
    """Whether its memory is its values, in order, so that it needs no staging."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def from_numpy(array: Array) -> torch.Tensor:
    dtype = dtypes.BY_NUMPY[array.dtype]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.dtype(f"i{dtype.size}"))).view(TO_TORCH[dtype])


def to_numpy(tensor: torch.Tensor, dtype: DType) -> Array:
    """Not `Tensor.numpy`, after which the storage could never be resized, as FSDP's must be."""
    if not (address := tensor.data_ptr()):
        if tensor.numel():
            raise TypeError(f"this {type(tensor).__name__} has no memory of its own.")
        return np.empty(tensor.shape, dtype.numpy)
    return np.asarray(_Memory(tensor, address, dtype.size)).view(dtype.numpy)


class _Memory:
    """An array keeps this alive, and so the tensor."""

    def __init__(self, tensor: torch.Tensor, address: int, size: int) -> None:
        self._tensor = tensor
        strides = None if tensor.is_contiguous() else tuple(n * size for n in tensor.stride())
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": _SAME_WIDTH[size],
            "shape": tuple(tensor.shape),
            "strides": strides,
        }
