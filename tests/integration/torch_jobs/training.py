"""One recipe, trained by elastic on a mesh, and by plain torch in one process."""

import os
from dataclasses import dataclass, field

import torch

import elastic
from elastic.runtime import job
from elastic.runtime.data.sampler import GlobalBatchSampler
from elastic.runtime.grad import buckets
from tests.integration.torch_jobs import models
from tests.support.cluster import DEADLINE

DTYPES = {"float32": torch.float32, "float64": torch.float64, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Recipe:
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    dtype: str = "float32"
    optimizer: str = "adamw"
    # Five micro-batches, of which the last is short.
    global_batch: int = 9
    micro_batch: int = 2
    steps: int = 20
    ordinary_loss: bool = False
    recomputes: bool = False
    # Of the one process. Ranks take theirs from TEST_DEVICE.
    device: str = "cpu"

    def model(self, seed=0):
        torch.manual_seed(seed)
        if self.family == "own":
            return models.Own(**self.settings).to(DTYPES[self.dtype])
        model = models.language_model(self.family, **self.settings).to(DTYPES[self.dtype])
        # Only later releases of transformers have another way, which cannot do float64.
        if self.dtype == "float64" and hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
        if self.recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def optimizers(self, model):
        matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
        others = [parameter for parameter in model.parameters() if parameter.ndim != 2]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0, "lr": 1e-3}]
        # A larger eps than Adam's own, which would magnify the rounding of a gradient that is zero.
        adam = {"lr": 3e-3, "eps": 1e-5}
        if self.optimizer == "muon":
            return [torch.optim.Muon(matrices, lr=3e-3), torch.optim.AdamW(others, **adam)]
        if self.optimizer == "adamw":
            return [torch.optim.AdamW(groups, **adam)]
        options = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.1}}
        return [
            getattr(torch.optim, self.optimizer)(groups, lr=0.01, **options.get(self.optimizer, {}))
        ]

    @property
    def loss(self):
        own = self.ordinary_loss or self.family == "own"
        return (models.ordinary_loss, models.tokens) if own else ()


def schedule(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.3, total_iters=20)


def in_one_process(recipe):
    """Of ours, this uses only the order of the samples."""
    model = recipe.model().to(recipe.device)
    data = models.Sentences()
    optimizers = recipe.optimizers(model)
    losses = []
    norms = []
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    order = GlobalBatchSampler(len(data), recipe.global_batch, recipe.micro_batch)
    size = recipe.micro_batch
    for step in range(recipe.steps):
        samples = [data[index] for index in order.samples(step)]
        batches = [models.pad(samples[at : at + size]) for at in range(0, len(samples), size)]
        batches = [{name: part.to(recipe.device) for name, part in b.items()} for b in batches]
        total = sum(map(models.tokens, batches))
        loss = 0
        for batch in filter(models.tokens, batches):
            if recipe.loss:
                own = models.ordinary_loss(
                    model(batch["input_ids"], batch["attention_mask"]), batch
                )
            else:
                own = model(**batch).loss
            loss = loss + own * models.tokens(batch) / total
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        losses.append(loss.item())
    weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
    return {"losses": losses, "norms": norms, "weights": weights}


def job_on(mesh):
    """Starting ranks is dear, so these take one mesh after another."""
    if job._job:
        job._job.mesh.world.close()
        job._job = None
    # So that even these models have several.
    buckets.BUCKET_ELEMENTS = 3000
    backend = os.environ.get("TEST_BACKEND", "auto")
    device = os.environ.get("TEST_DEVICE")
    return elastic.init(mesh=mesh, backend=backend, device=device, timeout=DEADLINE)


def state_on(mesh, recipe, stage=2, **options):
    """Only rank 0 starts with the weights that one process has."""
    running = job_on(mesh)
    plan = options.pop("plan", models.OWN_PLAN if recipe.family == "own" else None)
    model = elastic.parallelize(recipe.model(running.rank), running.mesh, plan=plan, **options)
    sharded = elastic.ShardedOptimizer(
        model, recipe.optimizers(model), stage=stage, max_grad_norm=1
    )
    return {"model": model, "optimizer": sharded, "scheduler": schedule(sharded)}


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
            state["optimizer"].zero_grad()
            state["scheduler"].step()
            norms.append(state["optimizer"].grad_norm)
    elastic.checkpoint.save(state, save)
    return {"losses": losses, "norms": norms}
