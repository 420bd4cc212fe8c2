"""Scripts with a `DataLoader`, held against one plain process. It runs what its input asks for."""

import contextlib
import gc
import importlib
import io
import itertools
import json
import logging
import os
import queue
import sys
import threading
import traceback

import numpy as np

import elastic
from tests.integration.loaders import figures, habits  # noqa: F401
from tests.integration.loaders.launches import Refused, launch
from tests.integration.loaders.points import INPUTS, LENGTH, Counting, From, Points

EPOCHS = 3
# With 4 steps in an epoch: it dies inside one, at the first step of one, and at the last.
RESIZES = (2, 2), (3, 2), (1, 3), (2, None)
KILLS = (1, 2), (1, 2), (1, 3), (1, None)

framework = None


def squared_error(output, batch):
    return ((output - batch[1]) ** 2).mean()


def weights_of(model):
    return [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


def weights_after(start, steps):
    """Gradient descent with momentum on each step's samples, in NumPy."""
    weights = np.array(start)
    velocity = 0
    for samples in steps:
        inputs = np.c_[INPUTS[samples], np.ones(len(samples))]
        errors = inputs @ weights - INPUTS[samples].sum(-1)
        velocity = 0.5 * velocity + 2 * errors @ inputs / len(samples)
        weights = weights - 0.05 * velocity
    return weights


def begin(script):
    job = elastic.init()
    model, optimizer = framework.linear()
    script.note("start", weights_of(model))
    model = elastic.parallelize(model, job.mesh)
    return job, model, optimizer, {"model": model, "optimizer": optimizer}


def refusal(function, *plan):
    try:
        launch(function, *plan)
    except Refused as refused:
        return refused.args[0]
    raise AssertionError("it was not refused")


# A loader that is given to job.steps


def loops_of(job, state, form, loader):
    if form == "job.epochs":
        for _ in job.epochs(EPOCHS, state):
            yield from job.steps(loader, global_batch=6)
    elif form == "range":
        for _ in range(EPOCHS):
            yield from job.steps(loader, state, global_batch=6)
    elif form == "total":
        yield from job.steps(EPOCHS * 4, state, dataset=loader, global_batch=6)
    elif form == "dataset":
        for _ in job.epochs(EPOCHS, state):
            yield from job.steps(dataset=loader.dataset, global_batch=6, micro_batch=3)


def train(make_loader, plan, form="job.epochs"):
    """Returns each step's samples, having checked that the weights follow from them."""

    def run(script):
        job, model, optimizer, state = begin(script)
        # As many scripts do.
        framework.seed(job.rank)
        for step in loops_of(job, state, form, make_loader(Points(script))):
            script.may_die()
            step.forward_backward(model, squared_error)
            optimizer.step()
            framework.zero(optimizer)
            script.note("step", step.samples)
        script.note("end", weights_of(model))

    notes = launch(run, *plan)
    expected = weights_after(notes["start"][0], notes["step"])
    np.testing.assert_allclose(notes["end"][0], expected, atol=1e-12)
    return notes


def plain_steps(name):
    def run(script):
        loader = framework.SEEDED[name](Points(), True)
        for epoch in range(EPOCHS):
            framework.set_epoch(loader, epoch)
            batches = [batch[2].flatten().tolist() for batch in loader]
            for start in range(0, len(batches), 2):
                script.note("step", list(itertools.chain(*batches[start : start + 2])))

    return launch(run)["step"]


def has_plain_order(name, form="job.epochs", plan=RESIZES):
    notes = train(lambda dataset: framework.SEEDED[name](dataset, False), plan, form)
    assert notes["step"] == plain_steps(name)


def has_undisturbed_order(name, form="job.epochs", plan=RESIZES):
    steps = train(framework.SHUFFLED[name], plan, form)["step"]
    assert steps == train(framework.SHUFFLED[name], [(1, None)], form)["step"]
    epochs = [tuple(itertools.chain(*steps[start : start + 4])) for start in (0, 4, 8)]
    assert len(set(epochs)) == EPOCHS
    assert all(sorted(epoch) == list(range(LENGTH)) for epoch in epochs)


def has_plain_weights_on(mesh):
    """Through a restart, from that mesh to plain data parallelism."""

    def run(script):
        job = elastic.init(mesh=mesh if os.environ["WORLD_SIZE"] == "4" else None)
        model, optimizer = framework.two_layers(job.mesh)
        loader = framework.distributed(Points(), alone=True)
        for step in loops_of(job, {"model": model, "optimizer": optimizer}, "job.epochs", loader):
            script.may_die()
            step.forward_backward(model, squared_error)
            optimizer.step()
            framework.zero(optimizer)
        whole = job.full_state_dict(model).values()
        script.note("end", [value for tensor in whole for value in tensor.flatten().tolist()])

    found = launch(run, (4, 3), (4, 3), (2, None))["end"][0]
    np.testing.assert_allclose(found, launch(run)["end"][0], atol=1e-12)


def refusal_of_a_schedule(counts_loader):
    def run(script):
        job, model, optimizer, state = begin(script)
        loader = framework.distributed(Points())
        total = EPOCHS * (len(loader) if counts_loader else 4)
        state["scheduler"] = framework.scheduler(optimizer, lambda step: 1 - step / total)
        for step in loops_of(job, state, "job.epochs", loader):
            script.may_die()
            step.forward_backward(model, squared_error)
            optimizer.step()
            state["scheduler"].step()

    try:
        launch(run, (2, 2), (1, None))
    except Refused as refused:
        return refused.args[0]
    return ""


def refusal_on_two_ranks(habit):
    """Of a loop with a step for each of the loader's batches."""

    def run(script):
        job, _, _, state = begin(script)
        dataset = Points()
        if habit.startswith("splits"):
            io = framework.data if hasattr(framework, "data") else framework.io
            framework.seed(job.rank if habit == "splits by rank" else 0)
            dataset, _ = io.random_split(dataset, [LENGTH - 5, 5])
        loader = framework.distributed(dataset)
        if habit == "counts":
            script.note("total", EPOCHS * len(loader))
        print(len(loader), file=sys.stderr)
        assert len(loader) > 0
        logging.getLogger(__name__).debug("%d batches", len(loader))
        for _ in job.steps(loader, state):
            script.note("mean", 1 / len(loader))
        job.steps(loader, state)

    try:
        launch(run, (2, None))
    except Refused as refused:
        return refused.args[0]
    return ""


def epochs_resized_between_two(total, global_batch=None, resume_from=None):
    """Returns the steps that were run, or the refusal. Both numbers are given as expressions."""

    def run(script):
        if resume_from and os.environ["WORLD_SIZE"] == "1":
            os.environ["ELASTIC_RESUME_FROM"] = resume_from
        job, _, _, state = begin(script)
        for epoch in job.epochs(2, state):
            names = {"epoch": epoch, "size": job.world_size}
            data = {}
            if global_batch:
                data = {"dataset": Points(), "micro_batch": 1}
                data["global_batch"] = eval(global_batch, names)
            for step in job.steps(eval(total, names), **data):
                script.may_die()
                script.note("steps", step.global_index)

    try:
        # The first launch dies in the first step of the second epoch.
        return sorted(set(launch(run, (2, 4), (1, None))["steps"]))
    except Refused as refused:
        return refused.args[0]


def refusal_without(left_out, habit=""):
    """Returns the message for a state that lacks that object, if there is one."""

    def run(script):
        job, model, optimizer, state = begin(script)
        state["scheduler"] = scheduler = framework.scheduler(optimizer, lambda step: 0.5**step)
        state.pop(left_out)

        class Holder:
            def state_dict(self):
                return scheduler.state_dict()

            def load_state_dict(self, saved):
                pass

        if habit == "held":
            state["holder"] = Holder()
        for step in job.steps(framework.SHUFFLED["shuffle"](Points()), state):
            step.forward_backward(model, squared_error)
            optimizer.step()
            scheduler.step()
            framework.zero(optimizer)

    try:
        launch(run)
    except Refused as refused:
        return refused.args[0]
    return ""


def loads_no_finished_batch():
    notes = train(framework.SHUFFLED["shuffle"], [(1, 6), (1, None)])
    # The step that it died in was loaded twice.
    assert len(notes["loaded"]) == EPOCHS * LENGTH + 6


def shares_its_generator_with_validation():
    def loaders():
        generator = framework.seeded()
        return [
            framework.DataLoader(Points(), 3, shuffle=True, generator=generator) for _ in range(2)
        ]

    def plain(script):
        loader, validation = loaders()
        for _ in range(EPOCHS):
            script.note("epoch", [index for batch in loader for index in batch[2].tolist()])
            list(validation)

    def run(script):
        job, _, _, state = begin(script)
        loader, validation = loaders()
        for _ in job.epochs(EPOCHS, state):
            for step in job.steps(loader, global_batch=6):
                script.may_die()
                script.note("step", step.samples)
            if job.rank == 0:
                list(validation)

    found = launch(run, *RESIZES)["step"]
    expected = launch(plain)["epoch"]
    assert list(itertools.chain(*found)) == list(itertools.chain(*expected))


def stream_has_undisturbed_order():
    def numbers(shard, shards, position):
        for number in range(position or 0, LENGTH):
            yield np.array(number), number + 1

    def run(script):
        job, _, _, state = begin(script)
        for _ in job.epochs(EPOCHS, state):
            for step in job.steps(4, dataset=numbers, shards=1, global_batch=3, micro_batch=3):
                script.may_die()
                script.note("step", step.batches[0].tolist())

    steps = launch(run, *KILLS)["step"]
    assert steps == launch(run)["step"]
    assert steps[:4] != steps[4:8] != steps[8:]


def is_refused(name, **options):
    def run(script):
        make = (framework.REFUSED | framework.SHUFFLED)[name]
        next(elastic.init().steps(make(Points()), **options))

    return refusal(run)


def differs_between_ranks():
    def run(script):
        job = elastic.init()
        loader = framework.with_sampler(Points(), list(np.roll(range(LENGTH), job.rank)))
        next(job.steps(loader))
        job.mesh.group().barrier()

    return refusal(run, (2, None))


def changes_after_a_restart():
    def run(script):
        job, _, _, state = begin(script)
        shift = os.path.exists(os.environ["ELASTIC_CHECKPOINT_DIR"])
        for _ in job.steps(
            framework.with_sampler(Points(), list(np.roll(range(LENGTH), shift))), state
        ):
            script.may_die()

    return refusal(run, (1, 2), (1, None))


# The script's own passes


def own_passes(style, size, global_batch=9):
    """Returns the weights. Alone, the loader's batches are cut into steps with no job."""

    def run(script):
        loader = framework.DataLoader(Points(), 3)
        if size is None:
            model, optimizer = framework.linear()
            batches = list(loader)
            count = global_batch // 3
            steps = [batches[start : start + count] for start in range(0, len(batches), count)]
        else:
            job = elastic.init()
            model, optimizer = framework.linear()
            if style == "fsdp":
                framework.torch.distributed.fsdp.fully_shard(model)
                optimizer = framework.torch.optim.SGD(model.parameters(), **optimizer.defaults)
            elif style == "no_sync":
                model = framework.torch.nn.parallel.DistributedDataParallel(model)
            else:
                model = elastic.parallelize(model, job.mesh)
            if style == "sharded":
                optimizer = elastic.ShardedOptimizer(model, optimizer)
            steps = (step.batches for step in job.steps(loader, global_batch=global_batch))
        if style == "clamped":
            for parameter in model.parameters():
                parameter.register_hook(lambda gradient: gradient.clip(-0.05, 0.05) + 0.01)
        for batches in steps:
            PASSES[style](model, optimizer, batches)
            optimizer.step()
            framework.zero(optimizer)
        is_sharded = size and style == "fsdp"
        whole = job.full_state_dict(model).values() if is_sharded else model.parameters()
        script.note("end", [value for tensor in whole for value in tensor.flatten().tolist()])

    mesh = {"ELASTIC_MESH": "sharding=auto"} if style == "sharded" else {}
    return launch(run, (size or 1, None), env=mesh)["end"][0]


def _loss(model, batch):
    return squared_error(model(batch[0]), batch)


def _mean(model, optimizer, batches):
    for batch in batches:
        (_loss(model, batch) / len(batches)).backward()


def _sum(model, optimizer, batches):
    for batch in batches:
        _loss(model, batch).backward()


def _no_sync(model, optimizer, batches):
    for number, batch in enumerate(batches, 1):
        if number == len(batches) or not hasattr(model, "no_sync"):
            _loss(model, batch).backward()
        else:
            with model.no_sync():
                _loss(model, batch).backward()


def _fsdp(model, optimizer, batches):
    for number, batch in enumerate(batches, 1):
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(number == len(batches))
        _loss(model, batch).backward()


def _unpacked(model, optimizer, batches):
    (batch,) = batches
    _loss(model, batch).backward()


def _stepping(model, optimizer, batches):
    for batch in batches:
        _loss(model, batch).backward()
        optimizer.step()


PASSES = {
    "mean": _mean,
    "sharded": _mean,
    "clamped": _mean,
    "sum": _sum,
    "no_sync": _no_sync,
    "fsdp": _fsdp,
    "unpacked": _unpacked,
    "stepping": _stepping,
    "listed": lambda model, optimizer, batches: _mean(model, optimizer, list(batches)),
}


def own_passes_are_one_processes(style, size, **options):
    expected = own_passes(style, None, **options)
    np.testing.assert_allclose(own_passes(style, size, **options), expected, atol=1e-12)


def own_passes_are_refused(style):
    try:
        own_passes(style, 1)
    except Refused as refused:
        return refused.args[0]
    raise AssertionError("it was not refused")


# Scripts that draw from their loader. Each yields a step's batches.


def _made_in_each_epoch(job, state, loader):
    for epoch in range(2):
        framework.set_epoch(loader, epoch)
        batches = iter(loader)
        for _ in job.steps(len(loader), state):
            yield [next(batches)]


def _zipped_in_job_epochs(job, state, loader):
    for epoch in job.epochs(2, state):
        framework.set_epoch(loader, epoch)
        for _, batch in zip(job.steps(len(loader)), loader, strict=False):
            yield [batch]


def _made_again_at_its_end(job, state, loader):
    batches = iter(loader)
    epoch = 0
    for _ in job.steps(16, state):
        try:
            yield [next(batches)]
        except StopIteration:
            epoch += 1
            framework.set_epoch(loader, epoch)
            batches = iter(loader)
            yield [next(batches)]


def _endless(loader):
    for epoch in itertools.count():
        set_epoch = framework.set_epoch
        set_epoch(loader, epoch)
        yield from loader


def _cycled(job, state, loader):
    batches = _endless(loader)
    for _ in job.steps(16, state):
        yield [next(batches)]


def _sliced(job, state, loader):
    batches = None
    for step in job.steps(16, state):
        epoch, at = divmod(step.index, len(loader))
        if batches is None or at == 0:
            framework.set_epoch(loader, epoch)
            batches = itertools.islice(loader, at, None)
        yield [next(batches)]


def _caught_up(job, state, loader):
    batches = _endless(loader)
    drawn = 0
    for step in job.steps(16, state):
        while drawn < step.index:
            next(batches)
            drawn += 1
        drawn += 1
        yield [next(batches)]


def _sampler_told(job, state, loader):
    sampler = From()
    batches = None
    loader = framework.with_sampler(loader.dataset, sampler)
    for step in job.steps(16, state):
        if batches is None or step.index % 7 == 0:
            sampler.start = step.index % 7 * 3
            batches = iter(loader)
        yield [next(batches)]


def _made_in_each_step(job, state, loader):
    # Outside this generator, as in a script.
    def restarted():
        return iter(loader)

    for _ in job.steps(16, state):
        batches = restarted()
        yield [next(batches)]


def _short_epochs(job, state, loader):
    for _ in job.epochs(4, state):
        for _, batch in zip(job.steps(4), loader, strict=False):
            yield [batch]


def _never_told_the_epoch(job, state, loader):
    for _ in job.epochs(3, state):
        for _, batch in zip(job.steps(len(loader)), loader, strict=False):
            yield [batch]


def _short_passes(job, state, loader):
    def restarted():
        return iter(loader)

    batches = restarted()
    for step in job.steps(16, state):
        if step.index and step.index % 4 == 0:
            batches = restarted()
        yield [next(batches)]


def _sliced_short(job, state, loader):
    def sliced(start):
        return itertools.islice(loader, start, None)

    batches = None
    for step in job.steps(16, state):
        if batches is None or step.index % 4 == 0:
            batches = sliced(step.index % 4)
        yield [next(batches)]


def _one_ahead(batches):
    batches = iter(batches)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def _prefetched(job, state, loader):
    batches = _one_ahead(_endless(loader))
    for _ in job.steps(16, state):
        yield [next(batches)]


def _sliced_and_prefetched(job, state, loader):
    def sliced(start):
        return _one_ahead(itertools.islice(loader, start, None))

    batches = None
    for step in job.steps(16, state):
        epoch, at = divmod(step.index, len(loader))
        if batches is None or at == 0:
            framework.set_epoch(loader, epoch)
            batches = sliced(at)
        yield [next(batches)]


def _in_a_thread(job, state, loader):
    def fill():
        for batch in _endless(loader):
            ready.put(batch)

    ready = queue.Queue(2)
    thread = threading.Thread(target=fill, daemon=True)
    for step in job.steps(16, state):
        if step.index == 0:
            thread.start()
        yield [ready.get(timeout=60)]


def _zipped_first(job, state, loader):
    for batch, _ in zip(loader, job.steps(7, state), strict=False):
        yield [batch]


def _itertools_cycle(job, state, loader):
    batches = itertools.cycle(loader)
    for _ in job.steps(16, state):
        yield [next(batches)]


def _drawing(habit, name):
    def run(script):
        if name == "accelerate":
            loader = framework.REFUSED[name](Points())
        job, _, _, state = begin(script)
        np.random.seed(0)
        if name == "counting":
            loader = framework.with_sampler(Points(), Counting())
        elif name in framework.SHUFFLED:
            loader = framework.SHUFFLED[name](Points())
        elif name in framework.SEEDED:
            loader = framework.SEEDED[name](Points(), False)
        for batches in globals()[f"_{habit}"](job, state, loader):
            script.may_die()
            script.note("step", [batch[2].flatten().tolist() for batch in batches])

    return run


def draws_as_if_undisturbed(habit, name):
    run = _drawing(habit, name)
    # It resumes after the first step, inside a pass, at its end, and inside the next.
    found = launch(run, (1, 1), (1, 3), (1, 3), (1, 2), (1, None))["step"]
    expected = launch(run)["step"]
    assert found == expected, (found, expected)


def said_of_other_sizes(env):
    def run(script):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            _drawing("made_in_each_epoch", "distributed")(script)
        script.note("said", said.getvalue())

    return launch(run, env=env)["said"][0]


def is_refused_in_step(habit, name, *plan):
    """Returns the message, and how many steps had begun."""
    try:
        launch(_drawing(habit, name), *plan)
    except Refused as refused:
        return refused.args[0], len(refused.args[1].get("step", []))
    raise AssertionError("it was not refused")


def keeps_its_batches_through_resizes():
    def run(script):
        job, _, _, state = begin(script)
        state["steps"] = 0
        loader = framework.distributed(np.arange(18), batch_size=6 // job.world_size)
        for (batch,) in _cycled(job, state, loader):
            script.may_die()
            script.note("drawn", [state["steps"], batch.tolist()])
            state["steps"] += 1

    def samples_by_step(notes):
        steps = [set() for _ in range(16)]
        for rank in range(3):
            for index, samples in notes.get(("drawn", rank), []):
                steps[index].update(samples)
        return steps

    assert samples_by_step(launch(run, *RESIZES)) == samples_by_step(launch(run))


def is_made_before_init():
    def run(script):
        batches = iter(framework.SHUFFLED["shuffle"](Points()))
        job, _, _, state = begin(script)
        next(batches)
        for _ in job.steps(3, state):
            next(batches)

    return refusal(run)


def drawing_is_refused(habit):
    return refusal(_drawing(habit, "shuffle"))


def serve(framework_name):
    global framework
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    framework = importlib.import_module(f"tests.integration.loaders.on_{framework_name}")
    # As the fork server does. Each launch would otherwise search and copy all of these objects.
    gc.freeze()
    for line in sys.stdin:
        try:
            answer = {"value": eval(line)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
