"""What the ranks of `test_distributed` run: one model, under each kind of parallelism."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Net(nn.Module):
    """Of sizes that nothing divides, and with fewer rows in places than there are ranks."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(5, 14)
        self.down = nn.Linear(14, 7)
        self.out = nn.Linear(7, 1)
        self.unused = nn.Linear(1, 2)

    def forward(self, x):
        return self.out(self.down(self.up(x).tanh()))


def build(kind, seed):
    torch.manual_seed(seed)
    model = Net()
    size = dist.get_world_size() if dist.is_initialized() else 1
    if "tp" in kind or kind == "hsdp":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    if "tp" in kind:
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if kind in ("fsdp", "fsdp+tp", "hsdp"):
        fully_shard(
            model,
            mesh=init_device_mesh("cpu", (size,))
            if kind == "fsdp"
            else mesh
            if kind == "hsdp"
            else mesh["dp"],
        )
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    return {"model": model, "optimizer": optimizer}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.linspace(-1, 1, 15).view(3, 5)).square().mean().backward()
        state["optimizer"].step()
    return state


def gathered(state):
    """As torch itself puts the shards together: each parameter, and the moments held here."""
    held = getattr(state["optimizer"], "optim", state["optimizer"]).state
    found = {}
    for name, parameter in state["model"].named_parameters():
        for key, tensor in {"": parameter, **held.get(parameter, {})}.items():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            found[f"{name.removeprefix('module.')} {key}"] = whole.tolist()
    return found
