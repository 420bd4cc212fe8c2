"""Paddle's functions that must know of `ModelTotals`."""

import functools
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from elastic.frameworks.paddle.grad.calls import Intercepted
from elastic.runtime.grad import model_norms
from elastic.runtime.grad.model_norms import ModelTotals
from elastic.runtime.wrapping import Function, wrap_in_place


def watch(totals: ModelTotals) -> None:
    if totals.mesh.pp > 1:
        wrap_in_place(dist.all_reduce, _all_reduce)
    if totals.has_idle_ranks:
        wrap_in_place(paddle.nn.utils.clip_grad_norm_, _clip_grad_norm)


def _all_reduce(
    original: Function,
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    *others: Any,
    **named: Any,
) -> Any:
    if op == dist.ReduceOp.SUM:
        model_norms.check_sum(group.ranks if group else range(dist.get_world_size()), tensor)
    return original(tensor, op, group, *others, **named)


def _clip_grad_norm(
    original: Function, parameters: Any, max_norm: float, *others: Any, **named: Any
) -> Any:
    totals = ModelTotals.latest
    if totals is None:
        return original(parameters, max_norm, *others, **named)
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return totals.share(
        functools.partial(original, listed, max_norm, *others, **named),
        functools.partial(_clip_by, listed, max_norm),
        has_own=any(isinstance(parameter.grad, Intercepted) for parameter in listed),
    )


def _clip_by(parameters: list[Any], max_norm: float, total: float) -> Tensor:
    """Only a parameter outside the model can have a gradient on this rank."""
    wide = paddle.to_tensor(total, "float64")
    factor = (max_norm / (wide + 1e-6)).clip(max=1.0)
    for parameter in parameters:
        if parameter.grad is not None:
            with paddle.no_grad():
                parameter.grad.multiply_(factor.astype(parameter.grad.dtype))
    # In float32 if that holds it, since the other stages' dtype is not known here.
    narrow = wide.astype("float32")
    return narrow if narrow.item() == total else wide
