"""Handing torch's gradients to a reducer."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch.tensors import local_of
from elastic.runtime.buckets import Member, Reducer
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.spread import Spread


class _Arithmetic:
    def __init__(self, device: torch.device, is_lent_out: bool) -> None:
        self._device = device
        # New host memory costs a fault for each page. A device's allocator keeps its blocks.
        self._reuses = device.type == "cpu" and not is_lent_out
        self._spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        if not self._reuses:
            return torch.empty(size, dtype=dtype, device=self._device)
        spare = self._spare[room := 1 << size.bit_length(), dtype]
        return (spare.pop() if spare else torch.empty(room, dtype=dtype, device="cpu"))[:size]

    def release(self, buffer: Tensor) -> None:
        if self._reuses and (whole := buffer._base) is not None:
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


def member_of(parameter: Tensor, spread: Spread, is_whole: bool = False) -> Member:
    wide = torch.promote_types(parameter.dtype, torch.float32)
    return Member(spread, local_of(parameter).numel(), parameter.dtype, wide, is_whole)


class Gradients:
    """Takes each parameter's `grad` as soon as backward has made it."""

    def __init__(
        self,
        parameters: Sequence[Any],
        members: Sequence[Member],
        mesh: JobMesh,
        purpose: str,
        stage: int,
    ) -> None:
        self.parameters, self.is_closed = parameters, False
        arithmetic = _Arithmetic(mesh.trainer.device, is_lent_out=stage == 0)
        self.reducer = Reducer(members, mesh, arithmetic, purpose, stage)
        self._hooks: list[Any] = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, parameter in enumerate(parameters)
            if not members[index].spread.is_fully_sharded
        ]

    def begin_round(self, is_last: bool) -> None:
        expected = (index for index, it in enumerate(self.parameters) if it.requires_grad)
        self.reducer.begin_round(is_last, expected)

    def end_round(self) -> None:
        self.reducer.end_round()

    def sweep(self) -> None:
        """For the gradients that came by no hook."""
        for index, parameter in enumerate(self.parameters):
            self._take(index, parameter)

    def close(self) -> None:
        self.is_closed = True
        while self._hooks:
            self._hooks.pop().remove()

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        self._take(index, parameter)

    def _take(self, index: int, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            gradient = local_of(gradient).detach()
            self.reducer.add(index, gradient.to_dense() if gradient.is_sparse else gradient)


class ReturnedGradients(Gradients):
    """For a plain optimizer, which finds them in `grad` again after the last round."""

    def __init__(self, spreads: dict[Tensor, Spread], mesh: JobMesh) -> None:
        members = [member_of(parameter, spread) for parameter, spread in spreads.items()]
        super().__init__(list(spreads), members, mesh, "the model's gradients", stage=0)
        self._earlier: dict[int, Tensor] = {}
        self._in_round = False

    def begin_round(self, is_last: bool) -> None:
        # Those are reduced already.
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self._earlier[index], parameter.grad = parameter.grad, None
        self._in_round = True
        super().begin_round(is_last)

    def end_round(self) -> None:
        self._in_round = False
        super().end_round()

    def hand_back(self, used: set[int]) -> None:
        for index, parameter in enumerate(self.parameters):
            gradient = self._earlier.pop(index, None)
            if index in used:
                flat = self.reducer.bucket_of[index].gradient_of(index)
                fresh = _shaped_like(parameter, flat.to(parameter.dtype))
                gradient = fresh if gradient is None else gradient.add_(fresh)
            parameter.grad = gradient
        self.reducer.forget()

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if self._in_round:
            self._take(index, parameter)


def _shaped_like(parameter: Any, flat: Tensor) -> Tensor:
    local = flat.view(local_of(parameter).shape)
    if local_of(parameter) is parameter:
        return local
    whole = {"shape": parameter.shape, "stride": parameter.stride()}
    wrapped: Tensor = parameter.from_local(
        local, parameter.device_mesh, parameter.placements, **whole
    )
    return wrapped
