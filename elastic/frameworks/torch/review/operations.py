"""Implements `TensorOperations` for torch. That protocol documents each function."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from elastic.dtypes import Array
from elastic.frameworks.torch import transfers
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.review.operations import checksum_at

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def doubles(values: Sequence[float] | Array, device: torch.device) -> Tensor:
    return transfers.from_numbers(values, device)


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    parts = [local_of(tensor).detach().reshape(-1) for tensor in tensors]
    # Beside one float64, `cat` widens all of them.
    return torch.cat([parts[0].double(), *parts[1:]])


def fill(tensors: Sequence[Tensor], values: Array) -> None:
    targets = list(map(local_of, tensors))
    if targets:
        parts = torch.split(
            doubles(values, targets[0].device), [target.numel() for target in targets]
        )
        for target, part in zip(targets, parts, strict=True):
            write(target, part.view(target.shape))


def to_numpy(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


start_reading = transfers.start_reading


def start_reading_array(tensor: Tensor) -> Callable[[], Array]:
    return transfers.start_reading(tensor, to_numpy)


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    return start_checksums(tensors)()


def start_checksums(tensors: Sequence[Tensor]) -> Callable[[], list[int]]:
    results = [0] * len(tensors)
    on_devices: dict[int, Tensor] = {}
    for index, tensor in enumerate(tensors):
        local = local_of(tensor)
        if not has_plain_memory(local):
            continue
        packed = local if local.is_contiguous() else _in_memory_order(local)
        if packed.is_cpu:
            results[index] = checksum_at(packed.data_ptr(), packed.nbytes)
        else:
            on_devices[index] = sum_of_bits(packed)
    if not on_devices:
        return lambda: results
    device = next(iter(on_devices.values())).device
    read = transfers.start_reading(torch.stack([total.to(device) for total in on_devices.values()]))
    indices = list(on_devices)

    def finish() -> list[int]:
        for index, total in zip(indices, read(), strict=True):
            results[index] = total
        return results

    return finish


def has_plain_memory(tensor: Tensor) -> bool:
    """Returns False for a sparse, meta or lazy tensor, and for one that wraps others."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return False
    return not torch.nn.parameter.is_lazy(tensor) and tensor.data_ptr() != 0


def sum_of_bits(packed: Tensor) -> Tensor:
    """Adds up its memory as integers, which gives one result in any order and on any device."""
    flat = packed.detach().view(-1)
    size = flat.element_size()
    is_aligned = flat.nbytes % 8 == 0 and flat.storage_offset() * size % 8 == 0
    # This needs no wider copy. With one element in each word, though, a change to all their
    # exponents could overflow to nothing.
    if is_aligned and size < 8:
        return flat.view(torch.int64).sum()
    return flat.view(_INTEGERS[min(size, 8)]).sum(dtype=torch.int64)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """Makes it contiguous, with no copy for a format such as `channels_last`."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).contiguous()


def copy(tensor: Tensor, device: torch.device) -> Tensor:
    return local_of(tensor).detach().to(device, memory_format=torch.contiguous_format, copy=True)


def write(tensor: Tensor, values: Tensor) -> None:
    # Through `data`, since a backward pass that is still to come may have saved it.
    local_of(tensor).data.copy_(values)


def scale(tensor: Tensor, factor: float) -> None:
    local_of(tensor).data.mul_(factor)


def distance(one: Tensor, other: Tensor) -> float:
    first = _widened(one)
    second = _widened(other).to(first.device)
    return magnitude(first - second)


def magnitude(tensor: Tensor) -> float:
    sizes = _widened(tensor).abs().nan_to_num(nan=0, posinf=0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _widened(tensor: Tensor) -> Tensor:
    local = local_of(tensor).detach()
    return local.to(torch.promote_types(local.dtype, torch.float32))


def epsilon(tensor: Tensor) -> float:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return torch.finfo(tensor.dtype).eps if is_inexact else 0.0


def has_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and has_plain_memory(tensor)


def has_sparse_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and tensor.grad.is_sparse


def take_gradient(tensor: Tensor) -> Tensor | None:
    gradient = tensor.grad
    tensor.grad = None
    return gradient


def restore_gradient(tensor: Tensor, gradient: Tensor) -> None:
    tensor.grad = gradient


def weighted_sum(
    like: Tensor, terms: Sequence[tuple[Tensor, float]], device: torch.device
) -> Tensor:
    wide = torch.promote_types(like.dtype, torch.float32)
    total = torch.zeros(like.shape, dtype=wide, device=device)
    for gradient, factor in terms:
        total.add_(gradient.detach().to(device, wide), alpha=factor)
    return total


def set_gradient(tensor: Tensor, total: Tensor, is_sparse: bool) -> None:
    # With the tensor's strides, which a fused optimizer takes for granted.
    gradient = torch.empty_like(tensor).copy_(total)
    tensor.grad = gradient.to_sparse(1) if is_sparse else gradient
