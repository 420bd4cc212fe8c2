"""Our worker in the GPU benchmark: `job.steps`, as the manual has it."""

# ruff: noqa: E402
from benchmarks.support.stamps import stamp

stamp("entered")

import torch

import elastic
from benchmarks.gpu import workload

stamp("imported")

args = workload.parser().parse_args()
job = elastic.init(device=args.device)
stamp("connected")
model = elastic.parallelize(workload.build_model(args.size, job.device), job.mesh)
adamw = workload.build_optimizer(model)
optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=workload.MAX_GRAD_NORM)
steps = job.steps(
    workload.STEPS,
    {"model": model, "optimizer": optimizer},
    dataset=workload.tokens(args.size),
    global_batch=workload.GLOBAL_BATCH,
    micro_batch=workload.micro_batch(args.size, job.device),
    shuffle=False,
)
for count, step in enumerate(steps):
    if count == 0:
        stamp("loaded")
    with torch.autocast(job.device.type, torch.bfloat16):
        loss = step.forward_backward(model)
    optimizer.step()
    optimizer.zero_grad()
    stamp("stepped", loss=float(loss), done=step.index + 1)
