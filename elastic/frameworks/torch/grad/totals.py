"""torch's functions that must know of `ModelTotals`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.runtime.grad import model_norms
from elastic.runtime.grad.model_norms import ModelTotals
from elastic.runtime.wrapping import Function, wrap_in_place


def watch(totals: ModelTotals) -> None:
    if totals.mesh.pp > 1:
        wrap_in_place(dist.all_reduce, _all_reduce)
    if totals.has_idle_ranks:
        # `clip_grad_norm_` calls it too.
        wrap_in_place(torch.nn.utils.get_total_norm, _get_total_norm)


def _all_reduce(
    original: Function,
    tensor: Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    *others: Any,
    **named: Any,
) -> Any:
    is_member = group is None or isinstance(group, dist.ProcessGroup)
    if is_member and op == dist.ReduceOp.SUM and tensor.numel() == 1:
        model_norms.check_sum(dist.get_process_group_ranks(group or dist.group.WORLD), tensor)
    return original(tensor, op, group, *others, **named)


def _get_total_norm(original: Function, tensors: Any, *others: Any, **named: Any) -> Any:
    totals = ModelTotals.latest
    if totals is None:
        return original(tensors, *others, **named)
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    return totals.share(
        functools.partial(original, listed, *others, **named),
        functools.partial(_scalar, totals),
        # The gradients of a model with stages are all of our subclasses.
        has_own=any(type(tensor) is not Tensor for tensor in listed),
    )


def _scalar(totals: ModelTotals, value: float) -> Tensor:
    """In float32 if that holds it, since the other stages' dtype is not known here."""
    wide = torch.tensor(value, dtype=torch.float64, device=totals.mesh.backend.device)
    return wide.float() if wide.float() == wide else wide
