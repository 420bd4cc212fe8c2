"""Exchanges objects between the ranks, and sums the gradients that DDP leaves out."""

import pickle
import weakref
from typing import TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from elastic.collectives.grpc.group import GrpcGroup
from elastic.runtime.job import Job
from elastic.runtime.job_mesh import reduce_numbers

Value = TypeVar("Value")

# A later `train` may use the same wrapper.
_frozen_when_wrapped = weakref.WeakKeyDictionary[
    DistributedDataParallel, list[torch.nn.Parameter]
]()


def host_group(job: Job) -> GrpcGroup:
    """Returns all ranks, for objects and numbers. Over NCCL each would wait for the GPU."""
    return cast(GrpcGroup, job.mesh.world.host_group(range(job.world_size), "Trainer"))


def from_all_ranks(job: Job, own: Value) -> list[Value]:
    """Returns every rank's value, in the order of the ranks."""
    if job.world_size == 1:
        return [own]
    group = host_group(job)
    pickled = pickle.dumps(own)
    (longest,) = reduce_numbers(group, [len(pickled)], "max")
    # Unpickling stops before the padding.
    padded = np.frombuffer(bytearray(pickled.ljust(int(longest))), np.uint8)
    parts = [np.empty_like(padded) for _ in range(group.size)]
    group.all_gather(parts, padded)
    return [pickle.loads(part.data) for part in parts]


def from_rank_0(job: Job, own: Value) -> Value:
    """Returns rank 0's value on every rank."""
    if job.world_size == 1:
        return own
    group = host_group(job)
    pickled = pickle.dumps(own) if job.rank == 0 else b""
    (length,) = reduce_numbers(group, [len(pickled)])
    data = np.frombuffer(bytearray(pickled.ljust(int(length))), np.uint8)
    group.broadcast(data, 0)
    shared: Value = pickle.loads(data.data)
    return shared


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


def sum_thawed_gradients(job: Job, frozen: list[torch.nn.Parameter]) -> None:
    """Sums the gradients of what was thawed after DDP's wrapping. Call it on every rank."""
    thawed = [parameter for parameter in frozen if parameter.requires_grad]
    if not thawed:
        return
    has_gradient = [parameter.grad is not None for parameter in thawed]
    ranks_with_gradient = reduce_numbers(host_group(job), has_gradient)
    for parameter, count in zip(thawed, ranks_with_gradient, strict=True):
        if not count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad)
