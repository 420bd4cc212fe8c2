"""One recipe, trained by elastic on a mesh, and by plain Paddle in one process."""

import os
from dataclasses import dataclass, field
from fnmatch import fnmatch

import paddle

import elastic
from elastic.runtime import job
from elastic.runtime.data.sampler import GlobalBatchSampler
from elastic.runtime.grad import buckets
from tests.integration.paddle_jobs.parallel import models
from tests.support.cluster import DEADLINE

FAMILIES = {"llama": models.llama, "own": models.Own, "paddlenlp": models.of_paddlenlp}


@dataclass(frozen=True)
class Recipe:
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    dtype: str = "float32"
    # Five micro-batches, of which the last is short.
    global_batch: int = 9
    micro_batch: int = 2
    steps: int = 4
    ordinary_loss: bool = False
    # A pattern of names.
    trained: str = "*"

    def model(self, seed=0):
        paddle.seed(seed)
        paddle.set_default_dtype(self.dtype)
        try:
            model = FAMILIES[self.family](**self.settings)
        finally:
            paddle.set_default_dtype("float32")
        for name, parameter in model.named_parameters():
            parameter.stop_gradient = not fnmatch(name, self.trained)
        return model

    @property
    def plan(self):
        return models.OWN_PLAN if self.family == "own" else None

    @property
    def loss(self):
        return (models.ordinary_loss, models.tokens) if self.ordinary_loss else self._own_loss

    @property
    def _own_loss(self):
        """Only a class that is named as a language model is weighted by tokens unasked."""
        return (None, models.tokens) if self.family == "own" else ()


def adamw(model, **options):
    scheduler = paddle.optimizer.lr.ExponentialDecay(3e-3, 0.95)
    # A larger epsilon than Adam's own, which would magnify the rounding of a gradient that is zero.
    options |= {"epsilon": 1e-5, "parameters": model.parameters()}
    return paddle.optimizer.AdamW(scheduler, **options), scheduler


def in_one_process(recipe):
    """Of ours, this uses only the order of the samples."""
    model = recipe.model()
    data = models.Sentences()
    losses = []
    norms = []
    optimizer, scheduler = adamw(model, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    order = GlobalBatchSampler(len(data), recipe.global_batch, recipe.micro_batch)
    size = recipe.micro_batch
    for step in range(recipe.steps):
        samples = [data[index] for index in order.samples(step)]
        batches = [models.pad(samples[at : at + size]) for at in range(0, len(samples), size)]
        total = sum(map(models.tokens, batches))
        loss = 0
        for batch in filter(models.tokens, batches):
            # Paddle would round a Python number to float32.
            share = paddle.to_tensor(models.tokens(batch) / total, recipe.dtype)
            loss = loss + model(**batch)[0] * share
        loss.backward()
        gradients = [
            parameter.grad.numpy() for parameter in model.parameters() if parameter.grad is not None
        ]
        norms.append(float(sum((gradient**2).sum() for gradient in gradients) ** 0.5))
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        scheduler.step()
        losses.append(loss.item())
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return {"losses": losses, "norms": norms, "weights": weights}


def job_on(mesh):
    """Starting ranks is dear, so these take one mesh after another."""
    if job._job:
        job._job.mesh.world.close()
        job._job = None
    # So that even these models have several.
    buckets.BUCKET_ELEMENTS = 3000
    return elastic.init(mesh=mesh, backend=os.environ.get("TEST_BACKEND", "auto"), timeout=DEADLINE)


def state_on(mesh, recipe, stage=2, **options):
    """Only rank 0 starts with the weights that one process has."""
    running = job_on(mesh)
    model = recipe.model(running.rank)
    elastic.parallelize(model, running.mesh, **{"plan": recipe.plan} | options)
    optimizer, scheduler = adamw(model)
    sharded = elastic.ShardedOptimizer(model, optimizer, stage=stage, max_grad_norm=1)
    return {"model": model, "optimizer": sharded, "scheduler": scheduler}


def steps_of(recipe):
    sizes = {"global_batch": recipe.global_batch, "micro_batch": recipe.micro_batch}
    return elastic.init().steps(
        recipe.steps, dataset=models.Sentences(), collate=models.pad, **sizes
    )


def on_mesh(mesh, recipe, save, load=None, **options):
    state = state_on(mesh, recipe, **options)
    losses = []
    norms = []
    if load:
        elastic.checkpoint.load(load, into=state)
    first = state["scheduler"].last_epoch
    for step in steps_of(recipe):
        if step.index >= first:
            losses.append(step.forward_backward(state["model"], *recipe.loss).item())
            state["optimizer"].step()
            state["optimizer"].clear_grad()
            state["scheduler"].step()
            norms.append(state["optimizer"].grad_norm)
    elastic.checkpoint.save(state, save)
    return {"losses": losses, "norms": norms}
