"""Evaluations on a mesh. With no mesh, each is plain torch in one process."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import elastic
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.cases import POINTS, flat, refusal
from tests.integration.torch_jobs.training import Recipe, job_on


def metrics(output, batch):
    guesses = output.logits[:, :-1].topk(20).indices
    labels = batch["labels"][:, 1:, None]
    hits = (guesses == labels).sum() / models.tokens(batch)
    return {"loss": models.ordinary_loss(output, batch), "top 20": hits, "one": 1}


def scores(mesh, family, **options):
    """Of many samples, of fewer than there are ranks, and of a stream with several windows."""
    model = Recipe(family, {"attention_dropout": 0.5}).model()
    sentences = [models.Sentences()[index] for index in range(1, 36)]
    asked = [(sentences[:13], 2, None), (sentences[:1], 2, metrics), (sentences, 1, metrics)]
    if not mesh:
        return [_in_one_process(model.eval(), *request) for request in asked]
    job = job_on(mesh)
    elastic.parallelize(model, job.mesh, **options)
    return [
        job.evaluate(
            model,
            iter(data) if size == 1 else data,
            loss_fn,
            loss_fn and models.tokens,
            micro_batch=size,
            collate=models.pad,
        )
        for data, size, loss_fn in asked
    ]


@torch.no_grad()
def _in_one_process(model, data, size, loss_fn):
    batches = [models.pad(data[at : at + size]) for at in range(0, len(data), size)]
    batches = list(filter(models.tokens, batches))
    weights = [int(models.tokens(batch)) for batch in batches]
    if not loss_fn:
        return float(np.average([model(**batch).loss.item() for batch in batches], weights=weights))
    found = [
        loss_fn(model(batch["input_ids"], batch["attention_mask"]), batch) for batch in batches
    ]
    return {
        name: float(np.average([float(metrics[name]) for metrics in found], weights=weights))
        for name in found[0]
    }


def squared(output, batch):
    return output.square().mean()


def noisy_points():
    for point in POINTS[:7]:
        yield point + random.random() + np.random.rand() + torch.rand(())


def trained(mesh, wrapper, evaluates):
    """With evaluations between the halves of each step, and before the optimizer's."""
    job = job_on(mesh)
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Dropout(), nn.Linear(6, 1)
    model = plain = nn.Sequential(*layers).double()
    model[3].eval()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        elastic.parallelize(model, job.mesh, plan={"*": "layer"}, shard_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    drawn = []
    for step in job.steps(3, dataset=POINTS, global_batch=8, micro_batch=4):
        for _ in range(2):
            step.forward_backward(model, squared)
            if evaluates:
                job.evaluate(model, noisy_points(), squared, micro_batch=2)
        optimizer.step()
        optimizer.zero_grad()
        drawn += [random.random(), np.random.rand(), torch.rand(()).item()]
    return flat(plain.state_dict().values()), drawn, [module.training for module in plain.modules()]


def with_statistics_of_its_own(mesh):
    """Also returns what this rank's own model gives."""
    job = job_on(mesh)
    model = nn.BatchNorm1d(4).double()
    model(POINTS * (job.rank + 2))
    own = copy.deepcopy(model).eval()(POINTS).square().mean().item()
    return job.evaluate(model, POINTS, squared, micro_batch=5, loaders=1), own


class Noise:
    generator = np.random.default_rng()

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return self.generator.normal(size=4)


def of_local_files(mesh):
    job = job_on(mesh)
    dataset = [(torch.full((4,), 2.0), f"/cache/{job.rank}/{index}") for index in range(4)]
    return job.evaluate(nn.Identity(), dataset, squared, micro_batch=2)


def of_noise(mesh):
    return job_on(mesh).evaluate(nn.Identity(), Noise(), squared, micro_batch=2)


def of_a_copy(mesh):
    job = job_on(mesh)
    model = Recipe().model()
    whole = copy.deepcopy(model)
    elastic.parallelize(model, job.mesh)
    return [
        job.evaluate(evaluated, models.Sentences(), micro_batch=12, collate=models.pad)
        for evaluated in (model, whole, copy.deepcopy(model))
    ]


def mistake(mesh, arguments):
    job = job_on(mesh)
    model = nn.Linear(4, 2).double()
    given = {"dataset": POINTS[:4], "loss_fn": squared, "micro_batch": 2}
    given |= eval(f"dict({arguments})", globals() | {"rank": job.rank})
    return refusal(job.evaluate, model, **given), model.training, torch.is_grad_enabled()
