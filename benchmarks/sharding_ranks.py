"""The ranks of `sharding.py`. Each contestant runs in a fork, so that its memory is its own."""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import elastic

LENGTH = 128
WARM_UP = 2
# Takes a step and returns the global loss; and what holds this rank's optimizer state.
Training = tuple[Callable[[], float], torch.optim.Optimizer]


def build(layers: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=1000 * layers, num_hidden_layers=layers, **sizes)  # type: ignore[arg-type]
    return LlamaForCausalLM(config)


def ours(model: Any, data: torch.Tensor, rows: int, stage: int, backend: str) -> Training:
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


def torchs(model: Any, data: torch.Tensor, rows: int, name: str) -> Training:
    dist.init_process_group("gloo")
    if name == "FSDP2":
        for unit in (*model.model.layers, model):
            fully_shard(unit)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer: Any = torch.optim.AdamW(model.parameters(), lr=1e-4)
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
        dist.all_reduce(total := loss.detach())
        return float(total) / dist.get_world_size()

    return step, getattr(optimizer, "optim", optimizer)


def measure(name: str, tokens: int, steps: int, layers: int) -> None:
    before = psutil.Process().memory_info().rss
    rows = tokens // LENGTH
    model = build(layers)
    size = sum(parameter.nbytes for parameter in model.parameters())
    samples = (WARM_UP + steps) * rows * int(os.environ["WORLD_SIZE"])
    data = torch.randint(model.config.vocab_size, (samples, LENGTH))
    if stage := re.match(r"stage (\d), (\w+)", name):
        step, optimizer = ours(model, data, rows, int(stage[1]), stage[2])
    else:
        step, optimizer = torchs(model, data, rows, name)
    for _ in range(WARM_UP):
        step()
    # The peak of training, and not that of building the model.
    Path("/proc/self/clear_refs").write_text("5")
    times = []
    for _ in range(steps):
        began = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - began)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    assert peak is not None
    moments = [it for state in optimizer.state.values() for it in state.values()]
    held = sum(getattr(it, "_local_tensor", it).nbytes for it in moments)
    found = {"name": name, "tokens": tokens, "times": times, "loss": loss, "size": size}
    print(json.dumps(found | {"peak": int(peak[1]) * 1024 - before, "state": held / size / 2}))
    dist.barrier()


if __name__ == "__main__":
    *settings, runs = json.loads(sys.argv[1])
    for name, tokens, port in runs:
        if child := os.fork():
            if os.waitpid(child, 0)[1]:
                sys.exit(f"{name} has failed")
            continue
        try:
            os.environ["MASTER_PORT"] = str(port)
            measure(name, tokens, *settings)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
