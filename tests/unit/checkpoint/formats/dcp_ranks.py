"""One of two ranks: torch saves a sharded job, we copy that, and torch loads the copy."""

import sys
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from elastic.checkpoint.formats.torch import dcp
from elastic.checkpoint.storage.filesystem import storage_path
from tests.unit.checkpoint.formats.foreign import bits, write

COLUMNS = torch.arange(35.0).reshape(5, 7)


def job(seed, mesh=None):
    torch.manual_seed(seed)
    # Uneven shards, and in the last layer more ranks than rows.
    model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Linear(5, 1))
    if mesh:
        fully_shard(model, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=seed / 10)


def state_of(model, optimizer, whole=False):
    states = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=whole))
    return dict(zip(("model", "optimizer"), states, strict=True))


def resume(model, optimizer, folder, **others):
    torch_dcp.load(state := state_of(model, optimizer) | others, checkpoint_id=folder)
    states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **states)
    return state


def main(folder, rank):
    wait = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", wait, world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    model, optimizer = job(1, mesh)
    model(torch.rand(4, 6)).sum().backward()
    optimizer.step()
    columns = distribute_tensor(COLUMNS, mesh, [Shard(1)])
    state = state_of(model, optimizer) | {"columns": columns, "step": 7}
    torch_dcp.save(state, checkpoint_id=folder / "theirs")
    whole = state_of(model, optimizer, whole=True)

    if rank == 0:
        torch.save(whole, folder / "whole.pt")
        dcp.CHUNK_BYTES = 48
        with ExitStack() as opened:
            write(dcp, dcp.read(storage_path(folder / "theirs"), opened), folder / "ours")
    dist.barrier()

    fresh = job(2, mesh)
    loaded = resume(*fresh, folder / "ours", columns=columns * 0, step=0)
    assert bits(state_of(*fresh, whole=True)) == bits(whole)
    assert bits([loaded["columns"].full_tensor(), loaded["step"]]) == bits([COLUMNS, 7])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
