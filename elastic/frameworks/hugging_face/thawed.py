"""The gradients of parameters that are thawed after DDP has wrapped the model, which it ignores."""

import weakref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# A later `train` may use the same wrapper.
_frozen_when_wrapped = weakref.WeakKeyDictionary[
    DistributedDataParallel, list[torch.nn.Parameter]
]()


def frozen_in_ddp(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Returns what DDP leaves out. The first call must come before anything can thaw it."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
            return _frozen_when_wrapped.setdefault(module, frozen)
    return []


def sum_thawed_gradients(frozen: list[torch.nn.Parameter]) -> None:
    """Every rank calls it, after its last micro-batch of a step."""
    thawed = [parameter for parameter in frozen if parameter.requires_grad]
    if not thawed:
        return
    has_gradient = [parameter.grad is not None for parameter in thawed]
    holders = torch.tensor(has_gradient, dtype=torch.int32, device=thawed[0].device)
    dist.all_reduce(holders)
    for parameter, count in zip(thawed, holders.tolist(), strict=True):
        if not count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
