"""Train a small byte-level LLaMA with Paddle's own DataParallel, resuming from its own checkpoint.

python -m paddle.distributed.launch --nproc_per_node 2 examples/paddle_ddp.py
elastic-run --nnodes 2:4 examples/paddle_ddp.py
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle
import paddle.distributed as dist
from paddle_llama_model import LlamaConfig, LlamaForCausalLM

GLOBAL_BATCH = 24
SEQUENCE_LENGTH = 32


def global_batch(text: bytes, step: int) -> paddle.Tensor:
    """Depends on the step alone, so the loss curve is the same on any number of ranks."""
    starts = np.random.default_rng(step).integers(len(text) - SEQUENCE_LENGTH, size=GLOBAL_BATCH)
    return paddle.to_tensor([list(text[at : at + SEQUENCE_LENGTH + 1]) for at in starts], "int64")


def train(args: argparse.Namespace) -> None:
    rank = dist.get_rank()
    world = dist.get_world_size()
    if world > GLOBAL_BATCH:
        raise SystemExit(f"a batch of {GLOBAL_BATCH} cannot be split over {world} ranks")
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()

    paddle.seed(0)
    model = LlamaForCausalLM(LlamaConfig())
    wrapped = paddle.DataParallel(model) if world > 1 else model
    optimizer = paddle.optimizer.AdamW(1e-3, parameters=model.parameters())

    # Rank 0 writes the next one only after a step, for which every rank must have read this one.
    done = 0
    if args.checkpoint.exists():
        saved = paddle.load(str(args.checkpoint))
        model.set_state_dict(saved["model"])
        optimizer.set_state_dict(saved["optimizer"])
        done = saved["step"]

    for step in range(done + 1, args.steps + 1):
        batch = global_batch(text, step)[rank::world]
        # Ranks may hold unequal shares of the batch, and the gradients are divided by `world`.
        loss = wrapped(batch[:, :-1], batch[:, 1:])[0] * len(batch) / GLOBAL_BATCH
        (loss * world).backward()
        optimizer.step()
        optimizer.clear_grad()

        if step % args.log_every == 0:
            total = loss.detach()
            if world > 1:
                dist.all_reduce(total)
            if rank == 0:
                print(f"step {step}  loss {total.item():.4f}  world {world}", flush=True)
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            # Renamed into place, so that a crash cannot leave half a checkpoint.
            paddle.save(state, f"{args.checkpoint}.tmp")
            os.replace(f"{args.checkpoint}.tmp", args.checkpoint)
    if world > 1:
        dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, default="ddp.pdparams", help="on shared storage")
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--text", type=Path, help="default: the prose of Python's help topics")
    args = parser.parse_args()

    dist.init_parallel_env()
    train(args)


if __name__ == "__main__":
    main()
