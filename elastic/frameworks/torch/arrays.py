"""Between torch's tensors and NumPy's arrays, with no copy."""

import numpy as np
import torch

from elastic import dtypes
from elastic.dtypes import Array, DType

TO_TORCH: dict[DType, torch.dtype] = {
    dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)
}
FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}
# For the types that torch will not hand to NumPy.
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


def from_numpy(array: Array) -> torch.Tensor:
    dtype = dtypes.BY_NUMPY[array.dtype]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.dtype(f"i{dtype.size}"))).view(TO_TORCH[dtype])


def to_numpy(tensor: torch.Tensor, dtype: DType) -> Array:
    if dtype.numpy.isbuiltin == 1:
        return tensor.numpy()
    return tensor.view(_SAME_WIDTH[dtype.size]).numpy().view(dtype.numpy)
