"""Train a small byte-level LLaMA with plain PyTorch DDP, resuming from its own checkpoint.

elastic-run --nnodes 2:4 examples/ddp.py
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

GLOBAL_BATCH = 24
SEQUENCE_LENGTH = 32


def global_batch(text: torch.Tensor, step: int) -> torch.Tensor:
    """Depends on the step alone, so the loss curve is the same on any number of ranks."""
    generator = torch.Generator().manual_seed(step)
    windows = text.unfold(0, SEQUENCE_LENGTH, 1)
    return windows[torch.randint(len(windows), (GLOBAL_BATCH,), generator=generator)].long()


def build_model() -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    return LlamaForCausalLM(config)


def train(args: argparse.Namespace, device: torch.device) -> None:
    rank = dist.get_rank()
    world = dist.get_world_size()
    if world > GLOBAL_BATCH:
        raise SystemExit(f"a batch of {GLOBAL_BATCH} cannot be split over {world} ranks")
    data = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    model = build_model()
    ddp = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    # Only rank 0 reads the file, so that all ranks resume from the same step.
    found = rank == 0 and args.checkpoint.exists()
    shared = [torch.load(args.checkpoint, "cpu", weights_only=True) if found else None]
    dist.broadcast_object_list(shared)
    done = 0
    if saved := shared[0]:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, args.steps + 1):
        batch = global_batch(text, step)[rank::world].to(device)
        # Ranks may hold unequal shares of the batch, and DDP divides the gradients by `world`.
        loss = ddp(input_ids=batch, labels=batch).loss * len(batch) / GLOBAL_BATCH
        (loss * world).backward()
        optimizer.step()
        optimizer.zero_grad()

        if step % args.log_every == 0:
            total = loss.detach()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}  loss {total.item():.4f}  world {world}", flush=True)
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            # Renamed into place, so that a crash cannot leave half a checkpoint.
            torch.save(state, f"{args.checkpoint}.tmp")
            os.replace(f"{args.checkpoint}.tmp", args.checkpoint)
    dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, default="ddp.pt", help="on shared storage")
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--text", type=Path, help="default: the prose of Python's help topics")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
