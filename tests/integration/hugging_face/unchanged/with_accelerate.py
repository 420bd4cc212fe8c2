"""Accelerate as its documentation has it, with nothing of ours."""
# ruff: noqa: E402

import sys

WARM = set(sys.modules)

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.logging import get_logger
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from watching import STEPS, after_step

logger = get_logger(__name__)


def main():
    accelerator = Accelerator(cpu=True)
    set_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(torch.randn(200, 4), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    done = max((int(path.name) for path in Path("out").glob("*")), default=0)
    if done:
        accelerator.load_state(f"out/{done}")
    batches = accelerator.skip_first_batches(loader, done)
    for step, batch in zip(range(done + 1, STEPS + 1), batches, strict=False):
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state(f"out/{step}")
        accelerator.wait_for_everyone()
        after_step(step, WARM)
    accelerator.end_training()


if __name__ == "__main__":
    main()
