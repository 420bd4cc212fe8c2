"""torchrun's worker in `goodput.py`: FSDP2, and torch.distributed.checkpoint."""

# ruff: noqa: E402
from stamps import stamp

stamp("entered")

import argparse
import json
import math
import shutil
import time
from pathlib import Path
from statistics import median
from typing import Any

import goodput_model as recipe
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

stamp("imported")

# The job saves after each of its first steps, to learn what a step and a save cost.
TIMED_STEPS = 7
LATEST = Path("latest.json")

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, required=True)
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--length", type=int, required=True)
parser.add_argument("--kill-every", type=float, required=True)
args = parser.parse_args()

dist.init_process_group("gloo")
stamp("connected")
model = recipe.build(args.layers, args.width)
data = recipe.tokens(args.length)
for unit in (*model.model.layers, model):
    # Parameters stay whole during a step, as ours do, which saves gathering them again.
    fully_shard(unit, reshard_after_forward=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=recipe.LEARNING_RATE)


def state() -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load() -> tuple[int, int]:
    if not LATEST.exists():
        return 0, 1
    done, interval = json.loads(LATEST.read_text())
    dcp.load(loaded := state(), checkpoint_id=f"step-{done}")  # type: ignore[attr-defined]
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return done, interval


def save(done: int) -> None:
    # The page cache outlives a killed node, so it is spared the wait for the disk.
    writer = dcp.FileSystemWriter(f"step-{done}", sync_files=False)  # type: ignore[attr-defined]
    dcp.save(state(), storage_writer=writer)  # type: ignore[attr-defined]


def commit(done: int, interval: int) -> None:
    if dist.get_rank() == 0:
        before = json.loads(LATEST.read_text())[0] if LATEST.exists() else None
        Path("next.json").write_text(json.dumps([done, interval]))
        Path("next.json").replace(LATEST)
        if before:
            shutil.rmtree(f"step-{before}")


def best_interval(timings: list[tuple[float, float]]) -> int:
    """Young's, in steps: the root of twice a save's time by the time between failures."""
    medians = torch.tensor([median(times) for times in zip(*timings, strict=True)])
    dist.broadcast(medians, 0)
    step_time, save_time = medians.tolist()
    interval = max(round(math.sqrt(2 * save_time * args.kill_every) / step_time), 1)
    stamp("tuned", interval=interval, step_time=step_time, save_time=save_time)
    return int(interval)


def train(step: int) -> float:
    loss = recipe.loss_of(model, data, step, dist.get_rank())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(total := loss.detach())
    return float(total) / dist.get_world_size()


saved, interval = load()
stamp("loaded")
timings = []
for done in range(saved + 1, recipe.STEPS):
    began = time.monotonic()
    stamp("stepped", loss=train(done - 1), done=done, rank=dist.get_rank())
    if done - saved >= interval:
        stepped = time.monotonic()
        save(saved := done)
        timings.append((stepped - began, time.monotonic() - stepped))
        if done == TIMED_STEPS:
            interval = best_interval(timings)
        commit(done, interval)
