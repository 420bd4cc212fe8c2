"""The ranks of the collectives benchmark: `grpc|gloo|MPICH '[CASES, SIZES]'`."""

import importlib
import json
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "ddp.py"
SECONDS_FOR_EACH = 0.6


class Torch:
    def __init__(self, backend: str) -> None:
        dist.init_process_group(backend)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()

    def call(self, case: str, whole: torch.Tensor, part: torch.Tensor) -> Callable[[], object]:
        if case == "all_reduce":
            return partial(dist.all_reduce, whole)
        if case == "all_gather":
            return partial(dist.all_gather_single, whole, part)
        return partial(dist.reduce_scatter_single, part, whole)

    def longest(self, seconds: float) -> float:
        dist.all_reduce(found := torch.tensor(seconds), dist.ReduceOp.MAX)
        return float(found)


class Mpi:
    def __init__(self) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size

    def call(self, case: str, whole: torch.Tensor, part: torch.Tensor) -> Callable[[], object]:
        if case == "all_reduce":
            return partial(self._world.Allreduce, self._mpi.IN_PLACE, whole.numpy())
        if case == "all_gather":
            return partial(self._world.Allgather, part.numpy(), whole.numpy())
        return partial(self._world.Reduce_scatter_block, whole.numpy(), part.numpy())

    def longest(self, seconds: float) -> float:
        return float(self._world.allreduce(seconds, self._mpi.MAX))


def timed(world: Torch | Mpi, work: Callable[[], object], seconds: float) -> float:
    """The median of five batches, each as long as its slowest rank."""

    def batch(count: int) -> float:
        world.longest(0)
        began = time.perf_counter()
        for _ in range(count):
            work()
        return world.longest(time.perf_counter() - began) / count

    work()
    count = max(int(seconds / 5 / batch(2)), 1)
    return median(batch(count) for _ in range(5))


def ddp_step(group: Any) -> Callable[[], object]:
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


def main() -> None:
    world = Mpi() if sys.argv[1] == "MPICH" else Torch(sys.argv[1])
    (cases, sizes) = json.loads(sys.argv[2])
    times = {}
    for size in sizes:
        part = torch.zeros(max(size // 4 // world.size, 1)).fill_(0)
        for case in filter(("all_reduce", "all_gather", "reduce_scatter").__contains__, cases):
            whole = torch.zeros(
                size // 4 if case == "all_reduce" else len(part) * world.size
            ).fill_(0)
            times[f"{case} {size}"] = timed(world, world.call(case, whole, part), SECONDS_FOR_EACH)
    if "ddp" in cases and sys.argv[1] == "grpc":
        # By turns, since the machine's speed drifts by more than the two differ.
        steps = {"ddp": ddp_step(None), "ddp on gloo": ddp_step(dist.new_group(backend="gloo"))}
        turns = [{name: timed(world, step, 0.3) for name, step in steps.items()} for _ in range(15)]
        times |= {name: median(turn[name] for turn in turns) for name in steps}
    if world.rank == 0:
        Path("times.json").write_text(json.dumps(times))
    if isinstance(world, Torch):
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
