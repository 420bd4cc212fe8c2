"""Our worker in `goodput.py`."""

# ruff: noqa: E402
from stamps import stamp

stamp("entered")

import argparse
import time
from collections.abc import Iterator

import goodput_model as recipe
import numpy as np
import torch

import elastic
from elastic.runtime.loop.step import Step

stamp("imported")

parser = argparse.ArgumentParser()
parser.add_argument("--layers", type=int, required=True)
parser.add_argument("--width", type=int, required=True)
parser.add_argument("--length", type=int, required=True)
parser.add_argument("--time-pauses", action="store_true")
args = parser.parse_args()

job = elastic.init()
stamp("connected")
model = elastic.parallelize(recipe.build(args.layers, args.width), job.mesh)
adamw = torch.optim.AdamW(model.parameters(), lr=recipe.LEARNING_RATE)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=recipe.MAX_GRAD_NORM)
steps = job.steps(
    recipe.STEPS,
    {"model": model, "optimizer": optimizer},
    dataset=recipe.tokens(args.length),
    global_batch=recipe.GLOBAL_BATCH,
    micro_batch=recipe.MICRO_BATCH,
    shuffle=False,
)


def train(step: Step) -> float:
    loss = step.forward_backward(model)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss)


def time_pauses(steps: Iterator[Step]) -> None:
    """After each step, the wait for the next. After every fourth, first a copy of the state."""
    train(next(steps))
    moments = [it for state in adamw.state.values() for it in state.values()]
    size = sum(it.nbytes for it in (*model.parameters(), *moments))
    source = np.ones(size, np.uint8)
    target = np.ones(size, np.uint8)
    while True:
        began = time.perf_counter()
        worked = time.thread_time()
        step = next(steps)
        wall = time.perf_counter() - began
        cpu = time.thread_time() - worked
        stamp("stepped", done=step.index, wall=wall, cpu=cpu)
        train(step)
        if step.index % 4 == 1:
            began = time.perf_counter()
            worked = time.thread_time()
            np.copyto(target, source)
            wall = time.perf_counter() - began
            cpu = time.thread_time() - worked
            stamp("copied", done=step.index + 1, wall=wall, cpu=cpu, size=size)


if args.time_pauses:
    time_pauses(steps)
left = time.thread_time()
for count, step in enumerate(steps):
    between = time.thread_time() - left
    if not count:
        stamp("loaded")
    stamp("stepped", loss=train(step), done=step.index + 1, rank=job.rank, between=between)
    left = time.thread_time()
