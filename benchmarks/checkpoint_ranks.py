"""The checkpoint benchmark's ranks: `save|load|prepare large|small SIZE REPEATS [--no-dcp]`."""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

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

times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def sharded(shape: tuple[int, ...]) -> DTensor:
    """By rows, as FSDP2 has it."""
    step = -(-shape[0] // dist.get_world_size())
    local = torch.rand(max(min(step, shape[0] - step * dist.get_rank()), 0), *shape[1:])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def large_state(megabytes: int) -> dict[str, Any]:
    """A LLaMA's weights and Adam's moments."""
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


def timed(case: str, name: str, work: Callable[[], object]) -> None:
    os.sync()
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    times[case][name].append(time.perf_counter() - began)


def remove(folder: str) -> None:
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    dist.barrier()


def main(action: str, kind: str, size: int, repeats: int) -> None:
    title = f"{size:,} MB" if kind == "large" else f"{size:,} small tensors"
    if kind == "large":
        state = large_state(size)
    else:
        state = {f"layers.{number}.weight": sharded((16, 16)) for number in range(size)}
    if action == "prepare":
        elastic.checkpoint.save(state, "elastic")
        del state
        elastic.checkpoint.save({"w": sharded((size * 250, 1000))}, "giant")
        return

    tensors = local_tensors(state)
    savers: dict[str, Callable[[], object]] = {
        "elastic": partial(elastic.checkpoint.save, state, "elastic"),
        "DCP": partial(dcp_save, state, checkpoint_id="DCP"),
        "plain": partial(write_plainly, tensors),
    }
    if "--no-dcp" in sys.argv:
        del savers["DCP"]
    for _ in range(repeats if action == "save" else 0):
        for name, work in savers.items():
            remove(name)
            timed(f"Save {title}", name, work)

    loaders: dict[str, Callable[[], object]] = {
        "elastic": partial(elastic.checkpoint.load, "elastic", state),
        "DCP": partial(dcp_load, state, checkpoint_id="DCP"),
    }
    loaders = {name: work for name, work in loaders.items() if name in savers}
    sums = set()
    for _ in range(repeats):
        for name, work in loaders.items():
            for tensor in tensors:
                tensor.zero_()
            timed(f"Load {title} on {dist.get_world_size()} ranks", name, work)
            sums.add(sum(float(tensor.sum()) for tensor in tensors))
    if len(sums) > 1 or 0 in sums:
        sys.exit("the two did not load the same values")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    if dist.get_rank() == 0:
        Path("times.json").write_text(json.dumps(times))
    dist.destroy_process_group()
