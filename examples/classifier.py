"""Train an image classifier in epochs, with an average of its weights and early stopping.

elastic-run --nnodes 1:4 examples/classifier.py

Nodes may come and go at any moment. best.pt is then what an undisturbed run writes.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

import elastic

CLASSES = 8
SIDE = 16


def draw_stripes(count: int, seed: int) -> TensorDataset:
    """Returns noisy images of stripes, labelled by their angle."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    angles = (labels * math.pi / CLASSES).view(-1, 1, 1, 1)
    phases = 2 * math.pi * torch.rand(count, 1, 1, 1, generator=generator)
    columns = torch.arange(SIDE)
    rows = columns.view(-1, 1)
    stripes = torch.sin(columns * angles.cos() + rows * angles.sin() + phases)
    noise = torch.randn(stripes.shape, generator=generator)
    return TensorDataset(stripes + 1.5 * noise, labels)


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(32, CLASSES),
    )


def moving_average(average: Tensor, weight: Tensor, count: Tensor | int) -> Tensor:
    return average.lerp(weight, 0.1)


def loss_of(logits: Tensor, batch: list[Tensor]) -> Tensor:
    return nn.functional.cross_entropy(logits, batch[1])


def metrics_of(logits: Tensor, batch: list[Tensor]) -> dict[str, Tensor]:
    is_right = logits.argmax(-1) == batch[1]
    return {"loss": loss_of(logits, batch), "accuracy": is_right.float().mean()}


def train(args: argparse.Namespace) -> None:
    job = elastic.init()
    loader = DataLoader(draw_stripes(args.samples, seed=0), batch_size=16, shuffle=True)
    held_out = draw_stripes(512, seed=1)

    average = AveragedModel(build_model(), job.device, avg_fn=moving_average)
    model = elastic.parallelize(build_model(), job.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=1)
    # Whatever one epoch leaves for the next belongs here, numbers too.
    state: dict[str, Any] = {
        "model": model,
        "average": average,
        "optimizer": optimizer,
        "plateau": plateau,
        "best_loss": math.inf,
        "best_epoch": 0,
    }

    for epoch in job.epochs(args.epochs, state):
        for step in job.steps(loader, global_batch=64):
            step.forward_backward(model, loss_of)
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)

        found = job.evaluate(average, held_out, metrics_of, micro_batch=64)
        plateau.step(found["loss"])
        if job.rank == 0:
            scores = f"loss {found['loss']:.4f}  accuracy {found['accuracy']:.3f}"
            print(f"epoch {epoch}  {scores}  world {job.world_size}", flush=True)
        if found["loss"] < state["best_loss"]:
            state["best_loss"] = found["loss"]
            state["best_epoch"] = epoch
            if job.rank == 0:
                # Renamed into place, so that a crash cannot leave half a file.
                torch.save(average.module.state_dict(), f"{args.output}.tmp")
                os.replace(f"{args.output}.tmp", args.output)
        if epoch - state["best_epoch"] >= args.patience:
            step.stop()

    if job.rank == 0:
        print(f"{args.output} is of epoch {state['best_epoch']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--patience", type=int, default=3, help="epochs with no new best loss")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--output", type=Path, default="best.pt", help="on shared storage")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
