"""Paddle's tensors in host memory, for the `grpc` back end."""

from functools import partial

import numpy as np
from paddle import Tensor

from elastic.collectives.grpc.host import NumPyStager, Staged
from elastic.dtypes import DType
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.arrays import FROM_PADDLE, download, to_numpy, upload


class PaddleStager:
    """Views a contiguous host tensor in place, and copies any other."""

    def dtype_of(self, tensor: object) -> DType:
        return dtype_of(tensor)

    def stage(self, tensor: Tensor, is_read: bool, is_written: bool) -> Staged:
        dtype = FROM_PADDLE[tensor.dtype]
        if tensor.place.is_cpu_place():
            return NumPyStager().stage(to_numpy(tensor, dtype), is_read, is_written)
        copy = np.empty(tensor.shape, dtype.numpy)
        fetch = partial(download, tensor, copy) if is_read else None
        write_back = partial(upload, copy, tensor) if is_written else None
        return copy.reshape(-1), fetch, write_back


def dtype_of(tensor: object) -> DType:
    """Returns a dense tensor's dtype. Raises `TypeError` for anything else."""
    if not isinstance(tensor, Tensor):
        what = str(type(tensor))
    elif not tensor.is_dense():
        what = "distributed tensor" if tensor.is_dist() else "sparse tensor"
    elif not (_compat.has_memory(tensor) or 0 in tensor.shape):
        what = "tensor that has no memory yet"
    elif tensor.dtype in FROM_PADDLE:
        return FROM_PADDLE[tensor.dtype]
    else:
        what = f"tensor of {tensor.dtype}"
    raise TypeError(f"a group cannot carry a {what}. Use a dense tensor.")
