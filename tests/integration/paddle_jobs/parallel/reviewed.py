"""Parameters outside the model, and models that change their own weights.

With no mesh, each script is plain Paddle in one process, which runs the same micro-batches.
"""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

import elastic
from tests.integration.paddle_jobs.parallel.training import job_on
from tests.integration.paddle_jobs.training_cases import flat, in_doubles

WORDS = np.random.default_rng(0).integers(40, size=(48, 4))
MICRO_BATCH = 2
PLAN = {"blocks.*": "layer", "blocks.*.up": "column", "blocks.*.down": "row", "head": "last"}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)

    def forward(self, states):
        return states + self.down(self.up(states).tanh())


class Model(nn.Layer):
    def __init__(self, max_norm):
        super().__init__()
        self.words = nn.Embedding(40, 4, max_norm=max_norm)
        self.blocks = nn.LayerList([Block(), Block()])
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
        self.is_sharded = options.get("sharded", False)
        self.own_batches = options.get("own_batches", False)
        self.model = in_doubles(lambda: Model(max_norm))
        self.loss = plain_loss
        self.weight = len
        self.steps = 3
        self.calls = 1
        self.outside = []
        self.optimizers = []
        self.gradients = []
        self.after_step = lambda index: None

    def add(self, *parameters, kind=paddle.optimizer.SGD):
        """Trains them with an optimizer of their own."""
        self.outside += parameters
        self.optimizers.append(kind(0.125, parameters=parameters))

    def run(self, beside_model=()):
        """Returns the whole weights and the outside gradients, or the refusal."""
        try:
            self._train(list(beside_model))
        except elastic.TrainingError as error:
            return str(error)
        named = dict(self.model.named_parameters())
        named |= {f"outside {index}": tensor for index, tensor in enumerate(self.outside)}
        if self.job and self.job.mesh.tp > 1:
            named = {name: tensor for name, tensor in named.items() if "blocks" not in name}
        weights = {name: flat([tensor]) for name, tensor in named.items()}
        return weights | {"gradients": self.gradients}

    def _train(self, beside_model):
        if self.job:
            elastic.parallelize(self.model, self.job.mesh, plan=PLAN)
        self.outside += beside_model
        optimizer = paddle.optimizer.SGD(0.125, [*self.model.parameters(), *beside_model])
        if self.job and self.is_sharded:
            optimizer = elastic.ShardedOptimizer(self.model, optimizer)
        self.optimizers.append(optimizer)
        sizes = {"global_batch": self.global_batch, "micro_batch": MICRO_BATCH, "shuffle": False}
        steps = range(self.steps)
        if self.job:
            steps = self.job.steps(self.steps, dataset=WORDS, **sizes)
        for index, step in enumerate(steps):
            for _ in range(self.calls):
                if self.job and not self.own_backward:
                    self.passes(step)
                else:
                    self._backward(index)
            for tensor in self.outside:
                self.gradients += [] if tensor.grad is None else flat([tensor.grad])
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.clear_grad()
            self.after_step(index)

    def passes(self, step):
        if not self.own_batches:
            step.forward_backward(self.model, self.loss, self.weight)
            return
        for batch in step.batches:
            (self.loss(self.model(batch), batch) / len(step.batches)).backward()

    def _backward(self, index):
        samples = paddle.to_tensor(WORDS[index * self.global_batch :][: self.global_batch])
        batches = samples.split(self.global_batch // MICRO_BATCH)
        batches = [batch for batch in batches if self.weight(batch)]
        if self.job:
            batches = batches[self.job.mesh.data_rank :: self.job.mesh.data_size]
        total = sum(map(self.weight, batches))
        for batch in batches:
            share = paddle.to_tensor(self.weight(batch) / total, "float64")
            (self.loss(self.model(batch), batch) * share).backward()


def scalar(value):
    initializer = nn.initializer.Constant(value)
    return paddle.create_parameter([1], "float64", default_initializer=initializer)


def with_temperature(temperature):
    return lambda output, words: plain_loss(output * temperature, words)


# Parameters outside the model


def everything_outside(mesh, **options):
    """A temperature, a criterion that few micro-batches use, and a leaf that a layer uses."""
    script = Script(mesh, **options)
    # Only rank 0 starts with one process's values, wherever the ranks can meet in time.
    seed = 0 if script.own_backward else script.rank
    temperature = scalar(2.0 + script.rank)
    criterion = in_doubles(lambda: nn.Linear(3, 3), seed)
    gain = paddle.to_tensor([0.5, 1.0, 1.5, 2.0 + seed], "float64", stop_gradient=False)
    script.model.blocks[0].register_forward_post_hook(lambda _, __, states: states * gain)
    script.add(*criterion.parameters(), kind=paddle.optimizer.AdamW)
    script.add(gain)

    def loss(output, words):
        is_rare = words[0].tolist() in WORDS[[2, 16]].tolist()
        return plain_loss((criterion(output) if is_rare else output) * temperature, words)

    script.loss = loss
    script.calls = 2
    if script.is_sharded:
        script.add(temperature)
        return script.run()
    return script.run(beside_model=[temperature])


def made_in_the_loop(mesh, **options):
    script = Script(mesh, **options)

    def begin_second_phase(index):
        if index == 0:
            script.add(temperature := scalar(2.0), kind=paddle.optimizer.AdamW)
            script.loss = with_temperature(temperature)

    script.after_step = begin_second_phase
    return script.run()


def recomputed_criterion(mesh):
    script = Script(mesh, own_backward=True)
    criterion = in_doubles(lambda: nn.Linear(3, 3))
    script.add(*criterion.parameters())

    def loss(output, words):
        return plain_loss(recompute(criterion, output, preserve_rng_state=False), words)

    script.loss = loss
    return script.run()


def with_nothing_to_score(mesh):
    """Some micro-batches have no weight, and a loss of 0 / 0."""
    script = Script(mesh)
    script.add(temperature := scalar(2.0))
    script.weight = lambda words: int((words[:, 0] > 20).sum())

    def loss(output, words):
        counts = (words[:, 0] > 20).astype("float64")
        return ((output * temperature).square().mean([1, 2]) * counts).sum() / counts.sum()

    script.loss = loss
    assert not all(map(script.weight, np.split(WORDS[:24], 12)))
    return script.run()


def beside_other_models(mesh, rank=None, **options):
    """Returns what `Script.run` does, and the weights of models that `rank` trains by itself."""
    script = Script(mesh, **options)
    rank = script.rank if mesh else rank
    script.add(temperature := scalar(2.0))
    teacher = in_doubles(lambda: nn.Linear(3, 3))
    # One looks just like the temperature, and only rank 0 has it.
    others = [in_doubles(lambda: nn.Linear(2, 1), rank).weight, *[scalar(2.0)] * (rank == 0)]
    optimizers = [paddle.optimizer.SGD(0.125, [other]) for other in others]

    def train_others(index):
        for other, optimizer in zip(others, optimizers, strict=True):
            (other - rank).square().sum().backward()
            optimizer.step()

    script.loss = lambda output, words: plain_loss(teacher(output) * temperature, words)
    script.after_step = train_others
    return script.run(), flat(others)


def updated_by_hand(mesh, **options):
    script = Script(mesh, **options)
    temperature = paddle.to_tensor([2.0], "float64", stop_gradient=False)
    script.loss = with_temperature(temperature)

    def update(index):
        temperature.set_value(temperature - 0.125 * temperature.grad)
        temperature.clear_grad()

    script.after_step = update
    return script.run()


def in_one_ranks_optimizer(mesh):
    script = Script(mesh)
    temperature = scalar(2.0)
    if script.rank == 1:
        script.add(temperature)
    script.loss = with_temperature(temperature)
    return script.run()


# Models that change their own weights


def renormalised(mesh, **options):
    return Script(mesh, max_norm=0.25, **options).run()


def table_used_whole(mesh):
    script = Script(mesh, max_norm=0.25)
    table = script.model.words.weight
    script.loss = lambda output, words: plain_loss(output, words) + table.square().mean()
    return script.run()


CHANGES = {
    "clip": lambda weight, states: weight.clip_(-0.25, 0.25),
    "normalise": lambda weight, states: weight.set_value(functional.normalize(weight, axis=0)),
    "decay": lambda weight, states: weight.set_value(weight * 0.75),
    "average": lambda weight, states: weight.set_value(weight + states.mean()),
}


def changing_itself(mesh, change, first_step=0, **options):
    script = Script(mesh, **options)
    script.steps = max(3, first_step + 1)
    done = []

    def hook(block, arguments):
        if len(done) >= first_step:
            with paddle.no_grad():
                CHANGES[change](block.up.weight, arguments[0])

    script.model.blocks[0].register_forward_pre_hook(hook)
    script.after_step = done.append
    return script.run()


def decaying_after_many_calls(mesh, in_buffer):
    script = Script(mesh)
    head = script.model.head
    if in_buffer:
        head.register_buffer("calls", paddle.zeros([1], "int64"))
    else:
        head.calls = 0

    def count(head, arguments):
        head.calls = head.calls + 1
        if head.calls > 1000:
            with paddle.no_grad():
                CHANGES["decay"](head.weight, None)

    head.register_forward_pre_hook(count)
    return script.run()


def with_a_running_centre(mesh, is_read, **options):
    script = Script(mesh, **options)
    centre = paddle.zeros([3], "float64")

    def loss(output, words):
        value = plain_loss(output - centre.clone() if is_read else output, words)
        centre.lerp_(output.detach().mean([0, 1]), 0.125)
        return value

    script.loss = loss
    return script.run()


def with_a_running_maximum(mesh):
    script = Script(mesh, global_batch=4)
    most = {"value": paddle.zeros([], "float64")}

    def loss(output, words):
        most["value"] = paddle.maximum(most["value"], output.detach().abs().max())
        return plain_loss(output / most["value"], words)

    script.loss = loss
    return script.run()


def changed_on_one_rank(mesh, factor):
    script = Script(mesh)
    script.steps = 6

    def change(index):
        if index == 4 and script.rank == 1:
            bias = script.model.head.bias
            bias.set_value(bias.numpy() * factor)

    script.after_step = change
    return script.run()


def with_buffers(mesh, kind, **options):
    script = Script(mesh, **options)
    model = script.model

    def scale_by_calls(head, _, output):
        head.calls = head.calls + 1
        return output / head.calls

    if kind == "feedback":
        model.head.register_buffer("calls", paddle.zeros([1], "float64"))
        model.head.register_forward_post_hook(scale_by_calls)
        return script.run()
    if kind == "spectral norm":
        in_doubles(lambda: nn.utils.spectral_norm(model.head))
        return script.run()
    twice = in_doubles(lambda: nn.BatchNorm1D(4, momentum=0.75))
    frozen = in_doubles(lambda: nn.BatchNorm1D(4, use_global_stats=True))
    model.head = nn.Sequential(twice, nn.Tanh(), twice, frozen, model.head)
    return script.run()


def with_collected_features(mesh):
    """A hook counts in a buffer, and fills a list that the loss empties."""
    script = Script(mesh)
    features = []
    block = script.model.blocks[0]
    block.register_buffer("calls", paddle.zeros([1]))

    def collect(block, _, states):
        block.calls = block.calls + 1
        features.append(states)

    block.register_forward_post_hook(collect)
    script.loss = lambda output, words: plain_loss(output, words) + features.pop(0).square().mean()
    return script.run()
