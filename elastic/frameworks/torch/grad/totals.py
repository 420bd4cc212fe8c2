"""Makes torch's `all_reduce` and `clip_grad_norm_` go by `ModelTotals`."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.frameworks.torch import transfers
from elastic.runtime.grad.model_totals import ModelTotals, check_sum
from elastic.runtime.wrapping import Function, wrap_in_place


def patch_for_totals(totals: ModelTotals) -> None:
    """Wraps those of torch's functions that could go wrong on this mesh."""
    if totals.mesh.pp > 1:
        wrap_in_place(dist.all_reduce, _all_reduce)
    if totals.has_idle_ranks:
        # `clip_grad_norm_` calls it too.
        wrap_in_place(torch.nn.utils.get_total_norm, _get_total_norm)


def _all_reduce(
    original: Function,
    tensor: Tensor,
    op: object = dist.ReduceOp.SUM,
    group: object = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    checked = dist.group.WORLD if group is None else group
    # A rank that is not in the group has only a marker for it.
    if isinstance(checked, dist.ProcessGroup) and op == dist.ReduceOp.SUM and tensor.numel() == 1:
        check_sum(dist.get_process_group_ranks(checked), tensor)
    return original(tensor, op, group, *args, **kwargs)


def _get_total_norm(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    totals = ModelTotals.latest
    if totals is None:
        return original(tensors, *args, **kwargs)
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    return totals.broadcast_norm(
        take_norm=partial(original, tensors, *args, **kwargs),
        from_received=partial(_scalar, device=totals.mesh.backend.device),
        # The gradients of a model with stages are all of our subclasses.
        has_gradients=any(type(tensor) is not Tensor for tensor in tensors),
    )


def _scalar(value: float, device: torch.device) -> Tensor:
    """Returns it in float32 if that holds it, since the other stages' dtype is not known here."""
    wide = torch.tensor(value, dtype=torch.float64, device="cpu")
    return transfers.to_device(wide.float() if wide.float() == wide else wide, device)
