"""torchrun's worker in the GPU benchmark: the plain loop, and torch.distributed.checkpoint.

It has no process group, which one GPU does not need, and it saves once.
"""

# ruff: noqa: E402
from benchmarks.support.stamps import stamp

stamp("entered")

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.gpu import workload

stamp("imported")

CHECKPOINT = Path("checkpoint")

parser = workload.parser()
parser.add_argument("--save-at", type=int, required=True)
args = parser.parse_args()
device = torch.device(args.device)
stamp("connected")
model = workload.build_model(args.size, device)
optimizer = workload.build_optimizer(model)
data = workload.tokens(args.size)
if device.type != "cpu":
    data = data.pin_memory()
micro_batch = workload.micro_batch(args.size, device)


def state() -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def load() -> int:
    """Loads the checkpoint, if there is one, and returns its step."""
    if not CHECKPOINT.exists():
        return 0
    loaded = state()
    dcp.load(loaded, checkpoint_id=CHECKPOINT, no_dist=True)  # type: ignore[attr-defined]
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    return int(args.save_at)


def save() -> None:
    # The page cache outlives a killed worker, so it is spared the wait for the disk.
    writer = dcp.FileSystemWriter(CHECKPOINT, sync_files=False)  # type: ignore[attr-defined]
    dcp.save(state(), storage_writer=writer, no_dist=True)  # type: ignore[attr-defined]


def train(step: int) -> float:
    first = step * workload.GLOBAL_BATCH % workload.SAMPLES
    batches = data[first : first + workload.GLOBAL_BATCH].split(micro_batch)  # type: ignore[no-untyped-call]
    total = torch.zeros((), device=device)
    for on_host in batches:
        batch = on_host.to(device, non_blocking=True)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(input_ids=batch, labels=batch).loss / len(batches)
        loss.backward()
        total += loss.detach()
    torch.nn.utils.clip_grad_norm_(model.parameters(), workload.MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return float(total)


saved = load()
stamp("loaded")
for done in range(saved + 1, workload.STEPS):
    stamp("stepped", loss=train(done - 1), done=done)
    if done == args.save_at:
        save()
