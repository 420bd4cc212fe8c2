"""Evaluation and a gradient scaler. With no mesh, each is plain Paddle in one process."""

from unittest import mock

import numpy as np
import paddle
from paddle import nn

import elastic
from elastic.runtime.data.sampler import GlobalBatchSampler
from tests.integration.paddle_jobs.parallel import models
from tests.integration.paddle_jobs.parallel.training import Recipe, job_on

POINTS = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
SIZES = {"global_batch": 6, "micro_batch": 2}


def metrics(logits, batch):
    hits = (logits.topk(20)[1] == batch["labels"][..., None]).sum().item()
    return {
        "loss": models.ordinary_loss(logits, batch),
        "top 20": hits / max(models.tokens(batch), 1),
    }


def scores(mesh):
    """Of many samples, of fewer than there are ranks, and of a stream."""
    recipe = Recipe("own", {"dropout": 0.5})
    model = recipe.model()
    sentences = [models.Sentences()[index] for index in range(1, 14)]
    asked = [(sentences, 2, None), (sentences[:1], 2, metrics), (sentences, 3, metrics)]
    if not mesh:
        return [_in_one_process(model, *request) for request in asked]
    job = job_on(mesh)
    elastic.parallelize(model, job.mesh, plan=recipe.plan)
    return [
        job.evaluate(
            model,
            iter(data) if size == 3 else data,
            loss_fn,
            models.tokens,
            micro_batch=size,
            collate=models.pad,
        )
        for data, size, loss_fn in asked
    ]


def _in_one_process(model, data, size, loss_fn):
    for layer in model.sublayers():
        layer.training = False
    batches = [models.pad(data[at : at + size]) for at in range(0, len(data), size)]
    batches = list(filter(models.tokens, batches))
    weights = list(map(models.tokens, batches))
    if not loss_fn:
        return float(np.average([model(**batch)[0].item() for batch in batches], weights=weights))
    found = [loss_fn(model(batch["input_ids"]), batch) for batch in batches]
    return {
        name: float(np.average([float(metrics[name]) for metrics in found], weights=weights))
        for name in found[0]
    }


def squared(output, batch):
    return output.square().mean()


def trained_with_statistics(mesh, evaluates):
    job = job_on(mesh)
    paddle.seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1D(6), nn.Dropout(), nn.Linear(6, 1))
    optimizer = elastic.ShardedOptimizer(model, paddle.optimizer.SGD(0.1, model.parameters()))
    drawn = []
    found = []
    for step in job.steps(2, dataset=POINTS, global_batch=8, micro_batch=4):
        step.forward_backward(model, squared)
        if evaluates:
            found.append(job.evaluate(model, POINTS[:7], squared, micro_batch=2))
        optimizer.step()
        drawn.append(paddle.rand([1]).item())
    state = [tensor.numpy().tolist() for tensor in model.state_dict().values()]
    model.eval()
    own = squared(model(paddle.to_tensor(POINTS)), None).item()
    model.train()
    return (state, drawn), own, job.evaluate(model, POINTS, squared, micro_batch=5)


def _scaler():
    """Paddle turns one off that is made on a CPU, although it has the kernels."""
    with mock.patch("paddle.amp.grad_scaler._dygraph_tracer"):
        return paddle.amp.GradScaler(init_loss_scaling=1024, incr_every_n_steps=2)


def scaled(mesh, optimizer):
    """The last rank alone has an overflow, in steps 1 and 4."""
    job = mesh and job_on(mesh)
    recipe = Recipe("own")
    data = models.Sentences()
    model = recipe.model()
    scaler = _scaler()
    losses = []
    scales = []
    if job:
        elastic.parallelize(model, job.mesh, plan=recipe.plan)
    chosen = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
    if not job:
        # Or Paddle's message about an overflow fails, from NumPy 2.4 on.
        scaler._scale = scaler._scale.reshape([])
    if job and optimizer != "plain":
        chosen = elastic.ShardedOptimizer(model, chosen)
    if not job or job.rank == job.world_size - 1:
        model.head.weight.register_hook(
            lambda gradient: gradient + (np.inf if len(scales) in (1, 4) else 0)
        )
    # It scales only after a float16 `auto_cast`, which a CPU does not have.
    with mock.patch("paddle.amp.grad_scaler.amp_global_state") as amp:
        amp().amp_dtype = "float16"
        for step in job.steps(6, dataset=data, collate=models.pad, **SIZES) if job else range(6):
            if job:
                losses.append(step.forward_backward(model, *recipe.loss, scaler=scaler).item())
            else:
                samples = [
                    data[index] for index in GlobalBatchSampler(len(data), 6, 2).samples(step)
                ]
                # Not as one batch, since Paddle's mean counts the padding too.
                batches = [models.pad(samples[at : at + 2]) for at in (0, 2, 4)]
                parts = [model(**batch)[0] * n for batch in batches if (n := models.tokens(batch))]
                loss = sum(parts) / sum(map(models.tokens, batches))
                scaler.scale(loss).backward()
                losses.append(loss.item())
            if optimizer == "unscaled first":
                scaler.unscale_(chosen)
            scaler.step(chosen)
            scaler.update()
            chosen.clear_grad(set_to_zero=False)
            scales.append(scaler.state_dict()["scale"].item())
        if job:
            elastic.checkpoint.save({"scaler": scaler}, "end")
            elastic.checkpoint.load("end", into={"scaler": (scaler := _scaler())})
    return losses, [*scales, scaler.state_dict()["scale"].item()]
