"""A rank of the sharding benchmark. Each turn runs in a fork, so that its memory is its own."""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import elastic

LENGTH = 128
WORDS_PER_LAYER = 1000
WARM_UP_STEPS = 2
# A function that takes a step and returns the global loss, and this rank's optimizer.
Training = tuple[Callable[[], float], torch.optim.Optimizer]


def build_model(layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=WORDS_PER_LAYER * layers, num_hidden_layers=layers, **sizes)  # type: ignore[arg-type]
    return LlamaForCausalLM(config)


def with_elastic(
    model: torch.nn.Module, data: torch.Tensor, *, rows: int, stage: int, backend: str
) -> Training:
    """Sets up our sharded optimizer. `rows` is the size of one rank's batch."""
    job = elastic.init(mesh="sharding=auto", backend=backend)
    elastic.parallelize(model, job.mesh, shard_parameters=stage == 3)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer = elastic.ShardedOptimizer(model, adamw, stage=min(stage, 2), max_grad_norm=1.0)
    batch = rows * job.world_size
    steps = job.steps(len(data), dataset=data, global_batch=batch, micro_batch=rows, shuffle=False)

    def step() -> float:
        loss = next(steps).forward_backward(model)
        optimizer.step()
        return float(loss)

    return step, adamw


def with_torch(model: torch.nn.Module, data: torch.Tensor, *, rows: int, name: str) -> Training:
    """Sets up the peer of that name, on gloo."""
    dist.init_process_group("gloo")
    if name == "FSDP2":
        for unit in (*model.get_submodule("model.layers").children(), model):
            fully_shard(unit)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if name == "ZeroRedundancyOptimizer":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4
        )
    batches = iter(torch.split(data, rows)[dist.get_rank() :: dist.get_world_size()])

    def step() -> float:
        batch = next(batches)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        return float(total) / dist.get_world_size()

    return step, getattr(optimizer, "optim", optimizer)


def measure(name: str, *, tokens: int, steps: int, layers: int) -> None:
    """Runs one turn, and prints the fields of a `sharding.Result` as JSON."""
    rss_before = psutil.Process().memory_info().rss
    rows = tokens // LENGTH
    model = build_model(layers)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    samples = (WARM_UP_STEPS + steps) * rows * int(os.environ["WORLD_SIZE"])
    data = torch.randint(WORDS_PER_LAYER * layers, (samples, LENGTH))
    ours = re.match(r"stage (\d), (\w+)", name)
    if ours:
        step, optimizer = with_elastic(model, data, rows=rows, stage=int(ours[1]), backend=ours[2])
    else:
        step, optimizer = with_torch(model, data, rows=rows, name=name)
    for _ in range(WARM_UP_STEPS):
        step()

    # Resets the peak, so that it is that of training and not of building the model.
    Path("/proc/self/clear_refs").write_text("5")
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - start)
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())

    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    held = sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in moments)
    result = {
        "name": name,
        "tokens": tokens,
        "times": times,
        "loss": loss,
        "parameters": parameters,
        "peak": int(peak_kib) * 1024 - rss_before,
        # AdamW has two moments for each parameter.
        "state_share": held / (2 * parameters),
    }
    print(json.dumps(result))
    dist.barrier()


def main() -> None:
    plan = json.loads(sys.argv[1])
    for name, tokens, port in plan["turns"]:
        child = os.fork()
        if child == 0:
            try:
                os.environ["MASTER_PORT"] = str(port)
                measure(name, tokens=tokens, steps=plan["steps"], layers=plan["layers"])
            except Exception:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        _, status = os.waitpid(child, 0)
        if status:
            sys.exit(f"{name} has failed")


if __name__ == "__main__":
    main()
