"""Micro-batches dealt to three ranks leave in a trainer's attributes what they leave in one."""

import io
import itertools
import logging
import math
import multiprocessing
import pickle
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import elastic
from elastic.frameworks.hugging_face.script_state.counters import Counters

RANKS = 3
STEPS = [[0.5, 3.0, 1.0, 2.0, 0.25], [4.0, 1.0, 1.0], [1.0, 1.0, 7.0, 1.0]]


class Meter:
    def __init__(self):
        self.sum = 0
        self.count = 0
        self.mean = 0


class Subject:
    args = SimpleNamespace(device="cpu")

    def __init__(self):
        self.value = 0.0
        self.whole = 0
        self.nothing = None
        self.rate = 0.9
        self.tensor = torch.zeros(2)
        self.array = np.zeros(2)
        self.meter = Meter()
        self.defaults = defaultdict(float)
        self.plain = {}
        self.items = []
        self.counts = [0, 0]
        self.window = deque(maxlen=4)

    def log(self, values):
        self.plain.setdefault("logged", []).append(values)

    def contents(self):
        tensors = (name for name, value in vars(self).items() if hasattr(value, "tolist"))
        as_lists = {name: getattr(self, name).tolist() for name in tensors}
        return repr(sorted((vars(self) | as_lists | {"meter": vars(self.meter)}).items()))


def running_mean(self, x):
    self.value = self.rate * self.value + 0.1 * x
    self.log({"mean": self.value})


def mean_by_count(self, x):
    self.whole += 1
    self.value += (x - self.value) / self.whole


def running_extremes(self, x):
    self.whole = max(self.whole, x)
    self.defaults["least"] = min(-x, self.defaults["least"])


def meter(self, x):
    self.meter.sum += x
    self.meter.count += 1
    self.meter.mean = self.meter.sum / self.meter.count


def tensor_in_place(self, x):
    self.tensor.mul_(self.rate).add_(x, alpha=0.1)
    self.tensor[1] += x


def tensor_anew(self, x):
    self.tensor = torch.maximum(self.tensor, torch.tensor([x, -x]))
    self.value = 0.5 * self.value + torch.tensor(x)
    self.items.append(self.tensor.sum().item())


def array_sum(self, x):
    self.array += x


def sum_under_a_new_key(self, x):
    self.plain["sum"] = self.plain.get("sum", 0) + x


def window(self, x):
    self.window.append(int(x))


def latest_beside_a_constant(self, x):
    self.nothing = math.exp(self.rate) * x
    self.items.append(torch.ones(3)[: self.whole + 2].mul(self.rate).sum().item() * x)


def weights_of_the_loss(self, x):
    self.tensor = self.tensor.to(torch.float64)
    return torch.ones(2, requires_grad=True) * self.tensor * x


def branch(self, x):
    if x > self.value:
        self.value = x


def schedule_of_the_loss(self, x):
    self.whole += 1
    return torch.ones((), requires_grad=True) * x * self.whole


def into_c(self, x):
    self.whole += 1
    self.items.append(x / self.whole)


def from_none(self, x):
    self.nothing = x if self.nothing is None else 0.9 * self.nothing + x


def mean_of_a_list(self, x):
    self.items.append(x)
    self.value = sum(self.items) / len(self.items)


def array_anew(self, x):
    self.array = np.maximum(self.array, x)


def array_in_a_dict(self, x):
    self.plain["array"] = 0.9 * self.plain.get("array", np.zeros(2)) + x


def item_of_a_list(self, x):
    self.counts[0] += 1


def tensor_in_the_loss(self, x):
    self.tensor += x
    return torch.ones(2, requires_grad=True) - self.tensor


def on_three_ranks(micro_batch, make_subject=Subject):
    subjects = [make_subject() for _ in range(RANKS)]
    counters = [Counters(subject, RANKS) for subject in subjects]
    for step in STEPS:
        recorded = []
        for number, x in enumerate(step):
            with counters[number % RANKS].recording() as changes:
                micro_batch(subjects[number % RANKS], x)
            recorded.append(changes)
        for own in counters:
            own.merge(pickle.loads(pickle.dumps(recorded)))
    return subjects


@pytest.mark.parametrize(
    "micro_batch",
    [
        *(running_mean, mean_by_count, running_extremes, meter, tensor_in_place, tensor_anew),
        *(sum_under_a_new_key, window, latest_beside_a_constant, weights_of_the_loss),
    ],
)
def test_every_rank_has_the_bits_of_one_process(micro_batch):
    alone = Subject()
    for step in STEPS:
        for x in step:
            micro_batch(alone, x)

    assert {subject.contents() for subject in on_three_ranks(micro_batch)} == {alone.contents()}


@pytest.mark.parametrize(
    ("micro_batch", "named"),
    [
        (branch, "value"),
        (schedule_of_the_loss, "whole"),
        (into_c, "whole"),
        (from_none, "nothing"),
        (mean_of_a_list, "items"),
        (array_anew, "array"),
        (array_sum, "array"),
        (array_in_a_dict, "plain"),
        (item_of_a_list, "counts"),
        (tensor_in_the_loss, "tensor"),
    ],
)
def test_what_no_formula_holds_is_refused_by_name(micro_batch, named):
    with pytest.raises(elastic.TrainingError, match=rf"self\.{named}\b"):
        on_three_ranks(micro_batch)


CALLS = 0
TOTALS = {"calls": 0}


def in_a_global(x):
    global CALLS
    CALLS += 1
    return 0.01 * CALLS * x


def in_a_global_dict(x):
    TOTALS["calls"] += 1


def in_a_closure():
    calls = 0

    def loss(x):
        nonlocal calls
        calls += 1

    return loss


class InAnObject:
    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return 0.01 * self.calls * x


class InAModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1


def in_an_iterator():
    calls = itertools.count()
    return lambda x: next(calls) * x


def in_a_namespace():
    seen = SimpleNamespace(calls=0)

    def loss(x):
        seen.calls += 1
        return 0.01 * seen.calls * x

    return loss


def with_loss(make_loss):
    def make_subject():
        subject = Subject()
        subject.loss = make_loss()
        return subject

    return on_three_ranks(lambda self, x: self.loss(x), make_subject)


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda: in_a_global,
        lambda: in_a_global_dict,
        in_a_closure,
        InAnObject,
        InAModule,
        in_an_iterator,
        in_a_namespace,
    ],
)
def test_a_count_outside_the_trainer_is_refused_by_name(make_loss):
    with pytest.raises(elastic.TrainingError, match=r"calls|CALLS"):
        with_loss(make_loss)


def test_a_list_and_a_meter_outside_the_trainer_have_the_values_of_one_process():
    def make_loss():
        seen = []
        stash = []
        total = Meter()

        def loss(x):
            seen.append(x)
            stash[:] = [x, -x]
            total.sum += x

        loss.contents = lambda: (seen, stash[-2:], total.sum)
        return loss

    values = [x for step in STEPS for x in step]
    for subject in with_loss(make_loss):
        assert subject.loss.contents() == (values, [1.0, -1.0], sum(values))


def with_attribute(make, micro_batch):
    def make_subject():
        subject = Subject()
        subject.extra = make()
        return subject

    alone = make()
    for x in itertools.chain(*STEPS):
        micro_batch(alone, x)
    subjects = on_three_ranks(lambda self, x: micro_batch(self.extra, x), make_subject)
    return alone, [subject.extra for subject in subjects]


def endless(rows):
    while True:
        yield from rows


def alternating():
    while True:
        yield 0
        yield 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(99)),
        lambda: itertools.cycle([1, 2, 3]),
        lambda: zip(map(str, range(99)), itertools.repeat(0)),
        lambda: endless(DataLoader(range(5))),
        lambda: iter(DataLoader(range(99))),
        alternating,
    ],
)
@pytest.mark.parametrize("holder", [lambda one: {0: one}, lambda one: [one]])
def test_a_micro_batch_that_draws_from_an_iterator_is_refused(make, holder):
    with pytest.raises(elastic.TrainingError, match=r"advances self\.extra"):
        with_attribute(lambda: holder(make()), lambda held, _: next(held[0]))


@pytest.mark.parametrize("make", [multiprocessing.Value, multiprocessing.RawValue])
def test_one_that_counts_in_shared_memory_is_refused(make):
    def count(shared, x):
        shared.value += x

    with pytest.raises(elastic.TrainingError, match=r"advances self\.extra"):
        with_attribute(lambda: make("d"), count)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(0), lambda generator, _: generator.random()),
        (torch.Generator, lambda generator, _: torch.rand((), generator=generator)),
    ],
)
def test_one_that_draws_from_its_own_random_generator_is_refused(make, draw):
    with pytest.raises(elastic.TrainingError, match=r"random generator self\.extra"):
        with_attribute(make, draw)
    with_attribute(make, lambda generator, _: None)


def test_what_has_no_bearing_on_the_result_is_left_alone(tmp_path):
    def noise():
        while True:
            yield torch.rand(())

    def make():
        return {
            "bar": tqdm(file=io.StringIO(), mininterval=0),
            "logger": logging.getLogger("script"),
            "file": file,
            "noise": noise(),
            "unused": iter(range(3)),
            "shared": multiprocessing.Value("d", 2.0),
        }

    def use(held, x):
        held["bar"].update()
        held["logger"].debug("%s", x)
        print(x * next(held["noise"]) * held["shared"].value, file=held["file"])

    with open(tmp_path / "log", "w") as file:
        _, by_rank = with_attribute(make, use)

    assert [held["bar"].n for held in by_rank] == [5, 4, 3]


class AverageMeter(Meter):
    """As timm's."""

    __module__ = "timm.utils.metrics"

    def update(self, x, n=1):
        self.sum += x * n
        self.count += n
        self.mean = self.sum / self.count


class BufferMeter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def update(self, x):
        self.mean.lerp_(torch.tensor(x), 0.5)


@pytest.mark.parametrize("kind", [AverageMeter, BufferMeter])
@pytest.mark.parametrize("holder", [lambda one: {0: one}, lambda one: [one]])
def test_a_librarys_meter_has_the_value_of_one_process(kind, holder):
    alone, by_rank = with_attribute(lambda: holder(kind()), lambda held, x: held[0].update(x))

    assert [held[0].mean for held in by_rank] == [alone[0].mean] * RANKS


def test_a_sum_that_keeps_its_gradient_is_refused():
    with pytest.raises(elastic.TrainingError, match=r"detach\(\)"):
        with_attribute(AverageMeter, lambda m, x: m.update(torch.tensor(x, requires_grad=True)))


@pytest.mark.filterwarnings("ignore:No negative samples")
@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(
    "name", ["MeanMetric", "SumMetric", "MaxMetric", "CatMetric", "collection"]
)
def test_so_has_one_of_torchmetrics(name, method):
    torchmetrics = pytest.importorskip("torchmetrics")

    def make():
        if name != "collection":
            return getattr(torchmetrics, name)()
        kinds = (torchmetrics.Accuracy, torchmetrics.Precision, torchmetrics.AUROC)
        return torchmetrics.MetricCollection([kind(task="binary") for kind in kinds])

    def micro_batch(metric, x):
        values = torch.tensor([x / 8, 0.75], requires_grad=name == "MeanMetric") * 1
        labels = [torch.tensor([1, int(x > 1)])] if name == "collection" else []
        getattr(metric, method)(values, *labels)

    alone, by_rank = with_attribute(make, micro_batch)

    for metric in by_rank:
        torch.testing.assert_close(metric.compute(), alone.compute())


def test_one_whose_state_is_too_large_to_send_is_refused():
    torchmetrics = pytest.importorskip("torchmetrics")

    def make():
        return torchmetrics.ConfusionMatrix(task="multiclass", num_classes=300)

    with pytest.raises(elastic.TrainingError, match=r"self\.extra, whose state is large"):
        with_attribute(make, lambda metric, _: metric.update(*torch.ones(2, 1, dtype=torch.long)))
