"""torchrun's worker in the goodput benchmark: FSDP2 and torch.distributed.checkpoint."""

# ruff: noqa: E402
from benchmarks.support.stamps import stamp

stamp("entered")

import json
import math
import shutil
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from benchmarks.goodput import workload

stamp("imported")

# The job saves after each of its first steps, to learn what a step and a save cost.
TIMED_STEPS = 7
LATEST = Path("latest.json")

parser = workload.parser()
parser.add_argument("--kill-every", type=float, required=True)
args = parser.parse_args()

dist.init_process_group("gloo")
stamp("connected")
model = workload.build_model(args.layers, args.width)
data = workload.tokens(args.length)
for unit in (*model.get_submodule("model.layers").children(), model):
    # Parameters stay whole during a step, as ours do, which saves gathering them again.
    fully_shard(unit, reshard_after_forward=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=workload.LEARNING_RATE)


def state() -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def load() -> tuple[int, int]:
    """Loads the latest checkpoint. Returns its step, and the interval between saves."""
    if not LATEST.exists():
        return 0, 1
    done, interval = json.loads(LATEST.read_text())
    loaded = state()
    dcp.load(loaded, checkpoint_id=f"step-{done}")  # type: ignore[attr-defined]
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return done, interval


def save(done: int) -> None:
    # The page cache outlives a killed node, so it is spared the wait for the disk.
    writer = dcp.FileSystemWriter(f"step-{done}", sync_files=False)  # type: ignore[attr-defined]
    dcp.save(state(), storage_writer=writer)  # type: ignore[attr-defined]


def commit(done: int, interval: int) -> None:
    """Marks a checkpoint as the latest, and deletes the one before it."""
    if dist.get_rank() == 0:
        before = json.loads(LATEST.read_text())[0] if LATEST.exists() else None
        Path("next.json").write_text(json.dumps([done, interval]))
        Path("next.json").replace(LATEST)
        if before:
            shutil.rmtree(f"step-{before}")


def best_interval(timings: list[tuple[float, float]]) -> int:
    """Returns Young's interval in steps: sqrt(2 * a save's time * the time between failures)."""
    medians = torch.tensor([median(times) for times in zip(*timings, strict=True)])
    dist.broadcast(medians, 0)
    step_time, save_time = medians.tolist()
    interval = max(round(math.sqrt(2 * save_time * args.kill_every) / step_time), 1)
    stamp("tuned", interval=interval, step_time=step_time, save_time=save_time)
    return int(interval)


def train(step: int) -> float:
    loss = workload.loss_of(model, data, step=step, rank=dist.get_rank())
    loss.backward()  # type: ignore[no-untyped-call]
    torch.nn.utils.clip_grad_norm_(model.parameters(), workload.MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach()
    dist.all_reduce(total)
    return float(total) / dist.get_world_size()


saved, interval = load()
stamp("loaded")
timings = []
for done in range(saved + 1, workload.STEPS):
    step_start = time.monotonic()
    loss = train(done - 1)
    stamp("stepped", loss=loss, done=done, rank=dist.get_rank())
    if done - saved >= interval:
        save_start = time.monotonic()
        save(done)
        saved = done
        timings.append((save_start - step_start, time.monotonic() - save_start))
        if done == TIMED_STEPS:
            interval = best_interval(timings)
        commit(done, interval)
