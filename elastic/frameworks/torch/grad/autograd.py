"""Implements `elastic.runtime.grad.autograd.Autograd` for torch. That documents each function."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import tracked
from elastic.frameworks.torch.grad.placeholder import Placeholder
from elastic.frameworks.torch.grad.totals import patch_for_totals
from elastic.frameworks.torch.optim import plain
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.buckets import BucketEntry, BufferOps
from elastic.runtime.grad.model_norms import LocalGradient
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import Change, GradientView
from elastic.runtime.job_mesh import JobMesh

# Buckets


class _BufferOps:
    def __init__(self, device: torch.device, may_reuse: bool) -> None:
        self._device = device
        # New host memory costs a fault for each page. A device's allocator keeps its blocks.
        self._reuses = may_reuse and device.type == "cpu"
        # By capacity, which is a power of two, and dtype.
        self._free: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def view(self, buffer: Tensor, start: int, stop: int) -> Tensor:
        return buffer[start:stop]

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        if not self._reuses:
            return torch.empty(size, dtype=dtype, device=self._device)
        capacity = 1 << size.bit_length()
        free = self._free[capacity, dtype]
        block = free.pop() if free else torch.empty(capacity, dtype=dtype, device="cpu")
        return block[:size]

    def release(self, buffer: Tensor) -> None:
        block = _compat.base_of(buffer) if self._reuses else None
        if block is not None:
            self._free[len(block), block.dtype].append(block)

    def zero(self, target: Tensor) -> None:
        target.zero_()

    def put(self, target: Tensor, source: Tensor, *, scale: float, add: bool) -> None:
        target = target.view(source.shape)
        if add:
            target.add_(source, alpha=scale)
        elif source.dtype == target.dtype:
            torch.mul(source, scale, out=target)
        else:
            target.copy_(source).mul_(scale)


def buffer_ops(device: torch.device, may_reuse: bool) -> BufferOps:
    return _BufferOps(device, may_reuse)


def bucket_entry(parameter: Tensor, spec: ParamSpec, is_whole: bool) -> BucketEntry:
    return BucketEntry(
        spec,
        size=local_of(parameter).numel(),
        dtype=parameter.dtype,
        wide_dtype=torch.promote_types(parameter.dtype, torch.float32),
        is_whole=is_whole,
    )


# Reading and writing `grad`


def requires_grad(parameter: Tensor) -> bool:
    return parameter.requires_grad


def after_accumulation(parameter: Any, hook: Callable[[], None]) -> Callable[[], None]:
    handle = parameter.register_post_accumulate_grad_hook(lambda _: hook())
    remove: Callable[[], None] = handle.remove
    return remove


def has_gradient(parameter: Tensor) -> bool:
    return parameter.grad is not None


def local_gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return dense(parameter.grad)


def pop_gradient(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is not None:
        parameter.grad = None
        tracked.release(gradient)
    return gradient


def dense(gradient: Tensor) -> Tensor:
    gradient = local_of(gradient).detach()
    return gradient.to_dense() if gradient.is_sparse else gradient


def sparse_rows(gradient: Tensor) -> list[int] | None:
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        return None
    rows: list[int] = gradient.coalesce().indices()[0].tolist()
    return rows


def set_gradient(parameter: Tensor, earlier: Tensor | None, flat: Tensor | None) -> None:
    if flat is None:
        parameter.grad = earlier
        return
    fresh = _shaped_like(parameter, flat.to(parameter.dtype))
    if earlier is None:
        parameter.grad = fresh
    elif earlier.is_sparse:
        parameter.grad = fresh.add_(earlier)
    else:
        parameter.grad = earlier.add_(fresh)


def set_sparse_gradient(
    parameter: Tensor, earlier: Tensor | None, flat: Tensor, rows: list[int]
) -> None:
    indices = torch.tensor(rows, dtype=torch.int64, device=flat.device)
    values = flat.view(parameter.shape)[indices].to(parameter.dtype)
    fresh = torch.sparse_coo_tensor(
        indices[None], values, parameter.shape, is_coalesced=True, check_invariants=False
    )
    parameter.grad = fresh if earlier is None else earlier.add_(fresh)


def _shaped_like(parameter: Any, flat: Tensor) -> Tensor:
    """Returns the elements with the parameter's strides, and as a DTensor if that is one."""
    weights = local_of(parameter)
    local = flat.view(weights.shape)
    if not weights.is_contiguous():
        # As autograd lays it out. A fused optimizer pairs the elements by their addresses.
        local = torch.empty_like(weights).copy_(local)
    if weights is parameter:
        return local
    dtensor: Tensor = parameter.from_local(
        local,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    return dtensor


# Placeholders and tracked gradients


def set_placeholder(parameter: Tensor, view: GradientView) -> None:
    parameter.grad = Placeholder(view, parameter)


def placeholder_view(parameter: Tensor) -> GradientView | None:
    gradient = parameter.grad
    if not isinstance(gradient, Placeholder):
        return None
    if gradient.test:
        gradient.gradient_view.refuse(f"assignment of {gradient.test}")
    return gradient.gradient_view


def remove_placeholder(parameter: Tensor) -> None:
    if isinstance(parameter.grad, Placeholder):
        parameter.grad = None


def track(parameter: Tensor, gradient: LocalGradient) -> None:
    assert parameter.grad is not None
    plain.watch_steps()
    tracked.track(parameter.grad, gradient)


watch_totals = patch_for_totals


# Arithmetic


def apply_change(flat: Tensor, change: Change) -> None:
    operations: dict[str, Callable[..., Tensor]] = {
        "zero": flat.zero_,
        "scale": flat.mul_,
        "clamp": flat.clamp_,
        "nan_to_num": flat.nan_to_num_,
    }
    operations[change.kind](*change.arguments)


def power_sums(tensors: Sequence[Tensor], order: float) -> list[float]:
    if not tensors:
        return []
    sums: list[float] = torch.stack([_power_sum(tensor, order) for tensor in tensors]).tolist()
    return sums


def late_squares(
    shards: Mapping[int, Tensor], *, mesh: JobMesh, num_params: int
) -> Callable[[], list[float]]:
    """Implements `LateSquares`."""
    squares = torch.zeros(num_params, dtype=torch.float64, device=mesh.backend.device)
    for number, shard in shards.items():
        squares[number] = _power_sum(shard, 2.0)
    if mesh.sizes.world_size > 1:
        mesh.group().all_reduce(squares)
    return transfers.start_reading(squares)


def _power_sum(tensor: Tensor, order: float) -> Tensor:
    flat = tensor.flatten().to(torch.promote_types(tensor.dtype, torch.float32))
    if order == 2 or not len(flat):
        return torch.vdot(flat, flat).real
    if math.isinf(order):
        return flat.abs().max()
    return flat.abs().double().pow(order).sum()
