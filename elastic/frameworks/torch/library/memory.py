"""torch's tensors on a group's device."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from elastic.collectives.group import Shape
from elastic.dtypes import DType
from elastic.frameworks.torch.arrays import TO_TORCH
from elastic.frameworks.torch.host import dtype_of


class Memory:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def dtype_of(self, tensor: Tensor) -> DType:
        return dtype_of(tensor)

    def device_of(self, tensor: Tensor) -> torch.device:
        return tensor.device

    def empty(self, count: int, dtype: DType) -> Tensor:
        return torch.empty(count, dtype=TO_TORCH[dtype], device=self.device)

    def zeros(self, count: int, dtype: DType) -> Tensor:
        whole = self.empty(count, dtype)
        whole.view(torch.uint8).zero_()
        return whole

    def integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        first = parts[0]
        storage, end = first.untyped_storage().data_ptr(), first.storage_offset()
        for part in parts:
            is_plain = part.is_contiguous() and not (part.is_conj() or part.is_neg())
            follows = (part.untyped_storage().data_ptr(), part.storage_offset()) == (storage, end)
            if not (is_plain and follows):
                return None
            end += part.numel()
        return first.detach().as_strided([end - first.storage_offset()], [1])

    def window(self, whole: Tensor, start: int, shape: Shape) -> Tensor:
        return whole[start : start + prod(shape)].view(shape)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)
