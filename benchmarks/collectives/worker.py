"""A rank of the collectives benchmark. Rank 0 writes the results to times.json."""

import argparse
import importlib
import json
import runpy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "ddp.py"
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
SECONDS_PER_COLLECTIVE = 0.6
BATCHES = 5
DDP_TURNS = 15
SECONDS_PER_DDP_TURN = 0.3


class TorchWorld:
    """All ranks, through torch.distributed."""

    def __init__(self, backend: str) -> None:
        dist.init_process_group(backend)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def collective(
        self, case: str, whole: torch.Tensor, part: torch.Tensor
    ) -> Callable[[], object]:
        if case == "all_reduce":
            return partial(dist.all_reduce, whole)
        if case == "all_gather":
            return partial(dist.all_gather_single, whole, part)
        return partial(dist.reduce_scatter_single, part, whole)

    def slowest(self, seconds: float) -> float:
        value = torch.tensor(seconds)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return float(value)


class MpiWorld:
    """All ranks, through mpi4py."""

    def __init__(self) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size

    def collective(
        self, case: str, whole: torch.Tensor, part: torch.Tensor
    ) -> Callable[[], object]:
        if case == "all_reduce":
            return partial(self._world.Allreduce, self._mpi.IN_PLACE, whole.numpy())
        if case == "all_gather":
            return partial(self._world.Allgather, part.numpy(), whole.numpy())
        return partial(self._world.Reduce_scatter_block, whole.numpy(), part.numpy())

    def slowest(self, seconds: float) -> float:
        return float(self._world.allreduce(seconds, self._mpi.MAX))


def median_seconds(
    world: TorchWorld | MpiWorld, work: Callable[[], object], seconds: float
) -> float:
    """Times `work` in batches, for about `seconds`. A batch is as long as its slowest rank."""

    def batch(count: int) -> float:
        world.slowest(0)  # A barrier.
        start = time.perf_counter()
        for _ in range(count):
            work()
        return world.slowest(time.perf_counter() - start) / count

    work()
    count = max(int(seconds / BATCHES / batch(2)), 1)
    return median(batch(count) for _ in range(BATCHES))


def ddp_step(group: dist.ProcessGroup | None) -> Callable[[], object]:
    """Returns a function that takes one step of the example's model on this group."""
    example: dict[str, Any] = runpy.run_path(str(EXAMPLE))
    model = torch.nn.parallel.DistributedDataParallel(example["build_model"](), process_group=group)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(
        256, (example["GLOBAL_BATCH"] // dist.get_world_size(), example["SEQUENCE_LENGTH"])
    )

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_ddp(world: TorchWorld | MpiWorld) -> dict[str, float]:
    """Times a step on our group and on gloo, by turns: the machine drifts more than they differ."""
    steps = {"ddp": ddp_step(None), "ddp on gloo": ddp_step(dist.new_group(backend="gloo"))}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(DDP_TURNS):
        for name, step in steps.items():
            times[name].append(median_seconds(world, step, SECONDS_PER_DDP_TURN))
    return {name: median(turns) for name, turns in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["grpc", "gloo", "MPICH"])
    parser.add_argument("--cases", nargs="+", required=True)
    parser.add_argument("--sizes", nargs="+", type=int, required=True)
    args = parser.parse_args()

    world = MpiWorld() if args.backend == "MPICH" else TorchWorld(args.backend)
    collectives = [case for case in args.cases if case in COLLECTIVES]
    times = {}
    for size in args.sizes:
        elements = size // torch.float32.itemsize
        part = torch.zeros(max(elements // world.size, 1)).fill_(0)
        for case in collectives:
            length = elements if case == "all_reduce" else len(part) * world.size
            whole = torch.zeros(length).fill_(0)
            work = world.collective(case, whole, part)
            times[f"{case} {size}"] = median_seconds(world, work, SECONDS_PER_COLLECTIVE)
    if "ddp" in args.cases and args.backend == "grpc":
        times |= time_ddp(world)
    if world.rank == 0:
        Path("times.json").write_text(json.dumps(times))
    if isinstance(world, TorchWorld):
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
