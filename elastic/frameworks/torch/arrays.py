"""Converts between torch's tensors and NumPy's arrays, with no copy."""

import numpy as np
import torch

from elastic import dtypes
from elastic.dtypes import Array, DType

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


def is_packed_on_host(tensor: torch.Tensor) -> bool:
    """Returns whether its memory is its values, in order, so that it needs no staging."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def from_numpy(array: Array) -> torch.Tensor:
    """Returns a tensor on the array's memory, also for dtypes that NumPy itself lacks."""
    dtype = dtypes.BY_NUMPY[array.dtype]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.dtype(f"i{dtype.size}"))).view(TO_TORCH[dtype])


def to_numpy(tensor: torch.Tensor, dtype: DType) -> Array:
    """Views a CPU tensor. After `Tensor.numpy` its storage could not be resized, as FSDP's is."""
    address = tensor.data_ptr()
    if not address:
        if tensor.numel():
            raise TypeError(f"this {type(tensor).__name__} has no memory of its own.")
        return np.empty(tensor.shape, dtype.numpy)
    strides = None if tensor.is_contiguous() else tensor.stride()
    return dtypes.array_at(address, tensor.shape, strides, dtype, tensor)
