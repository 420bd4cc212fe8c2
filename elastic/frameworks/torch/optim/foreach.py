"""Lets torch's foreach operations and fused optimizers take DTensors and plain tensors together.

They are the default on a GPU. torch refuses such a mix, and has no rule for DTensors in some of
them. They work element by element, so each rank can run the same kernel on its own shards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from elastic.frameworks.torch import _compat

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "pow", "sqrt", "rsqrt", "neg"),
    *("abs", "sign", "reciprocal", "maximum", "minimum", "clamp_min", "clamp_max", "copy", "zero"),
)
_FUSED_OPTIMIZERS = ("adam", "adamw", "sgd", "adagrad")


@functools.cache
def run_on_local_shards() -> None:
    """Takes these operators over for every DTensor in the process."""
    for operator in _compat.list_operators(_ELEMENTWISE, _FUSED_OPTIMIZERS):
        _compat.dtensor_handlers()[operator] = _run
    _compat.dtensor_handlers()[torch.ops.aten.index_put_.default] = _assign


def _assign(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Runs `tensor[mask] = number`, which Rprop uses and torch cannot shard."""
    target, (mask, *others), value, *accumulates = arguments
    is_masked = isinstance(mask, DTensor) and mask.dtype is torch.bool and not others
    is_number = not isinstance(value, DTensor) and value.ndim == 0
    if not (is_masked and is_number and _are_sharded_alike([target, mask])):
        return _run_as_torch_does(operator, arguments, keywords)
    operator(_compat.local_tensor(target), _local([mask]), value, *accumulates, **keywords)
    return target


def _run(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    given = [*arguments, *keywords.values()]
    lists = [value for value in given if _is_tensor_list(value)]
    # The operands of each of the operations that the call stands for.
    operations = list(zip(*lists, strict=False))
    has_dtensor_factor = any(isinstance(value, DTensor) for value in given)
    if has_dtensor_factor or not all(map(_are_sharded_alike, operations)):
        return _run_as_torch_does(operator, arguments, keywords)

    local_keywords = {key: _local(value) for key, value in keywords.items()}
    results = operator(*map(_local, arguments), **local_keywords)
    if results is None:
        return None
    # A fused step has a result for each list that it updates, if it does not work in place.
    if isinstance(results, tuple):
        return tuple(_sharded_as(operations, each) for each in results)
    return _sharded_as(operations, results)


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _are_sharded_alike(operands: Sequence[Tensor]) -> bool:
    """Whether a rank has the same elements of each, apart from plain scalars."""
    first = next((operand for operand in operands if isinstance(operand, DTensor)), None)
    if first is None:
        return True
    if any(placement.is_partial() for placement in first.placements):
        return False
    for operand in operands:
        if not isinstance(operand, DTensor):
            if operand.ndim:
                return False
        elif operand is not first and _sharding_of(operand) != _sharding_of(first):
            return False
    return True


def _sharding_of(tensor: DTensor) -> tuple[object, ...]:
    return tensor.device_mesh, tensor.placements, tensor.shape


def _local(value: Any) -> Any:
    return list(map(_compat.local_tensor, value)) if _is_tensor_list(value) else value


def _sharded_as(operations: list[tuple[Tensor, ...]], results: list[Tensor]) -> list[Tensor]:
    """Makes a DTensor of each result whose operation had one."""
    wrapped = []
    for operands, result in zip(operations, results, strict=False):
        like = next((operand for operand in operands if isinstance(operand, DTensor)), None)
        if like is not None:
            result = _compat.dtensor_like(like.to(result.dtype), result)
        wrapped.append(result)
    return wrapped


def _run_as_torch_does(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Leaves it to torch, which redistributes the operands or raises."""
    handlers = _compat.dtensor_handlers()
    ours = handlers.pop(operator)
    try:
        return operator(*arguments, **keywords)
    finally:
        handlers[operator] = ours
