"""Scripts that keep figures of their own, which on two ranks may be only one rank's part."""

import functools
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import elastic
from tests.integration.loaders.habits import SAMPLES, outcome, squared_error

# Three micro-batches, so that one of two ranks is padded.
DATA = [(np.stack([inputs, -(inputs**2)]), target[None]) for inputs, target, _ in SAMPLES[:9]]
SIZES = {"dataset": DATA, "global_batch": 9, "micro_batch": 3}


def outcome_of(framework, name, mesh, *arguments):
    def run(script):
        job = elastic.init(mesh=mesh)
        model, optimizer = framework.two_layers(job.mesh, layers=4)

        def update():
            optimizer.step()
            framework.zero(optimizer)

        note = functools.partial(script.note, "loss")
        globals()[name](job, model, SimpleNamespace(update=update, note=note), *arguments)
        job.mesh.group().barrier()

    return outcome(run, 2 if mesh else 1)


def _tensor(job, values):
    module = sys.modules[job.mesh.backend.framework]
    return module.tensor(values, dtype=module.float64)


# Refused


def _validate(job, model):
    correct = 0

    def score(output, batch):
        nonlocal correct
        correct += int(((output > 0) == (batch[1] > 0)).sum())
        return squared_error(output, batch)

    loss = job.evaluate(model, DATA, score, micro_batch=3)
    return loss, correct / len(DATA)


def picks_the_best(job, model, run):
    best = -1
    for _ in range(2):
        loss, accuracy = _validate(job, model)
        print(loss, file=sys.stderr)
        if job.rank == 0 and accuracy > best:
            best = accuracy
            Path("best.txt").write_text("weights")
        run.note(loss)


def stops_early(job, model, run):
    for step in job.steps(3, **SIZES):
        total = 0.0
        for batch in step.batches:
            loss = squared_error(model(batch[0]), batch) / len(step.batches)
            loss.backward()
            total += loss.item()
        run.update()
        if total < 0.1:
            step.stop()


class Meter:
    def __init__(self):
        self.total = 0.0
        self.mean = 0.0

    def update(self, value):
        self.total += value
        self.mean = self.total / 3


def prints_a_meter(job, model, run):
    meter = Meter()

    def loss_fn(output, batch):
        loss = squared_error(output, batch)
        meter.update(loss.item())
        return loss

    for step in job.steps(3, **SIZES):
        if step.index and job.rank == 0:
            print(f"{meter.mean:.2f}", file=sys.stderr)
        step.forward_backward(model, loss_fn)
        run.update()


def steps_on_the_last_loss(job, model, run):
    scheduler = SimpleNamespace(step=float)
    for step in job.steps(3, **SIZES):
        for batch in step.batches:
            loss = squared_error(model(batch[0]), batch)
            loss.backward()
        run.update()
        scheduler.step(loss.item())


def _collecting(output, batch, errors):
    errors["squared"].append(squared_error(output, batch).item())
    return 0.0


def fills_a_partials_list(job, model, run):
    found = defaultdict(list)
    job.evaluate(model, DATA, functools.partial(_collecting, errors=found), micro_batch=3)
    print({name: np.mean(values) for name, values in found.items()}, file=sys.stderr)


def sums_a_comprehension(job, model, run):
    for step in job.steps(3, **SIZES):
        step.forward_backward(model, squared_error)
        print(sum(len(batch[0]) for batch in step.batches), file=sys.stderr)


def _sums_of(job, model):
    sums = _tensor(job, [0.0])

    def score(output, batch):
        sums[0] += squared_error(output, batch).item()
        return 0.0

    job.evaluate(model, DATA, score, micro_batch=3)
    return sums


def broadcasts_rank_0s(job, model, run):
    sums = _sums_of(job, model)
    job.mesh.group().broadcast(sums, 0)
    print(sums, file=sys.stderr)


def reduces_within_a_stage(job, model, run):
    sums = _sums_of(job, model)
    job.mesh.group("dp", "sharding").all_reduce(sums)
    print(sums, file=sys.stderr)


def calibrates_by_a_hook(job, model, run):
    ranges = {}

    def observe(module, inputs, output):
        ranges["head"] = max(ranges.get("head", 0), output.abs().max().item())

    model[1].register_forward_hook(observe)
    job.evaluate(model, DATA, squared_error, micro_batch=3)
    Path("ranges.txt").write_text(str(ranges))


def prints_paddles_metric(job, model, run):
    metric = sys.modules["paddle"].metric.Precision()

    def score(output, batch):
        metric.update(output.flatten(), (output > 0).flatten())
        return 0.0

    job.evaluate(model, DATA, score, micro_batch=3)
    print(metric.accumulate(), file=sys.stderr)


def _add_router(job, model):
    """Adds a last layer that counts, and whose bias the script may balance by those counts."""
    is_torch = job.mesh.backend.framework == "torch"
    nn = sys.modules[job.mesh.backend.framework].nn

    class Router(nn.Module if is_torch else nn.Layer):
        def __init__(self):
            super().__init__()
            self.seen = 0
            self.outputs = []
            self.register_buffer("load", _tensor(job, [0.0]))
            self.register_buffer("offset", _tensor(job, [0.0]))

        def forward(self, scores):
            self.seen += len(scores)
            self.outputs.append(scores.sum().item())
            self.load += (scores.detach() ** 2).sum()
            return scores + self.offset

        def balance(self):
            self.offset -= 0.01 * self.load

    (model.add_module if is_torch else model.add_sublayer)("2", Router())


def picks_by_the_models_count(job, model, run):
    _add_router(job, model)
    job.evaluate(model, DATA, squared_error, micro_batch=3)
    if model[2].seen > 6:
        Path("best.txt").write_text("weights")


def balances_by_a_buffer(job, model, run):
    _add_router(job, model)
    for step in job.steps(2, **SIZES):
        for batch in step.batches:
            squared_error(model(batch[0]), batch).backward()
        run.update()
        for layer in list(model)[2:]:
            layer.balance()


def has_its_own_norm(job, model, run):
    nn = sys.modules["torch"].nn

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", _tensor(job, [0.0]))

        def forward(self, scores):
            if not self.training:
                return scores - self.centre
            self.centre.mul_(0.9).add_(0.1 * scores.detach().mean())
            return scores - scores.mean()

    model.append(Norm())
    run.note(job.evaluate(model, DATA, squared_error, micro_batch=3))
    for step in job.steps(2, **SIZES):
        step.forward_backward(model, squared_error)
        run.update()


def weighs_the_next_loss(job, model, run):
    weight = 1.0
    sizes = []

    def loss_fn(output, batch):
        sizes.append(output.abs().mean().item())
        return weight * squared_error(output, batch)

    for step in job.steps(2, **SIZES):
        step.forward_backward(model, loss_fn)
        run.update()
        weight = 1 / np.mean(sizes)


def _losses(model, step):
    for batch in step.batches:
        loss = squared_error(model(batch[0]), batch)
        loss.backward()
        yield loss.item()


def sums_a_generator(job, model, run):
    for step in job.steps(2, **SIZES):
        print(sum(_losses(model, step)), file=sys.stderr)


def _totals(job, model):
    for step in job.steps(2, **SIZES):
        total = 0.0
        for value in _losses(model, step):
            total += value
        yield step.index, total


def picks_from_a_generator(job, model, run):
    for _, found in _totals(job, model):
        if found < 1:
            Path("best.txt").write_text("weights")


def adds_a_hook_later(job, model, run):
    peaks = []
    for step in job.steps(2, **SIZES):
        if step.index:
            model[1].register_forward_hook(lambda _, __, output: peaks.append(output.max().item()))
        step.forward_backward(model, squared_error)
        Path("ranges.txt").write_text(str(peaks))


def reduces_each_micro_batch(job, model, run):
    sums = []

    def score(output, batch):
        sums.extend(_whole(job, output.sum()))
        return 0.0

    job.evaluate(model, DATA, score, micro_batch=3)
    run.note(sum(sums))


# Right


def _whole(job, *terms):
    sums = _tensor(job, [float(term) for term in terms])
    job.mesh.group("dp", "sharding", "pp").all_reduce(sums)
    return sums.tolist()


def reduces_in_evaluation(job, model, run):
    count = 0
    errors = []
    by_sign = np.zeros(2)
    meter = Meter()

    def score(output, batch):
        nonlocal count
        count += len(output)
        errors.append(squared_error(output, batch).item())
        by_sign[int(output.sum() > 0)] += 1
        meter.update(errors[-1])
        return 0.0

    job.evaluate(model, DATA, score, micro_batch=3)
    for value in _whole(job, count, sum(errors), *by_sign, meter.total):
        if value > -1:
            print(value, file=sys.stderr)
            run.note(value)


def reduces_own_passes(job, model, run):
    for step in job.steps(2, **SIZES):
        total = 0.0
        seen = {"samples": 0}
        for batch in step.batches:
            loss = squared_error(model(batch[0]), batch) / len(step.batches)
            loss.backward()
            total += loss.detach()
            seen["samples"] += len(batch[0])
        run.update()
        mean, samples = _whole(job, total, seen["samples"])
        if mean < 0:
            step.stop()
        run.note(mean + samples)


def reduces_with_an_idle_rank(job, model, run):
    sums = defaultdict(float)

    def loss_fn(output, batch):
        sums["samples"] += len(output)
        return squared_error(output, batch)

    for step in job.steps(2, dataset=DATA, global_batch=3, micro_batch=3):
        step.forward_backward(model, loss_fn)
        run.update()
        run.note(*_whole(job, sums["samples"]))


def logs_what_is_meant(job, model, run):
    declared = 0.0
    named = 0.0
    metric = None
    for step in job.steps(2, **SIZES):
        for batch in step.batches:
            loss = 0
            for weight in (0.25, 0.75):
                loss += weight * squared_error(model(batch[0]), batch)
            (loss / len(step.batches)).backward()
            declared += loss.item()  # per rank
            named += loss.item()
            if metric:
                metric.update(loss)
        if not loss.isfinite():
            break
        run.update()
        print(loss.item(), declared, metric, file=sys.stderr)
        print(f"rank {job.rank}: {named}", file=sys.stderr)
    run.note(job.evaluate(model, DATA, squared_error, micro_batch=3))


def reduces_the_models_sums(job, model, run):
    _add_router(job, model)
    router = model[2]
    for step in job.steps(2, **SIZES):
        total = 0.0
        for value in _losses(model, step):
            total += value
        run.update()
        job.mesh.group("dp").all_reduce(router.load)
        router.balance()
        router.load.zero_()
        run.note(sum(_whole(job, total, router.seen, sum(router.outputs))))


class ReducedMeter(Meter):
    def combine(self, job):
        (self.mean,) = _whole(job, self.total)


def reduces_by_other_ways(job, model, run):
    options = SimpleNamespace(debug=False)
    meters = ReducedMeter(), ReducedMeter()
    first, second = meters
    total = _tensor(job, [0.0])
    add_up = job.mesh.group("dp").all_reduce
    whole = lambda term: _whole(job, term)  # noqa: E731
    scales = {}
    seen = []
    for step in job.steps(1, **SIZES):
        count = 0
        for batch in step.batches:
            if len(batch[0]) not in scales:
                scales[len(batch[0])] = 1 / len(batch[0])
            loss = squared_error(model(batch[0]), batch) * scales[len(batch[0])]
            loss.backward()
            first.update(loss.item())
            second.update(-loss.item())
            total += loss.detach()
            count += len(batch[0])
            seen.append(batch)
        for meter in meters:
            meter.combine(job)
        add_up(total)
        (counts,) = map(whole, [count])
        if options.debug:
            print(seen, file=sys.stderr)
        print(loss, first.mean, second.mean, total, counts, file=sys.stderr)
        run.note(first.mean - second.mean + total.item() + counts[0])


# Hooks


def statistic(framework, mesh, kind):
    return outcome_of(framework, "_hooked", mesh, kind)


def _hooked(job, model, run, kind):
    kept = {}
    squares = _tensor(job, [0.0])

    def keep(name, module, inputs, output):
        kept[name] = output.abs().max().item()

    def keep_inputs(module, inputs, output):
        kept["inputs"] = inputs[0].abs().max().item()

    def store(module, inputs, output):
        module.largest = output.abs().max().item()

    def add(module, inputs, output):
        squares[:] = (output**2).sum().item()

    hooks = {
        "kept": functools.partial(keep, "column"),
        "printed": lambda _, __, output: print(output.std().item(), file=sys.stderr),
        "on the module": store,
        "whole": keep_inputs,
        "reduced": add,
    }
    model[0][1][0].register_forward_hook(hooks[kind])
    for step in job.steps(2, **SIZES):
        step.forward_backward(model, squared_error)
        run.update()
        job.mesh.group("sp", "tp").all_reduce(squares)
        stored = [layer[0].largest for layer in model[0] if hasattr(layer[0], "largest")]
        run.note(sum(kept.values()) + sum(stored) + squares.item())
        print(kept, stored, squares, file=sys.stderr)
