"""Our worker in the goodput benchmark: `job.steps` and a sharded optimizer."""

# ruff: noqa: E402
from benchmarks.support.stamps import stamp

stamp("entered")

import time
from collections.abc import Iterator

import numpy as np
import torch

import elastic
from benchmarks.goodput import workload
from elastic.runtime.loop.step import Step

stamp("imported")

parser = workload.parser()
parser.add_argument("--time-pauses", action="store_true")
args = parser.parse_args()

job = elastic.init()
stamp("connected")
model = elastic.parallelize(workload.build_model(args.layers, args.width), job.mesh)
adamw = torch.optim.AdamW(model.parameters(), lr=workload.LEARNING_RATE)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=workload.MAX_GRAD_NORM)
steps = job.steps(
    workload.STEPS,
    {"model": model, "optimizer": optimizer},
    dataset=workload.tokens(args.length),
    global_batch=workload.GLOBAL_BATCH,
    micro_batch=workload.MICRO_BATCH,
    shuffle=False,
)


def train(step: Step) -> float:
    loss = step.forward_backward(model)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss)


def time_pauses(steps: Iterator[Step]) -> None:
    """Times the wait for each step, and after every fourth a plain copy as large as the state."""
    train(next(steps))
    moments = [tensor for state in adamw.state.values() for tensor in state.values()]
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *moments))
    source = np.ones(size, np.uint8)
    target = np.ones(size, np.uint8)
    while True:
        wall_start = time.perf_counter()
        cpu_start = time.thread_time()
        step = next(steps)
        wall = time.perf_counter() - wall_start
        cpu = time.thread_time() - cpu_start
        stamp("stepped", done=step.index, wall=wall, cpu=cpu)
        train(step)
        if step.index % 4 == 1:
            wall_start = time.perf_counter()
            cpu_start = time.thread_time()
            np.copyto(target, source)
            wall = time.perf_counter() - wall_start
            cpu = time.thread_time() - cpu_start
            stamp("copied", done=step.index + 1, wall=wall, cpu=cpu, size=size)


if args.time_pauses:
    time_pauses(steps)
cpu_after_step = time.thread_time()
for count, step in enumerate(steps):
    between = time.thread_time() - cpu_after_step
    if count == 0:
        stamp("loaded")
    loss = train(step)
    stamp("stepped", loss=loss, done=step.index + 1, rank=job.rank, between=between)
    cpu_after_step = time.thread_time()
