"""Trains models that the state holds inside other objects, beside the same ones with no job.

Arguments: the framework, the number of steps, and the step in which generation 1 is killed.
It prints the names of those whose weights differ.
"""

import functools
import importlib
import os
import signal
import sys

import numpy as np

import elastic

name = sys.argv[1]
total = int(sys.argv[2])
killed_in = int(sys.argv[3])
ml = importlib.import_module(name)
is_torch = name == "torch"
job = elastic.init()


def decay(step, base):
    return base**step


class Run:
    """It accumulates over four steps, freezes a layer, and leaves one in eval mode."""

    def __init__(self, seed, *, adds_group=False):
        (ml.manual_seed if is_torch else ml.seed)(seed)
        self.adds_group = adds_group and is_torch
        self.model = ml.nn.Sequential(*(ml.nn.Linear(2, 2) for _ in range(3)))
        given = list(self.model.parameters())[: 4 if self.adds_group else None]
        function = functools.partial(decay, base=0.75)
        if is_torch:
            self.optimizer = ml.optim.SGD(given, 0.01, momentum=0.9)
            self.scheduler = ml.optim.lr_scheduler.LambdaLR(self.optimizer, function)
        else:
            self.scheduler = ml.optimizer.lr.LambdaDecay(0.01, function)
            self.optimizer = ml.optimizer.Momentum(self.scheduler, 0.9, given)

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, index):
        if index == 4:
            self.model[0].weight.requires_grad = False
            self.model[1].eval()
        if index == 2 and self.adds_group:
            rates = {"lr": 0.02, "initial_lr": 0.02}
            self.optimizer.add_param_group({"params": self.model[2].parameters(), **rates})
            self.scheduler.base_lrs.append(0.02)
            self.scheduler.lr_lambdas.append(self.scheduler.lr_lambdas[0])
        output = self.model(ml.ones([1, 2]) * index / 8)
        (output.square().sum() * (1 if self.model[1].training else 2)).backward()
        if index % 4 == 3:
            self.optimizer.step()
            (self.optimizer.zero_grad if is_torch else self.optimizer.clear_grad)()
            self.scheduler.step()

    def weights(self):
        return np.concatenate([np.ravel(own.tolist()) for own in self.model.parameters()])


class SavedWhole(Run):
    def state_dict(self):
        return {key: part.state_dict() for key, part in self.parts().items()}

    def load_state_dict(self, saved):
        for key, part in self.parts().items():
            part.load_state_dict(saved[key])


def make_runs():
    runs = {"own": Run(job.rank, adds_group=True), "grows": Run(7, adds_group=True)}
    return runs | ({"whole": SavedWhole(8)} if is_torch else {})


runs = make_runs()
unchanged = Run(10)
state = runs | {"grows": runs["grows"].parts()}
state["own"] = elastic.PerRank(runs["own"].parts(), lambda saved, rank, size: saved[rank])
for step in job.steps(total, state):
    if (job.generation, job.rank, step.index) == (1, 0, killed_in):
        os.kill(os.getpid(), signal.SIGKILL)
    for run in runs.values():
        run.train(step.index)

wrong = []
for key, alone in make_runs().items():
    for index in range(total):
        alone.train(index)
    if not np.allclose(alone.weights(), runs[key].weights(), 0, 1e-7):
        wrong.append(key)
print("wrong:", wrong)
