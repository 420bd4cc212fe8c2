"""Tensors as flat arrays in host memory, which is all that channels carry."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from elastic import dtypes
from elastic.collectives.group import Tensor
from elastic.dtypes import Array, DType

Copy = Callable[[], object]
# The flat array and, if that is a copy, what fills it from the tensor and what writes it back.
Staged = tuple[Array, Copy | None, Copy | None]


class HostStager(Protocol):
    """Presents one framework's tensors as arrays in host memory."""

    def dtype_of(self, tensor: Tensor) -> DType:
        """Returns a tensor's dtype. Raises `TypeError` for what cannot be staged."""

    def stage(self, tensor: Tensor, is_read: bool, is_written: bool) -> Staged:
        """Stages a tensor, on the caller's thread. The copies may then run on any thread."""


class NumPyStager:
    """Stages NumPy arrays, and copies only those that are not contiguous."""

    def dtype_of(self, tensor: Tensor) -> DType:
        if not isinstance(tensor, np.ndarray) or tensor.dtype not in dtypes.BY_NUMPY:
            what = getattr(tensor, "dtype", "")
            raise TypeError(f"a group cannot carry a {type(tensor).__name__} {what}".strip() + ".")
        return dtypes.BY_NUMPY[tensor.dtype]

    def stage(self, tensor: Array, is_read: bool, is_written: bool) -> Staged:
        if is_written and not tensor.flags.writeable:
            raise ValueError("an array that a call writes to is read-only.")
        if tensor.flags.c_contiguous:
            return tensor.reshape(-1), None, None
        copy = np.empty(tensor.shape, tensor.dtype)
        fetch = partial(np.copyto, copy, tensor) if is_read else None
        write_back = partial(np.copyto, tensor, copy) if is_written else None
        return copy.reshape(-1), fetch, write_back
