"""Parameters outside the model, and models that change their own weights.

With no mesh, each script is plain torch in one process, which runs the same micro-batches.
"""

import functools
import gc
import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import elastic
from tests.integration.torch_jobs.cases import flat
from tests.integration.torch_jobs.training import job_on

WORDS = torch.randint(40, (48, 4), generator=torch.Generator().manual_seed(0))
MICRO_BATCH = 2
PLAN = {
    "blocks.*": "layer",
    "blocks.*.up": "column",
    "blocks.*.attend": "attention",
    "blocks.*.down": "row",
    "head": "last",
}


class Attend(nn.Module):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.attend = Attend()
        self.down = nn.Linear(8, 4)

    def forward(self, states):
        heads = self.up(states).unflatten(-1, (-1, 2)).transpose(1, 2)
        return states + self.down(self.attend(heads, heads, heads).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self, max_norm=None):
        super().__init__()
        self.words = nn.Embedding(40, 4, max_norm=max_norm)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 3)

    def forward(self, words):
        states = self.words(words)
        for block in self.blocks:
            states = block(states)
        return self.head(states)


def plain_loss(output, words):
    return functional.cross_entropy(output.mean(1), words[:, 0] % 3)


class Script:
    """A training of a few steps, whose parts a case may replace before `run`."""

    def __init__(self, mesh, *, global_batch=8, own_backward=False, max_norm=None, **options):
        self.job = job_on(mesh) if mesh else None
        self.rank = self.job.rank if mesh else 0
        self.global_batch = global_batch
        self.own_backward = own_backward
        self.own_batches = options.pop("own_batches", False)
        self.options = options
        torch.manual_seed(0)
        self.model = Model(max_norm).double()
        self.loss = plain_loss
        self.weight = len
        self.steps = 3
        self.calls = 1
        self.scaler = None
        self.dataset = WORDS
        self.outside = []
        self.optimizers = []
        self.gradients = []
        self.after_step = lambda index: None

    def add(self, *parameters, kind=torch.optim.SGD):
        """Trains them with an optimizer of their own."""
        self.outside += parameters
        self.optimizers.append(kind(parameters, lr=0.1))

    def run(self, beside_model=(), **data):
        """Returns the weights and the outside gradients, or the refusal."""
        try:
            self._train(list(beside_model), data)
        except elastic.TrainingError as error:
            return str(error)
        named = dict(self.model.named_parameters())
        named |= {f"outside {index}": tensor for index, tensor in enumerate(self.outside)}
        return {name: flat([tensor]) for name, tensor in named.items()} | {
            "gradients": self.gradients
        }

    def _train(self, beside_model, data):
        is_sharded = self.options.pop("sharded", False)
        if self.job:
            elastic.parallelize(self.model, self.job.mesh, plan=PLAN, **self.options)
        self.outside += beside_model
        optimizer = torch.optim.SGD([*self.model.parameters(), *beside_model], lr=0.1, momentum=0.5)
        if self.job and is_sharded:
            optimizer = elastic.ShardedOptimizer(self.model, optimizer)
        self.optimizers.append(optimizer)
        sizes = {"global_batch": self.global_batch, "micro_batch": MICRO_BATCH, "shuffle": False}
        steps = range(self.steps)
        if self.job:
            steps = self.job.steps(self.steps, dataset=self.dataset, **sizes, **data)
        for index, step in enumerate(steps):
            for _ in range(self.calls):
                if self.job and not self.own_backward:
                    self.passes(step)
                else:
                    self._backward(index)
            self._step()
            self.after_step(index)

    def passes(self, step):
        if not self.own_batches:
            step.forward_backward(self.model, self.loss, self.weight, scaler=self.scaler)
            return
        for batch in step.batches:
            (self.loss(self.model(batch), batch) / len(step.batches)).backward()

    def _backward(self, index):
        samples = WORDS[index * self.global_batch :][: self.global_batch]
        batches = [batch for batch in samples.split(MICRO_BATCH) if self.weight(batch)]
        if self.job:
            batches = batches[self.job.mesh.data_rank :: self.job.mesh.data_size]
        total = sum(map(self.weight, batches))
        for batch in batches:
            loss = self.loss(self.model(batch), batch) * self.weight(batch) / total
            (self.scaler.scale(loss) if self.scaler else loss).backward()

    def _step(self):
        for tensor in self.outside:
            self.gradients += [] if tensor.grad is None else flat([tensor.grad.to_dense()])
        for optimizer in self.optimizers:
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
            optimizer.zero_grad()
        if self.scaler:
            self.scaler.update()


def scalar(value):
    return nn.Parameter(torch.tensor(value, dtype=torch.float64))


def with_temperature(temperature):
    return lambda output, words: plain_loss(output * temperature, words)


# Parameters outside the model


def everything_outside(mesh, **options):
    """A temperature, a criterion that few micro-batches use, and a leaf that a layer uses."""
    script = Script(mesh, **options)
    # Only rank 0 starts with one process's values, wherever the ranks can meet in time.
    torch.manual_seed(0 if script.own_backward else script.rank)
    temperature = scalar(2.0 + script.rank * (not options.get("sharded")))
    criterion = nn.Linear(3, 3).double()
    gain = torch.rand(4, dtype=torch.float64, requires_grad=True)
    script.model.blocks[0].register_forward_hook(lambda _, __, states: states * gain)
    script.add(*criterion.parameters(), kind=torch.optim.Adam)
    script.add(gain)

    def loss(output, words):
        is_rare = any(torch.equal(words[0], WORDS[index]) for index in (2, 16))
        return plain_loss((criterion(output) if is_rare else output) * temperature, words)

    script.loss = loss
    script.calls = 2
    if options.get("sharded"):
        script.add(temperature)
        return script.run()
    return script.run(beside_model=[temperature])


def scaled(mesh):
    script = Script(mesh, global_batch=6)
    script.add(temperature := scalar(2.0))
    script.loss = with_temperature(temperature)
    script.scaler = torch.amp.GradScaler("cpu")
    return script.run()


def made_in_the_loop(mesh, **options):
    script = Script(mesh, **options)

    def begin_second_phase(index):
        if index == 0:
            script.add(temperature := scalar(2.0))
            script.loss = with_temperature(temperature)

    script.after_step = begin_second_phase
    return script.run()


def recomputed_criterion(mesh):
    script = Script(mesh, own_backward=True)
    criterion = nn.Linear(3, 3).double()
    script.add(*criterion.parameters())
    run = functools.partial(checkpoint, criterion, use_reentrant=True)
    script.loss = lambda output, words: plain_loss(run(output), words)
    return script.run()


def sparse_criterion(mesh):
    script = Script(mesh)
    centres = nn.Embedding(40, 3, sparse=True).double()
    script.add(centres.weight, kind=torch.optim.SparseAdam)
    script.loss = lambda output, words: (output - centres(words)).square().mean()
    return script.run()


def criterion_under_ddp(mesh):
    script = Script(mesh)
    criterion = nn.Linear(3, 3).double()
    script.add(*criterion.parameters())
    run = DistributedDataParallel(criterion) if mesh else criterion
    script.loss = lambda output, words: plain_loss(run(output), words)
    return script.run()


def with_nothing_to_score(mesh):
    """Some micro-batches have no weight, and a loss of 0 / 0."""
    script = Script(mesh)
    script.add(temperature := scalar(2.0))
    script.weight = lambda words: int((words[:, 0] > 20).sum())

    def loss(output, words):
        scores = (output * temperature).square().mean((1, 2))
        return (scores * (words[:, 0] > 20)).sum() / script.weight(words)

    script.loss = loss
    assert not all(map(script.weight, WORDS[:24].split(MICRO_BATCH)))
    return script.run()


def beside_other_models(mesh, rank=None, **options):
    """Returns what `Script.run` does, and the weights of models that `rank` trains by itself."""
    script = Script(mesh, **options)
    rank = script.rank if mesh else rank
    script.add(temperature := scalar(2.0))
    teacher = nn.Linear(3, 3).double()
    torch.manual_seed(rank)
    # One looks just like the temperature, and only rank 0 has it.
    others = [nn.Linear(2, 1).double().weight, *[scalar(2.0)] * (rank == 0)]
    optimizers = [torch.optim.SGD([other], lr=0.1) for other in others]

    def loss(output, words):
        probe = torch.ones_like(output, requires_grad=True)
        return plain_loss(teacher(output * probe) * temperature, words)

    def train_others(index):
        for other, optimizer in zip(others, optimizers, strict=True):
            (other - rank).square().sum().backward()
            optimizer.step()

    script.loss = loss
    script.after_step = train_others
    return script.run(), flat(others)


def adversarial(mesh):
    """Each micro-batch has a perturbation of its own, which an optimizer improves."""
    job = job_on(mesh) if mesh else None
    torch.manual_seed(0)
    model = nn.Linear(4, 1).double()
    batches = WORDS[:4].double().split(2)
    if job:
        elastic.parallelize(model, job.mesh)
        batches = [batches[job.rank]]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(2):
        attacked = []
        for batch in batches:
            delta = torch.zeros_like(batch, requires_grad=True)
            attacker = torch.optim.SGD([delta], lr=0.1, maximize=True)
            for _ in range(3):
                model(batch + delta).square().mean().backward()
                attacker.step()
            attacked.append(batch + delta.detach())
        optimizer.zero_grad()
        model(torch.cat(attacked)).square().mean().backward()
        optimizer.step()
    return {"weights": flat(model.parameters())}


def updated_by_hand(mesh, reduces=False, **options):
    script = Script(mesh, **options)
    temperature = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    script.loss = with_temperature(temperature)

    def update(index):
        if mesh and reduces:
            script.job.mesh.group().all_reduce(temperature.grad, "avg")
        temperature.data -= 0.1 * temperature.grad
        temperature.grad = None

    script.after_step = update
    return script.run()


def outside_mistake(mesh, kind):
    # An earlier test's optimizer would pass for the one that a rank lacks.
    gc.collect()
    script = Script(mesh, own_backward=kind == "unseeded")
    temperature = scalar(2.0 + script.rank * (kind == "unseeded"))
    if kind != "one rank's optimizer" or script.rank == 1:
        script.add(temperature)
    if kind == "between column and row":
        script.model.blocks[0].attend.register_forward_hook(lambda _, __, out: out * temperature)
    else:
        script.loss = with_temperature(temperature)
    return script.run()


# Models that change their own weights


def renormalised(mesh, stream=False, **options):
    script = Script(mesh, max_norm=1.0, **options)
    if not (mesh and stream):
        return script.run()
    # A stream's padding repeats an earlier step's samples.
    script.dataset = _stream
    return script.run(shards=1)


def _stream(shard, shards, position):
    for index in range(position or 0, len(WORDS)):
        yield WORDS[index], index + 1


def renormalised_by_evaluation(mesh):
    script = Script(mesh, max_norm=1.0)

    def evaluate(index):
        if mesh:
            script.job.evaluate(script.model, WORDS[40:], plain_loss, micro_batch=MICRO_BATCH)
        else:
            script.model(WORDS[40:])

    script.after_step = evaluate
    script.steps = 1
    return script.run()


def _clamp(weight, states):
    with torch.no_grad():
        weight.clamp_(-0.2, 0.2)


def _assign(weight, states):
    weight.data = weight.data.clamp(-0.2, 0.2)


def _decay(weight, states):
    with torch.no_grad():
        weight.mul_(0.99)


CHANGES = {
    "clamp": _clamp,
    "assign": _assign,
    "clamp data": lambda weight, states: weight.data.clamp_(-0.2, 0.2),
    "normalise": lambda weight, states: weight.data.copy_(functional.normalize(weight.data)),
    "normalise with an epsilon": lambda weight, states: weight.data.div_(weight.data.norm() + 1e-4),
    "decay": _decay,
    "decay data": lambda weight, states: weight.data.mul_(0.99),
    "average": lambda weight, states: weight.data.lerp_(states.detach().mean((0, 1)), 0.1),
}


def changing_itself(mesh, change, first_step=0, name="blocks.0.up.weight", **options):
    script = Script(mesh, **options)
    script.steps = max(3, first_step + 1)
    done = []

    def hook(block, arguments):
        if len(done) >= first_step:
            CHANGES[change](script.model.get_parameter(name), arguments[0])

    script.model.blocks[0].register_forward_pre_hook(hook)
    script.after_step = done.append
    return script.run()


def decaying_behind_a_constraint(mesh):
    """The clamp has long been trusted when the decay begins, in the last step."""
    script = Script(mesh)
    script.steps = 6
    done = []

    def hook(head, arguments):
        CHANGES["decay data" if len(done) == 5 else "clamp data"](head.weight, None)

    def push_out_of_bounds(index):
        done.append(index)
        script.model.head.weight.data.mul_(2)

    script.model.head.register_forward_pre_hook(hook)
    script.after_step = push_out_of_bounds
    return script.run()


LATER = {
    "decay": lambda head, output: head.calls > 1000 and _decay(head.bias, None),
    "now and then": lambda head, output: head.calls % 500 == 0 and _decay(head.bias, None),
    "output": lambda head, output: output.mul_(2) if head.calls > 1000 else None,
    "warm-up": lambda head, output: output.mul_(min(1, float(head.calls) / 1000)),
    "index": lambda head, output: ([None] * 100)[int(head.calls)],
}


def counting_calls(mesh, use, in_buffer=False, **options):
    script = Script(mesh, **options)
    script.steps = 1
    head = script.model.head
    if in_buffer:
        head.register_buffer("calls", torch.tensor(0))
    else:
        head.calls = 0

    def count(head, _, output):
        head.calls += 1
        LATER[use](head, output)

    head.register_forward_hook(count)
    return script.run()


def bypassing_the_call(mesh, change=None):
    """Over `step.batches`, with a hook that clamps an activation's gradient."""
    script = Script(mesh)
    model = script.model
    if change:
        model.head.register_forward_pre_hook(lambda head, _: _decay(head.weight, None))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = (samples.split(MICRO_BATCH) for samples in WORDS[:12].split(6))
    if mesh:
        elastic.parallelize(model, script.job.mesh)
        sizes = {"global_batch": 6, "micro_batch": MICRO_BATCH, "shuffle": False}
        steps = (step.batches for step in script.job.steps(2, dataset=WORDS, **sizes))
    try:
        for batches in steps:
            for words in batches:
                output = model.forward(words)
                output.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
                (plain_loss(output, words) / len(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
    except elastic.TrainingError as error:
        steps.close()
        return str(error)
    return {"weights": flat(model.parameters())}


def with_a_hook_on_a_sparse_table(mesh, is_linear):
    script = Script(mesh, check_plan=False)
    script.model.words.sparse = True

    def hook(gradient):
        return gradient / (2 if is_linear else 1 + gradient.coalesce().values().norm())

    script.model.words.weight.register_hook(hook)
    return script.run()


def clamped_after_use(mesh):
    script = Script(mesh)
    script.model.head.register_forward_hook(lambda head, _, out: _assign(head.weight, out))
    return script.run()


def table_used_whole(mesh, is_tied):
    script = Script(mesh, max_norm=1.0)
    model = script.model
    if is_tied:
        model.head = nn.Linear(4, 40, bias=False)
        model.head.weight = model.words.weight
    else:
        script.loss = lambda output, words: plain_loss(output, words) + model.words.weight.std()
    return script.run()


def changed_on_one_rank(mesh, factor, **options):
    script = Script(mesh, **options)
    script.steps = 6

    def change(index):
        if index == 4 and script.rank == 1:
            script.model.head.bias.data.mul_(factor)

    script.after_step = change
    return script.run()


class Counter(nn.Module):
    """Its buffers change in every forward pass, and make no difference to the output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, states):
        self.calls += 1
        return states


class ScaledByMaximum(nn.Module):
    """Like an observer in quantization-aware training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("maximum", torch.zeros((), dtype=torch.float64))

    def forward(self, states):
        self.maximum = torch.maximum(self.maximum, states.detach().max())
        return states / self.maximum


def with_buffers(mesh, kind, **options):
    script = Script(mesh, **options)
    if kind == "maximum":
        script.model.head = nn.Sequential(ScaledByMaximum(), script.model.head)
    else:
        script.model.head = nn.Sequential(Counter(), nn.BatchNorm1d(4).double(), script.model.head)
    return script.run()


class Norms(nn.Module):
    """Has every kind of running statistics. Only some micro-batches call the last."""

    def __init__(self, recomputes):
        super().__init__()
        self.recomputes = recomputes
        self.twice = nn.BatchNorm1d(4, momentum=0.3)
        self.average = nn.BatchNorm1d(4, momentum=None)
        self.instance = nn.InstanceNorm1d(4, track_running_stats=True)
        self.rare = nn.BatchNorm1d(4)

    def forward(self, states):
        if self.recomputes:
            return checkpoint(self._normalise, states, use_reentrant=False)
        return self._normalise(states)

    def _normalise(self, states):
        if states[0, 0, 0] > 0:
            self.rare(states.detach())
        return self.instance(self.twice(self.average(self.twice(states) + states) + states))


def statistics_of(model):
    return {name: flat([buffer.double()]) for name, buffer in model.named_buffers()}


def with_batch_norms(mesh, recomputes=False, **options):
    script = Script(mesh, **options)
    for block in script.model.blocks:
        block.down = nn.Sequential(block.down, Norms(recomputes).double())
    return script.run() | statistics_of(script.model)


def with_norms_under_ddp(mesh, own_batches, is_in_state=True):
    """The loss calls the model again, before which DDP would broadcast its buffers."""
    torch.manual_seed(0)
    spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
    model = wrapper = nn.Sequential(nn.Embedding(40, 4), spectral, nn.BatchNorm1d(4)).double()

    def loss(output, words):
        return plain_loss(output + wrapper(words.flip(1) // 2), words)

    if not mesh:
        for batch in WORDS[:18].split(MICRO_BATCH):
            loss(model(batch), batch)
        return statistics_of(model)
    job = job_on(mesh)
    wrapper = DistributedDataParallel(model)
    sizes = {"global_batch": 6, "micro_batch": MICRO_BATCH, "shuffle": False}
    for step in job.steps(3, {"model": model} if is_in_state else None, dataset=WORDS, **sizes):
        if own_batches:
            for batch in step.batches:
                loss(wrapper(batch), batch).backward()
        else:
            step.forward_backward(wrapper, loss)
        model.zero_grad()
    return statistics_of(model)


def leaving_the_batches_early(mesh, how):
    script = Script(mesh)

    def passes(step):
        batches = step.batches
        for batch in itertools.islice(batches, 1) if how == "islice" else batches:
            (plain_loss(script.model(batch), batch) / len(batches)).backward()
            if how != "islice":
                break
        if how == "again":
            script.model.zero_grad()
            for batch in batches:
                (plain_loss(script.model(batch), batch) / len(batches)).backward()

    script.passes = passes
    return script.run()


def with_forward_only_batches(mesh, is_training):
    job = job_on(mesh)
    model = nn.Sequential(nn.Embedding(40, 4), nn.BatchNorm1d(4))
    model = elastic.parallelize(model, job.mesh).train(is_training)
    sizes = {"global_batch": 6, "micro_batch": MICRO_BATCH}
    try:
        for step in job.steps(1, dataset=WORDS, **sizes):
            for batch in step.batches:
                model(batch)
    except elastic.TrainingError as error:
        return str(error)
    return int(model[1].num_batches_tracked)


def with_counter_read_later(mesh):
    script = Script(mesh)
    script.steps = 6
    counter = Counter()
    counter.is_read = False
    counter.register_forward_hook(
        lambda _, __, out: out * counter.calls if counter.is_read else out
    )
    script.model.head = nn.Sequential(counter, script.model.head)
    script.after_step = lambda index: setattr(counter, "is_read", index >= 3)
    return script.run()


def with_counter_read_after_a_warm_up(mesh):
    """The script tells the module the step, and its buffer is read in the last one."""
    script = Script(mesh)
    script.steps = 6
    counter = Counter()
    counter.step = 0
    counter.register_forward_hook(
        lambda _, __, out: out * counter.calls if counter.step >= 5 else out
    )
    script.model.head = nn.Sequential(counter, script.model.head)
    script.after_step = lambda index: setattr(counter, "step", index + 1)
    return script.run()


class Criterion(nn.Module):
    """Keeps state in all the usual ways. `feeds` is the one that the loss depends on."""

    def __init__(self, model, feeds):
        super().__init__()
        self.decay = lambda: feeds == "weight" and _decay(model.head.bias, None)
        self.feeds = feeds
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("queue", torch.zeros(100_000, dtype=torch.float64))
        self.generator = torch.Generator()
        self.calls = 0
        self.losses = []

    def forward(self, output, words):
        self.decay()
        terms = {"centre": self.centre, "queue": self.queue[:3], "calls": self.calls / 100}
        terms["noise"] = torch.rand(3, generator=self.generator)
        loss = plain_loss(output * (1 + terms.get(self.feeds, 0)), words)
        self.centre = self.centre.lerp(output.detach().mean((0, 1)), 0.1)
        self.queue.copy_(torch.cat([loss.detach()[None], self.queue[:-1]]))
        self.calls += 1
        self.losses.append(loss.item())
        return loss


def with_a_loss_that_keeps_state(mesh, feeds=None, records=False, **options):
    script = Script(mesh, **options)
    script.loss = criterion = Criterion(script.model, feeds)
    result = script.run()
    if records:
        return [criterion.calls, len(criterion.losses), int(criterion.queue.count_nonzero())]
    return result


def with_a_loss_that_only_keeps(mesh, kind, is_read=True, **options):
    """Its only state is a growing list, or a maximum that the same samples never move."""
    script = Script(mesh, **options)
    bank = []
    most = {"number": 0.0, "tensor": torch.zeros((), dtype=torch.float64)}

    def with_bank(output, words):
        scale = 1 + len(bank) if is_read else 1
        bank.append((output.detach(), words))
        return plain_loss(output / scale, words)

    def with_maximum(output, words):
        largest = output.detach().abs().max()
        most[kind] = max(most[kind], largest.item() if kind == "number" else largest)
        return plain_loss(output / most[kind] if is_read else output, words)

    script.loss = with_bank if kind == "list" else with_maximum
    return script.run()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, output, words):
        loss = plain_loss(output - self.centre, words)
        if self.training:
            self.centre.lerp_(output.detach().mean((0, 1)), 0.1)
        return loss


def with_a_criterion_in_its_own_loop(mesh, is_updated, **options):
    script = Script(mesh, own_batches=True, **options)
    script.loss = Centred().train(is_updated)
    return script.run()


def with_spectral_norms(mesh, twice=False, recomputes=False, **options):
    script = Script(mesh, **options)
    model = script.model
    nn.utils.spectral_norm(model.head)
    nn.utils.parametrizations.spectral_norm(model.blocks[0].up, n_power_iterations=2)
    model.head = nn.Sequential(Counter(), model.head)
    if twice:
        script.loss = lambda output, words: plain_loss(output * model(words.flip(1)), words)
    if recomputes:
        model.head.forward = functools.partial(checkpoint, model.head.forward, use_reentrant=True)
    return script.run()


def calls_of_counter(mesh, **options):
    script = Script(mesh, **options)
    counter = Counter()
    script.model.head = nn.Sequential(counter, script.model.head)
    script.run()
    return counter.calls.item()


def with_collected_features(mesh):
    """A hook fills a list that the loss empties, beside a buffer that changes."""
    script = Script(mesh)
    features = []
    script.model.head = nn.Sequential(Counter(), script.model.head)
    script.model.blocks[0].register_forward_hook(lambda _, __, states: features.append(states))
    script.loss = lambda output, words: plain_loss(output, words) + features.pop(0).square().mean()
    return script.run()


class Rotary(nn.Module):
    """Rebuilds its cache whenever the length changes."""

    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("cosines", torch.zeros(0), persistent=False)

    def forward(self, states):
        if len(states[0]) != self.length:
            self.length = len(states[0])
            self.cosines = torch.arange(self.length).double().cos()[:, None]
        return states * self.cosines


def with_rebuilt_cache(mesh, **options):
    script = Script(mesh, **options)
    script.steps = 6
    script.model.head = nn.Sequential(Rotary(), script.model.head)
    script.model.register_forward_pre_hook(lambda _, given: given[0][:, : 2 + given[0][0, 0] % 3])
    return script.run()


def saliency_on_one_rank(mesh):
    job = job_on(mesh) if mesh else None
    torch.manual_seed(0)
    model = nn.Linear(4, 1).double()
    samples = WORDS[:4].double()
    if job:
        wrapper = DistributedDataParallel(model)
        steps = job.steps(2, dataset=samples, global_batch=4, micro_batch=MICRO_BATCH)
    for step in steps if job else range(2):
        if job:
            step.forward_backward(wrapper, lambda output, _: output.square().mean())
        else:
            model(samples).square().mean().backward()
        if job and job.rank == 0:
            probe = samples.clone().requires_grad_()
            torch.autograd.grad(model(probe).sum(), probe)
    return {"gradients": flat([model.weight.grad])}
