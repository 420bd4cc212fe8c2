"""A rank of the checkpoint benchmark. Rank 0 writes the results to times.json.

`save` times saves and then loads. `load` times only loads, of what an earlier `save` left in this
folder. `prepare` writes the two checkpoints that are resharded.
"""

import argparse
import json
import math
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import elastic.checkpoint

WIDTH = 1024
INNER = 3072
LAYER = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"} | {
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
}
# A weight and two moments, in float32.
BYTES_PER_PARAMETER = 12

State = dict[str, object]

# The seconds of each repeat, by case and then contender.
times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def sharded(shape: tuple[int, ...]) -> DTensor:
    """Makes a random tensor that is sharded by rows, as FSDP2 has it."""
    rows_per_rank = math.ceil(shape[0] / dist.get_world_size())
    rows_left = max(shape[0] - rows_per_rank * dist.get_rank(), 0)
    local = torch.rand(min(rows_per_rank, rows_left), *shape[1:])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def large_state(megabytes: int) -> State:
    """Makes a LLaMA's weights and Adam's moments, of about this size in all."""
    parameters = megabytes * 10**6 // BYTES_PER_PARAMETER
    per_layer = sum(torch.Size(shape).numel() for shape in LAYER.values())
    layers = max(int(parameters * 0.85) // per_layer, 1)
    vocabulary = max((parameters - layers * per_layer) // WIDTH, 8)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (vocabulary, WIDTH)}
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in LAYER.items()}
    moments = {
        name: {"step": torch.tensor(1.0), "exp_avg": sharded(shape), "exp_avg_sq": sharded(shape)}
        for name, shape in shapes.items()
    }
    return {
        "model": {name: sharded(shape) for name, shape in shapes.items()},
        "optimizer": {"state": moments, "param_groups": [{"lr": 0.1, "params": list(shapes)}]},
    }


def local_tensors(state: object) -> list[torch.Tensor]:
    if isinstance(state, dict):
        return [tensor for child in state.values() for tensor in local_tensors(child)]
    return [state.to_local()] if isinstance(state, DTensor) else []


def write_plainly(tensors: list[torch.Tensor]) -> None:
    os.makedirs("plain", exist_ok=True)
    with open(f"plain/{dist.get_rank()}", "wb") as file:
        for tensor in tensors:
            file.write(tensor.numpy().data)
        file.flush()
        os.fsync(file.fileno())


def record_time(case: str, name: str, work: Callable[[], object]) -> None:
    """Adds to `times` how long `work` takes, until the last rank is done."""
    os.sync()
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    times[case][name].append(time.perf_counter() - start)


def remove(folder: str) -> None:
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def time_saves(state: State, *, title: str, contenders: list[str], repeats: int) -> None:
    """Times each contender's save, and a plain write. Each has a folder of its own name."""
    savers: dict[str, Callable[[], object]] = {
        "elastic": partial(elastic.checkpoint.save, state, "elastic"),
        "DCP": partial(dcp_save, state, checkpoint_id="DCP"),
        "plain": partial(write_plainly, local_tensors(state)),
    }
    for _ in range(repeats):
        for name in (*contenders, "plain"):
            remove(name)
            record_time(f"Save {title}", name, savers[name])


def time_loads(state: State, *, title: str, contenders: list[str], repeats: int) -> None:
    """Times each contender's load, and checks that all give the same values."""
    loaders: dict[str, Callable[[], object]] = {
        "elastic": partial(elastic.checkpoint.load, "elastic", state),
        "DCP": partial(dcp_load, state, checkpoint_id="DCP"),
    }
    tensors = local_tensors(state)
    sums = set()
    for _ in range(repeats):
        for name in contenders:
            for tensor in tensors:
                tensor.zero_()
            record_time(f"Load {title} on {dist.get_world_size()} ranks", name, loaders[name])
            sums.add(sum(float(tensor.sum()) for tensor in tensors))
    if len(sums) > 1 or 0 in sums:
        sys.exit("the two did not load the same values")


def run(args: argparse.Namespace) -> None:
    """Builds the state, and does the chosen action with it."""
    if args.kind == "large":
        title = f"{args.size:,} MB"
        state = large_state(args.size)
    else:
        title = f"{args.size:,} small tensors"
        state = {f"layers.{number}.weight": sharded((16, 16)) for number in range(args.size)}
    if args.action == "prepare":
        elastic.checkpoint.save(state, "elastic")
        del state
        # 250 rows of 1,000 float32 are a megabyte.
        elastic.checkpoint.save({"w": sharded((args.size * 250, 1000))}, "giant")
        return
    contenders = ["elastic"] if args.no_dcp else ["elastic", "DCP"]
    if args.action == "save":
        time_saves(state, title=title, contenders=contenders, repeats=args.repeats)
    time_loads(state, title=title, contenders=contenders, repeats=args.repeats)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "load", "prepare"])
    parser.add_argument("kind", choices=["large", "small"])
    parser.add_argument("--size", type=int, required=True, help="megabytes, or small tensors")
    parser.add_argument("--repeats", type=int, required=True)
    parser.add_argument("--no-dcp", action="store_true")
    return parser.parse_args()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    run(parse_args())
    if dist.get_rank() == 0:
        Path("times.json").write_text(json.dumps(times))
    dist.destroy_process_group()
