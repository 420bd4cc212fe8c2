"""Habits that are right in one process, and may not be on two ranks."""

import operator

import numpy as np

import elastic
from tests.integration.loaders.launches import Refused, launch
from tests.integration.loaders.points import INPUTS, Points

SAMPLES = [Points()[index] for index in range(18)]
NO_FOLDER = {"ELASTIC_CHECKPOINT_DIR": "", "ELASTIC_CHECKPOINT_EVERY": ""}


def squared_error(output, batch):
    return ((output - batch[1]) ** 2).mean()


def outcome(script, ranks=2):
    """Returns the refusal and how many steps had ended before it, or else the losses."""
    try:
        return launch(script, (ranks, None), env=NO_FOLDER).get("loss", [])
    except Refused as refused:
        message, notes = refused.args
        return {"refusal": message, "steps": len(notes.get(("loss", 1), []))}


class Augmented:
    """It adds noise to some reads, from a generator of its own, and names a rank's own file."""

    def __init__(self, samples, rank):
        self.samples = samples
        self.rank = rank
        self.generator = np.random.default_rng(rank)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target, _ = self.samples[index]
        noise = self.generator.normal(size=3) * (self.generator.random() < 0.5)
        return inputs + noise + np.random.normal(size=3), target, f"/cache/{self.rank}/{index}"


class Labelled:
    """It computes its samples. Each rank may have drawn label noise of its own for a few."""

    def __init__(self, rank, *, noisy=(), flips=0.0):
        self.labels = [index % 3 + rank * (index in noisy) for index in range(400)]
        self.flips = flips
        self.generator = np.random.default_rng(rank)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        inputs = np.arange(3.0) + index
        return -inputs if self.generator.random() < self.flips else inputs, self.labels[index]


DATASETS = {
    "label noise": lambda rank: Labelled(rank, noisy=range(5, 400, 10)),
    "rarely flipped": lambda rank: Labelled(rank, flips=0.02),
    "long with its own end": lambda rank: with_own_end(rank),
    "strided": lambda rank: SAMPLES[rank::2],
    "uneven": lambda rank: SAMPLES[:17][rank::2],
    "texts": lambda rank: [f"line {index}" for index in range(rank, 18, 2)],
    "augmented and strided": lambda rank: Augmented(SAMPLES[rank::2], rank),
    "augmented": lambda rank: Augmented(SAMPLES, rank),
    "local files": lambda rank: [(f"/cache/{rank}/{index}.png", index) for index in range(18)],
    "strided files": lambda rank: [f"/cache/{index}.png" for index in range(rank, 18, 2)],
    "stamped": lambda rank: [(inputs, target, rank) for inputs, target, _ in SAMPLES],
    "rounded": lambda rank: INPUTS * (1 + rank * 1e-6),
    "one text": lambda rank: [f"line {index + rank * (index == 1)}" for index in range(18)],
    "one row": lambda rank: with_own_row(rank),
}


def with_own_row(rank):
    inputs = np.random.default_rng(0).normal(size=(600, 3))
    inputs[77] += rank
    return inputs


def with_own_end(rank):
    """It is too long to compare whole."""
    rows = [(index, "text") for index in range(1_000_000)]
    rows[800_000:-1] = [(index, f"text {rank}") for index in range(199_999)]
    return rows


def steps_over_tensors(framework, first):
    """The ranks differ in one sample, which a `Subset` from `first` on may leave out."""

    def run(script):
        job = elastic.init()
        dataset = framework.subset_of(with_own_row(job.rank), range(first, 600))
        for _ in job.steps(2, dataset=dataset, global_batch=6, micro_batch=3):
            script.note("loss", 0)
        job.mesh.group().barrier()

    return outcome(run)


def steps_over(framework, kind, as_loader=False):
    def run(script):
        job = elastic.init()
        dataset = DATASETS[kind](job.rank)
        if as_loader:
            steps = job.steps(framework.DataLoader(dataset, 3, num_workers=1), global_batch=6)
        else:
            steps = job.steps(3, dataset=dataset, global_batch=6, micro_batch=3)
        for _ in steps:
            script.note("loss", 0)
        job.mesh.group().barrier()

    return outcome(run)


def own_passes(framework, reduction, ranks=2):
    def run(script):
        job = elastic.init()
        model, optimizer = framework.linear()
        if reduction == "parallelize":
            elastic.parallelize(model, job.mesh)
        for step in job.steps(dataset=SAMPLES, global_batch=6, micro_batch=3):
            for batch in step.batches:
                (squared_error(model(batch[0]), batch) / len(step.batches)).backward()
            for parameter in model.parameters() if reduction == "by hand" else ():
                job.mesh.group().all_reduce(parameter.grad, "avg")
            optimizer.step()
            framework.zero(optimizer)
            script.note("loss", float(model.weight.detach().sum()))

    return outcome(run, ranks)


def train(framework, mesh, change, *, at_step, own_backward=False):
    """Calls `change` with the model before that step. It may return more terms of the loss."""

    def run(script):
        job = elastic.init(mesh=mesh)
        model, optimizer = framework.two_layers(job.mesh, layers=4)
        dataset = [
            (np.stack([inputs, -(inputs**2)]), target[None]) for inputs, target, _ in SAMPLES
        ]
        terms = []

        def loss_fn(output, batch):
            loss = squared_error(output, batch) + sum(terms)
            terms.clear()
            return loss

        for step in job.steps(dataset=dataset, global_batch=6, micro_batch=3):
            if step.index == at_step:
                change(model, terms)
            if own_backward:
                for batch in step.batches:
                    loss = loss_fn(model(batch[0]), batch)
                    loss.backward()
            else:
                loss = step.forward_backward(model, loss_fn)
            optimizer.step()
            framework.zero(optimizer)
            script.note("loss", float(loss.detach()))

    return outcome(run, 2 if mesh else 1)


CHOICES = {
    "first": lambda model: list(model.parameters())[:3],
    "all but the last": lambda model: list(model.parameters())[:-2],
    "first half": lambda model: list(model.parameters())[: len(list(model.parameters())) // 2],
    "out of sight": lambda model: operator.itemgetter(slice(3))(list(model.parameters())),
    "layers": lambda model: [own for layer in list(model[0])[:3] for own in layer.parameters()],
    "biases": lambda model: [own for name, own in model.named_parameters() if "bias" in name],
}


def freezes(framework, mesh, choice):
    def change(model, _):
        for parameter in CHOICES[choice](model):
            framework.freeze(parameter)

    return train(framework, mesh, change, at_step=1)


def _by_name(model):
    named = list(model.named_parameters())
    return [own for name, own in named if name.startswith(("router", "experts.0"))]


def _by_index(model):
    for index, (_, parameter) in enumerate(model.named_parameters()):
        if index >= 6:
            yield parameter


def _by_count(model):
    count = 0
    for parameter in model.parameters():
        count += 1  # noqa: SIM113
        if count > 6:
            yield parameter


def _after(parameters, position):
    return parameters[position:]


def _before_the_experts(model):
    count = 2
    parameters = list(model.parameters())
    return parameters[:count]


AMONG_EXPERTS = {
    "by name": _by_name,
    "by position": lambda model: operator.itemgetter(slice(4))(model.parameters()),
    "slice": lambda model: model.parameters()[:6],
    "index": _by_index,
    "count": _by_count,
    "function": lambda model: _after(model.parameters(), 6),
    "before the experts": _before_the_experts,
}


def freezes_experts(framework, mesh, choice):
    def run(script):
        job = elastic.init(mesh=mesh)
        model, optimizer = framework.listed_experts(job.mesh)
        for parameter in AMONG_EXPERTS[choice](model):
            framework.freeze(parameter)
        for step in job.steps(dataset=SAMPLES, global_batch=6, micro_batch=3):
            loss = step.forward_backward(model, squared_error)
            optimizer.step()
            framework.zero(optimizer)
            script.note("loss", float(loss))

    return outcome(run, 2 if mesh else 1)


def groups_by_position(framework, mesh):
    def change(model, _):
        parameters = list(model.parameters())
        return [{"params": parameters[:-2]}, {"params": parameters[-2:]}]

    return train(framework, mesh, change, at_step=0)


def hooks(framework, mesh, kind, **options):
    def change(model, terms):
        hook = {
            "centres features": lambda _, __, output: output - output.mean(-1, keepdim=True),
            "penalizes": lambda _, __, output: terms.append((output**2).mean()),
            "halves": lambda _, __, output: output / 2,
            "logs on rank 0": lambda *_: None,
        }[kind]
        if kind != "logs on rank 0" or elastic.init().rank == 0:
            model[0][1][1].register_forward_hook(hook)

    return train(framework, mesh, change, **options)
