"""Micro-batches dealt to three ranks leave in a trainer's attributes what they leave in one."""

import itertools
import math
import pickle
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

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
