"""torch's parameters and gradients, as the runtime's `Autograd`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.tensors import local_of
from elastic.runtime.buckets import Arithmetic, Member
from elastic.runtime.spread import Spread


class _Arithmetic:
    def __init__(self, device: torch.device, is_lent_out: bool) -> None:
        self._device = device
        # New host memory costs a fault for each page. A device's allocator keeps its blocks.
        self._reuses = device.type == "cpu" and not is_lent_out
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def part(self, buffer: Tensor, start: int, stop: int) -> Tensor:
        return buffer[start:stop]

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        if not self._reuses:
            return torch.empty(size, dtype=dtype, device=self._device)
        spare = self._spare[room := 1 << size.bit_length(), dtype]
        return (spare.pop() if spare else torch.empty(room, dtype=dtype, device="cpu"))[:size]

    def release(self, buffer: Tensor) -> None:
        if self._reuses and (whole := _compat.base_of(buffer)) is not None:
            self._spare[len(whole), whole.dtype].append(whole)

    def clear(self, target: Tensor) -> None:
        target.zero_()

    def put(self, target: Tensor, source: Tensor, scale: float, add: bool) -> None:
        target = target.view(source.shape)
        if add:
            target.add_(source, alpha=scale)
        elif source.dtype == target.dtype:
            torch.mul(source, scale, out=target)
        else:
            target.copy_(source).mul_(scale)


def arithmetic(device: torch.device, is_lent_out: bool) -> Arithmetic:
    return _Arithmetic(device, is_lent_out)


def member_of(parameter: Tensor, spread: Spread, is_whole: bool) -> Member:
    wide = torch.promote_types(parameter.dtype, torch.float32)
    return Member(spread, local_of(parameter).numel(), parameter.dtype, wide, is_whole)


def trains(parameter: Tensor) -> bool:
    return parameter.requires_grad


def watch(parameter: Any, call: Callable[[], None]) -> Callable[[], None]:
    remove: Callable[[], None] = parameter.register_post_accumulate_grad_hook(
        lambda _: call()
    ).remove
    return remove


def pop(parameter: Tensor) -> Tensor | None:
    if (gradient := parameter.grad) is not None:
        parameter.grad = None
    return gradient


def dense(gradient: Tensor) -> Tensor:
    gradient = local_of(gradient).detach()
    return gradient.to_dense() if gradient.is_sparse else gradient


def give(parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
    if flat is not None:
        fresh = _shaped_like(parameter, flat.to(parameter.dtype))
        earlier = fresh if earlier is None else earlier.add_(fresh)
    parameter.grad = earlier


def doubles(values: Sequence[float], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=device)


def squared_norm(flat: Tensor) -> Tensor:
    return torch.vdot(flat, flat).real


def _shaped_like(parameter: Any, flat: Tensor) -> Tensor:
    local = flat.view(local_of(parameter).shape)
    if local_of(parameter) is parameter:
        return local
    whole = {"shape": parameter.shape, "stride": parameter.stride()}
    wrapped: Tensor = parameter.from_local(
        local, parameter.device_mesh, parameter.placements, **whole
    )
    return wrapped
