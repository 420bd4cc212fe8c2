"""What the ranks of `test_torch` run, once on gloo and once on grpc. Each returns its results."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from tests.unit.checkpoint import parallel

# They have these names from torch 2.13 on.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def numbers(*shape, dtype=torch.float32):
    """Whole, so that the order of a sum does not matter."""
    generator = torch.Generator().manual_seed(dist.get_rank() + sum(shape))
    return torch.randint(1, 9, shape, generator=generator).to(dtype)


def collectives():
    rank = dist.get_rank()
    size = dist.get_world_size()
    found = []
    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        data = numbers(5, dtype=torch.int64)
        dist.all_reduce(data, getattr(dist.ReduceOp, op))
        found.append(data)
    data = numbers(70_000)
    dist.all_reduce(data, async_op=True).get_future().wait()
    complexes = numbers(3, dtype=torch.complex64)
    dist.all_reduce(complexes)
    reduced = numbers(6)
    dist.reduce(reduced, dst=1)
    sent = numbers(2, 3, dtype=torch.bfloat16)
    dist.broadcast(sent, src=2)
    gathered = [torch.empty(3) for _ in range(size)]
    dist.all_gather(gathered, numbers(3))
    joined = torch.empty(size * 2, 3)
    all_gather_single(joined, numbers(2, 3))
    part = torch.empty(2)
    reduce_scatter_single(part, numbers(size * 2))
    at_root = [torch.empty(2) for _ in range(size)] * (rank == 0) or None
    dist.gather(numbers(2), at_root)
    mine = torch.empty(2)
    dist.scatter(mine, list(numbers(size, 2)) if rank == 3 else None, src=3)
    uneven = torch.empty(rank * size, 2)
    dist.all_to_all_single(uneven, numbers(6, 2), [rank] * size, list(range(size)))
    dist.barrier()
    resized = torch.ones(2)
    dist.broadcast(resized, 0)
    found.append(resized.resize_(100)[:2])
    found += [data.sum(), torch.view_as_real(complexes), reduced * (rank == 1), sent, *gathered]
    return [tensor.tolist() for tensor in [*found, joined, part, *(at_root or []), mine, uneven]]


def messages_and_objects():
    rank = dist.get_rank()
    size = dist.get_world_size()
    got = torch.empty(4)
    after = (rank + 1) % size
    before = (rank - 1) % size
    both = [dist.P2POp(dist.isend, numbers(4), after), dist.P2POp(dist.irecv, got, before)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    sender = dist.recv(torch.empty(1), tag=5) if rank == 0 else None
    if rank == 2:
        dist.send(numbers(1), 0, tag=5)
    everyone = [None] * size
    dist.all_gather_object(everyone, {"rank": "x" * rank})
    shared = [rank, [rank]]
    dist.broadcast_object_list(shared, src=1)
    own = [None]
    dist.scatter_object_list(own, list("abcd") if rank == 0 else None)
    at_root = [None] * size if rank == 0 else None
    dist.gather_object(rank, at_root)
    return [got.tolist(), sender, everyone, shared, own, at_root]


def groups_and_dtensors():
    odd = dist.new_group([1, 3])
    data = numbers(3)
    if dist.get_rank() % 2:
        dist.all_reduce(data, group=odd)
        dist.broadcast(data, src=3, group=odd)
        dist.destroy_process_group(odd)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    spread = distribute_tensor(numbers(5, 6), mesh, [Shard(0), Shard(1)])
    terms = DTensor.from_local(numbers(4, 2), mesh, [Partial(), Replicate()])
    found = [data, spread.redistribute(mesh, [Shard(1), Replicate()]).to_local()]
    found += [
        terms.redistribute(mesh, [Shard(0), Replicate()]).to_local(),
        (spread @ spread.T).full_tensor(),
    ]
    found += [functional.all_to_all_single(numbers(4), None, None, mesh["b"]) + 0]
    return [tensor.tolist() for tensor in found]


def training():
    kinds = ("ddp", "zero", "fsdp", "hsdp", "fsdp+tp")
    return [
        parallel.gathered(parallel.train(parallel.build(kind, 0), 3))["up.weight "]
        for kind in kinds
    ]


def ddp_beside_forking_loaders():
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(3, 300), nn.BatchNorm1d(300))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(
        numbers(16, 3), 4, num_workers=1, multiprocessing_context="fork"
    )
    for batch in (batch for _ in range(3) for batch in loader):
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()
    return model.module[0].weight.tolist()


def ddp_with_a_hook_that_waits_in_a_callback():
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(30, 30))
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    for _ in range(3):
        model.zero_grad()
        model(numbers(2, 30)).sin().mean().backward()
    return model.module.bias.grad.tolist()


def pipeline():
    rank = dist.get_rank()
    size = dist.get_world_size()
    torch.manual_seed(rank)
    layer = nn.Linear(3, 3)
    stage = PipelineStage(layer, rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(
            *[numbers(8, 3)] * (rank == 0), target=numbers(8, 3) if rank == size - 1 else None
        )
    return layer.weight.grad.tolist()
