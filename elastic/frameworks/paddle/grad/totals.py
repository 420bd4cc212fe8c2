"""Makes Paddle's `all_reduce` and `clip_grad_norm_` go by `ModelTotals`."""

from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from elastic.frameworks.paddle.grad.calls import Intercepted
from elastic.runtime.grad.model_totals import ModelTotals, check_sum
from elastic.runtime.wrapping import Function, wrap_in_place

# As in `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6


def patch_for_totals(totals: ModelTotals) -> None:
    """Wraps those of Paddle's functions that could go wrong on this mesh."""
    if totals.mesh.pp > 1:
        wrap_in_place(dist.all_reduce, _all_reduce)
    if totals.has_idle_ranks:
        wrap_in_place(paddle.nn.utils.clip_grad_norm_, _clip_grad_norm)


def _all_reduce(
    original: Function,
    tensor: Tensor,
    op: object = dist.ReduceOp.SUM,
    group: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if op == dist.ReduceOp.SUM:
        check_sum(group.ranks if group else range(dist.get_world_size()), tensor)
    return original(tensor, op, group, *args, **kwargs)


def _clip_grad_norm(
    original: Function, parameters: Any, max_norm: float, *args: Any, **kwargs: Any
) -> Any:
    totals = ModelTotals.latest
    if totals is None:
        return original(parameters, max_norm, *args, **kwargs)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return totals.broadcast_norm(
        take_norm=partial(original, parameters, max_norm, *args, **kwargs),
        from_received=partial(_clip_by_total, parameters, max_norm),
        has_gradients=any(isinstance(parameter.grad, Intercepted) for parameter in parameters),
    )


def _clip_by_total(parameters: list[Any], max_norm: float, total: float) -> Tensor:
    """Clips on an idle rank, where only a parameter outside the model can have a gradient."""
    wide = paddle.to_tensor(total, "float64")
    factor = (max_norm / (wide + _CLIP_EPSILON)).clip(max=1.0)
    for parameter in parameters:
        if parameter.grad is not None:
            with paddle.no_grad():
                parameter.grad.multiply_(factor.astype(parameter.grad.dtype))
    # In float32 if that holds it, since the other stages' dtype is not known here.
    narrow = wide.astype("float32")
    return narrow if narrow.item() == total else wide
