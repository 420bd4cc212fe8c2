"""Exchanges objects between the ranks, and sums the gradients that DDP leaves out."""

import weakref
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elastic.runtime.job import Job

Value = TypeVar("Value")

# A later `train` may use the same wrapper.
_frozen_when_wrapped = weakref.WeakKeyDictionary[
    DistributedDataParallel, list[torch.nn.Parameter]
]()


def from_all_ranks(job: Job, own: Value) -> list[Value]:
    """Returns every rank's value, in the order of the ranks."""
    gathered = [own] * job.world_size
    if job.world_size > 1:
        dist.all_gather_object(gathered, own)
    return gathered


def from_rank_0(job: Job, own: Value) -> Value:
    """Returns rank 0's value on every rank."""
    shared = [own]
    if job.world_size > 1:
        dist.broadcast_object_list(shared, 0)
    return shared[0]


def has_ddp(model: torch.nn.Module) -> bool:
    """Returns whether it is wrapped in DDP, perhaps inside another wrapper."""
    return any(isinstance(module, DistributedDataParallel) for module in model.modules())


def frozen_in_ddp(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Returns what DDP leaves out. The first call must come before anything can thaw it."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
            return _frozen_when_wrapped.setdefault(module, frozen)
    return []


def sum_thawed_gradients(frozen: list[torch.nn.Parameter]) -> None:
    """Sums the gradients of what was thawed after DDP's wrapping. Call it on every rank."""
    thawed = [parameter for parameter in frozen if parameter.requires_grad]
    if not thawed:
        return
    has_gradient = [parameter.grad is not None for parameter in thawed]
    ranks_with_gradient = torch.tensor(has_gradient, dtype=torch.int32, device=thawed[0].device)
    dist.all_reduce(ranks_with_gradient)
    for parameter, count in zip(thawed, ranks_with_gradient.tolist(), strict=True):
        if not count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
