"""Any tensors as one flat buffer, which is all that a library is given."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor


def pack(parts: Sequence[Tensor], width: int = 0) -> Tensor:
    """End to end, each padded to `width` elements. It is their own memory if they lie so."""
    if (whole := _view(parts, width)) is None:
        whole = _allocate(parts, width)
        for part, place in zip(parts, _places(whole, parts, width), strict=True):
            place.copy_(part)
    return whole


def room_for(parts: Sequence[Tensor], width: int = 0) -> tuple[Tensor, Callable[[], None]]:
    """A buffer as `pack` lays it out, and what brings its content to the parts."""
    if (whole := _view(parts, width)) is None:
        whole = _allocate(parts, width)
    return whole, partial(unpack, whole, parts, width)


def unpack(whole: Tensor, parts: Sequence[Tensor], width: int = 0) -> None:
    for part, place in zip(parts, _places(whole, parts, width), strict=True):
        if part.data_ptr() != place.data_ptr():
            part.copy_(place)


def as_bytes(whole: Tensor) -> Tensor:
    return whole.view(torch.uint8)


def _view(parts: Sequence[Tensor], width: int) -> Tensor | None:
    first = parts[0]
    storage, end = first.untyped_storage().data_ptr(), first.storage_offset()
    for part in parts:
        is_plain = part.is_contiguous() and not (part.is_conj() or part.is_neg())
        follows = (part.untyped_storage().data_ptr(), part.storage_offset()) == (storage, end)
        if not (is_plain and follows and part.numel() >= width):
            return None
        end += part.numel()
    return first.detach().as_strided([end - first.storage_offset()], [1])


def _allocate(parts: Sequence[Tensor], width: int) -> Tensor:
    count, first = sum(max(part.numel(), width) for part in parts), parts[0]
    whole = torch.empty(count, dtype=first.dtype, device=first.device)
    if any(part.numel() < width for part in parts):
        as_bytes(whole).zero_()
    return whole


def _places(whole: Tensor, parts: Sequence[Tensor], width: int) -> list[Tensor]:
    slots = whole.split_with_sizes([max(part.numel(), width) for part in parts])
    return [slot[: part.numel()].view(part.shape) for slot, part in zip(slots, parts, strict=True)]
