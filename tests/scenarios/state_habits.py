"""Trains one small model for each habit that a restart could bend, beside one plain process's.

Arguments: the framework, the number of steps, and the step in which generation 1 is killed.
It prints the habits whose weights differ.
"""

import importlib
import os
import signal
import sys

import numpy as np

import elastic

name, total, killed_in = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
ml, is_torch = importlib.import_module(name), name == "torch"
nn = ml.nn
ml.set_default_dtype(ml.float64 if is_torch else "float64")
job = elastic.init()
BATCH = 12
POINTS = np.sin(np.arange(40 * BATCH * 4.0) ** 2).reshape(-1, 4)
to_tensor = ml.tensor if is_torch else ml.to_tensor


class Net(nn.Module if is_torch else nn.Layer):
    def __init__(self, is_sparse):
        super().__init__()
        self.backbone = nn.Linear(4, 6)
        self.head = nn.Linear(6, 2)
        self.early = nn.Linear(4, 2)
        self.table = nn.Embedding(50, 2, sparse=is_sparse)
        self.uses_early = True

    def forward(self, rows):
        output = self.head(self.backbone(rows).tanh()) + self.table((rows[:, 0] * 20 + 25).long())
        return output + self.early(rows) if self.uses_early else output


def loss_of(output, _=None):
    return (output - 1).square().mean()


def set_trains(layer, trains):
    for parameter in layer.parameters():
        if is_torch:
            parameter.requires_grad_(trains)
        else:
            parameter.stop_gradient = not trains


def clear(optimizer, *, to_zero=False):
    if is_torch:
        optimizer.zero_grad(set_to_none=not to_zero)
    else:
        optimizer.clear_grad(to_zero)


class Run:
    def __init__(self, habit, kind):
        """`kind` is plain, sharded or ddp on the job's mesh, or alone."""
        self.habit, self.kind = habit, kind
        (ml.manual_seed if is_torch else ml.seed)(0)
        self.net = self.model = Net(is_sparse=habit == "accumulates_sparse")
        if habit in ("thaws", "adds_group") and kind != "sharded":
            set_trains(self.net.backbone, False)
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.net)
        elif kind != "alone":
            self.model = elastic.parallelize(self.net, job.mesh)
        self.optimizer = self._make_optimizer()
        if kind == "sharded":
            self.optimizer = elastic.ShardedOptimizer(self.model, self.optimizer)
            set_trains(self.net.backbone, habit != "thaws")

    def _make_optimizer(self):
        given = self.net.head if self.habit == "adds_group" else self.net
        groups = [{"params": list(given.parameters())}]
        if self.habit == "accumulates_sparse":
            return ml.optim.SGD(groups, 0.1) if is_torch else ml.optimizer.SGD(0.1, groups)
        if is_torch:
            return ml.optim.SGD(groups, 0.05, momentum=0.9, weight_decay=0.1)
        return ml.optimizer.Momentum(0.0625, 0.875, groups, weight_decay=0.125)

    def train(self, index, step=None):
        habit, optimizer = self.habit, self.optimizer
        steps = index % 4 == 3 or not habit.startswith("accumulates")
        if habit in ("thaws", "adds_group") and index == 2:
            set_trains(self.net.backbone, True)
        if habit == "adds_group" and index == 2:
            add = optimizer.add_param_group if is_torch else optimizer._add_param_group
            rate = {"lr": 0.01} if is_torch else {"learning_rate": 0.25, "weight_decay": 0.0}
            add({"params": list(self.net.backbone.parameters()), **rate})
        self.net.uses_early = "idles" not in habit or index < 3
        if habit == "idles_and_clears_first":
            clear(optimizer, to_zero=True)
        self._backward(index, step, is_last=steps)
        if steps:
            optimizer.step()
        if steps and habit != "idles_and_clears_first":
            clear(optimizer, to_zero=habit == "idles")

    def _backward(self, index, step, is_last):
        rows = to_tensor(POINTS[index * BATCH : (index + 1) * BATCH])
        own = rows[job.mesh.data_rank :: job.mesh.data_size]
        if self.kind == "alone":
            loss_of(self.model(rows)).backward()
        elif self.kind == "ddp" and not is_last:
            with self.model.no_sync():
                loss_of(self.model(own)).backward()
        elif self.habit == "accumulates_by_hand":
            loss_of(self.model(own)).backward()
        else:
            step.forward_backward(self.model, loss_of)


EITHER = ["accumulates", "accumulates_by_hand", "thaws", "idles", "idles_and_clears_first"]
cases = [(habit, kind) for habit in EITHER for kind in ("plain", "sharded")]
cases += [("adds_group", "plain"), ("accumulates_sparse", "plain")]
cases += [("accumulates_by_hand", "ddp")] * is_torch
runs = {f"{habit}, {kind}": Run(habit, kind) for habit, kind in cases}
state = {key: {"model": run.model, "optimizer": run.optimizer} for key, run in runs.items()}
batches = {"global_batch": BATCH, "micro_batch": 2, "shuffle": False}
for step in job.steps(total, state, dataset=POINTS, **batches):
    if (job.generation, job.rank, step.index) == (1, 0, killed_in):
        os.kill(os.getpid(), signal.SIGKILL)
    for run in runs.values():
        run.train(step.index, step)

wrong = []
for key, run in runs.items():
    alone = Run(run.habit, "alone")
    for index in range(total):
        alone.train(index)
    pairs = zip(run.net.parameters(), alone.net.parameters(), strict=True)
    if not all(np.allclose(ours.tolist(), its.tolist(), 0, 1e-9) for ours, its in pairs):
        wrong.append(key)
print("wrong:", wrong)
